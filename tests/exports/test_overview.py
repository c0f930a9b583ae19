"""The default picture: one block for all, with the quantizer's numbers on its cards and bars."""

import json
import math
import random
import re
import statistics
import xml.etree.ElementTree as ET
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

import models
import pytest
import torch
from drawings import assert_every_form_is_sound, assert_fits, drawn, drawn_diff
from evidence import sheets
from executorch.exir import to_edge
from executorch.exir.backend.backend_api import to_backend
from pte_recipes import CompiledBackend
from tiny import QD, Net, program, qnn_quantizer, quantized, rounded, xnnpack_quantizer
from torch import nn
from torch.export import Dim, export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv
from torchgraphviz.view.overview import Overview
from torchgraphviz.view.picture import Mark

LAYERS, ODD_LAYER = 6, 4
LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
ORANGE, PURPLE, RED = "#d1570f", "#8250df", "#cf222e"
in_one_process = pytest.mark.xdist_group("overview")


def saved(manager, name="model.pte"):
    Path(name).write_bytes(manager.to_executorch().buffer)
    return name


@cache
def llama():
    """A quantized Llama with one wide layer, and what its observers said, by layer and name."""
    model, inputs = models.llama(LAYERS)
    with torch.no_grad():
        # Layers that differ in size let no bar pass for its neighbour.
        for number, linear in enumerate(m for m in model.modules() if isinstance(m, nn.Linear)):
            linear.weight *= 8 + number * 7 % 5
        model.model.model.layers[ODD_LAYER].mlp.down_proj.weight *= 200
    quantizer = xnnpack_quantizer(model, is_per_channel=True)
    quantizer.set_operator_type(torch.ops.aten.linear.default, quantizer.global_config)
    quantizer.global_config, quantizer.transform_for_annotation = None, lambda module: module
    prepared = prepare_pt2e(export(model, inputs).module(), quantizer)
    prepared(*inputs)
    observed = {}
    for node in prepared.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        path = list(node.meta["nn_module_stack"].values())[-1][0]
        if found := re.search(r"layers\.(\d+)\..*\.(\w+)$", path):
            weight, result = (getattr(prepared, n.target) for n in (node.args[1], *node.users))
            scale, zero_point = result.calculate_qparams()
            numbers = weight.calculate_qparams()[0].tolist(), scale.item(), zero_point.item()
            observed[int(found[1]), found[2]] = numbers
    return export(convert_pt2e(prepared), inputs), observed


def numbers_in(text):
    return [float(number) for number in re.findall(r"(?:s |zp |…)(-?[\d.]+(?:e-?\d+)?)", text)]


def assert_card_is_true(card, name):
    observed = llama()[1]
    weight, scale, zero_point = observed[ODD_LAYER, name]
    rows = dict(card.rows)
    assert numbers_in(rows["W"]) == pytest.approx([min(weight), max(weight)], rel=6e-4)
    assert numbers_in(rows["out"]) == pytest.approx([scale, zero_point], rel=6e-4)
    scales = [observed[layer, name][1] for layer in range(LAYERS)]
    assert [bar.value for bar in card.bars] == pytest.approx(scales, rel=1e-6)


@in_one_process
def test_each_number_and_bar_is_the_quantizers():
    cards = {card.title: card for card in next(Overview(tgv.read(llama()[0])).forms()).cards}
    for name in LINEARS:
        assert_card_is_true(cards[name], name)
        assert [bar.name for bar in cards[name].bars] == [f"layer {n}" for n in range(LAYERS)]


@in_one_process
def test_a_file_without_names_has_the_same_cards():
    graph = tgv.read(saved(models.lower_to_xnnpack(llama()[0])))
    cards = [card for card in next(Overview(graph).forms()).cards if "W" in dict(card.rows)]
    cards = [card for card in cards if card.bars]
    assert len(cards) == len(LINEARS)
    for name in LINEARS:
        first = pytest.approx(llama()[1][0, name][1], rel=1e-6)
        (card,) = [card for card in cards if card.bars[0].value == first]
        assert_card_is_true(card, name)
    assert f"the numbers are those of block {ODD_LAYER}" in drawn(graph).text


