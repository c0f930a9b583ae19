"""What a reviewer meets first in a workbook: Summary, Layers, Ports and the filtered tables."""

import copy
import re
import statistics
import zipfile

import faults as f
import numpy as np
import openpyxl
import pte_recipes
import pytest
import torch
from evidence import sheets
from executorch.exir import to_edge
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from lxml import etree
from tiny import Net, qnn_quantizer, quantized, rounded
from torch import nn
from torch.export import export
from torchao import quantization as ao

import torchgraphviz as tgv


def written(program, **options):
    return tgv.draw_graph(program, "model.xlsx", **options).files["xlsx"]


def after(node):
    """The scale and zero point of the Q that reads a node."""
    (quantize,) = node.users
    return quantize.args[1:3]


def test_a_layer_has_its_three_scales_and_their_multiplier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(6, 2))
    program = quantized(model, (f.data(2, 4, 3, 3),), is_per_channel=True)
    rows = sheets(written(program))["Layers"]
    assert [(r["module"], r["op"], r["bits"]) for r in rows] == [
        ("0", "conv2d", "W8A8"),
        ("3", "linear", "W8A8"),
    ]
    (conv,), (relu,), (linear,) = (f.nodes(program, word) for word in ("conv2d", "relu", "linear"))
    for row, node, last in zip(rows, (conv, linear), (relu, linear), strict=True):
        scales = model.get_submodule(row["module"]).weight.flatten(1).abs().amax(1) / 127
        assert (row["input_scale"], row["input_zero_point"]) == node.args[0].args[1:3]
        assert (row["output_scale"], row["output_zero_point"]) == after(last)
        ends = scales.min().item(), scales.max().item()
        assert (row["weight_scale_min"], row["weight_scale_max"]) == pytest.approx(ends)
        multiplier = node.args[0].args[1] * ends[1] / after(last)[0]
        assert row["multiplier_max"] == pytest.approx(multiplier)


def test_products_embeddings_and_dynamic_layers_have_rows_too():
    def run(m, ids):
        return m.table(ids) @ m.fc(m.table(ids)).transpose(0, 1)

    model, inputs = Net(run, table=nn.Embedding(9, 32), fc=nn.Linear(32, 32)), (torch.arange(4),)
    program = quantized(model, inputs, qnn_quantizer())
    *_, product = rows = sheets(written(program))["Layers"]
    assert [row["op"] for row in rows] == ["embedding", "embedding", "linear", "matmul"]
    (node,) = f.nodes(program, "matmul")
    assert product["bits"] == "A8A8"
    assert [product["input_scale"], product["weight_scale_max"]] == [a.args[1] for a in node.args]
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(16)))
    rows = sheets(written(export(model, inputs)))["Layers"]
    assert [row["bits"] for row in rows] == ["float", "float", "W4A8", "float"]
    assert (rows[2]["input_scale"], rows[2]["multiplier_max"]) == (None, None)
    assert rows[2]["note"] == "input: int8  dynamic"


SCALES = [0.02, 0.03, 0.01, 5.0, 0.04]


def tower():
    def run(m, x):
        for block, scale in zip(m.layers, SCALES, strict=True):
            x = rounded(block.down(rounded(block.up(x), 0.05).tanh()), scale)
        return x

    layers = (Net(None, up=nn.Linear(8, 16), down=nn.Linear(16, 8)) for _ in SCALES)
    return export(Net(run, layers=nn.ModuleList(layers)), (f.data(2, 8),))


def test_a_scale_is_held_against_the_same_place_in_the_other_blocks():
    book = sheets(path := written(tower()))
    expected = {f"layers.{n}.up": 1 for n in range(5)}
    expected |= {f"layers.{n}.down": s / statistics.median(SCALES) for n, s in enumerate(SCALES)}
    for sheet in ("Layers", "Activations"):
        found = {row["module"]: row["vs_median"] for row in book[sheet] if row["vs_median"]}
        assert found == pytest.approx(expected)
    opened = openpyxl.load_workbook(path)
    link = next(cell for cell in opened["Summary"]["A"] if cell.hyperlink)
    assert link.value == "layers.3.down" and link.row < 12
    assert "167× the median of this place" in opened["Summary"].cell(link.row, 3).value
    sheet, row = re.fullmatch(r"'(.*)'!A(\d+)", link.hyperlink.location).groups()
    assert (sheet, book[sheet][int(row) - 2]["scale"]) == ("Activations", 5.0)


