"""Measures the report of BERT-base, and takes the manual's picture of it. It needs Chromium."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import workloads
from playwright.sync_api import Browser, sync_playwright

import stepwell

OPENINGS = 5
WINDOW = {"width": 1440, "height": 960}


def seconds_to_open(browser: Browser, file: Path) -> float:
    """Until the first stage's text is on the screen, with nothing cached."""
    with browser.new_context(viewport=WINDOW, offline=True) as context:
        page, start = context.new_page(), time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector(".line")
        return time.perf_counter() - start


def take_picture(browser: Browser, file: Path, picture: Path) -> None:
    page = browser.new_page(viewport=WINDOW)
    page.goto(file.as_uri())
    page.get_by_role("tab", name="Graph").click()
    page.get_by_role("searchbox").fill("gelu")
    page.get_by_role("searchbox").press("Enter")
    page.wait_for_selector("#panel .line")
    page.screenshot(path=picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="such as docs/report.png")
    picture = parser.parse_args().picture
    if (chromium := shutil.which("chromium")) is None:
        raise SystemExit("There is no chromium on the PATH.")

    wrapper, (ids, mask) = workloads.build("bert-base-s128")
    inputs = {"input_ids": ids, "attention_mask": mask}
    compiled = stepwell.compile(wrapper.model, kwargs=inputs, cache=False)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        start = time.perf_counter()
        compiled.report(file := Path(folder, "report.html"))
        print(f"{file.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s")
        browser = playwright.chromium.launch(executable_path=chromium)
        seconds = [seconds_to_open(browser, file) for _ in range(OPENINGS)]
        print(f"opens in {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s")
        if picture:
            take_picture(browser, file, picture)

    start = time.perf_counter()
    verdict = str(compiled.verify(**inputs)).splitlines()[-1]
    print(f"verified in {time.perf_counter() - start:.0f} s: {verdict}")


if __name__ == "__main__":
    main()
