"""Follows stored integers through arithmetic, for as long as they are `scale * (q - zero_point)`.

Each step changes the two terms, so order and spelling do not matter. After `q.float() * s + low`
the scale is `s` and the zero point `-low / s`. A step that does not fit ends the chain.
"""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Argument, Encoding, Op, Ref, Tensor, is_float, is_real
from torchgraphviz.ir.dtypes import full_range
from torchgraphviz.ir.families import REARRANGING
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.op import Parameters
from torchgraphviz.quant.constants import Tiles, sizes_of, tiles_of, uniform, viewed
from torchgraphviz.quant.evidence import Evidence, first_argument
from torchgraphviz.quant.parameters import encoding_from, stated_range, whole_of, why_unread

ARITHMETIC = frozenset({"mul", "div", "add", "sub", "rsub", "neg", "addcmul"})
_LOST_RANGE = "the integer range is no longer in the graph"
_NEARLY_WHOLE = 1e-4


class Affine(Struct, frozen=True):
    """Both terms are in the shape of `source`. Without a scale, it is 1."""

    source: Tensor
    start: str
    """The id of the integers: `source` itself, or what a quantize made of it."""
    views: tuple[Op, ...] = ()
    scale: Tiles | None = None
    zero_point: Tiles | None = None
    parameters: tuple[Argument, ...] = ()
    """What went into the terms."""
    scale_dtype: str | None = None
    bounds: tuple[int, int] | None = None

    def scaled(self, factor: Argument, evidence: Evidence, power: int = 1) -> "Affine | None":
        if (tiles := self._placed(factor, evidence)) is None:
            return None
        if self.scale or power < 0:
            so_far = self.scale or uniform(1, tiles.shape)
            tiles = so_far.combined(tiles, np.multiply if power > 0 else np.divide)
        stored = evidence.tensor(evidence.origin(factor))
        dtype = stored.dtype if stored and not self.scale and is_real(stored.dtype) else None
        return replace(self, scale=tiles, scale_dtype=dtype)._checked(factor)

    def shifted(self, term: Argument, evidence: Evidence, times: float = 1) -> "Affine | None":
        """Adds `times * term`."""
        if (tiles := self._placed(term, evidence)) is None:
            return None
        one = uniform(1, tiles.shape)
        steps = tiles.combined(self.scale or one, lambda a, s: np.where(a == 0, 0, times * a / s))
        zero_point = (self.zero_point or uniform(0, tiles.shape)).combined(steps, np.subtract)
        return replace(self, zero_point=zero_point)._checked(term)

    def encoding(self, evidence: Evidence, written: Encoding | None = None) -> Encoding:
        """`written` is that of the quantize which made the integers."""
        shape = sizes_of(self.source) or ()
        scale, zero_point = self.scale or uniform(1, shape), self.zero_point or uniform(0, shape)
        counts = scale.finest(zero_point)
        scale = scale.spread(counts)
        zero_points = zero_point.spread(counts).numbers
        reason = ""
        if scale.numbers is None or zero_points is None:
            unknown = (p for p in self.parameters if _has_no_numbers(p, evidence))
            reason = why_unread(next(unknown, None), evidence)
        elif not np.isfinite(zero_points).all():
            reason = "an offset is added where the scale is 0"
        elif abs(zero_points - zero_points.round()).max() < _NEARLY_WHOLE:
            zero_points = zero_points.round().astype(np.int64)
        dtype, extent = self.source.dtype, self.bounds
        if written:
            dtype = written.dtype
        if written and written.qmin is not None and written.qmax is not None:
            extent = written.qmin, written.qmax
        extent = extent or stated_range(whole_of(self.source, evidence))
        extent = extent or (full_range(dtype) if is_float(dtype) else None)
        # Where one number spans an axis, the block has that axis's own, maybe symbolic, size.
        block = tuple(-1 if n == 1 else size for n, size in zip(counts, scale.block, strict=True))
        given = Parameters(
            scale=scale.numbers,
            zero_point=zero_points,
            dtype=dtype,
            quant_min=extent[0] if extent else None,
            quant_max=extent[1] if extent else None,
            block_size=block if math.prod(counts) > 1 else None,
            scale_dtype=self.scale_dtype,
            range_unknown=extent is None,
            is_dynamic=any(map(evidence.varies, self.parameters)),
            note="" if extent else _LOST_RANGE,
            unreadable=reason,
        )
        return encoding_from(given, self.source.shape, evidence)

    def as_stored(self, tiles: Tiles | None, evidence: Evidence) -> Tiles | None:
        """Tiles of the present view, in the shape of the source."""
        for view in reversed(self.views):
            tiles = tiles and viewed(tiles, view, evidence, backwards=True)
        return tiles

    def _placed(self, argument: Argument, evidence: Evidence) -> Tiles | None:
        """An operand that broadcasts against the present view, in the shape of the source."""
        seen = evidence.graph.tensor[self.views[-1].results[0]] if self.views else self.source
        tiles = tiles_of(argument, evidence)
        shape = sizes_of(seen)
        return self.as_stored(
            tiles.broadcast(shape) if tiles and shape is not None else None, evidence
        )

    def _checked(self, parameter: Argument) -> "Affine | None":
        """A number for every element of a matrix is another matrix, and no scale."""
        terms = [term for term in (self.scale, self.zero_point) if term]
        shape = terms[0].shape
        counts = terms[0].finest(terms[-1])
        if counts == shape and sum(size > 1 for size in shape) > 1:
            return None
        return replace(self, parameters=(*self.parameters, parameter))


