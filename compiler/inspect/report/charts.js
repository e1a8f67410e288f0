// The memory plan and the roofline.

const CHART = { width: 900, height: 440, left: 70, right: 880, top: 16, bottom: 395 };
const LEGEND = { product: "product", attention: "attention", rows: "reduction", other: "other" };

function chartView(caption, ...content) {
  const legend = Object.entries(LEGEND).map(([kind, name]) =>
    html("span", { class: `kind-${kind}` }, `■ ${name}`),
  );
  return html(
    "div",
    { class: "column" },
    html("div", { class: "bar" }, html("span", { class: "faint" }, caption), legend),
    content,
  );
}

// An axis has `at`, which maps a value to the picture, and its `ticks`, `label` and `title`.
function linearAxis(most, from, to) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 8, 1)));
  const step = [1, 2, 5, 10].map((n) => n * power).find((step) => most / step <= 8);
  return {
    at: (value) => from + ((to - from) * value) / most,
    ticks: between(0, most / step).map((n) => n * step),
  };
}

function logarithmicAxis(values, from, to) {
  const powers = values.map(Math.log10).sort((a, b) => a - b);
  const [low, high] = [Math.floor(powers[0] - 0.05), Math.ceil(powers.at(-1) + 0.05)];
  const at = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  return { at, ticks: between(low, high).map((power) => 10 ** power), label: rounded };
}

function chart(id, x, y, ...marks) {
  const { width, height, left, right, top, bottom } = CHART;
  const text = (attributes, text) =>
    svg("text", { class: "faint", "text-anchor": "middle", ...attributes }, text);
  return svg(
    "svg",
    { id, viewBox: `0 0 ${width} ${height}`, style: "max-height: 62vh; width: 100%" },
    x.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      text({ x: x.at(tick), y: bottom + 15 }, x.label(tick)),
    ]),
    y.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      text({ x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, y.label(tick)),
    ]),
    text({ x: (left + right) / 2, y: height - 8 }, x.title),
    text({ transform: `translate(14,${(top + bottom) / 2}) rotate(-90)` }, y.title),
    marks,
  );
}

function markFor(number, shape) {
  return forKernel(
    number,
    svg("g", { class: kindOf(data.kernels[number]) }, shape, tooltipOf(number)),
  );
}

function memoryView() {
  const buffers = data.memory?.buffers.filter((buffer) => buffer.bytes) ?? [];
  if (!data.memory) return note("This function was compiled from loops, so it has no plan.");
  if (!buffers.length) return note("No tensor is kept between kernels, so the arena is empty.");
  const arena = largest(buffers.map(({ offset, bytes }) => offset + bytes)),
    alive = data.kernels.map(() => 0);
  for (const { first, last, bytes } of buffers)
    for (const n of between(first, last)) alive[n] += bytes;
  const x = {
    ...linearAxis(alive.length, CHART.left, CHART.right),
    label: String,
    title: "kernels, in the order that they run",
  };
  const y = {
    ...linearAxis(arena, CHART.bottom, CHART.top),
    label: inBytes,
    title: "offset in the arena",
  };
  const marks = buffers.map(({ kernel, first, last, offset, bytes }) =>
    markFor(
      kernel,
      svg("rect", {
        class: "mark",
        x: x.at(first),
        width: x.at(last + 1) - x.at(first),
        y: y.at(offset + bytes),
        height: Math.max(y.at(offset) - y.at(offset + bytes), 1),
      }),
    ),
  );
  const sizes = data.memory.sizes.length ? ` With ${data.memory.sizes.join(", ")}.` : "";
  return chartView(
    "Each rectangle is a tensor, from the kernel that writes it to the last that reads it.",
    chart("memory", x, y, marks),
    note(
      `The arena has ${inBytes(arena)}, for ${counted(buffers.length, "tensor")} of ` +
        `${inBytes(sum(buffers.map(({ bytes }) => bytes)))} in all. ` +
        `At most ${inBytes(largest(alive))} are alive at once.${sizes}`,
    ),
  );
}

function kernelTable() {
  const timed = [...data.kernels.entries()].filter(([, kernel]) => kernel.seconds);
  timed.sort(([, a], [, b]) => b.seconds - a.seconds);
  const headings = ["kernel", "time ", "share ", "GFLOP/s ", "GB/s ", "source", "module"];
  const list = table(
    headings,
    timed.map(([number, kernel]) => {
      const rate = (amount) => amount !== null && (amount / kernel.seconds / 1e9).toFixed(1),
        source = mainSourceOf(kernel);
      const share = `${((100 * kernel.seconds) / totalSeconds).toFixed(1)}%`;
      return {
        cells: [
          html("span", { class: "unbroken" }, nameOf(number)),
          inSeconds(kernel.seconds),
          share,
          rate(kernel.flops),
          rate(kernel.bytes),
          labelOf(source),
          source.module,
        ],
      };
    }),
  );
  list.querySelectorAll("tbody tr").forEach((row, n) => forKernel(timed[n][0], row));
  return html("div", { class: "scroll" }, list);
}

function rooflineView() {
  if (!data.roofs) return note(`The kernels were not timed. ${data.untimed}`);
  const [peak, bandwidth] = [data.roofs.flops / 1e9, data.roofs.bytes / 1e9],
    ridge = peak / bandwidth;
  const points = data.kernels.flatMap(({ flops, bytes, seconds }, number) =>
    flops && bytes && seconds
      ? [{ number, seconds, intensity: flops / bytes, rate: flops / seconds / 1e9 }]
      : [],
  );
  const x = {
    ...logarithmicAxis(
      [ridge / 2, ridge * 2, ...points.map((p) => p.intensity)],
      CHART.left,
      CHART.right,
    ),
    title: "FLOP per byte",
  };
  const [least, most] = [x.ticks[0], x.ticks.at(-1)];
  const y = {
    ...logarithmicAxis(
      [peak, least * bandwidth, ...points.map((p) => p.rate)],
      CHART.bottom,
      CHART.top,
    ),
    title: "GFLOP/s",
  };
  const roof = [
    [least, least * bandwidth],
    [ridge, peak],
    [most, peak],
  ].map(([a, b]) => `${x.at(a)},${y.at(b)}`);
  const longest = largest(points.map((point) => point.seconds));
  const marks = points
    .sort((a, b) => b.seconds - a.seconds)
    .map(({ number, seconds, intensity, rate }) =>
      markFor(
        number,
        svg("circle", {
          class: "mark",
          cx: x.at(intensity),
          cy: y.at(rate),
          r: 3 + 6 * Math.sqrt(seconds / longest),
        }),
      ),
    );
  const caption =
    "Larger points take longer. One above the slope found its data in a cache. Copies are in the table only.";
  return chartView(
    caption,
    chart(
      "roofline",
      x,
      y,
      svg("polyline", { class: "roof", points: roof.join(" ") }),
      svg(
        "text",
        { x: CHART.right - 4, y: y.at(peak) - 6, "text-anchor": "end" },
        `float32 peak: ${rounded(peak)} GFLOP/s`,
      ),
      svg(
        "text",
        { x: CHART.left + 14, y: y.at(least * bandwidth) + 10 },
        `memory: ${rounded(bandwidth)} GB/s`,
      ),
      marks,
    ),
    kernelTable(),
  );
}
