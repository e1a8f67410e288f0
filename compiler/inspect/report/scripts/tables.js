// Tables. A column has a `title`, and `show` for a row's cell. One of numbers also has `value`.

const textColumn = (title, show) => ({ title, show });

// A row whose value is missing gets an empty cell.
function numberColumn(title, value, format) {
  return { title, value, show: (row) => (Number.isFinite(value(row)) ? format(value(row)) : "") };
}

function table(columns, rows, attributesOf = () => ({}), heading = ({ title }) => title) {
  const style = (column) => (column.value ? { class: "number" } : {});
  const cells = (tag, show) => columns.map((column) => html(tag, style(column), show(column)));
  const body = rows.map((row) =>
    html(
      "tr",
      attributesOf(row),
      cells("td", ({ show }) => show(row)),
    ),
  );
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, cells("th", heading))),
    html("tbody", {}, body),
  );
}

// A table in the order of the column that the URL names: numbers fall, and texts rise.
function sortedTable(columns, rows, attributesOf, usual) {
  const named = (title) => columns.find((column) => column.title === title);
  const key = named(state.get("sort")) ?? named(usual);
  const value = (row) => key.value(row) ?? -1;
  const order = key.value
    ? (a, b) => value(b) - value(a)
    : (a, b) => key.show(a).localeCompare(key.show(b), "en", { numeric: true });
  const heading = (column) =>
    button(column.title, () => go({ sort: column.title }), { "aria-pressed": column === key });
  return table(columns, rows.toSorted(order), attributesOf, heading);
}
