"""The workbook, reopened."""

import math
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import recipes as r
import saved
import torch
import torch.ao.quantization.fx._decomposed
from evidence import parameters, row_named, sheets, svg_text, workbook_parameters
from recipes import Fn
from torch import nn
from torch.export import export
from torchao.quantization import quantize_

import torchgraphviz as tgv
from torchgraphviz.write import tables

qd = torch.ops.quantized_decomposed
CONTRACT = (
    "id name module op graph shape dtype bits scheme axis block count scale zero_point offset "
    "scale_min scale_max qmin qmax real_min real_max"
)


class Scaled(nn.Module):
    def __init__(self, scales, zero_points=None):
        super().__init__()
        self.register_buffer("weight", torch.ones(len(scales), 2, dtype=torch.int8))
        self.register_buffer("scales", scales)
        self.register_buffer("zero_points", zero_points)

    def forward(self, x):
        weight = qd.dequantize_per_channel(
            self.weight, self.scales, self.zero_points, 0, -8, 7, torch.int8
        )
        return nn.functional.linear(x, weight)[:, :2]


def scaled(*layers):
    return export(nn.Sequential(*layers), (torch.ones(1, 2),))


def test_4096_channels_keep_all_their_scales():
    torch.manual_seed(0)
    scales, zero_points = torch.rand(4096) * 1e-3, torch.randint(-8, 8, (4096,))
    book = sheets(tgv.draw_graph(scaled(Scaled(scales, zero_points))).files["xlsx"])
    assert list(book)[:6] == ["Summary", "Layers", "Activations", "Weights", "Ports", "Channels"]
    assert workbook_parameters(book) == [("0.weight", parameters(scales, zero_points))]
    (row,) = book["Weights"]
    assert set(CONTRACT.split()) <= row.keys() & book["Activations"][0].keys()
    assert (row["bits"], row["axis"], row["scale"], row["zero_point"]) == (4, 0, None, None)
    assert row["real_min"] == pytest.approx((scales * (-8 - zero_points)).min().item())
    assert row["real_max"] == pytest.approx((scales * (7 - zero_points)).max().item())


def test_doubles_keep_every_digit():
    torch.manual_seed(0)
    scales = torch.rand(500, dtype=torch.float64) * 10.0 ** torch.randint(-30, 30, (500,))
    book = sheets(tgv.draw_graph(scaled(Scaled(scales)), "g.xlsx").files["xlsx"])
    assert [row["scale"] for row in book["Channels"]] == scales.tolist()


def test_it_is_made_for_reviewing():
    program = r.convert_export(r.xnn_quantizer(is_per_channel=True), r.linear)
    book = openpyxl.load_workbook(tgv.draw_graph(program).files["xlsx"])
    for sheet in book.worksheets[1:]:
        assert sheet.freeze_panes.endswith("2")
        assert sheet.auto_filter.ref == sheet.dimensions
    (link,) = (cell.hyperlink for row in book["Weights"] for cell in row if cell.hyperlink)
    assert link.location == "'Channels'!A2"
    assert book["Channels"]["B2"].value == "0.weight"
    assert len(book["Channels"].conditional_formatting) == len(book["Summary"]._charts) == 1
    summary = [row[:3] for row in book["Summary"].iter_rows(values_only=True)]
    assert ("int8", 1, 8 * 64) in summary
    assert any("offset = −zero_point" in str(row[0]) for row in summary)


def test_infinite_and_nan_scales_do_not_vanish():
    report = tgv.draw_graph(scaled(Scaled(torch.tensor([0.5, math.inf, math.nan]))))
    book = sheets(report.files["xlsx"])
    assert [row["scale"] for row in book["Channels"]] == [0.5, "inf", "nan"]
    assert row_named(book, "0.weight")["scale_max"] == "nan"


@pytest.mark.parametrize(
    "name", ["=1+1", "<a>&b", "#N/A", 'say "hi"', "a\\N\\l", "a:0", "é漢", "{a|b}", "fc_x1024_b"]
)
def test_a_users_text_stays_text(name):
    program = export(
        nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh())), (torch.ones(2),)
    )
    for node in program.graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        node.meta["nn_module_stack"] = {
            k: (name if p == "1" or p == "0" else p, c) for k, (p, c) in stack.items()
        }
    report = tgv.draw_graph(program)
    cells = [c for row in openpyxl.load_workbook(report.files["xlsx"])["Ops"] for c in row]
    assert {cell.data_type for cell in cells if cell.value == name} == {"s"}
    assert name in svg_text(report.files["svg"])
    full = tgv.draw_graph(program, "full.svg", view="full").files["svg"]
    assert f"{name} Sequential" in svg_text(full)