@in_one_process
@pytest.mark.parametrize("engine", ["dot", "pygraphviz"])
def test_the_bars_are_drawn_on_a_log_axis_and_the_odd_one_is_named(engine, monkeypatch):
    source, observed = llama()
    if engine == "pygraphviz":
        monkeypatch.setenv("PATH", "")
    picture = assert_fits(source, tallest=1600)
    for name in LINEARS:
        scales = [observed[layer, name][1] for layer in range(LAYERS)]
        ratios = [scale / statistics.median(scales) for scale in scales]
        heights, colours = zip(*picture.bars_of(name), strict=True)
        # docs/diagram.md: 7 points at the median, 6 more for each factor of ten, 22 at the most.
        expected = [min(max(6.6 + 6 * math.log10(ratio), 1), 22) for ratio in ratios]
        assert heights == pytest.approx(expected, abs=0.7)
        assert [colour == ORANGE for colour in colours] == [ratio >= 10 for ratio in ratios]
    assert f"{max(ratios):,.0f}× the median in layer {ODD_LAYER}" in picture.card("down_proj")
    assert f"the numbers are those of layer {ODD_LAYER}" in picture.text


@in_one_process
@pytest.mark.parametrize("engine", ["dot", "pygraphviz"])
def test_the_spine_is_straight_and_the_legend_is_one_line(engine, monkeypatch):
    source = llama()[0]
    if engine == "pygraphviz":
        monkeypatch.setenv("PATH", "")
    picture, middles = drawn(source), {}
    for group in ET.parse("graph.svg").iter("{http://www.w3.org/2000/svg}g"):
        corners = " ".join(each.get("points", "") for each in group.iter())
        if group.get("id") in picture.cards and corners.strip():
            xs = [float(corner.partition(",")[0]) for corner in corners.split()]
            middles[picture.cards[group.get("id")][0]] = (min(xs) + max(xs)) / 2
    spine = [middles[name] for name in ("input", "self_attn", "o_proj", "down_proj", "output")]
    assert max(spine) - min(spine) <= 2
    assert sum("quantized ·" in line and "bars:" in line for line in picture.text) == 1


@in_one_process
def test_work_without_a_scale_is_a_pill_or_a_note():
    picture = drawn(llama()[0])
    assert picture.card("apply_rotary_pos_emb")[-2:] == ["reads", "rotary_emb"]
    assert "attn_mask" in picture.card("self_attn")
    assert len(picture.cards) == 20
    first = next(name for name in picture.titled("add") if "o_proj" in picture.sources(name))
    assert picture.sources(first) == [f"layers.0 … {LAYERS - 1}", "o_proj"]


class Block(nn.Module):
    def __init__(self, scale=0.02, has_shortcut=False):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(4, 8), nn.Linear(8, 4), scale
        self.shortcut = nn.Linear(4, 4) if has_shortcut else nn.Identity()

    def forward(self, x):
        return rounded(self.down(rounded(self.up(x), self.scale).tanh()), 0.02) + self.shortcut(x)


def tower(scales, count=12, shortcuts=()):
    torch.manual_seed(0)
    layers = nn.Sequential(*(Block(scales.get(n, 0.02), n in shortcuts) for n in range(count)))
    return program(lambda m, x: m.layers(x), (torch.ones(16, 4),), layers=layers)


def test_a_layer_that_only_some_blocks_have_says_so():
    picture = drawn(tower({}, shortcuts=(3, 7)))
    assert "in 2 of 12" in picture.card("shortcut")
    assert "the numbers are those of layer 3" in picture.text


def test_the_block_with_an_error_gives_the_numbers_and_the_others_are_named():
    picture = drawn(tower({2: 9.0, 5: 0.0, 9: 0.0}))
    assert "the numbers are those of layer 5" in picture.text
    assert [n for n, (_, colour) in enumerate(picture.bars_of("up")) if colour == RED] == [5, 9]
    assert re.search(r"error: invalid-scale.*; also layer 9", " ".join(picture.card("up")))


