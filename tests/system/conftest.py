"""Chromium, for the tests of the HTML page."""

import page_kit
import pytest
from playwright.sync_api import expect, sync_playwright

import torchgraphviz as tgv

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield page_kit.launch(playwright)


@pytest.fixture(scope="module")
def browser_tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(browser_tab):
    """Opens a file, and fails the test on any console message, error or request."""
    page, opened, complaints = browser_tab, set(), []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(str(error)),
        "request": lambda r: r.url.partition("#")[0] in opened or complaints.append(r.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def visit(report, fragment="", size=(1400, 900)):
        opened.add(uri := report.files["html"].resolve().as_uri())
        page.goto("about:blank")
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.emulate_media(color_scheme="light")
        page.goto(uri + fragment)
        expect(page.locator("#panel h2")).to_be_visible()
        return page

    yield visit
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not complaints


@pytest.fixture(scope="session")
def tower_report(tmp_path_factory):
    stem = tmp_path_factory.mktemp("page") / "tower"
    return tgv.draw_graph(page_kit.quantized_tower(), stem, formats=["html", "xlsx"])
