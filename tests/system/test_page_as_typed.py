"""The page as a reader uses it on a laptop: typing key by key, and reading what is on screen."""

import itertools
from collections import OrderedDict

import pte_recipes
import pytest
import recipes
import torch
from page_kit import (
    Block,
    address,
    card,
    chain,
    column,
    facts,
    is_inside,
    quantized_tower,
    seen_text,
    sheet_rows,
    status,
    weight_scales,
    with_scales,
)
from playwright.sync_api import expect
from torch import nn
from torch.export import export
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import torchgraphviz as tgv

LAPTOP = 1366, 650


def type_into(box, text):
    """The page reads its own address back after each key."""
    box.fill("")
    box.press_sequentially(text)


def filtered(page, text, name="name"):
    type_into(page.locator("#filter"), text)
    return column(page, name)


def search(page, text):
    type_into(page.locator("#search"), text)
    page.keyboard.press("Enter")


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


@pytest.fixture(scope="module")
def staged_report(tmp_path_factory):
    """Its paths run like ResNet-50's in transformers."""

    def layer():
        return named(layer=nn.Sequential(*(named(convolution=nn.Linear(2, 2)) for _ in range(3))))

    stages = [named(layers=nn.Sequential(*(layer() for _ in range(3)))) for _ in range(3)]
    model = named(resnet=named(encoder=named(stages=nn.Sequential(*stages))))
    program = export(model, (torch.ones(1, 2),))
    return tgv.draw_graph(program, tmp_path_factory.mktemp("page") / "staged.html")


