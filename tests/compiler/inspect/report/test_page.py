"""The report's navigation, listings and panel."""

import importlib.util
import re

import pytest
import torch
from playwright.sync_api import expect
from report_pages import data_of, fact, level, rows, tab, view
from small_models import BATCH, FC, HOSTILE, HOSTILE_NAME, NORM, RELU, SOFTMAX, hostile_net, net
from support import Model, check, run_command, stage_file
from torch import nn

import stepwell
from stepwell.compiler.cli.main import main
from stepwell.lowering.target.cpu import host_architecture

TABS = "Stages", "Source", "Remarks", "Graph", "Memory", "Roofline"


@pytest.fixture(scope="module")
def compiled():
    return check(*net(), dynamic_shapes=BATCH)


@pytest.fixture(scope="module")
def file(compiled, tmp_path_factory):
    compiled.report(file := tmp_path_factory.mktemp("report") / "a.html")
    return file


def test_back_a_reload_and_a_link_return_to_the_same_place(visit, file):
    def is_at_the_row(page):
        expect(page.locator("#stage-list .current")).to_contain_text("llvm")
        expect(view(page).locator(".line.current .row-number")).to_have_accessible_name("300")
        expect(view(page).locator(".line.current")).to_be_in_viewport()
        expect(page.locator("#panel h2")).to_have_text(NORM)

    tab(page := visit(file), "Source").locator(f'[data-line="{NORM}"]').click()
    tab(page, "Stages").locator("[data-stage=llvm]").click()
    view(page).locator(".code").evaluate("code => code.scrollTop = 290 * 18")
    view(page).get_by_role("button", name="300", exact=True).click()
    tab(page, "Graph").locator('[data-kernel="3"]').click()
    page.go_back()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Graph")
    page.go_back()
    is_at_the_row(page)
    is_at_the_row(visit(file, page.url.partition("#")[2]))
    page.reload()
    is_at_the_row(page)
    page.go_forward()
    expect(page.locator("#graph .chosen[data-kernel]")).to_have_count(2)


def test_a_damaged_link_opens_the_start(visit, file):
    link = "tab=constructor&stage=x&kernel=99&line=%ZZ&function=-1&row=1e9&at=7.5&sort=_&find=(["
    page = visit(file, link)
    expect(page.locator("#stage-list .current")).to_contain_text("import")
    expect(page.locator("#panel")).to_be_hidden()
    for name in TABS:
        expect(tab(page, name)).not_to_be_empty()


def test_the_stages_with_their_diff_and_search(visit, file, compiled):
    stages = rows((page := visit(file)).locator("#stage-list"))
    assert [row["stage"] for row in stages] == list(compiled.stages)
    assert stages[0]["ops"] == str(len(compiled.stages["import"].splitlines()) - 3)

    page.click("[data-stage=form-linear]")
    page.check("#diff")
    expect(page.locator(".line.removed", has_text="aten.addmm")).to_have_count(3)
    expect(page.locator(".line.added")).to_have_count(3)
    page.click("[data-stage=cse]")  # which changes nothing, so the diff hides all its lines
    page.get_by_role("searchbox").fill("aten.relu")
    expect(page.locator(".hits")).to_have_text("1 of 2 lines")
    expect(page.locator("mark")).to_have_count(2)
    page.uncheck("#diff")

    page.click("[data-stage=lower-to-loops]")
    page.get_by_role("searchbox").fill("%1")
    text = compiled.stages["lower-to-loops"]
    count = len(re.findall(r"^.*%1\b", text, re.MULTILINE))
    assert 1 < count < len(re.findall(r"^.*%1", text, re.MULTILINE))
    expect(page.locator(".hits")).to_have_text(f"1 of {count} lines")
    page.get_by_role("searchbox").press("Shift+Enter")
    expect(page.locator(".hits")).to_have_text(f"{count} of {count} lines")
    expect(page.locator(".line.current mark").first).to_be_in_viewport()


def test_a_listing_is_copied_as_its_text(visit, file, compiled):
    page = visit(file, "stage=llvm")

    def copied():
        return page.evaluate("navigator.clipboard.readText()").strip()

    page.locator(".code .line").nth(3).click()
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+c")
    assert copied() == compiled.stages["llvm"].strip()

    page.click("[data-stage=plan-memory]")
    page.get_by_role("button", name="Copy").click()
    assert copied() == (text := compiled.stages["plan-memory"].strip())

    first, last = (page.locator(".code .line").nth(n).bounding_box() for n in (1, 5))
    page.mouse.move(first["x"] + 58, first["y"] + 9)
    page.mouse.down()
    page.mouse.move(last["x"] + 58, last["y"] + 9, steps=3)
    page.mouse.up()
    page.keyboard.press("Control+c")
    assert copied() == "\n".join(text.splitlines()[1:5]).strip()


