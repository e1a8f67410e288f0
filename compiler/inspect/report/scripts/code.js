// A listing. All its text is in the page, so that it can be selected and copied. A stage can have
// 100,000 lines, so each chunk of them is plain text until it comes into view.

const ROW_HEIGHT = 18;
const CHUNK_ROWS = 100;
const MARGIN_LETTERS = 100; // for a line's number and its source
const TOKEN = new RegExp(
  [
    /(?<string>"(?:[^"\\]|\\.)*")/,
    /(?<comment>(?:\/\/|; |# ).*)/,
    /(?<value>[%@?][\w.]+)/,
    /(?<type>\b(?:[fiuq]\d+h?|bf16|bool|index|memref(?=<)|vector(?=<)|float|double|ptr|void)\b)/,
    /(?<op>\b[a-z]+\.[a-z_][\w.]*|(?<=^ {2,8}|^ {2}%\S+ = )[a-z]\w*)/,
    /(?<literal>\b\d[\w.]*(?:(?<=e)[+-]\d+)?)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

// A row is `{listing, line}`, in a diff also with a `sign`, or `{gap}` for lines that are left out.
const rowsOf = (listing, lines, sign) => lines.map((line) => ({ listing, line, sign }));
const textOf = (row) => row.gap ?? textAt(row.listing, row.line);

function highlighted(text, pattern) {
  const kinds = Array(text.length).fill("");
  const paint = (match, kind) => kinds.fill(kind, match.index, match.index + match[0].length);
  for (const token of text.matchAll(TOKEN))
    paint(
      token,
      Object.keys(token.groups).find((name) => token.groups[name]),
    );
  for (const match of pattern ? text.matchAll(pattern) : []) paint(match, "found");
  const parts = [];
  for (let start = 0, end = 0; start < text.length; start = end) {
    while (end < text.length && kinds[end] === kinds[start]) end++;
    const [part, kind] = [text.slice(start, end), kinds[start]];
    parts.push(kind ? html(kind === "found" ? "mark" : "span", { class: kind }, part) : part);
  }
  return parts;
}

class CodeView {
  rows = [];
  pattern = null; // of a search
  current = -1; // the position of the row with a frame
  #letters = 0;
  #sheet = html("div");
  element = html(
    "div",
    { class: "code", tabindex: 0, onkeydown: (x) => this.#press(x) },
    this.#sheet,
  );
  #observer = new IntersectionObserver((entries) => this.#drawChunks(entries), {
    root: this.element,
    rootMargin: "50%",
  });

  // `isChosen` says which rows are marked, and `open` is called for a click on a row's number.
  constructor(isChosen, open) {
    Object.assign(this, { isChosen, open });
  }

  show(rows) {
    this.rows = rows;
    const texts = rows.map((row) => `${row.sign ?? ""}${textOf(row)}\n`);
    const chunks = between(0, Math.ceil(rows.length / CHUNK_ROWS) - 1).map((n) => {
      const own = texts.slice(n * CHUNK_ROWS, (n + 1) * CHUNK_ROWS);
      const style = `height: ${own.length * ROW_HEIGHT}px`;
      return html("div", { class: "chunk", style, "data-first": n * CHUNK_ROWS }, own.join(""));
    });
    this.#letters = largest(texts.map((text) => text.length)) + MARGIN_LETTERS;
    this.#sheet.style.width = `${this.#letters}ch`;
    refill(this.#sheet, chunks);
    this.element.scrollTo(0, 0);
    this.redraw();
  }

  // Chunks that are out of view wait until they come into it.
  redraw() {
    this.#sheet.querySelector(".current")?.classList.remove("current");
    this.#observer.disconnect();
    for (const chunk of this.#sheet.children) this.#observer.observe(chunk);
  }

  // Scrolls to the first of the rows at some positions, unless one is in view.
  keepInView(positions) {
    const { scrollTop, clientHeight } = this.element;
    const isInView = (n) =>
      n * ROW_HEIGHT >= scrollTop && (n + 1) * ROW_HEIGHT <= scrollTop + clientHeight;
    if (positions.length && !positions.some(isInView))
      this.element.scrollTop = positions[0] * ROW_HEIGHT - clientHeight / 4;
  }

  // Frames a row, and scrolls to it and to what the search has found in it.
  frame(position) {
    this.current = position;
    this.keepInView([position]);
    const letter = this.#sheet.offsetWidth / this.#letters;
    const found = this.pattern ? textOf(this.rows[position]).search(this.pattern) * letter : 0;
    const { clientWidth } = this.element;
    this.element.scrollLeft = found > 0.7 * clientWidth ? found - 0.3 * clientWidth : 0;
    this.redraw();
  }

  positionsOf(test) {
    return [...this.rows.keys()].filter((n) => this.rows[n].listing && test(this.rows[n]));
  }

  copyButton() {
    const copy = (event) => {
      event.preventDefault(); // in a summary, a click would also fold the section
      getSelection().selectAllChildren(this.#sheet);
      document.execCommand("copy"); // unlike navigator.clipboard, it works on any origin
      getSelection().removeAllRanges();
    };
    return button("Copy", copy, { class: "tool" });
  }

  #press(event) {
    if (event.key !== "a" || !(event.ctrlKey || event.metaKey)) return;
    getSelection().selectAllChildren(this.#sheet);
    event.preventDefault();
  }

  #drawChunks(entries) {
    for (const { target } of entries.filter(
      (entry) => entry.isIntersecting && entry.target.isConnected,
    )) {
      const first = Number(target.dataset.first);
      const rows = this.rows.slice(first, first + CHUNK_ROWS);
      refill(
        target,
        rows.map((row, n) => this.#drawn(row, first + n)),
      );
      this.#observer.unobserve(target);
    }
  }

  // The number and the source are drawn by the style sheet, which keeps them out of a copy.
  #drawn(row, position) {
    if (row.gap) return html("div", { class: "line gap" }, `${row.gap}\n`);
    const change = { "+": "added", "-": "removed" }[row.sign];
    const kinds = [
      "line",
      change ?? (this.isChosen(row) && "chosen"),
      position === this.current && "current",
    ];
    const margin = (kind, text, onclick) =>
      html("button", { class: kind, "aria-label": text, tabindex: -1, onclick });
    const source = this.#newSource(position);
    return html(
      "div",
      { class: kinds.filter(Boolean).join(" ") },
      margin("row-number", row.line + 1, () => this.open(row)),
      row.sign,
      highlighted(textOf(row), this.pattern),
      source && margin("origin", `${source.label} ${source.module}`, () => selectSource(source)),
      "\n",
    );
  }

  // Where a row comes from, unless the row above says the same.
  #newSource(position) {
    const [above, source] = [this.rows[position - 1], this.rows[position]].map(
      (row) => row?.listing && sourcesAt(row.listing, row.line)[0],
    );
    const isSame = above?.label === source?.label && above?.module === source?.module;
    return isSame || textOf(this.rows[position]).trim() === "}" ? null : source;
  }
}
