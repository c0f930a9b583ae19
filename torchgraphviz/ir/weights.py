"""What a quantized weight was made from, and how much room it needs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from torchgraphviz.ir.dtypes import Array, is_real, storage_bits, widened
from torchgraphviz.ir.sizes import element_count
from torchgraphviz.ir.tensor import Tensor, Values, sample_positions

_PROBES = 64


class FloatOriginals:
    """Finds, among some float tensors, the one that a weight was quantized from."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._floats: dict[object, list[Tensor]] = defaultdict(list)
        """By the shape of a row."""
        for tensor in tensors:
            if tensor.is_stored and is_real(tensor.dtype) and tensor.shape is not None:
                self._floats[tensor.shape[1:]].append(tensor)
        self._candidates: dict[object, list[Tensor]] = {}
        self._signs: dict[object, Array] = {}

    def candidates(self, weight: Tensor) -> list[Tensor]:
        """Those of its shape, and the parts of attention's joined weights that are."""
        if (shape := weight.shape) not in self._candidates:
            alike = self._floats.get(shape[1:], []) if shape is not None else []
            found = self._candidates[shape] = [tensor for tensor in alike if tensor.shape == shape]
            for tensor in alike if shape else ():
                if "in_proj" in tensor.name and tensor.shape != shape:
                    found += _thirds(tensor, weight)
        return self._candidates[shape]

    def of(self, weight: Tensor) -> Tensor | None:
        """The one that reading linked to it, or that has its name, or else its values."""
        for tensor in self.candidates(weight):
            if tensor.id == weight.original or tensor.name == weight.name:
                return tensor
        return self.by_values(weight)

    def by_values(self, weight: Tensor) -> Tensor | None:
        """The only one whose samples round to the weight's."""
        candidates, summary = self.candidates(weight), weight.encodings[0].summary
        if not candidates or summary is None:
            return None
        # Signs rule out nearly every pair at once; comparing each would be quadratic.
        if weight.shape not in self._signs:
            self._signs[weight.shape] = np.array([_signs(tensor) for tensor in candidates])
        own = _signs(weight, summary.zero_point_min, summary.zero_point_max)
        agree = (self._signs[weight.shape] * own >= 0).all(axis=1) | (summary.scale_min < 0)
        likely = (tensor for tensor, agrees in zip(candidates, agree, strict=True) if agrees)
        matches = [tensor for tensor in likely if is_quantized_from(weight, tensor)]
        return matches[0] if len(matches) == 1 else None


def _thirds(whole: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """`nn.MultiheadAttention` keeps query, key and value in one tensor, and splits it to use it."""
    total, rows = (element_count((tensor.shape or ())[:1]) or 0 for tensor in (whole, weight))

    def load(start: int) -> Array | None:
        array = whole.values.load() if whole.values else None
        return None if array is None else array[start : start + rows]

    for start in (
        range(0, total - rows + 1, max(total // 3, 1)) if 3 * rows in (total, 2 * total) else ()
    ):
        name, values = f"{whole.name}[{start}:{start + rows}]", Values(partial(load, start))
        yield replace(whole, id="", name=name, shape=weight.shape, values=values)


def _signs(tensor: Tensor, zero_low: float = 0, zero_high: float = 0) -> Array:
    """Zeros, which agree with anything, where there is no data."""
    values = tensor.values.load() if tensor.values else None
    if values is None or not values.size:
        return np.zeros(_PROBES, int)
    probes = widened(np.asarray(values.flat[sample_positions(values.size, _PROBES)]))
    return np.resize((probes > zero_high).astype(int) - (probes < zero_low), _PROBES)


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
    index = encoding.scale_index(stored.shape, position)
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


def packed_bytes(weight: Tensor) -> int | None:
    """The values at their true width, the scales in their dtype, and zero points unless all are 0.

    None where the width or the number of scales is unknown.
    """
    if not weight.encodings or weight.encodings[0].is_off:
        return weight.nbytes
    encoding, count = weight.encodings[0], element_count(weight.shape)
    summary, scale_bits = encoding.summary, storage_bits(encoding.scale_dtype)
    if count is None or encoding.bits is None or summary is None or scale_bits is None:
        return None
    size = math.ceil(count * encoding.bits / 8) + summary.count * scale_bits // 8
    if summary.zero_point_min or summary.zero_point_max:
        # Whole zero points are as wide as the values, and fractional ones as the scales.
        is_whole = summary.zero_point_min % 1 == summary.zero_point_max % 1 == 0
        size += math.ceil(summary.count * (encoding.bits if is_whole else scale_bits) / 8)
    return size
