import copy
import functools
import json
import os
from pathlib import Path

import faults as f
import models
import openpyxl
import pytest
import recipes
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes import Fn, built
from torch import nn

from torchgraphviz import draw_graph, read
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError
from torchgraphviz.jobs.diff import diff, write_diff


def summary(difference):
    changes = (*difference.added, *difference.removed, *difference.changed)
    return [(change.aspect, change.name) for change in changes]


def snapshot_of(program, name="snapshot"):
    return draw_graph(program, f"{name}.json").files["json"]


@functools.cache
def base():
    return f.xnnpack(f.three_layers())


def rescaled(module, index, factor=1.0, shift=0):
    """A copy in which one Q and its DQ have other parameters."""
    module = copy.deepcopy(module)
    quantize = f.nodes(module, "quantize_per_tensor")[index]
    for node in (quantize, *quantize.users):
        node.args = (node.args[0], node.args[1] * factor, node.args[2] + shift, *node.args[3:])
    module.recompile()
    return module


def with_channel(module, factor, channel=5):
    module = copy.deepcopy(module)
    module._scale_1[channel] *= factor
    return module


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_a_model_equals_itself_and_its_snapshot(recipe):
    program = built(recipe)
    assert not diff(program, program, tolerance=0)
    assert not diff(snapshot_of(program), program, tolerance=0)


@pytest.mark.parametrize(
    "recipe", ["pt2e_per_channel_gm", "pt2e_loaded_ep", "pt2e_prepared_gm", "pt2e_unlifted_gm"]
)
def test_other_forms_of_one_stage_are_equal(recipe):
    assert not diff(built("pt2e_per_channel_ep"), built(recipe))


def test_a_model_with_dynamic_sizes_equals_its_file():
    torch.export.save(built("dynamic_shape_ep"), "model.pt2")
    assert not diff(built("dynamic_shape_ep"), "model.pt2")


def test_one_changed_scale():
    difference = diff(base(), rescaled(base(), 1, 1.5))
    assert summary(difference) == [("scale", "linear")]
    assert difference.changed[0].module == "a"
    assert difference.changed[0].ratio == pytest.approx(1.5)


def test_one_changed_zero_point():
    assert "zero point" in str(diff(base(), rescaled(base(), 1, shift=1)).changed[0])
    assert not diff(base(), rescaled(base(), 1, shift=1), tolerance=0.01)


@pytest.mark.parametrize("factor", [1.0001, 0.25, float("inf")])
def test_one_changed_channel(factor):
    (change,) = diff(snapshot_of(base()), with_channel(base(), factor)).changed
    assert (change.name, change.shift.count) == ("b.weight", 1)
    (channel,) = change.shift.channels(9)
    assert channel[:2] == (5, base()._scale_1[5].item())
    assert channel.ratio == pytest.approx(factor)
    assert "in 1 of 8 channels (channel 5)" in str(change)


def test_scales_are_ranked_by_ratio_and_filtered_by_tolerance():
    new = rescaled(rescaled(rescaled(base(), 0, 1.02), 1, 2), 2, 1 / 3)
    assert [c.ratio for c in diff(base(), new).changed] == pytest.approx([1 / 3, 2, 1.02])
    assert len(diff(base(), new, tolerance=0.05).changed) == 2


def test_a_change_among_summarised_scales_is_still_seen():
    scales = torch.linspace(0.01, 0.02, 10_000).view(5000, 2)
    old = read(f.stored(scales, group=4))
    scales[2500, 0] *= 1.0001
    new = f.stored(scales, group=4)
    difference = diff(snapshot_of(old), new, tolerance=0.5)
    assert summary(difference) == [("scale", "w")]
    assert "only a summary" in difference.not_compared[0]


STEPS = [torch.relu, torch.tanh, lambda x: x * 2, lambda x: x + x.sin(), lambda x: x.view(16, 8)]


def chain(steps):
    return f.exported(Fn(lambda m, x: functools.reduce(lambda y, i: STEPS[i](y), steps, x)))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=8), st.integers(0, 8), st.integers(0, 2))
