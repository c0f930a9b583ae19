"""An encoding as tensors that broadcast against the values that it quantizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchgraphviz.ir.dtypes import Array, is_float, widened
from torchgraphviz.ir.encoding import Encoding


@dataclass(frozen=True)
class Grid:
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

    def rounded(self, values: Tensor) -> Tensor:
        """The stored numbers, were there no limits; computed as torch's quantize ops do."""
        steps = values * (1.0 / self.scale)
        return steps if is_float(self.encoding.dtype) else steps.round_().add_(self.zero_point)

    def stored(self, rounded: Tensor) -> Tensor:
        stored = rounded.clamp(self.qmin, self.qmax)
        if is_float(self.encoding.dtype):
            return stored.to(getattr(torch, str(self.encoding.dtype))).to(stored.dtype)
        return stored

    def real(self, stored: Tensor) -> Tensor:
        return (stored - self.zero_point).mul_(self.scale)

    def nearest(self, values: Tensor) -> Tensor:
        """Quantizes and dequantizes a tensor of the original shape."""
        return self.real(self.stored(self.rounded(self.split(values)))).reshape(self.shape)


def grid_of(encoding: Encoding, values: Tensor, computed: Sequence[Tensor] = ()) -> Grid | None:
    """`computed` is the scale and zero point of a dynamic encoding. None if they do not fit."""
    shape = tuple(values.shape)
    if encoding.scales is not None and encoding.zero_points is not None:
        computed = as_tensor(encoding.scales), as_tensor(encoding.zero_points)
    block = _block(encoding, shape)
    if not computed or block is None:
        return None
    # Stored values can be dequantized without their range.
    qmin = -math.inf if encoding.qmin is None else encoding.qmin
    qmax = math.inf if encoding.qmax is None else encoding.qmax
    counts = [size // step for size, step in zip(shape, block, strict=True)]
    scale, zero_point = (*map(torch.as_tensor, computed), torch.zeros(()))[:2]
    if scale.numel() != math.prod(counts) or zero_point.numel() not in (1, scale.numel()):
        return None
    if bool((zero_point == zero_point.flatten()[0]).all()):
        zero_point = zero_point.flatten()[0]
    # Axes without blocks are left whole, since torch is slower the more axes there are.
    axes = [
        (size, size if is_count else 1)
        for pair in zip(counts, block, strict=True)
        for size, is_count in zip(pair, (True, False), strict=True)
        if size != 1
    ]
    blocks, spread = (tuple(axis[side] for axis in axes) for side in (0, 1))
    dtype = torch.promote_types(values.dtype, torch.float32)
    scale, zero_point = (
        each.to(values.device, dtype).reshape(spread if each.numel() > 1 else ())
        for each in (scale, zero_point)
    )
    return Grid(encoding, shape, blocks, scale, zero_point, qmin, qmax)


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(widened(array)))


def _block(encoding: Encoding, shape: tuple[int, ...]) -> list[int] | None:
    block = list(shape)
    if encoding.block is not None and len(encoding.block) == len(shape):
        # A block has a symbolic size only where it spans the axis.
        block = [b if isinstance(b, int) else n for b, n in zip(encoding.block, shape, strict=True)]
    elif encoding.axis is not None and 0 <= encoding.axis < len(shape):
        block[encoding.axis] = 1
    fits = all(step > 0 and size % step == 0 for size, step in zip(shape, block, strict=True))
    return block if fits else None
