"""Groups ops into units, the smallest things that get a card, and nests these by module."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Literal

from torchgraphviz.ir import Graph, Op, Operand, Output, Scope, Tensor, id_order
from torchgraphviz.ir.families import ACTIVATIONS, PRODUCTS
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.op import ModuleCall

Stack = tuple[ModuleCall, ...]
_SMALL_PICTURE = 40
GroupKind = Literal["module", "method", "delegate", "subgraph", "repeat", "run", "aside"]


class Detail(IntEnum):
    """Each level merges more ops into the unit that they feed."""

    RAW = 0
    EVERY_OP = 1
    MERGE_LAYOUT = 2
    MERGE_UNSCALED = 3


@dataclass(eq=False)
class Unit:
    """Ops that end in one result, or an input or state tensor, or an output."""

    key: str
    scope: str
    modules: Stack = ()
    ops: list[Op] = field(default_factory=list)
    tensor: Tensor | None = None
    output: Output | None = None
    reads: list[str] = field(default_factory=list)
    """The ids that edges come from."""

    @property
    def ids(self) -> list[str]:
        return [self.tensor.id] if self.tensor else [op.id for op in self.ops]


def common_calls(first: Stack, second: Stack) -> Stack:
    return tuple(a for a, _ in takewhile(lambda p: p[0] == p[1], zip(first, second, strict=False)))


def joined_titles(ops: Sequence[Op]) -> str:
    """With arrows if each op reads the one before it, and otherwise with commas."""
    is_chain = all(
        any(operand.tensor in first.results for operand in second.operands)
        for first, second in pairwise(ops)
    )
    return (" → " if is_chain else ", ").join(op.title for op in ops)


def units_of(
    graph: Graph,
    detail: Detail,
    selected: Collection[str] | None = None,
    frame_delegates: bool = True,
) -> list[Unit]:
    """In graph order. With `selected`, only those ops and none of the graph's inputs or outputs."""
    is_raw = detail == Detail.RAW
    ops = [op for op in graph.ops if op.is_shown or (is_raw and op.role != "call")]
    stacks = _filled_stacks(ops, graph)
    if selected is not None:
        ops = _selected(ops, graph, selected, is_raw)
    units = (
        _raw_units(ops, stacks)
        if is_raw
        else _merged_units(ops, stacks, graph, detail, frame_delegates)
    )
    read = {id for unit in units for id in unit.reads}
    for tensor in graph.tensors:
        is_port = tensor.role in ("input", "state") or (is_raw and tensor.is_stored)
        if is_port and (selected is None or tensor.id in (read if ops else selected)):
            user = (
                next(iter(graph.consumers(tensor.id)), None)
                if tensor.is_stored and not is_raw
                else None
            )
            scope, modules = (user.scope, stacks[user.id]) if user else (tensor.scope, ())
            units.append(Unit(tensor.id, scope, modules, tensor=tensor))
    units.sort(key=lambda unit: id_order(unit.key))
    shown = {id for unit in units for id in unit.ids}
    for index, output in enumerate(graph.outputs):
        source = output.tensor if is_raw else output.operand and source_of(output.operand, graph)
        maker = (source or "").partition(".")[0]
        if selected is None or maker in shown:
            is_state = output.role == "state" and maker in stacks
            modules = stacks[maker] if is_state else ()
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
    given, made = graph.tensor[op.operands[0].tensor], graph.tensor.get(op.id)
    if made is None or given.is_stored:
        return False
    is_same_type = (given.dtype, given.dim_order) == (made.dtype, made.dim_order)
    return is_same_type and set(made.encodings) <= set(given.encodings)


def _is_within(op: Op, other: Op) -> bool:
    """Whether `op` runs inside the innermost module call that `other` runs in."""
    return op.modules[: len(other.modules)] == other.modules


def readers_of(graph: Graph) -> dict[str, list[str]]:
    """By the id that edges come from, the ids of the ops and the keys of the outputs reached."""
    readers: dict[str, list[str]] = defaultdict(list)
    for op in graph.ops:
        sources = (source_of(operand, graph, op) for operand in op.operands)
        for id in dict.fromkeys(sources) if op.is_shown else ():
            readers[id].append(op.id)
    for index, output in enumerate(graph.outputs):
        if output.operand:
            readers[source_of(output.operand, graph)].append(f"output{index}")
    return dict(readers)


def _selected(ops: list[Op], graph: Graph, selected: Collection[str], is_raw: bool) -> list[Op]:
    wanted = set(selected)
    for op in reversed(ops if is_raw else ()):
        if op.id in wanted:
            makers = (graph.producer(id) for _, id in op.references())
            wanted.update(maker.id for maker in makers if maker and not maker.is_shown)
    return [op for op in ops if op.id in wanted]


def _filled_stacks(ops: Sequence[Op], graph: Graph) -> dict[str, Stack]:
    """An op that a pass added has no module, and belongs to the call that surrounds it."""

    def own(op: Op) -> Stack:
        caller = graph.scope[op.scope].caller
        return op.modules or (graph.op[caller].modules if caller else ())

    following: dict[str, Stack] = {}
    nearest: Stack = ()
    for op in reversed(ops):
        following[op.id] = nearest = own(op) or nearest
    stacks, nearest = {}, ()
    for op in ops:
        nearest = own(op) or nearest
        stacks[op.id] = own(op) or common_calls(nearest, following[op.id])
    return stacks


def _raw_units(ops: Sequence[Op], stacks: dict[str, Stack]) -> list[Unit]:
    return [
        Unit(op.id, op.scope, stacks[op.id], [op], reads=[id for _, id in op.references()])
        for op in ops
    ]


