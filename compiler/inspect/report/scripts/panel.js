// The side panel, which shows the selection, and the divider that resizes it.

const PANEL = { least: 15, most: 85, step: 5 }; // in percent of the window
let panelWidth = 45;

function drawPanel() {
  const { kernel, line, sources } = selection;
  byId("panel").hidden = byId("divider").hidden = !sources.size;
  if (!sources.size) return refill(byId("panel"));
  const close = button("✕", selectNothing, { "aria-label": "Close" });
  const head = html(
    "div",
    { class: "bar head" },
    html("h2", {}, kernel?.title ?? line),
    spacer(),
    close,
  );
  refill(
    byId("panel"),
    head,
    kernel ? kernelDetails(kernel) : lineDetails(line),
    remarkList(),
    levels(),
  );
}

// `onResize` lets the view beside the panel keep the selection in sight.
function setUpDivider(onResize) {
  function resize(width) {
    panelWidth = clamp(width, PANEL.least, PANEL.most);
    byId("panel").style.width = `${panelWidth}%`;
    byId("divider").ariaValueNow = Math.round(panelWidth);
    onResize();
  }

  const steps = { ArrowLeft: PANEL.step, ArrowRight: -PANEL.step };
  byId("divider").onpointerdown = (start) =>
    drag(start, ({ x }) => resize(100 * (1 - x / innerWidth)));
  byId("divider").onkeydown = ({ key }) => void (key in steps && resize(panelWidth + steps[key]));
  resize(panelWidth);
}
