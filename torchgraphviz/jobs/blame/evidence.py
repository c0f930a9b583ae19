"""What the values of one rounded tensor show, in sums whose size does not depend on the batches."""

import math
from collections import Counter
from typing import Literal

import torch
from torch import Tensor

from torchgraphviz.ir import Graph, is_float
from torchgraphviz.ir.families import ACTIVATIONS, CONVOLUTIONS
from torchgraphviz.ir.flow import made_by
from torchgraphviz.ir.weights import stored_axis
from torchgraphviz.jobs.blame.result import Histogram
from torchgraphviz.quant.chains import Rounding
from torchgraphviz.run.engine.editing import Rounded
from torchgraphviz.run.engine.grids import Grid
from torchgraphviz.run.engine.roundings import UNBOUNDED
from torchgraphviz.run.scoring.tallies import ErrorSums, energy

_BINS = 64
_FURTHEST_END = 8
"""A histogram shows an end of the range that is up to this many times the values' span away."""
_EXACT_COUNT = 1 << 24
_LOUD = 1 / 8
"""A token counts as holding outliers if it reaches this share of the tensor's peak."""
AxisMeaning = Literal["output channel", "input channel", "channel", "row", "token"]
_MEANINGS: dict[int, list[AxisMeaning]] = {2: ["row", "channel"], 3: ["row", "token", "channel"]}
_AFTER_A_CONVOLUTION = ACTIVATIONS | {"add", "gelu", "silu", "batch_norm"}


