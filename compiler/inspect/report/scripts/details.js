// The facts about the selected kernel or line, at the top of the panel.

function kernelLinks(numbers) {
  return numbers.map((n) => {
    const { title } = nodeAt(n);
    return data.kernels[n] ? link(title, () => selectKernel(data.kernels[n])) : faint(title);
  });
}

function scheduleOf(kernel) {
  const text = ({ kind, schedule, parameters }) => {
    const settings = parameters.map(([name, value]) => `${name} ${[value].flat().join("×")}`);
    return html(
      "div",
      {},
      kernel.steps.length > 1 && `${kind}: `,
      html("b", {}, schedule),
      ` ${settings.join(", ")}`,
    );
  };
  return kernel.schedule && kernel.steps.map(text);
}

function speedOf(kernel) {
  const [flops, bytes] = [rateOf(kernel, kernel.flops), rateOf(kernel, kernel.bytes)];
  const parts = [
    flops && `${rounded(flops)} GFLOP/s`,
    bytes && `${rounded(bytes)} GB/s`,
    limitText(kernel),
  ];
  return parts.filter(Boolean).join(", ");
}

function kernelDetails(kernel) {
  const nodes = [...data.kernels.entries(), ...Object.entries(data.ends)];
  const readers = nodes.filter(([, node]) => node.reads.includes(kernel.number)).map(([n]) => n);
  const calls = kernel.calls > 1 ? `, in ${counted(kernel.calls, "call")}` : "";
  const parts = [
    ...Map.groupBy(
      kernel.shares,
      ([n]) => `${data.sources[n].label} ${data.sources[n].module}`,
    ).values(),
  ]
    .map((shares) => ({
      ...data.sources[shares[0][0]],
      share: sum(shares.map(([, share]) => share)),
    }))
    .sort((a, b) => b.share - a.share);
  const columns = [
    numberColumn("work", ({ share }) => share, percent),
    textColumn("line", ({ label }) => label),
    textColumn("module", ({ module }) => module),
    textColumn("", ({ text }) => html("code", {}, text)),
  ];
  return [
    facts([
      ["operators", operatorsOf(kernel)],
      ["result", kernel.type && [html("code", {}, `${tensorOf(kernel)} : ${kernel.type}`)]],
      ["schedule", scheduleOf(kernel)],
      ["precision", kernel.precision],
      ["padding", kernel.skipsPadding && "skipped"],
      [
        "time",
        data.untimed ? "" : kernel.calls ? timeAndShare(kernel.seconds) + calls : "it did not run",
      ],
      ["speed", speedOf(kernel)],
      ["tasks", kernel.tasks?.toLocaleString("en")],
      ["reads", kernelLinks(kernel.reads)],
      ["read by", kernelLinks(readers)],
    ]),
    html(
      "div",
      { class: "parts" },
      table(columns, parts, (source) => clickable(() => selectSource(source))),
    ),
  ];
}

// A line may run in many modules. It can be followed in one of them, or in all.
function lineDetails(line) {
  const sources = data.sourcesByLine.get(line);
  const modules = [...Map.groupBy(sources, (source) => source.module)]
    .map(([module, own]) => ({
      module,
      name: module || "the model itself",
      seconds: secondsOf(own),
    }))
    .sort((a, b) => b.seconds - a.seconds);
  const total = {
    module: null,
    name: `all ${modules.length} modules`,
    seconds: secondsOf(sources),
  };
  const times = [
    numberColumn("time", (x) => x.seconds, inSeconds),
    numberColumn("share", (x) => x.seconds, shareOfTime),
  ];
  const list = table(
    [...(data.untimed ? [] : times), textColumn("module", ({ name }) => name)],
    modules.length > 1 ? [total, ...modules] : modules,
    ({ module }) => ({
      ...clickable(() => selectLine(line, module)),
      class: module === selection.module ? "chosen" : "",
    }),
  );
  return [
    facts([
      ["code", sources[0].text && [html("code", {}, sources[0].text)]],
      ["kernels", kernelLinks([...selection.kernels].map((kernel) => kernel.number))],
    ]),
    html("div", { class: "parts" }, list),
  ];
}

function remarkList() {
  const item = (remark) =>
    html("li", {}, `${remark.stage} `, verdictTag(remark), `: ${remark.message}`);
  const byText = new Map(
    data.remarks.filter(isAboutSelection).map((x) => [x.stage + x.message, x]),
  );
  const items = [...byText.values()].map(item);
  return items.length > 0 && html("ul", {}, items);
}
