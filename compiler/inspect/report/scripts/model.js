// The data that Python has written, and what follows from it.

const report = JSON.parse(byId("data").textContent);
let data; // the function that is shown

const FAMILIES = {
  product: /^(matmul|convolution|depthwise|bands)$/,
  attention: /^attention$/,
  reduction: /^(reduce|scan|scatter_)/,
  movement: /^(copy|gather|scatter|fill)$/,
  other: /^/,
};
const PRODUCTS = /convolution|mm\b|attention/;
const VIEWS = /^(view|permute|expand|(un)?squeeze|slice|select|alias|clone|)$/;

// Shows another function, and gives its objects what the views ask of them.
function load(chosen) {
  data = chosen;
  if (data.lineTimes) return;
  data.seconds = sum(data.kernels.map((kernel) => kernel.seconds ?? 0));
  for (const source of data.sources) {
    const file = data.files[source.file];
    const [, text] = file.lines.find(([number]) => number === source.line);
    Object.assign(source, { label: `${file.name}:${source.line}`, text: text.trim(), seconds: 0 });
  }
  for (const [number, kernel] of data.kernels.entries()) {
    Object.assign(kernel, { number, title: `#${number} ${kernel.function}` }, limitOf(kernel));
    kernel.source = data.sources[kernel.sources[0]];
    kernel.family = Object.keys(FAMILIES).find((name) => FAMILIES[name].test(kernel.kind));
    for (const [n, share] of kernel.shares)
      data.sources[n].seconds += share * (kernel.seconds ?? 0);
  }
  // A module that runs twice is two groups of the graph, and the URL has to tell them apart.
  for (const groups of Map.groupBy(groupsIn(data.tree ?? []), ({ module }) => module).values())
    groups.forEach((group, n) => (group.key = n ? `${group.module} ${n + 1}` : group.module));
  data.sourcesByLine = Map.groupBy(data.sources, (source) => source.label);
  data.lineTimes = new Map([...data.sourcesByLine].map(([label, x]) => [label, secondsOf(x)]));
}

// The least time in which this machine could do a kernel's arithmetic, and move its bytes.
function limitOf({ seconds, flops, bytes, speedUp }) {
  if (!seconds || bytes === null) return {};
  const computing = (flops ?? 0) / (report.roofs.flops * speedUp);
  const moving = bytes / report.roofs.bytes;
  const limit = Math.max(computing, moving);
  return {
    bound: computing > moving ? "compute" : "memory",
    efficiency: limit / seconds,
    lost: Math.max(seconds - limit, 0),
  };
}

const secondsOf = (items) => sum(items.map((item) => item.seconds ?? 0));
const shareOfTime = (seconds) => (data.seconds ? percent(seconds / data.seconds) : "");
const timeAndShare = (seconds) => (seconds ? `${inSeconds(seconds)}, ${shareOfTime(seconds)}` : "");
const rateOf = (kernel, amount) =>
  amount && kernel.seconds ? amount / kernel.seconds / 1e9 : null;

const multiplies = ({ family }) => family === "product" || family === "attention";
const groupsIn = (items) => items.flatMap((x) => (x.items ? [x, ...groupsIn(x.items)] : []));
const numbersIn = (item) => (item.items ? item.items.flatMap(numbersIn) : [item]);
const nodeAt = (number) => data.kernels[number] ?? data.ends[number];
const listingOf = (stage) => data.listings[stage.listing];
const lastStageAt = (level) => data.stages.findLast((stage) => listingOf(stage).level === level);
const textAt = (listing, line) => data.lines[listing.lines[line]];
const sourcesAt = (listing, line) =>
  (data.groups[listing.groups[line]] ?? []).map((n) => data.sources[n]);

// The name that a kernel's result has in the plan.
function tensorOf(kernel) {
  return textAt(listingOf(lastStageAt("kernel")), kernel.span[0]).match(/^ *(%\S+) =/)?.[1] ?? "";
}

// The model's operators in a kernel. A copy or a check that came from a product only serves it.
function operatorsOf(kernel) {
  const all = distinct(
    kernel.sources.toSorted((a, b) => a - b).map((n) => data.sources[n].operator),
  );
  const working = all.filter((name) => !VIEWS.test(name));
  const names = (working.length ? working : all).join(", ");
  const onlyServes =
    !multiplies(kernel) && (kernel.family === "movement" || !kernel.type || PRODUCTS.test(names));
  return names && onlyServes ? `for ${names}` : names;
}