def test_the_tables_open_on_the_rows_with_scales_and_keep_all():
    opened = openpyxl.load_workbook(written(f.xnnpack(f.three_layers(), only=("a",))))
    for sheet in (opened["Activations"], opened["Weights"]):
        names = [cell.value for cell in sheet[1]]
        schemes = [row[names.index("scheme")] for row in sheet.iter_rows(min_row=2)]
        hidden = [sheet.row_dimensions[cell.row].hidden for cell in schemes]
        assert hidden == [cell.value == "none" for cell in schemes]
        (rule,) = sheet.auto_filter.filterColumn
        assert names[rule.colId] == "scheme"
        assert set(rule.filters.filter) == {cell.value for cell in schemes} - {"none"}
    assert any(row.hidden for row in opened["Weights"].row_dimensions.values())
    for sheet in opened.worksheets[1:]:
        for head, *cells in sheet.iter_cols():
            is_empty = all(cell.value is None for cell in cells)
            assert sheet.column_dimensions[head.column_letter].hidden == is_empty
    links = [cell.hyperlink for sheet in opened for row in sheet for cell in row if cell.hyperlink]
    targets = [re.fullmatch(r"'(.*)'!A(\d+)", link.location).groups() for link in links]
    assert "Ops" in dict(targets)  # A layer's float result has a row that is hidden.
    assert not any(opened[name].row_dimensions[int(row)].hidden for name, row in targets)


def test_a_float_model_has_no_filter():
    sheet = openpyxl.load_workbook(written(f.exported(f.three_layers())))["Activations"]
    assert not sheet.auto_filter.filterColumn
    assert not any(row.hidden for row in sheet.row_dimensions.values())


def test_packed_bytes_add_up_to_the_packed_size():
    book = sheets(written(f.exported(f.xnnpack(f.three_layers()))))
    assert any(row["role"] == "unused" for row in book["Weights"])
    # Each layer has 64 weights, 8 float scales and 8 float biases.
    assert sum(row["packed_bytes"] or 0 for row in book["Weights"]) == 3 * (64 + 32 + 32)
    assert ("weights in use", 3 * (64 + 32 + 32)) in [row[:2] for row in book["Summary"]]


def test_the_decibels_are_beside_the_scales():
    x, layer = f.data(16, 8), f.dense()
    program = f.exported(Net(lambda m, x: rounded(m.fc(x), 0.05), fc=layer))
    exact = layer(x).detach().double()
    noise = exact - rounded(layer(x), 0.05).detach()
    sqnr = float(10 * torch.log10(exact.square().sum() / noise.square().sum()))
    for measure in (tgv.measure, tgv.blame):
        book = sheets(written(program, measurement=measure(program, (x,))))
        for row in (book["Layers"][0], book["Activations"][1]):
            assert row["local_sqnr_db"] == pytest.approx(sqnr, abs=0.01)
        assert any(
            f"{sqnr:.1f} dB" in str(row) for row in book["Summary"][:4] + book["Summary"][7:]
        )
    assert book["Layers"][0]["alone_sqnr_db"] == pytest.approx(sqnr, abs=0.01)
    assert f"SQNR {sqnr:.1f} dB" in book["Summary"][2][0]


def test_every_chart_holds_the_values_of_its_cells():
    x = f.data(16, 8)
    program = f.exported(f.xnnpack(f.three_layers()))
    to_edge(copy.deepcopy(program)).to_executorch().save("model.pte")
    shown = [
        (program, tgv.measure(program, (x,), reference=f.three_layers()), 3),
        (program, tgv.blame(program, (x,), top=2), 4),
        ("model.pte", None, 4),
    ]
    for source, measurement, count in shown:
        opened = openpyxl.load_workbook(path := written(source, measurement=measurement))
        with zipfile.ZipFile(path) as package:
            charts = [package.read(name) for name in package.namelist() if "/charts/" in name]
        assert len(charts) == count
        for chart in charts:
            references = etree.fromstring(chart).xpath("//*[local-name()='f']/..")
            assert references
            for reference in references:
                sheet, cells = reference.findtext("{*}f").split("!")
                values = [c.value for (c,) in opened[sheet.strip("'")][cells.replace("$", "")]]
                expected = {n: value for n, value in enumerate(values) if value is not None}
                is_text = reference.tag.endswith("strRef")
                points = reference.findall("{*}strCache/{*}pt" if is_text else "{*}numCache/{*}pt")
                cached = {int(p.get("idx")): p.findtext("{*}v") for p in points}
                cached = cached if is_text else {n: float(text) for n, text in cached.items()}
                assert cached == pytest.approx(expected)


