"""How much of its range a weight uses, read a few rows at a time."""

from dataclasses import replace

import numpy as np

from torchgraphviz.analysis.checks.context import CannotCheck, numbers_of
from torchgraphviz.ir.dtypes import Array, is_real, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.tensor import Tensor

_CHUNK_ELEMENTS = 1 << 22


def values_of(tensor: Tensor) -> Array:
    array = tensor.values.load() if tensor.values else None
    if array is None or not array.size:
        raise CannotCheck
    return np.atleast_1d(array)


def peak_steps(tensor: Tensor, encoding: Encoding, axis: int = 0) -> Array:
    """For each channel or block, how many steps its largest value lies from zero.

    `axis` is that of the channels when the encoding is per-tensor.
    """
    scales, zero_points = numbers_of(encoding)
    low, high = extremes(tensor, encoding, axis)
    if not {len(scales), len(zero_points)} <= {1, len(low)}:
        raise CannotCheck
    if is_real(tensor.dtype):
        return np.asarray(np.where((low == 0) & (high == 0), 0, np.maximum(high, -low) / scales))
    return np.asarray(np.maximum(high - zero_points, zero_points - low))


def extremes(tensor: Tensor, encoding: Encoding, axis: int = 0) -> tuple[Array, Array]:
    """The lowest and highest stored value of each channel or block."""
    array = values_of(tensor)
    by_channel = replace(encoding, axis=axis) if encoding.scheme == "per-tensor" else encoding
    block, counts = by_channel.block_shape(array.shape), by_channel.block_counts(array.shape)
    if block is None or counts is None:
        raise CannotCheck
    spans_rows = counts[0] == 1
    unit = 1 if spans_rows else block[0]
    step = max(1, _CHUNK_ELEMENTS * len(array) // array.size // unit) * unit
    rest = [size for pair in zip(counts[1:], block[1:], strict=True) for size in pair]
    within = tuple(range(1, 2 * array.ndim, 2))
    lows, highs = [], []
    for start in range(0, len(array), step):
        # Mapping the file afresh gives back the pages already read.
        if start and tensor.values and tensor.values.is_mapped:
            array = values_of(tensor)
        rows = widened(array[start : start + step])
        # A block that is cut short is filled up with its last value, which changes no extreme.
        missing = [(0, -size % n) for size, n in zip(rows.shape, (unit, *block[1:]), strict=True)]
        rows = np.pad(rows, missing, "edge") if np.any(missing) else rows
        rows = rows.reshape(-1, len(rows) if spans_rows else unit, *rest)
        lows.append(rows.min(within))
        highs.append(rows.max(within))
    low, high = np.concatenate(lows), np.concatenate(highs)
    if spans_rows:
        low, high = low.min(0), high.max(0)
    return np.ravel(low).astype(float), np.ravel(high).astype(float)
