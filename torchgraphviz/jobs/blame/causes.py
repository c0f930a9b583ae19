"""What may be wrong with a rounding, each with a remedy that removes that and nothing else.

The evidence only proposes a cause. It is given once a run with its remedy has shrunk the damage.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.ir import Finding, is_float
from torchgraphviz.ir.measured import clipping_advice, share_text
from torchgraphviz.ir.text import counted, dtype_text, number_text, range_text
from torchgraphviz.jobs.blame.evidence import ValueStatistics
from torchgraphviz.jobs.blame.result import CauseKind
from torchgraphviz.run.engine.editing import Rounded
from torchgraphviz.run.engine.grids import Grid, fitted_grid

MASK_MARGIN = 6.0
"""How far a masked score ends up below every other. Softmax gives it 1/400 of their weight."""
_WORTH_A_RUN = 1.5
"""How much finer a remedy must make the step."""
_MOST_OUTLIERS = 8
_FEW = 8
"""Outliers are at most one in this many of an axis's indices."""
_FEW_TOKENS = 4
_SMALLEST_GROUP = 16


class Remedy(NamedTuple):
    kind: CauseKind
    seen: str
    change: str
    """The subject of a sentence that goes on with "gives 40 dB"."""
    requantize: Callable[[Tensor, Tensor, Grid], Tensor]
    """It rounds anew, given the values, the program's rounding of them, and its grid."""
    advice: str = ""

    def __call__(self, rounded: Rounded) -> Tensor:
        grid = rounded.written
        return self.requantize(rounded.values, rounded.restored, grid) if grid else rounded.restored


def remedies(
    evidence: ValueStatistics, sharing: Sequence[ValueStatistics], overflow: Finding | None
) -> Iterator[Remedy]:
    """The most particular first.

    `sharing` holds the other tensors that have this scale, and `overflow` is what `check` says of
    stored numbers that have wrapped.
    """
    if (grid := evidence.grid) is None:
        return
    if invalid := _invalid(grid, is_shared=bool(sharing)):
        yield invalid
        return
    found = [_mismatch(evidence, overflow), _clipping(evidence, grid)]
    if not is_float(grid.encoding.dtype):
        if grid.encoding.scheme == "per-tensor":
            found.insert(1, _stretched(evidence, grid, sharing))
        group, outliers = _group(evidence, grid), _outliers(evidence, grid)
        # A weight can simply be given more scales, which an activation cannot.
        found += [group, outliers]
    yield from filter(None, [*found, _bits(grid, evidence.tensor.is_weight)])


def _mismatch(evidence: ValueStatistics, overflow: Finding | None) -> Remedy | None:
    if evidence.off_grid_noise <= evidence.with_masks.local.noise / 4 < math.inf:
        return None
    advice = ""
    if overflow:
        seen, advice = overflow.summary, overflow.advice
    elif evidence.rounding.read != evidence.rounding.written:
        seen = "Its dequantize has other parameters than its quantize"
    elif evidence.rounding.source is None:
        seen = "Its stored numbers are not those that its float values round to"
    else:
        seen = (
            "The dequantize does not give back what the encoding says, as its dtype is too narrow"
        )

    def exact(values: Tensor, _: Tensor, grid: Grid) -> Tensor:
        return grid.nearest(values)

    return Remedy("mismatch", seen, "Exact rounding", exact, advice)


def _invalid(grid: Grid, is_shared: bool) -> Remedy | None:
    """The scale is not one that an observer has chosen from data."""
    is_broken = ~(grid.scale.isfinite() & (grid.scale != 0))
    if is_broken.any():
        seen = f"A scale is {number_text(float(grid.scale[is_broken][0]))}"
        advice = "Look for NaN or infinity in the weights and the calibration data."
    elif not is_shared and (grid.scale == 1).all() and not grid.zero_point.any():
        seen = "Its scale is 1, as an observer gives without data"
        advice = "Run real data through the prepared model before converting it."
    else:
        return None

    def refitted(values: Tensor, restored: Tensor, grid: Grid) -> Tensor:
        fitted = fitted_grid(grid.encoding, values, grid.is_symmetric)
        return fitted.nearest(values) if fitted else restored

    return Remedy("invalid", seen, "A scale that fits", refitted, advice)


