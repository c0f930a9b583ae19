"""The error of quantized weights, which needs no data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float, is_narrow
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Ref
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.weights import is_quantized_from
from torchgraphviz.run.grids import Grid, as_tensor, grid_of
from torchgraphviz.run.matching import Matches
from torchgraphviz.run.model import Model
from torchgraphviz.run.tallies import Tally

_CHUNK_ELEMENTS = 1 << 17


class FloatWeights:
    """Finds what a weight was before quantizing, in its own program and in the reference."""

    def __init__(self, model: Model, reference: Model | None, matches: Matches) -> None:
        self._graph, self._matches = model.graph, matches
        self._reference = reference.graph if reference else None
        unused = [t for t in model.graph.tensors if t.is_unused] + model.assembly.spare_weights
        self._own = {t.name: t for t in unused if t.scope.partition("/")[0] == model.method}
        self._unquantized = [
            t for t in model.graph.tensors if t.role == "parameter" and not t.encodings
        ]
        others = reference.graph.tensors if reference else ()
        self._named = {t.name: t for t in others if t.is_stored}

    def own(self, weight: Tensor) -> torch.Tensor | None:
        """Conversion leaves it behind unused, with batch norm already folded in."""
        original = self._graph.tensor.get(weight.original or "") or self._own.get(weight.name)
        if original is None or original.shape != weight.shape:
            # A tied weight may live on in float under its other name.
            same = (t for t in self._unquantized if t.shape == weight.shape)
            fitting = [t for t in same if is_quantized_from(weight, t)]
            original = fitting[0] if len(fitting) == 1 else None
        return _floats(original)

    def in_reference(self, weight: Tensor) -> torch.Tensor | None:
        if self._reference is None:
            return None
        ops = self._graph.consumers(weight.id)
        candidates = [self._named.get(weight.name), *self._read_by_counterpart(weight, ops)]
        fitting = (t for t in candidates if t and t.shape == weight.shape)
        values = _floats(next(fitting, None))
        if ops and (norm := self._matches.folded_norms.get(ops[0].id)):
            return _folded(values, weight, ops[0], norm, self._reference)
        return values

    def _read_by_counterpart(self, weight: Tensor, ops: list[Op]) -> Iterator[Tensor]:
        for op in ops:
            if self._reference and (other := self._matches.ops.get(op.id)):
                read = (self._reference.tensor[operand.tensor] for operand in other.operands)
                fitting = [t for t in read if t.is_stored and t.shape == weight.shape]
                if len(fitting) == 1:
                    yield fitting[0]


def weight_tally(weight: Tensor, encoding: Encoding, floats: FloatWeights) -> Tally:
    """For a weight that is stored quantized."""
    tally = Tally()
    array = weight.values.load() if weight.values else None
    stored = None if array is None else as_tensor(array)
    grid = None if stored is None or not stored.numel() else grid_of(encoding, stored)
    if stored is None or grid is None:
        return tally
    own, other = floats.own(weight), floats.in_reference(weight)
    truth = other if own is None else own
    for part, rows in _chunks(grid):
        numbers = grid.split(stored)[rows].to(part.scale.dtype)
        restored = part.real(numbers)
        tally.add_levels(part, numbers)
        if truth is None:
            tally.add_range(restored)
            continue
        values = grid.split(truth)[rows]
        tally.add_range(values)
        tally.add_error(values, restored, part.scale)
        tally.add_clipped(part, values, part.rounded(values))
        if own is not None and other is not None:
            values = grid.split(other)[rows]
            tally.total.add(values, restored.sub_(values))
    if own is None:
        tally.total = tally.local
    return tally


def _chunks(grid: Grid) -> Iterator[tuple[Grid, Any]]:
    """Rows few enough to stay in the processor's cache, which is several times quicker."""
    if not grid.blocks:
        yield grid, ...
        return
    step = max(1, _CHUNK_ELEMENTS * grid.blocks[0] // math.prod(grid.blocks))
    for start in range(0, grid.blocks[0], step):
        rows = slice(start, start + step)
        scale, zero_point = (
            each[rows] if each.ndim and len(each) > 1 else each
            for each in (grid.scale, grid.zero_point)
        )
        yield replace(grid, scale=scale, zero_point=zero_point), rows


def _floats(tensor: Tensor | None) -> torch.Tensor | None:
    array = tensor.values.load() if tensor and tensor.values and is_float(tensor.dtype) else None
    is_quantized = tensor is not None and is_narrow(tensor.dtype)
    return None if array is None or is_quantized else as_tensor(array)


def _folded(
    values: torch.Tensor | None, weight: Tensor, op: Op, norm: Op, reference: Graph
) -> torch.Tensor | None:
    """The reference's weight or bias, with the batch norm after it folded in."""

    def given(name: str) -> torch.Tensor | None:
        argument = norm.arguments.get(name)
        return _floats(reference.tensor[argument.id]) if isinstance(argument, Ref) else None

    mean, variance, gain, shift = map(given, ("running_mean", "running_var", "weight", "bias"))
    epsilon, shape = norm.arguments.get("eps", 1e-5), weight.shape or ()
    if mean is None or variance is None or not isinstance(epsilon, float):
        return None
    factor = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
    if shape == tuple(factor.shape):
        return ((0 if values is None else values) - mean) * factor + (0 if shift is None else shift)
    if values is None:
        return None
    if op.kind in kinds.TRANSPOSED_CONVOLUTIONS or op.arguments.get("transposed"):
        groups = len(factor) // values.shape[1]
        grouped = values.reshape(groups, -1, values.shape[1], values[0, 0].numel())
        return (grouped * factor.reshape(groups, 1, -1, 1)).reshape(values.shape)
    fits = len(values) == len(factor)
    return values * factor.reshape(-1, *[1] * (values.ndim - 1)) if fits else None
