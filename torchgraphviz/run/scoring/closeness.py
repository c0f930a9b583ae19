"""How close a value of the runtime is to the program's, each by its kind."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgraphviz.run.engine.grids import Grid
from torchgraphviz.run.scoring.tallies import MASKED, Ratio, decibels, widen

_OUTLIER = 100
"""Times the mean size. A language model's hidden state has a few values thousands of times that."""
_STANDS_OUT = 100
"""Times the mean squared error of the other channels. Noise alone stays far below that."""


class WrongChannel(NamedTuple):
    axis: int
    number: int
    sqnr_db: float
    """Against its own values, or against the tensor's usual ones if those are larger."""

    def __str__(self) -> str:
        return f"channel {self.number} of axis {self.axis}"


class Closeness(NamedTuple):
    sqnr_db: float
    largest_error: float
    agreement: float | None
    """The share of integers or booleans that is equal or tied."""
    score: float
    """It is in decibels, and infinite without error.

    It leaves out what rounding or a tie allows.
    """
    value_count: int
    extremes: tuple[float, float]
    """The lowest and highest finite value that was compared. They show whether anything varied."""
    channel: WrongChannel | None = None
    """One whose error stands out, and is worse than the whole tensor's."""


class Ranking(NamedTuple):
    """What an op such as argmax has chosen its indices by. Scores within `slack` are tied."""

    scores: Tensor
    axis: int
    slack: float


def closeness_of(
    wanted: Tensor, given: Tensor, grid: Grid | None = None, ranking: Ranking | None = None
) -> Closeness:
    """Both have one shape. `given` has been rounded to `grid`, and `wanted` need not have been."""
    if wanted.is_complex():
        wanted, given = torch.view_as_real(wanted), torch.view_as_real(given.to(wanted.dtype))
    if not wanted.is_floating_point():
        return _of_integers(wanted, given, ranking)
    wanted, given = widen(wanted), widen(given)
    if not (is_finite := math.isfinite(float(wanted.sum()))):
        # Where the program itself gives NaN, the file is right to do so.
        both = wanted.isnan() & given.isnan()
        wanted, given = wanted.masked_fill(both, 0), given.masked_fill(both, 0)
    plain = Ratio()
    plain.compare(grid.nearest(wanted) if grid else wanted, given)
    score = sqnr = decibels(plain.signal, plain.noise)
    channel = None
    if grid and plain.noise:
        # A value near the middle of two steps may rightly be rounded to either.
        error = (grid.split(given) - grid.split(wanted).clamp(*grid.ends())).abs_()
        beyond = Ratio()
        beyond.add(given, (error - grid.scale / 2).clamp_(min=0))
        score = max(sqnr, decibels(plain.signal, beyond.noise))
        channel = _wrong_channel(wanted, error.reshape(wanted.shape), float(grid.scale.max()))
    elif plain.noise:
        truth = wanted
        error = (given - wanted).abs_().masked_fill_(given == wanted, 0)
        if (is_kept := _ordinary(wanted)) is not None:
            rest = Ratio()
            rest.compare(wanted[is_kept], given[is_kept])
            truth, error = truth.where(is_kept, 0), error.where(is_kept, 0)
            if rest.signal:
                score = sqnr = min(sqnr, decibels(rest.signal, rest.noise))
        channel = _wrong_channel(truth, error, 0)
    if channel and channel.sqnr_db >= score:
        channel = None
    largest = plain.peak
    if not is_finite or sqnr == -math.inf:
        errors = (wanted - given)[wanted != given].abs().nan_to_num(math.inf, math.inf)
        largest = float(errors.max()) if len(errors) else 0.0
    extremes = _extremes(given if is_finite else given[given.isfinite()])
    score = channel.sqnr_db if channel else score
    return Closeness(sqnr, largest, None, score, given.numel(), extremes, channel)


def _wrong_channel(truth: Tensor, error: Tensor, step: float) -> WrongChannel | None:
    """The worst of those that stand out. Channels lie along the last axis or, in images, axis 1."""
    found = []
    for axis in {truth.ndim - 1, 1}:
        if not 0 <= axis < truth.ndim or truth.shape[axis] < 2:
            continue
        signals, noises = (_channel_means(x.square(), axis) for x in (truth, error))
        beyond = _channel_means((error - step).clamp_(min=0).square_(), axis) if step else noises
        others = (noises.sum() - noises) / (len(noises) - 1)
        signals = signals.nan_to_num_(0, 0, 0).clamp(min=float(signals.mean()))
        shares = (beyond / signals).where(beyond > _STANDS_OUT * others, 0)
        worst = int(shares.argmax())
        found.append(WrongChannel(axis, worst, decibels(1, float(shares[worst]))))
    return min(found, key=lambda channel: channel.sqnr_db, default=None)


def _channel_means(values: Tensor, axis: int) -> Tensor:
    others = [other_axis for other_axis in range(values.ndim) if other_axis != axis]
    return (values.mean(others) if others else values).double()


def _extremes(values: Tensor) -> tuple[float, float]:
    low, high = values.aminmax() if values.numel() else (math.inf, -math.inf)
    return float(low), float(high)


def _ordinary(values: Tensor) -> Tensor | None:
    """Where they are neither a mask's nor outliers, which would hide any error in the others."""
    low, high = map(float, values.aminmax())
    if low < MASKED <= high:
        kept = values >= MASKED
        return kept & (values.abs() <= _OUTLIER * values[kept].abs().mean())
    limit = _OUTLIER * float(values.abs().mean())
    is_dense = max(-low, high) > limit and int(values.count_nonzero()) > values.numel() / 2
    return values.abs() <= limit if is_dense else None


def varies(values: Tensor) -> bool:
    """A single value does if it is not zero."""
    if values.numel() < 2:
        return bool(values.any())
    return bool((values != values.flatten()[0]).any())


def _of_integers(wanted: Tensor, given: Tensor, ranking: Ranking | None) -> Closeness:
    plain = Ratio()
    plain.compare(wanted.double(), given.double())
    differs = wanted != given
    if ranking and differs.any():
        differs &= ~_are_tied(wanted, given, ranking)
    share = int(differs.sum()) / differs.numel()
    sqnr = decibels(plain.signal, plain.noise)
    extremes = _extremes(wanted.double())
    return Closeness(sqnr, plain.peak, 1 - share, decibels(1, share), wanted.numel(), extremes)


def _are_tied(wanted: Tensor, given: Tensor, ranking: Ranking) -> Tensor:
    scores, axis, slack = ranking
    shape = list(scores.shape)
    count, shape[axis] = shape[axis], -1
    chosen = [
        widen(scores.gather(axis, indices.long().clamp(0, count - 1).reshape(shape)))
        for indices in (wanted, given)
    ]
    is_tied = (chosen[0] == chosen[1]) | ((chosen[0] - chosen[1]).abs() <= slack)
    return is_tied.reshape(wanted.shape) & (given >= 0) & (given < count)
