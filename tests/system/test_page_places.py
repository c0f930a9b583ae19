"""The page's links, search and address lead where they say, and keep the reader's place."""

from collections import OrderedDict

import committed
import pytest
import recipes
import torch
from executorch.exir import to_edge
from page_kit import (
    Block,
    address,
    card,
    chain,
    column,
    facts,
    go_to,
    is_inside,
    quantized_tower,
    search,
    tower,
)
from playwright.sync_api import expect
from torch import nn
from torch.export import export

import torchgraphviz as tgv


@pytest.fixture(scope="module")
def long_report(tmp_path_factory):
    return tgv.draw_graph(chain(280), tmp_path_factory.mktemp("page") / "long.html")


@pytest.fixture(scope="module")
def nested_report(tmp_path_factory):
    """Its paths run like a language model's, and there is a `layers.1` and a `layers.11`."""
    layers = [nn.Sequential(OrderedDict(mlp=Block(), norm=nn.LayerNorm(8))) for _ in range(12)]
    inner = nn.Sequential(OrderedDict(layers=nn.Sequential(*layers)))
    program = export(nn.Sequential(OrderedDict(model=inner)), (torch.ones(1, 8),))
    return tgv.draw_graph(program, tmp_path_factory.mktemp("page") / "nested.html")


def selection_is_in_view(page):
    return is_inside(page.locator(".card.selected"), page.locator("#viewport"))


def test_an_id_is_never_read_as_an_escape(long_report, visit):
    page = visit(long_report)
    heading = page.locator("#panel h2")
    for fragment, id in {"%251": 251, "node=%276": 276, "node=%41": 41, "%20": 20}.items():
        go_to(page, fragment)
        expect(heading).to_have_text(f"sin %{id}")
        page.reload()
        expect(heading).to_have_text(f"sin %{id}")
    go_to(page, "%251")
    page.locator(".notice", has_text="escaped").get_by_role("link").click()
    expect(heading).to_have_text("sin %1")
    go_to(page, "node=%3276")
    expect(page.locator(".notice")).to_have_text("Nothing in this model is called “%3276”.")
    go_to(page, "%25276")
    expect(heading).to_have_text("sin %276")
    expect(page.locator(".notice")).to_contain_text("There is no %25276")


def test_a_module_is_found_by_its_path_or_the_end_of_it(nested_report, visit):
    page = visit(nested_report)
    panel = page.locator("#panel")
    for fragment, module in {
        "in=layers.3.mlp": "model.layers.3.mlp",
        "layers.11": "model.layers.11",
        "in=model.layers.1.mlp.up": "model.layers.1.mlp.up",
        "model.layers.7.norm": "model.layers.7.norm",
        "layers.2.mlp.down.bias": "model.layers.2.mlp.down",
    }.items():
        go_to(page, fragment)
        assert (facts(panel)["module"], page.locator(".notice").count()) == (module, 0)
    assert selection_is_in_view(page)
    go_to(page, "in=mlp")
    expect(page.locator(".notice")).to_contain_text("This is model.layers.0.mlp. “mlp” also fits")
    page.locator(".notice").get_by_role("link", name="model.layers.4.mlp").click()
    assert facts(panel)["module"] == "model.layers.4.mlp"
    go_to(page, "in=model.layers")
    expect(panel.locator("h2")).to_have_text("model.layers")
    assert facts(panel)["holds"] == f"{12 * 5} ops"
    go_to(page, "in=layers.5.mlp.up&tab=tensors&only=1")
    assert column(page, "module") == ["model.layers.5.mlp.up"] * 3


def test_a_module_that_is_called_twice_says_so(visit):
    twice = recipes.Fn(lambda m, x: m.block(m.block(x).sin()), block=Block())
    page = visit(tgv.draw_graph(export(twice, (torch.ones(1, 8),)), "twice.html"), "#in=block")
    expect(card(page, "from sin")).to_have_count(0)
    page.get_by_label("More of this module is elsewhere").get_by_role("link").click()
    expect(card(page, "from sin")).to_be_visible()


def test_a_numbered_module_is_not_taken_for_a_delegates_id(visit):
    steps = [recipes.Fn(lambda m, x: m.fc(x).cumsum(1), fc=nn.Linear(4, 4))]
    steps += [recipes.Fn(lambda m, x: x.cumsum(1)) for _ in range(7)]
    program = export(nn.Sequential(*steps), (torch.ones(1, 4),))
    report = tgv.draw_graph(recipes.lower_xnnpack(program), "numbered.html")
    id = next(scope.caller for scope in report.graph.scopes if scope.kind == "delegate")
    page = visit(report, f"#in={id[1:]}")
    assert facts(page.locator("#details > dl"))["module"] == id[1:]
    go_to(page, f"in={id}")
    page.reload()
    expect(page.locator("#crumbs [aria-current]")).to_have_text(f"XnnpackBackend {id}")