def test_one_op_inserted_anywhere_is_one_addition(steps, place, inserted):
    old, new = read(chain(steps)), read(chain([*steps[:place], inserted, *steps[place:]]))
    assert [aspect for aspect, _ in summary(diff(old, new))] == ["added"]
    assert [aspect for aspect, _ in summary(diff(new, old))] == ["removed"]


def test_one_op_inserted_into_a_quantized_model():
    new = f.xnnpack(f.three_layers(lambda x: x.clamp(-99, 99)))
    assert summary(diff(base(), new)) == [("added", "clamp")]


@pytest.mark.parametrize("quantize", [f.exported, f.xnnpack])
def test_a_renumbered_sequential_is_one_addition(quantize):
    layers = [f.dense(seed=seed) for seed in range(4)]
    longer = nn.Sequential(layers[0], nn.Hardtanh(-99, 99), *layers[1:])
    difference = diff(quantize(nn.Sequential(*layers)), quantize(longer))
    assert summary(difference) == [("added", "hardtanh")]


def test_an_inserted_layer_brings_its_weights():
    layers = [f.dense(seed=seed) for seed in range(4)]
    old, new = nn.Sequential(layers[0], *layers[2:]), nn.Sequential(*layers)
    difference = diff(f.xnnpack(old), f.xnnpack(new))
    assert [(c.kind, c.module) for c in difference.added] == [("op", "1")]
    assert not difference.removed
    assert not [c for c in difference.changed if c.name.endswith("weight")]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (lambda x: x.softmax(0), lambda x: x.softmax(1), [("arguments", "dim=0", "dim=1")]),
        (
            lambda x: x.add(x),
            lambda x: x.add(x, alpha=2),
            [("arguments", "alpha=1", "alpha=2")],
        ),
        (
            lambda x: (y := x.exp()).sin() - y,
            lambda x: x.exp().sin() - x,
            [("inputs", "old %1 exp", "%0 x")],
        ),
        (lambda x: x.exp(), lambda x: (y := x.exp(), y), [("added", "", "exp float32 [16, 8]")]),
    ],
)
def test_structure(old, new, expected):
    difference = diff(*(f.exported(Fn(lambda m, x, fn=fn: fn(x))) for fn in (old, new)))
    changes = (*difference.added, *difference.removed, *difference.changed)
    assert [(c.aspect, c.old, c.new) for c in changes] == expected


def test_shapes_and_dtypes():
    model = Fn(lambda m, x: x.exp())
    difference = diff(f.exported(model), f.exported(model, f.data(2, 8).half()))
    assert sorted(summary(difference)) == [(a, n) for a in ("dtype", "shape") for n in ("exp", "x")]


def test_another_config_changes_encodings_and_not_structure():
    difference = diff(base(), f.xnnpack(f.three_layers(), is_per_channel=False))
    assert summary(difference) == [("encoding", f"{name}.weight") for name in "abc"]


@pytest.mark.xdist_group("recipes")
def test_float_against_quantized():
    difference = diff(built("float_ep"), built("pt2e_per_channel_ep"))
    assert [change.module for change in difference.removed] == ["bn"] and not difference.added
    encoded = {change.name for change in difference.changed if change.aspect == "encoding"}
    assert encoded == {"conv.weight", "fc.weight", "x", "relu", "flatten", "linear"}


def test_falling_back_to_float_and_its_finding():
    partly = f.xnnpack(f.three_layers(), only="a")
    difference = diff(base(), partly)
    assert [c.module for c in difference.sections()["Fallbacks"]] == ["b", "c"]
    assert [(x.rule, x.module) for x in difference.new_findings] == [
        ("left-in-float", "b"),
        ("left-in-float", "c"),
    ]
    assert diff(partly, base()).fixed_findings == difference.new_findings


def test_a_finding_that_cannot_be_looked_for_is_not_fixed():
    faulty = f.xnnpack(f.one(f.dense(weight=1e-3, rows=[1, 4])))
    difference = diff(faulty, copy.deepcopy(faulty).to("meta"))
    assert not difference.fixed_findings
    assert "cannot be read" in " ".join(difference.not_compared)


@pytest.mark.xdist_group("recipes")
def test_leaving_a_delegate():
    difference = diff(built("xnnpack_manager"), built("edge_manager"))
    assert "4 ops left a delegate" in difference.headline


