"""What a .pte should store for a constant of its program, given what a backend does to it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.correspondence import Correspondence, Link
from torchgraphviz.ir import (
    Array,
    Encoding,
    Graph,
    Op,
    Operand,
    Tensor,
    element_count,
    is_real,
    widened,
)
from torchgraphviz.ir.families import LAYERS, PRODUCTS, axes_of
from torchgraphviz.ir.flow import permutation

_DEFAULT_EPSILON = 1e-5
_FLOAT32_ERROR = 2.0**-21
"""Relative, for a few operations that lowering did in float32."""
_HALF_A_STEP = 0.501


class UnknownScales(Exception):
    """One side holds real values and the other integers, whose scales are not at hand."""


class Expected(NamedTuple):
    """Two arrays in one layout, whose elements may differ by `slack`."""

    wanted: Array
    stored: Array
    slack: Array | float = 0

    @classmethod
    def computed(cls, wanted: Array, stored: Array) -> "Expected":
        """A sum can cancel, so the error goes by the largest value."""
        return cls(wanted, stored, 8 * _FLOAT32_ERROR * float(abs(wanted).max(initial=0)))


class FoldedNorm(NamedTuple):
    """What each output channel's weights are multiplied by, the new bias, and the ids used."""

    factors: Array
    bias: Array
    ids: tuple[str, ...]


def loaded(tensor: Tensor) -> Array | None:
    return tensor.values.load() if tensor.values else None


def expected_values(
    link: Link, old: Operand, new: Operand, found: Correspondence, factors: Array | None
) -> Expected | None:
    """None if either side lacks the values. `factors` are those of a folded batch norm."""
    program, shipped = found.old.graph, found.new.graph
    original, kept = program.tensor[old.tensor], shipped.tensor[new.tensor]
    wanted, stored = loaded(original), loaded(kept)
    if wanted is None or stored is None:
        return None
    is_dequantized = bool(old.encoding) and not is_real(original.dtype) and is_real(kept.dtype)
    is_quantized = bool(new.encoding) and is_real(original.dtype) and not is_real(kept.dtype)
    if is_dequantized:
        scales, zero_points = _steps(old.encoding, wanted.shape)
        wanted = (wanted.astype(np.float32) - zero_points) * scales
    # The scales follow the stored values into their common layout.
    arrays = [stored, *(_steps(new.encoding, stored.shape) if is_quantized else ())]
    is_weight = link.new.op.family in LAYERS and new == link.new.op.operand("weight")
    if is_weight:
        wanted = _rows(wanted, old, link.old.op, program)
        arrays = [_rows(each, new, link.new.op, shipped) for each in arrays]
    if link.new.op.target.startswith("et_vk.") and arrays[0].ndim == wanted.ndim:
        # Vulkan fills rows and biases up to whole texels.
        arrays = [each[tuple(map(slice, wanted.shape))] for each in arrays]
    stored = arrays[0]
    if stored.size != wanted.size:
        return Expected(wanted, stored)
    if is_weight and factors is not None and len(factors) == len(wanted):
        return Expected.computed(wanted * factors[:, None], stored)
    if wanted.shape != stored.shape or wanted.ndim > 2:
        wanted = min(arrangements(wanted, stored.shape), key=lambda w: unequal_count(w, stored))
    if is_quantized and (limits := old.encoding or new.encoding):
        steps = widened(wanted) / arrays[1].astype(float) + arrays[2]
        if kept.dtype != "int32":  # A bias that does not fit is a fault, not a rounding.
            steps = steps.clip(limits.qmin, limits.qmax)
        return Expected(steps, stored, _HALF_A_STEP + abs(steps) * _FLOAT32_ERROR)
    return Expected.computed(wanted, stored) if is_dequantized else Expected(wanted, stored)