def test_with_a_measurement_the_bars_are_the_errors():
    source, x = tower({7: 0.9}), torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    picture = drawn(source, inputs=(x,))
    state, expected = source.state_dict, []
    for n in range(12):
        up, down = (
            [state[f"layers.{n}.{name}.{p}"] for p in ("weight", "bias")] for name in ("up", "down")
        )
        exact = nn.functional.linear(x, *up)
        stored = rounded(exact, 0.9 if n == 7 else 0.02)
        decibels = 10 * (exact.square().sum() / (exact - stored).square().sum()).log10().item()
        expected.append(max(22 * min((40 - decibels) / 30, 1), 1))
        x = rounded(nn.functional.linear(stored.tanh(), *down), 0.02) + x
    assert [height for height, _ in picture.bars_of("up")] == pytest.approx(expected, abs=0.6)
    assert "the numbers are those of layer 7" in picture.text


def test_with_a_blame_the_worst_block_gives_the_numbers():
    source = tower({7: 0.9})
    picture = drawn(source, measurement=tgv.blame(source, (torch.randn(16, 4),)))
    heights = [height for height, _ in picture.bars_of("up")]
    assert heights.index(22) == 7 and "blame #1" in " ".join(picture.card("up"))


def test_a_diff_marks_every_change():
    picture = drawn_diff(tower({}), tower({3: 0.03, 5: 0.2, 9: 0.08, 11: 0.025}))
    bars = picture.bars_of("up")
    changed = [n for n, (_, colour) in enumerate(bars) if colour == PURPLE]
    assert sorted(changed, key=lambda n: bars[n][0]) == [11, 3, 9, 5]
    assert "the numbers are those of layer 5" in picture.text
    assert "; layers 3, 9, 11 changed too" in " ".join(picture.card("up"))
    assert not picture.bars_of("down")


def test_a_diff_marks_two_layers_that_went_to_16_bits():
    torch.manual_seed(0)
    blocks = (
        Net(lambda m, x: m.down(m.up(x).sin()) + x, up=nn.Linear(4, 8), down=nn.Linear(8, 4))
        for _ in range(8)
    )
    model, inputs = (
        Net(lambda m, x: m.layers(x), layers=nn.Sequential(*blocks)),
        (torch.randn(4, 4),),
    )
    entries = [{"module": name, "action": "int16"} for name in ("layers.2.up", "layers.6.down")]
    Path("plan.json").write_text(json.dumps({"version": 1, "changes": entries}))
    wider = tgv.Plan.read("plan.json").apply(qnn_quantizer())
    picture = drawn_diff(*(quantized(model, inputs, each) for each in (qnn_quantizer(), wider)))
    for name, layer in (("up", 2), ("down", 6)):
        assert picture.bars_of(name)[layer][1] == PURPLE
        assert f"W8A16 in layer {layer}" in picture.card(name)
    assert "no such encoding" not in " ".join(picture.text)


def test_a_change_to_what_nothing_reads_is_marked_too():
    old = program(lambda m, x: x.sin())
    picture = drawn_diff(
        old, program(lambda m, x, unread: x.sin(), (*old.example_inputs[0], torch.ones(1)))
    )
    assert any(text.startswith("added") for texts in picture.cards.values() for text in texts)


@pytest.mark.parametrize(
    ("layer", "shape", "said"),
    [
        (nn.Conv2d(8, 8, 3, 2, 1, groups=8), (8, 8, 8), "depthwise 3×3, 8 → 8, stride 2"),
        (
            nn.Conv2d(8, 4, (1, 3), (1, 2), groups=2),
            (8, 8, 8),
            "conv 1×3, 8 → 4, 2 groups, stride 1×2",
        ),
        (nn.Conv1d(8, 4, 5), (8, 8), "conv kernel 5, 8 → 4"),
        (nn.ConvTranspose2d(8, 4, 2, 2), (8, 8, 8), "conv_transpose2d 2×2, 8 → 4, stride 2"),
        (nn.Linear(8, 1200), (3, 8), "linear 8 → 1,200"),
    ],
)
@pytest.mark.parametrize("view", ["auto", "full"])
def test_a_card_leads_with_its_name_and_says_what_it_is(layer, shape, said, view):
    source = program(lambda m, x: m.mine(x), (torch.ones(1, *shape),), mine=layer)
    texts = drawn(source, view=view).card("mine")
    assert texts[1].startswith(f"{said} %") and "bias" not in texts