def test_control_characters_and_long_text_are_spelled_out_or_marked():
    @torch.library.custom_op("tests::note", mutates_args=())
    def note(x: torch.Tensor, text: str) -> torch.Tensor:
        return x.clone()

    note.register_fake(lambda x, text: torch.empty_like(x))
    program = export(Fn(lambda m, x: note(x, "bell\x07" + "long " * 9000)), (torch.ones(1),))
    report = tgv.draw_graph(program, view="raw")
    arguments = sheets(report.files["xlsx"])["Ops"][0]["arguments"]
    assert arguments.startswith("x=%0, text=bell\\x07long")
    assert arguments.endswith("(cut)")
    assert any(line.startswith("bell\\x07") for line in svg_text(report.files["svg"]))


def test_channels_takes_whole_tensors_and_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr(tables, "CHANNEL_ROW_LIMIT", 100)
    monkeypatch.setattr(tables, "ROWS_PER_SHEET", 100)
    broken = torch.tensor([0.5] * 59 + [math.nan])
    program = scaled(
        Scaled(torch.full((60,), 0.25)), Scaled(broken), Scaled(torch.full((30,), 0.125))
    )

    def listed(**options):
        book = sheets(tgv.draw_graph(program, "g.xlsx", **options).files["xlsx"])
        names = [row["name"] for name in book if name.startswith("Channels") for row in book[name]]
        return {name: names.count(name) for name in names}, str(book["Summary"])

    counts, summary = listed()
    assert counts == {"1.weight": 60, "2.weight": 30}
    assert "60 scales of 1 tensor are left out" in summary
    assert listed(focus="0.")[0] == {"0.weight": 60, "2.weight": 30}
    assert listed(channels="all")[0] == {"0.weight": 60, "1.weight": 60, "2.weight": 30}


def test_a_tensor_goes_on_where_a_sheet_of_channels_ends(monkeypatch):
    monkeypatch.setattr(tables, "ROWS_PER_SHEET", 5000)
    torch.manual_seed(0)
    scales = torch.rand(11_000)
    book = sheets(tgv.draw_graph(scaled(Scaled(scales)), "g.xlsx").files["xlsx"])
    pages = {name: rows for name, rows in book.items() if name.startswith("Channels")}
    lengths = {name: len(rows) for name, rows in pages.items()}
    assert lengths == {"Channels": 5000, "Channels 2": 5000, "Channels 3": 1000}
    listed = [(row["index"], row["scale"]) for rows in pages.values() for row in rows]
    assert listed == list(enumerate(scales.tolist()))


def test_the_cells_are_the_same_without_lxml():
    """openpyxl writes the XML around our rows in another way if lxml is installed."""
    path = saved.archive("pt2e_per_channel_ep")
    for name, has_lxml in (("with.xlsx", "True"), ("without.xlsx", "False")):
        done = saved.command_line("draw", path, "-o", name, env={"OPENPYXL_LXML": has_lxml})
        assert done.returncode == 0, done.stderr
    assert sheets("with.xlsx")["Channels"]
    assert sheets("without.xlsx") == sheets("with.xlsx")


@pytest.mark.parametrize("sheet", ["Activations", "Weights"])
def test_the_main_columns_fit_a_laptops_window(sheet):
    name = "a_module_with_a_long_name_" * 4
    model = nn.Sequential()
    model.add_module(name, Scaled(torch.tensor([0.5, 0.25])))
    table = openpyxl.load_workbook(tgv.draw_graph(scaled(model), "g.xlsx").files["xlsx"])[sheet]
    # A character is 7 pixels, and the row numbers and the scroll bar take 60.
    pixels, in_view = 60, set()
    for head in table[1]:
        pixels += 7 * table.column_dimensions[head.column_letter].width + 5
        in_view |= {head.value} if pixels <= 1280 else set()
    assert {"name", "module", "dtype", "scale", "zero_point", "offset", "range"} <= in_view
    assert "findings" in in_view
    assert ("scale_max" in in_view) == (sheet == "Weights")


