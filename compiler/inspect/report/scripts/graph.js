// The graph: a box for each kernel, in frames for the modules. A folded module is one box.

const BOX = { width: 270, padding: 8, line: 14, letter: 6.4 };

const numbersIn = (entry) => (entry.items ? entry.items.flatMap(numbersIn) : [entry]);
const groupsIn = (entries) => entries.flatMap((x) => (x.items ? [x, ...groupsIn(x.items)] : []));

// The modules that are otherwise than at first. One with the selected kernel is always open.
function toggledModules() {
  const toggled = new Set(state.getAll("toggled"));
  for (const group of groupsIn(data.tree)) {
    if (numbersIn(group).includes(selection.kernel?.number))
      toggled[group.folded ? "add" : "delete"](group.key);
  }
  return toggled;
}

// The frames and the boxes that are shown, as `layOut` takes them.
function visibleGraph(toggled) {
  const boxOf = new Map();

  function item(entry, outer) {
    const group = entry.items && entry;
    if (group && group.folded === toggled.has(group.key))
      return { group, outer, items: group.items.map((inner) => item(inner, group.module)) };
    const numbers = numbersIn(entry);
    const box = { group, outer, nodes: numbers.map(nodeAt), width: BOX.width };
    box.kernels = numbers.flatMap((n) => data.kernels[n] ?? []);
    box.lines = linesOf(box);
    box.height = box.lines.length * BOX.line + BOX.padding + 2;
    for (const number of numbers) boxOf.set(number, box);
    return box;
  }

  const root = { items: data.tree.map((entry) => item(entry, "")) };
  for (const box of boxesIn(root)) {
    const reads = box.nodes.flatMap((node) => node.reads.map((number) => boxOf.get(number)));
    box.reads = distinct(reads).filter((read) => read !== box);
  }
  return root;
}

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

