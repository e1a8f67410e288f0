"""The report, in a real browser."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from small_models import BATCH, FC, HOSTILE, HOSTILE_NAME, NORM, RELU, SOFTMAX, hostile_net, net
from support import Model, check, run_command, stage_file
from torch import nn

import stepwell
from stepwell.compiler.cli.main import main
from stepwell.compiler.inspect.report.diff import hunks
from stepwell.lowering.target.cpu import host_architecture

TABS = "Stages", "Source", "Remarks", "Graph", "Memory", "Roofline"


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on the PATH; .ci/run installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@contextmanager
def opened(browser, file):
    """The page must ask for nothing but itself, and have nothing to complain of."""
    with browser.new_context(offline=True, viewport={"width": 1500, "height": 1400}) as context:
        page, noise = context.new_page(), []
        for event in ("pageerror", "console", "dialog", "request"):
            page.on(event, lambda what: noise.append(getattr(what, "url", what)))
        page.goto(file.as_uri())
        yield page
        assert noise == [file.as_uri()]


def tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.locator("#views > :visible")


def levels(page):
    sections = page.locator("#trace section")
    return {x.locator("b").inner_text(): x.locator(".code") for x in sections.all()}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    model, x = net()
    compiled, file = (
        check(model, x, dynamic_shapes=BATCH),
        tmp_path_factory.mktemp("report") / "a.html",
    )
    compiled.report(file)
    return compiled, file


@pytest.fixture
def page(browser, report):
    with opened(browser, report[1]) as page:
        yield page


def test_the_stages_with_their_text_search_and_diff(page, report):
    rows = [row.split("\t") for row in page.locator("#stage-list tbody tr").all_inner_texts()]
    assert [row[0] for row in rows] == list(report[0].stages)
    ops = len(report[0].stages["import"].splitlines()) - 3
    assert rows[0][1:3] == ["aten", str(ops)] and float(rows[0][3]) > 0

    page.click("[data-stage=form-linear]")
    expect(page.locator(".line .op", has_text="aten.linear")).to_have_count(3)
    page.check("#diff")
    expect(page.locator(".line.removed", has_text="aten.addmm")).to_have_count(3)
    expect(page.locator(".line.added")).to_have_count(3)
    page.uncheck("#diff")

    page.click("[data-stage=llvm]")
    page.fill("#search", "@REDUCE_2(")
    count = report[0].stages["llvm"].count("@reduce_2(")
    expect(page.locator("#found")).to_have_text(f"1 of {count} lines")
    page.press("#search", "Shift+Enter")
    expect(page.locator("#found")).to_have_text(f"{count} of {count} lines")
    expect(page.locator(".line.hit mark")).to_be_in_viewport()


def test_a_source_line_shows_what_it_became(page):
    tab(page, "Source").locator(f'[data-line="{NORM}"]').click()
    expect(page.locator("#trace code")).to_have_text("y = self.norm(y)")
    expect(page.locator("#trace ul")).to_contain_text("folded BatchNorm into blocks.0.fc")
    became = {
        "aten": "aten._native_batch_norm",
        "aten, rewritten": "aten.linear %x, %blocks.0.fc.folded_weight",
        "kernel": "kernel.contract packed",
        "loops": "func.func private @matmul_0",
        "LLVM": "void @matmul_0",
        "assembly": "matmul_0:",
    }
    assert list(levels(page)) == list(became)
    for level, text in became.items():
        expect(levels(page)[level]).to_contain_text(text)
    page.locator("#trace select").select_option("blocks.1.norm")
    expect(levels(page)["aten, rewritten"]).to_contain_text("%blocks.1.fc.folded_weight")
    expect(levels(page)["aten, rewritten"]).not_to_contain_text("%blocks.0.fc")

    page.click(f'[data-line="{RELU}"]')
    expect(levels(page)["kernel"].locator(".chosen", has_text="arith.select")).to_have_count(1)
    expect(levels(page)["kernel"].locator(".chosen", has_text="kernel.contract")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator("#trace")).to_be_hidden()


def test_a_kernel_shows_what_it_became_from_each_picture(page):
    chips = tab(page, "Graph").locator('[data-kernel="1"] .chip + text')
    expect(chips).to_have_text(["addmm", "batch_norm", "relu"])
    expect(page.locator("#graph .edge")).to_have_count(5)
    page.click('#graph [data-kernel="3"]')
    expect(page.locator("#trace > .bar")).to_contain_text(SOFTMAX)
    expect(levels(page)["aten"].locator(".line")).to_contain_text(["aten._softmax"])
    expect(levels(page)["assembly"]).to_contain_text("reduce_2:")

    expect(tab(page, "Memory")).to_contain_text("With batch = 7.")
    expect(page.locator("#memory .mark")).to_have_count(3)
    page.click('#memory [data-kernel="1"]')
    expect(page.locator("#trace > .bar")).to_contain_text(f"{FC} blocks.1.fc")

    expect(tab(page, "Roofline").locator("circle")).to_have_count(4)
    expect(page.locator("#roofline .chosen")).to_have_attribute("data-kernel", "1")
    page.locator('#roofline [data-kernel="2"]').press("Enter")
    expect(page.locator("#trace h2")).to_have_text("#2 matmul_1")


def test_remarks_fired_and_declined(browser, tmp_path):
    def body(m, x):
        y = m.fc(x)
        return m.norm(y) + y

    compiled = check(Model(body, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)), torch.randn(3, 4))
    compiled.report(file := tmp_path / "a.html")
    with opened(browser, file) as page:
        rows = tab(page, "Remarks").locator("tbody tr")
        expect(rows).to_have_count(len(compiled.remarks))
        page.uncheck("#fired")
        expect(rows).to_contain_text(["the product has another user"])
        rows.click()
        expect(levels(page)["aten"]).to_contain_text("batch_norm")


def test_names_from_the_model_stay_text(browser, tmp_path):
    model, x = hostile_net()
    stepwell.compile(model, (x,)).report(file := tmp_path / "a.html")
    with opened(browser, file) as page:
        assert page.text_content("h1") == HOSTILE
        tab(page, "Graph").locator('[data-kernel="0"]').click()
        assert f"{HOSTILE_NAME}.fc" in page.text_content("#trace")
        assert "# </script><img src=x>" in tab(page, "Source").text_content()
        for name in TABS:
            tab(page, name)
        assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [
            None,
            0,
            2,
        ]


def test_the_command_and_a_page_without_times(browser, tmp_path):
    model, x = net()
    torch.export.save(torch.export.export(model, (x,)), saved := tmp_path / "model.pt2")
    file, foreign = (
        tmp_path / "a.html",
        "aarch64" if host_architecture() == "x86_64" else "x86-64-v3",
    )
    options = "--target", foreign, "--disable", "cse,fuse-rows", "--dump", tmp_path
    assert run_command(main, "explain", saved, "-o", file, *options).status == 0
    with opened(browser, file) as page:
        expect(page.locator("[data-stage=cse]")).to_have_count(0)
        expect(tab(page, "Roofline")).to_contain_text("which this CPU lacks")
        tab(page, "Source").locator(f'[data-line="{FC}"]').click()
        expect(levels(page)["assembly"]).to_contain_text("matmul_0:")

    assert run_command(main, "explain", stage_file(tmp_path, "expand-math"), "-o", file).status == 0
    with opened(browser, file) as page:
        for name in ("Graph", "Memory"):
            expect(tab(page, name)).to_contain_text("compiled from loops")

    assert run_command(main, "explain", saved, "-o", file).status == 0
    with opened(browser, file) as page:
        expect(tab(page, "Roofline").locator("circle")).to_have_count(4)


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


def test_the_diff_ignores_numbering_and_keeps_equal_layers_apart():
    old = ["%a = f %0", "%a_1 = f %1", "%a_2 = f %2"]
    assert hunks(old, ["%a = f %0", "%a_1 = f %1"], [1, 2, 3], [1, 3]) == [(1, 2, 1, 1)]
