// The data, and the makers of elements. A string child is always a text node, and never markup.

const data = JSON.parse(document.getElementById("data").textContent);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The attributes that make any element work as a button does.
function clickable(action) {
  return {
    tabindex: 0,
    onclick: action,
    onkeydown: (event) => void (event.key === "Enter" && action()),
  };
}

// A heading that ends in a space is that of a column of numbers.
function table(headings, rows) {
  const kind = (n) => (headings[n].endsWith(" ") ? { class: "number" } : {});
  const row = ({ attributes = {}, cells }) =>
    html(
      "tr",
      attributes,
      cells.map((cell, n) => html("td", kind(n), cell)),
    );
  return html(
    "table",
    {},
    html(
      "thead",
      {},
      html(
        "tr",
        {},
        headings.map((text, n) => html("th", kind(n), text)),
      ),
    ),
    html("tbody", {}, rows.map(row)),
  );
}

const note = (...text) => html("p", { class: "note" }, text);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const between = (first, last) => Array.from({ length: last + 1 - first }, (_, n) => first + n);
const rounded = (number) =>
  Number(number.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function inUnits(number, units) {
  const [size, unit] = units.find(([size]) => number >= size) ?? units.at(-1);
  return `${rounded(number / size)} ${unit}`;
}

const inBytes = (bytes) =>
  inUnits(bytes, [
    [1e9, "GB"],
    [1e6, "MB"],
    [1e3, "kB"],
    [1, "B"],
  ]);
const inSeconds = (seconds) =>
  inUnits(seconds, [
    [1, "s"],
    [1e-3, "ms"],
    [1e-6, "µs"],
  ]);
