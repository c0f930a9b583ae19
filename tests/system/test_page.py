"""The HTML page, opened from disk in Chromium."""

import re
from collections import OrderedDict

import numpy as np
import pytest
import recipes
import torch
from page_kit import (
    QUANTIZED,
    Block,
    card,
    chain,
    column,
    ends,
    facts,
    go_to,
    quantized_tower,
    reading,
    sheet_rows,
    tensor_facts,
    tower,
    weight_scales,
    with_scales,
)
from playwright.sync_api import expect
from torch import nn
from torch.export import export

import torchgraphviz as tgv


def test_drilling_down_and_coming_back(tower_report, visit):
    page = visit(tower_report)
    crumb = page.locator("#crumbs [aria-current]")
    expect(page.locator("#headline")).to_have_text(tower_report.headline)
    card(page, "Block × 6").click()
    expect(crumb).to_have_text("Block × 6")
    card(page, "blocks.3").click()
    expect(crumb).to_have_text("blocks.3")
    card(page, "down").click()
    expect(page.locator("#panel h2")).to_contain_text("linear")
    assert facts(page.locator("#panel"))["module"] == "blocks.3.down"
    page.go_back()
    expect(crumb).to_have_text("Block × 6")
    page.go_forward()
    expect(page.locator(".card.selected")).to_contain_text("down")
    page.keyboard.press("u")
    expect(crumb).to_have_text("Block × 6")
    page.locator("#crumbs a").first.click()
    expect(card(page, "Block × 6")).to_be_visible()


def test_instances_share_a_layout_and_show_their_own_numbers(tower_report, visit):
    page, places = visit(tower_report), set()
    for block in (1, 2, 3, 4):
        go_to(page, f"in=blocks.{block}")
        down = card(page, "down")
        places.add(down.get_attribute("style"))
        low, high = re.search(r"s (\S+)…([\d.e-]+)", down.text_content()).groups()
        scales = weight_scales(quantized_tower(), 2 * block + 1)
        assert (float(low), float(high)) == pytest.approx((scales.min(), scales.max()), rel=6e-4)
    assert len(places) == 1


def test_the_panel_agrees_with_the_workbook(tower_report, visit):
    page = visit(tower_report)
    rows = [*sheet_rows(tower_report, "Activations"), *sheet_rows(tower_report, "Weights")]
    rows = [row for row in rows if row["scheme"] != "none"]
    assert len(rows) > 30
    for row in rows:
        go_to(page, row["id"])
        shown = tensor_facts(page, row["id"])
        assert shown["encoding"] == f"{row['dtype']} {row['scheme']}"
        assert ends(shown["scale"]) == tuple(np.float32([row["scale_min"], row["scale_max"]]))
        assert ends(shown["real range"]) == pytest.approx((row["real_min"], row["real_max"]))
        assert ends(shown["q range"]) == (row["qmin"], row["qmax"])
        assert int(shown["zero point"]) == row["zero_point"]
        if "min" in row:
            assert ends(shown["stored range"]) == (row["min"], row["max"])


def test_every_channel_can_be_read_from_the_plot(tower_report, visit):
    page = visit(tower_report, "#blocks.2.up.weight")
    listed = [
        r["scale"]
        for r in sheet_rows(tower_report, "Channels")
        if r["name"] == "blocks.2.up.weight"
    ]
    shown = [np.float32(re.match(r"scale (\S+),", reading(page, i))[1]) for i in range(16)]
    assert shown == list(np.float32(listed)) == list(weight_scales(quantized_tower(), 4))
    assert reading(page, 16) == "runs from 0 to 15"
    page.locator("figure input").fill("")
    page.locator("figure svg").hover(position={"x": 2, "y": 20})
    expect(page.locator("figure input")).to_have_value("0")


def test_the_panel_links_inputs_and_consumers(tower_report, visit):
    page = visit(tower_report, "#node=linear_5")
    panel = page.locator("#panel")
    expect(panel.locator("code")).to_contain_text("return x + self.down(widened_marker)")
    panel.get_by_label("Results").get_by_role("link", name="add").click()
    expect(panel.locator("h2")).to_contain_text("add")
    panel.get_by_label("Inputs").get_by_role("link", name="add_1").click()
    expect(page.locator("#crumbs")).not_to_contain_text("blocks.2")
    expect(panel.locator("dd").first).to_have_text("add_1")
    expect(page.locator(".card.selected")).to_be_in_viewport()


