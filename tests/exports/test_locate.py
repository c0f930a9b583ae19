"""`locate`, with real lowerings on the real runtime."""

import copy
import os
import pickle
import signal
import time
from functools import reduce
from pathlib import Path

import models
import openpyxl
import pytest
import torch
from evidence import svg_text
from spoiling import refusing, spoiling
from tiny import Net
from torch import nn
from torch.export import export

import torchgraphviz as tgv
from torchgraphviz.errors import OptionError

aten = torch.ops.aten
lower = models.lower_to_xnnpack
pytestmark = pytest.mark.xdist_group("locate")


@pytest.fixture(scope="module")
def cnn():
    return models.quantize_pt2e(*models.small_cnn())


def chain():
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8)
    return export(nn.Sequential(*layers), (torch.randn(4, 8),))


def kinds(program):
    return [op.kind for op in tgv.read(program).ops if op.role == "compute"]


def test_a_healthy_backend_agrees_and_the_program_is_unchanged(cnn):
    before = str(cnn)
    found = tgv.locate(cnn, lower)
    assert (found.outcome, found.reproducer, str(cnn)) == ("agrees", None, before)
    assert {"stem", "block.conv1", "block.conv2", "head"} < {op.module for op in found.ops}


def test_a_spoiled_op_is_first_and_shows_in_every_file(cnn):
    spoiled = spoiling(lower, "block.conv2", aten.conv2d.default)
    found = tgv.locate(cnn, spoiled)
    assert [op.module for op in found.ops if op.differs] == ["block.conv2"]
    # A result that is 0.8 times the right one has an SQNR of 20 log10(5).
    assert (found.outcome, found.ops[0].sqnr_db) == ("differs", pytest.approx(14, abs=0.5))
    assert "holds their weights" in str(found)
    reproducer = pickle.loads(pickle.dumps(found)).reproducer
    assert (kinds(reproducer), tgv.locate(reproducer, spoiled).outcome) == (["conv2d"], "differs")

    report = tgv.draw_graph(cnn, formats=["svg", "md", "xlsx"], measurement=found)
    assert found.ops[0].figures in " ".join(svg_text(report.files["svg"]))
    assert found.ops[0].figures in report.files["md"].read_text()
    rows = list(openpyxl.load_workbook(report.files["xlsx"])["Backend"].values)
    assert dict(zip(*rows[:2], strict=True))["module"] == "block.conv2"
    with pytest.raises(OptionError, match="another program"):
        tgv.draw_graph(chain(), measurement=found)


def test_a_lowering_that_raises_is_shrunk_to_the_same_failure():
    # Without the first layer it fails too, but otherwise.
    def fails(program):
        if "linear" not in kinds(program):
            raise ValueError("nothing to delegate")
        return refusing(lower, aten.sigmoid.default)(program)

    found = tgv.locate(chain(), fails)
    assert (found.outcome, "no kernel for aten.sigmoid" in found.error) == ("fails", True)
    assert sorted(kinds(found.reproducer)) == ["linear", "sigmoid"]


def test_a_fault_that_needs_two_ops_is_shrunk_to_them():
    def fuses_wrongly(program):
        tanhs = program.graph.find_nodes(op="call_function", target=aten.tanh.default)
        is_fused = any(u.target == aten.linear.default for node in tanhs for u in node.users)
        return (spoiling(lower, "2", aten.linear.default) if is_fused else lower)(program)

    found = tgv.locate(chain(), fuses_wrongly)
    assert (found.outcome, any(op.differs for op in found.ops)) == ("differs", False)
    assert kinds(found.reproducer) == ["tanh", "linear"]


def test_two_ops_far_apart_are_found_without_lowering_anything_twice():
    names = "sin cos tanh exp neg abs relu sigmoid floor ceil round atan erf sinh cosh asinh"
    ops = [getattr(torch, name) for name in names.split()]
    program = export(Net(lambda m, x: reduce(lambda y, op: op(y), ops, x)), (torch.randn(2, 8),))
    log = Path("lowered.txt").absolute()

    def fails(program):
        with log.open("a") as file:  # It runs in another process.
            print(*kinds(program), file=file)
        raise ValueError("clash" if {"tanh", "erf"} <= set(kinds(program)) else "another matter")

    assert kinds(tgv.locate(program, fails).reproducer) == ["tanh", "erf"]
    lowered = log.read_text().splitlines()
    assert len(set(lowered)) == len(lowered) <= len(ops) + 1


def test_a_file_that_does_not_load_is_shrunk():
    program = export(Net(lambda m, x: x.sin().sort(-1).values.cos()), (torch.randn(2, 8),))
    found = tgv.locate(program, lower)
    assert (found.outcome, "aten::sort" in found.error) == ("fails", True)
    assert kinds(found.reproducer) == ["sort"]


def test_a_crash_in_the_compiler_leaves_the_caller_alive():
    def crashes(program):
        if "tanh" in kinds(program):
            os.kill(os.getpid(), signal.SIGSEGV)
        return lower(program)

    found = tgv.locate(chain(), crashes)
    assert (found.outcome, "Segmentation fault" in found.error) == ("fails", True)
    assert kinds(found.reproducer) == ["tanh"]


@pytest.mark.parametrize("stop", ["time ran out", "interrupted"])
def test_stopping_gives_the_best_so_far(stop):
    caller = os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def hangs_on_a_part(program):
        if len(kinds(program)) == 5:
            raise ValueError("too deep")
        if stop == "interrupted":
            os.kill(caller, signal.SIGINT)
        time.sleep(30)

    found = tgv.locate(chain(), hangs_on_a_part, time_limit=6 if "time" in stop else None)
    assert (found.outcome, len(kinds(found.reproducer)), stop in str(found)) == ("fails", 5, True)


def test_the_runtimes_half_precision_layer_norm_is_found_among_six_layers():
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 8)
    model = nn.Sequential(*layers, nn.Linear(8, 8)).half()
    found = tgv.locate(export(model, ((torch.randn(2, 64) * 200).half(),)), lower)
    assert [op.module for op in found.ops if op.differs] == ["3"]
    assert kinds(found.reproducer) == ["layer_norm"]


def test_what_cannot_run_here_is_inconclusive():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    found = tgv.locate(
        chain(), lambda each: to_edge_transform_and_lower(each, partitioner=[VulkanPartitioner()])
    )
    assert (found.outcome, "cannot run on this computer" in str(found)) == ("inconclusive", True)


def test_bad_arguments():
    for arguments, options, said in [
        ((chain(), "xnnpack"), {}, "lower must be a function"),
        ((chain(), lower), {"time_limit": 0}, "positive number"),
        ((chain(), copy.deepcopy), {}, "lower must return"),
        ((lower(chain()), lower), {}, "lowered already"),
    ]:
        with pytest.raises(OptionError, match=said):
            tgv.locate(*arguments, **options)


def test_a_result_that_lies_transposed_is_cut_like_any_other():
    """Whisper adds its positions to a transposed tensor, and the sum keeps those strides."""

    def run(m, x):
        y = torch.nn.functional.dropout(x.permute(0, 2, 1) + m.positions, training=False).sin()
        return y.cos().permute(0, 2, 1).view(-1).exp()

    program = export(Net(run, positions=torch.randn(6, 4)), (torch.randn(1, 4, 6),))
    found = tgv.locate(program, models.lower_to_xnnpack)
    assert (found.outcome, found.notes) == ("agrees", ())
    assert sorted(op.name for op in found.ops) == ["add", "cos", "exp", "sin"]
