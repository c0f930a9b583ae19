"""The page's tables and findings: a filter gives the right rows, or says what it did not follow."""

import operator
import random
from collections import OrderedDict

import committed
import numpy as np
import pytest
import recipes
import torch
from msgspec.structs import replace
from page_kit import (
    QUANTIZED,
    address,
    card,
    column,
    facts,
    filtered,
    is_inside,
    search,
    seen_text,
    sheet_rows,
    status,
    with_scales,
)
from playwright.sync_api import expect
from torch import nn
from torch.export import export

import torchgraphviz as tgv


@pytest.fixture(scope="module")
def conv_report(tmp_path_factory):
    stem = tmp_path_factory.mktemp("page") / "conv"
    model, inputs = recipes.convnet()
    options = {"formats": ["html", "xlsx"], "inputs": inputs, "reference": export(model, inputs)}
    return tgv.draw_graph(recipes.built("pt2e_per_channel_ep"), stem, **options)


def workbook_rows(report):
    return [*sheet_rows(report, "Activations"), *sheet_rows(report, "Weights")]


def ids(rows):
    return sorted(row["id"] for row in rows)


def test_filters_give_the_rows_that_the_workbook_has(conv_report, visit):
    page, rows = visit(conv_report, "#tab=tensors"), workbook_rows(conv_report)
    middle = np.median([row["scale_max"] for row in rows if row["scale_max"]]) * 1.01
    errors = {error.id: error.local_sqnr_db for error in conv_report.measurement.tensors}
    decibels = np.median(list(errors.values())) + 0.01
    activations = ids(sheet_rows(conv_report, "Activations"))
    for text, test in {
        f"scale_max > {middle}": lambda row: (row["scale_max"] or 0) > middle,
        f"scale>{middle}": lambda row: (row["scale_max"] or 0) > middle,
        f"scale ≤ {middle}": lambda row: (row["scale_min"] or 9) <= middle,
        "bits==8": lambda row: row["bits"] == 8,
        "dtype=int8": lambda row: row["dtype"] == "int8",
        "DTYPE != int8": lambda row: row["dtype"] != "int8",
        "axis=0": lambda row: row["axis"] == 0,
        "offset=128": lambda row: row["offset"] == 128,
        f"local_sqnr_db<{decibels}dB": lambda row: errors.get(row["id"], 999) < decibels,
        f"local_sqnr_db >= {decibels} dB": lambda row: errors.get(row["id"], 0) >= decibels,
        "conv2d per-channel": lambda row: row["count"] and row["count"] > 1 and "conv" in row["op"],
        "activation": lambda row: row["id"] in activations,
        "-activation": lambda row: row["id"] not in activations,
        "role=input or (per-channel not conv2d)": lambda row: (
            row["role"] == "input" or (row["scheme"] == "per-channel" and "conv" not in row["op"])
        ),
        "name=*.bias": lambda row: row["name"].endswith(".bias"),
        f'shape="{rows[0]["shape"]}"': lambda row: row["shape"] == rows[0]["shape"],
        f"shape={rows[0]['shape'].replace(' ', '')}": lambda row: row["shape"] == rows[0]["shape"],
    }.items():
        expected = ids(filter(test, rows))
        assert 0 < len(expected) < len(rows), text
        assert sorted(filtered(page, text, "id")) == expected, text


def test_random_filters_agree_with_python(conv_report, visit):
    page, rows = visit(conv_report, "#tab=tensors"), workbook_rows(conv_report)
    choose = random.Random(0).choice
    signs = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

    def expression(depth):
        """Its text, and the ids that it should give."""
        kind = choose(["and", "or", "not"]) if depth else None
        if kind is None:
            name, sign = choose(["scale_min", "scale_max", "count", "qmin"]), choose([*signs])
            known = {row["id"]: np.float32(row[name]) for row in rows if row[name] is not None}
            limit = choose([*known.values()])
            text = choose(["", " "]).join([name, sign, str(limit)])
            return text, {id for id, value in known.items() if signs[sign](value, limit)}
        (first, some), (second, others) = expression(depth - 1), expression(choose(range(depth)))
        if kind == "not":
            return f"not ({first})", set(ids(rows)) - some
        if kind == "or":
            return f"{first} or {second}", some | others
        return f"({first}) {choose(['and ', ''])}({second})", some & others

    for _ in range(25):
        text, expected = expression(choose([1, 2, 3]))
        assert sorted(filtered(page, text, "id")) == sorted(expected), text


def test_a_filter_that_is_not_understood_says_why(tower_report, visit):
    page = visit(tower_report, "#tab=tensors")
    for text, reason in {
        "scale_max=abc": "takes a number, not “abc”",
        "scale>0,001": "takes a number",
        "bits=8dB": "takes a number",
        "scale=constructor": "takes a number",
        "sclae>1": "no column “sclae”. There are id, name",
        "local_sqnr_db<20": "draw it with inputs",
        "scale >": "missing after “>”",
        "int8 or": "missing after “or”",
        "0.1<scale<0.2": "no column “0.1”",
        "bits=>8": "“>” is out of place",
        "dtype>int8": "dtype is text",
        "scale>nan": "Write scale=nan",
        "(int8": "parenthesis is not closed",
        '"int8': "quotation is not closed",
    }.items():
        assert filtered(page, text) == []
        expect(status(page)).to_contain_text("Not understood.")
        expect(status(page)).to_contain_text(reason)
    for text, remark in {
        "dtype=int4": "No dtype is “int4”. There is",
        "module=blocks.3.u": "write module:blocks.3.u",
        "int8 sofmax": "No row holds “sofmax”",
    }.items():
        assert filtered(page, text) == []
        expect(status(page)).to_contain_text(remark)


