// A highlighted listing. Only the rows in view exist, since a stage can have 100,000 lines.

const ROW_HEIGHT = 18;
const TOKEN = new RegExp(
  [
    /(?<string>"(?:[^"\\]|\\.)*")/,
    /(?<comment>(?:\/\/|; |# ).*)/,
    /(?<value>[%@][\w.]+)/,
    /(?<type>\b(?:[fiu]\d+|bf16|bool|index|memref|vector(?=<)|float|double|ptr|void)\b)/,
    /(?<op>\b[a-z]+\.[a-z_][\w.]*|(?<=^ {2,8}|^ {2}%\S+ = )[a-z]\w*)/,
    /(?<literal>\b\d[\w.]*(?:(?<=e)[+-]\d+)?)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

const textOf = (row) => data.lines[row.listing.lines[row.line]];
const sourcesOf = (listing, line) => data.groups[listing.groups[line]] ?? [];
const isSelected = (listing, line) =>
  sourcesOf(listing, line).some((n) => selection.sources.has(n));
const rowsOf = (listing, lines) => lines.map((line) => ({ listing, line }));

function highlighted(text, query) {
  const kinds = Array(text.length).fill("");
  for (const token of text.matchAll(TOKEN)) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name]);
    kinds.fill(kind, token.index, token.index + token[0].length);
  }
  const lower = text.toLowerCase();
  for (
    let at = query ? lower.indexOf(query) : -1;
    at >= 0;
    at = lower.indexOf(query, at + query.length)
  ) {
    kinds.fill("found", at, at + query.length);
  }
  const parts = [];
  for (let start = 0, end = 0; start < text.length; start = end) {
    while (end < text.length && kinds[end] === kinds[start]) end++;
    const part = text.slice(start, end),
      kind = kinds[start];
    parts.push(
      kind === "found" ? html("mark", {}, part) : kind ? html("span", { class: kind }, part) : part,
    );
  }
  return parts;
}

// A row is `{listing, line, change}`, or `{gap}` with a text in place of lines left out.
class CodeView {
  constructor(isChosen = (row) => isSelected(row.listing, row.line)) {
    Object.assign(this, { isChosen, rows: [], query: "", hit: -1, window: html("div") });
    this.sheet = html("div", {}, this.window);
    this.element = html(
      "div",
      { class: "code", tabindex: 0, onscroll: () => this.draw() },
      this.sheet,
    );
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  show(rows) {
    this.rows = rows;
    this.sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.reveal(0);
  }

  reveal(position, rowsAbove = 3) {
    this.element.scrollTop = (position - rowsAbove) * ROW_HEIGHT;
    this.draw();
  }

  draw() {
    const first = Math.floor(this.element.scrollTop / ROW_HEIGHT);
    const rows = this.rows.slice(first, first + 2 + this.element.clientHeight / ROW_HEIGHT);
    this.window.style.top = `${first * ROW_HEIGHT}px`;
    this.window.replaceChildren(...rows.map((row, n) => this.drawn(row, first + n)));
  }

  drawn(row, position) {
    if ("gap" in row) return html("div", { class: "line gap" }, html("i"), row.gap);
    const kinds = [
      "line",
      row.change ?? (this.isChosen(row) && "chosen"),
      position === this.hit && "hit",
    ];
    const sign = { added: "+", removed: "-" }[row.change] ?? "";
    return html(
      "div",
      { class: kinds.filter(Boolean).join(" ") },
      html("i", {}, `${sign}${row.line + 1}`),
      highlighted(textOf(row), this.query),
      this.origin(row, position),
    );
  }

  // Where a line comes from, unless the line above says the same.
  origin(row, position) {
    const sourceOf = (row) => row?.listing && data.sources[sourcesOf(row.listing, row.line)[0]];
    const source = sourceOf(row),
      above = sourceOf(this.rows[position - 1]);
    if (!source || textOf(row).trim() === "}") return null;
    if (above && placeOf(above) === placeOf(source) && above.module === source.module) return null;
    const text = `${labelOf(source)} ${source.module}`;
    return html(
      "button",
      { class: "origin", onclick: () => selectLine(source, source.module) },
      text,
    );
  }
}
