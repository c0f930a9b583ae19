"""Gathers the pieces of an op that lowering split, where the other graph still has it whole.

    linear                      view, addmm, view          one step on each side
    view, addmm, view           view, addmm, view          three steps on each side

Pieces are known by their lineage, their debug handle, or the leaf module that they share. These
are only compared within one graph, so it does no harm if the other comes from another export.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from torchgraphviz.dialects import kind_of
from torchgraphviz.ir import Graph, Op, Operand
from torchgraphviz.ir.families import CONVERSIONS

_Item = TypeVar("_Item")
_TURNS_INTO = {"linear": "matmul", "cast": "copy", "dropout": "copy"}


@dataclass(frozen=True, eq=False)
class Step:
    """One op, or the pieces of one."""

    ops: tuple[Op, ...]
    op: Op
    """The piece that does the work, or the last of several that do."""
    family: str
    operands: tuple[Operand, ...]
    """What it reads from outside. A layer's input comes first, then its weight and its bias."""
    results: tuple[str, ...]
    is_ordered: bool = True
    """False where several pieces compute, so that the order of `operands` says nothing."""


def family_of(op: Op) -> str:
    """The family, merged with those that it turns into. An unknown op is like its own kind only."""
    return op.kind if op.family == "unknown" else _TURNS_INTO.get(op.family, op.family)


@cache
def unnumbered(module: str) -> str:
    """The path without indices, since a layer put into a Sequential renames all after it."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "", module)


def has_provenance(graph: Graph) -> bool:
    """A `.pte` and QNN's wrappers keep neither modules nor source lines."""
    return any(op.modules or op.source for op in graph.ops)


def is_conversion(op: Op) -> bool:
    """A backend keeps as an op of its own what is a Q or a DQ in the program."""
    return op.spec.is_kernel and op.family in (*CONVERSIONS, "requantize")


def grouped(keyed: Iterable[tuple[Hashable, _Item]]) -> dict[Hashable, list[_Item]]:
    groups = defaultdict(list)
    for key, item in keyed:
        groups[key].append(item)
    return groups


def steps_of(graph: Graph, other: Graph) -> list[Step]:
    """In the order of the graph."""
    split: dict[str, Step] = {}
    for pieces, whole in _split_ops(graph, other):
        if not any(op.id in split for op in pieces):
            step = _gathered(pieces, whole, graph)
            split |= {op.id: step for op in pieces}
    return [
        split.get(op.id) or Step((op,), op, family_of(op), _by_role(op), op.results)
        for op in _ops(graph)
        if op.id not in split or op is split[op.id].ops[-1]
    ]


def _ops(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.role in ("compute", "layout")]


def _split_ops(graph: Graph, other: Graph) -> Iterator[tuple[list[Op], Op | None]]:
    """Groups of pieces, each with an op of the other graph that is of the kind they came from."""
    has_modules = has_provenance(graph) and has_provenance(other)

    def sort(op: Op) -> Hashable:
        return (unnumbered(op.module), op.kind) if has_modules else family_of(op)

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
    ours, theirs = (
        grouped(((each.method_of(op), op.modules[-1:]), op) for op in _ops(each))
        for each in (graph, other)
    )
    for key, pieces in ours.items():
        is_leaf = pieces[0].modules and pieces[0].module not in parents
        is_split = is_leaf and len(pieces) > 1 and len(theirs.get(key, ())) == 1
        if is_split and all(op.kind != theirs[key][0].kind for op in pieces):
            yield pieces, theirs[key][0]


def _origin(op: Op, graph: Graph) -> Hashable:
    """Equal for the pieces of one op. A delegate may have taken only some of them."""
    scope = graph.scope[op.scope]
    while scope.kind == "delegate" and scope.parent:
        scope = graph.scope[scope.parent]
    source = op.lineage[-1] if op.lineage else op.debug_handle
    is_alone = source is None or is_conversion(op)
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
        operands = tuple(map(from_outside, (*_by_role(main), *biases)))
    else:
        read = (operand for op in pieces for operand in op.operands)
        operands = tuple({o.tensor: o for o in read if o.tensor not in made_by}.values())
    results = tuple(
        id
        for id in made_by
        if id in graph.returned or not {op.id for op in graph.consumers(id)} <= inside
    )
    family = family_of(whole or main) if whole or len(working) < 2 else ""
    is_ordered = len(working) == 1 or len(operands) == 1
    return Step(tuple(pieces), main, family, operands, results or pieces[-1].results, is_ordered)


def _by_role(op: Op) -> tuple[Operand, ...]:
    if not op.spec.operands:
        return op.operands
    roles = [each for role in ("input", "weight", "bias") if (each := op.operand(role))]
    return (*roles, *(each for each in op.operands if each not in roles))
