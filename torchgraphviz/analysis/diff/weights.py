"""How an op reads a stored tensor, whatever views lie between them."""

from torchgraphviz.ir.families import axes_of
from torchgraphviz.ir.flow import permutation, same_axis
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand

_Reading = tuple[Operand, Op, Graph]


def axis_uses(operand: Operand, op: Op, graph: Graph) -> dict[int, str]:
    """What each stored axis becomes: `out`, `in`, a place counted from the end, or `?`.

    So `linear(x, w)` and `x @ w.t()` agree. Axes of size 1 are left out.
    """
    stored = graph.tensor[operand.tensor].shape or ()
    shape = stored
    places: dict[int, int | None] = {axis: axis for axis, size in enumerate(stored) if size != 1}
    for id in operand.through:
        after = graph.tensor[id].shape or ()
        for axis, place in places.items():
            places[axis] = None if place is None else same_axis(place, graph.op[id], shape, after)
        shape = after
    names = {place: str(place - len(shape)) for place in range(len(shape))}
    if op.spec.weight_layout and operand == op.operand("weight"):
        for letter, name in (("O", "out"), ("I", "in")):
            names |= dict.fromkeys(axes_of(letter, op.spec.weight_layout, len(shape)), name)
    return {axis: "?" if place is None else names[place] for axis, place in places.items()}


def axis_use(tensor_id: str, axis: int | None, graph: Graph) -> str | None:
    """`out` or `in`, if the tensor is a layer's weight and the axis is one of those."""
    for op in graph.consumers(tensor_id):
        if (weight := op.operand("weight")) and weight.tensor == tensor_id and axis is not None:
            use = axis_uses(weight, op, graph).get(axis)
            return use if use in ("out", "in") else None
    return None


def turned(old: _Reading, new: _Reading) -> tuple[str, str] | None:
    """How a weight is read on each side, if only one of them transposes it."""
    tensors = [graph.tensor[operand.tensor] for operand, _, graph in (old, new)]
    if not tensors[0].is_stored or tensors[0].shape != tensors[1].shape:
        return None
    uses, transposes = [axis_uses(*old), axis_uses(*new)], [_transposes(*old), _transposes(*new)]
    if any("?" in each.values() for each in uses):
        is_turned = old[1].kind == new[1].kind and transposes[0] != transposes[1]
    else:
        are_weights = all({"in", "out"} & {*each.values()} for each in uses)
        is_turned = uses[0] != uses[1] and (are_weights or old[1].kind == new[1].kind)
    first, second = (
        f"{tensor.name}{' transposed' * bool(orders)}"
        + (
            f" as [{', '.join(use.values())}]"
            if "out" in use.values()
            else "".join(f" {o}" for o in orders)
        )
        for tensor, orders, use in zip(tensors, transposes, uses, strict=True)
    )
    return (first, second) if is_turned else None


def _transposes(operand: Operand, _: Op, graph: Graph) -> list[list[int]]:
    views = (graph.op[id] for id in operand.through if graph.op[id].family == "transpose")
    return [list(permutation(op, len(graph.tensor[op.id].shape or ())) or ()) for op in views]
