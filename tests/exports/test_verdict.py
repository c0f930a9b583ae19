"""What a diff leads with: better or worse, then a line for each kind of change."""

import copy
import dataclasses
import functools
import json
import pickle
import re
from pathlib import Path

import faults as f
import numpy as np
import openpyxl
import pytest
import torch
from click.testing import CliRunner
from evidence import svg_text
from recipes import Fn
from tiny import qnn_quantizer, quantized
from torch import nn
from torchao import quantization as ao

import torchgraphviz as tgv
from torchgraphviz.cli import main

X = f.data(16, 8)


def stack():
    return nn.Sequential(*(f.dense(seed=seed) for seed in range(10)))


@functools.cache
def reference():
    return f.exported(f.three_layers())


@functools.cache
def with_bits(bits):
    limit = 2 ** (bits - 1) - 1
    return f.exported(f.xnnpack(f.three_layers(), weight_qmin=-limit, weight_qmax=limit))


def sqnr(program):
    expected, found = (each.module()(X).detach().double() for each in (reference(), program))
    return float(10 * torch.log10(expected.square().sum() / (expected - found).square().sum()))


@functools.cache
def fewer_bits():
    return tgv.diff(with_bits(8), with_bits(4), inputs=(X,), reference=reference())


def test_the_headline_has_quality_and_size():
    old, new = sqnr(with_bits(8)), sqnr(with_bits(4))
    assert new < old - 6
    assert fewer_bits().headline.startswith(f"Worse: SQNR {old:.1f} dB → {new:.1f} dB")
    # Each layer has 64 weights, 8 float scales and 8 float biases.
    assert fewer_bits().packed_bytes == (3 * (64 + 32 + 32), 3 * (32 + 32 + 32))
    assert "packed size 384 B → 288 B (-25%)" in fewer_bits().headline
    slight = dataclasses.replace(fewer_bits(), packed_bytes=(68_600_012, 68_600_000))
    assert slight.size_text == "packed size 68.6 MB → 68.6 MB (-12 B)"
    undone = tgv.diff(with_bits(4), with_bits(8), inputs=iter([(X,)]), reference=f.three_layers())
    assert undone.verdict.outcome == "better"


def test_an_unchanged_model_is_the_same_and_retrained_weights_are_not():
    same = tgv.diff(with_bits(8), with_bits(8), inputs=(X,), reference=reference())
    assert not same and same.headline.startswith("About the same: ")
    retrained = f.three_layers()
    retrained.b.weight.data *= 2
    (change,) = tgv.diff(reference(), f.exported(retrained)).changed
    assert (change.aspect, change.name, change.extent) == (
        "values",
        "b.weight",
        "in 64 of 64 values",
    )
    for given in (None, reference()):
        difference = tgv.diff(reference(), f.exported(retrained), inputs=(X,), reference=given)
        assert difference.verdict.outcome == "unknown"


def logits(change):
    return f.exported(Fn(lambda m, x: m.fc(x), fc=change(f.dense())))


def test_measures_that_disagree_are_said_to():
    def offset(layer):
        layer.bias.data += 0.3  # which softmax ignores
        return layer

    def noisy(layer):
        layer.weight.data += f.data(8, 8) / 20
        return layer

    options = {"inputs": (X,), "reference": [logits(lambda layer: layer)] * 2}
    old, new = logits(noisy), logits(offset)
    difference = tgv.diff(old, new, **options)
    assert difference.verdict.outcome == "mixed"
    assert difference.headline.startswith("Better by KL and top-1 agreement, worse by SQNR: ")
    assert "The measures disagree" in str(difference)
    assert tgv.diff(old, new, metric="kl", **options).verdict.outcome == "better"
    assert tgv.diff(old, new, metric="sqnr", **options).headline.startswith("Worse by SQNR, better")

    def closeness(outputs, expected):
        return -(outputs - expected).abs().mean()

    assert tgv.diff(old, new, metric=closeness, **options).verdict.outcome == "worse"


