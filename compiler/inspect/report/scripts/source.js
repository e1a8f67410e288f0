// The lines of Python that gave ops, each with its share of the time.

const COSTLIEST_LINES = 5;

function costliestLines() {
  const ranked = [...data.lineTimes].filter(([, seconds]) => seconds).sort(([, a], [, b]) => b - a);
  const columns = [
    numberColumn("share", ([, seconds]) => seconds, shareOfTime),
    numberColumn("time", ([, seconds]) => seconds, inSeconds),
    textColumn("costliest lines", ([label]) => label),
    textColumn("", ([label]) => html("code", {}, data.sourcesByLine.get(label)[0].text)),
  ];
  const rows = ranked.slice(0, COSTLIEST_LINES);
  const list = table(columns, rows, ([label]) => clickable(() => selectLine(label)));
  return rows.length > 0 && html("div", { id: "costliest" }, list);
}

function pythonLine(name, [number, text]) {
  const label = `${name}:${number}`;
  const seconds = data.lineTimes.get(label);
  const heat = `--heat: ${seconds ? percent(seconds / data.seconds) : 0}`;
  const parts = [
    html("span", { class: "cost", style: heat }, seconds && shareOfTime(seconds)),
    html("i", {}, `${number}`),
  ];
  if (seconds === undefined) return html("div", { class: "line" }, parts, text);
  const attributes = {
    ...clickable(() => selectLine(label)),
    class: "line used",
    "data-line": label,
  };
  return html("div", attributes, parts, text || faint("(the file is not here)"));
}

function sourceView() {
  const files = data.files.map(({ name, lines }) => [
    html("h3", {}, name),
    lines.map((entry, n) => [
      n > 0 && lines[n - 1][0] + 1 < entry[0] && html("hr"),
      pythonLine(name, entry),
    ]),
  ]);
  const frame = scroller(html("div", { class: "python" }, files));

  function update() {
    const labels = new Set([...selection.sources].map((source) => source.label));
    for (const line of frame.querySelectorAll("[data-line]"))
      line.classList.toggle("chosen", labels.has(line.dataset.line));
    const main = selection.kernel?.source.label ?? selection.line;
    keepInView(
      frame,
      [...frame.querySelectorAll(".chosen")].filter((x) => x.dataset.line === main),
    );
  }

  const hint =
    "Click a line to see what it became. A fused kernel's time is shared among its lines by their work.";
  return { element: column(bar(faint(hint)), costliestLines(), frame), update };
}
