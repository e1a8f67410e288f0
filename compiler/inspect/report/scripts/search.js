// Searching, in a listing and in the graph.

// A value such as %1, a name in quotes and a number at the end match only whole. Case never counts.
function patternOf(query) {
  const [, quoted] = query.match(/^"(.+)"$/) ?? [];
  const text = (quoted ?? query).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (quoted) return new RegExp(`(?<![\\w.])${text}(?![\\w.])`, "gi");
  const end = /^[%@?].*\w$/.test(query) ? "(?![\\w.])" : /\d$/.test(query) ? "(?!\\d)" : "";
  return query ? new RegExp(text + end, "gi") : null;
}

const matches = (pattern, text) => pattern !== null && text.search(pattern) >= 0;

// A field in which Enter steps through the hits, and Shift+Enter back.
class SearchBox {
  #hits = [];
  #at = 0;
  #count = html("span", { class: "hits faint" });
  input = html("input", {
    type: "search",
    placeholder: "Search",
    title: 'Enter gives the next hit. %1 and "aten.add" match only whole names.',
    oninput: () => this.onQuery(this.input.value),
    onkeydown: (event) => void (event.key === "Enter" && this.step(event.shiftKey ? -1 : 1)),
  });
  elements = [this.#count, this.input];

  // `noun` says what is counted. `onHit` gets each hit that is stepped to.
  constructor(noun, onQuery, onHit) {
    Object.assign(this, { noun, onQuery, onHit });
    this.input.ariaLabel = `Search the ${noun}s`;
  }

  setHits(hits) {
    [this.#hits, this.#at] = [hits, 0];
    this.step(0);
  }

  step(by) {
    const { length } = this.#hits;
    this.#at = length && (this.#at + by + length) % length;
    const found = length ? `${this.#at + 1} of ${counted(length, this.noun)}` : "not found";
    this.#count.textContent = this.input.value && found;
    if (length) this.onHit(this.#hits[this.#at]);
  }
}