def _merged_units(
    ops: Sequence[Op], stacks: dict[str, Stack], graph: Graph, detail: Detail, frame_delegates: bool
) -> list[Unit]:
    unit_of: dict[str, Unit] = {}
    for op in reversed(ops):
        readers = [reader for id in op.results for reader in graph.consumers(id)]
        homes = {unit_of.get(reader.id) for reader in readers}
        home = homes.pop() if len(homes) == 1 and graph.returned.isdisjoint(op.results) else None
        if home and home.scope != op.scope:
            scope_kinds = {graph.scope[name].kind for name in (home.scope, op.scope)}
            home = None if frame_delegates or scope_kinds - {"method", "delegate"} else home
        if home and _is_fused(op, home, graph):
            home.modules = stacks[op.id]
        elif not (home and home.modules == stacks[op.id] and _can_merge(op, home, graph, detail)):
            home = Unit(op.id, op.scope, stacks[op.id])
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
    if detail < Detail.MERGE_LAYOUT or op.role == "mismatch" or home.ops[0].role == "mismatch":
        return False
    last = home.ops[0]
    in_sight = {encoding for id in last.results for encoding in graph.tensor[id].encodings}
    if op.role == "layout":
        in_sight.update(operand.encoding for operand in op.operands if operand.encoding)
    if any(e not in in_sight for id in op.results for e in graph.tensor[id].encodings):
        return False
    if op.role == "layout" and home.ops[-1].role == "layout":
        return True
    if detail < Detail.MERGE_UNSCALED or _is_heavy(op) or _is_heavy(last):
        return False
    if op.family in ACTIVATIONS and op.operands:
        maker = graph.producer(op.operands[0].tensor)
        if maker and _is_heavy(maker) and fused_next(maker, graph) is op:
            return False
    has_scaled_weight = any(o.encoding and graph.tensor[o.tensor].is_weight for o in op.operands)
    return not has_scaled_weight and (op.role == "layout" or last.precision != "quantized")


def _is_heavy(op: Op) -> bool:
    return (
        op.family in PRODUCTS or op.family in ("softmax", "attention") or op.precision == "unknown"
    )


@dataclass(eq=False)
class Group:
    """`title` is the class, backend or branch; `place` is the module path or the ids."""

    kind: GroupKind
    title: str
    place: str
    children: list["Group | Unit"] = field(default_factory=list)
    count: int = 1
    """How many like blocks a repeat holds."""
    focus: str = ""
    """The `focus` that draws it, or the first block of a repeat, where `place` is not that."""

    @cached_property
    def units(self) -> list[Unit]:
        return [unit for child in self.children for unit in units_in(child)]

    @property
    def key(self) -> str:
        return f"{self.kind} {self.place} {self.units[0].key} {self.units[-1].key}"


Item = Group | Unit


def units_in(item: Item) -> list[Unit]:
    return item.units if isinstance(item, Group) else [item]


def groups_in(group: Group) -> Iterator[Group]:
    for child in group.children:
        if isinstance(child, Group):
            yield child
            yield from groups_in(child)


def build_tree(graph: Graph, units: Sequence[Unit], frame_delegates: bool = True) -> Group:
    """Delegates cut across modules, so a folded view of many leaves their frames out."""
    has_methods = len(graph.methods) > 1
    chains = {scope.name: _chain(scope, graph) for scope in graph.scopes}
    for name, chain in chains.items():
        skipped = ([] if frame_delegates else ["delegate"]) + ([] if has_methods else ["method"])
        chains[name] = [scope for scope in chain if scope.kind not in skipped]
    around: dict[str, Stack] = {}
    for unit in units:
        for scope in chains[unit.scope]:
            known = around.get(scope.name, unit.modules)
            around[scope.name] = () if scope.kind == "method" else common_calls(known, unit.modules)
    root = Group("method", graph.name, "")
    groups: dict[tuple[Group, ModuleCall | Scope], Group] = {}
    for unit in units:
        steps: list[ModuleCall | Scope] = []
        depth = 0
        for scope in chains[unit.scope]:
            steps += [*around[scope.name][depth:], scope]
            depth = max(depth, len(around[scope.name]))
        parent = root
        for step in (*steps, *unit.modules[depth:]):
            if (parent, step) not in groups:
                groups[parent, step] = _group_for(step)
                parent.children.append(groups[parent, step])
            parent = groups[parent, step]
        parent.children.append(unit)
    _drop_needless_frames(root)
    while wrapper := _wrapper_in(root, len(units)):
        place = root.children.index(wrapper)
        root.children[place : place + 1] = wrapper.children
        root.place = wrapper.place
    return root


def _wrapper_in(root: Group, total: int) -> Group | None:
    """A frame around nearly all of a large picture tells nothing, and takes room."""
    for child in root.children:
        is_most = total > _SMALL_PICTURE and len(units_in(child)) > 0.9 * total
        if isinstance(child, Group) and child.kind == "module" and is_most:
            return child
    return None


def _chain(scope: Scope, graph: Graph) -> list[Scope]:
    return [*(_chain(graph.scope[scope.parent], graph) if scope.parent else ()), scope]


def _group_for(step: ModuleCall | Scope) -> Group:
    if isinstance(step, ModuleCall):
        return Group("module", step.type, step.path)
    kind: GroupKind = step.kind if step.kind in ("method", "delegate") else "subgraph"
    return Group(kind, step.label, step.caller or "")


def _drop_needless_frames(group: Group) -> None:
    """A module that holds one thing, unless that is many merged ops, which its name explains."""
    for index, child in enumerate(group.children):
        if isinstance(child, Group):
            _drop_needless_frames(child)
            only = child.children[0]
            is_merged = isinstance(only, Unit) and sum(op.role == "compute" for op in only.ops) > 2
            if child.kind == "module" and len(child.children) == 1 and not is_merged:
                group.children[index] = only
