"""The report is tested in a real browser, on `file://` and without a network."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on the PATH; .ci/run installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def visit(browser):
    """Opens a page, which must ask for nothing but itself and have nothing to complain of."""
    noise, files = [], set()
    with ExitStack() as stack:

        def visit(file, fragment="", height=900):
            options = {"offline": True, "permissions": ["clipboard-read"]}
            context = browser.new_context(viewport={"width": 1500, "height": height}, **options)
            page = stack.enter_context(context).new_page()
            for event in ("pageerror", "console", "dialog", "request"):
                page.on(event, lambda what: noise.append(getattr(what, "url", what)))
            files.add(file.as_uri())
            page.goto(f"{file.as_uri()}#{fragment}")
            return page

        yield visit
    assert set(noise) == files
