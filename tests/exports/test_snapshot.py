"""A snapshot holds all of a graph but its weights."""

import difflib
import json
import math
from pathlib import Path

import pytest
import recipes
import saved
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export import export

import torchgraphviz as tgv
from torchgraphviz.checks import run_checks

qd = torch.ops.quantized_decomposed


def per_channel(scales, zero_points=None):
    def run(m, x):
        return x @ qd.dequantize_per_channel(m.w, m.s, m.z, 1, -127, 127, torch.int8)

    zero_points = torch.zeros(len(scales), dtype=torch.long) if zero_points is None else zero_points
    weight = torch.ones(1, len(scales), dtype=torch.int8)
    return tgv.read(export(recipes.Fn(run, w=weight, s=scales, z=zero_points), (torch.ones(1, 1),)))


def encoding_of(graph, name="w"):
    return next(tensor for tensor in graph.tensors if tensor.name == name).encodings[0]


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_round_trip(recipe):
    live = tgv.read(recipes.built(recipe))
    stored = tgv.read(path := saved.snapshot(live))
    assert saved.every_field(stored) == saved.every_field(live)
    assert run_checks(stored) == run_checks(live)
    assert saved.snapshot(stored, "again.json").read_bytes() == path.read_bytes()
    assert all(op.family == op.spec.family for op in (*live.ops, *stored.ops))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_scales_come_back_exactly_in_strict_json(dtype):
    torch.manual_seed(0)
    odd = torch.tensor([math.inf, -math.inf, 0, -1, 1e-45, 7.038531e-26, math.nan], dtype=dtype)
    scales = torch.cat([torch.rand(500, dtype=dtype), odd])
    path = saved.snapshot(per_channel(scales, torch.arange(507)))
    json.loads(path.read_text(), parse_constant=pytest.fail)
    found = encoding_of(tgv.read(path))
    assert found.scales[:-1].tolist() == scales[:-1].tolist() and math.isnan(found.scales[-1])
    assert found.zero_points.tolist() == list(range(507))


def test_very_many_scales_are_kept_as_a_digest():
    scales = torch.linspace(1, 2, 262_145)
    path = saved.snapshot(live := per_channel(scales))
    found = encoding_of(tgv.read(path))
    assert path.stat().st_size < 10_000
    assert found.scales is None and found == encoding_of(live)
    assert (found.summary.count, found.summary.scale_min, found.summary.scale_max) == (
        262_145,
        1,
        2,
    )
    scales[1000] += 0.001
    assert found != encoding_of(per_channel(scales))


def test_a_new_op_changes_only_the_lines_around_it():
    def lines(first):
        layers = nn.Sequential(first, *(nn.Linear(4, 4) for _ in range(20)))
        return saved.snapshot(tgv.read(export(layers, (torch.ones(4),)))).read_text().splitlines()

    torch.manual_seed(0)
    old = lines(nn.Identity())
    torch.manual_seed(0)
    changes = [line[0] for line in difflib.ndiff(old, lines(nn.Tanh()))]
    assert changes.count("-") <= 2 and changes.count("+") <= 5


def test_no_absolute_paths():
    text = saved.snapshot(tgv.read(recipes.built("float_ep"))).read_text()
    assert "recipes.py" in text and str(Path(recipes.__file__).parent) not in text