def _has_no_numbers(argument: Argument, evidence: Evidence) -> bool:
    tiles = tiles_of(argument, evidence)
    return tiles is None or tiles.numbers is None


def after(op: Op, id: str, chain: Affine, evidence: Evidence) -> Affine | None:
    """What the op makes of the tensor `id`, or None if its result is no longer of this form."""
    before, result = evidence.graph.tensor[id], evidence.graph.tensor[op.results[0]]
    is_first = first_argument(op) == Ref(id)
    if op.family in REARRANGING:
        if not is_first or not _keeps_values(before, result, op):
            return None
        is_view = op.family in ("reshape", "transpose")
        return replace(chain, views=(*chain.views, op)) if is_view else chain
    if op.family == "clamp":
        # The reference representation clamps the stored integers once more.
        bounds = whole_bounds(op)
        is_idle = bounds and not chain.parameters and _lies_within(chain, *bounds)
        return replace(chain, bounds=bounds) if is_idle else None
    if op.family not in ARITHMETIC or before.shape != result.shape:
        return None
    found = _computed(op, id, chain, evidence)
    if found and not is_real(result.dtype):
        return found if _cannot_wrap(found, result) else None
    return found


def _computed(op: Op, id: str, chain: Affine, evidence: Evidence) -> Affine | None:
    given = op.arguments
    if op.family == "neg":
        return chain.scaled(-1, evidence)
    if op.family == "addcmul":
        factors = [given.get("tensor1"), given.get("tensor2")]
        if factors.count(Ref(id)) != 1 or given.get("value", 1) != 1:
            return None
        product = chain.scaled(factors[1 - factors.index(Ref(id))], evidence)
        return product.shifted(first_argument(op), evidence) if product else None
    left, right = [*given.values(), None][:2]
    if op.family == "rsub":
        left, right = right, left
    alpha = given.get("alpha", 1)
    is_left = left == Ref(id)
    if left == right or given.get("rounding_mode") or not isinstance(alpha, int | float):
        return None
    if op.family == "mul":
        return chain.scaled(right if is_left else left, evidence)
    if op.family == "div":
        return chain.scaled(right, evidence, power=-1) if is_left else None
    times = alpha if op.family == "add" else -alpha
    if is_left:
        return chain.shifted(right, evidence, times)
    product = chain if times == 1 else chain.scaled(times, evidence)
    return product.shifted(left, evidence) if product else None


def whole_bounds(op: Op) -> tuple[int, int] | None:
    """The two limits of a clamp, if they are whole numbers."""
    low, high = result_bounds(op)
    is_whole = op.family == "clamp" and float(low).is_integer() and float(high).is_integer()
    return (int(low), int(high)) if is_whole else None


def _keeps_values(before: Tensor, result: Tensor, op: Op) -> bool:
    if before.dtype == result.dtype:
        return True
    old, new = full_range(before.dtype), full_range(result.dtype)
    is_wider = bool(old and new and new[0] <= old[0] and old[1] <= new[1])
    return op.family == "cast" and (
        is_real(result.dtype) or (is_wider and not is_float(before.dtype))
    )


def _lies_within(chain: Affine, low: float, high: float) -> bool:
    """Whether the stored integers do, as far as is known."""
    stats = chain.source.stats if chain.start == chain.source.id else None
    extent = (stats.low, stats.high) if stats else chain.bounds
    return extent is None or (low <= extent[0] and extent[1] <= high)


def _cannot_wrap(chain: Affine, result: Tensor) -> bool:
    """`q - 8` in uint8 is not what it seems wherever q is under 8."""
    limits = full_range(result.dtype)
    if chain.scale or not chain.zero_point or not limits:
        return False
    zero_points = chain.zero_point.numbers
    if zero_points is None:
        return True
    return _lies_within(chain, limits[0] + zero_points.max(), limits[1] + zero_points.min())
