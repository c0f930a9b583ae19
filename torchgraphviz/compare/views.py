"""Sees through the ops that only rearrange values, which a backend adds, drops and merges freely.

Two chains of views are compared by what they do. Each is applied to an array that numbers the
values of its source, and the results must be equal:

    x → transpose(0, 1) → slice(0, 2)        x → slice(1, 2) → permute(1, 0)
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from torchgraphviz.dialects import unwrapped
from torchgraphviz.ir import (
    Argument,
    Array,
    Encoding,
    Graph,
    Op,
    Operand,
    Ref,
    Tensor,
    is_real,
)
from torchgraphviz.ir.dtypes import SCALAR_TYPES, full_range, rounded_to, storage_bits
from torchgraphviz.ir.families import ALIASES, CONVERSIONS, FILLS, KEEPS_ORDER
from torchgraphviz.ir.flow import last_rounded, permutation, writes_in_place
from torchgraphviz.ir.op import refs_in
from torchgraphviz.ir.sizes import substitute

_PASSES_ON = KEEPS_ORDER | CONVERSIONS | {"requantize", "concat"}
_MAY_COPY = _PASSES_ON - {"reshape"} | {"write"}


class CannotFollow(Exception):
    """A size or an argument of a view is not known."""


class Trail(NamedTuple):
    """How an op gets an operand: from `source`, through views that make these tensors in turn."""

    source: Tensor
    views: tuple[Tensor, ...]

    @property
    def end(self) -> Tensor:
        """The tensor as the op sees it."""
        return self.views[-1] if self.views else self.source

    @property
    def narrowings(self) -> list[str]:
        """The dtypes that a weight is cast to on its way, where those do not hold every value."""
        dtypes = pairwise(tensor.dtype for tensor in (self.source, *self.views))
        return [new for old, new in dtypes if old and new and not holds_every_value(new, old)]

    def narrowed(self, values: Array) -> Array:
        for dtype in self.narrowings:
            values = rounded_to(values, dtype) if is_real(dtype) else values.astype(dtype)
        return values


class Views:
    """The views of a graph. Unless `is_transparent`, only those of weights are seen through."""

    def __init__(self, graph: Graph, is_transparent: bool, sizes: Mapping[str, int] = {}) -> None:
        self.graph, self.is_transparent, self._sizes = graph, is_transparent, sizes
        self.viewed: dict[str, Operand] = {}
        """What each view reads, by the id of its result."""
        if not is_transparent:
            return
        for op in graph.ops:
            if op.is_shown and op.operands and (operand := _viewed_operand(op, graph)):
                self.viewed |= dict.fromkeys(op.results, operand)
            elif op.spec.writes:
                # The new value that a wrapped op returns is the tensor that it writes in a file.
                self.viewed |= dict(zip(op.results[1:], written_operands(op), strict=False))

    def is_view(self, op: Op) -> bool:
        return bool(op.results) and op.results[0] in self.viewed

    def read_by(self, op: Op) -> tuple[Operand, ...]:
        """The operands whose values matter."""
        if self.is_view(op):
            return (self.viewed[op.results[0]],)
        return filling(op) if op.family in FILLS else unwrapped(op).operands

    @cached_property
    def needed(self) -> set[str]:
        """The ids of the ops that an output or a state depends on. Lowering drops the others."""
        graph = self.graph
        ops = set()
        tensors = set(self.graph.returned)
        outside = (tensor.id for tensor in graph.tensors if tensor.role in ("input", "state"))
        watched = {*outside, *map(self.source, tensors)}
        # A branching op comes before the ops of its branches, so one pass may not reach them all.
        for _ in range(1 + sum(scope.kind in ("branch", "loop") for scope in graph.scopes)):
            for op in reversed(graph.ops):
                is_needed = (
                    not op.results or not tensors.isdisjoint(op.results) or bool(op.spec.writes)
                )
                if writes_first_operand(op):
                    is_needed = is_needed or self.owner(op.operands[0].tensor) in watched
                if op.role in ("compute", "layout") and is_needed:
                    ops.add(op.id)
                    read = self.read_by(op)
                    tensors.update(operand.tensor for operand in read)
                    tensors.update(_numbers_behind(op, graph))
                    watched.update(self.source(operand.tensor) for operand in read)
        return ops

    @cached_property
    def overwritten(self) -> dict[str, bool]:
        """Tensors that change in place, which the wiring shows only once it is lowered.

        The value is false where only a copy is written to, which we see through like a view.
        """
        graph = self.graph
        written = dict[str, bool]()
        for op in graph.ops:
            if op.id in self.needed and writes_first_operand(op) and op.results:
                source = graph.tensor[self.owner(op.operands[0].tensor)]
                views = self.trail(op.operands[0]).views
                is_read_on = graph.consumers(op.results[0]) or op.results[0] in graph.returned
                if source.id != op.operands[0].tensor or not (is_read_on or source.role == "state"):
                    is_copy = any(graph.op[view.op_id].family in _MAY_COPY for view in views)
                    written[source.id] = written.get(source.id, False) or not is_copy
        return written

    def source(self, id: str) -> str:
        while id in self.viewed:
            id = self.viewed[id].tensor
        return id

    def owner(self, id: str) -> str:
        """The tensor whose memory this one lies in, also behind views that we cannot follow."""
        id = self.source(id)
        while (op := self.graph.producer(id)) and op.family in ALIASES and op.operands:
            id = self.source(op.operands[0].tensor)
        return id

    def source_of(self, operand: Operand) -> Tensor:
        return self.graph.tensor[self.source(operand.tensor)]

    def trail(self, operand: Operand) -> Trail:
        ids = list(operand.through)
        while operand.tensor in self.viewed:
            result, operand = operand.tensor, self.viewed[operand.tensor]
            ids = [*operand.through, result, *ids]
        return Trail(self.graph.tensor[operand.tensor], tuple(self.graph.tensor[id] for id in ids))

    def readers(self, id: str) -> list[Op]:
        """The ops that read a tensor or a view of it, other than views."""
        readers = list(self.graph.consumers(id))
        for op in readers:
            if self.is_view(op):
                readers += [
                    later for result in op.results for later in self.graph.consumers(result)
                ]
        return [op for op in readers if not self.is_view(op)]

    def picked(self, operand: Operand) -> float | None:
        """A number that differs between two slices of a tensor, and not between two orders."""
        try:
            trail = self.trail(operand)
            return float(
                self.followed(np.arange(math.prod(self.shape(trail.source))), trail).mean()
            )
        except CannotFollow:
            return None

    def read_as(self, operand: Operand) -> Encoding | None:
        """The encoding that the operand's values were last rounded to, if they still lie on it."""
        return last_rounded(operand, self.graph, self.viewed).encoding

    def roundings(self, operand: Operand) -> list[Encoding]:
        """All that the operand is rounded to on its way from its source, the latest first."""
        operands = [operand]
        while operands[-1].tensor in self.viewed:
            operands.append(self.viewed[operands[-1].tensor])
        encodings = (
            encoding
            for operand in operands
            for encoding in (operand.encoding, *reversed(operand.earlier))
        )
        return [encoding for encoding in encodings if encoding and not encoding.is_off]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The tensor's shape with each symbol at its largest, as a .pte has it."""
        if tensor.dtype in SCALAR_TYPES:
            return ()
        sizes = [substitute(size, self._sizes) for size in tensor.shape or ()]
        if tensor.shape is None or not all(isinstance(size, int) for size in sizes):
            raise CannotFollow
        return tuple(map(int, sizes))

    def count(self, id: str) -> int | None:
        try:
            return math.prod(self.shape(self.graph.tensor[id]))
        except CannotFollow:
            return None

    def number(self, operand: Operand) -> float | None:
        """The one number that fills the operand. Lowering makes such a tensor of `x * 0.5`."""
        source = self.source_of(operand)
        if (maker := self.graph.producer(source.id)) and maker.family in FILLS:
            fill = fill_value(maker)
            return fill if isinstance(fill, int | float) else None
        is_constant = source.role in ("constant", "buffer") and source.shape in ((), (1,))
        if not (is_constant and source.stats) or source.encodings:
            return None
        return float(self.trail(operand).narrowed(np.array(source.stats.low)))

    def moves(self, trail: Trail) -> tuple[object, ...]:
        """Equal for two trails that do the same. Empty if the values keep their order."""
        ops = (self.graph.op[view.op_id] for view in trail.views)
        return tuple(
            (op.kind, repr(literals(op)), view.shape, view.id.removeprefix(op.id))
            for op, view in zip(ops, trail.views, strict=True)
            if op.family not in _PASSES_ON and not op.spec.writes
        )

    def followed(self, array: Array, trail: Trail) -> Array:
        """What the views make of an array that stands for their source."""
        try:
            array = array.reshape(self.shape(trail.source))
            for view in trail.views:
                array = self._applied(array, view).reshape(self.shape(view))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # The arguments come from a file, and an axis may be empty.
            raise CannotFollow from error
        return array

    def _applied(self, array: Array, result: Tensor) -> Array:
        op = self.graph.op[result.op_id]
        shape = self.shape(result)
        given: Any = op.arguments
        if op.family in _PASSES_ON or op.spec.writes:
            return array
        if op.family == "transpose":
            if (order := permutation(op, array.ndim)) is None:
                raise CannotFollow
            return array.transpose(order)
        if op.family in ("expand", "write"):
            return np.broadcast_to(array, shape)
        if op.family == "pixel_shuffle":
            side = shape[-1] // array.shape[-1]
            return array.reshape(-1, side, side, *array.shape[-2:]).transpose(0, 3, 1, 4, 2)
        if "offsets" in given:
            ends = zip(given["offsets"], shape, strict=True)
            return array[tuple(slice(start, start + size) for start, size in ends)]
        if op.spec.is_kernel:
            raise CannotFollow
        axis = given.get("dim", 0) % array.ndim
        if op.family == "repeat":
            return array.repeat(given["repeats"], axis)
        start = given.get("start") or 0
        step = given.get("step", 1)
        if op.family == "select" or op.kind == "unbind":
            return np.asarray(array.take(given.get("index", op.results.index(result.id)), axis))
        if op.family == "split":
            earlier = op.results[: op.results.index(result.id)]
            start = sum(self.shape(self.graph.tensor[id])[axis] for id in earlier)
        before = (slice(None),) * axis
        return array[(*before, slice(start, None, step))][(*before, slice(shape[axis]))]