def test_a_line_shows_each_modules_part_and_what_it_became(visit, file):
    tab(page := visit(file), "Source").locator(f'[data-line="{FC}"]').click()
    total, *parts = rows(page.locator("#panel .parts"))
    assert total["module"] == "all 2 modules"
    assert {part["module"] for part in parts} == {"blocks.0.fc", "blocks.1.fc"}
    shares = [float(row["share"].removesuffix("%")) for row in (total, *parts)]
    assert shares[0] == pytest.approx(sum(shares[1:]), abs=0.11) and min(shares) > 0
    expect(page.locator(f'[data-line="{FC}"] .cost')).to_have_text(total["share"])

    page.click(f'[data-line="{NORM}"]')
    expect(fact(page, "code")).to_have_text("y = self.norm(y)")
    expect(page.locator("#panel ul")).to_contain_text("folded BatchNorm into blocks.0.fc")
    became = {
        "aten": "aten._native_batch_norm",
        "aten, rewritten": "aten.linear %x, %blocks.0.fc.folded_weight",
        "kernel": "kernel.contract packed",
        "loops": "func.func private @matmul_0",
        "LLVM": "void @matmul_0",
        "assembly": "matmul_0:",
    }
    for title, text in became.items():
        expect(level(page, title)).to_contain_text(text)
    page.locator("#panel .parts tr", has_text="blocks.1.norm").click()
    expect(level(page, "aten, rewritten")).to_contain_text("%blocks.1.fc.folded_weight")
    expect(level(page, "aten, rewritten")).not_to_contain_text("%blocks.0.fc")

    page.click(f'[data-line="{RELU}"]')
    expect(level(page, "kernel").locator(".chosen", has_text="arith.select")).to_have_count(2)
    expect(level(page, "kernel").locator(".chosen", has_text="kernel.contract")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()


def test_a_kernel_shows_its_decisions_and_leads_to_its_neighbours(visit, file):
    page = visit(file, "tab=Graph&kernel=2")
    expect(fact(page, "schedule")).to_contain_text(re.compile(r"\w+ .*grain \d+"))
    expect(fact(page, "tasks")).to_have_text("1")
    expect(fact(page, "result")).to_have_text("%head : f32[batch, 5]")
    fact(page, "read by").get_by_role("button").click()
    expect(page.locator("#panel .parts")).to_contain_text(SOFTMAX)
    expect(level(page, "assembly")).to_contain_text("reduce_2:")
    level(page, "kernel").locator(".row-number").first.click()
    expect(view(page).locator(".line.current")).to_contain_text("%softmax = kernel.map")
    expect(tab(page, "Memory")).to_contain_text("With batch = 7.")


def test_the_panel_is_resized(visit, file):
    page = visit(file, "kernel=0")
    page.locator("#divider").hover()
    page.mouse.down()
    page.mouse.move(500, 400)
    page.mouse.up()
    assert page.locator("#panel").bounding_box()["width"] == pytest.approx(1000, abs=2)
    page.locator("#divider").press("ArrowRight")
    assert page.locator("#panel").bounding_box()["width"] == pytest.approx(925, abs=2)


def test_a_decline_and_the_diff_of_cse(visit, tmp_path):
    def body(m, x):
        y = m.fc(x)
        z = m.norm(y)
        return z + y, x.exp().sin(), x.exp().cos()

    compiled = check(Model(body, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)), torch.randn(3, 4))
    compiled.report(file := tmp_path / "a.html")
    page = visit(file, "stage=cse&diff=1")
    expect(page.locator(".line.removed")).to_contain_text(["aten.exp", "aten.cos %exp_1"])
    expect(page.locator(".line.added")).to_contain_text(["aten.cos %exp "])

    remarks = tab(page, "Remarks").locator("tbody tr:visible")
    expect(remarks).to_have_count(len(compiled.remarks))
    page.uncheck("#fired")
    user = f"aten.add at test_page.py:{body.__code__.co_firstlineno + 3}"
    expect(remarks).to_contain_text([f"BatchNorm stays, since the product is also used by {user}"])
    remarks.click()
    expect(level(page, "aten")).to_contain_text("batch_norm")


