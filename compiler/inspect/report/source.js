// The lines of Python that gave ops, each with its share of the time.

function sourceView() {
  const sources = new Map(data.sources.toReversed().map((source) => [placeOf(source), source]));
  const seconds = new Map();
  for (const kernel of data.kernels) {
    const place = placeOf(mainSourceOf(kernel));
    seconds.set(place, (seconds.get(place) ?? 0) + (kernel.seconds ?? 0));
  }

  function line(file, [number, text]) {
    const place = `${file}:${number}`,
      source = sources.get(place),
      time = seconds.get(place);
    const parts = [
      html("span", { class: "cost" }, time && `${((100 * time) / totalSeconds).toFixed(1)}%`),
      html("i", {}, `${number}`),
      text || (source && "(the file is not here)"),
    ];
    if (!source) return html("div", { class: "line" }, parts);
    const onclick = () => selectLine(source, source.module);
    const element = html(
      "button",
      { class: "line used", "data-line": labelOf(source), onclick },
      parts,
    );
    const isChosen = () => [...selection.sources].some((n) => placeOf(data.sources[n]) === place);
    watch(() => element.classList.toggle("chosen", isChosen()));
    return element;
  }

  const files = data.files.map(({ name, lines }, file) => [
    html("h3", {}, name),
    lines.map((entry, n) => [
      n > 0 && lines[n - 1][0] + 1 < entry[0] && html("hr"),
      line(file, entry),
    ]),
  ]);
  const hint =
    "Click a line to see what it became. A kernel's time is put on the line of its main operator.";
  return html(
    "div",
    { class: "column" },
    html("div", { class: "bar faint" }, hint),
    html("div", { class: "scroll" }, html("div", { class: "python" }, files)),
  );
}