def ports(source, **options):
    rows = sheets(written(source, **options))["Ports"]
    keys = "role", "index", "dtype", "scale", "zero_point", "offset"
    return [tuple(row[key] for key in keys) for row in rows]


def test_ports_of_a_program_say_that_it_takes_floats():
    def run(m, x, ids):
        m.total.add_(ids)
        return rounded(rounded(x, 0.5, 3).sin(), 0.25, -7).flatten(), ids

    program = export(Net(run, total=torch.zeros(2).long()), (f.data(2, 8), torch.arange(2)))
    assert ports(program) == [
        ("input", 0, "float32", 0.5, 3, -3),
        ("input", 1, "int64", None, None, None),
        ("output", 0, "float32", 0.25, -7, 7),
        ("output", 1, "int64", None, None, None),
        ("state", 0, "int64", None, None, None),
    ]
    assert sheets("model.xlsx")["Ports"][0]["note"].startswith("stays float here")


def linear_with_integer_ports(method_name=None):
    program = f.exported(f.xnnpack(f.one(f.dense())))
    lowered = to_edge(copy.deepcopy(program))
    passes = [each(lowered, [0], method_name) for each in (QuantizeInputs, QuantizeOutputs)]
    first, last = (node.args[1:3] for node in f.nodes(program, "quantize_per_tensor"))
    expected = [
        (role, 0, "int8", scale, zero_point, -zero_point)
        for role, (scale, zero_point) in (("input", first), ("output", last))
    ]
    return program, lowered.transform(passes), expected


def compiled(edge_program, inputs, **options):
    """A file in which a delegate that cannot be opened does all the work."""
    delegate = to_backend(pte_recipes.CompiledBackend.__name__, edge_program, [])
    outer = export(Net(lambda m, *xs: m.inner(*xs), inner=delegate), inputs, strict=True)
    to_edge(outer, **options).to_executorch().save("compiled.pte")
    return "compiled.pte"


@pytest.mark.parametrize("method_name", [None, "forward"])
def test_a_compiled_file_has_the_scales_that_its_constant_methods_state(method_name):
    program, lowered, expected = linear_with_integer_ports(method_name)
    inputs = (torch.zeros(16, 8, dtype=torch.int8),)
    path = compiled(lowered.exported_program(), inputs, constant_methods=lowered._config_methods)
    assert ports(path) == expected
    assert ports(tgv.draw_graph(path, "snapshot.json").files["json"]) == expected
    path = compiled(lowered.exported_program(), inputs)
    assert [row[3] for row in ports(path)] == [None, None]
    assert {row["scheme"] for row in sheets("model.xlsx")["Activations"]} == {"unreadable"}
    assert ports(path, names=program) == expected


def test_a_file_with_integer_ports_is_measured_against_its_float_model():
    program, lowered, expected = linear_with_integer_ports()
    lowered.to_executorch().save("model.pte")
    assert ports("model.pte") == expected
    x, model = f.data(16, 8), f.one(f.dense())
    exact, found = model(x).detach().numpy(), program.module()(x).detach().numpy()
    sqnr = 10 * np.log10((exact**2).sum() / ((exact - found) ** 2).sum())
    for reference in (model, f.exported(model)):
        measured = tgv.measure("model.pte", (x,), reference=reference)
        assert measured.score.value == pytest.approx(sqnr, abs=0.1)


def test_caches_are_numbered_as_they_are_computed_and_not_as_they_are_returned():
    def run(m, key_0, key_1, value_0, value_1):
        made = [cache[:, :, :1] + 1 for cache in (value_0, key_0, value_1, key_1)]
        return made[1], made[3], made[0], made[2]

    caches = tuple(torch.zeros(1, 2, 3, 4, dtype=torch.uint8) for _ in range(4))
    stated = {f"get_kv_output_{n}_quant_attr": [n + 0.5, 128, 0, 255, "uint8"] for n in range(4)}
    to_edge(export(Net(run), caches), constant_methods=stated).to_executorch().save("model.pte")
    assert [row[3] for row in ports("model.pte")] == [1.5, 3.5, 0.5, 2.5] * 2
