// Where the reader is. It is all in the URL's fragment, so Back, a reload and a link return to it.
//
//   function      which function or variant     tab           which view
//   stage, row    a listing, and a line of it   diff, find    how that is shown
//   kernel        the selected kernel, or else  line, module  the selected line of Python
//   toggled       modules opened or folded      at, sort      of Memory, and of Roofline

let state = new URLSearchParams();
let onMove = () => {};

function arrive() {
  const next = new URLSearchParams(location.hash.slice(1));
  if (String(next) === String(state)) return;
  state = next;
  onMove();
}

// Changes some keys. Null removes one, and a list gives several values.
function go(changes, { keepsHistory = true } = {}) {
  const next = new URLSearchParams(state);
  for (const [key, value] of Object.entries(changes)) {
    next.delete(key);
    for (const item of [value ?? []].flat()) next.append(key, item);
  }
  next.sort();
  if (keepsHistory) location.hash = next;
  else location.replace(`#${next}`);
  arrive();
}

// Whether one of these keys has changed since an earlier state. A new view has none.
function hasMoved(before, ...keys) {
  const valuesIn = (place) => JSON.stringify(keys.map((key) => place.getAll(key)));
  return !before || valuesIn(before) !== valuesIn(state);
}

// A key's value as a whole number below `limit`. A link may be damaged, or be for another page.
function indexAt(key, limit) {
  const text = state.get(key) ?? "";
  return /^\d+$/.test(text) && Number(text) < limit ? Number(text) : null;
}
