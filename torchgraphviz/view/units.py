"""Groups ops into units, the smallest things that get a card."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import pairwise, takewhile

from msgspec import Struct, field

from torchgraphviz.ir import Encoding, Graph, Op, Operand, Output, Tensor, id_order
from torchgraphviz.ir.families import ACTIVATIONS
from torchgraphviz.ir.flow import fused_next, read_as
from torchgraphviz.ir.op import ModuleCall

Calls = tuple[ModuleCall, ...]
_PLAIN_CALL = re.compile(r"(?:[\w, ]+ = |return )?([A-Za-z_]\w*)\([\w\s,=.]*\)?")


class Detail(IntEnum):
    """Each level merges more ops into the unit that they feed."""

    RAW = 0
    EVERY_OP = 1
    MERGE_LAYOUT = 2


class Unit(Struct, eq=False):
    """Ops that end in one result, or an input or state tensor, or an output."""

    key: str
    scope: str
    modules: Calls = ()
    ops: list[Op] = field(default_factory=list)
    tensor: Tensor | None = None
    output: Output | None = None
    reads: list[str] = field(default_factory=list)
    """The ids that edges come from."""
    # The rest is filled in for the default picture alone.
    sources: list["Unit"] = field(default_factory=list)
    weight: Operand | None = None
    """The weight of its first op, if that is a layer."""
    weight_path: str = ""
    views: list[Op] = field(default_factory=list)
    """The ops that only rearrange or convert its results."""
    inner_views: list[Op] = field(default_factory=list)
    """Those that lie between its ops."""
    side_reads: list[Op] = field(default_factory=list)
    """The last ops of the masks and position tables that it reads."""
    side_work: list[Op] = field(default_factory=list)
    """All ops of those that no earlier unit reads."""
    exit: tuple[str, list[Op]] | None = None
    """A tensor's id, and the ops beyond the drawn part that read it."""

    @property
    def ids(self) -> list[str]:
        ops = [op.id for op in (*self.ops, *self.views, *self.inner_views, *self.side_work)]
        return [self.tensor.id, *ops] if self.tensor else ops

    @property
    def is_layer(self) -> bool:
        return self.weight is not None

    @property
    def path(self) -> str:
        """Its module, or its weight where one module runs several layers."""
        return self.weight_path or (self.modules[-1].path if self.modules else "")

    def is_static(self, graph: Graph) -> bool:
        """Whether it depends on no input, as an embedding of positions does."""
        return any(graph.tensor[id].is_static for op in self.ops[-1:] for id in op.results)

    def scales(self, graph: Graph) -> list[Encoding]:
        """The encodings that its results get. One made at run time belongs to the reader."""
        tensors = [graph.tensor[id] for op in (*self.ops[-1:], *self.views) for id in op.results]
        tensors = [self.tensor, *tensors] if self.tensor else tensors
        found = (encoding for tensor in tensors for encoding in tensor.encodings)
        return list(dict.fromkeys(encoding for encoding in found if encoding.scheme != "dynamic"))

    def has_own_scale(self, graph: Graph) -> bool:
        """Whether it has a scale, other than those that it is handed."""
        scales = self.scales(graph)
        if not scales:
            return False
        operands = (operand for op in self.ops for operand in op.operands)
        handed = [
            read_as(operand, graph)
            for operand in operands
            if not graph.tensor[operand.tensor].is_stored
        ]
        return any(encoding not in handed for encoding in scales)


def called_function(op: Op) -> str:
    """The function that ran the op, where its line of source is nothing but that call."""
    call = _PLAIN_CALL.fullmatch(op.source.code) if op.source else None
    return call[1] if call else ""


def common_calls(first: Calls, second: Calls) -> Calls:
    return tuple(a for a, _ in takewhile(lambda p: p[0] == p[1], zip(first, second, strict=False)))


def joined_titles(ops: Sequence[Op]) -> str:
    """The titles, with arrows if each op reads the one before it, and otherwise with commas."""
    is_chain = all(
        any(operand.tensor in first.results for operand in second.operands)
        for first, second in pairwise(ops)
    )
    return (" → " if is_chain else ", ").join(op.title for op in ops)


def units_of(graph: Graph, detail: Detail, selected: Collection[str] | None = None) -> list[Unit]:
    """The units in graph order.

    With `selected`, only those ops and none of the graph's inputs or outputs.
    """
    is_raw = detail == Detail.RAW
    ops = [op for op in graph.ops if op.is_shown or (is_raw and op.role != "call")]
    calls = module_calls(ops, graph)
    if selected is not None:
        ops = _selected(ops, graph, selected, is_raw)
    units = _raw_units(ops, calls) if is_raw else _merged_units(ops, calls, graph, detail)
    read = {id for unit in units for id in unit.reads}
    for tensor in graph.tensors:
        is_port = tensor.role in ("input", "state") or (is_raw and tensor.is_stored)
        if is_port and (selected is None or tensor.id in (read if ops else selected)):
            user = (
                next(iter(graph.consumers(tensor.id)), None)
                if tensor.is_stored and not is_raw
                else None
            )
            scope, modules = (user.scope, calls[user.id]) if user else (tensor.scope, ())
            units.append(Unit(tensor.id, scope, modules, tensor=tensor))
    units.sort(key=lambda unit: id_order(unit.key))
    shown = {id for unit in units for id in unit.ids}
    for index, output in enumerate(graph.outputs):
        source = output.tensor
        if not is_raw:
            source = source_of(output.operand, graph) if output.operand else None
        maker = (source or "").partition(".")[0]
        if selected is None or maker in shown:
            is_state = output.role == "state" and maker in calls
            modules = calls[maker] if is_state else ()
            reads = [source] if source else []
            units.append(Unit(f"output{index}", output.scope, modules, output=output, reads=reads))
    return units


