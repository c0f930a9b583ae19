"""The ranking by damage on the HTML page."""

import page_kit
import pytest
import torch
from interpreted import requantized, sqnr
from playwright.sync_api import expect
from recipes import Fn
from torch.export import export

import torchgraphviz as tgv

X = torch.cat([torch.linspace(-1, 1, 999), torch.tensor([30.0])])


def run(m, x):
    y = requantized(x * 2, 0.02) + requantized(x.sin(), 0.25)
    for step in range(1, 9):
        y = y + requantized((x + step).cos(), 0.01) / 10**step
    return y


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    program = export(Fn(run), (X,))
    path = tmp_path_factory.mktemp("blame") / "m.html"
    return tgv.draw_graph(program, path, measurement=tgv.blame(program, (X,), top=2))


def test_the_tab_ranks_explains_and_draws_each_histogram(visit, report):
    page = visit(report)
    page.get_by_text("Causes and histograms").click()
    first, second = page.locator(".blamed").all()
    truth = run(None, X) - requantized(X * 2, 0.02) + X * 2
    truth += X.sin() - requantized(X.sin(), 0.25)
    expected = sqnr(truth, truth - X * 2 + requantized(X * 2, 0.02))
    assert page_kit.facts(first)["output with only this quantized"] == f"{expected:.1f} dB"
    expect(first).to_contain_text("reaches 60 where its range ends at 2.54")
    expect(first.locator("figcaption")).to_contain_text("1 of 1,000 values clipped")
    band, clipped = (first.locator(each).bounding_box() for each in (".range", ".invalid"))
    plot = first.locator("svg").bounding_box()
    assert band["width"] / plot["width"] == pytest.approx(5.1 / 62.56, abs=0.005)
    assert clipped["x"] > plot["x"] + 0.97 * plot["width"] and clipped["height"] > 3
    # The sines lie within ±0.99, where steps of 0.25 leave seven levels.
    assert second.locator("line").count() == 7 and not second.locator(".invalid").count()
    second.locator("h4 a").click()
    assert page_kit.tensor_facts(page, report.graph.find_id("sin"))["blame"].startswith("#2")


def test_cards_take_their_rank_and_an_estimate_says_that_it_is_one(visit, report):
    page = visit(report, "#colour=blame&node=sin")
    expect(page_kit.card(page, "sin")).to_contain_text("#2")
    page_kit.go_to(page, "#node=cos_7")
    shown = page_kit.tensor_facts(page, report.graph.find_id("cos_7"))
    assert shown["output with only this quantized"].startswith("estimated") and "blame" not in shown
