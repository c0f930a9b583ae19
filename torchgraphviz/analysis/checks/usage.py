"""How much of its range a weight uses, read a few rows at a time."""

import numpy as np

from torchgraphviz.analysis.checks.subject import CannotCheck, numbers_of
from torchgraphviz.ir.dtypes import Array, is_float, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.tensor import Tensor

_CHUNK_ELEMENTS = 1 << 22


def values_of(tensor: Tensor) -> Array:
    array = tensor.values.load() if tensor.values else None
    if array is None or not array.size:
        raise CannotCheck
    return np.atleast_1d(array)


def holds_real_values(tensor: Tensor) -> bool:
    """As a weight does that is quantized only when the program runs."""
    return is_float(tensor.dtype) and not str(tensor.dtype).startswith("float8")


def peak_steps(tensor: Tensor, encoding: Encoding, axis: int = 0) -> Array:
    """For each channel or block, how many steps its largest value lies from zero.

    `axis` is that of the channels when the encoding is per-tensor.
    """
    scales, zero_points = numbers_of(encoding)
    low, high = extremes(tensor, encoding, axis)
    if not {len(scales), len(zero_points)} <= {1, len(low)}:
        raise CannotCheck
    if holds_real_values(tensor):
        return np.asarray(np.where((low == 0) & (high == 0), 0, np.maximum(high, -low) / scales))
    return np.asarray(np.maximum(high - zero_points, zero_points - low))


def extremes(tensor: Tensor, encoding: Encoding, axis: int = 0) -> tuple[Array, Array]:
    """The lowest and highest stored value of each channel or block."""
    array = values_of(tensor)
    axis = axis if encoding.axis is None else encoding.axis
    given = encoding.block or [1 if i == axis else size for i, size in enumerate(array.shape)]
    block = [size for size in given if isinstance(size, int) and size > 0]
    if len(block) != array.ndim or any(n % b for n, b in zip(array.shape, block, strict=True)):
        raise CannotCheck
    spans_rows = block[0] == len(array)
    unit = 1 if spans_rows else block[0]
    step = max(1, _CHUNK_ELEMENTS * len(array) // array.size // unit) * unit
    rest = [x for n, b in zip(array.shape[1:], block[1:], strict=True) for x in (n // b, b)]
    within = tuple(range(1, 2 * array.ndim, 2))
    lows, highs = [], []
    for start in range(0, len(array), step):
        # Mapping the file afresh gives back the pages already read.
        if start and tensor.values and tensor.values.is_mapped:
            array = values_of(tensor)
        rows = widened(array[start : start + step])
        rows = rows.reshape(-1, len(rows) if spans_rows else unit, *rest)
        lows.append(rows.min(within))
        highs.append(rows.max(within))
    low, high = np.concatenate(lows), np.concatenate(highs)
    if spans_rows:
        low, high = low.min(0), high.max(0)
    return np.ravel(low).astype(float), np.ravel(high).astype(float)
