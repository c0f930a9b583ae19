"""How the stored numbers of a tensor map to real ones: real = scale * (q - zero_point)."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir.dtypes import Array, is_float, storage_bits

Scheme = Literal["per-tensor", "per-channel", "per-block", "dynamic", "unreadable"]


class ScaleSummary(Struct, frozen=True):
    """The digest is equal exactly when the scales, as float32, and the zero points are."""

    count: int
    scale_min: float
    scale_max: float
    zero_point_min: float
    zero_point_max: float
    real_min: float | None
    real_max: float | None
    digest: str


class Encoding(Struct, frozen=True, eq=False, dict=True):
    """`scales` and `zero_points` are flat, read-only and in row-major order of channels or blocks.

    They are None for dynamic and unreadable encodings, and where a snapshot kept only a summary.
    Whatever else the program does not state is None too, and `note` says why.
    """

    scheme: Scheme
    dtype: str | None
    qmin: int | None = None
    qmax: int | None = None
    scales: Array | None = None
    zero_points: Array | None = None
    axis: int | None = None
    block: tuple[int | str, ...] | None = None
    scale_dtype: str = "float32"
    note: str = ""
    saw_no_data: bool = False
    recorded_summary: ScaleSummary | None = None
    is_off: bool = False
    """A fake quantize that is switched off, and so passes values on as they are."""
    unrounded_scales: Array | None = None
    """Those that the program states, where its backend compiles others. No snapshot has them."""

    @property
    def bits(self) -> int | None:
        """The width that the range needs, whatever the storage."""
        if is_float(self.dtype):
            return storage_bits(self.dtype)
        if self.qmin is None or self.qmax is None:
            return None
        return max(self.qmax - self.qmin, 1).bit_length()

    @property
    def is_static(self) -> bool:
        return self.scheme not in ("dynamic", "unreadable")

    def block_shape(self, shape: Sequence[int | str]) -> tuple[int, ...] | None:
        """The values that share a scale, in a tensor of this shape. None if they do not fit it.

        The last block along an axis may be cut short.
        """
        block = list(shape)
        if self.block is not None:
            if len(self.block) != len(shape):
                return None
            # A block has a symbolic size only where it spans the axis.
            block = [b if isinstance(b, int) else n for b, n in zip(self.block, shape, strict=True)]
        elif self.axis is not None:
            if not 0 <= self.axis < len(shape):
                return None
            block[self.axis] = 1
        sizes = tuple(size for size in block if isinstance(size, int) and size > 0)
        return sizes if len(sizes) == len(shape) else None

    def block_counts(self, shape: Sequence[int | str]) -> tuple[int, ...] | None:
        """How many scales a tensor of this shape needs along each axis."""
        block = self.block_shape(shape)
        if block is None or not all(isinstance(size, int) for size in shape):
            return None
        return tuple(-(-int(size) // step) for size, step in zip(shape, block, strict=True))

    def scale_index(self, shape: Sequence[int], position: Sequence[Array]) -> Array | None:
        """Which scale applies at each position, given as one array of indices for each axis."""
        block, counts = self.block_shape(shape), self.block_counts(shape)
        if block is None or counts is None or self.scales is None or self.zero_points is None:
            return None
        if not math.prod(counts) == len(self.scales) == len(self.zero_points):
            return None
        blocks = [along // step for along, step in zip(position, block, strict=True)]
        return np.asarray(np.ravel_multi_index(blocks, counts))

    @property
    def without_nan(self) -> "Encoding":
        """Its other channels, since one NaN would hide their range. Itself if it has no others."""
        scales, zero_points = self.scales, self.zero_points
        if not self.summary or not math.isnan(self.summary.scale_min):
            return self
        if scales is None or zero_points is None or len(scales) != len(zero_points):
            return self
        kept = ~np.isnan(scales)
        return (
            replace(self, scales=scales[kept], zero_points=zero_points[kept])
            if kept.any()
            else self
        )

    @cached_property
    def summary(self) -> ScaleSummary | None:
        scales, zero_points = self.scales, self.zero_points
        if scales is None or zero_points is None:
            return self.recorded_summary
        (zero_min, zero_max), (scale_min, scale_max) = _extremes(zero_points), _extremes(scales)
        uniform = zero_min == zero_max
        zeros = (zero_points[:1] if uniform else zero_points).astype("<f8") + 0.0
        real_min = real_max = None
        with np.errstate(all="ignore"):
            if self.qmin is not None and self.qmax is not None:
                ends = None
                if uniform:
                    # With one zero point the extreme scales decide, which spares a large array.
                    steps = self.qmin - zero_min, self.qmax - zero_min
                    ends = np.array([n * scale for n in steps for scale in (scale_min, scale_max)])
                elif len(zeros) == len(scales):
                    ends = np.array([(end - zeros) * scales for end in (self.qmin, self.qmax)])
                if ends is not None:
                    real_min, real_max = float(ends.min()) + 0.0, float(ends.max()) + 0.0
            digest = hashlib.sha256(np.ascontiguousarray(scales, "<f4").data)
        digest.update(zeros.data)
        extremes = (scale_min, scale_max, zero_min, zero_max, real_min, real_max)
        return ScaleSummary(len(scales), *extremes, digest.hexdigest()[:32])

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        digest = self.summary.digest if self.summary else None
        form = self.scheme, self.dtype, self.qmin, self.qmax, self.axis, self.block
        return *form, digest, self.is_off

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Encoding) and self._identity == other._identity)

    def __ne__(self, other: object) -> bool:
        """A struct does not derive it from `__eq__`, as other classes do."""
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity)


def _extremes(numbers: Array) -> tuple[float, float]:
    """Most arrays here hold one number, or repeat it, and numpy is slow to start a search."""
    if numbers.size == 1 or numbers.strides == (0,):
        return float(numbers.flat[0]), float(numbers.flat[0])
    return float(numbers.min()), float(numbers.max())


def frozen_numbers(scales: Array, zero_points: Array) -> tuple[Array, Array]:
    """Flat read-only copies, so that training on does not change a graph already read."""
    scales = scales.flatten()
    fits = scales.size > 1 and zero_points.size in (1, scales.size)
    if fits and zero_points.min() == zero_points.max():
        zero_points = np.broadcast_to(zero_points.flat[0], scales.shape)
    else:
        zero_points = zero_points.flatten()
    scales.flags.writeable = zero_points.flags.writeable = False
    return scales, zero_points


def have_same_scales(first: Encoding, second: Encoding) -> bool | None:
    """Whether the scales and zero points agree, whatever the form. None if they are not at hand.

    A scale that was computed in doubles may differ from its float32 twin in the last place.
    """
    if first.summary is None or second.summary is None:
        return None
    if first.summary.digest == second.summary.digest:
        return True
    if first.scales is None or second.scales is None:
        return None
    if first.scales.shape != second.scales.shape or np.any(first.zero_points != second.zero_points):
        return False
    return bool(np.allclose(first.scales, second.scales, rtol=1e-6, atol=0, equal_nan=True))
