"""Convolutions and matrix products, seen as input, weight and bias."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torchgraphviz.analysis.checks.subject import CannotCheck, Subject
from torchgraphviz.ir import kinds
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor

_ADDS_FIRST = ("addmm", "baddbmm")


class Layer(NamedTuple):
    """A product with one quantized weight."""

    op: Op
    input: Operand
    weight: Operand
    encoding: Encoding
    bias: Operand | None

    @property
    def is_transposed(self) -> bool:
        by_argument = self.op.arguments.get("transposed") is True
        return by_argument or self.op.kind in kinds.TRANSPOSED_CONVOLUTIONS

    @property
    def is_grouped_transposed(self) -> bool:
        return self.is_transposed and self.op.arguments.get("groups", 1) != 1


def factors(op: Op) -> tuple[Operand, ...]:
    """The operands that a product multiplies."""
    if op.kind == "einsum":
        return op.operands
    return op.operands[1:3] if op.kind in _ADDS_FIRST else op.operands[:2]


def layers(subject: Subject) -> Iterator[Layer]:
    for op in subject.ops:
        if op.kind not in kinds.PRODUCTS or op.kind == "einsum" or len(pair := factors(op)) != 2:
            continue
        is_static = [subject.graph.tensor[operand.tensor].is_static for operand in pair]
        input, weight = pair[::-1] if is_static == [True, False] else pair
        if any(is_static) and weight.encoding:
            named = (operand for operand in op.operands if operand.name == "bias")
            bias = op.operands[0] if op.kind in _ADDS_FIRST else next(named, None)
            is_fixed = bias and subject.graph.tensor[bias.tensor].is_static
            yield Layer(op, input, weight, weight.encoding, bias if is_fixed else None)


def output_axis(layer: Layer, graph: Graph) -> int:
    """The axis of the weight, as it is stored, along which the output channels lie."""
    op, weight = layer.op, layer.weight
    views = [graph.tensor[id] for id in (weight.tensor, *weight.through)]
    rank = len(_shape(views[-1]))
    if op.kind in kinds.MATMULS:
        axis = rank - 1 if weight is factors(op)[1] else rank - 2
    elif op.kind in kinds.CONVOLUTIONS and op.target.startswith("qnn."):
        axis = rank - 1
    else:
        axis = int(layer.is_transposed)
    for before, after in reversed(list(pairwise(views))):
        axis = _axis_before(axis, graph.op[after.op_id], before, after)
    if not 0 <= axis < len(_shape(views[0])):
        raise CannotCheck
    return axis


def _axis_before(axis: int, op: Op, before: Tensor, after: Tensor) -> int:
    if op.kind in kinds.TRANSPOSES:
        order = kinds.permutation(op, len(_shape(before)))
        if order and 0 <= axis < len(order):
            return order[axis]
    elif op.kind not in kinds.RESHAPES:
        return axis
    else:
        wanted = [size for size in _shape(after)[: axis + 1] if size != 1]
        for candidate in range(len(_shape(before))):
            if [size for size in _shape(before)[: candidate + 1] if size != 1] == wanted:
                return candidate
    raise CannotCheck


def _shape(tensor: Tensor) -> tuple[int | str, ...]:
    if tensor.shape is None:
        raise CannotCheck
    return tensor.shape
