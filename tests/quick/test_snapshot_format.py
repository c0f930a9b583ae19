"""The snapshot format: its versions, what is judged again on reading, and damage."""

import json
import math
from pathlib import Path

import committed
import pytest
import saved
from msgspec.structs import replace

import torchgraphviz as tgv
from torchgraphviz.errors import ReadError
from torchgraphviz.ir.graph import Arena, MemoryPlan, Part, Slot

VERSION_1 = committed.SMALL_SNAPSHOT


def encoding_of(graph, name="w"):
    return next(tensor for tensor in graph.tensors if tensor.name == name).encodings[0]


def edited(path, edit):
    edit(document := json.loads(path.read_text()))
    Path("edited.json").write_text(json.dumps(document))
    return Path("edited.json")


def test_version_1_keeps_opening():
    """Never write this file again: it stands for the baselines that users have committed."""
    graph = tgv.read(VERSION_1, sizes={"batch": 3})
    tensors = {tensor.name: tensor for tensor in graph.tensors}
    assert (tensors["x"].id, tensors["x"].shape) == ("%6", (3, 2))
    assert tensors["x"].encodings[0].scales.tolist() == [0.1]
    assert tensors["x"].encodings[0].zero_points.tolist() == [-3]
    assert encoding_of(graph).scales.tolist() == [0.5, math.inf]
    assert encoding_of(graph).zero_points.tolist() == [0, 2]
    assert (tensors["w"].stats.low, tensors["w"].stats.high) == (-7, 9)
    blocks = encoding_of(graph, "table")
    assert (blocks.scales, blocks.block, blocks.summary.count) == (None, (1, 2), 9000)
    assert [scope.kind for scope in graph.scopes] == ["method", "branch", "branch"]
    assert any(finding.name == "w" for finding in graph.record.findings)
    assert tgv.draw_graph(graph).files["svg"].exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_opens_after_an_editor_or_git(encoding):
    text = VERSION_1.read_text("ascii")
    Path("edited.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    Path("sorted.json").write_text(json.dumps(dict(sorted(json.loads(text).items())), indent=4))
    assert tgv.read("edited.json") == tgv.read("sorted.json") == tgv.read(VERSION_1)


@pytest.mark.parametrize("name", committed.SNAPSHOTS)
def test_version_1_becomes_the_latest_without_loss(name):
    old = tgv.read(committed.snapshot(name))
    new = tgv.read(path := saved.snapshot(old))
    assert json.loads(path.read_text())["version"] == 4
    assert saved.every_field(new) == saved.every_field(old)
    assert tgv.check(new) == tgv.check(old)


def test_the_fields_of_version_2_come_back():
    graph = tgv.read(committed.snapshot("xnnpack_manager"))
    method, delegate = graph.scopes
    first, *tensors = graph.tensors
    told = {"lineage": ("conv2d", "conv"), "debug_handle": 0, "fallback_reason": "no kernel"}
    graph = replace(
        graph,
        ops=tuple(replace(op, **told) for op in graph.ops),
        tensors=(replace(first, dim_order=(0, 2, 3, 1)), *tensors),
        scopes=(method, replace(delegate, size=640, compile_specs=(("soc", "SM8650"),))),
        parts=(Part("m.pte", "weights", 108, tensors=(first.id,)), Part("m.pte", "padding", 20)),
        memory=MemoryPlan(
            (Arena("forward", 1, 512),), (Slot(first.id, "forward", 1, 0, 96, 0, 2),)
        ),
    )
    assert saved.every_field(tgv.read(saved.snapshot(graph))) == saved.every_field(graph)


@pytest.mark.parametrize("name", ["pt2e_per_channel_ep", "unequal_pair_ep", "float_ep"])
def test_stored_judgements_are_made_again(name):
    def misjudge(document):
        for op in document["ops"]:
            op["kind"] = "something_else"
            if op["role"] in ("compute", "layout"):
                op["role"] = "layout" if op["role"] == "compute" else "compute"
                op["precision"] = "float" if op["precision"] == "quantized" else "quantized"

    def judgements(path):
        return [(op.name, op.kind, op.role, op.precision, op.spec) for op in tgv.read(path).ops]

    model, baseline = committed.ARCHIVES[name], edited(committed.snapshot(name), misjudge)
    assert judgements(baseline) == judgements(model)
    assert not tgv.diff(baseline, model)


@pytest.mark.parametrize("revision", [None, 0], ids=["new", "revised"])
def test_a_rule_newer_than_the_snapshot_says_so_and_is_no_difference(revision):
    def before_the_rule(document):
        document["findings"] = [f for f in document["findings"] if f["rule"] != "bias-overflow"]
        document["rules"]["bias-overflow"] = revision
        if revision is None:
            del document["rules"]["bias-overflow"]

    model = committed.ARCHIVES["dead_channel_ep"]
    assert "bias-overflow" in [finding.rule for finding in tgv.check(model)]
    baseline = edited(saved.snapshot(tgv.read(model)), before_the_rule)
    assert any(
        f.rule == "bias-overflow" or (f.rule == "not-checked" and "bias-overflow" in f.message)
        for f in tgv.check(baseline)
    )
    difference = tgv.diff(baseline, model)
    assert not difference and "bias-overflow" in " ".join(difference.not_compared)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 5', "version 5.*Upgrade"),
        ('"qmin": -128', '"qmin": "low"', r"got `str` - at `..tensors\[6\].encodings\[0\].qmin"),
        ('"qmin": -128', '"q_min": -128', "unknown field `q_min`"),
        ('"scales": [0.1]', '"scales": []', r"length >= 1 - at `..tensors\[6\]"),
        ('"scales": [0.1]', '"scales": [0.1, 0.2]', "per-tensor encoding has several"),
        ('"tensor": "x"', '"tensor": "y"', "'y' is not the key of a tensor"),
        ('"encoding": 0', '"encoding": 5', "reads encoding 5"),
        ('{"tensor": "x"}', '{"tensor": "matmul"}', "read their own results"),
        ('"nodes": [', '"nodes": [\n  "more",', "for each of its nodes"),
        ('"nodes": [', '"nodes": [\n  "x",', "repeats 'x'"),
        ('"nodes": [', '"nodes": [\n<<<<<<< HEAD', "merge conflict"),
        ('"batch", 2]', '"batch +", 2]', "size expression"),
    ],
)
def test_damage_is_located(old, new, message):
    text = VERSION_1.read_text()
    assert old in text
    Path("edited.json").write_text(text.replace(old, new))
    with pytest.raises(ReadError, match=message) as raised:
        tgv.read("edited.json")
    assert "edited.json" in str(raised.value)