class ValueStatistics:
    """`add_error` sees every batch first, since `add_details` needs the range for a histogram."""

    def __init__(self, rounding: Rounding, graph: Graph, is_maskable: bool) -> None:
        self.rounding = rounding
        self.tensor = graph.tensor[rounding.tensor]
        self._graph = graph
        self.sums = ErrorSums(rounding.tensor, graph, is_maskable)
        """The errors that it has when no other tensor is quantized."""
        self.extremes, self.local = self.sums.extremes, self.sums.local
        self.as_run = ErrorSums(rounding.tensor, graph, is_maskable)
        self.with_masks = ErrorSums(rounding.tensor, graph)
        """A mask that is clipped is a cause too."""
        self.grid: Grid | None = None
        self.count = self.masked = 0
        self.lowest_mask = 0.0
        self.off_grid_noise = 0.0
        self.slices: dict[int, tuple[Tensor, Tensor]] = {}
        """The lowest and the highest value at each index of each axis."""
        self.tokens, self.loud_tokens = 0, Counter[int]()
        """How many there were, and how many at each position held values near the peak."""
        self.histogram: Histogram | None = None
        self._counts, self._clipped_counts = torch.zeros(2, _BINS, dtype=torch.long)

    def add_error(self, rounded: Rounded) -> None:
        self._add_to(self.sums, rounded)

    def add_as_run(self, rounded: Rounded) -> None:
        self._add_to(self.as_run, rounded)

    def _add_to(self, sums: ErrorSums, rounded: Rounded) -> None:
        """Cheap enough for every tensor. A weight is the same in each batch, so once will do."""
        if self.tensor.is_static and self.local.count:
            sums.local = self.local
        elif rounded.is_first:
            grid = None if sums.bounds == UNBOUNDED else rounded.written
            sums.add(rounded.values.detach(), rounded.restored, grid)

    @property
    def is_clipped_far(self) -> bool:
        """Whether some value is off by more than a step, and by more than a typical value."""
        summary = self.rounding.written.summary
        typical = math.sqrt(self.local.signal / (self.local.count or 1))
        return summary is not None and self.local.peak > max(summary.scale_max, typical)

    def add_details(self, rounded: Rounded) -> None:
        if not rounded.is_first or (self.tensor.is_static and self.count):
            return
        values, grid = rounded.values, rounded.written
        self.count += values.numel()
        if grid is None or grid.qmax == math.inf:
            return
        self.grid = grid
        split = grid.split(values)
        if self.sums.bounds != UNBOUNDED:
            split = grid.within(split, self.sums.bounds)
        is_outside = grid.is_outside(split)
        self.with_masks.add(values, rounded.restored, grid, grid)
        self.off_grid_noise += energy(grid.real(grid.stored(split)) - grid.split(rounded.restored))
        is_mask = self.sums.mask_in(values)
        if is_mask is not None:
            self.masked += int(is_mask.sum())
            self.lowest_mask = min(self.lowest_mask, float(values.min()))
        unmasked = values if is_mask is None else values.masked_fill(is_mask, 0)
        self._add_slices(unmasked)
        if values.ndim == 3 and self.meaning_of(1) == "token":
            self._add_tokens(unmasked)
        self._add_histogram(split, is_outside, is_mask, grid)

    def meaning_of(self, axis: int) -> AxisMeaning | None:
        """What the indices along an axis stand for, if that is known."""
        graph, id = self._graph, self.tensor.id
        readers = graph.consumers(id)
        if self.tensor.is_weight:
            uses = [
                (op, factor) for op in readers[:1] for factor in op.factors if factor.tensor == id
            ]
            for op, operand in uses:
                if axis == stored_axis("O", operand, op, graph):
                    return "output channel"
                if axis == stored_axis("I", operand, op, graph):
                    return "input channel"
            return None
        is_read_as_image = any(op.family in CONVOLUTIONS for op in readers)
        if is_read_as_image or made_by(id, graph, CONVOLUTIONS, through=_AFTER_A_CONVOLUTION):
            return "channel" if axis == 1 else None
        meanings = _MEANINGS.get(len(self.tensor.shape or ()))
        return meanings[axis] if meanings else None

    def _add_slices(self, values: Tensor) -> None:
        for axis in range(values.ndim):
            others = [other_axis for other_axis in range(values.ndim) if other_axis != axis]
            low, high = (values.amin(others), values.amax(others)) if others else (values, values)
            old_low, old_high = self.slices.get(axis, (low, high))
            # Batches may differ in length.
            lows, highs = (
                torch.nn.utils.rnn.pad_sequence(list(pair))
                for pair in ((low, old_low), (high, old_high))
            )
            self.slices[axis] = lows.amin(1), highs.amax(1)

    def _add_tokens(self, values: Tensor) -> None:
        """A separator lies elsewhere in each row, so `slices` alone would not single it out."""
        peak = max(-(self.extremes.low or 0), self.extremes.high or 0)
        is_loud = values.abs().amax(-1) > _LOUD * peak
        self.tokens += is_loud.numel()
        self.loud_tokens.update(is_loud.nonzero()[:, 1].tolist())

    def _add_histogram(
        self, values: Tensor, is_outside: Tensor, is_mask: Tensor | None, grid: Grid
    ) -> None:
        """`values` and `is_outside` are split."""
        has_one_range = grid.encoding.scheme == "per-tensor"
        if has_one_range:
            low, high = self.extremes.low or 0.0, self.extremes.high or 0.0
            range_low, range_high = map(float, grid.ends())
            # The bins take in the range too, unless that would squeeze the values into a few.
            reach = _FURTHEST_END * (high - low)
            low = min(low, range_low) if range_low >= low - reach else low
            high = max(high, range_high) if range_high <= high + reach else high
        else:
            values = grid.steps(values)
            range_low, range_high = grid.qmin, grid.qmax
            margin = (range_high - range_low) / 8
            low = range_low - margin
            high = range_high + margin
        if not math.isfinite(high - low) or low == high:
            return
        if is_mask is not None:
            is_kept = ~grid.split(is_mask)
            values, is_outside = values[is_kept], is_outside[is_kept]
        values = values.clamp(low, high).nan_to_num_(low)
        # Counting in float32 would stop at 16 million.
        for part, outside in zip(
            *(t.flatten().split(_EXACT_COUNT) for t in (values, is_outside)), strict=True
        ):
            self._counts += torch.histc(part, _BINS, low, high).long()
            self._clipped_counts += torch.histc(part[outside], _BINS, low, high).long()
        step = float(grid.scale) if has_one_range else 1.0
        self.histogram = Histogram(
            unit="value" if has_one_range else "step",
            low=low,
            high=high,
            counts=tuple(self._counts.tolist()),
            clipped=tuple(self._clipped_counts.tolist()),
            range_low=range_low,
            range_high=range_high,
            step=None if is_float(grid.encoding.dtype) else step,
            masked=self.masked,
        )
