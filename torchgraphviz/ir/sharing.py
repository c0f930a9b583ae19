"""Which tensors share a scale, and which may hold a mask. Both follow from the ops between them."""

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import (
    LAYOUT,
    MASKING,
    PRODUCTS,
    SHARES_AN_OBSERVER,
    SOFTMAXES,
    STAYS_ON_THE_GRID,
)
from torchgraphviz.ir.flow import DisjointSets, last_rounded, made_by
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand

Quantized = tuple[str, Encoding | None]
"""A tensor's id, and one of its encodings."""
_BEFORE_SOFTMAX = LAYOUT | MASKING | {"concat", "mul", "div"}


class SharedScales:
    """Equal scales alone are not shared: every sigmoid may have the same."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sets = DisjointSets[Quantized](
            (tensor.id, encoding) for tensor in graph.tensors for encoding in tensor.encodings
        )
        self.repeats: set[Quantized] = set()
        """The tensors that add no error, as they only move values that another has rounded."""
        for op in graph.ops:
            if op.family in SHARES_AN_OBSERVER:
                self._join_across(op)
            elif op.family not in PRODUCTS and len(op.operands) > 1:
                # Some backends need one scale for both sides of an addition or comparison.
                self._join(*map(self._last_rounded, op.operands[-2:]))

    def first(self, id: str, encoding: Encoding | None) -> Quantized:
        """The earliest of the tensors that have this scale, which stands for them all."""
        return self._sets.leader((id, encoding))

    def _join_across(self, op: Op) -> None:
        operands = op.operands if op.family == "concat" else op.operands[:1]
        for id in op.results:
            for encoding in self._graph.tensor[id].encodings:
                joined = [
                    self._join(self._last_rounded(operand), (id, encoding)) for operand in operands
                ]
                if joined and all(joined) and op.family in STAYS_ON_THE_GRID:
                    self.repeats.add((id, encoding))

    def _join(self, first: Quantized, second: Quantized) -> bool:
        is_shared = first[1] is not None and first[1].scheme != "dynamic" and first[1] == second[1]
        if is_shared:
            self._sets.join(first, second)
        return is_shared

    def _last_rounded(self, operand: Operand) -> Quantized:
        rounded = last_rounded(operand, self._graph)
        return rounded.tensor, rounded.encoding


def maskable(graph: Graph) -> set[str]:
    """Tensors on their way into a softmax, in which a very low value means "leave out".

    The scores of a product that nothing was added to hold no mask, however low they are.
    """
    ids: set[str] = set()
    for op in reversed(graph.ops):
        passes_on = op.family in _BEFORE_SOFTMAX and not ids.isdisjoint(op.results)
        if passes_on or op.family in SOFTMAXES:
            ids.update(operand.tensor for operand in op.operands)
        ids.update(operand.tensor for operand in op.operands if operand.name == "attn_mask")
    return {id for id in ids if not made_by(id, graph, PRODUCTS, through=LAYOUT | {"mul", "div"})}