def share_scales_alike(link: Link, old: Operand, new: Operand, found: Correspondence) -> bool:
    """Equal scales along another axis of a layer's weight give other values."""
    marks, count = [], element_count(found.old.graph.tensor[old.tensor].shape)
    for operand, step, side in ((old, link.old, found.old), (new, link.new, found.new)):
        shape = side.graph.tensor[operand.tensor].shape or ()
        encoding = operand.encoding
        block = encoding.block_shape(shape) if encoding and encoding.is_static else None
        if block is None or not count or element_count(shape) != count:
            return True
        has_first_scale = np.zeros([int(size) for size in shape], bool)
        has_first_scale[tuple(map(slice, block))] = True
        marks.append(_rows(has_first_scale, operand, step.op, side.graph))
    return marks[0].shape != marks[1].shape or np.array_equal(marks[0], marks[1])


def arrangements(values: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """As they are, and in the orders that backends give a constant that is no layer's weight."""
    yield values.reshape(shape)
    if values.ndim == 2 and values.shape[::-1] == shape != values.shape:
        yield values.T
    if values.ndim in (3, 4):
        yield np.moveaxis(values, -3, -1).reshape(shape)


def unequal_count(first: Array, second: Array) -> int:
    return int(np.count_nonzero(widened(first) != widened(second)))


def _rows(values: Array, weight: Operand, op: Op, graph: Graph) -> Array:
    """A row for each output channel, in which the input channels change fastest."""
    for view in (graph.op[id] for id in weight.through):
        shape = graph.tensor[view.results[0]].shape or ()
        if view.family == "transpose" and (order := permutation(view, values.ndim)):
            values = values.transpose(order)
        elif element_count(shape) == values.size:
            values = values.reshape([int(size) for size in shape])
    layout, groups = op.spec.weight_layout or "", op.arguments.get("groups")
    outputs, inputs = (axes_of(letter, layout, values.ndim) for letter in "OI")
    if not outputs or not values.size:
        return values
    if layout == "IO*" and isinstance(groups, int) and groups > 1 and not len(values) % groups:
        # torch stacks the groups of a transposed convolution along its input channels.
        values = values.reshape(groups, -1, *values.shape[1:]).swapaxes(0, 1)
        values = values.reshape(len(values), -1, *values.shape[3:])
    others = [axis for axis in range(values.ndim) if axis not in outputs + inputs]
    channels = np.prod([values.shape[axis] for axis in outputs])
    return values.transpose(*outputs, *others, *inputs).reshape(channels, -1)


def _steps(encoding: Encoding | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scale and zero point of each value."""
    if encoding is None or encoding.scales is None or encoding.zero_points is None:
        raise UnknownScales
    index: Array | None = np.zeros((), int)
    if len(encoding.scales) > 1:
        index = encoding.scale_index(shape, np.indices(shape, sparse=True))
    if index is None:
        raise UnknownScales
    scales, zero_points = encoding.scales.astype(np.float32)[index], encoding.zero_points[index]
    return np.broadcast_to(scales, shape), np.broadcast_to(zero_points, shape)


def folded_norm(link: Link, found: Correspondence) -> FoldedNorm | None:
    """For a layer whose batch norm is in the program and no longer in the file."""
    program, layer = found.old.graph, link.old.op
    readers = program.consumers(link.old.results[0]) if link.old.results else []
    norms = [op for op in readers if op.id in found.old.unpaired] + list(link.old.ops)
    norm = next((op for op in norms if op.family == "batch_norm"), None)
    if norm is None or layer.family not in PRODUCTS or not link.new.op.spec.is_kernel:
        return None
    ids = {each.name: each.tensor for each in norm.operands[1:]}
    ids |= {"layer": bias.tensor} if (bias := layer.operand("bias")) else {}
    arrays = {name: loaded(program.tensor[id]) for name, id in ids.items()}
    given = {name: widened(a).astype(float) for name, a in arrays.items() if a is not None}
    if len(given) < len(ids) or "running_var" not in given or "running_mean" not in given:
        return None
    epsilon = norm.arguments.get("eps", _DEFAULT_EPSILON)
    factors = given.get("weight", 1) / np.sqrt(given["running_var"] + np.asarray(epsilon))
    shifted = (given.get("layer", 0) - given["running_mean"]) * factors + given.get("bias", 0)
    return FoldedNorm(factors, shifted, tuple(ids.values()))
