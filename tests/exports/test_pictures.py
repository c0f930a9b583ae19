"""A picture tells no untruth, says each thing once, and opens what matters."""

import re
from functools import cache
from itertools import pairwise

import committed
import models
import pytest
import recipes as r
import torch
import torch.ao.quantization.fx._decomposed
from drawings import assert_every_form_is_sound, drawn
from evidence import sheets, svg_text
from executorch.exir import to_edge
from msgspec.structs import replace
from recipes import Fn
from torch import nn
from torch.export import export
from torchao.quantization.pt2e import disable_fake_quant

import torchgraphviz as tgv

qd = torch.ops.quantized_decomposed


def rounded(x, scale, zero_point=0, limits=(-128, 127, torch.int8)):
    q = qd.quantize_per_tensor(x, scale, zero_point, *limits)
    return qd.dequantize_per_tensor(q, scale, zero_point, *limits)


@cache
def llama():
    return tgv.read(export(*models.llama(4)))


@pytest.mark.parametrize("options", [{"focus": "layers.0"}, {"view": "full"}])
def test_a_residual_add_reads_the_blocks_input_and_not_the_norm(options):
    picture = drawn(llama(), **options)
    first = next(name for name in picture.titled("add") if "o_proj" in picture.sources(name))
    assert picture.sources(first) in (["embed_tokens", "o_proj"], ["from embedding", "o_proj"])


def test_a_title_has_arrows_only_between_ops_that_feed_each_other():
    def run(m, x):
        for layer in m.layers:
            x = m.b(layer(x.sin() + x.cos()).exp().neg())
        return x

    model = Fn(run, layers=nn.ModuleList(nn.Linear(2, 2) for _ in range(4)), b=nn.Linear(2, 2))
    assert {"sin, cos, add", "exp → neg"} <= set(drawn(export(model, (torch.ones(2),))).titles)


@pytest.mark.parametrize("view", ["auto", "full"])
def test_each_scale_appears_once(view):
    def run(m, x):
        y = rounded(rounded(x, 0.0123).view(2, 2), 0.0123)
        y = rounded(nn.functional.dropout(y, training=False), 0.0123)
        z = rounded(rounded(y.exp(), 0.0456).t(), 0.0456)
        return rounded(y * z, 0.0456)

    text = drawn(export(Fn(run), (torch.ones(4),)), view=view).text
    assert [sum(scale in line for line in text) for scale in ("0.0123", "0.0456")] == [1, 1]
    if view == "full":
        assert sum(line.endswith("same scale") for line in text) == 3
        assert any(re.fullmatch(r"int8 \[2, 2\] same scale as %\d+", line) for line in text)


def test_a_reshape_that_changes_the_zero_point_shows_it():
    program = export(Fn(lambda m, x: rounded(rounded(x, 0.5).view(2, 2), 0.5, 3)), (torch.ones(4),))
    assert "int8 [2, 2] s 0.5 zp 3" in drawn(program, view="full").text
    assert "int8 s 0.5 zp 3" in drawn(program).text


class Quantized(nn.Module):
    """A linear layer whose weight has that many bits, or stays float."""

    def __init__(self, bits):
        super().__init__()
        self.limit = bits and 2 ** (bits - 1)
        weight = torch.ones(4, 4, dtype=torch.int8 if bits else torch.float32)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        weight = self.weight
        if self.limit:
            limits = -self.limit, self.limit - 1, torch.int8
            weight = qd.dequantize_per_tensor(weight, 0.25, 0, *limits)
        return nn.functional.linear(rounded(x, 0.05), weight)