def test_a_files_convolution_says_as_much():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 4, 1))
    picture = drawn(saved(models.lower_to_xnnpack(export(model, (torch.ones(1, 8, 8, 8),)))))
    assert picture.card("DepthwiseConv2d")[1].startswith("3×3, 8 → 8, stride 2 %")
    assert picture.card("Conv2d")[1].startswith("1×1, 8 → 4 %")


def test_a_float_cnn_takes_one_card_for_its_like_layers():
    blocks = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(16))
    source = export(nn.Sequential(*blocks).eval(), (torch.ones(1, 4, 2, 2),))
    picture = assert_fits(source, tallest=300, has_scales=False)
    assert {"Conv2d × 16", "conv2d → batch_norm → relu"} <= set(picture.text)
    assert "running_mean" not in drawn(source, view="full").text


def test_a_file_of_squeeze_and_excite_blocks_shows_their_layers():
    def run(m, x):
        y = m.depthwise(m.expand(x).relu()).relu()
        gate = m.excite(m.squeeze(nn.functional.adaptive_avg_pool2d(y, 1)).relu()).sigmoid()
        return m.project(y * gate) + x if m.is_residual else m.project(y * gate)

    def block(is_residual):
        sizes = {"expand": (8, 24), "squeeze": (24, 6), "excite": (6, 24), "project": (24, 8)}
        layers = {name: nn.Conv2d(*size, 1) for name, size in sizes.items()}
        return Net(
            run, is_residual=is_residual, depthwise=nn.Conv2d(24, 24, 3, 1, 1, groups=24), **layers
        )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), *(block(n != 1) for n in range(4)))
    source = quantized(model, (torch.rand(1, 1, 8, 8),), is_per_channel=True)
    picture = assert_fits(saved(models.lower_to_xnnpack(source)), tallest=1600)
    assert "4 like blocks" in picture.titles and "in 3 of 4" in picture.card("Add")
    assert [len(picture.bars[name]) for name in picture.titled("Conv2d")] == [4, 4, 4, 4]


def test_where_nothing_repeats_a_closed_card_has_a_bar_for_each_layer():
    steps = [
        torch.sin,
        torch.cos,
        torch.tanh,
        torch.erf,
        torch.exp,
        torch.atan,
        torch.neg,
        torch.abs,
    ]
    choose = random.Random(0)
    between = [choose.choices(steps, k=choose.randrange(2, 9)) for _ in range(60)]

    def run(m, x):
        for number, layer in enumerate(m.layers):
            x = rounded(layer(x), 0.01 + number / 1000)
            for step in between[number]:
                x = rounded(step(x), choose.uniform(0.001, 0.002))
        return x

    graph = tgv.read(
        program(run, (torch.ones(4),), layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(60)))
    )
    assert_fits(graph, tallest=2600)
    assert_every_form_is_sound(graph)
    bars = [bar for card in Overview(graph).coarsest().cards for bar in card.bars]
    assert [bar.name for bar in bars] == [f"layers.{n}" for n in range(60)]
    assert [bar.value for bar in bars] == pytest.approx([0.01 + n / 1000 for n in range(60)])


def test_a_mask_that_passes_through_a_module_makes_no_circle():
    backbone = Net(lambda m, x, mask: (m.fc(x), mask.cumsum(0)), fc=nn.Linear(4, 4))

    def run(m, x):
        x, mask = m.backbone(x, torch.ones(4))
        return m.layers(x * mask.sin())

    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(210)))
    graph = tgv.read(program(run, (torch.ones(4),), backbone=backbone, layers=layers))
    assert_every_form_is_sound(graph)
    assert len(drawn(graph).cards) <= 6


def test_what_nothing_reads_is_left_out():
    source = program(lambda m, x: (torch.arange(4), x.cos(), x.sin())[2])
    assert drawn(source).titles == ["input", "sin", "output"]
    assert {"arange", "cos"} <= set(drawn(source, view="full").titles)


