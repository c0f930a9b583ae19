"""`verify` and `diff` on the sample inputs of torch's own op tests.

No verdict of ours is the truth here. ExecuTorch's runtime says whether a file is healthy, and eager
torch whether two samples of an op are two functions.
"""

import copy
import faulthandler
import itertools
import multiprocessing
import os
import random
import typing
from collections import Counter
from pathlib import Path

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torchgraphviz as tgv

DTYPES = (torch.float32, torch.float16)
BACKENDS = {"portable": list, "XNNPACK": lambda: [XnnpackPartitioner()]}
# Between these, rounding or a fault may be the cause, so either verdict is accepted.
HEALTHY_DB = {torch.float32: 70, torch.float16: 40}
BROKEN_DB = 20
_MOST_SAMPLES_SEEN = 60


class Call(nn.Module):
    """An op with the literal arguments of one sample. Its tensors are the inputs."""

    def __init__(self, op, sample):
        super().__init__()
        self.function = op.get_op()
        self.leaves, self.nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    @property
    def tensors(self):
        """A few samples are views, and their op reads the memory around them. No file could."""
        return tuple(leaf.clone() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors):
        remaining = list(tensors)
        leaves = [remaining.pop(0) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        return self.function(first, *args, **kwargs)


class Case(typing.NamedTuple):
    name: str
    dtype: torch.dtype
    program: torch.export.ExportedProgram
    inputs: tuple
    outputs: list
    other: torch.export.ExportedProgram | None
    """The arguments of another sample on the same tensors, if those give other results."""


def eager(call, inputs):
    results = pytree.tree_leaves(call(*copy.deepcopy(inputs)))
    return [torch.as_tensor(result).detach() for result in results]


def decibels(wanted, given):
    """Of the worst output. Another shape, dtype or integer is as far off as can be."""
    if [(x.shape, x.dtype) for x in wanted] != [(x.shape, x.dtype) for x in given]:
        return -torch.inf
    worst = torch.inf
    for first, second in zip(wanted, given, strict=True):
        is_equal = (first == second) | (first.isnan() & second.isnan())
        if is_equal.all():
            continue
        if not (first.is_floating_point() or first.is_complex()):
            return -torch.inf
        first, second = first.cdouble(), second.cdouble()
        signal = first[first.isfinite()].abs().square().sum()
        noise = (first - second)[~is_equal].abs().square().sum()
        worst = min(worst, float((10 * torch.log10(signal / noise)).nan_to_num(-torch.inf)))
    return worst


def exported(call, inputs):
    """None if torch cannot export it, or if it has no one right result."""
    try:
        program = torch.export.export(call, copy.deepcopy(inputs))
    except Exception:  # Export refuses many samples, each in its own way.
        return None
    tags = {tag for node in program.graph.nodes for tag in getattr(node.target, "tags", ())}
    is_drawn = torch.Tag.nondeterministic_seeded in tags and "attention" not in str(program.graph)
    return None if is_drawn or "aten.empty" in str(program.graph) else program


def other_function(call, others, outputs):
    for other in others:
        if len(other.tensors) == len(call.tensors):
            try:
                results = eager(other, call.tensors)
            except Exception:  # Its arguments do not fit these tensors.
                continue
            # Another shape is easy to see, so only a pair of equal shapes is worth having.
            has_shapes = [x.shape for x in results] == [x.shape for x in outputs]
            if has_shapes and decibels(outputs, results) < BROKEN_DB:
                return exported(other, call.tensors)
    return None


def cases(op, dtype, count):
    """Up to `count` samples of an op, drawn by its name."""
    if not op.supports_dtype(dtype, "cpu") or "empty" in op.name:
        return
    samples = itertools.islice(op.sample_inputs("cpu", dtype), _MOST_SAMPLES_SEEN)
    calls = list(enumerate(Call(op, sample) for sample in samples))
    random.Random(f"{op.full_name} {dtype}").shuffle(calls)
    for number, call in calls[:count]:
        try:
            outputs = eager(call, call.tensors)
        except Exception:  # A few samples are meant to raise.
            continue
        if any(tensor.layout != torch.strided for tensor in (*call.tensors, *outputs)):
            continue  # ExecuTorch has no sparse tensors.
        if program := exported(call, call.tensors):
            other = other_function(call, (other for _, other in calls), outputs)
            name = f"{op.full_name}-{str(dtype).removeprefix('torch.')}-{number}"
            yield Case(name, dtype, program, call.tensors, outputs, other)


def lowered(case, backend, folder):
    """None if it does not lower. A folder that was filled before saves the time."""
    path = Path(folder, f"{case.name}-{backend}.pte")
    if not path.exists():
        try:
            program, partitioners = copy.deepcopy(case.program), BACKENDS[backend]()
            edge = exir.to_edge_transform_and_lower(program, partitioner=partitioners)
            path.write_bytes(edge.to_executorch().buffer)
        except Exception:  # ExecuTorch refuses many ops, each in its own way.
            path.write_bytes(b"")
    return path if path.stat().st_size else None


def health(path, case):
    """`healthy`, `broken` or `unclear`. The runtime gets a process that it may crash."""
    forking = multiprocessing.get_context("fork")
    found = forking.Value("d", -torch.inf)

    def run():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        program = Runtime.get().load_program(path)
        method = program.load_method("forward")
        given = method.execute(copy.deepcopy(case.program.example_inputs[0]))
        # Inputs that the op writes to come before its own results.
        given = given[len(given) - len(case.outputs) :]
        found.value = decibels(case.outputs, [torch.as_tensor(value) for value in given])

    child = forking.Process(target=run)
    child.start()
    child.join()
    if found.value >= HEALTHY_DB[case.dtype]:
        return "healthy"
    return "broken" if found.value < BROKEN_DB else "unclear"


def judged(case, folder):
    """What each subject is, what we said of it, and in which words."""
    paths = {backend: lowered(case, backend, folder) for backend in BACKENDS}
    if any(paths.values()):
        yield "sample", "lowered", ""
    for backend, path in paths.items():
        if path:
            result = tgv.verify(path, case.program)
            yield (truth := health(path, case)), result.outcome, f"{backend}\n{result}"
            if case.other and truth == "healthy":
                result = tgv.verify(path, case.other)
                yield "changed", result.outcome, f"{backend}\n{result}"
    if case.other:
        difference = tgv.diff(case.program, case.other)
        yield "pair", "different" if difference else "missed", difference.headline


RIGHT = {
    "sample": ["lowered"],
    "healthy": ["passed"],
    "broken": ["failed"],
    "unclear": ["passed", "failed"],
    "changed": ["failed"],
    "pair": ["different"],
}


def sweep(ops, count, folder, report=print):
    """Counts by (subject, what we said), for `count` samples of each op in each dtype."""
    counts = Counter()
    for op, dtype in itertools.product(ops, DTYPES):
        for case in cases(op, dtype, count):
            try:
                for subject, said, text in judged(case, folder):
                    counts[subject, said] += 1
                    if said not in RIGHT[subject]:
                        report(f"## {case.name}: {subject}, {said}: {text}")
            except Exception as error:  # A crash of ours is counted, and the sweep goes on.
                counts["sample", "crashed"] += 1
                report(f"## {case.name}: crashed: {error!r}")
    return counts


def ops_named(*names):
    return [op for op in op_db if op.full_name in names]