class Mlp(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = Quantized(up), Quantized(down)

    def forward(self, x):
        y = self.up(x.sin().cos())
        for step in (torch.tanh, torch.erf) * 7:
            y = step(y)
        return self.down(y) + x


WIDTHS = [(8, 8), *[(4, 4)] * 5, (4, 8), *[(4, 4)] * 4, (None, 2)]


@cache
def mixed():
    layers = nn.Sequential(*(Mlp(*widths) for widths in WIDTHS))
    return export(Fn(lambda m, x: m.layers(x), layers=layers), (torch.ones(2, 4),))


def test_widths_that_differ_show_in_the_bars_colours_and_in_words():
    picture = drawn(mixed())
    assert {"W8A8 in layer 0", "float in layer 11"} <= set(picture.card("up"))
    assert {"W8A8 in layers 0, 6", "W2A8 in layer 11"} <= set(picture.card("down"))
    colours = [colour for _, colour in picture.bars_of("down")]
    assert colours[0] == colours[6] and len({colours[0], colours[1], colours[11]}) == 3


def test_the_grid_has_every_blocks_widths_and_worst_error():
    torch.manual_seed(0)
    x = torch.randn(2, 4)
    files = tgv.draw_graph(mixed(), formats=["xlsx", "md"], inputs=(x,)).files
    rows = {row["block"]: row for row in sheets(files["xlsx"])["Blocks"]}
    assert {name: (row["up"], row["down"]) for name, row in rows.items()} == {
        f"layers.{n}": tuple(f"W{bits}A8" if bits else "float" for bits in widths)
        for n, widths in enumerate(WIDTHS)
    }
    given = x.sin().cos()
    sqnr = 10 * (given.square().sum() / (given - rounded(given, 0.05)).square().sum()).log10()
    assert rows["layers.0"]["up dB"] == pytest.approx(sqnr.item(), abs=0.01)
    line = next(each for each in files["md"].read_text("utf-8").splitlines() if each[:4] == "| 0 ")
    assert line.replace("*", "").startswith(f"| 0 | W8A8 {sqnr:.1f} | W8A8 ")


def test_a_model_of_one_width_names_none():
    layers = nn.Sequential(*(Mlp(4, 4) for _ in range(3)))
    text = drawn(export(layers, (torch.ones(2, 4),))).text
    assert not any(re.search(r"\bW4", line) for line in text)


@pytest.mark.parametrize(
    ("stored", "scale", "zero_point", "shown"),
    [([65535], 0.125 / 65535, 0, "0.125"), ([10], 0.5, 14, "-2"), ([0, 255], 0.5, 55, "-27.5…100")],
)
def test_a_quantized_constant_shows_its_real_value(stored, scale, zero_point, shown):
    def run(m, x):
        return x * qd.dequantize_per_tensor(m.c, scale, zero_point, 0, 65535, torch.int32)

    model = Fn(run)
    model.register_buffer("c", torch.tensor(stored, dtype=torch.int32))
    text = drawn(export(model, (torch.ones(2),))).text
    assert shown in text
    assert str(stored[-1]) not in text


def test_a_table_that_is_only_sliced_shows_no_samples():
    model = Fn(lambda m, x: x * m.table[:2])
    model.register_buffer("table", torch.linspace(0, 1, 64))
    assert drawn(export(model, (torch.ones(2),))).card("mul")[1:] == ["reads", "table"]
    text = drawn(export(model, (torch.ones(2),)), view="full").text
    assert "0…1" in text
    assert "samples" not in text


def test_a_cheap_op_outside_the_delegates_is_named_without_alarm():
    lowered = committed.snapshot("partly_delegated_manager")
    picture = drawn(lowered)
    fallen = [texts[0] for texts in picture.cards.values() if "not delegated" in texts]
    assert fallen == ["cumsum"]
    report = tgv.draw_graph(lowered, formats=["xlsx", "md"])
    ops = [row for row in sheets(report.files["xlsx"])["Ops"] if row["role"] == "compute"]
    assert [row["backend"] for row in ops] == ["XnnpackBackend", None, "XnnpackBackend"]
    markdown = report.files["md"].read_text("utf-8")
    assert "Outside every delegate (1)" in markdown and ":::is_fallback" not in markdown
    header, *lines = str(report.graph).splitlines()
    listed = {line.split()[1]: line[header.index("backend") :].split()[:1] for line in lines}
    assert (listed["linear"], listed["cumsum"]) == (["XnnpackBackend"], ["(none)"])


def dense_block(count):
    def run(m, x):
        found = [x]
        for conv in m.convs:
            found.append(conv(torch.cat(found, 1)).relu())
        return torch.cat(found, 1)

    convs = nn.ModuleList(nn.Conv2d(4 + 4 * i, 4, 1) for i in range(count))
    return export(Fn(run, convs=convs), (torch.randn(1, 4, 4, 4),))


def test_a_dense_block_fits_and_names_the_edges_that_it_leaves_out():
    graph = tgv.read(dense_block(24))
    assert drawn(graph).width <= 700
    assert_every_form_is_sound(graph)
    picture = drawn(graph, view="full")
    assert sum(title.startswith("convs.") for title in picture.titles) == 24
    for number, name in enumerate(picture.titled("cat")[:10], 1):
        rows = dict(pairwise(picture.cards[name]))
        named = re.findall(r"%\d+", rows.get("also reads", ""))
        assert len(picture.sources(name)) + len(named) == number


def test_a_dense_block_of_150_layers_gets_a_picture():
    assert drawn(dense_block(150)).width <= 700


def test_many_methods_fit():
    manager = to_edge(
        dict.fromkeys("abcdefg", export(Fn(lambda m, x: x.sin()), (torch.ones([1] * 12),)))
    )
    picture = drawn(manager)
    assert picture.width <= 700
    assert len(picture.titled("sin")) == 7


@pytest.mark.parametrize("focus", ["%1", 1, "unread"])
def test_focus_on_an_input_that_nothing_reads(focus):
    class Model(nn.Module):
        def forward(self, x, unread):
            return x.sin()

    picture = drawn(export(Model(), (torch.ones(1), torch.ones(3))), focus=focus)
    assert list(picture.cards.values()) == [["input", "%1 unread", "in", "float32 [3]"]]


def everywhere(program):
    files = tgv.draw_graph(program, formats=["svg", "xlsx", "md"]).files
    return svg_text(files["svg"]), sheets(files["xlsx"]), files["md"].read_text("utf-8")


def test_an_unknown_op_is_called_neither_float_nor_quantized():
    @torch.library.custom_op("tests::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mystery.register_fake(torch.empty_like)
    model = Fn(lambda m, x: rounded(mystery(rounded(x, 0.5)), 0.5).sin())
    text, book, markdown = everywhere(export(model, (torch.ones(2),)))
    assert text[text.index("precision") + 1] == "unknown"
    counts = [row[:2] for row in book["Summary"]]
    assert {("quantized", 0), ("float", 1), ("unknown", 1), ("    mystery", 1)} <= set(counts)
    assert "| Op | Quantized | Float | Unknown |" in markdown
    assert "| `mystery` | 0 | 0 | 1 |" in markdown


def test_a_fake_quantize_that_is_off_says_so():
    prepared = r.prepare(r.xnn_quantizer(is_qat=True), r.linear, qat=True)
    prepared.apply(disable_fake_quant)
    text, book, markdown = everywhere(prepared)
    with_scales = [line for line in text if re.search(r"\bs \d", line)]
    assert len(with_scales) >= 3
    assert all(line.endswith("switched off") for line in with_scales)
    rows = [row for row in book["Activations"] + book["Weights"] if row["scheme"] != "none"]
    assert len(rows) == 3
    assert all(row["note"].startswith("switched off") for row in rows)
    assert "switched off" in markdown


def test_a_dim_order_is_shown_unless_it_is_contiguous():
    x = torch.ones(1, 3, 2, 2)
    inputs = x.to(memory_format=torch.channels_last), x
    program = export(Fn(lambda m, xs: [each.sin() for each in xs]), (inputs,))
    text, book, _ = everywhere(program)
    assert [row["dim_order"] for row in book["Activations"][:2]] == ["[0, 2, 3, 1]", None]
    assert "float32 [1, 3, 2, 2] dim order [0, 2, 3, 1]" in " ".join(text)
    assert "dim order [0, 1" not in str(tgv.read(program))
    assert "dim order [0, 2, 3, 1]" in str(tgv.read(program))


def test_a_fallback_gives_its_reason():
    graph = tgv.read(committed.snapshot("partly_delegated_manager"))
    ops = tuple(replace(op, fallback_reason="no kernel for it") for op in graph.ops)
    text, _, markdown = everywhere(replace(graph, ops=ops))
    assert "not delegated (no kernel for it)" in text
    assert "| no kernel for it |" in markdown


def test_a_measured_models_markdown_leads_with_quality_and_size():
    model, inputs = r.linear()
    program = r.convert_export(r.xnn_quantizer(is_per_channel=True), r.linear)
    with torch.no_grad():
        right, got = model(*inputs), program.module()(*inputs)
    sqnr = 10 * (right.square().sum() / (right - got).square().sum()).log10()
    files = tgv.draw_graph(program, "g.md", inputs=inputs, reference=model, metric="sqnr").files
    lead = files["md"].read_text("utf-8").split("\n\n")[1]
    assert lead.startswith(f"**Output: SQNR {sqnr:.1f} dB")
    biases = sum(each.numel() for name, each in model.named_parameters() if "bias" in name)
    assert lead.endswith(f" · {8 * 64 + 8 * 4 + biases * 4} B packed**")
