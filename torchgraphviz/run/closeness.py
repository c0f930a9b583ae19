"""How close a value of the runtime is to the program's, each by its kind."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgraphviz.run.grids import Grid
from torchgraphviz.run.tallies import Ratio, decibels, widen

_FEW_INTEGERS = 32
"""Fewer class indices or flags than this may agree by chance."""


class Closeness(NamedTuple):
    sqnr_db: float
    largest_error: float
    agreement: float | None
    """For integers and booleans, the share that is equal or tied."""
    score: float
    """In decibels, and infinite without error. It leaves out what rounding or a tie allows."""
    is_telling: bool
    """The values vary, so that another computation would hardly have given them."""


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
    largest = plain.peak
    if not is_finite or sqnr == -math.inf:
        errors = (wanted - given)[wanted != given].abs().nan_to_num(math.inf, math.inf)
        largest = float(errors.max()) if len(errors) else 0.0
    return Closeness(
        sqnr, largest, None, score, varies(given if is_finite else given[given.isfinite()])
    )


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
    is_telling = wanted.numel() >= _FEW_INTEGERS and varies(wanted.double())
    sqnr = decibels(plain.signal, plain.noise)
    return Closeness(sqnr, plain.peak, 1 - share, decibels(1, share), is_telling)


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