def test_a_snapshot_gives_no_verdict_but_the_new_quality():
    tgv.draw_graph(with_bits(8), "baseline.json")
    difference = tgv.diff("baseline.json", with_bits(4), inputs=(X,), reference=reference())
    assert difference.headline.startswith(f"Not judged: SQNR ? → {sqnr(with_bits(4)):.1f} dB")
    assert "The old program cannot be run" in str(difference)


def in_groups(size, dtype=torch.int4):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    ao.quantize_(model, ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(size)))
    return f.exported(model, f.data(2, 64))


def test_another_group_size_is_one_line_and_another_size():
    old, new = in_groups(16), in_groups(32)
    difference = tgv.diff(old, new)
    (group,) = difference.groups
    assert group.text == "4 weights changed in `0`, `1`, `2` and `3`: groups of 16 → 32."
    assert difference.packed_bytes == (4 * (2048 + 256 * 4), 4 * (2048 + 128 * 4))
    # Nothing holds the float weights, so no error that they cause could be measured.
    assert tgv.diff(old, new, inputs=(f.data(2, 64),)).verdict.outcome == "unknown"


def test_16_to_8_bits_is_one_line_about_real_ranges():
    difference = tgv.diff(f.qnn(stack(), scheme="16a8w"), f.qnn(stack()))
    activations, biases = difference.groups
    bound = re.fullmatch(
        r"11 activations changed in .*: uint16 → uint8\. The widths of their real ranges "
        r"(stayed as they were|changed by at most (.*)%)\.",
        activations.text,
    )
    assert float(bound[2] or 0) < 1 and not activations.notable
    assert biases.text == (
        "The scales of 10 biases in `{0-9}` changed by a factor of 257 in the channels that "
        "moved most."
    )
    assert not biases.notable
    assert len(str(difference).splitlines()) < 12
    (change,) = [each for each in activations.changes if each.name == "input"]
    for ends in change.real_ranges:
        assert ends == pytest.approx((X.min().item(), X.max().item()), abs=0.02)


def recalibrated(factors):
    module = copy.deepcopy(calibrated())
    for node, factor in zip(f.nodes(module, "quantize_per_tensor"), factors, strict=True):
        for each in (node, *node.users):
            each.update_arg(1, each.args[1] * factor)
    module.recompile()
    return module


@functools.cache
def calibrated():
    return f.xnnpack(stack())


def test_a_recalibration_is_one_line_and_its_exceptions():
    factors = [1.002 + 0.001 * index for index in range(11)]
    (group,) = tgv.diff(calibrated(), recalibrated(factors)).groups
    assert group.text.startswith("The scales of 11 activations in ") and not group.notable
    assert group.text.endswith(" changed by at most 1.2%.")
    factors[4] = 3
    difference = tgv.diff(calibrated(), recalibrated(factors))
    (group,) = difference.groups
    assert group.text.endswith(" changed by at most 1.2%, apart from 1 that stands out.")
    assert [(each.module, round(each.ratio)) for each in group.notable] == [("3", 3)]
    assert " ".join(svg_text(tgv.write_diff(difference, "diff.svg")["svg"])).count(" was ") == 11


def test_a_scale_that_views_share_is_listed_once():
    def model(gain):
        return f.xnnpack(Fn(lambda m, x: m.fc(x).view(8, 16).permute(1, 0), fc=f.dense(bias=gain)))

    difference = tgv.diff(model(0.0), model(5.0))
    group, bias = difference.groups
    assert [change.name for change in bias.changes] == ["fc.bias"]
    assert len(group.changes) == 3 and [each.name for each in group.notable] == ["linear"]


def test_errors_that_went_come_before_what_fell_back():
    old = f.with_unequal_pair(scale=2)
    difference = tgv.diff(old, f.exported(f.one(f.dense())))
    assert difference.headline.startswith("1 error fixed · ")
    assert str(difference).index("inconsistent-encoding") < str(difference).index("precision")


