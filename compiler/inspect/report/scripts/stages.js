// The stages, with each one's text or its difference from the one before.

const CONTEXT_LINES = 3;
const hasChanged = (n) => n === 0 || data.stages[n].listing !== data.stages[n - 1].listing;

// Of a run of unchanged lines, a diff keeps the ends, and what `isWanted`.
function withGaps(rows, isWanted) {
  const isKept = (n) => n < CONTEXT_LINES || n >= rows.length - CONTEXT_LINES || isWanted(rows[n]);
  const kept = [...rows.keys()].filter(isKept);
  return kept.flatMap((n, k) => {
    const hidden = n - (kept[k - 1] ?? -1) - 1;
    return hidden ? [{ gap: `⋯ ${counted(hidden, "line")} unchanged` }, rows[n]] : [rows[n]];
  });
}

function diffRows(n, isWanted) {
  const listing = listingOf(data.stages[n]);
  const hunks = hasChanged(n) ? listing.hunks : [];
  const lines = (listing, start, end, sign) => rowsOf(listing, between(start, end - 1), sign);
  const unchanged = (start, end) => withGaps(lines(listing, start, end, " "), isWanted);
  const why = n ? "This pass left the text as it was." : "This is the first stage.";
  let done = 0;
  const changes = hunks.flatMap(([oldStart, oldEnd, newStart, newEnd]) => [
    ...unchanged(done, newStart),
    ...lines(listingOf(data.stages[n - 1]), oldStart, oldEnd, "-"),
    ...lines(listing, newStart, (done = newEnd), "+"),
  ]);
  return [...(hunks.length ? changes : [{ gap: why }]), ...unchanged(done, listing.lines.length)];
}

function stageList() {
  const levelOf = (n) => listingOf(data.stages[n]).level;
  const beginsLevel = (n) => n === 0 || levelOf(n) !== levelOf(n - 1);
  const opsOf = (n) => sum(listingOf(data.stages[n]).counts.map(([, count]) => count));
  const columns = [
    textColumn("stage", (n) => data.stages[n].name),
    textColumn("level", (n) => beginsLevel(n) && levelOf(n)),
    numberColumn("ops", opsOf, (count) => count.toLocaleString("en")),
    numberColumn(
      "ms",
      (n) => data.stages[n].seconds * 1e3,
      (ms) => ms.toFixed(0),
    ),
  ];
  return table(columns, [...data.stages.keys()], (n) => ({
    ...clickable(() => go({ stage: data.stages[n].name, row: null })),
    "data-stage": data.stages[n].name,
    class: `${beginsLevel(n) ? "level" : ""} ${hasChanged(n) ? "" : "faint"}`,
  }));
}

function stagesView() {
  // LLVM IR and assembly have no sources, but their functions have the kernels' names.
  function isChosen({ listing, line }) {
    if (listing.groups.length) return isSelected(listing, line);
    return [...selection.kernels].some(
      (kernel) => listing.functions[kernel.function]?.[0] === line,
    );
  }

  function linkTo(row) {
    if (row.sign !== "-") go({ row: row.line + 1 }); // a removed line is in the stage before
  }

  const code = new CodeView(isChosen, linkTo);
  const search = new SearchBox(
    "line",
    (text) => go({ find: text || null, row: null }, { keepsHistory: false }),
    (position) => code.frame(position),
  );
  const diff = html("input", {
    id: "diff",
    type: "checkbox",
    onchange: () => go({ diff: diff.checked ? 1 : null }),
  });
  const [list, title, counts] = [
    stageList(),
    html("span"),
    html("div", { id: "op-counts", class: "faint" }),
  ];

  function describe(stage) {
    for (const row of list.tBodies[0].rows)
      row.classList.toggle("current", row.dataset.stage === stage.name);
    keepInView(list.parentElement, list.querySelectorAll(".current"));
    refill(title, html("b", {}, stage.name), ` ${stage.summary}`);
    const count = ([name, n]) => button(`${name} ${n}`, () => go({ find: `"${name}"`, row: null }));
    refill(counts, listingOf(stage).counts.map(count));
  }

  function update(before) {
    const n = Math.max(
      data.stages.findIndex(({ name }) => name === state.get("stage")),
      0,
    );
    const listing = listingOf(data.stages[n]);
    const isLinked = (row) => row.listing === listing && row.line + 1 === Number(state.get("row"));
    const isFound = (row) => matches(code.pattern, textOf(row));
    diff.checked = state.has("diff");
    code.pattern = patternOf((search.input.value = state.get("find") ?? ""));
    if (hasMoved(before, "stage")) describe(data.stages[n]);

    const isNew = hasMoved(before, "stage", "diff") || (diff.checked && hasMoved(before, "find"));
    if (isNew && diff.checked) code.show(diffRows(n, (row) => isFound(row) || isLinked(row)));
    else if (isNew) code.show(rowsOf(listing, [...listing.lines.keys()]));
    if (isNew || hasMoved(before, "find", "row")) code.current = -1;
    if (isNew || hasMoved(before, "tab", ...SELECTION_KEYS))
      code.keepInView(code.positionsOf(isChosen));
    if (isNew || hasMoved(before, "find")) search.setHits(code.positionsOf(isFound));
    code.positionsOf(isLinked).forEach((position) => code.frame(position));
    code.redraw();
  }

  const tools = bar(
    title,
    spacer(),
    search.elements,
    html("label", {}, diff, " Diff"),
    code.copyButton(),
    counts,
  );
  const element = html(
    "div",
    { class: "row" },
    html("div", { id: "stage-list" }, list),
    column(tools, code.element),
  );
  return { element, update };
}
