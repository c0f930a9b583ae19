"""Looks in the blob of a live XNNPACK delegate for conversions that lowering has lost.

A live program shows the graph that the backend was given. Its own passes come after that, and
which of them lose a Q or DQ differs from one version to the next, so only the blob can tell. Only
dtypes are read here: scales and weights come from the program, which has their names too.
"""

from collections.abc import Iterator

from torchgraphviz.dialects.xnnpack import lacks_a_conversion
from torchgraphviz.ir.op import Miswiring, Ref, refs_in
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.flatbuffer import Budget
from torchgraphviz.readers.pte.spans import in_memory
from torchgraphviz.readers.pte.xnnpack import (
    DYNAMIC,
    IS_INPUT,
    IS_OUTPUT,
    Tables,
    dtype_of,
    read_and_written,
    tables_of,
)
from torchgraphviz.readers.raw import RawGraph, RawNode, RawValue

_Found = tuple[RawNode | None, Miswiring]
_UNREAD: list[_Found] = [(None, Miswiring("unread blob"))]


def mark_miswirings(graph: RawGraph, blob: bytes) -> None:
    """Each goes on the op that is nearest to it, or else on the delegate's last."""
    ops = [node for node in graph.nodes if node.role == "activation" and node.results]
    if not ops:
        return
    try:
        tables = tables_of(in_memory(blob), Budget(len(blob)))
        found = list(_miswirings(tables, graph, ops)) if tables else _UNREAD
    except DamageError:
        found = _UNREAD
    # Of two on one op, the earlier is the cause of the other, so it is written last.
    for op, miswiring in reversed(found):
        (op or ops[-1]).miswiring = miswiring


def _miswirings(tables: Tables, graph: RawGraph, ops: list[RawNode]) -> Iterator[_Found]:
    tensors = {id: tensor for id, (tensor, _) in tables.values.items()}
    dtypes = {id: dtype_of(tensor) for id, tensor in tensors.items()}
    flags = {id: tensor["flags"] for id, tensor in tensors.items()}
    constants = {id for id, tensor in tensors.items() if tensor["constant_buffer_idx"]}
    dynamic = {id for id, (_, how) in tables.values.items() if how and how.kind == DYNAMIC}
    filled = constants | {id for id in tensors if flags[id] & IS_INPUT}
    by_handle = {op.debug_handle: op for op in reversed(ops)}
    for node, step in tables.steps:
        read, written = read_and_written(step)
        op, first = by_handle.get(node["debug_handle"]), next(iter(read.values()), None)
        if not filled.issuperset(read.values()):
            yield op, Miswiring("unwritten")
        elif step.kind != "XNNConvert" and written and first is not None and first not in constants:
            given, taken = dtypes.get(first), dtypes.get(written[0])
            if lacks_a_conversion(given, taken, is_dynamic=first in dynamic):
                yield op, Miswiring("node", given, taken)
        filled.update(written)

    # The blob numbers the call's inputs, and then its outputs.
    crossing = (id for id in tensors if flags[id] & (IS_INPUT | IS_OUTPUT) and id in filled)
    inside = {tensors[id]["external_id"]: dtypes[id] for id in crossing}
    inputs = [node.results[0] for node in graph.nodes if node.role == "input"]
    for place, value in enumerate(inputs):
        if _differ(value.dtype, inside.get(place)):
            yield _first_reader(value, ops), Miswiring("edge", value.dtype, inside[place])
    made = {Ref(value.key): (op, value) for op in ops for value in op.results}
    for place, output in enumerate(graph.outputs, len(inputs)):
        if isinstance(output.value, Ref) and output.value in made:
            op, value = made[output.value]
            if place not in inside:
                yield op, Miswiring("unwritten")
            elif _differ(inside[place], value.dtype):
                yield op, Miswiring("edge", inside[place], value.dtype)


def _differ(given: str | None, taken: str | None) -> bool:
    return None not in (given, taken) and given != taken


def _first_reader(value: RawValue, ops: list[RawNode]) -> RawNode | None:
    return next((op for op in ops if Ref(value.key) in refs_in(tuple(op.arguments.values()))), None)
