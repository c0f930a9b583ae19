"""Running changes nothing of the caller's, and nothing of the caller's changes a run."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge
from interpreted import IMAGES, float_cnn, quantized_cnn, requantized
from recipes import Fn
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import export

import torchgraphviz as tgv

X, INDICES = torch.randn(4, 8), torch.tensor([[1, 2]])


def weight(*shape):
    return nn.Parameter(torch.randn(shape) * 3, requires_grad=False)


@torch.library.custom_op("isolation::decay", mutates_args=())
def decay(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Its schema does not tell the truth."""
    w.numpy()[:] /= 2
    return x + w


decay.register_fake(lambda x, w: torch.empty_like(x))


def renormed_embedding():
    model = nn.Embedding(5, 8, max_norm=0.5)
    return model, export(model, (INDICES,)), INDICES


def clipped_through_a_view():
    def run(m, x):
        m.w.detach().t()[:2].clamp_(-1, 1)
        return requantized(x @ m.w, 0.1)

    return (model := Fn(run, w=weight(8, 8))), export(model, (X,)), X


def statistics_held_as_parameters():
    def run(m, x):
        return requantized(nn.functional.batch_norm(x, m.mean, m.var, training=True), 0.1)

    return (model := Fn(run, mean=weight(8), var=weight(8))), export(model, (X,)), X


def written_by_a_custom_op():
    model = Fn(lambda m, x: requantized(decay(x, m.w), 0.1), w=weight(8))
    return model, export(model, (X,)), X


def traced_python():
    class Renormed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = weight(5, 8)

        def forward(self, x):
            return nn.functional.embedding(x, self.table, max_norm=0.5)

    return (model := Renormed()), torch.fx.symbolic_trace(model), INDICES


def written_as_an_out_argument():
    def run(m, x):
        torch.mul(x[0], 2, out=m.w.detach())
        return requantized(x + m.w, 0.1)

    return (model := Fn(run, w=weight(8))), export(model, (X,)), X


@pytest.mark.parametrize(
    "case",
    [
        *(renormed_embedding, clipped_through_a_view, statistics_held_as_parameters),
        *(written_by_a_custom_op, traced_python, written_as_an_out_argument),
    ],
)
def test_weights_that_the_model_writes_to_are_left_alone(case):
    model, program, x = case()
    before = copy.deepcopy(model.state_dict())
    tgv.measure(program, [x, x], reference=program)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    tgv.blame(program, [x, x], reference=program)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_an_extracted_part_has_its_own_copy_of_what_it_writes_to():
    model, program, x = clipped_through_a_view()
    before = model.w.clone()
    tgv.extract(program, "matmul").module()(x)
    assert torch.equal(model.w, before)


def test_blame_leaves_no_gradients_behind():
    program = quantized_cnn()
    x = IMAGES[0][0].clone().requires_grad_()
    tgv.blame(program, (x,), top=1)
    assert x.grad is None and all(each.grad is None for each in program.parameters())


def test_threads_share_neither_random_numbers_nor_their_state():
    def noisy(m, x):
        for _ in range(20):
            x = nn.functional.dropout(x, 0.1) + torch.rand_like(x)
        return requantized(x, 0.5)

    program, before = export(Fn(noisy), (X,)), torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: tgv.measure(program, [X] * 20), range(4)))
    assert torch.equal(torch.get_rng_state(), before)
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize(
    "mode",
    [
        FakeTensorMode,
        lambda: torch.device("meta"),
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
    ],
    ids=["fake", "meta", "inference", "autocast"],
)
def test_the_callers_mode_makes_no_difference(mode):
    program, reference = quantized_cnn(), float_cnn()

    def results():
        part = tgv.extract(program, "relu")
        measured = tgv.measure(program, IMAGES[0], reference=reference)
        return part, measured, tgv.blame(program, IMAGES[0], top=1)

    with mode():
        part, *found = results()
    expected_part, *expected = results()
    assert found == expected
    assert torch.equal(part.module()(*IMAGES[0]), expected_part.module()(*IMAGES[0]))


def test_a_process_with_no_stderr(monkeypatch):
    program = quantized_cnn()
    monkeypatch.setattr(sys, "stderr", None)
    assert tgv.measure(program, IMAGES, progress=True).batches == 3
    assert tgv.blame(program, IMAGES[0], top=1).is_complete
    assert tgv.extract(program, "relu").module()(*IMAGES[0]).shape == (1, 16, 16, 16)


def test_a_file_with_fake_weights_is_refused():
    with FakeTensorMode():
        program = export(nn.Linear(8, 4), (torch.randn(4, 8),))
    torch.export.save(program, "fake.pt2")
    for job in (lambda: tgv.measure("fake.pt2", (X,)), lambda: tgv.extract("fake.pt2", "linear")):
        with pytest.raises(tgv.TorchGraphvizError, match="weight has no data"):
            job()


def test_the_runtime_imports_nothing_from_the_shared_temporary_folder():
    """`PYTHONPATH=$PWD:$PYTHONPATH` leaves an empty entry, which means the current folder."""
    program = export(Fn(lambda m, x: x.sin()), (X,))
    torch.export.save(program, "model.pt2")
    Path("model.pte").write_bytes(to_edge(program).to_executorch().buffer)
    Path("shared").mkdir()
    Path("shared/inspect.py").write_text("raise SystemExit('a stray module was run')")
    added = {"TMPDIR": str(Path("shared").absolute()), "PYTHONPATH": os.pathsep}
    command = [sys.executable, "-m", "torchgraphviz", "verify", "model.pte", "model.pt2"]
    done = subprocess.run(command, env=os.environ | added, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
