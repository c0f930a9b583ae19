"""Works out the scales and zero points that a graph computes from its own constants."""

from dataclasses import replace
from functools import cache

import numpy as np

from torchgraphviz.ir.dtypes import Array, numpy_dtype, widened
from torchgraphviz.ir.flow import permutation
from torchgraphviz.ir.op import Op, Ref
from torchgraphviz.ir.sizes import substitute, symbols_in
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.evidence import Evidence, first_argument
from torchgraphviz.quant.tiles import Sizes, Tiles, uniform

_ARITHMETIC = {"mul": np.multiply, "div": np.divide, "add": np.add, "sub": np.subtract}
_DEEPEST = 32


def value_of(argument: object, evidence: Evidence) -> Array | None:
    """The numbers that a literal or constant argument stands for, if they are certain."""
    if not isinstance(argument, Ref):
        array = None if argument is None else np.asarray(argument)
        return None if array is None or array.dtype.kind in "OUS" else widened(array)
    tensor, tiles = evidence.tensor(argument), tiles_of(argument, evidence)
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
    if op.family in ("full", "zeros", "ones"):
        fill = {"zeros": 0, "ones": 1}.get(op.family, given.get("fill_value", given.get("s")))
        return uniform(fill, shape) if isinstance(fill, int | float) else None
    if op.family in (*_ARITHMETIC, "neg", "reciprocal") and result.id in evidence.static:
        family, pair = op.family, (first_argument(op), given.get("other"))
        if family in ("neg", "reciprocal"):
            family, pair = ("sub", (0, pair[0])) if family == "neg" else ("div", (1, pair[0]))
        first, second = ((tiles := operand(each)) and tiles.broadcast(shape) for each in pair)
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
    source, result = evidence.tensor(first_argument(op)), evidence.graph.tensor[op.results[0]]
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
