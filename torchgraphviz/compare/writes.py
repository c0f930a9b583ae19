"""What a method writes in place: to its state, to its inputs, and through views."""

from collections import defaultdict
from typing import NamedTuple

from torchgraphviz.compare.views import Views, writes_first_operand, written_operands
from torchgraphviz.ir import Op, Operand, Tensor, id_order
from torchgraphviz.ir.families import ALIASES


class Writes:
    """A tensor is the same one before and after a write, so only the order tells them apart.

    Where views are seen through, this is only for caches. Lowering respells all other writes.
    """

    def __init__(self, views: Views) -> None:
        self._views, self._graph = views, views.graph
        self._by_target: dict[str, list[Op]] = defaultdict(list)
        for op in self._graph.ops:
            if views.is_transparent:
                for operand in written_operands(op):
                    self._by_target[views.source(operand.tensor)].append(op)
            elif writes_first_operand(op):
                self._by_target[self._aliases(op.operands[0].tensor)[-1]].append(op)

    def reach(self, id: str) -> bool:
        return id in self._by_target

    def before(self, reader: Op | None, operand: Operand) -> int:
        """How many an op sees in its operand, where no edge shows it. None is for an output."""
        if not self._by_target:
            return 0
        aliases = self._aliases(operand.tensor)
        unseen = (op for op in self._by_target.get(aliases[-1], ()) if op.id not in aliases)
        return sum(reader is None or id_order(op.id) < id_order(reader.id) for op in unseen)

    def _aliases(self, id: str) -> list[str]:
        """The tensor, and those before it that may share its memory."""
        if self._views.is_transparent:
            return [self._views.source(id)]
        ids = [id]
        while (op := self._graph.producer(ids[-1])) and op.operands:
            is_view = op.family in ALIASES or (op.role == "layout" and "clone" not in op.kind)
            if not (is_view or writes_first_operand(op)):
                break
            ids.append(op.operands[0].tensor)
        return ids


class Update(NamedTuple):
    tensor: Tensor
    """A state or an input."""
    value: Operand | None
    """Its next value, if another tensor holds that."""


def updates_of(views: Views, method: str, role: str) -> list[Update]:
    """One for each state or each input of a method, as `role` says."""
    graph = views.graph
    tensors = [
        tensor
        for tensor in graph.tensors
        if tensor.role == role and graph.method_of(tensor) == method
    ]
    if role == "input":
        tensors = graph.inputs_of(method)
    by_name = {tensor.name: tensor.id for tensor in tensors}
    owners = {tensor.id: tensor.id for tensor in tensors}
    values = {
        by_name[output.name]: output.operand
        for output in graph.outputs
        if output.role == "state" and output.scope == method and output.name in by_name
    }
    for op in graph.ops:
        if writes_first_operand(op) and op.results and op.operands[0].tensor in owners:
            owner = owners[op.results[0]] = owners[op.operands[0].tensor]
            values[owner] = Operand("", op.results[0])
    updates = []
    for tensor in tensors:
        value = values.get(tensor.id)
        is_changed = value is not None and views.source(value.tensor) != tensor.id
        updates.append(Update(tensor, value if is_changed else None))
    return updates
