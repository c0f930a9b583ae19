"""An encoding as tensors that broadcast against the values that it quantizes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from torchgraphviz.ir import Array, Encoding, is_float, widened

_ROUNDING = 0.501
"""Steps beyond the range that cost no more than rounding. Symmetric schemes put values there."""


class Grid(Struct, frozen=True):
    """The values that an encoding can hold. It works on tensors that have been through `split`."""

    encoding: Encoding
    shape: tuple[int, ...]
    blocks: tuple[int, ...]
    """The shape with each axis as two: the number of blocks, and the size of one."""
    scale: Tensor
    zero_point: Tensor
    qmin: float
    qmax: float

    def split(self, values: Tensor) -> Tensor:
        return values.reshape(self.blocks)

    def steps(self, values: Tensor) -> Tensor:
        """The stored numbers, were there neither rounding nor limits."""
        return (values / self.scale).add_(self.zero_point)

    def stored(self, values: Tensor) -> Tensor:
        """Computed as torch's quantize ops do, which add a whole zero point after rounding."""
        steps = values * (1.0 / self.scale)
        if is_float(self.encoding.dtype):
            narrow = getattr(torch, str(self.encoding.dtype))
            return steps.clamp_(self.qmin, self.qmax).to(narrow).to(values.dtype)
        if bool((self.zero_point % 1).any()):
            return steps.add_(self.zero_point).round_().clamp_(self.qmin, self.qmax)
        return steps.round_().add_(self.zero_point).clamp_(self.qmin, self.qmax)

    def real(self, stored: Tensor) -> Tensor:
        return (stored - self.zero_point).mul_(self.scale)

    def ends(self) -> tuple[Tensor, Tensor]:
        """The real range, for each scale."""
        return (self.qmin - self.zero_point) * self.scale, (
            self.qmax - self.zero_point
        ) * self.scale

    def is_outside(self, values: Tensor) -> Tensor:
        steps = self.steps(values)
        return (steps < self.qmin - _ROUNDING) | (steps > self.qmax + _ROUNDING)

    def within(self, values: Tensor, bounds: tuple[float, float]) -> Tensor:
        """The values without what an activation with these bounds removes, which may be clipped."""
        low, high = self.ends()
        return values.clamp(low.clamp(max=bounds[0]), high.clamp(min=bounds[1]))

    def nearest(self, values: Tensor) -> Tensor:
        """Quantizes and dequantizes a tensor of the original shape."""
        return self.real(self.stored(self.split(values))).reshape(self.shape)

    def only(self, kept: Tensor) -> "Grid":
        """The grid of the split values that are kept, in a row."""
        scale, zero_point = (
            numbers.expand(kept.shape)[kept] if numbers.ndim else numbers
            for numbers in (self.scale, self.zero_point)
        )
        return replace(self, blocks=(int(kept.sum()),), scale=scale, zero_point=zero_point)

    def fitted(self, low: Tensor, high: Tensor, is_symmetric: bool) -> "Grid":
        """The same grid with the scales that a min-max observer gives for these ranges."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        least = torch.finfo(low.dtype).tiny
        if is_symmetric:
            scale = torch.maximum(-low, high) / ((self.qmax - self.qmin) / 2)
            middle = math.ceil((self.qmin + self.qmax) / 2)
            return replace(self, scale=scale.clamp(min=least), zero_point=low.new_tensor(middle))
        scale = ((high - low) / (self.qmax - self.qmin)).clamp(min=least)
        return replace(self, scale=scale, zero_point=self.qmin - (low / scale).round())

    def fitted_to(self, values: Tensor, is_symmetric: bool) -> "Grid":
        """Fits each scale to those of the split values that share it."""
        block = self.encoding.block_shape(self.shape) or self.shape
        missing = [-size % step for size, step in zip(self.shape, block, strict=True)]
        if any(missing):
            # Zeros fill up the blocks that are cut short, and lie within every range.
            whole = values.reshape(self.shape)
            padded = pad(whole, [end for size in reversed(missing) for end in (0, size)])
            even = fitted_grid(self.encoding, padded, is_symmetric)
            blank = replace(self.encoding, scales=None, zero_points=None)
            return (even and grid_of(blank, whole, [even.scale, even.zero_point])) or self
        spread = self.scale.shape or (1,) * values.ndim
        axes = [axis for axis, count in enumerate(spread) if count == 1]
        if not axes:
            return self.fitted(values, values, is_symmetric)
        return self.fitted(values.amin(axes, True), values.amax(axes, True), is_symmetric)

    @property
    def is_symmetric(self) -> bool:
        return bool((self.zero_point == math.ceil((self.qmin + self.qmax) / 2)).all())


def grid_of(encoding: Encoding, values: Tensor, computed: Sequence[Tensor] = ()) -> Grid | None:
    """`computed` is the scale, and any zero point, of a dynamic encoding. None for a misfit."""
    shape = tuple(values.shape)
    block, counts = encoding.block_shape(shape), encoding.block_counts(shape)
    if encoding.scales is not None and encoding.zero_points is not None:
        zero_points = encoding.zero_points
        # One zero point for all is a view with no stride, which copying would spell out.
        computed = (
            as_tensor(encoding.scales),
            as_tensor(zero_points if any(zero_points.strides) else zero_points[:1]),
        )
    if not computed or block is None or counts is None:
        return None
    dtype = (
        torch.promote_types(values.dtype, torch.float32) if values.itemsize > 1 else torch.float32
    )
    scale = torch.as_tensor(computed[0]).detach().to(values.device, dtype)
    zero_point = torch.as_tensor(computed[1] if len(computed) > 1 else 0).detach().to(scale)
    if encoding.scheme == "per-channel" and scale.numel() == 1:
        # An observer that saw no data gives one scale, which torch uses for every channel.
        scale = scale.flatten().repeat(math.prod(counts))
    if scale.numel() != math.prod(counts) or zero_point.numel() not in (1, scale.numel()):
        return None
    if bool((zero_point == zero_point.flatten()[0]).all()):
        zero_point = zero_point.flatten()[0]
    scale, zero_point = (
        numbers.reshape(counts if numbers.numel() > 1 else ()) for numbers in (scale, zero_point)
    )
    blocks, spread = [], []
    for axis, (size, count, step) in enumerate(zip(shape, counts, block, strict=True)):
        if count == 1:
            step = size
        elif size % step:
            # The last block is cut short, so each index gets its own copy of its block's scale.
            owners = torch.arange(size, device=values.device) // step
            scale, zero_point = (
                e.index_select(axis, owners) if e.ndim else e for e in (scale, zero_point)
            )
            count, step = size, 1
        # Axes of size 1 are left out, since torch is slower the more axes there are.
        blocks += [size for size in (count, step) if size != 1]
        spread += [scales for scales, size in ((count, count), (1, step)) if size != 1]
    scale, zero_point = (
        numbers.reshape(spread) if numbers.ndim else numbers for numbers in (scale, zero_point)
    )
    # Stored values can be dequantized without their range.
    qmin = -math.inf if encoding.qmin is None else encoding.qmin
    qmax = math.inf if encoding.qmax is None else encoding.qmax
    return Grid(encoding, shape, tuple(blocks), scale, zero_point, qmin, qmax)


def fitted_grid(encoding: Encoding, values: Tensor, is_symmetric: bool) -> Grid | None:
    """The encoding's layout, with scales chosen from the values as a dynamic quantize does."""
    counts = encoding.block_counts(values.shape)
    blank = replace(encoding, scales=None, zero_points=None)
    grid = None if counts is None else grid_of(blank, values, [torch.ones(counts)])
    return (
        grid.fitted_to(grid.split(values), is_symmetric) if grid and grid.qmax < math.inf else None
    )


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(widened(array)))