def test_red_means_a_fault():
    program = scaled(Scaled(torch.tensor([0.5, 0.0])), Scaled(torch.tensor([8.0, 9.0])))
    path = tgv.draw_graph(program, "g.xlsx").files["xlsx"]
    book = openpyxl.load_workbook(path)

    def is_red(colour):
        red, green, blue = bytes.fromhex(colour.rgb[-6:])
        return red > max(green, blue) + 30

    red = [c for sheet in book for row in sheet for c in row if is_red(c.fill.fgColor)]
    assert [(c.parent.title, c.parent.cell(c.row, 2).value) for c in red] == [
        ("Weights", "0.weight"),
        ("Findings", "invalid-scale"),
    ]
    assert red[0].hyperlink.location == "'Findings'!A2"
    rules = [rule for s in book for each in s.conditional_formatting for rule in each.rules]
    assert rules and not any(is_red(colour) for rule in rules for colour in rule.colorScale.color)


def sixteen_bits():
    def run(m, x):
        for scale in (0.5, 0.25):
            q = qd.quantize_per_tensor(x, scale, 7, 0, 65535, torch.int32)
            x = qd.dequantize_per_tensor(q, scale, 7, 0, 65535, torch.int32)
            x = torch.cat([x, m.layer(x)])
        return x

    return export(Fn(run, layer=Scaled(torch.tensor([0.5, 0.25]))), (torch.ones(1, 2),))


def test_sixteen_bit_activations_have_one_dtype_everywhere():
    report = tgv.draw_graph(sixteen_bits(), formats=["svg", "xlsx", "md"])
    row = row_named(sheets(report.files["xlsx"]), "x")
    assert (row["dtype"], row["bits"], row["stored_dtype"]) == ("uint16", 16, "int32")
    texts = " ".join(svg_text(report.files["svg"])), report.files["md"].read_text("utf-8")
    assert all("uint16" in text and "int32" not in text for text in (*texts, str(report.graph)))


def test_arguments_name_tensors_that_have_rows():
    book = sheets(tgv.draw_graph(sixteen_bits(), "g.xlsx").files["xlsx"])
    names = {row["id"]: row["name"] for row in book["Activations"] + book["Weights"]}
    spelled = {
        row["name"]: re.sub(r"%\d+", lambda id: names[id[0]], row["arguments"])
        for row in book["Ops"]
    }
    assert spelled["linear"] == "input=x, weight=layer.weight"
    assert spelled["cat"] == "tensors=[x, alias]"


def test_charts_say_what_excel_would_otherwise_assume():
    program, x = sixteen_bits(), torch.ones(1, 2) / 3
    with zipfile.ZipFile(tgv.draw_graph(program, "g.xlsx", inputs=(x,)).files["xlsx"]) as package:
        charts = [package.read(name).decode() for name in package.namelist() if "/charts/" in name]
    assert len(charts) >= 2
    for chart in charts:
        assert re.findall(r'varyColors val="(\w+)"', chart) == ["0"]
        boxes = len(re.findall(r"<(?:c:)?(?:title|legend)>", chart))
        assert re.findall(r'overlay val="(\w+)"', chart) == ["0"] * boxes


def test_a_report_pickles_without_its_weights():
    report = tgv.draw_graph(export(*r.linear(512, 512)))
    sent = pickle.dumps(report)
    arrived = pickle.loads(sent)
    assert len(sent) < 512 * 512 / 4
    assert (repr(arrived), arrived._repr_html_()) == (repr(report), report._repr_html_())
    again = tgv.draw_graph(arrived.graph, "again.xlsx").files["xlsx"]
    assert sheets(again)["Weights"] == sheets(report.files["xlsx"])["Weights"]


def test_a_title_heads_every_file():
    formats = ["svg", "xlsx", "md", "html"]
    files = tgv.draw_graph(export(*r.linear()), formats=formats, title="int4 < int8").files
    assert svg_text(files["svg"])[0] == sheets(files["xlsx"])["Summary"][0][0] == "int4 < int8"
    assert files["md"].read_text("utf-8").startswith("## int4 \\< int8\n")
    assert "<title>int4 &lt; int8" in files["html"].read_text("utf-8")


def test_a_measurement_is_shown_without_running_again():
    program, x = sixteen_bits(), torch.ones(1, 2) / 3
    measurement, graph = tgv.measure(program, (x,)), tgv.read(program)
    given = tgv.draw_graph(graph, "given.xlsx", measurement=measurement).files["xlsx"]
    rows = {row["name"]: row for row in sheets(given)["Error"]}
    # A third becomes a half, so the noise is half the signal.
    assert rows["x"]["local_sqnr_db"] == pytest.approx(20 * math.log10(2), abs=0.01)
    for other, options, message in [
        (export(*r.linear()), {"measurement": measurement}, "another program"),
        (graph, {"measurement": measurement, "inputs": (x,)}, "not both"),
        (graph, {"measurement": measurement, "metric": len}, r"has no len\(\)"),
        (graph, {"measurement": 3}, "result of measure"),
        (graph, {"metric": "kl"}, "Pass inputs="),
    ]:
        with pytest.raises(tgv.TorchGraphvizError, match=message):
            tgv.draw_graph(other, **options)


