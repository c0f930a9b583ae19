"""Running sums over batches, whose size does not depend on how many there are."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from torchgraphviz.ir import Graph, is_float
from torchgraphviz.ir.families import LAYOUT, MASKING
from torchgraphviz.ir.flow import made_by
from torchgraphviz.ir.measured import Observer
from torchgraphviz.run.engine.grids import Grid
from torchgraphviz.run.engine.roundings import UNBOUNDED, activation_bounds

MASKED = -9000.0
"""Masks are -1e4, -1e9, the lowest float or -inf, with a score added."""
_LEFT_OUT_BY_SOFTMAX = 64
"""A score this far below the best of its row has no weight, as under a mask such as -100."""
_MOST_LEVELS = 1 << 16
CHUNK_ELEMENTS = 1 << 17
_AVERAGING = 0.01
"""The weight that torch's moving-average observers give to each new batch."""


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    """Flat, and small enough to stay in the processor's cache, which is several times quicker."""
    return values.flatten().split(CHUNK_ELEMENTS) if values.numel() else ()


def energy(values: Tensor) -> float:
    total = sum((float(piece.dot(piece)) for piece in _pieces(widen(values))), 0.0)
    # float32 is several times quicker, but its squares overflow and vanish early.
    return total if 1e-20 < total < 1e30 else float(values.double().square().sum())


class Ratio(Struct):
    """Signal to noise. `count` is the number of values seen."""

    signal: float = 0.0
    noise: float = 0.0
    count: int = 0
    peak: float = 0.0
    """The largest error that `compare` met, where all were finite."""

    def add(self, truth: Tensor, error: Tensor) -> None:
        self.signal += energy(truth)
        self.noise += energy(error)
        self.count += truth.numel()

    def compare(self, truth: Tensor, values: Tensor) -> None:
        """Adds the difference of two tensors of one size. Equal infinities, as in masks, cancel."""
        for expected, found in zip(_pieces(truth), _pieces(values), strict=True):
            error = widen(found) - widen(expected)
            low, high = map(float, error.aminmax())
            if math.isfinite(high - low):
                self.peak = max(self.peak, -low, high)
                self.add(widen(expected), error)
            else:
                kept = (found != expected) | widen(expected).isfinite()
                self.add(widen(expected)[kept], error[kept])

    @property
    def decibels(self) -> float | None:
        """Infinite without noise; minus infinity where NaN or infinite values came up."""
        return decibels(self.signal, self.noise) if self.count else None


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf


class Extremes(Struct):
    """A tensor's range over all batches, and as a moving average would have seen it."""

    low: float | None = None
    high: float | None = None
    _first: tuple[float, float] = (0, 0)
    _moving: tuple[float, float] = (0, 0)

    def add(self, values: Tensor) -> None:
        low, high = map(float, values.aminmax())
        if self.low is None or self.high is None:
            self.low, self.high = self._first = self._moving = low, high
            return
        # NaN must stay, whichever batch it came in.
        self.low = low if low < self.low or math.isnan(low) else self.low
        self.high = high if high > self.high or math.isnan(high) else self.high
        old_low, old_high = self._moving
        self._moving = (
            old_low + _AVERAGING * (low - old_low),
            old_high + _AVERAGING * (high - old_high),
        )

    def cut_by(self, grid: Grid) -> Observer | None:
        """The observer that, given these very batches, arrives at the grid's narrower range."""
        if self.low is None or self.high is None or grid.scale.ndim or not grid.encoding.is_static:
            return None
        width = float(grid.scale) * (grid.qmax - grid.qmin)

        def width_of(low: float, high: float) -> float:
            return 2 * max(-low, high) if grid.is_symmetric else max(high, 0) - min(low, 0)

        if not 0 < width < 0.99 * width_of(self.low, self.high) < math.inf:
            return None
        # Calibrating on the first batch alone gives nearly the same range as averaging does.
        miss, first_miss = (abs(width_of(*ends) - width) for ends in (self._moving, self._first))
        return "moving average" if miss < 1e-4 * width and miss < first_miss / 10 else None