def test_every_format_leads_with_the_verdict():
    files = tgv.write_diff(fewer_bits(), title="Try *four* bits")
    lines = files["md"].read_text(encoding="utf-8").splitlines()
    assert lines[0] == r"## Try \*four\* bits" and lines[2].startswith("**Worse: SQNR")
    assert " ".join(svg_text(files["svg"])).startswith("Try *four* bits Worse: SQNR")
    rows = list(openpyxl.load_workbook(files["xlsx"])["Summary"].values)
    assert [row[0] for row in rows[:2]] == ["Try *four* bits", fewer_bits().headline]
    figures = {row[0]: row[1:3] for row in rows if row}
    assert figures["SQNR, dB"] == pytest.approx([sqnr(with_bits(8)), sqnr(with_bits(4))], abs=0.01)
    assert figures["packed bytes"] == (384, 288)


def test_focus_leaves_out_the_other_changes():
    files = tgv.write_diff(fewer_bits(), focus="b")
    book = openpyxl.load_workbook(files["xlsx"])
    assert [row[:2] for row in book["Encodings"].values][1:2] == [("b", "b.weight")]
    markdown = files["md"].read_text(encoding="utf-8")
    assert "b.weight" in markdown and "a.weight" not in markdown and "Worse: " in markdown


def test_it_pickles_and_shows_in_a_notebook():
    assert str(pickle.loads(pickle.dumps(fewer_bits()))) == str(fewer_bits())
    assert "Worse: SQNR" in fewer_bits()._repr_html_()


@pytest.mark.parametrize("function", [tgv.check, functools.partial(tgv.diff, "unread.json")])
def test_a_reference_without_inputs_is_refused(function):
    with pytest.raises(tgv.TorchGraphvizError, match="Pass inputs="):
        function("unread.json", reference=reference())


def run(*arguments):
    return CliRunner().invoke(main, list(arguments))


def test_the_command_line():
    for name, program in (("old", with_bits(8)), ("new", with_bits(4)), ("float", reference())):
        torch.export.save(program, f"{name}.pt2")
    np.savez("x.npz", X.numpy())
    arguments = "diff", "old.pt2", "new.pt2", "--reference", "float.pt2"
    assert run(*arguments).exit_code == 2
    result = run(*arguments, "--inputs", "x.npz", "--json", "-o", "diff.md")
    printed = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, printed["verdict"]["outcome"]) == (1, "worse")
    assert printed["verdict"]["metrics"][0]["new"] == pytest.approx(sqnr(with_bits(4)), abs=0.01)
    assert Path("diff.md").read_text(encoding="utf-8").startswith("## old.pt2 → new.pt2")
    assert "random data" in run(*arguments, "--random", "--metric", "kl").stdout


def test_check_with_inputs_finds_what_only_data_shows():
    torch.export.save(with_bits(8), "model.pt2")
    np.savez("x.npz", 20 * X.numpy())
    assert "clipping" not in {finding.rule for finding in tgv.check("model.pt2")}
    found = tgv.check("model.pt2", inputs=(20 * X,), reference=reference())
    assert ("clipping", "x") in {(finding.rule, finding.name) for finding in found}
    assert "clipping" in run("check", "model.pt2", "--inputs", "x.npz").stdout


def test_a_change_says_in_which_modules_it_is():
    def widened(*modules):
        layers = nn.Sequential(*(f.one(f.dense(seed=n)) for n in range(6)))
        model = Fn(lambda m, x: m.head(m.layers(x)), layers=layers, head=f.dense())
        plan = tgv.Plan({"module": module, "action": "int16"} for module in modules)
        return quantized(model, (X,), plan.apply(qnn_quantizer()))

    difference = tgv.diff(widened(), widened("layers.{0,4}", "head"))
    layers, work = difference.costs
    assert layers == "3 layers went from W8A8 to W8A16: `layers.{0,4}.fc` and `head`."
    assert work.startswith("The multiply-adds now run 57% in W8A8 (was 100%) and 43% in W8A16")
    markdown = tgv.write_diff(difference, "diff.md")["md"].read_text(encoding="utf-8")
    bullets = re.findall("(?m)^- (.*)", markdown)
    assert bullets[:2] == [layers, work]
    assert all(" in `" in line or "the top-level" in line for line in bullets[2:])
    # The layers before them now give their results in two widths.
    assert any("`layers.{0,3-5}.fc`" in line and "both" in line for line in bullets)