def _clipping(evidence: ValueStatistics, grid: Grid) -> Remedy | None:
    sums = evidence.with_masks
    if not sums.clipped or sums.clipping_noise < sums.local.noise / 100:
        return None
    share = share_text(sums.clipped / evidence.count)
    seen = f"Clipping of {counted(sums.clipped, 'value')} ({share})"
    low, high = evidence.extremes.low, evidence.extremes.high
    if not grid.scale.ndim and low is not None and high is not None:
        low, (start, end) = min(low, evidence.lowest_mask), map(float, grid.ends())
        reached, limit = (high, end) if high - end > start - low else (low, start)
        seen += f": it reaches {number_text(reached)} where its range ends at {number_text(limit)}"
    cut_by = evidence.extremes.cut_by(grid)
    advice = clipping_advice(cut_by) if cut_by or not evidence.tensor.is_weight else ""
    if evidence.tensor.is_weight and grid.encoding.bits == 32:
        advice = "A bias overflows where its weight's scale is tiny; raise the observer's eps."

    def unclipped(values: Tensor, restored: Tensor, grid: Grid) -> Tensor:
        return values.where(grid.is_outside(grid.split(values)).reshape(grid.shape), restored)

    return Remedy("clipping", seen, "Not clipping", unclipped, advice)


def _stretched(
    evidence: ValueStatistics, grid: Grid, sharing: Sequence[ValueStatistics]
) -> Remedy | None:
    """The range is wider than the values need, because of a mask, a neighbour or calibration."""
    low, high = evidence.extremes.low, evidence.extremes.high
    if low is None or high is None or _gain(grid, low, high) < _WORTH_A_RUN:
        return None

    def refitted(values: Tensor, _: Tensor, grid: Grid) -> Tensor:
        rounded = _fitted(grid, low, high).nearest(values)
        is_mask = evidence.sums.mask_in(values)
        return rounded if is_mask is None else values.where(is_mask, rounded)

    start, end = map(float, grid.ends())
    own = range_text(low, high)
    step = number_text(float(grid.scale))
    if evidence.masked and start < low:
        seen = f"A mask stretches its range to {number_text(start)}"
        seen += f", so the other values, {own}, get a step of {step}"
        enough = round(low - high - MASK_MARGIN)
        advice = f"Keep the op in float, or use a milder mask, such as {enough}."
        return Remedy("mask", seen, "A range without the mask", refitted, advice)
    for other in sharing:
        ends = other.extremes.low or 0, other.extremes.high or 0
        if _gain(grid, *ends) * _WORTH_A_RUN <= _gain(grid, low, high):
            seen = (
                f"{evidence.tensor.name} spans {own}, but has a scale shared with the larger "
                f"{other.tensor.id} {other.tensor.name}, {range_text(*ends)}"
            )
            return Remedy("shared", seen, "A scale of its own", refitted)
    seen = f"Its range, {range_text(start, end)}, is far wider than its values, {own}"
    advice = (
        ""
        if evidence.tensor.is_weight
        else "Look for an outlier or a mask in the calibration data."
    )
    return Remedy("range", seen, "A range that fits", refitted, advice)


