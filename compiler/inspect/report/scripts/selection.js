// What the reader has chosen: a kernel, or a line of Python in one module or in all.

const SELECTION_KEYS = ["kernel", "line", "module"];
const NOTHING = { kernel: null, line: null, module: null, row: null };
let selection;

function readSelection() {
  const kernel = data.kernels[indexAt("kernel", data.kernels.length)];
  if (kernel) {
    const sources = new Set(kernel.sources.map((n) => data.sources[n]));
    return { kernel, sources, kernels: new Set([kernel]) };
  }
  const [line, module] = [state.get("line"), state.get("module")];
  const onLine = data.sourcesByLine.get(line) ?? [];
  const sources = new Set(onLine.filter((source) => module === null || source.module === module));
  const kernels = data.kernels.filter((x) => x.sources.some((n) => sources.has(data.sources[n])));
  return { line, module, sources, kernels: new Set(kernels) };
}

const selectNothing = () => go(NOTHING);
const selectKernel = (kernel, more) => go({ ...NOTHING, kernel: kernel.number, ...more });
const selectLine = (line, module = null) => go({ ...NOTHING, line, module });
const selectSource = (source) => selectLine(source.label, source.module);
const isSelected = (listing, line) =>
  sourcesAt(listing, line).some((x) => selection.sources.has(x));

// The attributes of an element that stands for a kernel.
function forKernel(kernel) {
  return { ...clickable(() => selectKernel(kernel)), "data-kernel": kernel.number };
}

// Marks the elements in `root` that stand for selected kernels, and returns them.
function markKernels(root) {
  return [...root.querySelectorAll("[data-kernel]")].filter((element) =>
    element.classList.toggle("chosen", selection.kernels.has(data.kernels[element.dataset.kernel])),
  );
}

function tooltipOf(kernel, ...more) {
  const { title, type, source, seconds } = kernel;
  const lines = [`${title} ${type}`, operatorsOf(kernel), `${source.label} ${source.module}`];
  return svg("title", {}, [...lines, timeAndShare(seconds), ...more].filter(Boolean).join("\n"));
}
