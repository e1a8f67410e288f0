// The memory plan: where each tensor lies in the arena, and which are alive during each kernel.

function memoryChart(buffers, alive, arena) {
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
  const marks = buffers.map(({ maker, first, last, offset, bytes }) => {
    const [left, top] = [x.at(first), y.at(offset + bytes)];
    const size = { width: x.at(last + 1) - left, height: Math.max(y.at(offset) - top, 1) };
    return markFor(
      maker,
      "rect",
      { x: left, y: top, ...size },
      `${tensorOf(maker)}: ${inBytes(bytes)}`,
    );
  });
  const steps = alive.flatMap((bytes, n) => [n, n + 1].map((at) => `${x.at(at)},${y.at(bytes)}`));
  const width = Math.max(x.at(1) - x.at(0), 2);
  const cursor = svg("rect", {
    class: "cursor",
    y: CHART.top,
    height: CHART.bottom - CHART.top,
    width,
  });
  const picture = chart(
    "memory",
    x,
    y,
    marks,
    svg("polyline", { class: "roof", points: steps.join(" ") }),
    cursor,
  );
  return { picture, moveCursor: (n) => cursor.setAttribute("x", x.at(n)) };
}

function tensorTable(buffers) {
  const total = sum(buffers.map(({ bytes }) => bytes));
  const columns = [
    textColumn("tensor", ({ maker }) => html("code", {}, tensorOf(maker))),
    textColumn("shape", ({ type }) => html("code", {}, type)),
    numberColumn(
      "bytes",
      ({ bytes }) => bytes,
      (bytes) => bytes.toLocaleString("en"),
    ),
    numberColumn("share", ({ bytes }) => bytes / total, percent),
    textColumn("written by", ({ maker }) => maker.title),
    textColumn("alive until", ({ last }) => data.kernels[last].title),
    textColumn("module", ({ maker }) => maker.source.module || maker.source.label),
  ];
  return table(
    columns,
    buffers.toSorted((a, b) => b.bytes - a.bytes),
    ({ maker }) => forKernel(maker),
  );
}

function memoryView() {
  if (!data.memory)
    return { element: note("This function was compiled from loops, so it has no plan.") };
  const buffers = data.memory.buffers
    .filter(({ bytes }) => bytes)
    .map((x) => ({ ...x, maker: data.kernels[x.kernel] }));
  if (!buffers.length)
    return { element: note("No tensor is kept between kernels, so the arena is empty.") };
  const arena = largest(buffers.map(({ offset, bytes }) => offset + bytes));
  const alive = data.kernels.map(() => 0);
  for (const { first, last, bytes } of buffers)
    for (const n of between(first, last)) alive[n] += bytes;
  const peak = alive.indexOf(largest(alive));

  const { picture, moveCursor } = memoryChart(buffers, alive, arena);
  const [heading, frame] = [html("b"), scroller()];
  const slider = html("input", {
    type: "range",
    max: alive.length - 1,
    "aria-label": "Kernel",
    oninput: () => go({ at: slider.value }, { keepsHistory: false }),
  });

  function update(before) {
    const at = indexAt("at", alive.length) ?? peak;
    if (hasMoved(before, "at")) {
      const when = at === peak ? "The peak is" : "There are";
      refill(heading, `${when} ${inBytes(alive[at])}, during ${data.kernels[at].title}`);
      refill(frame, tensorTable(buffers.filter(({ first, last }) => first <= at && at <= last)));
      moveCursor((slider.value = at));
    }
    markKernels(picture);
    keepInView(frame, markKernels(frame));
  }

  const sizes = data.memory.sizes.length ? ` With ${data.memory.sizes.join(", ")}.` : "";
  const caption = `The arena has ${inBytes(arena)} for ${counted(buffers.length, "tensor")}. The line is the sum of those alive.${sizes}`;
  const tools = bar(
    heading,
    spacer(),
    slider,
    button("Peak", () => go({ at: null }), { class: "tool" }),
  );
  return { element: column(legend(caption), picture, tools, frame), update };
}
