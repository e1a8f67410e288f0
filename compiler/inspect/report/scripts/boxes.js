// The shapes of the graph: boxes, the frames of open modules, and wires. Each takes the attributes
// that say what it does under the pointer.

const BOX = { width: 270, padding: 8, line: 14, letter: 6.4 };

// A module's path, without that of the frame around it. A number keeps its list's name.
function pathWithin(module, outer) {
  const rest = module.startsWith(outer) ? module.slice(outer.length).replace(/^\./, "") : module;
  return /^\d/.test(rest) && outer ? `${outer.split(".").at(-1)}.${rest}` : rest;
}

const titleOf = ({ group, outer }) =>
  pathWithin(group.module, outer) + (group.layers > 1 ? ` ×${group.layers}` : "");

// The text of a box: for each line, what stands left and what stands right.
function linesOf(box) {
  const { group, outer, kernels, nodes } = box;
  const time = secondsOf(kernels) ? inSeconds(secondsOf(kernels)) : "";
  if (group) {
    const kinds = distinct(
      kernels.toSorted((a, b) => b.seconds - a.seconds).map(({ kind }) => kind),
    );
    return [
      [`▸ ${titleOf(box)}`, time],
      [kinds.slice(0, 2).join(", "), counted(kernels.length, "kernel")],
    ];
  }
  if (!kernels.length) return [[nodes[0].title, nodes[0].type]];
  const [{ title, source, type, schedule, precision }] = kernels;
  return [
    [title, time],
    [pathWithin(source.module, outer) || source.label, type],
    [operatorsOf(kernels[0]), multiplies(kernels[0]) ? `${schedule}, ${precision}` : schedule],
  ];
}

function boxText([left, right], n) {
  const room = Math.floor((BOX.width - 2 * BOX.padding) / BOX.letter) - 1;
  const end = shortened(right, Math.max(room - left.length, Math.floor(0.6 * room)));
  const y = (n + 1) * BOX.line + 1;
  return [
    svg("text", { x: BOX.padding, y, class: n ? "" : "title" }, shortened(left, room - end.length)),
    svg(
      "text",
      { x: BOX.width - BOX.padding, y, "text-anchor": "end", class: n ? "faint" : "" },
      end,
    ),
  ];
}

function identityOf({ group, kernels: [kernel] }) {
  if (group) return { class: "folded", "data-module": group.key };
  return kernel ? { class: kernel.family, "data-kernel": kernel.number } : { class: "end" };
}

// The bar along its lower edge is its time, over the `longest` of any box.
function drawBox(box, longest, behaviour) {
  const { group, kernels, x, y, width, height } = box;
  const time = longest && ((width - 8) * secondsOf(kernels)) / longest;
  return svg(
    "g",
    { ...identityOf(box), ...behaviour, transform: `translate(${x - width / 2},${y})` },
    svg("rect", { class: "box", width, height, rx: 5 }),
    svg("rect", { class: "time", x: 4, y: height - 4, width: time, height: 2.5 }),
    box.lines.map(boxText),
    group ? svg("title", {}, group.module) : kernels.map((kernel) => tooltipOf(kernel)),
  );
}

function drawFrame({ x, y, width, height }) {
  return svg("rect", { class: "frame", x: x - width / 2, y, width, height, rx: 8 });
}

function drawFrameTitle(frame, behaviour) {
  const { group, x, y, width } = frame;
  const place = { x: x - width / 2 + BOX.padding, y: y + 15 };
  const text = `▾ ${shortened(titleOf(frame), Math.floor(width / BOX.letter) - 5)}`;
  return svg(
    "text",
    { class: "frame-title", "data-module": group.key, ...place, ...behaviour },
    text,
  );
}

// A wide path that cannot be seen makes the thin one easy to point at.
function drawWire({ group, kernels, nodes: [node], path }, behaviour) {
  const name = group?.module ?? `${kernels.length ? tensorOf(node) : node.title} ${node.type}`;
  const paths = ["hit", "edge"].map((kind) => svg("path", { class: kind, d: path }));
  return svg("g", { class: "wire", ...behaviour }, paths, svg("title", {}, name));
}