def _outliers(evidence: ValueStatistics, grid: Grid) -> Remedy | None:
    """A few indices along an axis hold all the values that set the scale. The largest is first."""
    found = []
    for axis, (lows, highs) in evidence.slices.items():
        is_batch = axis == 0 and len(evidence.slices) > 2 and not evidence.tensor.is_weight
        has_own_scales = (grid.encoding.block_shape(grid.shape) or grid.shape)[axis] == 1
        if len(lows) >= _FEW and not is_batch and not has_own_scales:
            peaks, order = torch.maximum(-lows, highs).sort(descending=True, stable=True)
            most = min(_MOST_OUTLIERS, len(peaks) // _FEW)
            # As few as get near to what the most would gain.
            count = int((peaks[:most] > _WORTH_A_RUN * peaks[most]).sum())
            if count and peaks[0] > _WORTH_A_RUN * peaks[count] > 0:
                found.append(
                    (float(peaks[count]), axis, order[:count], order[count:], float(peaks[0]))
                )
    if not found:
        return None
    found.sort(key=lambda candidate: candidate[0])
    rest, axis, outliers, others, peak = found[0]
    low = float(evidence.slices[axis][0][others].min())
    high = float(evidence.slices[axis][1][others].max())

    def without_outliers(values: Tensor, _: Tensor, grid: Grid) -> Tensor:
        indices = outliers[outliers < values.shape[axis]]
        is_outlier = torch.zeros_like(values, dtype=torch.bool).index_fill_(axis, indices, True)
        if grid.encoding.scheme == "per-tensor":
            fitted = _fitted(grid, low, high)
        else:
            fitted = grid.fitted_to(
                grid.split(values.masked_fill(is_outlier, 0)), grid.is_symmetric
            )
        return values.where(is_outlier, fitted.nearest(values))

    def named(axis: int, indices: Tensor) -> str:
        if meaning := evidence.meaning_of(axis):
            noun = meaning if len(indices) == 1 else f"{meaning}s"
        else:
            noun = f"axis {axis} {'index' if len(indices) == 1 else 'indices'}"
        return f"{noun} {', '.join(map(str, indices.tolist()))}"

    seen = f"Outliers in {named(axis, outliers)}"
    if len(found) > 1:
        _, other_axis, other_indices, *_ = found[1]
        seen += f" at {named(other_axis, other_indices)}"
    elif axis == 2:
        seen += _loud_tokens(evidence)
    seen += f" reach {number_text(peak)}, where the rest stay within {number_text(rest)}"
    return Remedy("outliers", seen, "A scale without them", without_outliers)


def _loud_tokens(evidence: ValueStatistics) -> str:
    """Where the outliers are, if they keep to a few tokens."""
    count = evidence.loud_tokens.total()
    if not 0 < count <= evidence.tokens / _FEW_TOKENS:
        return ""
    places = ", ".join(str(place) for place, _ in evidence.loud_tokens.most_common(3))
    return f", on {count:,} of {evidence.tokens:,} tokens (most often at position {places}),"


def _group(evidence: ValueStatistics, grid: Grid) -> Remedy | None:
    """Too many values share a scale."""
    encoding = grid.encoding
    block = grid.encoding.block_shape(grid.shape)
    is_weight = evidence.tensor.is_weight
    if block is None or len(block) < 2 or (encoding.is_static and not is_weight):
        return None
    if math.prod(block) == math.prod(grid.shape):
        outputs = [a for a in range(len(block)) if evidence.meaning_of(a) == "output channel"]
        single = (outputs or [0]) if is_weight else range(len(block) - 1)
        smaller = tuple(1 if axis in single else size for axis, size in enumerate(block))
        seen = "Too large a group: one scale serves the whole tensor"
        change = f"A scale for each {'output channel' if is_weight else 'token'}"
    else:
        axis = max(range(len(block)), key=block.__getitem__)
        size = min(32, block[axis] // 4)
        if size < _SMALLEST_GROUP or not is_weight:
            return None
        smaller = tuple(size if other_axis == axis else 1 for other_axis in range(len(block)))
        seen = f"Too large a group: {math.prod(block):,} values share each scale"
        change = f"A group of {size}"

    def regrouped(values: Tensor, restored: Tensor, grid: Grid) -> Tensor:
        # A size that spans an axis is given as a symbol, since batches may differ in length.
        sides = tuple(
            "all" if side == size > 1 else side for side, size in zip(smaller, shape, strict=True)
        )
        fitted = fitted_grid(replace(encoding, axis=None, block=sides), values, grid.is_symmetric)
        return fitted.nearest(values) if fitted else restored

    shape = grid.shape
    return Remedy("group", seen, change, regrouped)


def _bits(grid: Grid, is_weight: bool) -> Remedy:
    bits = grid.encoding.bits or 8
    more = 8 if bits < 8 else 2 * bits

    def finer(values: Tensor, _: Tensor, grid: Grid) -> Tensor:
        """Rounds more finely over the same range, so that what was clipped still is."""
        within = grid.split(values).clamp(*grid.ends())
        if is_float(grid.encoding.dtype):
            return within.bfloat16().to(values.dtype).reshape(grid.shape)
        step = grid.scale / 2 ** (more - bits)
        return within.div_(step).round_().mul_(step).reshape(grid.shape)

    seen = f"Too few bits: it is {dtype_text(grid.encoding)}"
    if grid.encoding.scheme == "per-block":
        seen += f" in groups of {math.prod(grid.encoding.block_shape(grid.shape) or ()):,}"
    advice = ""
    if more == 16 and not is_weight:
        advice = "A plan's action int16 gives an op that many"
        # Qualcomm's HTP has 16 bits, and refuses an op in float among quantized ones.
        has_16_bits = may_be_qualcomms(grid.encoding)
        advice += "." if has_16_bits else ", if the backend has them; if not, use float."
    return Remedy("bits", seen, f"Using {more} bits", finer, advice)


def _fitted(grid: Grid, low: float, high: float) -> Grid:
    return grid.fitted(grid.scale.new_tensor(low), grid.scale.new_tensor(high), grid.is_symmetric)


def _gain(grid: Grid, low: float, high: float) -> float:
    """How many times finer the step would be with a range that fits."""
    return float(grid.scale.double() / _fitted(grid, low, high).scale) if low < high else 0