def test_a_link_opens_on_its_node(tower_report, visit):
    id = tower_report.graph.find_id("linear_9")
    for fragment in (id, id[1:], f"%25{id[1:]}", f"node={id[1:]}", "linear_9"):
        page = visit(tower_report, f"#{fragment}")
        expect(page.locator("#panel h2")).to_have_text(f"linear {id}")
        expect(page.locator(".card.selected")).to_contain_text(id)
        expect(page.locator(".card.selected")).to_be_in_viewport(ratio=1)
    linear = next(node for node in quantized_tower().graph.nodes if node.name == "linear_9")
    go_to(page, quantize := next(iter(linear.users)).name)
    expect(page.locator(".notice")).to_contain_text(f"{quantize} has no card")
    expect(page.locator("#panel h2")).to_have_text(f"linear {id}")
    for fragment in ("node=99999", "in=nowhere", "%E0%A4%A"):
        go_to(page, fragment)
        expect(page.locator(".notice")).to_contain_text("Nothing in this model is called")


def test_search(tower_report, visit):
    page, id = visit(tower_report), tower_report.graph.find_id("linear_7")
    for query, heading in {
        id: f"linear {id}",
        "blocks.4": "Block",
        id[1:]: f"linear {id}",
        "blocks.5.up.weight": "blocks.5.up.weight",
        "LINEAR_7": f"linear {id}",
        "aten.add blocks.3": "add",
        "self.down(widened_marker) blocks.3.down": f"linear {id}",
    }.items():
        page.keyboard.press("/")
        page.keyboard.insert_text(query)
        page.keyboard.press("Enter")
        expect(page.locator("#panel h2")).to_contain_text(heading)
    page.locator("#search").fill("aten.relu")
    expect(page.locator("#results p")).to_have_text("6 results")
    page.locator("#results a").nth(2).click()
    expect(page.locator("#panel dd").first).to_have_text("relu_2")
    page.locator("#search").fill("no such thing")
    page.keyboard.press("Enter")
    expect(page.locator("#results")).to_have_text("0 results")


def test_pan_zoom_and_fit(tower_report, visit):
    page = visit(tower_report, "#in=blocks.1..5")
    first = page.locator(".card").nth(1)
    start = first.bounding_box()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    moved = first.bounding_box()
    assert moved["y"] < start["y"] and moved["x"] > start["x"]
    page.mouse.move(moved["x"] + 9, moved["y"] + 40)
    page.mouse.down()
    page.mouse.move(moved["x"] - 91, moved["y"] + 140, steps=4)
    page.mouse.up()
    assert first.bounding_box()["x"] == pytest.approx(moved["x"] - 100, abs=2)
    expect(page.locator(".card.selected")).to_have_count(0)
    page.keyboard.press("+")
    zoomed = first.bounding_box()["width"]
    assert zoomed > start["width"]
    before = page.locator("#canvas").get_attribute("style")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#canvas")).not_to_have_attribute("style", before)
    assert first.bounding_box()["width"] > zoomed
    page.get_by_role("button", name="Fit").click()
    for each in page.locator(".card").all():
        expect(each).to_be_in_viewport(ratio=0.99)


def test_the_table_sorts_filters_and_leads_to_the_graph(tower_report, visit):
    page = visit(tower_report, "#tab=tensors")
    rows = [*sheet_rows(tower_report, "Activations"), *sheet_rows(tower_report, "Weights")]
    expect(page.locator("#tensor-count")).to_have_text(f"{len(rows)} rows")
    for _ in ("ascending", "descending"):
        page.get_by_role("button", name="scale_max").click()
    largest = sorted((row["scale_max"] for row in rows if row["scale_max"]), reverse=True)
    assert list(np.float32(column(page, "scale_max")[: len(largest)])) == list(np.float32(largest))
    page.locator("#filter").fill("per-channel count>8")
    assert sorted(column(page, "name")) == [f"blocks.{i}.up.weight" for i in range(6)]
    row = page.locator("tbody tr", has_text="blocks.4.up.weight")
    row.get_by_text("per-channel").click()
    expect(page.locator("#panel h2")).to_contain_text("blocks.4.up.weight")
    row.get_by_role("link").click()
    expect(page.locator(".card.selected")).to_contain_text("up")
    go_to(page, "in=blocks.2&tab=tensors")
    page.get_by_label("Only in this level").check()
    page.locator("#filter").fill("per-channel count>8")
    assert column(page, "name") == ["blocks.2.up.weight"]


def test_a_long_table_grows_as_it_is_scrolled(visit):
    page = visit(tgv.draw_graph(chain(250), "long.html"), "#tab=tensors")
    for count in (100, 200, 251):
        expect(page.locator("tbody tr")).to_have_count(count)
        page.locator("tbody tr").last.scroll_into_view_if_needed()
    page.locator("tbody a").last.click()
    expect(page.locator(".card.selected")).to_be_in_viewport()


