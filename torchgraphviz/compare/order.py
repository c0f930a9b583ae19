"""Whether two ops get the same values in the same order, whatever views and layouts lie between."""

import contextlib
import math
from collections.abc import Hashable

import numpy as np

from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import Link
from torchgraphviz.compare.views import CannotFollow, Trail, Views, is_fixed, with_channels_moved
from torchgraphviz.dialects import backend_defining
from torchgraphviz.ir import Array, Op, Operand
from torchgraphviz.ir.families import ALONG_AXES, LAYERS, PRODUCTS
from torchgraphviz.ir.weight_kinds import is_weight_of
from torchgraphviz.ir.weights import as_rows

_IMAGE_RANK = 4


class OrderCheck:
    """A layout is an argument of `with_channels_moved`, which gives a new tensor from the old."""

    def __init__(self, pairs: Correspondence, layouts: dict[str, int]) -> None:
        self._old, self._new = pairs.old.views, pairs.new.views
        self._pairs, self._layouts = pairs, layouts
        self._answers: dict[Hashable, bool] = {}

    def _layout_of(self, old_id: str, new_id: str) -> int:
        """Raises `CannotFollow` where neither the op that makes it nor its shape tells."""
        if new_id not in self._layouts:
            maker = self._new.graph.producer(new_id)
            options = self._fitting_layouts(old_id, new_id, maker) if maker else [0]
            if len(options) != 1:
                raise CannotFollow
            self._layouts[new_id] = options[0]
        return self._layouts[new_id]

    def layout_of_step(self, link: Link) -> int:
        """The one in which the new step reads the most operands rightly, which its results get."""
        options = self._possible_layouts(link)
        operands = [
            (old, new)
            for old, new in link.operands
            if self._pairs.sources(old, new) in self._pairs.tensors
            if not is_fixed(self._old.source_of(old))
        ]

        def count_in_order(layout: int) -> int:
            return sum(self.is_in_order(old, new, link, layout) for old, new in operands)

        layout = options[0]
        with contextlib.suppress(CannotFollow):
            if len(options) > 1 and operands:
                layout = max(options, key=count_in_order)
            if len(options) == 1 or operands:
                self._layouts.update(dict.fromkeys(link.new.results, layout))
        return layout

    def _possible_layouts(self, link: Link) -> list[int]:
        if not (link.old.results and link.new.results):
            return [0]
        ids = [link.old.results[0], *(operand.tensor for operand in link.old.operands[:1])]
        rank = max(len(self._old.graph.tensor[id].shape or ()) for id in ids)
        old_is_last, new_is_last = map(_has_channels_last, (link.old.op, link.new.op))
        if old_is_last and new_is_last:
            return [0]
        if old_is_last or new_is_last:
            return [rank if new_is_last else -rank]
        # Channels can only move past a spatial axis, and only a backend's own kernels move them.
        if rank < 3 or not (link.old.op.spec.is_kernel or link.new.op.spec.is_kernel):
            return [0]
        options = [0, rank, -rank] if link.old.op.spec.is_kernel else [0, rank]
        results = link.old.results[0], link.new.results[0]
        return [layout for layout in options if self._fits(*results, layout)] or options

    def is_in_order(self, old: Operand, new: Operand, link: Link | None, layout: int) -> bool:
        """`layout` is that of the new step. Raises `CannotFollow` if it cannot be told."""
        before, after = self._old.trail(old), self._new.trail(new)
        source_layout = self._layout_of(before.source.id, after.source.id)
        moves = self._old.moves(before), self._new.moves(after)
        weight_layouts: set[str | None] = set()
        if link and is_weight_of(link.old.op, old):
            weight_layouts = {link.old.op.spec.weight_layout, link.new.op.spec.weight_layout}
        keeps_layout = layout == source_layout and (
            not layout or before.end.shape == before.source.shape
        )
        if keeps_layout and moves == ((), ()) and len(weight_layouts) < 2:
            return True
        # Each block of a model asks the same again.
        shapes = [
            tuple(tensor.shape for tensor in (trail.source, *trail.views))
            for trail in (before, after)
        ]
        reader = None
        if link:
            reader = link.old.op.kind, link.new.op.kind, old.name, _result(link, self._old)
        key = moves, *shapes, layout, source_layout, reader
        if key not in self._answers:
            wanted, given = self._numbered(before, after, source_layout)
            wanted, given = aligned(wanted, given, old, link, self._old, layout)
            self._answers[key] = np.array_equal(wanted, given)
        return self._answers[key]

    def is_reshaped(self, before: Trail, after: Trail, layout: int) -> bool:
        """A backend's op that takes another shape may do another piece of the work."""
        return _moved_shape(self._old.shape(before.end), layout) != self._new.shape(after.end)

    def has_equal_shapes(self, old: Operand, new: Operand, link: Link, layout: int) -> bool:
        """Equal values in one order may still be other rows or images, or broadcast otherwise."""
        op = link.old.op
        wanted = _moved_shape(self._old.shape(self._old.trail(old).end), layout)
        given = self._new.shape(self._new.trail(new).end)
        if op.family in ALONG_AXES and len(wanted) != len(given) and link.new.op.spec.is_kernel:
            # A backend adds an axis to run a 1-D op as a 2-D one.
            return [size for size in wanted if size != 1] == [size for size in given if size != 1]
        if op.family in ALONG_AXES or not {"dim", "dims"}.isdisjoint(op.arguments):
            return wanted == given
        if op.family in PRODUCTS:
            # The rows of a batch may be joined or parted.
            return is_weight_of(op, old) or wanted[-1:] == given[-1:]
        if len(link.old.operands) > 1:
            rank = max(len(wanted), len(given))
            return (1,) * (rank - len(wanted)) + wanted == (1,) * (rank - len(given)) + given
        return True

    def _numbered(self, before: Trail, after: Trail, source_layout: int) -> tuple[Array, Array]:
        """What each side's views make of an array that numbers the values of their source."""
        shape = self._old.shape(before.source)
        numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        moved = with_channels_moved(numbers, source_layout)
        return self._old.followed(numbers, before), self._new.followed(moved, after)

    def _fitting_layouts(self, old_id: str, new_id: str, maker: Op) -> list[int]:
        shapes = self._old.graph.tensor[old_id].shape, self._new.graph.tensor[new_id].shape
        if not maker.spec.is_kernel or any(len(shape or ()) != _IMAGE_RANK for shape in shapes):
            return [0]
        return [layout for layout in (0, _IMAGE_RANK) if self._fits(old_id, new_id, layout)]

    def _fits(self, old_id: str, new_id: str, layout: int) -> bool:
        try:
            wanted = _moved_shape(self._old.shape(self._old.graph.tensor[old_id]), layout)
            return wanted == self._new.shape(self._new.graph.tensor[new_id])
        except CannotFollow:
            return False


