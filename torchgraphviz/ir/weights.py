"""The real values behind quantized weights."""

import numpy as np

from torchgraphviz.ir.dtypes import Array, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.values import sample_positions

_PROBES = 64


def scale_index(
    encoding: Encoding, shape: tuple[int, ...], position: tuple[Array, ...]
) -> Array | None:
    """Which scale applies at each position, given as one array of indices per axis.

    None if the scales do not fit the shape.
    """
    block = list(shape)
    if encoding.axis is not None and 0 <= encoding.axis < len(shape):
        block[encoding.axis] = 1
    elif encoding.block is not None:
        block = [size for size in encoding.block if isinstance(size, int)]
    if len(block) != len(shape) or 0 in block or encoding.scales is None:
        return None
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    if encoding.zero_points is None or not np.prod(counts) == len(encoding.scales) == len(
        encoding.zero_points
    ):
        return None
    index: Array = np.zeros((), np.int64)
    for along, step, count in zip(position, block, counts, strict=True):
        index = index * count + along // step
    return index


def is_quantized_from(weight: Tensor, original: Tensor) -> bool | None:
    """Whether samples of the original round to the weight's. None if there is no data."""
    stored, real = (t.values.load() if t.values else None for t in (weight, original))
    encoding = weight.encodings[0]
    if stored is None or real is None or encoding.scales is None or encoding.zero_points is None:
        return None
    if stored.shape != real.shape or not stored.size or real.dtype.kind in "biuc":
        return False
    stored, real = np.atleast_1d(stored, real)
    position = np.unravel_index(sample_positions(stored.size, _PROBES), stored.shape)
    index = scale_index(encoding, stored.shape, position)
    if index is None:
        return None
    with np.errstate(all="ignore"):
        steps = widened(real[position]).astype(float) / encoding.scales[index]
        expected = steps + encoding.zero_points[index]
        if encoding.qmin is not None and encoding.qmax is not None:
            expected = expected.clip(encoding.qmin, encoding.qmax)
        # float8 rounds by up to a sixteenth of the value, and float32 division a little too.
        slack = 1e-2 if stored.dtype.kind in "iu" else 0.13
        return bool(np.allclose(widened(stored[position]), expected, rtol=slack, atol=0.51))