function graphView() {
  if (!data.tree)
    return { element: note("This function was compiled from loops, so it has no graph.") };
  const zoom = new Zoom();
  const search = new SearchBox("kernel", find, (kernel) =>
    go({ ...NOTHING, kernel: kernel.number }, { keepsHistory: false }),
  );
  let [toggled, boxes, anchor] = [null, [], null];
  zoom.picture.id = "graph";
  // A module that runs twice is two groups, and the URL has to tell them apart.
  for (const parts of Map.groupBy(groupsIn(data.tree), ({ module }) => module).values())
    parts.forEach((group, n) => (group.key = n ? `${group.module} ${n + 1}` : group.module));

  function find(query) {
    const pattern = patternOf(query);
    const modules = (kernel) => kernel.sources.map((n) => data.sources[n].module);
    const words = (x) => [
      x.title,
      x.schedule,
      x.precision,
      tensorOf(x),
      operatorsOf(x),
      ...modules(x),
    ];
    search.setHits(data.kernels.filter((kernel) => matches(pattern, words(kernel).join(" "))));
  }

  function toggle({ group, element }) {
    const holdsSelection = numbersIn(group).includes(selection.kernel?.number);
    const next = new Set(toggled);
    if (!next.delete(group.key)) next.add(group.key);
    anchor = { group, was: element.getBoundingClientRect() };
    go({ toggled: [...next], ...(holdsSelection && NOTHING) });
  }

  // What the selection has opened stays open, so that nothing moves under a click.
  const choose = (box) =>
    box.group
      ? toggle(box)
      : box.kernels[0] && selectKernel(box.kernels[0], { toggled: [...toggled] });
  const light = (wires, kind, isOn) =>
    wires.forEach((box) => box.wire.classList.toggle(kind, isOn));
  const lighting = (wires) => ({
    onpointerenter: () => light(wires, "lit", true),
    onpointerleave: () => light(wires, "lit", false),
  });

  function drawWire(box) {
    const [node] = box.nodes;
    const name =
      box.group?.module ?? `${box.kernels.length ? tensorOf(node) : node.title} ${node.type}`;
    const paths = ["hit", "edge"].map((kind) => svg("path", { class: kind, d: box.path }));
    const onclick = () => (choose(box), keepInView(zoom.element, [box.element]));
    return (box.wire = svg(
      "g",
      { class: "wire", onclick, ...lighting([box]) },
      paths,
      svg("title", {}, name),
    ));
  }

  function drawBox(box, longest) {
    const { group, kernels, x, y, width, height } = box;
    const family = group ? "folded" : (kernels[0]?.family ?? "end");
    const names = group
      ? { "data-module": group.key }
      : kernels.length
        ? { "data-kernel": kernels[0].number }
        : {};
    const attributes = { class: family, transform: `translate(${x - width / 2},${y})`, ...names };
    return (box.element = svg(
      "g",
      { ...attributes, ...clickable(() => choose(box)), ...lighting([box, ...box.reads]) },
      svg("rect", { class: "box", width, height, rx: 5 }),
      longest &&
        svg("rect", {
          class: "time",
          x: 4,
          y: height - 4,
          height: 2.5,
          width: ((width - 8) * secondsOf(kernels)) / longest,
        }),
      box.lines.map(boxText),
      group ? svg("title", {}, group.module) : kernels.map((kernel) => tooltipOf(kernel)),
    ));
  }

  function drawFrame(frame) {
    const { x, y, width, height } = frame;
    return (frame.element = svg("rect", {
      class: "frame",
      x: x - width / 2,
      y,
      width,
      height,
      rx: 8,
    }));
  }

  function drawTitle(frame) {
    const { group, x, y, width } = frame;
    const attributes = { x: x - width / 2 + BOX.padding, y: y + 15, "data-module": group.key };
    const text = `▾ ${shortened(titleOf(frame), Math.floor(width / BOX.letter) - 5)}`;
    return svg(
      "text",
      { class: "frame-title", ...attributes, ...clickable(() => toggle(frame)) },
      text,
    );
  }

  function draw() {
    const root = visibleGraph(toggled);
    layOut(root);
    const framesIn = ({ items }) =>
      items.flatMap((item) => (item.items ? [item, ...framesIn(item)] : []));
    const frames = framesIn(root);
    boxes = boxesIn(root);
    const longest = largest(boxes.map((box) => secondsOf(box.kernels)));
    zoom.show(
      root,
      frames.map(drawFrame),
      boxes.map(drawWire),
      frames.map(drawTitle),
      boxes.map((box) => drawBox(box, longest)),
    );
    if (!anchor) return;
    const { element } = [...frames, ...boxes].find(({ group }) => group === anchor.group);
    zoom.keepAt(element, anchor.was);
    element.scrollIntoView({ block: "nearest" });
  }

  function update() {
    const [wanted, isAnchored] = [toggledModules(), anchor !== null];
    const isDrawn = toggled?.size === wanted.size && [...wanted].every((x) => toggled.has(x));
    toggled = wanted;
    if (!isDrawn) draw();
    anchor = null;
    const chosen = boxes.filter((box) =>
      box.element.classList.toggle(
        "chosen",
        box.kernels.some((kernel) => selection.kernels.has(kernel)),
      ),
    );
    light(boxes, "chosen", false);
    if (selection.kernel) light([...chosen, ...chosen[0].reads], "chosen", true);
    if (!isAnchored)
      keepInView(
        zoom.element,
        chosen.map((box) => box.element),
      );
  }

  const all = (isOpen) => () => {
    const modules = groupsIn(data.tree)
      .filter((group) => isOpen && group.folded)
      .map((x) => x.key);
    go({ toggled: modules });
  };
  const folding = [
    button("Open all", all(true), { class: "tool" }),
    button("Fold layers", all(false), { class: "tool" }),
  ];
  return {
    element: column(bar(zoom.buttons, folding, spacer(), search.elements), zoom.element, legend()),
    update,
  };
}