def test_a_pasted_scale_finds_its_row(conv_report, visit):
    page = visit(conv_report, "#tab=tensors")
    rows = [row for row in workbook_rows(conv_report) if row["scale"]]
    for row in rows[:4]:
        expected = ids(each for each in rows if each["scale"] == row["scale"])
        # As a cell holds it, as Excel's formula bar has it, and as the cell shows it.
        for text in (repr(row["scale"]), f"scale={row['scale']:.15g}", f"{row['scale']:.6E}"):
            assert sorted(filtered(page, text, "id")) == expected, text
    channel = sheet_rows(conv_report, "Channels")[3]
    assert filtered(page, repr(channel["scale"])) == [channel["name"]]
    assert filtered(page, f"{channel['scale']:.4g}") == [channel["name"]]
    expect(status(page)).to_contain_text("it only rounds to")


def test_scales_one_bit_apart_are_told_apart(visit):
    low = np.float32(0.0125)
    scales = [float(low), float(np.nextafter(low, np.float32(1)))]

    def forward(_, x):
        for scale, dtype in zip(scales, (torch.int8, torch.uint8), strict=True):
            limits = scale, 0, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
            stored = QUANTIZED.quantize_per_tensor(x.sin(), *limits)
            x = QUANTIZED.dequantize_per_tensor(stored, *limits)
        return x

    program = export(recipes.Fn(forward), (torch.ones(2),))
    page = visit(tgv.draw_graph(program, "close.html"), "#tab=tensors")
    for text, name in {
        repr(scales[0]): "sin",
        repr(scales[1]): "sin_1",
        "scale>0.0125": "sin_1",
        "scale<=0.0125": "sin",
        "int8": "sin",
    }.items():
        assert filtered(page, text) == [name], text


def test_a_scale_that_may_not_have_been_kept_is_not_denied(visit):
    scales = torch.linspace(0.01, 0.02, 300_001)
    page = visit(tgv.draw_graph(with_scales(scales), "huge.html"), "#tab=tensors")
    assert filtered(page, repr(scales[1234].item())) == []
    expect(status(page)).to_contain_text("1 more row may hold")
    assert filtered(page, repr(scales[-1].item())) == ["w"]


def test_the_columns_that_matter_are_in_view_and_stay_put(visit):
    deep = nn.Sequential(*(nn.Sequential(OrderedDict(projection=nn.Linear(8, 8))) for _ in "ab"))
    model = nn.Sequential(OrderedDict(a_very_long_name_for_the_outer_module=deep)).eval()
    inputs = (torch.randn(2, 8),)
    program = recipes.convert_export(
        recipes.xnn_quantizer(is_per_channel=True), lambda: (model, inputs)
    )
    report = tgv.draw_graph(program, "long.html", inputs=inputs)
    page = visit(report, "#tab=tensors", size=(1280, 720))
    scroller = page.locator("#tensors .scroller")

    def heading(name):
        return page.locator("th", has=page.get_by_role("button", name=name, exact=True))

    for name in ("id", "name", "module", "dtype", "scale", "zero_point", "local_sqnr_db"):
        assert is_inside(heading(name), scroller), name
    cut = "cells => cells.filter(c => c.scrollWidth > c.clientWidth).map(c => c.textContent)"
    assert page.locator("td.number").evaluate_all(cut) == []
    # What tells two names apart is their number and their end.
    name = page.locator('td[title$="module.1.projection.weight"]')
    assert seen_text(name) == "…1.projection.weight"
    scroller.evaluate("scroller => scroller.scrollLeft = 500")
    assert is_inside(heading("id"), scroller) and is_inside(heading("name"), scroller)
    box = heading("scale_max").bounding_box()
    for order in ("ascending", "descending"):
        page.mouse.click(box["x"] + 2, box["y"] + 2)
        expect(heading("scale_max")).to_have_attribute("aria-sort", order)
        assert heading("scale_max").bounding_box() == box


def test_fallbacks_are_listed_and_found(visit):
    graph = tgv.read(committed.snapshot("partly_delegated_manager"))
    reason = "No kernel takes <running> totals"
    ops = (replace(op, fallback_reason=reason) if op.kind == "cumsum" else op for op in graph.ops)
    page = visit(tgv.draw_graph(replace(graph, ops=tuple(ops)), "lowered.html"))
    expect(card(page, "cumsum").locator(".tag", has_text="fallback")).to_have_text("fallback")
    page.get_by_role("link", name="Fallbacks (1)").click()
    assert (column(page, "op"), column(page, "reason")) == (["cumsum"], [reason])
    page.get_by_role("link", name="Ops", exact=True).click()
    assert filtered(page, "backend=XnnpackBackend", "op") == ["delegate of 1 op", "linear"] * 2
    assert filtered(page, "fallback", "op") == ["cumsum"]
    for query in ("fallback", "running"):
        search(page, query)
        shown = facts(page.locator("#details > dl"))
        assert (shown["backend"], shown["reason"]) == ("fallback", reason)
        page.keyboard.press("Escape")
    search(page, "xnnpack linear")
    assert facts(page.locator("#details > dl"))["backend"] == "XnnpackBackend"


