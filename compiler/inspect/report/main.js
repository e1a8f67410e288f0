// The head of the page, and its tabs. A view is built when it is first opened.

const TABS = {
  Stages: stagesView,
  Source: sourceView,
  Remarks: remarksView,
  Graph: graphView,
  Memory: memoryView,
  Roofline: rooflineView,
};
const views = new Map();

function openTab(name) {
  if (!views.has(name)) views.set(name, document.getElementById("views").appendChild(TABS[name]()));
  for (const [other, view] of views) view.hidden = other !== name;
  for (const tab of document.querySelectorAll("nav button"))
    tab.ariaSelected = tab.textContent === name;
}

document.title = `${data.title}, compiled by Stepwell`;
document.querySelector("h1").append(data.title);
document
  .querySelector("dl")
  .append(
    ...data.facts.map(([name, text]) =>
      html("div", {}, html("dt", {}, name), html("dd", {}, text)),
    ),
  );
document
  .querySelector("nav")
  .append(
    ...Object.keys(TABS).map((name) =>
      html("button", { role: "tab", onclick: () => openTab(name) }, name),
    ),
  );
document.onkeydown = (event) => void (event.key === "Escape" && select({}));
watch(drawTrace);
openTab("Stages");
