// What each pass has done, and what it has declined to do.

const verdictOf = (remark) => (remark.applied ? "fired" : "declined");
const verdictTag = (remark) => html("span", { class: verdictOf(remark) }, verdictOf(remark));
const placeOf = (remark) => data.sources[remark.source]?.label ?? remark.where;
const isAboutSelection = (remark) => selection.sources.has(data.sources[remark.source]);

function remarksView() {
  const columns = [
    textColumn("pass", (remark) => remark.stage),
    textColumn("", verdictTag),
    textColumn("source", placeOf),
    textColumn("remark", (remark) => html("span", { class: "wrapped" }, remark.message)),
  ];
  const list = table(columns, data.remarks, ({ source }) =>
    source === null ? {} : clickable(() => selectSource(data.sources[source])),
  );
  const [frame, rows] = [scroller(list), [...list.tBodies[0].rows]];
  const filter = html("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter",
    oninput: update,
  });
  const boxes = {};
  const labels = ["fired", "declined"].map((verdict) => {
    boxes[verdict] = html("input", {
      type: "checkbox",
      checked: "",
      id: verdict,
      onchange: update,
    });
    const count = data.remarks.filter((remark) => verdictOf(remark) === verdict).length;
    return html("label", {}, boxes[verdict], ` ${count} ${verdict}`);
  });

  function update() {
    const pattern = patternOf(filter.value);
    for (const [n, remark] of data.remarks.entries()) {
      const isFound =
        !pattern || matches(pattern, `${remark.stage} ${placeOf(remark)} ${remark.message}`);
      rows[n].hidden = !isFound || !boxes[verdictOf(remark)].checked;
      rows[n].classList.toggle("chosen", isAboutSelection(remark));
    }
    keepInView(frame, list.querySelectorAll(".chosen:not([hidden])"));
  }

  return { element: column(bar(labels, filter), frame), update };
}
