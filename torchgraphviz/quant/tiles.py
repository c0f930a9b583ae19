"""Numbers that each cover one block of a tensor, as scales do, followed through views.

Scales of shape [8, 2, 1] that multiply a weight viewed as [8, 2, 32] are tiles with counts
(8, 2, 1). Reshaped to the stored [8, 64], they have counts (8, 2): blocks of 32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torchgraphviz.ir.dtypes import Array

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Tiles:
    shape: Sizes
    counts: Sizes
    """How many numbers there are along each axis. Each divides the axis."""
    numbers: Array | None = None
    """Of shape `counts`, if they are known."""

    @property
    def block(self) -> Sizes:
        return tuple(size // count for size, count in zip(self.shape, self.counts, strict=True))

    def broadcast(self, shape: Sizes) -> "Tiles | None":
        added = (1,) * (len(shape) - len(self.shape))
        pairs = zip(added + self.shape, shape, strict=False)
        if len(shape) < len(self.shape) or any(own not in (1, size) for own, size in pairs):
            return None
        return self._with(shape, added + self.counts)

    def transposed(self, order: Sizes) -> "Tiles":
        numbers = None if self.numbers is None else self.numbers.transpose(order)
        shape, counts = (
            tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.counts)
        )
        return Tiles(shape, counts, numbers)

    def reshaped(self, shape: Sizes) -> "Tiles | None":
        """None if the values that share a number are no longer one block."""
        if math.prod(shape) != math.prod(self.shape):
            return None
        # In row-major order, stretches in which the number changes alternate with those in which
        # it stays. Each new axis takes its length from the front, and may not change after staying.
        stretches: list[list[int]] = []
        for pair in zip(self.counts, self.block, strict=True):
            for length, changes in zip(pair, (True, False), strict=True):
                if stretches and stretches[-1][1] == changes:
                    stretches[-1][0] *= length
                elif length > 1:
                    stretches.append([length, changes])
        counts = []
        for size in shape:
            count = taken = 1
            while taken < size:
                length, is_changing = stretches[0]
                step = min(length, size // taken)
                if length % step or size // taken % step or (is_changing and taken > count):
                    return None
                count, taken = count * (step if is_changing else 1), taken * step
                stretches[:1] = [[length // step, is_changing]] if step < length else []
            counts.append(count)
        return self._with(shape, tuple(counts))

    def spread(self, counts: Sizes) -> "Tiles":
        """The same numbers, repeated to finer counts."""
        numbers = self.numbers
        for axis, (own, wanted) in enumerate(zip(self.counts, counts, strict=True)):
            if numbers is not None and own != wanted:
                numbers = numbers.repeat(wanted // own, axis)
        return Tiles(self.shape, counts, numbers)

    def finest(self, other: "Tiles") -> Sizes:
        return tuple(map(math.lcm, self.counts, other.counts))

    def combined(self, other: "Tiles", function: Callable[[Array, Array], Array]) -> "Tiles":
        """Works in doubles. Both must have the same shape."""
        counts = self.finest(other)
        if self.numbers is None or other.numbers is None:
            return Tiles(self.shape, counts)
        first, second = (np.asarray(each.spread(counts).numbers, float) for each in (self, other))
        with np.errstate(all="ignore"):
            return Tiles(self.shape, counts, np.asarray(function(first, second)))

    def _with(self, shape: Sizes, counts: Sizes) -> "Tiles":
        return Tiles(shape, counts, None if self.numbers is None else self.numbers.reshape(counts))


def uniform(number: float, shape: Sizes = ()) -> Tiles:
    ones = (1,) * len(shape)
    return Tiles(shape, ones, np.full(ones, number))