def source_of(operand: Operand, graph: Graph, reader: Op | None = None) -> str:
    """The id that an edge comes from. Without a reader, the operand is an output of the graph.

    A cast that changes nothing returns its own input, so export hands its result to every later
    reader of that input. A residual add would then seem to read the norm that holds the cast.
    """
    if operand.mismatch:
        return operand.mismatch
    maker = graph.producer(operand.tensor)
    if maker and _changes_nothing(maker, graph) and not (reader and _is_within(reader, maker)):
        inner_readers = (op for op in graph.consumers(operand.tensor) if _is_within(op, maker))
        if any(inner_readers):
            return source_of(maker.operands[0], graph, reader)
    return operand.tensor


def _changes_nothing(op: Op, graph: Graph) -> bool:
    if op.family not in ("copy", "cast") or not op.operands:
        return False
    given = graph.tensor[op.operands[0].tensor]
    made = graph.tensor.get(op.id)
    if made is None or given.is_stored:
        return False
    is_same_type = (given.dtype, given.dim_order) == (made.dtype, made.dim_order)
    return is_same_type and set(made.encodings) <= set(given.encodings)


def _is_within(op: Op, other: Op) -> bool:
    """Whether `op` runs inside the innermost module call that `other` runs in."""
    return op.modules[: len(other.modules)] == other.modules


def readers_of(graph: Graph) -> dict[str, list[str]]:
    """The ids of the ops and keys of the outputs that edges reach, by the id that they leave."""
    readers: dict[str, list[str]] = defaultdict(list)
    for op in graph.ops:
        sources = (source_of(operand, graph, op) for operand in op.operands)
        if not op.is_shown:
            continue
        for id in dict.fromkeys(sources):
            readers[id].append(op.id)
    for index, output in enumerate(graph.outputs):
        if output.operand:
            readers[source_of(output.operand, graph)].append(f"output{index}")
    return dict(readers)


def _selected(ops: list[Op], graph: Graph, selected: Collection[str], is_raw: bool) -> list[Op]:
    wanted = set(selected)
    for op in reversed(ops):
        if is_raw and op.id in wanted:
            makers = (graph.producer(id) for _, id in op.references())
            wanted.update(maker.id for maker in makers if maker and not maker.is_shown)
    return [op for op in ops if op.id in wanted]


def module_calls(ops: Sequence[Op], graph: Graph) -> dict[str, Calls]:
    """An op that a pass added has no module, and belongs to the call that surrounds it."""

    def own(op: Op) -> Calls:
        caller = graph.scope[op.scope].caller
        return op.modules or (graph.op[caller].modules if caller else ())

    following: dict[str, Calls] = {}
    nearest: Calls = ()
    for op in reversed(ops):
        following[op.id] = nearest = own(op) or nearest
    calls, nearest = {}, ()
    for op in ops:
        nearest = own(op) or nearest
        calls[op.id] = own(op) or common_calls(nearest, following[op.id])
    return calls


def _raw_units(ops: Sequence[Op], calls: dict[str, Calls]) -> list[Unit]:
    return [
        Unit(op.id, op.scope, calls[op.id], [op], reads=[id for _, id in op.references()])
        for op in ops
    ]


def _merged_units(
    ops: Sequence[Op], calls: dict[str, Calls], graph: Graph, detail: Detail
) -> list[Unit]:
    unit_of: dict[str, Unit] = {}
    for op in reversed(ops):
        readers = [reader for id in op.results for reader in graph.consumers(id)]
        homes = {unit_of.get(reader.id) for reader in readers}
        home = homes.pop() if len(homes) == 1 and graph.returned.isdisjoint(op.results) else None
        if home and home.scope != op.scope:
            home = None
        if home and _is_fused(op, home, graph):
            home.modules = calls[op.id]
        elif not (home and home.modules == calls[op.id] and _can_merge(op, home, graph, detail)):
            home = Unit(op.id, op.scope, calls[op.id])
        home.ops.append(op)
        unit_of[op.id] = home
    units = list(dict.fromkeys(unit_of.values()))
    for unit in units:
        unit.ops.reverse()
        sources = (source_of(operand, graph, op) for op in unit.ops for operand in op.operands)
        unit.reads = list(dict.fromkeys(sources))
    return units


def _is_fused(op: Op, home: Unit, graph: Graph) -> bool:
    """Of the ops that run as one, an op and its activation are shown as one at every detail."""
    last = home.ops[0]
    if len(home.ops) > 1 or last.family not in ACTIVATIONS or fused_next(op, graph) is not last:
        return False
    is_alike = (op.role, op.scope, op.precision) == (last.role, last.scope, last.precision)
    return is_alike and not any(graph.tensor[id].encodings for id in op.results)


def _can_merge(op: Op, home: Unit, graph: Graph, detail: Detail) -> bool:
    """Whether the op can join the unit that it feeds without a scale going out of sight."""
    if detail < Detail.MERGE_LAYOUT or op.role != "layout" or home.ops[-1].role != "layout":
        return False
    in_sight = {encoding for id in home.ops[0].results for encoding in graph.tensor[id].encodings}
    in_sight.update(operand.encoding for operand in op.operands if operand.encoding)
    return all(encoding in in_sight for id in op.results for encoding in graph.tensor[id].encodings)
