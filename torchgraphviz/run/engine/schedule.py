"""What is known about a flat graph's nodes before it runs: their order, memory and side effects."""

import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torchgraphviz import ir
from torchgraphviz.run.engine.flattening import ENTER_AUTOCAST, EXIT_AUTOCAST, ID, Flattened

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
            if node not in cuts and (written := {self.owner[target] for target in _written(node)}):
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
            read_later.update(memory.owner[member] for member in [node, *sources])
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
            found.update(node for start in entered for node in (start, *start.users))
        elif sources and all(source in needed or source in numbers for source in sources):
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
            yield from (member for member in group if isinstance(member, Node))


class ScheduledNode(NamedTuple):
    node: Node
    spent: list[Node]
    """The nodes whose values nothing needs after it."""


class Schedule:
    def __init__(self, flat: Flattened, graph: ir.Graph) -> None:
        self.flat, self.graph = flat, graph
        self.steps: dict[Graph, list[ScheduledNode]] = {}
        self.position: dict[Node, int] = {}
        """The order of all nodes, those of branches and loops included."""
        self.last_pause: dict[Node, int] = {}
        """The last step before a node at which a run can stop: outside bodies and autocast."""
        self.volatile: set[Node] = set()
        """Nodes whose memory some op may write to."""
        self.drawing: set[Node] = set()
        """Nodes that may draw random numbers."""
        self.on_integers: set[Node] = set()
        """Products, sums and casts that the program runs on integers alone."""
        self.helpers: list[Node] = []
        """Nodes that only quantize, dequantize or prepare for that, and so may be skipped."""
        self._add(flat.graph, None)
        holders = (*self.volatile, *flat.updates)
        self.written_attributes = {str(n.target) for n in holders if n.op == "get_attr"}
        self.written_attributes |= {str(n.target) for n in self.position if n.op == "call_module"}

    def _add(self, graph: Graph, pause: int | None) -> None:
        nodes = [node for node in graph.nodes if node.op != "output"]
        memory = Memory(graph)
        autocasts = []
        written = {owner for owners in memory.written.values() for owner in owners}
        calls = (node for node in nodes if node.op.startswith("call"))
        unannounced = (target for node in calls for target in self._unannounced(node))
        written.update(memory.owner[target] for target in unannounced if not self._body(target))
        self.volatile.update(node for node in nodes if memory.owner[node] in written)

        nodes = self._with_weights_late(nodes)
        kept = {*graph.output_node().all_input_nodes, *self.flat.updates.values()}
        last_use = {used: node for node in nodes for used in (node, *node.all_input_nodes)}
        steps = {node: ScheduledNode(node, []) for node in nodes}
        for used in last_use.keys() - kept:
            steps[last_use[used]].spent.append(used)
        self.steps[graph] = list(steps.values())

        for index, node in enumerate(nodes):
            self.position[node] = len(self.position)
            if node.target is ENTER_AUTOCAST:
                autocasts.append(index)
            self.last_pause[node] = [*autocasts, index][0] if pause is None else pause
            if node.target is EXIT_AUTOCAST:
                autocasts.pop()
            if body := self._body(node):
                self._add(body.graph, self.last_pause[node])
            elif node.op.startswith("call"):
                if self._is_on_integers(node):
                    self.on_integers.add(node)
                if self._may_draw(node):
                    self.drawing.add(node)
                if pause is None and node not in kept and self._is_helper(node, memory):
                    self.helpers.append(node)

    def _with_weights_late(self, nodes: list[Node]) -> list[Node]:
        """Export may unpack every weight first. Here each waits for the op that reads it.

        Runs that differ in one layer's weight then have all the layers before it in common.
        """
        if any(node.target is ENTER_AUTOCAST for node in nodes):
            return nodes
        waiting = set(filter(self._can_wait, nodes))
        ordered: dict[Node, None] = {}

        def place(node: Node) -> None:
            for source in node.all_input_nodes:
                if source not in ordered:
                    place(source)
            ordered[node] = None

        for node in sorted(nodes, key=waiting.__contains__):
            place(node)
        return list(ordered)

    def _can_wait(self, node: Node) -> bool:
        id = node.meta.get(ID, "")
        op = self.graph.producer(id)
        tensor = self.graph.tensor.get(id)
        return bool(
            op and op.role == "folded" and tensor and tensor.is_static
        ) and self.volatile.isdisjoint([node, *node.all_input_nodes])

    def _body(self, node: Node) -> GraphModule | None:
        value = self.flat.attributes[str(node.target)] if node.op == "get_attr" else None
        return value if isinstance(value, GraphModule) else None

    def _is_opaque(self, node: Node) -> bool:
        """Python code or an unknown library's op, which may do anything with its arguments."""
        op = self.graph.producer(node.meta.get(ID, ""))
        target = node.target
        if isinstance(target, torch._ops.OpOverload):
            return target.namespace != "aten" and (op is None or op.family == "unknown")
        is_plain = op is not None and (
            op.role in ("folded", "size", "noise") or op.id != node.meta[ID]
        )
        return not is_plain and not (op and op.family == "getitem")

    def _unannounced(self, node: Node) -> list[Node]:
        """What it may write to, although no schema says so."""
        if self._is_opaque(node):
            return [node, *node.all_input_nodes]
        given = {argument.name: value for argument, value in schema_arguments(node)}
        op = self.graph.producer(node.meta.get(ID, ""))
        names = list(op.spec.writes) if op else []
        if given.get("training") or given.get("use_input_stats"):
            names += ["running_mean", "running_var"]
        return [given[name] for name in names if isinstance(given.get(name), Node)]

    def _may_draw(self, node: Node) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            return self._is_opaque(node)
        given = {argument.name: value for argument, value in schema_arguments(node)}
        return given.get("train") is not False and given.get("dropout_p") != 0

    def _is_on_integers(self, node: Node) -> bool:
        op = self.graph.producer(node.meta.get(ID, ""))
        if op is None or op.family not in ("matmul", "sum", "cast"):
            return False
        ids = (*op.results, *(id for _, id in op.references()))
        return all("int" in (self.graph.tensor[id].dtype or "") for id in ids)

    def _is_helper(self, node: Node, memory: Memory) -> bool:
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return True
        op = self.graph.producer(node.meta.get(ID, ""))
        return op is not None and op.role in ("folded", "mismatch") and node not in memory.written
