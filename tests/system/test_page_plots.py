"""The page's plots, legends and grid show what is there, and a pointer finds what it points at."""

import math
import re
from collections import OrderedDict

import numpy as np
import pytest
import recipes
import torch
from page_kit import QUANTIZED, address, card, column, facts, filtered, reading, tower, with_scales
from playwright.sync_api import expect
from torch import nn
from torch.export import export
from torchao.quantization import quantize_

import torchgraphviz as tgv


def noisy_scales(count):
    return 0.01 + 0.002 * torch.rand(count, generator=torch.Generator().manual_seed(0))


def point_at(page, mark, across=0, down=0.5):
    box = mark.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + across, box["y"] + box["height"] * down)
    return int(page.locator("figure input").input_value())


@pytest.mark.parametrize("count", [1000, 300_001])
def test_the_pointer_finds_a_red_mark_or_a_peak(count, visit):
    scales = noisy_scales(count)
    broken, peaks, dip = (
        [0, count // 3 + 1, count - 2],
        [count // 5 + 2, count // 2 + 1],
        count // 9,
    )
    scales[broken] = torch.tensor([0.0, math.nan, 1e-40])
    scales[peaks], scales[dip] = torch.tensor([0.05, 0.04]), 0.001
    page = visit(tgv.draw_graph(with_scales(scales), "peaks.html"), "#w")
    red = page.locator("figure .invalid").all()
    assert [point_at(page, mark) for mark in red] == broken
    assert [point_at(page, red[1], across) for across in (-2, 2)] == [broken[1]] * 2
    marks = page.locator("figure rect:not(.invalid)")
    heights = marks.evaluate_all("marks => marks.map(mark => mark.height.baseVal.value)")
    tallest = [marks.nth(int(index)) for index in np.argsort(heights)[::-1][:3]]
    for across, down in ((0, 0.02), (0, 0.98), (2, 0.5)):
        assert [point_at(page, mark, across, down) for mark in tallest] == [*peaks, dip]


def test_each_of_a_few_channels_can_be_pointed_at(visit):
    scales = noisy_scales(40)
    scales[7], scales[20] = 0.0, 0.3
    page = visit(tgv.draw_graph(with_scales(scales), "few.html"), "#w")
    assert [point_at(page, mark) for mark in page.locator("figure rect").all()] == [*range(40)]


def test_a_typed_channel_stays(visit):
    scales = noisy_scales(64)
    report = tgv.draw_graph(with_scales(scales), "typed.html")
    page = visit(report, "#w")
    typed = reading(page, 17)
    assert np.float32(re.match(r"scale (\S+),", typed)[1]) == scales[17].item()
    assert point_at(page, page.locator("figure rect").nth(40)) == 17
    expect(page.locator("figure output")).to_have_text(typed)
    expect(page.locator(".pointed")).to_contain_text("channel 40: scale")
    page = visit(report, page.evaluate("location.hash"))
    expect(page.locator("figure output")).to_have_text(typed)
    page.locator("figure rect").nth(40).click()
    assert address(page)["channel"].endswith("-40")


@pytest.mark.parametrize(
    ("scale", "dtype", "fault", "severity"),
    [
        (0.0, torch.float32, "zero", "error"),
        (1e-40, torch.float32, "subnormal", "error"),
        (1e-6, torch.float16, "subnormal in float16", "info"),
        (-0.05, torch.float32, "negative", "warning"),
    ],
)
def test_a_scale_is_marked_as_its_finding_says(scale, dtype, fault, severity, visit):
    scales = noisy_scales(32).to(dtype)
    scales[5] = scale
    report = tgv.draw_graph(with_scales(scales), "faulty.html")
    [finding] = [each for each in report.findings if each.rule == "invalid-scale"]
    assert finding.severity == severity and "(5)" in finding.message
    page = visit(report, "#node=w&colour=weight+scale")
    mark = page.locator("figure .invalid" if severity == "error" else "figure .doubtful")
    assert point_at(page, mark) == 5
    tone = "error" if severity == "error" else "warning"
    expect(page.locator(f".encoding .tag.{tone}")).to_have_text(f"1 {fault}")
    expect(page.locator(".card.selected .value")).to_contain_text("-0.05" if scale < 0 else fault)
    page.get_by_role("link", name="Tensors").click()
    expect(page.locator(f"tr.selected td.number.{tone}")).to_be_visible()


def test_one_nan_leaves_the_range_of_the_others(visit):
    scales = torch.linspace(0.25, 0.5, 32)
    scales[9] = math.nan
    page = visit(tgv.draw_graph(with_scales(scales), "nan.html"), "#w")
    shown = facts(page.locator(".encoding"))
    assert (shown["scale"], shown["invalid"]) == ("0.25 … 0.5 and nan", "1 nan")
    assert shown["real range"] == f"{-127 * 0.5} … {127 * 0.5}"
    expect(page.locator(".card.selected")).to_contain_text("0.25…0.5")
    page.get_by_role("link", name="Tensors").click()
    for text in ("scale>0.4", "scale_max=nan", "scale_min=0.25", "nan"):
        assert filtered(page, text) == ["w"], text
    assert column(page, "scale") == ["0.25 … 0.5 and nan"]


def test_the_legend_of_error_names_its_ends_and_sets_faults_apart(visit):
    def forward(_, x):
        for step, scale in ((torch.sin, 0.01), (torch.cos, 0.2), (lambda y: (y * 0).log(), 0.1)):
            limits = scale, 0, -128, 127, torch.int8
            stored = QUANTIZED.quantize_per_tensor(step(x), *limits)
            x = QUANTIZED.dequantize_per_tensor(stored, *limits)
        return x

    def decibels(real, scale):
        noise = real - (real / scale).round() * scale
        return f"{10 * torch.log10(real.square().sum() / noise.square().sum()).item():.3g} dB"

    x = torch.linspace(-3, 3, 500)
    best = decibels(x.sin(), 0.01)
    worst = decibels(((x.sin() / 0.01).round() * 0.01).cos(), 0.2)
    report = tgv.draw_graph(export(recipes.Fn(forward), (x,)), "errors.html", inputs=(x,))
    page = visit(report, "#colour=local+error")
    expect(page.locator("#legend > span")).to_have_text(
        [f"best SQNR {best} worst {worst}", "-inf dB: not finite"]
    )
    expect(card(page, "log").locator(".value")).to_have_text("-inf dB")
    paint = "element => element.style.background"
    of_fault, of_worst = (card(page, op).locator(".head").evaluate(paint) for op in ("log", "cos"))
    assert of_fault == page.locator("#legend i").last.evaluate(paint) != of_worst


def test_the_legend_has_every_colour_that_a_card_has(visit):
    page = visit(tgv.draw_graph(recipes.built("kv_cache_ep"), "state.html"))
    paints = "elements => elements.map(element => element.style.background)"
    on_cards = page.locator(".head").evaluate_all(paints)
    assert set(on_cards) == set(page.locator("#legend i").evaluate_all(paints))
    expect(page.locator("#legend")).to_contain_text("state")


def test_a_fake_quantize_that_is_off_is_not_shown_as_quantized(visit):
    prepared = recipes.prepare(recipes.xnn_quantizer(is_qat=True), tower, qat=True)
    for module in prepared.modules():
        if hasattr(module, "disable_fake_quant"):
            module.disable_fake_quant()
    page = visit(tgv.draw_graph(prepared, "off.html"), "#node=linear&colour=dtype")
    expect(page.locator("#legend")).to_have_text("float32")
    assert "switched off" in facts(page.locator(".encoding").first)["applied"]
    page.get_by_role("link", name="Tensors").click()
    assert filtered(page, "dtype=int8") == [] != filtered(page, "scheme=off")


def test_the_grid_shows_each_layers_bits_and_error(visit):
    def model():
        torch.manual_seed(0)
        blocks = (OrderedDict(up=nn.Linear(32, 64), down=nn.Linear(64, 32)) for _ in range(4))
        return nn.Sequential(OrderedDict(layers=nn.Sequential(*map(nn.Sequential, blocks))))

    real, mixed, inputs = model(), model(), (torch.randn(3, 32),)
    wide = {"layers.0.up", "layers.2.down"}
    for dtype in (torch.int8, torch.int4):

        def is_chosen(module, name, is_wide=dtype == torch.int8):
            return isinstance(module, nn.Linear) and (name in wide) == is_wide

        quantize_(mixed, recipes.intx_weight_only(dtype), is_chosen)
    options = {"inputs": inputs, "reference": export(real, inputs)}
    page = visit(tgv.draw_graph(export(mixed, inputs), "mixed.html", **options))
    page.get_by_label("Bits by block").click()
    expect(page.locator(".grid thead th")).to_have_text(["", "up", "down"])
    for block in range(4):
        row = page.locator(".grid tr", has_text=f"layers.{block}")
        for layer, cell in zip(("up", "down"), row.locator("td").all(), strict=True):
            path = f"layers.{block}.{layer}"
            bits, error = cell.locator("a").all_text_contents()
            weight = real.get_submodule(path).weight
            noise = weight - mixed.get_submodule(path).weight.dequantize()
            sqnr = 10 * torch.log10(weight.square().sum() / noise.square().sum()).item()
            assert bits == ("W8" if path in wide else "W4")
            assert float(error) == pytest.approx(sqnr, abs=0.06)
    # 2,048 values of one byte, and a float32 scale for each 32 of them.
    size = 2 * (2048 + 64 * 4) / 1000
    expect(page.locator("#layers .legend")).to_contain_text(f"W8 2 layers, {size:.3g} kB packed")
    page.locator(".grid tr", has_text="layers.2").get_by_text("W8").click()
    expect(page.locator("#panel h2")).to_contain_text("layers.2.down.weight")


def test_the_overview_gives_the_outputs_metrics(visit):
    model, inputs = tower()
    program = recipes.convert_export(recipes.xnn_quantizer(), tower)
    batch = (torch.randn(4, 8, generator=torch.Generator().manual_seed(1)),)
    options = {"inputs": batch, "reference": export(model, inputs), "metric": "top1"}
    page = visit(tgv.draw_graph(program, "metrics.html", **options))
    agreed = (model(*batch).argmax(1) == program.module()(*batch).argmax(1)).sum()
    shown = facts(page.get_by_label("Measured error"))
    assert (shown["top-1 agreement"].strip(), shown["against"]) == (
        f"{agreed} of 4",
        "the reference",
    )


def test_a_channel_outlasts_a_change_of_tab_and_an_address_leads_to_it(visit):
    report = tgv.draw_graph(with_scales(noisy_scales(64)), "channel.html")
    id = report.graph.find_id("w")[1:]
    page = visit(report, f"#channel={id}-40", size=(1000, 380))
    expect(page.locator("figure input")).to_have_value("40")
    expect(page.locator("figure input")).to_be_in_viewport()
    reading(page, 7)
    for tab in ("Tensors", "Graph"):
        page.locator("#tabs").get_by_role("link", name=tab).click()
        expect(page.locator("figure input")).to_have_value("7")
    expect(visit(report, "#channel=910-40").locator(".notice")).to_contain_text("910-40")
