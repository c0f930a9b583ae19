"""What the values of one rounded tensor show, in sums whose size does not depend on the batches."""

import math
from collections import Counter

import torch
from torch import Tensor

from torchgraphviz.ir import Graph, Operand, is_float
from torchgraphviz.ir.families import CONVOLUTIONS, LAYOUT
from torchgraphviz.ir.flow import upstream
from torchgraphviz.results.blame import Histogram
from torchgraphviz.run.editing import Rounded
from torchgraphviz.run.grids import Grid
from torchgraphviz.run.roundings import UNBOUNDED, Rounding, activation_bounds
from torchgraphviz.run.tallies import MASKED, Extremes, Ratio, energy

_BINS = 64
_FURTHEST_END = 8
"""A histogram shows an end of the range that is up to this many times the values' span away."""
_EXACT_COUNT = 1 << 24
_LOUD = 1 / 8
"""A token counts as holding outliers if it reaches this share of the tensor's peak."""
_LEFT_OUT_BY_SOFTMAX = 64
"""A score this far below the best of its row has no weight, as under a mask such as -100."""


class ValueStatistics:
    """`glance` sees every batch first, since `study` needs the range for its histogram."""

    def __init__(self, rounding: Rounding, graph: Graph, is_maskable: bool) -> None:
        self.rounding, self.tensor, self._graph = rounding, graph.tensor[rounding.tensor], graph
        *_, made = upstream(Operand("", rounding.tensor), graph, LAYOUT)
        maker = graph.producer(made.tensor)
        self._is_maskable = is_maskable
        self._adds_mask = (
            is_maskable and maker is not None and maker.family in ("add", "where", "masked_fill")
        )
        self._bounds = activation_bounds(graph, rounding.tensor)
        self.extremes, self.local = Extremes(), Ratio()
        """Both leave out masked values."""
        self.grid: Grid | None = None
        self.count = self.masked = self.clipped = 0
        self.lowest_mask = 0.0
        self.clipping_noise = self.noise = self.off_grid_noise = 0.0
        self.slices: dict[int, tuple[Tensor, Tensor]] = {}
        """For each axis, the lowest and highest value at each of its indices."""
        self.tokens, self.loud_tokens = 0, Counter[int]()
        """How many there were, and how many at each position held values near the peak."""
        self.histogram: Histogram | None = None
        self._counts, self._clipped_counts = torch.zeros(2, _BINS, dtype=torch.long)

    def is_mask(self, values: Tensor) -> Tensor | None:
        """None if no value is a mask's."""
        if not self._is_maskable or not values.ndim:
            return None
        found = values < MASKED
        if self._adds_mask:
            found |= values < values.amax(-1, keepdim=True) - _LEFT_OUT_BY_SOFTMAX
        return found if found.any() else None

    def glance(self, rounded: Rounded) -> None:
        """Cheap enough for every tensor. A weight is the same in each batch, so once will do."""
        if not rounded.is_first or (self.tensor.is_static and self.local.count):
            return
        values, restored = self._unmasked(rounded)
        if values.numel():
            self.extremes.add(values)
            self.local.compare(values, restored)

    @property
    def is_clipped_far(self) -> bool:
        """Whether some value is off by more than a step, and by more than a typical value."""
        summary = self.rounding.written.summary
        typical = math.sqrt(self.local.signal / (self.local.count or 1))
        return summary is not None and self.local.peak > max(summary.scale_max, typical)

    def study(self, rounded: Rounded) -> None:
        if not rounded.is_first or (self.tensor.is_static and self.count):
            return
        values, grid = rounded.values, rounded.written
        self.count += values.numel()
        if grid is None or grid.qmax == math.inf:
            return
        self.grid = grid
        split = grid.split(values)
        if self._bounds != UNBOUNDED:
            split = grid.within(split, self._bounds)
        is_outside = grid.is_outside(split)
        self._study_error(split, grid.split(rounded.restored), is_outside, grid)
        is_mask = self.is_mask(values)
        if is_mask is not None:
            self.masked += int(is_mask.sum())
            self.lowest_mask = min(self.lowest_mask, float(values.min()))
        unmasked = values if is_mask is None else values.masked_fill(is_mask, 0)
        self._add_slices(unmasked)
        if values.ndim == 3 and self.axis_noun(1) == "token":
            self._add_tokens(unmasked)
        self._add_histogram(split, is_outside, is_mask, grid)

    def axis_noun(self, axis: int) -> str:
        """What the indices along an axis are, in the singular."""
        rank = len(self.tensor.shape or ())
        readers = self._graph.consumers(self.tensor.id)
        if self.tensor.is_weight:
            layouts = (op.spec.weight_layout or "" for op in readers)
            letters = next(layouts, "").replace("*", "." * max(rank - 2, 0)) + "." * rank
            return {"O": "output channel", "I": "input channel"}.get(
                letters[axis], f"axis {axis} index"
            )
        *_, made = upstream(
            Operand("", self.tensor.id),
            self._graph,
            {"relu", "clamp", "add", "gelu", "silu", "batch_norm"},
        )
        if any(
            op and op.family in CONVOLUTIONS for op in (self._graph.producer(made.tensor), *readers)
        ):
            return "channel" if axis == 1 else f"axis {axis} index"
        nouns = {2: ["row", "channel"], 3: ["row", "token", "channel"]}.get(rank)
        return nouns[axis] if nouns else f"axis {axis} index"

    def _unmasked(self, rounded: Rounded) -> tuple[Tensor, Tensor]:
        values, restored = rounded.values.detach(), rounded.restored
        if self._bounds != UNBOUNDED and (grid := rounded.written):
            values = grid.within(grid.split(values), self._bounds).reshape(grid.shape)
        is_mask = self.is_mask(values)
        return (values, restored) if is_mask is None else (values[~is_mask], restored[~is_mask])

    def _study_error(self, values: Tensor, restored: Tensor, outside: Tensor, grid: Grid) -> None:
        error = restored - values
        self.noise += energy(error)
        if count := int(outside.count_nonzero()):
            self.clipped += count
            self.clipping_noise += energy(error[outside])
        self.off_grid_noise += energy(grid.real(grid.stored(values)).sub_(restored))

    def _add_slices(self, values: Tensor) -> None:
        for axis in range(values.ndim):
            others = [each for each in range(values.ndim) if each != axis]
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
            low, high = range_low - margin, range_high + margin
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
