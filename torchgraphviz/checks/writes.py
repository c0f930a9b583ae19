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
from torchgraphviz.ir.families import ALIASES, CONVERSIONS, SELECTIONS
from torchgraphviz.ir.flow import writes_in_place

_SAME_VALUES = ALIASES | CONVERSIONS
_CURE = "Call run_decompositions({}) on the exported program before preparing it."


class _Reading(NamedTuple):
    """A use, after the write, of the tensor that the write was meant for."""

    op: Op | None
    """None for an output."""
    is_whole: bool
    sees_the_write: bool


def lost_write(context: Context) -> Iterator[Answer]:
    graph = context.graph
    writes = [op for op in context.ops if writes_in_place(op) and not op.spec.writes]
    if not (writes and context.encodings):
        return
    users: dict[str, list[Op | None]] = defaultdict(list)
    for op in graph.ops:
        if op.role not in ("noise", "size"):
            for id in {id for _, id in op.references()}:
                users[id].append(op)
    for output in graph.outputs:
        users[output.tensor or ""].append(None)
    for write in writes:
        meant = _source(write.results[0], graph, _SAME_VALUES)
        if _is_lost(write, meant, list(_readings(write, meant, users, graph)), graph):
            verb = "will be" if context.is_prepared else "is"
            seen = f"What {write.title} writes to {graph.tensor[meant].name} {verb} lost"
            cause = "Quantizing makes a copy of that tensor, and only one of the two is changed."
            yield Answer(write.results[0], Fault("error", seen, f"{cause} {_CURE}"))


def _is_lost(write: Op, meant: str, readings: list[_Reading], graph: Graph) -> bool:
    seeing = [reading.op for reading in readings if reading.sees_the_write]
    for op in filter(None, seeing):
        if writes_in_place(op) and _source(op.results[0], graph, _SAME_VALUES) == meant:
            return False  # As in `y[:2] += 1`, a second write puts the result back.
    if graph.tensor[meant].role == "state" and _source(write.results[0], graph, ALIASES) != meant:
        return True
    # An op that reads only a part may not need the part that was written.
    return any(each.is_whole or not seeing for each in readings if not each.sees_the_write)


def _readings(
    write: Op, meant: str, users: dict[str, list[Op | None]], graph: Graph
) -> Iterator[_Reading]:
    """Follows the tensor forward through its views and its quantized copies."""
    written, place = _source(write.results[0], graph, ALIASES), id_order(write.id)
    pending = [(meant, True, meant == written)]
    while pending:
        id, is_whole, sees_the_write = pending.pop()
        for op in users[id]:
            is_later = op is None or id_order(op.id) > place
            if op is None or not _passes_on(op, _SAME_VALUES) or op.references()[0][1] != id:
                if is_later:
                    yield _Reading(op, is_whole, sees_the_write)
                continue
            is_copied_before = op.family in CONVERSIONS and not is_later
            for result in op.results:
                sees = result == written or (sees_the_write and not is_copied_before)
                pending.append((result, is_whole and op.family not in SELECTIONS, sees))


def _passes_on(op: Op, families: Collection[str]) -> bool:
    return bool(op.references()) and (op.family in families or writes_in_place(op))


def _source(id: str, graph: Graph, through: Collection[str]) -> str:
    """Goes back through ops of these families, and through those that work in place."""
    while (op := graph.producer(id)) and _passes_on(op, through):
        id = op.references()[0][1]
    return id
