"""transformers' architectures each get a picture that fits a PR.

Lowering is slow, so only a few are lowered here. benchmarks/pictures.py lowers them all.
"""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import architectures
import models
import mutants
import pytest
import torch
import transformers
from drawings import assert_every_form_is_sound, assert_fits
from torch import nn

import torchgraphviz as tgv
from torchgraphviz.view.levels import levels_of

# The blocks of each stack, as the configs state them.
LOWERED = {
    "albert": [4],
    "convnext": [9],
    "qwen3": [4],
    "resnet": [9],
    "t5": [3, 3],
}


def lowered(program):
    Path("model.pte").write_bytes(models.lower_to_xnnpack(program).to_executorch().buffer)
    return tgv.read("model.pte")


def stacks(picture):
    found = (re.fullmatch(r"(\d+) like blocks|[A-Z]\w+ × (\d+)", line) for line in picture.text)
    return [int(each[1] or each[2]) for each in found if each]


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_an_architecture(name):
    program = architectures.quantized(*architectures.built(name))
    graphs = [tgv.read(program), *([lowered(program)] if name in LOWERED else [])]
    for graph in graphs:
        picture = assert_fits(graph, tallest=2600)
        assert_every_form_is_sound(graph, seed=name)
        assert not {"dropout", "to", "alias", "view", "arange", "ops"} & set(picture.titles)
        if name in LOWERED:
            assert stacks(picture) == LOWERED[name]
            assert not any(re.match(r"\d+ layers ", line) for line in picture.text)
        if name in ("qwen3", "t5", "whisper") and graph.stage == "program":
            ends = {title.rpartition(".")[2].removesuffix("_proj") for title in picture.titles}
            assert {"q", "k", "v"} <= ends


def test_whisper_with_two_methods():
    graph = lowered(architectures.whisper_methods())
    picture = assert_fits(graph, tallest=2600)
    assert {"encode", "decode"} <= set(picture.text)
    assert stacks(picture) == [3, 3]
    assert_every_form_is_sound(graph)


def page_levels(model):
    program = torch.export.export(model.eval(), (torch.rand(1, 3, 64, 64),), {"return_dict": False})
    return levels_of(tgv.read(program))


def assert_no_circle(levels):
    for level in levels:
        order = TopologicalSorter()
        for edge in level.picture.edges:
            order.add(edge.target, edge.source)
        order.prepare()  # It raises an error for a circle.


def repeat_lengths(levels):
    return [len(level.group.children) for level in levels if level.group.kind == "repeat"]


@pytest.mark.parametrize("name", ["SwiftFormer", "PvtV2", "Segformer", "FocalNet"])
def test_the_page_takes_no_layer_between_stages_for_a_block(name):
    """A card for all such layers would both feed and read the stages, which makes a circle."""
    depths = [3, 4, 3, 5]
    config = getattr(transformers, f"{name}Config")(depths=depths)
    levels = page_levels(getattr(transformers, f"{name}Model")(config))
    assert_no_circle(levels)
    assert repeat_lengths(levels) == depths


def test_the_page_keeps_apart_the_blocks_before_and_after_a_module_of_like_blocks():
    def blocks(count):
        return [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(count)]

    model = nn.Sequential(*blocks(3), nn.Sequential(*blocks(2)), *blocks(4))
    levels = levels_of(tgv.read(torch.export.export(model, (torch.rand(1, 4, 8, 8),))))
    assert_no_circle(levels)
    assert repeat_lengths(levels) == [3, 4]


def test_the_page_counts_a_block_that_follows_a_long_stretch_of_other_layers():
    model = transformers.MobileViTModel(transformers.MobileViTConfig())
    expected = [len(stage.transformer.layer) for stage in model.encoder.layer[-2:]]
    titles = [level.group.title for level in page_levels(model) if level.group.kind == "repeat"]
    assert titles[-2:] == [f"MobileViTTransformerLayer × {count}" for count in expected]


SHALLOW = {"bloom": {"n_layer": 2}, "swin": {"depths": [2, 1], "num_heads": [1, 2]}}


@pytest.mark.parametrize("name", SHALLOW)
def test_verify_passes_an_architecture_and_fails_another_op(name):
    """Both have ops that split into ones like their neighbours."""
    counts = mutants.trial([mutants.architecture(name, **SHALLOW[name])], ["op"])
    outcomes = {key for key in counts if key[1] and "named" not in key[2]}
    assert outcomes == {("twin", True, "passed"), ("op", True, "failed")}