def test_files_that_are_missing_or_have_one_name(visit, tmp_path):
    def function(folder, formula):
        (file := tmp_path / folder / "model.py").parent.mkdir()
        file.write_text(f"def f(x):\n    return {formula}\n")
        spec = importlib.util.spec_from_file_location(folder, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.f

    first, second = function("one", "x.softmax(-1)"), function("two", "x.cumsum(0).softmax(0)")
    compiled = check(lambda x: second(first(x)), torch.randn(3, 4))
    (tmp_path / "two/model.py").unlink()
    compiled.report(file := tmp_path / "a.html")
    assert str(tmp_path) not in file.read_text()
    page = visit(file, "tab=Source")
    expect(page.locator('[data-line="two/model.py:2"]')).to_contain_text("the file is not here")
    page.click('[data-line="one/model.py:2"]')
    expect(level(page, "aten")).not_to_contain_text("cumsum")
    expect(page.locator("#panel li", has_text="decompose-softmax")).to_have_count(1)
    tab(page, "Remarks").locator("tr", has_text="two/model.py:2").first.click()
    expect(level(page, "aten")).to_contain_text("cumsum")


def test_each_variant_has_its_own_stages(visit, tmp_path):
    def model(x):
        return x.sin() if x.shape[0] > 4 else x.cumsum(0)

    compiled = check(model, torch.randn(8, 3), dynamic_shapes=BATCH)
    compiled.report(file := tmp_path / "a.html", torch.randn(2, 3))
    page = visit(file)
    expect(page.locator("h1")).to_have_text("model, variant 1")
    expect(page.locator("header")).to_contain_text("batch in 1 to 4")
    expect(view(page).locator(".code")).to_contain_text("aten.cumsum")
    page.get_by_label("Function or variant").select_option("model")
    expect(view(page).locator(".code")).to_contain_text("aten.sin")
    expect(page.locator("header")).to_contain_text("batch in 5 to inf")
    expect(tab(page, "Roofline")).to_contain_text("did not run this code")


def test_names_from_the_model_stay_text(visit, tmp_path):
    model, x = hostile_net()
    stepwell.compile(model, (x,)).report(file := tmp_path / "a.html")
    page = visit(file)
    assert page.text_content("h1") == HOSTILE
    tab(page, "Graph").locator('[data-kernel="0"]').click()
    page.locator("#panel .parts tbody tr").first.click()
    page.reload()  # with the module's name in the URL
    assert f"{HOSTILE_NAME}.fc" in page.text_content("#panel .chosen")
    assert "# </script><img src=x>" in tab(page, "Source").text_content()
    for name in TABS:
        tab(page, name)
    found = page.evaluate("[window.hit, document.images.length, document.scripts.length]")
    assert found == [None, 0, 2]


def test_the_command_and_a_page_without_times(visit, tmp_path):
    model, x = net()
    torch.export.save(torch.export.export(model, (x,)), saved := tmp_path / "model.pt2")
    file = tmp_path / "a.html"
    foreign = "aarch64" if host_architecture() == "x86_64" else "x86-64-v3"
    options = "--target", foreign, "--disable", "cse,fuse-rows", "--dump", tmp_path
    assert run_command(main, "explain", saved, "-o", file, *options).status == 0
    page = visit(file)
    expect(page.locator("[data-stage=cse]")).to_have_count(0)
    expect(tab(page, "Roofline")).to_contain_text("which this CPU lacks")
    assert len(rows(view(page))) == len(data_of(page)["functions"][0]["kernels"])
    tab(page, "Graph").locator('[data-kernel="0"]').click()
    expect(tab(page, "Memory")).to_contain_text("The peak is")
    tab(page, "Source").locator(f'[data-line="{FC}"]').click()
    expect(level(page, "assembly")).to_contain_text("matmul_0:")
    assert not re.search("NaN|undefined|null", page.inner_text("main"))

    assert run_command(main, "explain", stage_file(tmp_path, "expand-math"), "-o", file).status == 0
    page = visit(file)
    for name in ("Graph", "Memory"):
        expect(tab(page, name)).to_contain_text("compiled from loops")
    tab(page, "Source").locator(f'[data-line="{FC}"]').click()
    expect(level(page, "loops")).to_contain_text("@matmul_0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pt2"], "There is no file absent.pt2"),
        (["absent.pt2", "-o", "absent/a.html"], "there is no folder absent"),
        (["absent.pt2", "-o", "."], "it is a folder"),
        (["absent.pt2", "-o", "./absent.pt2"], "would replace absent.pt2"),
        (["absent.pt2", "--threads", "0"], "threads must be"),
    ],
)
def test_the_command_refuses(arguments, message):
    run = run_command(main, "explain", *arguments)
    assert (run.status, run.output, run.errors.count("\n")) == (1, "", 1)
    assert message in run.errors