def test_a_small_model_shows_whole():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))
    titles = drawn(export(model, (torch.ones(4),))).titles
    assert titles == ["input", *(text for n in range(4) for text in (f"{n}.0", "tanh")), "output"]


def test_a_write_to_a_slice_comes_before_the_op_that_reads_the_whole():
    def run(m, x):
        y = x.sin()
        y[:1] = x[:1].exp()
        return y.cos()

    picture = drawn(program(run))
    assert picture.sources(picture.titled("cos")[0]) == ["copy_"]
    assert picture.sources(picture.titled("copy_")[0]) == ["exp", "sin"]


@pytest.mark.parametrize("is_lowered", [False, True])
def test_a_write_leads_to_the_state(is_lowered):
    def run(m, x):
        m.cache[: x.shape[0]].copy_(x)
        return m.cache.sin()

    sizes = (({0: Dim("rows", min=1, max=3)},),)
    source = export(Net(run, cache=torch.zeros(4, 4)), (torch.ones(2, 4),), dynamic_shapes=sizes)
    picture = drawn(saved(to_edge(source)) if is_lowered else source)
    assert picture.sources(picture.titled("state update")[0]) == ["copy_"]


def test_the_caches_of_all_blocks_share_a_card():
    def run(m, x):
        m.k_cache.copy_(m.k(x))
        m.v_cache.copy_(m.v(x))
        return (m.q(x) @ m.k_cache.t()).softmax(-1) @ m.v_cache + x

    def block():
        caches = {name: torch.zeros(2, 4) for name in ("k_cache", "v_cache")}
        return Net(run, **caches, **{name: nn.Linear(4, 4) for name in "qkv"})

    model = nn.Sequential(*(block() for _ in range(6))).requires_grad_(False)
    source = export(model, (torch.ones(2, 4),))
    picture = drawn(source)
    assert picture.card("state × 12")[1:] == [
        "k_cache",
        "float32 [2, 4] × 6",
        "v_cache",
        "float32 [2, 4] × 6",
    ]
    assert picture.sources(picture.titled("state update × 12")[0])
    file = drawn(saved(to_edge(source)))
    assert {"input", "state × 12", "state update × 12", "6 like blocks"} <= set(file.titles)
    assert any(source == file.titled("state × 12")[0] for source, _ in file.edges)


def test_a_training_program_returns_its_loss_and_gradients():
    from torch.export.experimental import _export_forward_backward

    def run(m, x):
        y = m.fc(x)
        return y.square().sum(), y.detach().argmax(1)

    source = _export_forward_backward(program(run, (torch.ones(1, 2),), fc=nn.Linear(2, 3)))
    graph = tgv.read(saved(to_edge(source)))
    shapes = [graph.tensor[output.tensor].shape for output in graph.outputs_of("forward")]
    # The loss, the prediction, two gradients, and then the two parameters.
    assert shapes == [(), (1,), (3, 2), (3,), (3, 2), (3,)]


def test_a_large_focus_is_one_block_with_what_enters_and_leaves_it():
    picture = drawn(tower({}, count=90), focus="layers.*")
    assert picture.width <= 700 and "Block × 90" in picture.text
    parts = drawn(export(*models.llama(16)), focus="layers.*.self_attn")
    assert parts.width <= 700 and {"from mul × 16", "to add × 16"} <= set(parts.titles)


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_whose_forward_was_replaced_keeps_its_path(strict):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.wo_conv = nn.Linear(2, 2)
            self.forward = self.with_convolutions

        def with_convolutions(self, x):
            return self.wo_conv(x)

    source = export(nn.Sequential(Attention()), (torch.ones(2),), strict=strict)
    assert [op.module for op in tgv.read(source).ops] == ["0.wo_conv"]


def test_a_quantized_mask_is_no_layer_of_the_grid():
    def block():
        attention = Net(lambda m, x, mask: (m.q(x) + mask).softmax(-1), q=nn.Linear(4, 4))
        return Net(lambda m, x, mask: m.attention(x, mask), attention=attention)

    def run(m, x):
        return m.layer[1](m.layer[0](x, m.mask), m.mask)

    model = Net(run, layer=nn.ModuleList([block(), block()]), mask=torch.full((4, 4), -8.0).triu(1))
    source = quantized(model, (torch.randn(4, 4),), qnn_quantizer())
    rows = sheets(tgv.draw_graph(source, "graph.xlsx").files["xlsx"])["Blocks"]
    assert [row["q"] for row in rows] == ["W8A8", "W8A8"] and "attention" not in rows[0]


