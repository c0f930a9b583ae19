"""How the scales and zero points of one tensor moved between two programs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchgraphviz.ir import Array, Encoding
from torchgraphviz.ir.text import number_text

_MOST_STEPS = 65_535
_CHUNK = 1 << 16
_KEPT_CHANNELS = 1024


class ChannelChange(NamedTuple):
    channel: int
    old_scale: float
    new_scale: float
    old_zero_point: float
    new_zero_point: float
    ratio: float


class _Movement(NamedTuple):
    moved: int
    zero_point_steps: float
    worst: Array
    """The indices of the scales that moved most, in that order."""


@dataclass(frozen=True)
class ScaleShift:
    """Two static encodings of one form. They can be huge, so one pass finds all that is asked."""

    old: Encoding
    new: Encoding
    tolerance: float

    @property
    def count(self) -> int | None:
        """How many scales or zero points moved. None where a snapshot kept only a summary."""
        return self._movement.moved if self._movement else None

    @cached_property
    def ratio(self) -> float | None:
        """New over old, for the scale that moved most; of a summary, for its extremes."""
        if self._movement:
            return self.channels(1)[0].ratio if self.count else 1.0
        old, new = self.old.summary, self.new.summary
        if old is None or new is None:
            return None
        ends = _ratios(
            *(np.array([summary.scale_min, summary.scale_max]) for summary in (old, new))
        )
        return None if (ends == 1).all() else float(ends[np.argmax(distance(ends))])

    @property
    def zero_point_steps(self) -> float:
        """The furthest that a zero point is known to have moved."""
        return self._movement.zero_point_steps if self._movement else 0.0

    @property
    def steps(self) -> int:
        """The width of the integer range, against which a zero point's move is judged."""
        return min((self.old.qmax or 0) - (self.old.qmin or 0), _MOST_STEPS)

    def channels(self, limit: int) -> list[ChannelChange]:
        """The channels that moved most."""
        if self._movement is None:
            return []
        is_kept = min(limit, self._movement.moved) <= _KEPT_CHANNELS
        indices = (self._movement if is_kept else self._scan(limit)).worst[:limit]
        numbers = [array[indices] for array in self._numbers]
        columns = [array.astype(float).tolist() for array in (*numbers, _ratios(*numbers[:2]))]
        return list(map(ChannelChange._make, zip(indices.tolist(), *columns, strict=True)))

    @property
    def _numbers(self) -> list[Array]:
        given = self.old.scales, self.new.scales, self.old.zero_points, self.new.zero_points
        return [array for array in given if array is not None]

    @cached_property
    def _movement(self) -> _Movement | None:
        lengths = [len(array) for array in self._numbers]
        is_complete = len(lengths) == 4 and len(set(lengths)) == 1
        return self._scan(_KEPT_CHANNELS) if is_complete else None

    def _scan(self, keep: int) -> _Movement:
        """Goes through a chunk at a time, and sorts only what beats the worst so far."""
        count, furthest = 0, 0.0
        worst = np.zeros(0, np.int64)
        sizes = np.zeros(0)
        for start in range(0, len(self._numbers[0]), _CHUNK):
            old, new, old_zero, new_zero = (
                array[start : start + _CHUNK] for array in self._numbers
            )
            size = distance(_ratios(old, new))
            is_moved = size > 1 + self.tolerance
            if (old_zero != new_zero).any():
                shifts = abs(old_zero.astype(float) - new_zero)
                is_moved |= shifts > self.tolerance * self.steps
                is_moved |= np.isnan(old_zero) != np.isnan(new_zero)
                furthest = max(furthest, float(np.fmax.reduce(shifts, initial=0)))
            count += int(np.count_nonzero(is_moved))
            floor = sizes[-1] if len(sizes) == keep else 0
            found = np.flatnonzero(is_moved & (size > floor))
            if len(found) > keep:
                found = found[size[found] >= np.partition(size[found], -keep)[-keep]]
            worst = np.append(worst, found + start)
            sizes = np.append(sizes, size[found])
            order = np.argsort(-sizes, kind="stable")[:keep]
            worst, sizes = worst[order], sizes[order]
        return _Movement(count, furthest, worst)


def _ratios(old: Array, new: Array) -> Array:
    """Taken at float32, which is all that a program keeps of a literal scale when it runs."""
    with np.errstate(all="ignore"):
        is_same = old.astype(np.float32) == new.astype(np.float32)
        return np.where(is_same | (np.isnan(old) & np.isnan(new)), 1.0, new.astype(float) / old)


def distance(ratios: Array | float) -> Array:
    """1 for no change, 2 for doubled or halved, and infinite to or from an invalid scale."""
    with np.errstate(all="ignore"):
        return np.where(np.greater(ratios, 0), np.maximum(ratios, np.divide(1, ratios)), np.inf)


def ratio_text(ratio: float | None) -> str:
    """The ratio, with enough digits that a small change does not read as 1."""
    if ratio is None or ratio == 1:
        return "" if ratio is None else "zero point"
    if 0 < (gap := abs(ratio - 1)) < 0.01:
        return f"×{ratio:.{1 - math.floor(math.log10(gap))}f}"
    return f"×{number_text(ratio)}"
