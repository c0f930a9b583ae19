"""A rule about in-place writes that quantizing has cut off from the ops that should see them.

    y[:, :2] = z     exports as     slice(y) → copy_     and converts to     slice(y) → Q DQ → copy_

A quantize and its dequantize make a copy. So the write may land in such a copy, as here, or a later
op may read a copy that was made before the write.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torchgraphviz.checks.context import Answer, Context, Fault
from torchgraphviz.ir import Graph, Op, id_order
from torchgraphviz.ir.families import ALIASES, CONVERSIONS, FILLS, LAYOUT, SELECTIONS
from torchgraphviz.ir.flow import writes_in_place

_SAME_VALUES = ALIASES | CONVERSIONS
_VIEWS_IF_CONTIGUOUS = ("reshape", "reshape_as", "flatten")
_CURE = "Call run_decompositions({}) on the exported program before preparing it."


class _Reading(NamedTuple):
    """A use, after the write, of the tensor that the write was meant for."""

    op: Op | None
    """None for an output."""
    is_whole: bool
    sees_the_write: bool


def lost_write(context: Context) -> Iterator[Answer]:
    graph = context.graph
    in_place = (op for op in context.ops if writes_in_place(op) and not op.spec.writes)
    writes = [op for op in in_place if op.family not in LAYOUT]
    if not (writes and context.encodings):
        return
    # We do not know strides, so both answers are tried for a reshape that may copy in float too.
    with_views = _Memory(graph, copies=())
    if not (writes := list(filter(with_views.loses, writes))):
        return
    with_copies = _Memory(graph, copies={op.id for op in graph.ops if _may_copy(op, graph)})
    for write in writes:
        if not with_copies.loses(write):
            yield Answer(write.results[0], None)
            continue
        meant = graph.tensor[with_copies.source(write.results[0], _SAME_VALUES)]
        verb = "will be" if context.is_prepared else "is"
        seen = f"What {write.title} writes to {meant.name} {verb} lost"
        cause = "Quantizing makes a copy of that tensor, and only one of the two is changed."
        yield Answer(write.results[0], Fault("error", seen, f"{cause} {_CURE}"))


def _may_copy(op: Op, graph: Graph) -> bool:
    if op.kind not in _VIEWS_IF_CONTIGUOUS:
        return False
    maker: Op | None = op
    while maker and maker.family in CONVERSIONS | {"reshape"}:
        maker = graph.producer(maker.references()[0][1])
    return maker is not None and maker.family not in ("linear", "matmul")


def _values_read(op: Op) -> set[str]:
    """`view_as` and `ones_like` take only a shape from a tensor."""
    if op.role in ("noise", "size") or op.family in FILLS | {"empty"}:
        return set()
    references = op.references()[:1] if op.family in LAYOUT else op.references()
    return {id for _, id in references}


class _Memory:
    """Which tensors share their memory, given the ids of the reshapes that make a copy."""

    def __init__(self, graph: Graph, copies: Collection[str]) -> None:
        self._graph, self._copies = graph, copies
        self._users: dict[str, list[Op | None]] = defaultdict(list)
        for op in graph.ops:
            for id in _values_read(op):
                self._users[id].append(op)
        for output in graph.outputs:
            self._users[output.tensor or ""].append(None)

    def source(self, id: str, through: Collection[str]) -> str:
        """Goes back through ops of these families, and through those that work in place."""
        while (op := self._graph.producer(id)) and self._passes_on(op, through):
            id = op.references()[0][1]
        return id

    def loses(self, write: Op) -> bool:
        meant = self.source(write.results[0], _SAME_VALUES)
        written = self.source(write.results[0], ALIASES)
        readings = list(self._readings(write, meant, written))
        seeing = [reading.op for reading in readings if reading.sees_the_write]
        for op in filter(None, seeing):
            if writes_in_place(op) and self.source(op.results[0], _SAME_VALUES) == meant:
                return False  # As in `y[:2] += 1`, a second write puts the result back.
        if self._graph.tensor[meant].role == "state" and written != meant:
            return True
        # An op that reads only a part may not need the part that was written.
        return any(
            reading.is_whole or not seeing for reading in readings if not reading.sees_the_write
        )

    def _readings(self, write: Op, meant: str, written: str) -> Iterator[_Reading]:
        """Follows the tensor forward through its views and its quantized copies."""
        pending = [(meant, True, meant == written)]
        while pending:
            id, is_whole, sees_the_write = pending.pop()
            for op in self._users[id]:
                is_later = op is None or id_order(op.id) > id_order(write.id)
                if not (op and self._passes_on(op, _SAME_VALUES) and op.references()[0][1] == id):
                    if is_later:
                        yield _Reading(op, is_whole, sees_the_write)
                    continue
                is_copied_before = op.family in CONVERSIONS and not is_later
                for result in op.results:
                    sees = result == written or (sees_the_write and not is_copied_before)
                    pending.append((result, is_whole and op.family not in SELECTIONS, sees))

    def _passes_on(self, op: Op, families: Collection[str]) -> bool:
        if op.id in self._copies or not op.references():
            return False
        return op.family in families or writes_in_place(op)
