// The makers of elements. A string child is always a text node, and never markup.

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

function refill(element, ...children) {
  element.replaceChildren();
  filled(element, {}, children);
}

// The attributes that make any element work as a button does.
function clickable(action) {
  return {
    tabindex: 0,
    onclick: () => action(),
    onkeydown: (event) => void (event.key === "Enter" && action()),
  };
}

const byId = (id) => document.getElementById(id);
const button = (text, onclick, attributes) => html("button", { onclick, ...attributes }, text);
const link = (text, onclick) => button(text, onclick, { class: "link" });
const faint = (...text) => html("span", { class: "faint" }, text);
const note = (...text) => html("p", { class: "note" }, text);
const spacer = () => html("span", { class: "spacer" });
const bar = (...children) => html("div", { class: "bar" }, children);
const column = (...children) => html("div", { class: "column" }, children);
const scroller = (...children) => html("div", { class: "scroll" }, children);

// A list of names and values, without those that have no value.
function facts(pairs) {
  const fact = ([name, value]) =>
    html(
      "div",
      {},
      html("dt", {}, name),
      html("dd", typeof value === "string" ? { title: value } : {}, value),
    );
  return html("dl", {}, pairs.filter(([, value]) => value?.length).map(fact));
}

// Scrolls to the first of some elements in a scroller, unless one is wholly in view.
function keepInView(frame, elements) {
  const { left, top } = frame.getBoundingClientRect();
  const [right, bottom] = [left + frame.clientWidth, top + frame.clientHeight];
  const isRow = elements[0] instanceof HTMLElement; // which may be wider than its frame
  const isInView = (element) => {
    const box = element.getBoundingClientRect();
    const isAcross = isRow || (box.left >= left && box.right <= right);
    return isAcross && box.top >= top && box.bottom <= bottom;
  };
  if (![...elements].some(isInView))
    elements[0]?.scrollIntoView({ block: "center", inline: isRow ? "nearest" : "center" });
}

// Calls `move` with each event of a drag that `start` has begun.
function drag(start, move) {
  const stop = new AbortController();
  addEventListener("pointermove", move, { signal: stop.signal });
  for (const end of ["pointerup", "pointercancel"])
    addEventListener(end, () => stop.abort(), { signal: stop.signal });
  start.preventDefault(); // or it would select text
}