def test_broken_scales_survive_and_findings_lead_to_them(visit):
    scales = torch.tensor([0.5, float("nan"), float("inf"), 0.0, 1e-30])
    report = tgv.draw_graph(with_scales(scales, torch.arange(5)), "broken.html")
    page = visit(report, "#tab=findings")
    page.get_by_label("Group by").select_option("none")
    expect(page.locator("#findings .finding p")).to_have_text([f.message for f in report.findings])
    page.locator("#findings .finding", has_text="invalid-scale").get_by_role("link").click()
    expect(page.locator(".card.selected .tag.error")).to_be_visible()
    assert facts(page.locator(".encoding"))["scale"] == "0 … inf and nan"
    texts = ["0.5", "nan", "inf", "0", "1e-30"]
    for index, text in enumerate(texts):
        assert reading(page, index) == f"scale {text}, zero point {index}"
    expect(page.locator("figure .invalid")).to_have_count(3)
    page.get_by_label("Colour by").select_option("weight scale")
    expect(page.locator(".card.selected .value")).to_have_text("nan")


def test_a_huge_array_is_reduced_and_keeps_its_extremes(visit):
    scales = torch.full((300_001,), 0.01)
    scales[123_456], scales[-1] = 7.25, 3e-6
    page = visit(report := tgv.draw_graph(with_scales(scales), "huge.html"), "#w")
    expect(page.locator("figcaption")).to_contain_text(re.compile("300,001 scales.*Reduced"))
    assert facts(page.locator(".encoding"))["scale"] == "3e-6 … 7.25"
    assert reading(page, 123_456) == "scale 7.25, zero point 0"
    assert reading(page, 300_000) == "scale 3e-6, zero point 0"
    assert re.fullmatch(r"not kept; \d+ to \d+: 0.01 … 7.25", reading(page, 123_457))
    assert reading(page, 299_999).endswith("to 300000: 3e-6 … 0.01")
    assert report.files["html"].stat().st_size < 250_000


def test_a_mismatch_shows_both_encodings(visit):
    def forward(_, x):
        stored = QUANTIZED.quantize_per_tensor(x, 0.1234567, 3, -128, 127, torch.int8)
        return QUANTIZED.dequantize_per_tensor(stored, 0.1234589, 3, -128, 127, torch.int8).sin()

    program = export(recipes.Fn(forward), (torch.ones(2),))
    page = visit(tgv.draw_graph(program, "mismatch.html"), "#sin")
    expect(page.locator(".encoding")).to_contain_text(["0.1234567", "0.1234589"])
    page.get_by_role("link", name="its Q and DQ disagree").click()
    expect(page.locator(".card.mismatch.selected")).to_be_visible()
    expect(page.locator(".encoding")).to_contain_text(["0.1234567", "0.1234589"])


def test_a_program_without_ops(visit):
    page = visit(tgv.draw_graph(export(nn.Identity(), (torch.ones(2),)), "empty.html"))
    card(page, "output").click()
    expect(page.locator("#panel")).to_contain_text("float32 [2]")


def test_measured_error(visit):
    model, inputs = tower()
    options = {"inputs": inputs, "reference": export(model, inputs)}
    report = tgv.draw_graph(quantized_tower(), "measured.html", **options)
    page = visit(report)
    real, quantized = model(*inputs), quantized_tower().module()(*inputs)
    decibels = 10 * torch.log10(real.square().sum() / (real - quantized).square().sum()).item()
    shown = re.search(r"([\d.]+) dB", page.get_by_label("Measured error").text_content())
    assert float(shown[1]) == pytest.approx(decibels, abs=0.02)
    worst = report.measurement.tensors[0]
    go_to(page, worst.id)
    local = tensor_facts(page, worst.id)["local SQNR"]
    assert float(local.removesuffix(" dB")) == pytest.approx(worst.local_sqnr_db, abs=0.01)
    page.get_by_label("Colour by").select_option("local error")
    expect(page.locator(".card.selected .value")).to_have_text(f"{worst.local_sqnr_db:.3g} dB")


def test_delegates_open_and_colour_by_backend(visit):
    page = visit(tgv.draw_graph(recipes.built("partly_delegated_manager"), "lowered.html"))
    page.get_by_label("Colour by").select_option("backend")
    expect(card(page, "cumsum")).to_have_attribute("title", "not delegated")
    page.get_by_label("Colour by").select_option("weight dtype")
    expect(page.locator("#legend")).to_contain_text("int8")
    page.get_by_label("Colour by").select_option("backend")
    page.locator(".frame.delegate a").first.click()
    expect(page.locator("#crumbs [aria-current]")).to_contain_text("XnnpackBackend")
    expect(card(page, "linear")).to_have_attribute("title", "XnnpackBackend")
    page.locator(".card.outside", has_text="cumsum").click()
    expect(page.locator("#panel h2")).to_contain_text("cumsum")


