"""Steps, the things that get paired: one op, or the pieces that lowering split one into.

    linear                      view, addmm, view          one step on each side
    view, addmm, view           view, addmm, view          three steps on each side

Pieces are known here by their lineage, their debug handle, or the leaf module that they share.
These are only compared within one graph, so it does no harm if the other is from another export.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from msgspec import Struct

from torchgraphviz.compare.arguments import in_aten_terms, numbers_in
from torchgraphviz.compare.views import Views, filling, is_fixed
from torchgraphviz.dialects import kind_of, work_of
from torchgraphviz.ir import Graph, Op, Operand, Tensor
from torchgraphviz.ir.families import CONVERSIONS, FILLS, LAYERS
from torchgraphviz.ir.op import unnumbered

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Number(NamedTuple):
    """An argument that could as well be a tensor, as in `x * 0.5`."""

    name: str
    value: float


class Step(Struct, frozen=True, eq=False, dict=True):
    """One op, or the pieces of one."""

    ops: tuple[Op, ...]
    op: Op
    """The piece that does the work, or the last of several that do."""
    family: str
    inputs: tuple[Operand | Number, ...]
    """What it reads from outside. A layer's input comes first, then its weight and its bias."""
    results: tuple[str, ...]
    is_ordered: bool = True
    """False where several pieces compute, so that the order of `inputs` says nothing."""

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(source for source in self.inputs if isinstance(source, Operand))


class Reading(NamedTuple):
    """What two paired steps read at the same place. None is for a place that one of them lacks."""

    old: Operand | Number | None
    new: Operand | Number | None


class Link(NamedTuple):
    """Two steps that are each other's counterparts."""

    old: Step
    new: Step
    readings: tuple[Reading, ...] = ()
    norm: Op | None = None
    """A batch norm that just one step has, because the other's layer has taken it in."""

    @property
    def is_split(self) -> bool:
        return len(self.old.ops) > 1 or len(self.new.ops) > 1

    @property
    def operands(self) -> list[tuple[Operand, Operand]]:
        return [
            (old, new)
            for old, new in self.readings
            if isinstance(old, Operand) and isinstance(new, Operand)
        ]

    def reversed(self) -> "Link":
        readings = tuple(Reading(reading.new, reading.old) for reading in self.readings)
        return self._replace(old=self.new, new=self.old, readings=readings)


class Island(NamedTuple):
    """Neighbouring ops without partners, and what the other side has in their place."""

    old: tuple[Op, ...]
    new: tuple[Op, ...]

    @property
    def looks_lowered(self) -> bool:
        """Lowering makes several ops of one, and keeps an op's family where it only renames it."""
        wholes, pieces = ([work_of(op) for op in ops if op.role == "compute"] for ops in self)
        is_compiled = "delegate" in pieces
        return is_compiled or wholes == pieces or len(pieces) > len(wholes) > 0


def link_between(old: Step, new: Step) -> Link:
    places = zip_longest(old.inputs, new.inputs) if old.is_ordered and new.is_ordered else ()
    return Link(old, new, tuple(Reading(*place) for place in places))


def step_of(op: Op, graph: Graph) -> Step:
    plain = in_aten_terms(op)
    inputs: list[Operand | Number] = list(plain.operands)
    if op.spec.operands:
        roles = [named for role in ("input", "weight", "bias") if (named := op.operand(role))]
        inputs = [*roles, *(operand for operand in op.operands if operand not in roles)]
    elif op.family in FILLS:
        inputs = list(filling(op))
    elif op.family == "concat":
        inputs = [
            operand
            for operand in op.operands
            if 0 not in (graph.tensor[operand.tensor].shape or ())
        ]
    elif numbers := numbers_in(plain):
        names = list(plain.arguments)
        inputs += [Number(name, value) for name, value in numbers.items()]
        inputs.sort(key=lambda given: names.index(given.name))
    return Step((op,), op, work_of(plain), tuple(inputs), op.results)


def number_of(given: Operand | Number, views: Views) -> float | None:
    return given.value if isinstance(given, Number) else views.number(given)


def layer_weight(op: Op, views: Views) -> Tensor | None:
    """None unless the op is a layer whose weight is stored."""
    operand = op.operand("weight") if op.family in LAYERS else None
    tensor = views.source_of(operand) if operand else None
    return tensor if tensor and is_fixed(tensor) else None


def _has_provenance(graph: Graph) -> bool:
    """A graph that was traced by hand may have neither modules nor source lines."""
    return any(op.modules or op.source for op in graph.ops)


