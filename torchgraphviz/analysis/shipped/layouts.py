"""Brings a weight into one form, whatever a backend has done to it."""

from typing import NamedTuple

import numpy as np

from torchgraphviz.ir.dtypes import Array, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import PRODUCTS, axes_of
from torchgraphviz.ir.flow import permutation
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.match import Correspondence, Link

_DEFAULT_EPSILON = 1e-5


class FoldedNorm(NamedTuple):
    """What each output channel's weights are multiplied by, the new bias, and the ids used."""

    factors: Array
    bias: Array
    ids: tuple[str, ...]


def loaded(tensor: Tensor) -> Array | None:
    return tensor.values.load() if tensor.values else None


def rows_of(values: Array, weight: Operand, op: Op, graph: Graph) -> Array:
    """A row for each output channel, in which the input channels change fastest."""
    for view in (graph.op[id] for id in weight.through):
        shape = graph.tensor[view.results[0]].shape or ()
        if view.family == "transpose" and (order := permutation(view, values.ndim)):
            values = values.transpose(order)
        elif all(isinstance(size, int) for size in shape) and np.prod(shape) == values.size:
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


def steps_for(encoding: Encoding | None, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """The scale and zero point of each value, or None if they are unknown."""
    if encoding is None or encoding.scales is None or encoding.zero_points is None:
        return None
    if len(encoding.scales) == 1:
        return encoding.scales[0].astype(np.float32), encoding.zero_points[0]
    index = encoding.scale_index(shape, np.indices(shape, sparse=True))
    return None if index is None else (encoding.scales[index], encoding.zero_points[index])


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