def test_what_the_address_gets_wrong_is_named(tower_report, visit):
    page = visit(tower_report, "#tab=fallbacks&colour=local+error&theme=blue&zoom=2")
    notices = " ".join(page.locator(".notice").all_text_contents())
    assert all(f"“{word}”" in notices for word in ("fallbacks", "local error", "blue", "zoom"))
    page = visit(tower_report, "#sort=size")
    expect(page.locator(".status")).to_contain_text("no column “size” to sort by")
    page = visit(tower_report, "#in=blocks.2&node=linear_9")
    page.locator(".notice", has_text="not in this level").get_by_role("link").click()
    assert selection_is_in_view(page)


def test_the_address_holds_every_choice(tower_report, visit):
    page = visit(tower_report, "#in=blocks.2")
    page.get_by_label("Colour by").select_option("weight scale")
    page.get_by_label("Light or dark").click()
    page.get_by_role("link", name="Tensors").click()
    page.locator("#filter").fill("scale < 1e+0 not bias")
    page.get_by_label("Only in this level").check()
    for _ in ("ascending", "descending"):
        page.get_by_role("button", name="scale", exact=True).click()
    names = column(page, "name")
    assert "blocks.2.up.weight" in names and "blocks.1.up.weight" not in names
    assert address(page) == {
        "in": "blocks.2",
        "tab": "tensors",
        "colour": "weight scale",
        "theme": "dark",
        "filter": "scale < 1e+0 not bias",
        "only": "1",
        "sort": "-scale",
    }
    page.get_by_role("link", name="Findings").click()
    expect(page.locator("#filter")).to_have_value("")
    page = visit(tower_report, page.evaluate("location.hash"))
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("link", name="Tensors").click()
    assert column(page, "name") == names
    page.get_by_role("link", name="Graph").click()
    expect(page.locator("#legend")).to_contain_text("largest scale")
    page.get_by_label("Colour by").select_option("precision")
    page.go_back()
    expect(page.locator("#filter")).to_be_visible()
    assert "colour" not in address(page) and column(page, "name") == names


def test_the_selection_stays_in_view(tower_report, visit):
    page = visit(tower_report, "#in=blocks.1..5&node=linear_11", size=(1400, 600))
    assert selection_is_in_view(page)
    for _ in range(3):
        page.keyboard.press("PageUp")
    assert not selection_is_in_view(page)
    search(page, "linear_11")
    assert selection_is_in_view(page)
    go_to(page, "in=blocks.1..5&node=linear_2")
    go_to(page, "in=blocks.1..5&node=linear_11")
    # The pointer rests on the card that was clicked, as it does when Back is a key or a button.
    page.locator(".card.selected").click()
    page.go_back()
    expect(page.locator("#panel dd").first).to_have_text("linear_2")
    assert selection_is_in_view(page)
    for width in (900, 390):
        page.set_viewport_size({"width": width, "height": 600})
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        assert selection_is_in_view(page)


def test_going_up_shows_where_you_were(nested_report, visit):
    page = visit(nested_report, "#in=layers.10", size=(1000, 500))
    page.keyboard.press("u")
    expect(page.locator(".card.left")).to_contain_text("layers.10")
    assert is_inside(page.locator(".card.left"), page.locator("#viewport"))
    go_to(page, "layers.9.norm")
    page.keyboard.press("u")
    expect(page.locator("#panel h2")).to_contain_text("layer_norm")
    assert "layers.9" not in page.locator("#crumbs").text_content()
    assert selection_is_in_view(page)


def test_the_table_opens_on_the_selection(long_report, visit):
    page = visit(long_report, "#270")
    page.get_by_role("link", name="Tensors").click()
    expect(page.locator("tr.selected")).to_contain_text("%270")
    assert is_inside(page.locator("tr.selected a"), page.locator("#tensors .scroller"))
    while (first := column(page, "id")[0]) != "%0":
        page.locator("#tensors .scroller").evaluate("scroller => scroller.scrollTop = 0")
        expect(page.locator("tbody a").first).not_to_have_text(first)
        expect(page.locator(f'tr[data-id="{first}"]')).to_be_in_viewport()
    assert column(page, "id") == [f"%{number}" for number in range(281)]
    page.locator("#filter").fill("sin_1")
    expect(page.locator(".status")).to_contain_text("The selected %270 is not among them")


