"""Which nodes of a flat graph some values depend on, through in-place ops too."""

import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from torchgraphviz.run.flattening import ENTER_AUTOCAST, EXIT_AUTOCAST

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
# These may hand back their argument, although their schemas do not say so.
_UNDECLARED_VIEWS = ("dropout", "type_as", "_unsafe_view", "feature_dropout", "alpha_dropout")


class Memory:
    """Which nodes may share memory, and which write to it. A cut node has memory of its own."""

    def __init__(self, graph: Graph, cuts: Collection[Node] = ()) -> None:
        self.owner: dict[Node, Node] = {}
        self.written: dict[Node, set[Node]] = {}
        holders: dict[object, Node] = {}
        for node in graph.nodes:
            viewed = None if node in cuts else _viewed(node)
            self.owner[node] = self.owner[viewed] if viewed else node
            if node.op == "get_attr":
                self.owner[node] = holders.setdefault(node.target, node)
            if node not in cuts and (written := {self.owner[each] for each in _written(node)}):
                self.written[node] = written


def needed_nodes(
    graph: Graph,
    memory: Memory,
    targets: Collection[Node],
    cuts: Collection[Node],
    updates: Mapping[Node, Node],
) -> set[Node]:
    """State that the targets read goes on being updated, unless the graph is cut at the top."""
    state: set[Node] = set()
    while True:
        wanted = {*targets, *(updates[node] for node in state if node in updates)}
        needed = _dependencies(graph, memory, wanted, cuts, state)
        read = {memory.owner[node] for node in needed if node.op == "get_attr"}
        if cuts or read <= state:
            return needed | _context(graph, needed, cuts)
        state |= read


def _dependencies(
    graph: Graph, memory: Memory, wanted: set[Node], cuts: Collection[Node], state: set[Node]
) -> set[Node]:
    needed, read_later = set(wanted), set(state)
    for node in reversed(graph.nodes):
        if node in needed or not read_later.isdisjoint(memory.written.get(node, ())):
            sources = [] if node in cuts else node.all_input_nodes
            needed.update([node, *sources])
            read_later.update(memory.owner[each] for each in [node, *sources])
    return needed


def _context(graph: Graph, needed: set[Node], cuts: Collection[Node]) -> set[Node]:
    """Autocast around the needed ops, and what export must know about data-dependent sizes."""
    found: set[Node] = set()
    numbers: set[Node] = set()
    entered: list[Node] = []
    for node in graph.nodes:
        name = _name(node)
        sources = node.all_input_nodes
        if node.target is ENTER_AUTOCAST:
            entered.append(node)
        elif node.target is EXIT_AUTOCAST:
            entered.pop()
        elif node in needed and node not in cuts:
            found.update(each for start in entered for each in (start, *start.users))
        elif sources and all(each in needed or each in numbers for each in sources):
            is_python = getattr(node.target, "__module__", "") == "_operator"
            if name.startswith("sym_") or (is_python and node.target is not operator.getitem):
                numbers.add(node)
            if name in _CHECKS:
                found.add(node)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(numbers.intersection(node.all_input_nodes))
    return found


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def schema_arguments(node: Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of the op's schema, and what the node gives for it."""
    if isinstance(node.target, torch._ops.OpOverload):
        for index, argument in enumerate(node.target._schema.arguments):
            named = node.kwargs.get(argument.name, argument.default_value)
            yield argument, node.args[index] if index < len(node.args) else named


def _viewed(node: Node) -> Node | None:
    if node.target is operator.getitem or _name(node) in _UNDECLARED_VIEWS:
        return next(iter(node.all_input_nodes), None)
    aliased = (given for argument, given in schema_arguments(node) if argument.alias_info)
    return next((given for given in aliased if isinstance(given, Node)), None)


def _written(node: Node) -> Iterator[Node]:
    for argument, given in schema_arguments(node):
        if argument.alias_info and argument.alias_info.is_write:
            group = given if isinstance(given, list | tuple) else [given]
            yield from (each for each in group if isinstance(each, Node))
