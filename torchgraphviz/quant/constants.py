"""Works out the scales and zero points that a graph computes from its own constants.

They are followed through views as tiles. Scales of shape [8, 2, 1] that multiply a weight viewed as
[8, 2, 32] have counts (8, 2, 1). Reshaped to the stored [8, 64], they have (8, 2): blocks of 32.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Array, Op, Ref, Tensor, widened
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.families import FILLS
from torchgraphviz.ir.flow import permutation
from torchgraphviz.ir.sizes import substitute, symbols_in
from torchgraphviz.quant.evidence import Evidence, first_argument

Sizes = tuple[int, ...]
_ARITHMETIC = {"mul": np.multiply, "div": np.divide, "add": np.add, "sub": np.subtract}
_DEEPEST = 32


class Tiles(Struct, frozen=True):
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
                count = count * (step if is_changing else 1)
                taken = taken * step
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
        first, second = (np.asarray(tiles.spread(counts).numbers, float) for tiles in (self, other))
        with np.errstate(all="ignore"):
            return Tiles(self.shape, counts, np.asarray(function(first, second)))

    def _with(self, shape: Sizes, counts: Sizes) -> "Tiles":
        return Tiles(shape, counts, None if self.numbers is None else self.numbers.reshape(counts))


def uniform(number: float, shape: Sizes = ()) -> Tiles:
    ones = (1,) * len(shape)
    return Tiles(shape, ones, np.full(ones, number))


def value_of(argument: object, evidence: Evidence) -> Array | None:
    """The numbers that a literal or constant argument stands for, if they are certain."""
    if not isinstance(argument, Ref):
        array = None if argument is None else np.asarray(argument)
        return None if array is None or array.dtype.kind in "OUS" else widened(array)
    tensor = evidence.tensor(argument)
    tiles = tiles_of(argument, evidence)
    if tiles is None or tensor is None or tiles.shape != tensor.shape:
        return None
    return tiles.spread(tiles.shape).numbers


def tiles_of(argument: object, evidence: Evidence, depth: int = 0) -> Tiles | None:
    """The argument without its repeats. It has no numbers if we cannot compute them."""
    if isinstance(argument, int | float):
        return uniform(argument)
    tensor, op = evidence.tensor(argument), evidence.producer(argument)
    if tensor is None or (shape := sizes_of(tensor)) is None:
        return None
    values = evidence.values_of(tensor)
    if op and depth < _DEEPEST and (found := _computed(op, tensor, shape, evidence, depth)):
        dtype = numpy_dtype(tensor.dtype or "")
        if found.numbers is None or dtype is None:
            return replace(found, numbers=None)
        with np.errstate(all="ignore"):
            return replace(found, numbers=widened(found.numbers.astype(dtype, copy=False)))
    array = values.load() if values else None
    return Tiles(
        shape, shape, widened(array) if array is not None and array.shape == shape else None
    )


def _computed(op: Op, result: Tensor, shape: Sizes, evidence: Evidence, depth: int) -> Tiles | None:
    def operand(argument: object) -> Tiles | None:
        return tiles_of(argument, evidence, depth + 1)

    given = op.arguments
    if op.family in FILLS:
        fill = {"zeros": 0, "ones": 1}.get(op.family, given.get("fill_value", given.get("s")))
        return uniform(fill, shape) if isinstance(fill, int | float) else None
    if op.family in (*_ARITHMETIC, "neg", "reciprocal") and result.id in evidence.static:
        family = op.family
        pair = (first_argument(op), given.get("other"))
        if family in ("neg", "reciprocal"):
            family, pair = ("sub", (0, pair[0])) if family == "neg" else ("div", (1, pair[0]))
        first, second = (
            (tiles := operand(argument)) and tiles.broadcast(shape) for argument in pair
        )
        is_plain = given.get("alpha", 1) == 1 and given.get("rounding_mode") is None
        return (
            first.combined(second, _ARITHMETIC[family]) if first and second and is_plain else None
        )
    if op.family not in ("copy", "cast", "reshape", "transpose", "expand", "repeat"):
        return None
    if (source := operand(first_argument(op))) is None:
        return None
    if op.kind == "repeat_interleave" and isinstance(given.get("repeats"), int):
        return replace(source, shape=shape) if len(shape) == len(source.shape) else None
    if op.family in ("expand", "repeat"):
        return source.broadcast(shape)
    return viewed(source, op, evidence)


def viewed(tiles: Tiles, op: Op, evidence: Evidence, backwards: bool = False) -> Tiles | None:
    """The tiles of a rearranging op's result from those of its input, or the other way round."""
    source = evidence.tensor(first_argument(op))
    result = evidence.graph.tensor[op.results[0]]
    if op.family == "transpose":
        order = permutation(op, len(tiles.shape))
        if order is not None and backwards:
            order = tuple(order.index(axis) for axis in range(len(order)))
        return None if order is None else tiles.transposed(order)
    if source is None or (op.family == "reshape" and source.dtype != result.dtype):
        return None  # This is a view of the same bytes as other numbers.
    shape = sizes_of(source if backwards else result)
    return None if shape is None else tiles.reshaped(shape)


def sizes_of(tensor: Tensor) -> Sizes | None:
    """The shape in numbers. A large number stands in for each symbol, since only ratios matter."""
    if tensor.shape is None or 0 in tensor.shape:
        return None
    sizes = [substitute(n, {name: _stand_in(name) for name in symbols_in(n)}) for n in tensor.shape]
    numbers = tuple(size for size in sizes if isinstance(size, int) and size > 0)
    return numbers if len(numbers) == len(sizes) else None


@cache
def _stand_in(symbol: str) -> int:
    return 1_000_003 + 2 * sum(symbol.encode())