class Interrupted(nn.Module):
    """XNNPACK has no cumsum, so the module lies in three delegates."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(6))

    def forward(self, x):
        for first, second in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = second(first(x).relu())
            x = x.cumsum(0) if second is not self.layers[-1] else x
        return x


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("page"), (torch.randn(8, 512),)
    program = export(named(body=Interrupted(), last=nn.Softplus()), inputs)
    path = pte_recipes.shipped(program, inputs).save(folder / "model.pte")
    timing = tgv.profile(path, inputs, names=program)
    return tgv.draw_graph(path, folder / "timed.html", names=program, measurement=timing), timing


def test_a_filter_is_what_was_typed(tower_report, visit):
    page, rows = visit(tower_report, "#tab=tensors"), sheet_rows(tower_report, "Activations")
    large = sorted(row["id"] for row in rows if (row["scale"] or 0) > 0.02)
    assert large and sorted(filtered(page, "scale > 0.02", "id")) == large
    for text in ("scale > 0.1", "scale > 0.1%", "scale < 1e+3", "1e 3", "a+b & c=d #e %41", "é 1"):
        type_into(page.locator("#filter"), text)
        expect(page.locator("#filter")).to_have_value(text)
        page = visit(tower_report, page.evaluate("location.hash"))
        expect(page.locator("#filter")).to_have_value(text)
    for written, text in (("scale+%3E+0.1", "scale > 0.1"), ("scale%3C1e+3", "scale<1e+3")):
        expect(visit(tower_report, f"#filter={written}").locator("#filter")).to_have_value(text)


def test_a_share_is_typed_as_a_percentage(visit):
    inputs = (4 * torch.randn(4, 8, generator=torch.Generator().manual_seed(0)),)
    report = tgv.draw_graph(quantized_tower(), "clipped.html", inputs=inputs)
    clipped = {row.id for row in report.measurement.tensors if (row.clipped_share or 0) > 0.001}
    page = visit(report, "#tab=tensors")
    assert clipped and sorted(filtered(page, "clipped_share > 0.1%", "id")) == sorted(clipped)


def test_a_layer_is_found_by_its_number(visit):
    layers = nn.Sequential(*(named(mlp=Block()) for _ in range(22)))
    page = visit(tgv.draw_graph(export(named(layers=layers), (torch.ones(1, 8),)), "llm.html"))
    # Layer 10 has `linear_20` and `linear_21`, and layer 1 has `linear_2`.
    for number, name in itertools.product((2, 20, 21), ("up", "down")):
        search(page, f"layer {number} {name}")
        assert facts(page.locator("#details > dl"))["module"] == f"layers.{number}.mlp.{name}"


def test_each_number_goes_with_the_word_before_it(staged_report, visit):
    page = visit(staged_report)
    search(page, "stage 2 layers 0 layer 1 conv")
    module = "resnet.encoder.stages.2.layers.0.layer.1.convolution"
    assert facts(page.locator("#details > dl"))["module"] == module


def test_long_names_keep_every_number(staged_report, visit):
    page = visit(staged_report, "#tab=tensors&filter=name:weight", size=LAPTOP)
    cells = page.locator("tbody td:nth-child(2)").all()
    places = list(itertools.product(range(3), repeat=3))
    for cell, (stage, block, layer) in zip(cells, places, strict=True):
        assert seen_text(cell).startswith(f"…{stage}…{block}…{layer}")
        assert f"stages.{stage}.layers.{block}.layer.{layer}." in cell.text_content()


def test_the_address_opens_on_what_was_on_screen(tower_report, visit):
    page = visit(tower_report)
    channels = {"blocks.0.up.weight": 5, "blocks.1.up.weight": 9}
    for name, channel in channels.items():
        search(page, name)
        type_into(page.locator("figure input"), str(channel))
    page.locator("#crumbs a").first.click()
    heading, elsewhere = page.locator("#panel h2").text_content(), page.evaluate("location.hash")
    for layer, (name, channel) in zip((0, 2), channels.items(), strict=True):
        search(page, name)
        expect(page.locator("figure input")).to_have_value(str(channel))
        scale = float(page.locator("figure output").text_content().split()[1].rstrip(","))
        assert scale == pytest.approx(weight_scales(quantized_tower(), layer)[channel])
    expect(
        visit(tower_report, page.evaluate("location.hash")).locator("figure input")
    ).to_have_value("9")
    expect(visit(tower_report, elsewhere).locator("#panel h2")).to_have_text(heading)


@pytest.mark.parametrize("typed", ["-1", "1.5", "16"])
def test_what_is_no_channel_stays_out_of_the_address(tower_report, visit, typed):
    page = visit(tower_report, "#blocks.0.up.weight")
    type_into(page.locator("figure input"), typed)
    expect(page.locator("figure output")).to_have_text("runs from 0 to 15")
    assert "channel" not in address(page)


def test_numbers_are_typed_as_shown_and_with_units(visit):
    report = tgv.draw_graph(with_scales(torch.tensor([2.0**-12, 0.0104567])), "shown.html")
    page = visit(report, "#tab=tensors")
    assert "0.000244 … 0.0105" in column(page, "scale")
    for text in ("0.000244", "scale=0.0105"):
        assert filtered(page, text) == ["w"]
    assert filtered(page, "0.000245") == []
    model = named(large=nn.Linear(1024, 1024, bias=False), small=nn.Linear(1024, 8, bias=False))
    quantize_(model.small, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    page = visit(tgv.draw_graph(export(model, (torch.ones(1, 1024),)), "b.html"), "#tab=tensors")
    for text, name in {
        "bytes>1MB": "large",
        "bytes > 4.1 mb": "large",
        "per-block(1x32)": "small",
        "granularity=per-block(1x32)": "small",
    }.items():
        assert filtered(page, text) == [f"{name}.weight"], text
    assert filtered(page, "bytes>1XB") == []
    expect(status(page)).to_contain_text("takes a number")


def test_delegates_are_listed_with_their_times(timed, visit):
    report, timing = timed
    page = visit(report, "#tab=ops")
    for _ in ("ascending", "descending"):
        page.get_by_role("button", name="ms", exact=True).click()
    assert column(page, "id")[: len(timing.ops)] == [op.id for op in timing.ops]
    cells = page.locator("tbody td:nth-child(3)", has_text="executorch_call_delegate").all()
    assert len({seen_text(cell) for cell in cells}) == sum(bool(op.backend) for op in timing.ops)
    limit = (timing.ops[1].ms + timing.ops[2].ms) / 2
    for text in (f"ms > {limit} ms", f"ms>{1000 * limit}us"):
        assert filtered(page, text, "id") == [op.id for op in timing.ops[:2]]
    holds = facts(page.locator("#details > dl"))["holds"]
    page.locator("#details > dl").get_by_role("link", name=holds, exact=True).click()
    assert f"{len(column(page, 'id'))} ops" == holds


def test_an_opened_delegate_gives_its_size_and_time(timed, visit):
    report, timing = timed
    delegate = next(op for op in timing.ops if op.backend)
    shown = facts(visit(report, f"#in={delegate.id}").locator("#details > dl"))
    assert shown["weights"] == f"{2 * 513 * 512 * 4 / 1e6:.2g} MB" and shown["compiled"]
    assert float(shown["time"].split()[0]) == pytest.approx(delegate.ms, rel=0.01)


def test_the_parts_of_a_module_are_told_apart(timed, visit):
    page = visit(timed[0])
    type_into(page.locator("#search"), "body")
    rows = page.locator("#results a", has_text="Interrupted").all_text_contents()
    assert len(set(rows)) == len(rows) > 1


def test_a_card_for_several_readers_shows_them(visit):
    def forward(m, x):
        made = m.block(x)
        return made.sin() + made.cos()

    program = export(recipes.Fn(forward, block=Block()), (torch.ones(1, 8),))
    report = tgv.draw_graph(program, "readers.html")
    page = visit(report, "#in=block")
    card(page, "to 2 ops").click()
    page = visit(report, page.evaluate("location.hash"))
    readers = page.locator("#details dt:text-is('read by') + dd a")
    expect(readers).to_contain_text(["sin", "cos"])
    readers.last.click()
    assert facts(page.locator("#details > dl"))["name"] == "cos"


@pytest.mark.parametrize("length", [9, 14, 20])
def test_what_is_found_after_fit_can_be_read(length, visit):
    page = visit(tgv.draw_graph(chain(length), "chain.html"), size=LAPTOP)
    page.locator("#fit").click()
    search(page, "sin_7")
    selected = page.locator(".card.selected")
    zoom = selected.evaluate("card => card.getBoundingClientRect().width / card.offsetWidth")
    assert 11 * zoom > 8.5 and is_inside(selected, page.locator("#viewport"))


def test_tags_cover_no_other(timed, visit):
    page = visit(timed[0], "#colour=time", size=LAPTOP)
    tagged = page.locator(".card", has=page.locator(".tag:visible")).all()
    assert len(tagged) > 2
    for element in tagged:
        box = element.bounding_box()
        for tag in (tag.bounding_box() for tag in element.locator(".tag:visible").all()):
            assert box["x"] <= tag["x"] and tag["x"] + tag["width"] <= box["x"] + box["width"]


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.002, 0, 1), (100, 99, 100)])
def test_like_scales_stay_calm(ratio, least, most, visit):
    def forward(_, x):
        for scale in (0.1, 0.1 * ratio):
            numbers = scale, 0, -128, 127, torch.int8
            stored = torch.ops.quantized_decomposed.quantize_per_tensor(x.sin(), *numbers)
            x = torch.ops.quantized_decomposed.dequantize_per_tensor(stored, *numbers)
        return x

    program = export(recipes.Fn(forward), (torch.ones(4),))
    page = visit(tgv.draw_graph(program, "calm.html"), "#colour=scale")
    paints = page.locator(".head[style*=hot]").evaluate_all("all => all.map(h => h.style.cssText)")
    shares = [float(paint.split("var(--hot) ")[1].split("%")[0]) for paint in paints]
    assert least <= max(shares) <= most
