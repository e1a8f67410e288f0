// What the selection became at each level.

const lastAt = (level) => data.stages.findLast((stage) => listingOf(stage).level === level);
const chosenKernels = () => [...selection.kernels].map((number) => data.kernels[number]);

function joined(listing, spans) {
  return spans.flatMap((span, n) => [
    ...(n ? [{ gap: "⋯" }] : []),
    ...rowsOf(listing, between(...span)),
  ]);
}

function linesOfSelection(listing) {
  const isComputed = (line) => !textOf({ listing, line }).includes("= graph.weight ");
  return rowsOf(
    listing,
    [...listing.lines.keys()].filter((line) => isSelected(listing, line) && isComputed(line)),
  );
}

function functionsOfSelection(listing) {
  const names = new Set(chosenKernels().map((kernel) => kernel.function));
  return [...names].map((name) => listing.functions[name]).filter(Boolean);
}

function section(title, stage, rows, isChosen = () => false) {
  const code = new CodeView(isChosen);
  code.show(rows.length ? rows : [{ gap: "Nothing is left of it here." }]);
  const heading = html(
    "button",
    {
      class: "bar",
      title: "Show only this level, or all again",
      onclick: () => element.classList.toggle("alone"),
    },
    html("b", {}, title),
    html("span", { class: "faint" }, `stage ${stage.name}`),
    html("span", { class: "spacer" }),
    "↕",
  );
  const element = html("section", { "data-level": listingOf(stage).level }, heading, code.element);
  element.style.maxHeight = `${code.rows.length * ROW_HEIGHT + 44}px`;
  element.style.minHeight = `${Math.min(code.rows.length, 4) * ROW_HEIGHT + 44}px`;
  return element;
}

function levels() {
  // Equal kernels share a function, whose ops name the module of the first.
  const isOnLine = ({ listing, line }) =>
    sourcesOf(listing, line).some((n) => placeOf(data.sources[n]) === selection.place);
  const [first, rewritten, kernel, loops, llvm, asm] = [
    data.stages[0],
    ...["aten", "kernel", "loops", "llvm", "asm"].map(lastAt),
  ];
  const sections = [];
  if (rewritten) {
    sections.push(section("aten", first, linesOfSelection(listingOf(first))));
    if (rewritten.listing !== first.listing)
      sections.push(section("aten, rewritten", rewritten, linesOfSelection(listingOf(rewritten))));
  }
  if (!data.kernels.length)
    return [...sections, section("loops", loops, linesOfSelection(listingOf(loops)))];
  const calls = chosenKernels().map(({ call }) => [call, call]);
  const functions = (stage, before = []) =>
    joined(listingOf(stage), [...before, ...functionsOfSelection(listingOf(stage))]);
  return [
    ...sections,
    section(
      "kernel",
      kernel,
      joined(
        listingOf(kernel),
        chosenKernels().map(({ span }) => span),
      ),
      isOnLine,
    ),
    section("loops", loops, functions(loops, calls), isOnLine),
    section("LLVM", llvm, functions(llvm)),
    section("assembly", asm, functions(asm)),
  ];
}

// A line that runs in many modules can be followed in one of them, or in all.
function moduleChoice(source) {
  const modules = [...new Set(sourcesAt(selection.place).map((n) => data.sources[n].module))];
  if (modules.length < 2) return html("span", {}, modules[0]);
  const choice = html(
    "select",
    {
      "aria-label": "Module",
      onchange: () => selectLine(source, modules[choice.selectedIndex] ?? null),
    },
    modules.map((module) => html("option", {}, module || "the model itself")),
    html("option", {}, `all ${modules.length} modules`),
  );
  choice.selectedIndex =
    selection.module === null ? modules.length : modules.indexOf(selection.module);
  return choice;
}

function traceHead() {
  const kernels = chosenKernels(),
    source = data.sources[[...selection.sources][0]];
  const python = data.files[source.file].lines.find(([number]) => number === source.line)[1].trim();
  const seconds = sum(kernels.map((kernel) => kernel.seconds ?? 0));
  const cost =
    kernels.length === 1
      ? timingOf(kernels[0])
      : counted(kernels.length, "kernel") + (seconds ? `, ${inSeconds(seconds)}` : "");
  return html(
    "div",
    { class: "bar" },
    html("h2", {}, selection.title),
    selection.place
      ? moduleChoice(source)
      : html("span", {}, `${labelOf(source)} ${source.module}`),
    html("span", {}, cost),
    html("button", { id: "close", "aria-label": "Close", onclick: () => select({}) }, "✕"),
    python && html("code", {}, python),
  );
}

function drawTrace() {
  const trace = document.getElementById("trace"),
    sources = [...selection.sources].map((n) => data.sources[n]);
  trace.hidden = !sources.length;
  if (trace.hidden) return trace.replaceChildren();
  const remarks = data.remarks.filter((remark) =>
    sources.some((source) => isAbout(remark, source)),
  );
  const items = remarks.map((remark) =>
    html("li", {}, `${remark.stage} `, verdictTag(remark), `: ${remark.message}`),
  );
  trace.replaceChildren(traceHead(), ...(items.length ? [html("ul", {}, items)] : []), ...levels());
}