def test_a_transformers_encoder_stays_out_of_its_decoders_first_block():
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 3, 3, 16, dropout=0, batch_first=True).eval()
    source = export(model, (torch.ones(1, 4, 8), torch.ones(1, 3, 8)))
    text = drawn(source).text
    assert {"encoder.layers.0 … 2", "decoder.layers.0 … 2"} <= set(text)
    assert not any(" of 3" in line for line in text)
    assert drawn(saved(to_edge(source))).text.count("3 like blocks") == 2


def test_lists_that_run_in_turns_have_one_card_each():
    def run(m, x):
        for number, (layer, norm) in enumerate(zip(m.layers, m.norms, strict=True)):
            x = rounded(norm(layer(x)), 0.1 + number / 100)
        return x

    lists = {"layers": [Block() for _ in range(6)], "norms": [nn.LayerNorm(4) for _ in range(6)]}
    lists = {name: nn.ModuleList(modules) for name, modules in lists.items()}
    picture = drawn(program(run, (torch.ones(2, 4),), **lists))
    assert sum(line.startswith("before 5 of 6") for line in picture.text) == 1


def test_heads_side_by_side_keep_their_numbers():
    heads = nn.ModuleList(Block(0.0 if n in (1, 2, 3, 6) else 0.02) for n in range(8))
    picture = drawn(program(lambda m, x: [h(x) for h in m.heads], (torch.ones(2, 4),), heads=heads))
    assert "heads.0 … 7" in picture.titles
    assert [n for n, (_, colour) in enumerate(picture.bars_of("up")) if colour == RED] == [
        1,
        2,
        3,
        6,
    ]
    assert "; also blocks 2, 3, 6" in " ".join(picture.card("up"))


