"""How an op reads a stored tensor, whatever views lie between them."""

from typing import NamedTuple

from torchgraphviz.compare.steps import Step
from torchgraphviz.ir import Graph, Operand
from torchgraphviz.ir.families import axes_of
from torchgraphviz.ir.flow import permutation, same_axis


class Reading(NamedTuple):
    operand: Operand
    step: Step
    graph: Graph

    @property
    def layout(self) -> str | None:
        """How the layer wants its weight, if this is its weight."""
        is_weight = self.step.op.operand("weight") and self.step.operands[1:2] == (self.operand,)
        return self.step.op.spec.weight_layout if is_weight else None

    @property
    def transposes(self) -> list[list[int]]:
        views = (self.graph.op[id] for id in self.operand.through)
        ranks = ((op, len(self.graph.tensor[op.id].shape or ())) for op in views)
        return [list(permutation(op, n) or ()) for op, n in ranks if op.family == "transpose"]

    def __str__(self) -> str:
        name = self.graph.tensor[self.operand.tensor].name + " transposed" * bool(self.transposes)
        uses = axis_uses(self.operand, self.layout, self.graph).values()
        if self.layout and "?" not in uses:
            return f"{name} as [{', '.join(uses)}]"
        return " ".join([name, *map(str, self.transposes)])


def is_turned(old: Reading, new: Reading) -> bool:
    """Whether just one side transposes the weight. `linear(x, w)` and `x @ w.t()` agree."""
    before, after = (side.graph.tensor[side.operand.tensor] for side in (old, new))
    if not (before.is_stored and after.is_stored and before.shape == after.shape):
        return False
    first, second = (axis_uses(side.operand, side.layout, side.graph) for side in (old, new))
    is_same_op = old.step.op.kind == new.step.op.kind
    if "?" in (*first.values(), *second.values()):
        return is_same_op and old.transposes != new.transposes
    return first != second and (is_same_op or bool(old.layout and new.layout))


def axis_uses(operand: Operand, layout: str | None, graph: Graph) -> dict[int, str]:
    """What each stored axis becomes: `out`, `in`, a place counted from the end, or `?`.

    Axes of size 1 are left out.
    """
    shape = graph.tensor[operand.tensor].shape or ()
    places: dict[int, int | None] = {axis: axis for axis, size in enumerate(shape) if size != 1}
    for id in operand.through:
        after = graph.tensor[id].shape or ()
        for axis, place in places.items():
            places[axis] = None if place is None else same_axis(place, graph.op[id], shape, after)
        shape = after
    names = {place: str(place - len(shape)) for place in range(len(shape))}
    for letter, name in (("O", "out"), ("I", "in")) if layout else ():
        names |= dict.fromkeys(axes_of(letter, layout or "", len(shape)), name)
    return {axis: "?" if place is None else names[place] for axis, place in places.items()}


def axis_use(tensor_id: str, axis: int | None, graph: Graph) -> str | None:
    """`out` or `in`, if the tensor is a layer's weight and the axis is one of those."""
    for op in graph.consumers(tensor_id):
        if (weight := op.operand("weight")) and weight.tensor == tensor_id and axis is not None:
            use = axis_uses(weight, op.spec.weight_layout, graph).get(axis)
            return use if use in ("out", "in") else None
    return None
