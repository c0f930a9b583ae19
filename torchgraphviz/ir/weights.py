"""Weights: their axes, what they were quantized from, folding a norm in, and the room they need."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from torchgraphviz.ir.dtypes import Array, is_real, storage_bits, widened
from torchgraphviz.ir.families import PRODUCTS, axes_of
from torchgraphviz.ir.flow import same_axis
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.sizes import element_count
from torchgraphviz.ir.tensor import Tensor, Values, sample_positions

_PROBES = 64


class FloatOriginals:
    """Finds, among some float tensors, the one that a weight was quantized from."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._floats: dict[object, list[Tensor]] = defaultdict(list)
        """The float tensors, by the shape of a row."""
        for tensor in tensors:
            if tensor.is_stored and is_real(tensor.dtype) and tensor.shape is not None:
                self._floats[tensor.shape[1:]].append(tensor)
        self._candidates: dict[object, list[Tensor]] = {}
        self._signs: dict[object, Array] = {}

    def candidates(self, weight: Tensor) -> list[Tensor]:
        """The floats of its shape, and the parts of attention's joined weights that are."""
        if (shape := weight.shape) not in self._candidates:
            alike = self._floats.get(shape[1:], []) if shape is not None else []
            found = self._candidates[shape] = [tensor for tensor in alike if tensor.shape == shape]
            if shape:
                for tensor in alike:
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
        candidates = self.candidates(weight)
        summary = weight.encodings[0].summary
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
        array = whole.load()
        return None if array is None else array[start : start + rows]

    # It is a third for the query, or two thirds for the key and the value together.
    if 3 * rows not in (total, 2 * total):
        return
    for start in range(0, total - rows + 1, max(total // 3, 1)):
        name = f"{whole.name}[{start}:{start + rows}]"
        values = Values(partial(load, start))
        yield replace(whole, id="", name=name, shape=weight.shape, values=values)


def _signs(tensor: Tensor, zero_low: float = 0, zero_high: float = 0) -> Array:
    """Zeros, which agree with anything, where there is no data."""
    values = tensor.peek()
    if values is None or not values.size:
        return np.zeros(_PROBES, int)
    probes = widened(np.asarray(values.flat[sample_positions(values.size, _PROBES)]))
    # The lowest int32 may be a positive value that has wrapped.
    is_negative = (probes < zero_low) & (probes != -(2.0**31))
    return np.resize((probes > zero_high).astype(int) - is_negative, _PROBES)


def is_quantized_from(weight: Tensor, original: Tensor) -> bool | None:
    """Whether samples of the original round to the weight's. None if they cannot tell."""
    stored, real = weight.peek(), original.peek()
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
        found = widened(stored[position])
        steps = widened(real[position]).astype(float) / encoding.scales[index]
        expected = steps + encoding.zero_points[index]
        is_all_clipped = False
        if encoding.qmin is not None and encoding.qmax is not None:
            clipped = np.minimum(np.maximum(expected, encoding.qmin), encoding.qmax)
            is_all_clipped = (abs(expected - clipped) > 1).all()
            expected = clipped
        if found.dtype.itemsize >= 4:
            # In float32 the highest int32 is 2^31, which torch then stores as the lowest.
            has_wrapped = (found == -(2.0**31)) & (expected > 0.999 * 2**31)
            expected = np.where(has_wrapped, -expected, expected)
        # float8 rounds by up to a sixteenth of the value, and float32 division a little too.
        slack = 1e-2 if stored.dtype.kind in "iu" else 0.13
        is_near = abs(found - expected) <= 0.51 + slack * abs(expected)
        agrees = bool((is_near & np.isfinite(expected)).all())
    # Clipped, any large number would pass for any other.
    return None if agrees and is_all_clipped else agrees


def packed_bytes(weight: Tensor) -> int | None:
    """The values at their true width, the scales in their dtype, and zero points unless all are 0.

    None where the width or the number of scales is unknown.
    """
    if not weight.encodings or weight.encodings[0].is_off:
        return weight.nbytes
    encoding = weight.encodings[0]
    count = element_count(weight.shape)
    summary = encoding.summary
    scale_bits = storage_bits(encoding.scale_dtype)
    if count is None or encoding.bits is None or summary is None or scale_bits is None:
        return None
    size = math.ceil(count * encoding.bits / 8) + summary.count * scale_bits // 8
    if summary.zero_point_min or summary.zero_point_max:
        # Whole zero points are as wide as the values, and fractional ones as the scales.
        is_whole = summary.zero_point_min % 1 == summary.zero_point_max % 1 == 0
        size += math.ceil(summary.count * (encoding.bits if is_whole else scale_bits) / 8)
    return size


def stored_axis(letter: str, weight: Operand, op: Op, graph: Graph) -> int | None:
    """The axis of a weight, as it is stored, that has the op's outputs (O) or inputs (I)."""
    views = [graph.tensor[id] for id in (weight.tensor, *weight.through)]
    shape = views[-1].shape or ()
    if weight != op.operand("weight"):
        # On the left of a matrix product, a weight's outputs are where its inputs would be.
        letter = "I" if letter == "O" else "O"
    axes = axes_of(letter, op.spec.weight_layout or "", len(shape))
    axes = tuple(axis for axis in axes if shape[axis] != 1) or axes[:1]
    axis = axes[0] if len(axes) == 1 else None
    for before, after in reversed(list(pairwise(views))):
        if axis is not None:
            view = graph.op[after.op_id]
            axis = same_axis(axis, view, after.shape or (), before.shape or (), backwards=True)
    return axis


def as_rows(weight: Array, op: Op) -> Array:
    """A layer's weight with a row for each output channel, in which the inputs change fastest."""
    layout = op.spec.weight_layout or ""
    groups = op.arguments.get("groups")
    outputs, inputs = (axes_of(letter, layout, weight.ndim) for letter in "OI")
    if not outputs or not weight.size:
        return weight
    if layout == "IO*" and isinstance(groups, int) and groups > 1 and not len(weight) % groups:
        # torch stacks the groups of a transposed convolution along its input channels.
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1)
        weight = weight.reshape(len(weight), -1, *weight.shape[3:])
    others = [axis for axis in range(weight.ndim) if axis not in outputs + inputs]
    channels = math.prod(weight.shape[axis] for axis in outputs)
    return weight.transpose(*outputs, *others, *inputs).reshape(channels, -1)


def norm_after(layer: Op, graph: Graph) -> Op | None:
    """The batch norm that alone reads a layer's result, and so can be folded into the layer."""
    if layer.family not in PRODUCTS or not layer.results or layer.results[0] in graph.returned:
        return None
    readers = graph.consumers(layer.results[0])
    return readers[0] if [op.family for op in readers] == ["batch_norm"] else None


class FoldedNorm(NamedTuple):
    """A batch norm as `x * factors + shifts`, with a number of each for each channel."""

    factors: Array
    shifts: Array

    def weight(self, weight: Array, layer: Op) -> Array | None:
        """The folded weight, in the layer's layout. None if it has other channels than the norm."""
        positions = as_rows(np.arange(weight.size).reshape(weight.shape), layer)
        if len(positions) != len(self.factors):
            return None
        factors = np.empty(weight.size)
        factors[positions] = self.factors.reshape(-1, *[1] * (positions.ndim - 1))
        return np.asarray(weight * factors.reshape(weight.shape))

    def bias(self, bias: Array | None) -> Array:
        return self.shifts if bias is None else np.asarray(bias * self.factors + self.shifts)


def folded_norm(norm: Op, graph: Graph) -> FoldedNorm | None:
    """None if the norm's numbers are not at hand."""
    given = {}
    for operand in norm.operands[1:]:
        if (values := graph.tensor[operand.tensor].load()) is None:
            return None
        given[operand.name] = widened(values).astype(float)
    if "running_var" not in given or "running_mean" not in given:
        return None
    epsilon = np.asarray(norm.arguments.get("eps", 1e-5))
    factors = given.get("weight", 1) / np.sqrt(given["running_var"] + epsilon)
    return FoldedNorm(factors, given.get("bias", 0) - given["running_mean"] * factors)