def is_fixed(tensor: Tensor) -> bool:
    """Whether its values are stored, and stay as they are."""
    return tensor.is_stored and tensor.role != "state"


def _viewed_operand(op: Op, graph: Graph) -> Operand | None:
    """None unless the op is a view that we can follow."""
    first, given = op.operands[0], op.arguments
    if op.family == "concat":
        filled = [
            operand
            for operand in op.operands
            if 0 not in (graph.tensor[operand.tensor].shape or ())
        ]
        return filled[0] if len(filled) == 1 else None
    if op.kind == "copy" and op.family == "write":
        return op.operands[-1]
    if op.family == "reshape" and "dtype" in given:
        return None  # It reads the same bits as other numbers.
    if op.family == "cast" and op.results:
        source, result = graph.tensor[first.tensor], graph.tensor[op.results[0]]
        is_lowerings_own = op.target == "memory.to" or (source.is_stored and not source.shape)
        return first if holds_every_value(result.dtype, source.dtype) or is_lowerings_own else None
    if op.family in ("slice", "select", "split"):
        is_fixed = not any(isinstance(given.get(name), Ref) for name in ("start", "index"))
        return first if is_fixed else None
    if op.kind == "repeat_interleave":
        return first if isinstance(given.get("repeats"), int) and "dim" in given else None
    is_view = op.family in _PASSES_ON or op.family in ("transpose", "expand", "pixel_shuffle")
    return first if is_view and given.get("train") is not True else None