def test_the_overview_leads_to_the_ops_left_in_float(visit):
    page = visit(tgv.draw_graph(committed.snapshot("partly_delegated_manager"), "lowered.html"))
    page.locator("#panel").get_by_role("link", name="1 of 3 compute ops").click()
    assert column(page, "op") == ["cumsum"]


def test_many_findings_are_grouped_filtered_and_come_back_as_they_were(visit):
    def broken(scale):
        def forward(_, x):
            limits = scale, 0, -128, 127, torch.int8
            stored = QUANTIZED.quantize_per_tensor(x.sin(), *limits)
            return QUANTIZED.dequantize_per_tensor(stored, *limits)

        return recipes.Fn(forward)

    model = nn.Sequential(*(broken(-0.1 if index % 3 else 0.0) for index in range(150)))
    report = tgv.draw_graph(export(model, (torch.ones(2),)), "many.html")
    page = visit(report)
    line = page.locator("#panel .line", has_text="error").filter(has_text="invalid-scale")
    expect(line).to_contain_text("× 50")
    line.get_by_role("link").click()
    findings = page.locator("#findings .finding")
    expect(findings).to_have_count(50)
    page.locator("#filter").fill("invalid-scale")
    page.get_by_label("Group by").select_option("severity")
    expect(page.locator("summary .tag")).to_have_text(["50 errors", "100 warnings"])
    assert address(page)["group"] == "severity"
    page.locator("summary", has_text="warning").click()
    link = findings.nth(70).get_by_role("link")
    link.scroll_into_view_if_needed()
    before = link.bounding_box()
    link.click()
    expect(page.locator(".card.selected")).to_be_visible()
    page.go_back()
    expect(link).to_be_visible()
    assert link.bounding_box() == before
    page.locator("#filter").fill("invalid-scale negative module=14*")
    expect(status(page).locator("output")).to_contain_text("8 of")


def test_times_are_listed_and_colour_the_cards(visit):
    import pte_recipes

    inputs = (torch.randn(64, 64),)
    program = export(nn.Sequential(nn.Linear(64, 64), nn.Softplus()), inputs)
    path = pte_recipes.shipped(program, inputs).save()
    timed = tgv.profile(path, inputs)
    report = tgv.draw_graph(path, "timed.html", measurement=timed)
    page = visit(report, "#tab=fallbacks")
    shown = dict(zip(column(page, "id"), map(float, column(page, "ms")), strict=True))
    portable = {op.id: op.ms for op in timed.ops if not op.backend}
    assert (list(shown), shown) == (list(portable), pytest.approx(portable, rel=0.01))
    expect(visit(report, "#colour=time").locator("#legend")).to_contain_text("slowest")


def test_units_of_bytes_and_an_address_without_a_filter(conv_report, visit):
    page, rows = visit(conv_report, "#tab=tensors"), sheet_rows(conv_report, "Weights")
    large = sorted(row["id"] for row in rows if row["bytes"] > 100)
    assert large and sorted(filtered(page, "weights bytes > 0.1 kB", "id")) == large
    page.evaluate("location.hash = '#tab=tensors&sort=id'")
    expect(page.locator("#filter")).to_have_value("")


def test_numbers_and_words_as_the_page_shows_them(visit):
    scales = torch.tensor([0.01, 0.28703, 0.09, -0.02])
    page = visit(tgv.draw_graph(with_scales(scales), "shown.html"), "#tab=tensors")
    for text, names in {
        "0.287": ["w"],
        "0.288": [],
        "scale>0.05 scale<0.06": [],
        "scale>0.05 scale<0.1": ["w"],
        "scale = 9%": ["w"],
        "per-channel(0)": ["w"],
        "per-channel(1)": [],
        "warnings": ["w"],
        "errors": [],
    }.items():
        assert filtered(page, text) == names, text
    page.evaluate("location.hash = '#tab=findings&filter=warnings'")
    expect(page.locator("#findings .finding")).to_contain_text(["invalid-scale"])


def test_a_name_that_reads_like_a_comparison_is_found(visit):
    model = nn.Sequential(OrderedDict({"=SUM(A1)": nn.Linear(2, 2), "other": nn.Linear(2, 2)}))
    page = visit(tgv.draw_graph(export(model, (torch.ones(2),)), "sum.html"), "#tab=ops")
    assert filtered(page, "=SUM(A1)", "module") == ["=SUM(A1)"]
    assert filtered(page, "=SUM(A2)", "module") == []
    expect(status(page)).to_contain_text("Put text in quotes")