def test_search_puts_the_quantized_weight_before_its_original(visit):
    program = recipes.convert(recipes.xnn_quantizer(is_per_channel=True), tower)
    report = tgv.draw_graph(export(program, tower()[1]), "originals.html")
    assert any(tensor.is_unused for tensor in report.graph.tensors)
    page = visit(report)
    for query in ("blocks.3.up.weight", "3.up.weight", "up.weight blocks.3"):
        search(page, query)
        assert facts(page.locator("#panel"))["encoding"] == "int8 per-channel"
    go_to(page, "head.weight")
    assert facts(page.locator("#panel"))["encoding"] == "int8 per-channel"


def test_a_number_in_a_path_is_matched_whole(nested_report, visit):
    page = visit(nested_report)
    page.locator("#search").fill("aten.relu layers.1")
    expect(page.locator("#results a")).to_have_count(1)


def test_methods_are_told_apart(visit):
    programs = {"prefill": quantized_tower(), "decode": export(*tower())}
    page = visit(tgv.draw_graph(to_edge(programs), "methods.html"))
    page.locator("#search").fill("aten.relu blocks.0")
    assert sorted(page.locator("#results .tag").all_text_contents()) == ["decode", "prefill"]
    page.locator("#results a", has_text="prefill").click()
    assert facts(page.locator("#panel"))["graph"] == "prefill"
    go_to(page, "aten_relu_default")
    other = {"decode": "prefill", "prefill": "decode"}[facts(page.locator("#panel"))["graph"]]
    expect(page.locator(".notice a")).to_contain_text(other)


def test_the_keyboard_goes_on_from_what_was_found(tower_report, visit):
    page = visit(tower_report)
    search(page, "linear_7")
    expect(page.locator("#results")).to_be_hidden()
    page.keyboard.press("Tab")
    expect(page.locator("#panel a").first).to_be_focused()
    page.keyboard.press("p")
    expect(page.locator(".card.selected")).to_be_focused()
    page.keyboard.press("u")
    expect(page.locator(".card.selected")).to_be_focused()
    page.keyboard.press("p")
    expect(page.locator("#panel")).to_be_focused()


def test_narrow_windows(visit):
    report = tgv.draw_graph(committed.snapshot("partly_delegated_manager"), "narrow.html")
    page = visit(report)
    for width in (390, 480, 600, 800, 900, 1280):
        page.set_viewport_size({"width": width, "height": 740})
        page.locator("#search").fill("a")
        assert is_inside(page.locator("#results"), page.locator("body"))
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#viewport").bounding_box()["height"] > 740 * 0.45


def test_a_pinch_zooms_around_the_fingers(tower_report, visit):
    page = visit(tower_report, "#in=blocks.2", size=(390, 740))
    down = card(page, "down")
    before = down.bounding_box()
    x, y = before["x"] + before["width"] / 2, before["y"] + before["height"] / 2
    touch = page.context.new_cdp_session(page)
    for kind, apart in (("Start", 30), ("Move", 45), ("Move", 60), ("End", None)):
        fingers = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1) if apart]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
    after = down.bounding_box()
    assert after["width"] == pytest.approx(2 * before["width"], rel=0.02)
    assert after["x"] + after["width"] / 2 == pytest.approx(x, abs=3)
    expect(page.locator(".card.selected")).to_have_count(0)


def test_going_up_by_keyboard_focuses_the_card_just_left(nested_report, visit):
    page = visit(nested_report, "#in=layers.10")
    page.keyboard.press("u")
    expect(page.locator(".card.left")).to_be_focused()
    page.keyboard.press("Enter")
    assert address(page)["in"].endswith("layers.10")


def test_a_double_click_opens_one_level(nested_report, visit):
    page = visit(nested_report)
    page.locator(".card.folded").first.click()
    once = address(page)
    visit(nested_report).locator(".card.folded").first.dblclick()
    assert address(page) == once


def test_a_level_that_opens_as_the_window_narrows_shows_its_cards(nested_report, visit):
    """The browser reports the new size only after the page has fitted the level to it."""
    page = visit(nested_report, size=(2400, 900))
    page.evaluate(
        """() => new Promise(done => {
            document.body.style.width = "900px";
            history.replaceState(null, "", "#in=layers.10");
            dispatchEvent(new HashChangeEvent("hashchange"));
            requestAnimationFrame(() => requestAnimationFrame(done));
        })"""
    )
    expect(page.locator("#crumbs")).to_contain_text("layers.10")
    assert is_inside(page.locator(".card").first, page.locator("#viewport"))


def test_forward_in_a_narrower_window_shows_the_cards(nested_report, visit):
    page = visit(nested_report, size=(2400, 900))
    go_to(page, "in=layers.10")
    page.go_back()
    page.set_viewport_size({"width": 900, "height": 900})
    page.go_forward()
    expect(page.locator("#crumbs")).to_contain_text("layers.10")
    assert is_inside(page.locator(".card").first, page.locator("#viewport"))
