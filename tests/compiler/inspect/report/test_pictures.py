"""The graph, the memory plan and the roofline, on a model with many layers and many lookups."""

import re

import pytest
import torch
from playwright.sync_api import expect
from report_pages import data_of, fact, rows, tab, view
from support import check, randomised
from torch import nn

LAYERS, TABLES, ROWS, WIDTH, WIDEST = 12, 18, 16, 32, 512
# How many points along the wires lie within a box.
WIRES_BEHIND_BOXES = """graph => {
  const boxes = [...graph.querySelectorAll(".box")].map((box) => box.getBoundingClientRect());
  const isHidden = ({ x, y }) =>
    boxes.some((box) => x > box.left && x < box.right && y > box.top + 1 && y < box.bottom - 1);
  let count = 0;
  for (const edge of graph.querySelectorAll(".edge")) {
    for (let at = 0, end = edge.getTotalLength(); at < end; at += 15)
      count += isHidden(edge.getPointAtLength(at).matrixTransform(edge.getScreenCTM()));
  }
  return count;
}"""


class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, context):
        return self.norm(x + self.down(self.up(x).relu()) + context)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(50, WIDTH) for _ in range(TABLES))
        self.layers = nn.ModuleList(Layer(WIDEST if n == 7 else 64) for n in range(LAYERS))

    def forward(self, x, ids, rows):
        context = sum(table(ids) for table in self.tables).softmax(-1)
        for layer in self.layers:
            x = layer(x, context)
        return torch.zeros(4, WIDTH).index_add(0, rows, x)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    torch.manual_seed(0)
    inputs = torch.randn(ROWS, WIDTH), torch.randint(50, (ROWS, 3)), torch.randint(4, (ROWS,))
    check(randomised(Ranker()), *inputs).report(file := tmp_path_factory.mktemp("big") / "a.html")
    return file


def test_layers_are_folded_and_no_wire_runs_behind_a_box(visit, file):
    graph = (page := visit(file, "tab=Graph")).locator("#graph")
    expect(graph.locator(".folded[data-module^='layers.']")).to_have_count(LAYERS)
    assert graph.bounding_box()["width"] < 1500
    assert graph.evaluate(WIRES_BEHIND_BOXES) == 0

    graph.locator(".folded[data-module='layers.3']").click()
    expect(graph.locator("[data-kernel]", has_text="layer_norm")).to_be_in_viewport()
    graph.locator(".frame-title[data-module='layers.3']").click()
    expect(graph.locator(".folded[data-module='layers.3']")).to_be_in_viewport()

    page.get_by_role("button", name="Open all").click()
    kernels = data_of(page)["functions"][0]["kernels"]
    expect(graph.locator("[data-kernel]")).to_have_count(len(kernels))
    assert graph.bounding_box()["width"] < 2000
    assert graph.evaluate(WIRES_BEHIND_BOXES) == 0


def test_zoom_fit_and_drag(visit, file):
    graph = (page := visit(file, "tab=Graph", height=600)).locator("#graph")
    usual = graph.bounding_box()
    page.mouse.move(usual["x"] + 3, 400)
    page.mouse.down()
    page.mouse.move(usual["x"] + 3, 250)
    page.mouse.up()
    assert graph.bounding_box()["y"] == pytest.approx(usual["y"] - 150)
    page.get_by_label("Zoom in").click()
    assert graph.bounding_box()["width"] > usual["width"]
    page.get_by_role("button", name="Fit").click()
    expect(graph).to_be_in_viewport(ratio=1)
    fitted = graph.get_attribute("width")
    graph.dispatch_event("wheel", {"ctrlKey": True, "deltaY": -100})
    assert float(graph.get_attribute("width")) > float(fitted)


def test_a_search_and_a_value_are_followed(visit, file):
    page = visit(file, "tab=Graph")
    page.get_by_role("searchbox").fill("layers.1")  # and neither layers.10 nor layers.11
    expect(page.locator(".hits")).to_have_text("1 of 3 kernels")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("#graph .chosen[data-kernel]")).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".wire.chosen")).to_have_count(4)  # three operands, and its result
    fact(page, "reads").get_by_role("button").first.click()
    expect(fact(page, "operators")).to_contain_text("softmax")
    expect(fact(page, "read by").get_by_role("button")).to_have_count(LAYERS)


def test_the_selection_stays_in_view(visit, file):
    page = visit(file, "tab=Graph&toggled=layers.11", height=600)
    page.locator("#graph [data-kernel]", has_text="layer_norm").last.click()
    expect(page.locator("#graph .chosen[data-kernel]")).to_be_in_viewport(ratio=0.99)
    for name, chosen in {"Stages": ".line", "Remarks": "tr", "Roofline": "tr"}.items():
        expect(tab(page, name).locator(f"{chosen}.chosen").first).to_be_in_viewport()
    expect(tab(page, "Source").locator(".chosen").first).to_be_in_viewport()
    tab(page, "Roofline").locator('tr[data-kernel="1"]').click()
    expect(tab(page, "Graph").locator('[data-kernel="1"]')).to_be_in_viewport(ratio=0.99)


def test_the_tensors_at_the_peak_are_ranked(visit, file):
    alive = rows(view(page := visit(file, "tab=Memory")))
    sizes = [int(row["bytes"].replace(",", "")) for row in alive]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] == 4 * ROWS * WIDEST
    assert (alive[0]["shape"], alive[0]["module"]) == (f"f32[{ROWS}, {WIDEST}]", "layers.7.up")
    assert alive[0]["tensor"].startswith("%relu")
    expect(view(page)).to_contain_text(f"The peak is {sum(sizes) / 1000:.1f} kB")
    page.get_by_role("slider").press("End")
    assert alive[0] not in rows(view(page))
    page.get_by_role("button", name="Peak").click()
    assert rows(view(page)) == alive


def test_the_roofline_has_every_kernel_by_the_time_lost(visit, file):
    data = data_of(page := visit(file, "tab=Roofline"))
    kernels, roofs = data["functions"][0]["kernels"], data["roofs"]
    assert {"index_check", "scatter_sum", "fill"} <= {kernel["kind"] for kernel in kernels}
    expect(page.locator("#roofline circle")).to_have_count(len(kernels))

    def order():
        return [kernels[int(re.match(r"#(\d+)", row["kernel"])[1])] for row in rows(view(page))]

    def limit(kernel):
        return max(kernel["flops"] / roofs["flops"], kernel["bytes"] / roofs["bytes"])

    lost = [max(kernel["seconds"] - limit(kernel), 0) for kernel in order()]
    assert len(lost) == len(kernels) and lost == sorted(lost, reverse=True)
    shares = [float(row["of limit"].removesuffix("%")) for row in rows(view(page))]
    assert shares == pytest.approx([100 * limit(x) / x["seconds"] for x in order()], abs=0.051)
    page.get_by_role("button", name="time", exact=True).click()
    assert order() == sorted(kernels, key=lambda kernel: -kernel["seconds"])