def aligned(
    wanted: Array, given: Array, operand: Operand, link: Link | None, views: Views, layout: int
) -> tuple[Array, Array]:
    """The old and the new operand in one order. `operand` and `views` are the old side's."""
    if link is not None:
        op = link.old.op
        is_weight = is_weight_of(op, operand)
        # A batched product takes a copy of a shared operand for each item of the batch.
        is_shared = op.family in ("matmul", "linear") and 0 < wanted.size < given.size
        if is_shared and wanted.ndim >= (3 if is_weight else 2):
            with contextlib.suppress(ValueError):
                wanted = np.broadcast_to(wanted, (*_result(link, views)[:-2], *wanted.shape[-2:]))
        if is_weight:
            wanted = as_rows(wanted, op)
            given = as_rows(given, link.new.op)
            if is_shared and not given.size % wanted.size:
                wanted = np.tile(wanted, given.size // wanted.size)
        elif op.family == "prelu" and wanted.ndim == 1:
            return wanted, given.ravel()
        elif not (op.family in LAYERS and operand == op.operand("bias")):
            wanted = with_channels_moved(wanted, layout)
    return (wanted.reshape(given.shape) if wanted.size == given.size else wanted), given


def _result(link: Link, views: Views) -> tuple[int, ...]:
    return views.shape(views.graph.tensor[link.old.results[0]]) if link.old.results else ()


def _moved_shape(shape: tuple[int, ...], layout: int) -> tuple[int, ...]:
    return with_channels_moved(np.broadcast_to(0, shape), layout).shape if layout else shape


def _has_channels_last(op: Op) -> bool:
    return op.spec.is_kernel and op.family in backend_defining(op).channels_last
