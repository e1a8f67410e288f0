// The graph, from the top down: a box for each kernel, around the operators that were fused into it.

const BOX = { width: 300, padding: 8, gap: 26, head: 36, chip: 20, letter: 6.3 };
const VIEWS = new Set([
  "view",
  "permute",
  "expand",
  "unsqueeze",
  "squeeze",
  "slice",
  "select",
  "alias",
  "clone",
]);

function fitted(text, width) {
  const most = Math.floor(width / BOX.letter);
  return text.length > most ? `…${text.slice(1 - most)}` : text;
}

// The operators of a kernel in rows, in the model's order. Equal ones are counted.
function chipsOf(kernel) {
  const counts = new Map(),
    chips = [],
    room = BOX.width - 2 * BOX.padding;
  for (const { operator } of kernel.sources.toSorted((a, b) => a - b).map((n) => data.sources[n])) {
    if (operator) counts.set(operator, (counts.get(operator) ?? 0) + 1);
  }
  let x = 0,
    row = 0;
  for (const [name, count] of counts) {
    const text = fitted(count > 1 ? `${name} ×${count}` : name, room - 10),
      width = text.length * BOX.letter + 10;
    if (x + width > room) [x, row] = [0, row + 1];
    chips.push({
      text,
      width,
      x: BOX.padding + x,
      y: BOX.head + row * BOX.chip,
      isView: VIEWS.has(name),
    });
    x += width + 4;
  }
  return chips;
}

function graphNodes() {
  const end = (title, type, reads) => ({ title, type, reads, chips: [], height: 24 });
  const nodes = new Map(
    data.ends.inputs.map(({ name, type }, n) => [-1 - n, end(`input ${name ?? n}`, type, [])]),
  );
  data.kernels.forEach((kernel, number) => {
    const chips = chipsOf(kernel),
      height = chips.length ? chips.at(-1).y + BOX.chip + 3 : BOX.head;
    nodes.set(number, {
      number,
      title: nameOf(number),
      type: kernel.type,
      reads: kernel.reads,
      chips,
      height,
    });
  });
  data.ends.outputs.forEach(({ type, reads }, n) =>
    nodes.set(`output ${n}`, end(`output ${n}`, type, reads)),
  );
  for (const node of nodes.values()) node.reads = node.reads.map((key) => nodes.get(key));
  return [...nodes.values()];
}

// Each node is put just above its first reader, and under the middle of what it reads.
function layOut(nodes) {
  for (const node of nodes) node.rank = largest(node.reads.map((read) => read.rank + 1));
  for (const node of nodes.toReversed()) {
    node.rank = node.latest ?? node.rank;
    for (const read of node.reads) read.latest = Math.min(read.latest ?? Infinity, node.rank - 1);
  }
  const ranks = [
    ...Map.groupBy(
      nodes.toSorted((a, b) => a.rank - b.rank),
      (node) => node.rank,
    ).values(),
  ];
  const pitch = BOX.width + BOX.gap,
    middleOf = (node) => sum(node.reads.map(({ x }) => x)) / (node.reads.length || 1);
  let y = BOX.gap;
  for (const rank of ranks) {
    rank.sort((a, b) => middleOf(a) - middleOf(b));
    rank.forEach((node, n) => Object.assign(node, { x: (n - (rank.length - 1) / 2) * pitch, y }));
    y += largest(rank.map((node) => node.height)) + BOX.gap;
  }
  return { width: (largest(ranks.map((rank) => rank.length)) + 0.6) * pitch, height: y };
}

// An edge that skips some ranks goes round them.
function edge(from, to) {
  const [bottom, span] = [from.y + from.height, to.rank - from.rank];
  if (span === 1) {
    const middle = (bottom + to.y) / 2;
    return svg("path", {
      class: "edge",
      d: `M${from.x},${bottom} C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}`,
    });
  }
  const side = from.x < 0 ? -1 : 1,
    [x1, x2] = [from.x, to.x].map((x) => x + (side * BOX.width) / 2);
  const out = side * (Math.max(side * x1, side * x2) + Math.min(18 + 10 * span, 110)),
    [y1, y2] = [bottom - 12, to.y + 12];
  return svg("path", {
    class: span > 8 ? "edge long" : "edge",
    d: `M${x1},${y1} C${out},${y1} ${out},${y2} ${x2},${y2}`,
  });
}

function box(node) {
  const kernel = data.kernels[node.number],
    right = BOX.width - BOX.padding,
    half = BOX.width / 2;
  const time = kernel?.seconds ? inSeconds(kernel.seconds) : "",
    source = kernel && mainSourceOf(kernel);
  const group = svg(
    "g",
    {
      transform: `translate(${node.x - half},${node.y})`,
      class: kernel ? kindOf(kernel) : "faint",
    },
    svg("rect", { class: "box", width: BOX.width, height: node.height, rx: kernel ? 6 : 12 }),
    svg("text", { x: BOX.padding, y: 16, class: "title" }, fitted(node.title, half)),
    svg("text", { x: right, y: 16, "text-anchor": "end", class: "faint" }, fitted(node.type, half)),
    node.chips.map(({ text, width, x, y, isView }) => [
      svg("rect", { class: "chip", x, y, width, height: BOX.chip - 3, rx: 3 }),
      svg(
        "text",
        { x: x + width / 2, y: y + 12, "text-anchor": "middle", class: isView ? "faint" : "" },
        text,
      ),
    ]),
  );
  if (!kernel) return group;
  group.append(
    tooltipOf(node.number),
    svg(
      "text",
      { x: BOX.padding, y: 30, class: "faint" },
      fitted(source.module || labelOf(source), right - 60),
    ),
    svg("text", { x: right, y: 30, "text-anchor": "end" }, time),
  );
  return forKernel(node.number, group);
}

function graphView() {
  if (!data.ends) return note("This function was compiled from loops, so it has no graph.");
  const nodes = graphNodes(),
    { width, height } = layOut(nodes);
  const picture = svg(
    "svg",
    { id: "graph", width, height, viewBox: `${-width / 2} 0 ${width} ${height}` },
    nodes.map((node) => node.reads.map((read) => edge(read, node))),
    nodes.map(box),
  );
  const scroll = html("div", { class: "scroll" }, picture);
  new ResizeObserver(() => (scroll.scrollLeft = (width - scroll.clientWidth) / 2)).observe(scroll);
  return chartView(
    "Each box is one kernel, and holds the operators that were fused into it.",
    scroll,
  );
}
