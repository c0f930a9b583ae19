"""Tells which items have the same structure, whatever their names and scales."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.view.tree import Group, Item


class Structure(NamedTuple):
    """Each field is a number that is equal for two items exactly when they agree in it."""

    outline: int
    """The ops, their backends, the shapes of their weights and the forms of their results."""
    weights: int
    """The dtypes and schemes of a module's weights."""
    ending: int
    """The form of a module's own result, which often depends on what reads it."""


class Structures:
    """An op among `unique_ids` is like no other."""

    def __init__(
        self, graph: Graph, unique_ids: Collection[str] = (), with_shapes: bool = True
    ) -> None:
        self._graph, self._unique, self._with_shapes = graph, unique_ids, with_shapes
        self._numbers: dict[Hashable, int] = {}
        self._of_item: dict[Item, Structure] = {}
        self._of_op: dict[str, Structure] = {}

    def __call__(self, item: Item) -> Structure:
        if item not in self._of_item:
            if isinstance(item, Group) and item.kind == "module":
                parts = self._of_module(item)
            elif isinstance(item, Group):
                parts = (item.kind, item.title, *sorted(map(self, item.children))), None, None
            else:
                port = item.output.role if item.output else self._of_port(item.tensor)
                parts = (port, *map(self._op_structure, item.ops)), None, None
            self._of_item[item] = Structure(*map(self._number, parts))
        return self._of_item[item]

    def _of_module(self, group: Group) -> tuple[Hashable, Hashable, Hashable]:
        """Lowering reorders a block's ops and moves its reshapes, so neither of those counts."""
        ops = [op for unit in group.units for op in unit.ops]
        last = self._last_ops(ops)
        outlines = [self._of_port(unit.tensor) for unit in group.units if unit.tensor]
        weights, endings = [], []
        for op in filter(self._matters, ops):
            structure = self._op_structure(op)
            weights.append(structure.weights)
            if op.id in last:
                endings.append(structure.ending)
            if op.id not in last or op.role != "layout" or op.id in self._unique:
                inner = None if op.id in last else structure.ending
                outlines.append(self._number((structure.outline, inner)))
        return (group.title, *sorted(outlines)), tuple(sorted(weights)), tuple(sorted(endings))

    def _matters(self, op: Op) -> bool:
        if (op.role != "layout" and op.precision != "integer") or op.id in self._unique:
            return True
        return any(self._graph.tensor[id].encodings for id in op.results)

    def _last_ops(self, ops: Sequence[Op]) -> set[str]:
        """The op that computes the module's result, and those that only move it afterwards."""
        op: Op | None = max(ops, key=lambda each: int(each.id[1:]), default=None)
        found = set()
        while op:
            found.add(op.id)
            is_moved = op.role == "layout" and op.operands
            op = self._graph.producer(op.operands[0].tensor) if is_moved else None
        return found

    def _op_structure(self, op: Op) -> Structure:
        if op.id not in self._of_op:
            graph = self._graph
            read = (graph.tensor[operand.tensor] for operand in op.operands)
            stored = [tensor for tensor in read if tensor.is_stored]
            outline = (
                op.id if op.id in self._unique else op.title,
                op.role,
                graph.scope[op.scope].backend,
                *((bool(t.encodings), self._with_shapes and t.shape) for t in stored),
            )
            # Precision is left out: in a first block it depends on what feeds the block.
            ending = tuple(_form(graph.tensor[id]) for id in op.results)
            parts = outline, (outline, *map(_form, stored)), ending
            self._of_op[op.id] = Structure(*map(self._number, parts))
        return self._of_op[op.id]

    def _of_port(self, tensor: Tensor | None) -> int:
        if tensor is None or tensor.id in self._unique:
            return self._number(tensor and tensor.id)
        return self._number((tensor.role, tensor.is_stored and tensor.shape, _form(tensor)))

    def _number(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))


def _form(tensor: Tensor) -> Hashable:
    return tensor.dtype, *map(_encoding_form, tensor.encodings)


def _encoding_form(encoding: Encoding) -> Hashable:
    block = encoding.block if encoding.is_static else None
    limits = encoding.qmin, encoding.qmax
    return encoding.scheme, encoding.dtype, limits, encoding.axis, block, encoding.is_off