@functools.cache
def llama():
    model, (ids,) = models.llama(2)
    return f.exported(f.xnnpack(model, ids, linears_only=True), ids)


@pytest.mark.parametrize(
    "build", [llama, lambda: built("pt2e_per_channel_ep"), lambda: built("ao_8da4w_ep")]
)
@pytest.mark.xdist_group("recipes")
def test_to_edge_changes_no_scale(build):
    from executorch.exir import to_edge

    old, new = read(build()), read(to_edge(build()))
    for difference in (diff(old, new, tolerance=0), diff(new, old, tolerance=0)):
        assert {change.aspect for change in difference.changed} <= {"op"}


def test_every_changed_scale_is_seen_across_decomposition():
    module = llama().module()
    for node in f.nodes(module, "quantize_per_tensor") + f.nodes(module, "dequantize_per_tensor"):
        node.update_arg(1, node.args[1] * 3)
    module.recompile()
    new = torch.export.export(module, llama().example_inputs[0]).run_decompositions()
    ratios = [change.ratio for change in diff(llama(), new).changed if change.ratio]
    assert ratios == pytest.approx([3] * len(f.nodes(module, "quantize_per_tensor")))


@pytest.mark.parametrize("tolerance", [-1, float("nan"), "5%"])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(OptionError, match="tolerance"):
        diff(base(), base(), tolerance=tolerance)


def rows(sheet):
    header, *body = sheet.values
    return [dict(zip(header, row, strict=True)) for row in body]


def test_files():
    files = write_diff(diff(base(), with_channel(rescaled(base(), 1, 2), float("nan"))), "out/d")
    assert {path.name for path in files.values()} == {"d.md", "d.svg", "d.xlsx"}
    book = openpyxl.load_workbook(files["xlsx"])
    weight, activation = rows(book["Encodings"])
    scale = f.nodes(base(), "quantize_per_tensor")[1].args[1]
    assert [activation["old_scale"], activation["new_scale"]] == pytest.approx([scale, 2 * scale])
    assert (weight["name"], weight["channels_changed"]) == ("b.weight", 1)
    (channel,) = rows(book["Channels"])
    assert (channel["index"], channel["new_scale"]) == (5, "nan")
    assert channel["old_scale"] == pytest.approx(base()._scale_1[5].item())
    assert [(x["status"], x["rule"]) for x in rows(book["Findings"])] == [("new", "invalid-scale")]
    assert "×2, was int8" in files["svg"].read_text(encoding="utf-8")


def test_the_diagram_marks_a_removed_op_and_folds_the_rest():
    def model(extra):
        blocks = [nn.Sequential(f.dense(), nn.ReLU(), f.dense()) for _ in range(30)]
        blocks[20].extend(extra)
        return f.exported(nn.Sequential(*blocks))

    source = write_diff(diff(model([nn.Tanh()]), model([])), "d.dot")["dot"].read_text("utf-8")
    assert "removed next to this: tanh" in source
    assert source.count("->") < 15


def test_command_line():
    old, new = snapshot_of(base(), "old"), snapshot_of(with_channel(base(), float("inf")), "new")

    def run(*arguments):
        return CliRunner().invoke(main, ["diff", *map(str, arguments)])

    assert (run(old, old).exit_code, run(old, new).exit_code) == (0, 1)
    assert run(old, "absent.pt2").exit_code == run(old, new, "-f", "gif").exit_code == 2
    assert sorted(os.listdir()) == ["new.json", "old.json"]
    printed = json.loads(run(old, new, "--json", "-f", "md").stdout, parse_constant=pytest.fail)
    (change,) = printed["changed"]
    assert (change["kind"], change["name"], change["module"]) == ("tensor", "b.weight", "b")
    assert change["channels"][0]["new_scale"] == "inf"
    assert Path("diff.md").exists()


def test_a_model_that_loses_nearly_all_its_size_says_by_what_factor():
    old, new = (
        torch.export.export(nn.Linear(8, width, bias=False), (torch.ones(1, 8),))
        for width in (1000, 2)
    )
    assert "packed size 32 kB → 64 B (×0.002)" in diff(old, new).headline