def test_an_activation_that_only_some_blocks_have_is_named():
    def block(activation):
        layers = {"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)}
        return Net(lambda m, x: m.down(activation(m.up(x))) + x, **layers)

    blocks = (block(torch.sin if n in (0, 4) else torch.relu) for n in range(6))
    picture = drawn(export(nn.Sequential(*blocks), (torch.ones(4),)))
    assert "+ relu in blocks 1–3, 5" in picture.card("up") and "in 2 of 6" in picture.card("sin")


def test_a_block_that_reads_an_earlier_one_says_so():
    def block():
        layers = {"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)}
        return Net(lambda m, x, skip: m.down(m.up(x)) * skip, **layers)

    def run(m, x):
        results = [x, x]
        for layer in m.layers:
            results.append(layer(results[-1], results[-2]))
        return results[-1]

    source = program(run, (torch.ones(4),), layers=nn.ModuleList(block() for _ in range(6)))
    assert "also reads earlier blocks" in drawn(source).card("mul")


def test_a_long_chain_of_writes_in_place():
    graph = torch.fx.Graph()
    value = graph.call_function(torch.ops.aten.sin.default, (graph.placeholder("x"),))
    for _ in range(1500):
        value = graph.call_function(torch.ops.aten.add_.Tensor, (value, 1))
    graph.output(value)
    assert "(1501 ops)" in drawn(torch.fx.GraphModule(nn.Module(), graph)).titles[1]


def test_a_transposed_convolution_on_portable_kernels_says_that_it_is_one():
    source = export(nn.ConvTranspose2d(8, 4, 2, 2), (torch.ones(1, 8, 4, 4),))
    assert drawn(saved(to_edge(source))).card("convolution")[1].startswith("transposed 2×2, 8 → 4")


def test_a_removed_branch_with_no_neighbour_is_named_under_the_legend():
    x = torch.ones(2)
    old, new = (
        program(lambda m, x, y: (x.sin(), y.exp()), (x, x + 1)),
        program(lambda m, x: (x.sin(),), (x,)),
    )
    assert re.search(r"On no card: .*removed: exp", " ".join(drawn_diff(old, new).text))


def test_a_scale_between_two_ops_is_not_given_as_the_seconds():
    def block():
        def run(m, x):
            gain = QD.dequantize_per_tensor(m.gain, 0.125, 0, -128, 127, torch.int8)
            scaled = rounded(rounded(m.fc(x), 0.5) * gain, 0.125).t()
            return rounded(rounded(scaled, 0.125).t() + x, 0.25)

        return Net(run, fc=nn.Linear(4, 4), gain=torch.ones(4, dtype=torch.int8))

    picture = drawn(export(nn.Sequential(*(block() for _ in range(8))), (torch.ones(2, 4),)))
    assert picture.card("mul")[-2:] == ["out", "int8 s 0.125 zp 0"]
    assert picture.card("add")[2:] == ["out", "int8 s 0.25 zp 0"]


def test_a_block_that_runs_its_layers_in_another_order_has_the_same_cards():
    def block(is_swapped):
        def run(m, x):
            first, second = (m.b, m.a) if is_swapped else (m.a, m.b)
            return m.c(first(x) * second(x)) + x

        return Net(run, **{name: nn.Linear(4, 4) for name in "abc"})

    picture = drawn(export(nn.Sequential(*(block(n == 2) for n in range(6))), (torch.ones(4),)))
    assert [title for title in picture.titles if len(title) == 1] == ["a", "b", "c"]
    assert not any(" of 6" in line for line in picture.text)


def test_a_blob_that_two_methods_share_is_counted_once():
    x = torch.ones(2)
    inner = to_edge(program(lambda m, x: x.sin(), (x,))).exported_program()
    outer = Net(lambda m, x: m.inner(x), inner=to_backend(CompiledBackend.__name__, inner, []))
    path = saved(to_edge({name: export(outer, (x,), strict=True) for name in ("first", "second")}))
    assert Path(path).read_bytes().count(bytes(range(200))) == 1
    text = drawn(path).text
    assert text.count("200 B") == 1 and sum(line.startswith("shared with %") for line in text) == 1


def test_a_finding_names_only_the_blocks_that_have_its_rule():
    graph = tgv.read(tower({}))
    ups = [op.id for op in graph.ops if op.module.endswith(".up") and op.is_shown]
    found = [(2, "clipping"), (5, "scale-floor"), (8, "clipping")]
    marks = [Mark(ups[n], "warning", rule, rule=rule) for n, rule in found]
    (card,) = [card for card in next(Overview(graph, marks).forms()).cards if card.title == "up"]
    assert [mark.text for mark in card.marks] == ["clipping; also layer 8", "layer 5: scale-floor"]


def test_an_add_that_the_last_block_lacks_is_no_dead_end():
    def block(is_residual):
        layers = {"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)}
        return Net(lambda m, x: m.down(m.up(x)) + x if is_residual else m.down(m.up(x)), **layers)

    source = export(nn.Sequential(*(block(n < 6) for n in range(7))), (torch.ones(4),))
    assert drawn(source).card("add")[1:] == ["in 6 of 7", "feeds the next block"]


def test_a_classifier_is_not_taken_for_the_end_of_the_last_block():
    def stage(width, then):
        return (
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.LayerNorm(4 * width),
            nn.Linear(4 * width, then),
        )

    widths = (4, 6, 8, 10, 12, 2)
    model = nn.Sequential(*(layer for pair in pairwise(widths) for layer in stage(*pair)))
    text = drawn(saved(models.lower_to_xnnpack(export(model, (torch.ones(1, 4),))))).text
    assert "5 like blocks" in text and any(line.startswith("48 → 2 %") for line in text)


@in_one_process
def test_a_residual_never_leaves_a_card_that_goes_on_to_a_norm():
    graph = tgv.read(llama()[0])
    adds = {
        op.id for op in graph.ops if op.family == "add" and re.search(r"layers\.\d+$", op.module)
    }
    norms = {op.id for op in graph.ops if op.family == "rsqrt" and "post_attention" in op.module}
    for form in islice(Overview(graph).forms(), 3):
        assert not any(adds & set(card.ids) and norms & set(card.ids) for card in form.cards)
