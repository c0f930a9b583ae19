"""Every snapshot that a release wrote opens whole, and equals its unchanged model."""

import json

import committed
import numpy as np
import pytest

import torchgraphviz as tgv


def written_numbers(encoding):
    """The scales and zero points of a record, read as docs/files.md describes them."""
    if "scales" not in encoding:
        return None
    scales = np.array(encoding["scales"], "float32" if encoding.get("float32") else "float64")
    zero_points = encoding.get("zero_points") or [encoding["zero_point"]] * len(scales)
    return scales.tolist(), zero_points


def read_numbers(encoding):
    if encoding.scales is None:
        return None
    return encoding.scales.tolist(), encoding.zero_points.tolist()


@pytest.mark.parametrize(("name", "version"), committed.EVERY_SNAPSHOT)
def test_it_opens_whole(name, version):
    written = json.loads(committed.BY_VERSION[version][name])
    graph = tgv.read(committed.snapshot(name, version))
    assert written["version"] == version
    assert [part.bytes for part in graph.parts] == [p["bytes"] for p in written.get("parts", [])]
    assert [op.target for op in graph.ops] == [op["target"] for op in written["ops"]]
    assert [(s.name, s.kind) for s in graph.scopes] == [
        (scope["name"], scope["kind"]) for scope in written["scopes"]
    ]
    assert [out.name for out in graph.outputs] == [out["name"] for out in written["outputs"]]
    for tensor, record in zip(graph.tensors, written["tensors"], strict=True):
        assert (tensor.name, tensor.dtype) == (record["name"], record.get("dtype"))
        assert list(tensor.shape or ()) == record.get("shape", [])
        np.testing.assert_equal(
            [(each.scheme, read_numbers(each)) for each in tensor.encodings],
            [(each["scheme"], written_numbers(each)) for each in record.get("encodings", [])],
        )


def test_they_cover_delegates_loops_and_mismatches():
    def read(name):
        return tgv.read(committed.snapshot(name))

    assert [scope.kind for scope in read("partly_delegated_manager").scopes].count("delegate") == 2
    assert [scope.kind for scope in read("while_loop_ep").scopes].count("loop") == 2
    assert [op.role for op in read("unequal_pair_ep").ops].count("mismatch") == 1


@pytest.mark.parametrize("name", committed.ARCHIVES)
def test_it_does_not_differ_from_its_archive(name):
    baseline, model = committed.snapshot(name), committed.ARCHIVES[name]
    for old, new in ((baseline, model), (model, baseline)):
        difference = tgv.diff(old, new, tolerance=0)
        assert not difference, str(difference)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("unequal_pair_ep", "inconsistent-encoding"),
        ("nan_scale_ep", "invalid-scale"),
        ("dead_channel_ep", "bias-overflow"),
        ("starved_channels_ep", "starved-channels"),
    ],
)
def test_a_fault_is_still_found_without_the_weights(name, rule):
    assert rule in [finding.rule for finding in tgv.check(committed.snapshot(name))]


def test_torch_is_out_of_reach():
    with pytest.raises(ImportError):
        import torch  # noqa: F401