def holds_every_value(wide: str | None, narrow: str | None) -> bool:
    if wide == narrow or narrow == "bool":
        return True
    if is_real(wide) != is_real(narrow):
        # An op that mixes integers with floats converts them to float32 by itself.
        return is_real(wide) and (storage_bits(narrow) == 8 or (storage_bits(wide) or 0) >= 32)
    if is_real(wide):
        return (storage_bits(wide) or 0) > (storage_bits(narrow) or 0)
    outer, inner = full_range(wide), full_range(narrow)
    return bool(outer and inner and outer[0] <= inner[0] and inner[1] <= outer[1])


def filling(op: Op) -> tuple[Operand, ...]:
    """`zeros_like` takes only a shape from its operand, but `full` may take a computed value."""
    return tuple(operand for operand in op.operands if operand.name != "self")


def fill_value(op: Op) -> Argument:
    given = op.arguments.get("fill_value", op.arguments.get("s"))
    return {"zeros": 0, "ones": 1}.get(op.family, given)


def literals(op: Op) -> dict[str, Argument]:
    """A size given as an argument is left out with the tensors; it shows in the shape."""
    given = {name: value for name, value in op.arguments.items() if not any(refs_in(value))}
    if isinstance(indices := op.arguments.get("indices"), tuple):
        given["indexed_axes"] = tuple(n for n, index in enumerate(indices) if index is not None)
    return given


def with_channels_moved(array: Array, rank: int) -> Array:
    """For a positive rank, NCHW becomes NHWC at that rank. A negative one undoes that."""
    if not rank or array.ndim > abs(rank):
        return array
    array = array.reshape((1,) * (abs(rank) - array.ndim) + array.shape)
    return np.moveaxis(array, 1, -1) if rank > 0 else np.moveaxis(array, -1, 1)


def _numbers_behind(op: Op, graph: Graph) -> Iterator[str]:
    """A size may have been taken out of a tensor, as a position in a cache is."""
    for _, id in op.references():
        if graph.tensor[id].dtype in SCALAR_TYPES and (maker := graph.producer(id)):
            yield id
            if maker.role == "size":
                yield from _numbers_behind(maker, graph)


def writes_first_operand(op: Op) -> bool:
    return writes_in_place(op) and not op.spec.writes and bool(op.operands)


def written_operands(op: Op) -> list[Operand]:
    """Those of an op such as a cache's update, whose name does not show that it writes."""
    return [operand for operand in unwrapped(op).operands if operand.name in op.spec.writes]