def test_each_of_many_delegates_is_reached_from_its_ops(visit):
    steps = [recipes.Fn(lambda m, x: m.fc(x).cumsum(1), fc=nn.Linear(4, 4)) for _ in range(9)]
    program = export(nn.Sequential(*steps).eval(), (torch.ones(1, 4),))
    report = tgv.draw_graph(recipes.lower_xnnpack(program), "many.html")
    last = [op for op in report.graph.ops if op.kind == "linear"][-1]
    page = visit(report, f"#{last.id}")
    page.locator("#panel").get_by_role("link", name=last.scope).click()
    expect(page.locator("#crumbs [aria-current]")).to_contain_text("XnnpackBackend")
    expect(card(page, "linear")).to_contain_text(last.id)
    page = visit(report, "#in=8.")
    expect(page.locator("#panel h2")).to_be_visible()
    assert "elsewhere" not in page.locator("#panel").text_content()


def test_branches_open(visit):
    page = visit(tgv.draw_graph(recipes.built("cond_ep"), "cond.html"))
    title = (branch := page.locator(".frame.subgraph a").first).text_content()
    branch.click()
    expect(page.locator("#crumbs [aria-current]")).to_have_text(title)


@pytest.mark.parametrize(
    "name",
    ["ao_8da4w_ep", "multi_method_manager", "scan_ep", "kv_cache_ep", "dynamic_shape_ep"],
)
def test_every_op_has_a_card_that_holds_its_text(name, visit):
    report = tgv.draw_graph(recipes.built(name), "model.html")
    page = visit(report)
    for op in (op for op in report.graph.ops if op.is_shown):
        go_to(page, op.id)
        assert page.locator("#panel h2").text_content() == f"{op.title} {op.id}"
        assert page.locator(".card.selected:not(.folded)").count() == 1
        spills = "c => c.scrollWidth > c.clientWidth || c.scrollHeight > c.clientHeight"
        assert not page.locator(".card").evaluate_all(f"cards => cards.some({spills})")


def test_names_stay_text(visit):
    name = "</script><b>"
    inner = type("<!-- script --><img src=x>", (Block,), {})()
    outer = type("</title><b>&amp;", (nn.Sequential,), {})(OrderedDict({name: inner}))
    outer.append(nn.Sigmoid())
    page = visit(tgv.draw_graph(torch.fx.symbolic_trace(outer), "hostile.html"))
    assert page.title() == page.locator("h1").text_content()
    page.locator(".frame a", has_text=name).click()
    expect(page.locator("#crumbs [aria-current]")).to_have_text(name)
    page.locator("#search").fill(f"{name}.up")
    page.locator("#results a", has_text=f"{name}.up").first.click()
    expect(page.locator("#panel")).to_contain_text(f"{name}.up")
    page.get_by_role("link", name="Tensors").click()
    expect(page.locator("tbody")).to_contain_text(name)
    assert page.locator("img, b b, body > b").count() == 0
    assert page.locator("script").count() == 2


def test_the_same_program_gives_the_same_file(tower_report):
    again = tgv.draw_graph(quantized_tower(), "again.html")
    assert again.files["html"].read_bytes() == tower_report.files["html"].read_bytes()


def test_themes(tower_report, visit):
    page = visit(tower_report)
    white = "rgb(255, 255, 255)"
    expect(page.locator("body")).to_have_css("background-color", white)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", white)
    page.get_by_label("Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", white)


def test_a_failed_layout_leaves_the_numbers(visit):
    with pytest.warns(tgv.TorchGraphvizWarning, match="took longer.*without arrows"):
        report = tgv.draw_graph(quantized_tower(), "late.html", timeout=1e-6)
    page = visit(report, "#head.weight")
    expect(page.locator("#unplaced")).to_be_visible()
    scales = weight_scales(quantized_tower(), -1)
    assert ends(facts(page.locator(".encoding"))["scale"]) == (scales.min(), scales.max())
    page.get_by_role("link", name="Tensors").click()
    expect(page.locator("tbody")).to_contain_text("head.weight")


def test_layout_without_dot_on_the_path(visit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    page = visit(tgv.draw_graph(quantized_tower(), "bundled.html"), "#in=blocks.2")
    expect(page.locator(".edge")).to_have_count(5)
