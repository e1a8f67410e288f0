// The stages, with each one's text or its difference from the one before, and the remarks.

const CONTEXT_LINES = 3;
const listingOf = (stage) => data.listings[stage.listing];
const opCountOf = (stage) => sum(listingOf(stage).counts.map(([, count]) => count));
const hasChanged = (n) => n === 0 || data.stages[n].listing !== data.stages[n - 1].listing;

function diffRows(n) {
  const listing = listingOf(data.stages[n]),
    hunks = hasChanged(n) ? listing.hunks : [];
  if (!hunks.length)
    return [{ gap: n ? "This pass left the text as it was." : "This is the first stage." }];
  const before = listingOf(data.stages[n - 1]),
    parts = [];
  const changed = (listing, start, end, change) =>
    between(start, end - 1).map((line) => ({ listing, line, change }));
  const unchanged = (start, end) => {
    const rows = changed(listing, start, end),
      hidden = rows.length - 2 * CONTEXT_LINES;
    if (hidden > 1)
      rows.splice(CONTEXT_LINES, hidden, { gap: `${counted(hidden, "line")} unchanged` });
    return rows;
  };
  let done = 0;
  for (const [oldStart, oldEnd, newStart, newEnd] of hunks) {
    parts.push(unchanged(done, newStart), changed(before, oldStart, oldEnd, "removed"));
    parts.push(changed(listing, newStart, (done = newEnd), "added"));
  }
  return [...parts, unchanged(done, listing.lines.length)].flat();
}

function stagesView() {
  const code = new CodeView(),
    title = html("span"),
    found = html("span", { id: "found", class: "faint" });
  const counts = html("div", { id: "op-counts", class: "faint" });
  const diff = html("input", { id: "diff", type: "checkbox", onchange: () => open(current) });
  const search = html("input", {
    id: "search",
    type: "search",
    placeholder: "Search; Enter for the next",
    "aria-label": "Search this stage",
    oninput: () => find(),
    onkeydown: (event) => void (event.key === "Enter" && step(event.shiftKey ? -1 : 1)),
  });
  let current = 0,
    hits = [],
    at = 0;

  function find() {
    const query = (code.query = search.value.toLowerCase());
    const matches = (row) => query && row.listing && textOf(row).toLowerCase().includes(query);
    [hits, at] = [[...code.rows.keys()].filter((n) => matches(code.rows[n])), 0];
    step(0);
  }

  function step(by) {
    at = (at + by + hits.length) % hits.length;
    code.hit = hits[at] ?? -1;
    found.textContent =
      code.query && (hits.length ? `${at + 1} of ${counted(hits.length, "line")}` : "not found");
    if (hits.length) code.reveal(code.hit);
    else code.draw();
  }

  function open(n) {
    const stage = data.stages[(current = n)],
      listing = listingOf(stage);
    list.querySelectorAll("tbody tr").forEach((row, k) => row.classList.toggle("current", k === n));
    title.replaceChildren(html("b", {}, stage.name), ` ${stage.summary}`);
    counts.replaceChildren(
      ...listing.counts.map(([name, count]) =>
        html("button", { onclick: () => find((search.value = name)) }, `${name} ${count}`),
      ),
    );
    code.show(diff.checked ? diffRows(n) : rowsOf(listing, [...listing.lines.keys()]));
    code.reveal(code.rows.findIndex((row) => row.listing && code.isChosen(row)));
    find();
  }

  const list = table(
    ["stage", "level", "ops ", "ms "],
    data.stages.map((stage, n) => {
      const { level } = listingOf(stage),
        isFirst = n === 0 || level !== listingOf(data.stages[n - 1]).level;
      return {
        attributes: {
          ...clickable(() => open(n)),
          "data-stage": stage.name,
          class: `${isFirst ? "level" : ""} ${hasChanged(n) ? "" : "faint"}`,
        },
        cells: [
          stage.name,
          isFirst && level,
          opCountOf(stage).toLocaleString("en"),
          (stage.seconds * 1e3).toFixed(0),
        ],
      };
    }),
  );
  watch(() => code.draw());
  open(0);
  return html(
    "div",
    { class: "row" },
    html("div", { id: "stage-list" }, list),
    html(
      "div",
      { class: "column" },
      html(
        "div",
        { class: "bar" },
        title,
        html("span", { class: "spacer" }),
        found,
        search,
        html("label", {}, diff, " Diff"),
        counts,
      ),
      code.element,
    ),
  );
}

const verdictOf = (remark) => (remark.applied ? "fired" : "declined");
const verdictTag = (remark) => html("span", { class: verdictOf(remark) }, verdictOf(remark));

// A remark's message begins with the path of its module.
function isAbout(remark, source) {
  return (
    remark.source === labelOf(source) &&
    (!source.module || remark.message.startsWith(`${source.module}: `))
  );
}

function remarksView() {
  const list = html("div", { class: "scroll" }),
    boxes = {};
  const search = html("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter",
    oninput: draw,
  });
  const labels = ["fired", "declined"].map((verdict) => {
    boxes[verdict] = html("input", { type: "checkbox", checked: "", id: verdict, onchange: draw });
    return html(
      "label",
      {},
      boxes[verdict],
      ` ${data.remarks.filter((r) => verdictOf(r) === verdict).length} ${verdict}`,
    );
  });

  function open(remark) {
    const source =
      data.sources.findLast((source) => isAbout(remark, source) && source.module) ??
      data.sources.find((source) => isAbout(remark, source));
    if (source) selectLine(source, source.module);
  }

  function draw() {
    const isShown = (remark) =>
      boxes[verdictOf(remark)].checked &&
      `${remark.stage} ${remark.source} ${remark.message}`
        .toLowerCase()
        .includes(search.value.toLowerCase());
    list.replaceChildren(
      table(
        ["pass", "", "source", "remark"],
        data.remarks.filter(isShown).map((remark) => ({
          attributes: clickable(() => open(remark)),
          cells: [
            html("span", { class: "unbroken" }, remark.stage),
            verdictTag(remark),
            remark.source,
            remark.message,
          ],
        })),
      ),
    );
  }

  draw();
  return html("div", { class: "column" }, html("div", { class: "bar" }, labels, search), list);
}
