// What the user has chosen: some operators of the model, and the kernels that they are in.

const selection = { title: "", place: null, module: null, sources: new Set(), kernels: new Set() };
const watchers = [];

const placeOf = (source) => `${source.file}:${source.line}`;
const labelOf = (source) => `${data.files[source.file].name}:${source.line}`;
const mainSourceOf = (kernel) => data.sources[kernel.sources[0]];
const nameOf = (number) => `#${number} ${data.kernels[number].function}`;
const totalSeconds = sum(data.kernels.map((kernel) => kernel.seconds ?? 0));

const KINDS = {
  matmul: "product",
  convolution: "product",
  winograd: "product",
  depthwise: "product",
  inner: "product",
  bands: "product",
  attention: "attention",
  reduce: "rows",
};
const kindOf = (kernel) => `kind-${KINDS[kernel.function.split("_")[0]] ?? "other"}`;

function sourcesAt(place) {
  return [...data.sources.keys()].filter((n) => placeOf(data.sources[n]) === place);
}

function select(chosen) {
  Object.assign(
    selection,
    { title: "", place: null, module: null, sources: new Set(), kernels: new Set() },
    chosen,
  );
  for (const watcher of watchers) watcher();
}

// A line may run in many modules. Without `module`, it is chosen in all of them.
function selectLine(source, module = null) {
  const place = placeOf(source);
  const sources = new Set(
    sourcesAt(place).filter((n) => module === null || data.sources[n].module === module),
  );
  const kernels = [...data.kernels.keys()].filter((n) =>
    data.kernels[n].sources.some((s) => sources.has(s)),
  );
  select({ title: labelOf(source), place, module, sources, kernels: new Set(kernels) });
}

function selectKernel(number) {
  select({
    title: nameOf(number),
    sources: new Set(data.kernels[number].sources),
    kernels: new Set([number]),
  });
}

function watch(watcher) {
  watchers.push(watcher);
  watcher();
}

// Makes an element stand for a kernel: a click chooses that, and it shows when that is chosen.
function forKernel(number, element) {
  watch(() => element.classList.toggle("chosen", selection.kernels.has(number)));
  return filled(element, { ...clickable(() => selectKernel(number)), "data-kernel": number }, []);
}

function timingOf(kernel) {
  if (!kernel.seconds) return "";
  const rate = (amount, unit) =>
    amount ? `, ${rounded(amount / kernel.seconds / 1e9)} ${unit}` : "";
  return inSeconds(kernel.seconds) + rate(kernel.flops, "GFLOP/s") + rate(kernel.bytes, "GB/s");
}

function tooltipOf(number) {
  const kernel = data.kernels[number],
    source = mainSourceOf(kernel);
  const lines = [
    `${nameOf(number)} ${kernel.type}`,
    `${labelOf(source)} ${source.module}`,
    timingOf(kernel),
  ];
  return svg("title", {}, lines.join("\n"));
}
