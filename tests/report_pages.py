"""Finds the parts of a report that is open in a browser."""

import json


def tab(page, name):
    page.get_by_role("tab", name=name).click()
    return view(page)


def view(page):
    return page.locator("#views > :visible")


def level(page, title):
    """A listing in the panel."""
    heading = page.locator("summary b").get_by_text(title, exact=True)
    return page.locator("#panel details", has=heading).locator(".code")


def fact(page, name):
    return page.locator(f"#panel dt:text-is('{name}') + dd")


def rows(table):
    """The rows of a table, as dictionaries by its headings."""
    headings = table.locator("th").all_inner_texts()
    cells = (row.split("\t") for row in table.locator("tbody tr").all_inner_texts())
    return [dict(zip(headings, row, strict=True)) for row in cells]


def data_of(page):
    return json.loads(page.text_content("#data"))
