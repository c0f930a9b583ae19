"""How close a value of the runtime is to the program's, each by its kind."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgraphviz.run.grids import Grid
from torchgraphviz.run.tallies import MASKED, Ratio, decibels, widen

_FEW_INTEGERS = 32
"""Fewer class indices or flags than this may agree by chance."""
_OUTLIER = 100
"""Times the mean size. A language model's hidden state has a few values thousands of times that."""


class Closeness(NamedTuple):
    sqnr_db: float
    largest_error: float
    agreement: float | None
    """For integers and booleans, the share that is equal or tied."""
    score: float
    """In decibels, and infinite without error. It leaves out what rounding or a tie allows."""
    evidence: float
    """From 1 on, another computation would hardly have given these values. Batches add up."""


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
    if grid and plain.noise:
        # A value near the middle of two steps may rightly be rounded to either.
        error = (grid.split(given) - grid.split(wanted).clamp(*grid.ends())).abs_()
        beyond = Ratio()
        beyond.add(given, error.sub_(grid.scale / 2).clamp_(min=0))
        score = max(sqnr, decibels(plain.signal, beyond.noise))
    if not grid and plain.noise and (is_kept := _ordinary(wanted)) is not None:
        rest = Ratio()
        rest.compare(wanted[is_kept], given[is_kept])
        if rest.signal:
            score = sqnr = min(sqnr, decibels(rest.signal, rest.noise))
    largest = plain.peak
    if not is_finite or sqnr == -math.inf:
        errors = (wanted - given)[wanted != given].abs().nan_to_num(math.inf, math.inf)
        largest = float(errors.max()) if len(errors) else 0.0
    return Closeness(
        sqnr, largest, None, score, varies(given if is_finite else given[given.isfinite()])
    )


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
    if values.numel() < 2:
        return bool(values.any())
    low, high = values.aminmax()
    return bool(low < high)


def _of_integers(wanted: Tensor, given: Tensor, ranking: Ranking | None) -> Closeness:
    plain = Ratio()
    plain.compare(wanted.double(), given.double())
    differs = wanted != given
    if ranking and differs.any():
        differs &= ~_are_tied(wanted, given, ranking)
    share = int(differs.sum()) / differs.numel()
    evidence = wanted.numel() / _FEW_INTEGERS if varies(wanted.double()) else 0
    sqnr = decibels(plain.signal, plain.noise)
    return Closeness(sqnr, plain.peak, 1 - share, decibels(1, share), evidence)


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
