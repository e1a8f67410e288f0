// Axes and frames for the charts.

const CHART = { width: 900, height: 340, left: 70, right: 880, top: 16, bottom: 298 };

function legend(caption) {
  const key = (family) => html("span", { class: family }, `■ ${family}`);
  return html("div", { class: "bar legend" }, Object.keys(FAMILIES).map(key), faint(caption));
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

function chartText(attributes, text) {
  return svg("text", { class: "faint", "text-anchor": "middle", ...attributes }, text);
}

function chart(id, x, y, ...marks) {
  const { width, height, left, right, top, bottom } = CHART;
  return svg(
    "svg",
    { id, class: "chart", viewBox: `0 0 ${width} ${height}` },
    x.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      chartText({ x: x.at(tick), y: bottom + 15 }, x.label(tick)),
    ]),
    y.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      chartText({ x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, y.label(tick)),
    ]),
    chartText({ x: (left + right) / 2, y: height - 8 }, x.title),
    chartText({ transform: `translate(14,${(top + bottom) / 2}) rotate(-90)` }, y.title),
    marks,
  );
}

// A shape in a chart that stands for a kernel.
function markFor(kernel, shape, attributes, ...notes) {
  const mark = svg(shape, { class: "mark", ...attributes });
  return svg(
    "g",
    { class: kernel.family, ...forKernel(kernel) },
    mark,
    tooltipOf(kernel, ...notes),
  );
}
