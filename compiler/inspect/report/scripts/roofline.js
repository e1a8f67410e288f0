// Each kernel against the two limits of this machine: arithmetic, and the bandwidth of memory.

// Kernels without arithmetic have a strip of their own, left of the logarithmic axis.
const STRIP_WIDTH = 60;

function rooflineChart() {
  const [peak, bandwidth] = [report.roofs.flops / 1e9, report.roofs.bytes / 1e9];
  const timed = data.kernels
    .filter((kernel) => kernel.efficiency)
    .sort((a, b) => b.seconds - a.seconds);
  const computing = timed.filter((kernel) => kernel.flops);
  const speedUps = distinct([
    1,
    ...computing.filter((x) => x.steps.length === 1).map((x) => x.speedUp),
  ]);
  const ridges = speedUps.map((speedUp) => (speedUp * peak) / bandwidth);
  const intensities = [ridges[0] / 4, ...ridges, ...computing.map((x) => x.flops / x.bytes)];
  const x = {
    ...logarithmicAxis(intensities, CHART.left + STRIP_WIDTH, CHART.right),
    title: "FLOP per byte",
  };
  const [least, most] = [x.ticks[0], x.ticks.at(-1)];

  // In the strip, a kernel is as far below the roof as it is below the bandwidth.
  const heightOf = (kernel) =>
    rateOf(kernel, kernel.flops) ?? kernel.efficiency * least * bandwidth;
  const heights = [
    least * bandwidth,
    ...ridges.map((ridge) => ridge * bandwidth),
    ...timed.map(heightOf),
  ];
  const y = { ...logarithmicAxis(heights, CHART.bottom, CHART.top), title: "GFLOP/s" };
  const roofs = ridges.map((ridge, n) => {
    const [floor, top] = [y.at(least * bandwidth), y.at(ridge * bandwidth)];
    const points = `${CHART.left},${floor} ${x.at(least)},${floor} ${x.at(ridge)},${top} ${x.at(most)},${top}`;
    const name = n ? computing.find((kernel) => kernel.speedUp === speedUps[n]).precision : "f32";
    return [
      svg("polyline", { class: n ? "roof estimated" : "roof", points }),
      svg(
        "text",
        { x: CHART.right - 4, y: top - 4, "text-anchor": "end" },
        `${name}: ${rounded(ridge * bandwidth)} GFLOP/s`,
      ),
    ];
  });
  const marks = timed.map((kernel) => {
    const inStrip = CHART.left + STRIP_WIDTH * (0.2 + (0.6 * kernel.number) / data.kernels.length);
    const cx = kernel.flops ? x.at(kernel.flops / kernel.bytes) : inStrip;
    const r = 3 + 6 * Math.sqrt(kernel.seconds / timed[0].seconds);
    return markFor(kernel, "circle", { cx, cy: y.at(heightOf(kernel)), r }, limitText(kernel));
  });
  const labels = [
    chartText({ x: CHART.left + STRIP_WIDTH / 2 - 8, y: CHART.bottom + 15 }, "no FLOP"),
    svg("text", { x: CHART.left + 4, y: CHART.top + 12 }, `memory: ${rounded(bandwidth)} GB/s`),
  ];
  return chart("roofline", x, y, roofs, marks, labels);
}

function limitText({ efficiency, bound }) {
  if (efficiency === undefined) return "";
  return `${percent(efficiency)} of the ${bound} limit${efficiency > 1 && bound === "memory" ? ", from a cache" : ""}`;
}

function kernelTable() {
  const rate = (amount) => (kernel) => rateOf(kernel, kernel[amount]);
  const measured = [
    numberColumn("time", (kernel) => kernel.seconds, inSeconds),
    numberColumn("share", (kernel) => kernel.seconds, shareOfTime),
    numberColumn("lost", (kernel) => kernel.lost, inSeconds),
    numberColumn("of limit", (kernel) => kernel.efficiency, percent),
    textColumn("limit", (kernel) => kernel.bound ?? ""),
    numberColumn("GFLOP/s", rate("flops"), rounded),
    numberColumn("GB/s", rate("bytes"), rounded),
    numberColumn("tasks", (kernel) => kernel.tasks, String),
  ];
  const columns = [
    textColumn("kernel", (kernel) => kernel.title),
    textColumn("schedule", (kernel) => kernel.schedule),
    textColumn("type", (kernel) => kernel.precision),
    ...(data.untimed ? [] : measured),
    textColumn("source", (kernel) => kernel.source.label),
    textColumn("module", (kernel) => kernel.source.module),
  ];
  return sortedTable(columns, data.kernels, forKernel, data.untimed ? "kernel" : "lost");
}

function rooflineView() {
  const caption =
    "Larger points take longer. Lost is the time beyond a kernel's limit. Above 100%, its data was in a cache.";
  const frame = scroller();
  const element = data.untimed
    ? column(note(`The kernels were not timed. ${data.untimed}`), frame)
    : column(legend(caption), rooflineChart(), frame);

  function update(before) {
    if (hasMoved(before, "sort")) refill(frame, kernelTable());
    const chosen = markKernels(element).filter((x) => frame.contains(x));
    if (hasMoved(before, "tab", ...SELECTION_KEYS)) keepInView(frame, chosen);
    else if (hasMoved(before, "sort")) frame.scrollTop = 0;
  }

  return { element, update };
}
