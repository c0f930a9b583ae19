"""Watches a run for values that float16 cannot hold: too large, or too small where it matters."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.ir import Graph, Op
from torchgraphviz.ir.dtypes import normal_range
from torchgraphviz.ir.families import FILLS, MASKING
from torchgraphviz.ir.measured import Float16Fault, Float16Kind
from torchgraphviz.ir.sharing import maskable
from torchgraphviz.run.scoring.tallies import widen

SMALLEST, LARGEST = normal_range("float16")
_NORMS = ("layer_norm", "rms_norm", "group_norm")
_DIVIDES = ("rsqrt", "reciprocal", "div")
_MEANS_INFINITY = FILLS | MASKING | {"log", "log_softmax", "pad"}


def is_half(graph: Graph) -> bool:
    return any(
        tensor.dtype == "float16" and tensor.role == "activation" and not tensor.is_static
        for tensor in graph.tensors
    )


class Float16Watcher:
    """Only the op at which a value first leaves the range is named, and not all that follow."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._maskable = maskable(graph)
        self._beyond: set[str] = set()
        self._faults: dict[tuple[str, Float16Kind], float] = {}
        self._sensitive_readers: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            if op.family in _NORMS + _DIVIDES and op.operands and op.precision != "quantized":
                read = op.operands[-1 if op.family == "div" else 0]
                if op.family != "div" or read.name == "other":
                    self._sensitive_readers[read.tensor].append(op)

    def faults(self) -> tuple[Float16Fault, ...]:
        return tuple(Float16Fault(id, kind, value) for (id, kind), value in self._faults.items())

    def visit(self, id: str, value: Any) -> None:
        tensor = self._graph.tensor.get(id)
        if tensor is None or not (
            isinstance(value, Tensor) and value.is_floating_point() and value.numel()
        ):
            return
        if tensor.is_static and (value.ndim > 1 and tensor.role == "parameter"):
            return  # A layer's result shows what its weight does, at far less cost.
        peak = float(widen(value).abs().max())
        self._beyond.discard(id)
        if not peak <= LARGEST:
            self._beyond.add(id)
            self._see_overflow(id, peak)
        else:
            for op in self._sensitive_readers.get(id, ()):
                self._see_reader(op, value)

    def _see_overflow(self, id: str, peak: float) -> None:
        tensor = self._graph.tensor[id]
        op = self._graph.producer(id)
        if (
            tensor.is_static
            or tensor.is_folded
            or math.isnan(peak)
            or (op and op.precision == "quantized")
        ):
            return
        if op and (
            op.role != "compute" or not self._beyond.isdisjoint(i for _, i in op.references())
        ):
            return
        # A mask is meant to be very low, and a backend may clamp it.
        if not (
            op and op.family in _MEANS_INFINITY and (id in self._maskable or op.family != "add")
        ):
            self._add(id, "overflow", peak)

    def _see_reader(self, op: Op, value: Tensor) -> None:
        values = value.detach().double()
        if op.family in _DIVIDES:
            # In float32 a zero is the program's own. In float16 it may be what has vanished.
            sizes = values.abs() if value.dtype == torch.float16 else values[values != 0].abs()
            if sizes.numel() and (least := float(sizes.min())) < SMALLEST:
                self._add(op.results[0], "vanishes", least)
            return
        shape = op.arguments.get("normalized_shape")
        rows = values.flatten(-len(shape)) if isinstance(shape, tuple) else values.flatten(1)
        if op.family != "rms_norm":
            rows = rows - rows.mean(-1, keepdim=True)
        # A backend that is given float32 may well add up in that. ExecuTorch's half kernels do not.
        squares = rows.square().sum(-1) if value.dtype == torch.float16 else rows.square()
        if (most := float(squares.max())) > LARGEST:
            self._add(op.results[0], "squares", most)
        eps = op.arguments.get("eps")
        variances = rows.square().mean(-1)
        variances = variances[variances > 0] + (eps if isinstance(eps, float) else 1e-5)
        if variances.numel() and (least := float(variances.min())) < SMALLEST:
            self._add(op.results[0], "vanishes", least)

    def _add(self, id: str, kind: Float16Kind, value: float) -> None:
        worse = min if kind == "vanishes" else max
        self._faults[id, kind] = worse(value, self._faults.get((id, kind), value))