def grouped(keyed: Iterable[tuple[_Key, _Item]]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for key, item in keyed:
        groups[key].append(item)
    return groups


def steps_of(graph: Graph, other: Graph) -> list[Step]:
    """The graph's steps, in its order."""
    split: dict[str, Step] = {}
    for pieces, whole in _split_ops(graph, other):
        if not any(op.id in split for op in pieces):
            step = _gathered(pieces, whole, graph)
            split |= {op.id: step for op in pieces}
    return [
        split.get(op.id) or step_of(op, graph)
        for op in _ops(graph)
        if op.id not in split or op is split[op.id].ops[-1]
    ]


def _ops(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.role in ("compute", "layout")]


def _split_ops(graph: Graph, other: Graph) -> Iterator[tuple[list[Op], Op | None]]:
    """Groups of pieces, each with an op of the other graph that is of the kind they came from."""
    has_modules = _has_provenance(graph) and _has_provenance(other)

    def sort(op: Op) -> Hashable:
        return (unnumbered(op.module), op.kind) if has_modules else work_of(op)

    # Only a sort of op that we have more of can be a piece, so equal graphs are never regrouped.
    if not (surplus := Counter(map(sort, _ops(graph))) - Counter(map(sort, _ops(other)))):
        return
    wholes = {(unnumbered(op.module) if has_modules else "", op.kind): op for op in _ops(other)}
    for pieces in grouped((_origin(op, graph), op) for op in _ops(graph)).values():
        if any(sort(op) in surplus for op in pieces):
            name = re.sub(r"_\d+$", "", pieces[0].lineage[-1]) if pieces[0].lineage else None
            module = unnumbered(pieces[0].module) if has_modules else ""
            whole = wholes.get((module, kind_of(f"aten.{name}")))
            is_known_split = whole is not None and all(op.kind != whole.kind for op in pieces)
            if is_known_split or (name is None and len(pieces) > 1):
                yield pieces, whole
    parents = {call.path for op in other.ops for call in op.modules[:-1]}
    own_calls, other_calls = (
        grouped(((side.method_of(op), op.modules[-1:]), op) for op in _ops(side))
        for side in (graph, other)
    )
    for key, pieces in own_calls.items():
        is_leaf = pieces[0].modules and pieces[0].module not in parents
        is_split = is_leaf and len(pieces) > 1 and len(other_calls.get(key, ())) == 1
        if is_split and all(op.kind != other_calls[key][0].kind for op in pieces):
            yield pieces, other_calls[key][0]


def _origin(op: Op, graph: Graph) -> Hashable:
    """Equal for the pieces of one op. A delegate may have taken only some of them."""
    scope = graph.scope[op.scope]
    while scope.kind == "delegate" and scope.parent:
        scope = graph.scope[scope.parent]
    source = op.lineage[-1] if op.lineage else op.debug_handle
    is_alone = source is None or (op.spec.is_kernel and op.family in (*CONVERSIONS, "requantize"))
    return op.id if is_alone else (scope.name, op.modules, op.source, source)


def _gathered(pieces: Sequence[Op], whole: Op | None, graph: Graph) -> Step:
    made_by = {id: op for op in pieces for id in op.results}
    inside = {op.id for op in pieces}
    working = [op for op in pieces if op.role == "compute"]
    biases: list[Operand] = []
    if [op.family for op in working] == ["matmul", "add"]:
        biases = [operand for operand in working.pop().operands if operand.tensor not in made_by]
    main = (working or pieces)[-1]

    def from_outside(operand: Operand) -> Operand:
        while operand.tensor in made_by and made_by[operand.tensor].operands:
            operand = made_by[operand.tensor].operands[0]
        return operand

    if len(working) == 1:
        operands = tuple(map(from_outside, (*step_of(main, graph).operands, *biases)))
    else:
        read = (operand for op in pieces for operand in op.operands)
        operands = tuple(
            {operand.tensor: operand for operand in read if operand.tensor not in made_by}.values()
        )
    results = tuple(
        id
        for id in made_by
        if id in graph.returned or not {op.id for op in graph.consumers(id)} <= inside
    )
    family = work_of(whole or main) if whole or len(working) < 2 else ""
    is_ordered = len(working) == 1 or len(operands) == 1
    inputs: tuple[Operand | Number, ...] = operands
    if len(working) == 1 and any(
        isinstance(source, Number) for source in step_of(main, graph).inputs
    ):
        own = step_of(main, graph).inputs
        inputs = tuple(
            from_outside(source) if isinstance(source, Operand) else source for source in own
        )
    return Step(tuple(pieces), main, family, inputs, results or pieces[-1].results, is_ordered)
