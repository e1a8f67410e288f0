// The graph: a box for each kernel, in frames for the modules. A folded module is one box.

const elementsOf = (items) => items.map((item) => item.element);

// The groups that the reader has opened or folded. One with the selected kernel is always open.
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

function kernelsMatching(query) {
  const pattern = patternOf(query);
  return data.kernels.filter((kernel) => {
    const modules = kernel.sources.map((n) => data.sources[n].module);
    const { title, schedule, precision } = kernel;
    const words = [title, schedule, precision, tensorOf(kernel), operatorsOf(kernel), ...modules];
    return matches(pattern, words.join(" "));
  });
}

function markWires(boxes, kind, isOn) {
  for (const box of boxes) box.wire.classList.toggle(kind, isOn);
}

// The attributes that light the wires of some boxes up, while the pointer is over an element.
function lighting(boxes) {
  return {
    onpointerenter: () => markWires(boxes, "lit", true),
    onpointerleave: () => markWires(boxes, "lit", false),
  };
}

function foldingButtons() {
  const folded = groupsIn(data.tree).filter((group) => group.folded);
  return [
    button("Open all", () => go({ toggled: folded.map(({ key }) => key) }), { class: "tool" }),
    button("Fold layers", () => go({ toggled: null }), { class: "tool" }),
  ];
}

function graphView() {
  if (!data.tree)
    return { element: note("This function was compiled from loops, so it has no graph.") };
  const zoom = new Zoom("graph");
  const search = new SearchBox(
    "kernel",
    (query) => search.setHits(kernelsMatching(query)),
    (kernel) => go({ ...NOTHING, kernel: kernel.number }, { keepsHistory: false }),
  );
  let toggled = null;
  let boxes = [];
  let anchor = null; // the group under the last click, which stays in place as it opens or folds

  function toggle({ group, element }) {
    const holdsSelection = numbersIn(group).includes(selection.kernel?.number);
    const next = new Set(toggled);
    if (!next.delete(group.key)) next.add(group.key);
    anchor = { group, was: element.getBoundingClientRect() };
    go({ toggled: [...next], ...(holdsSelection && NOTHING) });
  }

  // What the last selection has opened stays open, so that nothing moves under a click.
  function choose(box) {
    if (box.group) toggle(box);
    else if (box.kernels.length) selectKernel(box.kernels[0], { toggled: [...toggled] });
    else keepInView(zoom.element, [box.element]);
  }

  function draw() {
    const root = visibleGraph(toggled);
    layOut(root);
    boxes = boxesIn(root);
    const frames = groupsIn(root.items);
    const longest = largest(boxes.map((box) => secondsOf(box.kernels)));
    for (const frame of frames) frame.element = drawFrame(frame);
    for (const box of boxes) {
      const onclick = () => choose(box);
      box.wire = drawWire(box, { onclick, ...lighting([box]) });
      box.element = drawBox(box, longest, {
        ...clickable(onclick),
        ...lighting([box, ...box.reads]),
      });
    }
    const titles = frames.map((frame) =>
      drawFrameTitle(
        frame,
        clickable(() => toggle(frame)),
      ),
    );
    const wires = boxes.map((box) => box.wire);
    zoom.show(root, elementsOf(frames), wires, titles, elementsOf(boxes));
    if (!anchor) return;
    const { element } = [...frames, ...boxes].find(({ group }) => group === anchor.group);
    zoom.keepAt(element, anchor.was);
    element.scrollIntoView({ block: "nearest" });
  }

  function update() {
    const wanted = toggledModules();
    const isDrawn = toggled?.size === wanted.size && [...wanted].every((key) => toggled.has(key));
    toggled = wanted;
    if (!isDrawn) draw();
    const chosen = boxes.filter((box) => box.kernels.some((x) => selection.kernels.has(x)));
    for (const box of boxes) box.element.classList.toggle("chosen", chosen.includes(box));
    markWires(boxes, "chosen", false);
    if (selection.kernel) markWires([...chosen, ...chosen[0].reads], "chosen", true);
    if (!anchor) keepInView(zoom.element, elementsOf(chosen));
    anchor = null;
  }

  const tools = bar(zoom.buttons, foldingButtons(), spacer(), search.elements);
  return { element: column(tools, zoom.element, legend()), update };
}
