// What the selection became at each level of the IR.

const USUAL_ROWS = 12;

function joined(listing, spans) {
  return spans.flatMap((span, n) => [
    ...(n ? [{ gap: "⋯" }] : []),
    ...rowsOf(listing, between(...span)),
  ]);
}

function selectedRows(listing) {
  const isComputed = (line) => !textAt(listing, line).includes("= graph.weight ");
  return rowsOf(
    listing,
    [...listing.lines.keys()].filter((x) => isSelected(listing, x) && isComputed(x)),
  );
}

function functionSpans(listing) {
  const names = distinct([...selection.kernels].map((kernel) => kernel.function));
  return names.map((name) => listing.functions[name]).filter(Boolean);
}

function level(title, stage, rowsIn, isChosen = () => false) {
  const open = (row) => go({ tab: "Stages", stage: stage.name, row: row.line + 1, diff: null });
  const [code, rows] = [new CodeView(isChosen, open), rowsIn(listingOf(stage))];
  code.show(rows.length ? rows : [{ gap: "Nothing is left of it here." }]);
  code.element.style.height = `${(Math.min(code.rows.length, USUAL_ROWS) + 1) * ROW_HEIGHT}px`;
  const heading = html(
    "summary",
    { class: "bar" },
    html("b", {}, title),
    faint(`stage ${stage.name}`),
    spacer(),
    code.copyButton(),
  );
  return html("details", { open: "" }, heading, code.element);
}

function levels() {
  // Equal kernels share a function, whose ops name the module of the first. So only lines count.
  const isOnLine = ({ listing, line }) =>
    sourcesAt(listing, line).some((x) => x.label === selection.line);
  const [first, rewritten, loops] = [data.stages[0], lastStageAt("aten"), lastStageAt("loops")];
  const operators = [
    rewritten && level("aten", first, selectedRows),
    rewritten &&
      rewritten.listing !== first.listing &&
      level("aten, rewritten", rewritten, selectedRows),
  ];
  if (!data.kernels.length) return [operators, level("loops", loops, selectedRows)];
  const kernels = [...selection.kernels];
  const functions = (before) => (listing) =>
    joined(listing, [...before, ...functionSpans(listing)]);
  return [
    operators,
    level(
      "kernel",
      lastStageAt("kernel"),
      (x) =>
        joined(
          x,
          kernels.map(({ span }) => span),
        ),
      isOnLine,
    ),
    level("loops", loops, functions(kernels.map(({ call }) => [call, call])), isOnLine),
    level("LLVM", lastStageAt("llvm"), functions([])),
    level("assembly", lastStageAt("asm"), functions([])),
  ];
}
