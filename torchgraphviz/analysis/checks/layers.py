"""Convolutions and matrix products, seen as input, weight and bias."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torchgraphviz.analysis.checks.context import CannotCheck, Context
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import PRODUCTS, axes_of
from torchgraphviz.ir.flow import same_axis
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand


class Layer(NamedTuple):
    """A product with one quantized weight."""

    op: Op
    input: Operand
    weight: Operand
    encoding: Encoding
    bias: Operand | None

    @property
    def is_grouped_transposed(self) -> bool:
        is_transposed = self.op.family == "transposed_convolution"
        return is_transposed and self.op.arguments.get("groups", 1) != 1


def layers(context: Context) -> Iterator[Layer]:
    tensors = context.graph.tensor
    for op in context.ops:
        if op.family not in PRODUCTS or len(pair := op.factors) != 2 or op.family == "einsum":
            continue
        is_static = [tensors[operand.tensor].is_static for operand in pair]
        input, weight = pair[::-1] if is_static == [True, False] else pair
        if any(is_static) and weight.encoding and not weight.encoding.is_off:
            bias = op.operand("bias")
            is_fixed = bias and tensors[bias.tensor].is_static
            yield Layer(op, input, weight, weight.encoding, bias if is_fixed else None)


def output_axis(layer: Layer, graph: Graph) -> int:
    """The axis of the weight, as it is stored, along which the output channels lie."""
    op, weight = layer.op, layer.weight
    views = [graph.tensor[id] for id in (weight.tensor, *weight.through)]
    shape = views[-1].shape or ()
    # On the left of a matrix product, a weight's outputs are where its inputs would be.
    letter = "O" if weight == op.operand("weight") else "I"
    axes = axes_of(letter, op.spec.weight_layout or "", len(shape))
    axes = tuple(axis for axis in axes if shape[axis] != 1) or axes[:1]
    axis = axes[0] if len(axes) == 1 else None
    for before, after in reversed(list(pairwise(views))):
        if axis is not None:
            view = graph.op[after.op_id]
            axis = same_axis(axis, view, after.shape or (), before.shape or (), backwards=True)
    if axis is None:
        raise CannotCheck
    return axis