def test_a_deleted_folder_gives_the_files_or_a_clear_error(tmp_path, monkeypatch):
    graph, gone = tgv.read(export(*r.linear())), tmp_path / "gone"
    gone.mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    files = tgv.draw_graph(graph, tmp_path / "g", formats=["svg", "xlsx", "md", "html"]).files
    assert all(path.stat().st_size for path in files.values())
    for name in files:
        with pytest.raises(tgv.TorchGraphvizError, match="Cannot write"):
            tgv.draw_graph(graph, formats=name)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("group", [32, 64, 192])
def test_packed_bytes_are_those_of_really_packing_the_weight(bits, group):
    model, inputs = r.linear(192, 5)
    config = r.intx_weight_only(getattr(torch, f"int{bits}"), group, scale_dtype=torch.float16)
    quantize_(model, config)
    weight = model[0].weight
    low_bits = np.unpackbits(weight.qdata.numpy().view(np.uint8)[..., None], axis=-1)[..., -bits:]
    packed = np.packbits(low_bits).tobytes() + weight.scale.numpy().tobytes()
    assert not weight.zero_point.any()
    book = sheets(tgv.draw_graph(export(model, inputs), "g.xlsx").files["xlsx"])
    assert row_named(book, "0.weight")["packed_bytes"] == len(packed)


def test_packed_bytes_count_zero_points_and_are_empty_for_an_unknown_width():
    layer = Scaled(torch.full((6,), 0.5), torch.arange(6))
    book = sheets(tgv.draw_graph(scaled(layer), "g.xlsx").files["xlsx"])
    # Twelve values and six zero points of four bits, and six float32 scales.
    assert row_named(book, "0.weight")["packed_bytes"] == 6 + 3 + 24
    book = sheets(tgv.draw_graph(r.ao_int8_weight_only_decomposed_ep(), "g.xlsx").files["xlsx"])
    (row,) = [row for row in book["Weights"] if row["scheme"] != "none"]
    assert (row["bits"], row["packed_bytes"]) == (None, None)


def test_paths_and_formats():
    program = export(*r.linear())
    assert tgv.draw_graph(program).files == {"svg": Path("graph.svg"), "xlsx": Path("graph.xlsx")}
    assert tgv.draw_graph(program, "a b/é/v1.2.png").files == {"png": Path("a b/é/v1.2.png")}
    assert tgv.draw_graph(program, "v1.2", formats=["dot"]).files == {"dot": Path("v1.2.dot")}
    with pytest.raises(tgv.TorchGraphvizError, match=r"Unknown format 'jpg'.*svg"):
        tgv.draw_graph(program, formats=["jpg"])
    with pytest.raises(tgv.TorchGraphvizError, match=r"Unknown view.*auto, full, raw"):
        tgv.draw_graph(program, view="all")


def test_an_unwritable_target_is_a_clear_error_and_leaves_nothing_behind():
    Path("graph.xlsx").mkdir()
    with pytest.raises(tgv.TorchGraphvizError, match=r"Cannot write graph\.xlsx.*Close it"):
        tgv.draw_graph(export(*r.linear()))
    assert [path.name for path in Path().iterdir()] == ["graph.xlsx"]


def test_range_and_spread_are_there_to_sort_by():
    from tiny import QD, program, rounded

    def run(m, x):
        weight = QD.dequantize_per_channel(m.w, m.s, None, 0, -127, 127, torch.int8)
        return torch.nn.functional.linear(rounded(x, 0.5), weight)

    exported = program(run, w=torch.ones(2, 64, dtype=torch.int8), s=torch.tensor([0.25, 2]))
    path = tgv.draw_graph(exported, "model.xlsx").files["xlsx"]
    book = sheets(path)
    assert book["Activations"][0]["range"] == 255 * 0.5
    assert (book["Weights"][0]["range"], book["Weights"][0]["spread"]) == (254 * 2, 8)
    headings, first = openpyxl.load_workbook(path)["Channels"].iter_rows(max_row=2)
    sides = [[cell.alignment.horizontal for cell in row] for row in (headings, first)]
    assert sides[0] == sides[1] == ["left"] * 2 + ["right"] * 4
