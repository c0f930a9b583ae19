"""Running sums over batches, whose size does not depend on how many there are."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.run.grids import Grid

_MOST_LEVELS = 1 << 16
_ROUNDING = 0.501
"""Steps beyond the range that cost no more than rounding. Symmetric schemes put values there."""


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def energy(values: Tensor) -> float:
    total = float(values.square().sum())
    # float32 is several times quicker, but its squares overflow and vanish early.
    return total if 1e-20 < total < 1e30 else float(values.double().square().sum())


@dataclass
class Ratio:
    """Signal to noise. `count` is the number of values seen."""

    signal: float = 0.0
    noise: float = 0.0
    count: int = 0

    def add(self, truth: Tensor, error: Tensor) -> None:
        self.signal += energy(truth)
        self.noise += energy(error)
        self.count += truth.numel()

    def compare(self, truth: Tensor, values: Tensor) -> None:
        """Adds the difference of two tensors of one size. Equal infinities, as in masks, cancel."""
        truth, values = widen(truth).flatten(), widen(values).flatten()
        error = values - truth
        if not math.isfinite(error.sum()):
            kept = (values != truth) | truth.isfinite()
            truth, error = truth[kept], error[kept]
        self.add(truth, error)

    @property
    def decibels(self) -> float | None:
        """Infinite without noise; minus infinity where NaN or infinite values came up."""
        if not self.count:
            return None
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if 0 < ratio < math.inf else -math.inf


@dataclass
class Tally:
    """Everything about one tensor under one encoding."""

    local: Ratio = field(default_factory=Ratio)
    total: Ratio = field(default_factory=Ratio)
    squared_steps: float = 0.0
    clipped: int = 0
    low: float | None = None
    high: float | None = None
    levels: Tensor | None = None
    """How often each stored number came up."""

    def add_range(self, values: Tensor) -> None:
        low, high = map(float, values.aminmax())
        # NaN must stay, whichever batch it came in.
        self.low = low if self.low is None or low < self.low or math.isnan(low) else self.low
        self.high = high if self.high is None or high > self.high or math.isnan(high) else self.high

    def add_error(self, truth: Tensor, restored: Tensor, scale: Tensor) -> None:
        error = restored - truth
        self.local.add(truth, error)
        self.squared_steps += energy(error.div_(scale))

    def add_clipped(self, grid: Grid, values: Tensor, rounded: Tensor) -> None:
        low, high = map(float, rounded.aminmax())
        if not grid.qmin <= low <= high <= grid.qmax:
            steps = (values / grid.scale).add_(grid.zero_point)
            is_outside = (steps < grid.qmin - _ROUNDING) | (steps > grid.qmax + _ROUNDING)
            self.clipped += int(is_outside.count_nonzero())

    def add_levels(self, grid: Grid, stored: Tensor) -> None:
        if is_float(grid.encoding.dtype):
            count, codes = (
                256,
                stored.to(getattr(torch, str(grid.encoding.dtype))).view(torch.uint8),
            )
        elif grid.qmax - grid.qmin < _MOST_LEVELS:
            count = int(grid.qmax - grid.qmin) + 1
            shifted = (stored - grid.qmin).nan_to_num_(0).clamp_(0, count - 1)
            codes = shifted.to(torch.uint8 if count <= 256 else torch.int32)
        else:
            return
        seen = torch.bincount(codes.flatten(), minlength=count)
        self.levels = seen if self.levels is None else self.levels + seen