class ErrorSums:
    """The error of one tensor under one encoding. `measure` and `blame` both add it up here.

    Left out are masked values, and what an activation after the tensor removes anyway.
    """

    def __init__(self, id: str, graph: Graph, is_maskable: bool = False) -> None:
        self._is_maskable = is_maskable
        self._adds_mask = is_maskable and made_by(id, graph, MASKING, through=LAYOUT)
        self.bounds = activation_bounds(graph, id)
        self.local, self.total, self.extremes = Ratio(), Ratio(), Extremes()
        self.squared_steps: float | None = None
        self.clipped: int | None = None
        self.clipping_noise = 0.0
        self.levels: Tensor | None = None
        """How often each stored number came up."""
        self.grid: Grid | None = None
        """Kept only if it has a single scale."""

    def mask_in(self, values: Tensor) -> Tensor | None:
        """Which of the values, in the tensor's own shape, are a mask's. None if none is."""
        if not self._is_maskable or not values.ndim:
            return None
        is_mask = values < MASKED
        if self._adds_mask:
            is_mask |= values < values.amax(-1, keepdim=True) - _LEFT_OUT_BY_SOFTMAX
        return is_mask if is_mask.any() else None

    def add(
        self,
        values: Tensor,
        restored: Tensor,
        written: Grid | None,
        read: Grid | None = None,
        truth: Tensor | None = None,
    ) -> None:
        """`truth` is the reference's. Without `read`, steps and levels are not counted."""
        is_mask = self.mask_in(values)
        if truth is not None:
            truth = widen(truth).to(values.device).reshape(values.shape)
            # An earlier tensor may have clipped the mask, and has been counted without it too.
            if (was_mask := self.mask_in(truth)) is not None:
                truth = torch.where(was_mask, values, truth)

        def counted_part(tensor: Tensor) -> Tensor:
            tensor = tensor.reshape(shape)
            return tensor if is_mask is None else tensor[~is_mask.reshape(shape)]

        shape = written.blocks if written else values.shape
        values, restored = counted_part(values), counted_part(restored)
        truth = None if truth is None else counted_part(truth)
        if not values.numel():
            return
        if is_mask is not None:
            written, read = (g and g.only(~is_mask.reshape(shape)) for g in (written, read))
        self.extremes.add(values)
        if written and self.bounds != UNBOUNDED:
            values = written.within(values, self.bounds)
            truth = None if truth is None else written.within(truth, self.bounds)
        if written and read:
            self._add_in_steps(values, restored, written, read)
        else:
            self.local.compare(values, restored)
        if truth is not None:
            self.total.compare(truth, restored)

    def _add_in_steps(self, values: Tensor, restored: Tensor, written: Grid, read: Grid) -> None:
        """Both tensors are split. They differ by what the program's own ops did."""
        self.grid = None if written.scale.ndim else written
        for (part, rows), (read_part, _) in zip(_chunks(written), _chunks(read), strict=True):
            error = restored[rows] - values[rows]
            self.local.add(values[rows], error)
            if part.qmax < math.inf:
                outside = part.is_outside(values[rows])
                count = int(outside.count_nonzero())
                self.clipped = (self.clipped or 0) + count
                self.clipping_noise += energy(error[outside]) if count else 0
            # A float's step grows with its value, so the scale says little about the error.
            if not is_float(part.encoding.dtype):
                self.squared_steps = (self.squared_steps or 0) + energy(error.div_(read_part.scale))
            self.add_levels(read_part, restored[rows])

    def add_levels(self, grid: Grid, restored: Tensor) -> None:
        if is_float(grid.encoding.dtype):
            narrow = grid.stored(restored).to(getattr(torch, str(grid.encoding.dtype)))
            count = 256
            codes = narrow.view(torch.uint8)
        elif grid.qmax - grid.qmin < _MOST_LEVELS:
            count = int(grid.qmax - grid.qmin) + 1
            shifted = grid.steps(restored).round_().sub_(grid.qmin).nan_to_num_(0)
            codes = shifted.clamp_(0, count - 1).to(torch.uint8 if count <= 256 else torch.int32)
        else:
            return
        seen = torch.bincount(codes.flatten(), minlength=count)
        self.levels = seen if self.levels is None else self.levels + seen


def _chunks(grid: Grid) -> Iterator[tuple[Grid, Any]]:
    """Rows few enough to stay in the processor's cache, which is several times quicker."""
    if not grid.blocks:
        yield grid, ...
        return
    step = max(1, CHUNK_ELEMENTS * grid.blocks[0] // math.prod(grid.blocks))
    for start in range(0, grid.blocks[0], step):
        rows = slice(start, start + step)
        scale, zero_point = (
            numbers[rows] if numbers.ndim and len(numbers) > 1 else numbers
            for numbers in (grid.scale, grid.zero_point)
        )
        yield replace(grid, scale=scale, zero_point=zero_point), rows
