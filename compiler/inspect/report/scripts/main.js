// The head of the page and its tabs, and the step from each state to the next.
//
// A view is built when it is first opened. It has an `element`, and perhaps `update`, which is
// given the state that the view last showed.

const TABS = new Map(
  Object.entries({
    Stages: stagesView,
    Source: sourceView,
    Remarks: remarksView,
    Graph: graphView,
    Memory: memoryView,
    Roofline: rooflineView,
  }),
);
const views = new Map();
let shown = null;

function functionChoice() {
  const label = ({ title, kernels }) =>
    title + (secondsOf(kernels) ? `: ${inSeconds(secondsOf(kernels))}` : "");
  const onchange = () =>
    go({ ...NOTHING, function: choice.selectedIndex, toggled: null, at: null });
  const options = report.functions.map((x) => html("option", {}, label(x)));
  const choice = html("select", { "aria-label": "Function or variant", onchange }, options);
  choice.selectedIndex = report.functions.indexOf(data);
  return report.functions.length > 1 && choice;
}

function showFunction(chosen) {
  load(chosen);
  views.clear();
  refill(byId("views"));
  refill(
    document.querySelector("header"),
    html("h1", {}, data.title),
    functionChoice(),
    facts(data.facts),
  );
  document.title = `${data.title}, compiled by Stepwell`;
}

function showTab() {
  const name = TABS.has(state.get("tab")) ? state.get("tab") : "Stages";
  if (!views.has(name)) {
    views.set(name, TABS.get(name)());
    byId("views").append(views.get(name).element);
  }
  for (const tab of document.querySelectorAll("nav button"))
    tab.ariaSelected = tab.textContent === name;
  for (const [other, view] of views) {
    view.element.hidden = other !== name;
    if (other !== name) view.shown?.set("tab", name); // so that it knows when it is opened again
  }
  const view = views.get(name);
  view.update?.(view.shown);
  view.shown = new URLSearchParams(state);
}

onMove = () => {
  const chosen = report.functions[indexAt("function", report.functions.length) ?? report.slowest];
  const isOther = chosen !== data;
  if (isOther) showFunction(chosen);
  selection = readSelection();
  if (isOther || hasMoved(shown, ...SELECTION_KEYS)) drawPanel();
  shown = state;
  showTab();
};

const tabs = [...TABS.keys()].map((name) => button(name, () => go({ tab: name }), { role: "tab" }));
refill(document.querySelector("nav"), tabs);
onkeydown = ({ key, target }) =>
  void (key === "Escape" && !target.matches("input") && selectNothing());
onhashchange = arrive;
state = new URLSearchParams(location.hash.slice(1));
onMove();
setUpDivider(showTab);
