"""One run of a model, op by op. It can stop part way, and branch into runs that differ."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from torchgraphviz import ir
from torchgraphviz.errors import TorchGraphvizError, first_line
from torchgraphviz.run.engine.flattening import ENTER_AUTOCAST, EXIT_AUTOCAST, ID
from torchgraphviz.run.engine.isolation import PrivateRandom, frozen_copy
from torchgraphviz.run.engine.schedule import Schedule, ScheduledNode

Visitor = Callable[[str, Any], object]
"""Gets each id and its value."""
Attributes = dict[str, Any]
_Body = Callable[..., Any]
_Values = Sequence[Any]


class Replacement(NamedTuple):
    """Gives a tensor another value: `compute` of those of `reads`, which may include its own."""

    reads: tuple[str, ...]
    compute: Callable[..., Any]


class Changes:
    """Replacements by id. The ops that only served the values replaced are not run."""

    def __init__(self, schedule: Schedule, replacements: Mapping[str, Replacement]) -> None:
        nodes = schedule.flat.nodes
        self.replacements = {nodes[id]: replacement for id, replacement in replacements.items()}
        self.kept: dict[Node, list[str]] = defaultdict(list)
        """The ids under which to keep a node's value, until the last replacement has read it."""
        self.released: dict[Node, list[str]] = defaultdict(list)
        last_readers = {
            id: node
            for node in sorted(self.replacements, key=schedule.position.__getitem__)
            for id in self.replacements[node].reads
            if nodes[id] is not node
        }
        for id, reader in last_readers.items():
            self.kept[nodes[id]].append(id)
            if reader.graph is nodes[id].graph:  # a loop's next turn would need it again
                self.released[reader].append(id)
        self.skipped: set[Node] = set()
        if not replacements:
            return
        for node in reversed(schedule.helpers):
            if replacement := self.replacements.get(node):
                is_needed = any(nodes[id] is node for id in replacement.reads)
            else:
                is_needed = node in self.kept or not self.skipped.issuperset(node.users)
            if not is_needed:
                self.skipped.add(node)

    def differences(self, other: "Changes") -> set[Node]:
        """The nodes that the two treat differently."""
        nodes = self.replacements.keys() | other.replacements.keys()
        differing = {
            node
            for node in nodes
            if self.replacements.get(node) is not other.replacements.get(node)
        }
        return differing | (self.skipped ^ other.skipped) | (self.kept.keys() - other.kept.keys())


class Run:
    def __init__(
        self,
        schedule: Schedule,
        inputs: Mapping[str, Any],
        state: Attributes,
        changes: Changes,
        visit: Visitor | None = None,
    ) -> None:
        self._schedule, self._state, self._changes, self._visit = schedule, state, changes, visit
        self._with_gradients = False
        self._position = 0
        placeholders = schedule.flat.graph.find_nodes(op="placeholder")
        arguments = (frozen_copy(inputs[name]) for name in schedule.flat.examples)
        self._values: dict[Node, Any] = dict(zip(placeholders, arguments, strict=True))
        self._kept: dict[str, Any] = {}
        self._random = PrivateRandom()
        self.seconds: dict[str, float] = defaultdict(float)
        """The time that each op took."""

    def finish(self, with_gradients: bool = False) -> list[Any]:
        """The outputs."""
        graph, self._with_gradients = self._schedule.flat.graph, with_gradients
        self._advance(len(self._schedule.steps[graph]))
        for holder, update in self._schedule.flat.updates.items():
            if holder.op == "get_attr":
                self._state[str(holder.target)] = frozen_copy(self._values[update])
        outputs: Any = map_arg(graph.output_node().args[0], self._values.__getitem__)
        return list(outputs)

    def branching_point(self, changes: Changes) -> int:
        """How many steps this run and one with those changes have in common."""
        differing = changes.differences(self._changes)
        return min((self._schedule.last_pause[node] for node in differing), default=self._position)

    def branch(self, changes: Changes) -> "Run":
        """Goes on to where the changes first matter, and gives a copy that has them.

        The copy shares the state, so the model must have none that running changes.
        """
        self._advance(self.branching_point(changes))
        other = copy.copy(self)
        other._changes, other._visit = changes, None
        other._random, other._kept = copy.copy(self._random), dict(self._kept)
        # One deep copy of them all keeps views on the tensors that they are views of.
        written = {n: value for n, value in self._values.items() if n in self._schedule.volatile}
        other._values = self._values | dict(
            zip(written, copy.deepcopy([*written.values()]), strict=True)
        )
        return other

    def _advance(self, end: int) -> None:
        steps = self._schedule.steps[self._schedule.flat.graph][self._position : end]
        with torch.set_grad_enabled(self._with_gradients):
            self._execute(steps, self._values)
        self._position = end

    def _body(self, graph: Graph, *arguments: Any) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        self._execute(self._schedule.steps[graph], values)
        return map_arg(graph.output_node().args[0], values.__getitem__)

    def _execute(self, steps: list[ScheduledNode], values: dict[Node, Any]) -> None:
        changes, autocasts = self._changes, []
        try:
            for node, spent in steps:
                value = None if node in changes.skipped else self._value(node, values)
                if node in changes.replacements:
                    value = self._replaced(node, value)
                for id in changes.kept.get(node, ()):
                    self._kept[id] = self._apart(node, value)
                if node.target is ENTER_AUTOCAST:
                    autocasts.append(value)
                elif node.target is EXIT_AUTOCAST:
                    autocasts.pop()
                if self._visit and ID in node.meta and value is not None:
                    self._visit(node.meta[ID], value)
                values[node] = value
                for spent_node in spent:
                    del values[spent_node]
        finally:
            for autocast in reversed(autocasts):
                EXIT_AUTOCAST(autocast)

    def _replaced(self, node: Node, own: Any) -> Any:
        reads, compute = self._changes.replacements[node]
        nodes = self._schedule.flat.nodes
        value = compute(*(own if nodes[id] is node else self._kept[id] for id in reads))
        for id in self._changes.released.get(node, ()):
            del self._kept[id]
        return value if value is own else self._apart(node, value)

    def _apart(self, node: Node, value: Any) -> Any:
        """A copy, if ops write to the node's memory."""
        is_written = node in self._schedule.volatile and isinstance(value, torch.Tensor)
        return value.clone() if is_written else value

    def _value(self, node: Node, values: dict[Node, Any]) -> Any:
        if node.op == "placeholder":
            return values[node]
        if node.op == "get_attr":
            value = self._state[str(node.target)]
            return value.detach() if type(value) is torch.nn.Parameter else value
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        function: Any = node.target
        if node.op == "call_module":
            function = self._state[function]
        elif node.op == "call_method":
            function = getattr(args[0], function)
            args = args[1:]
        elif (
            isinstance(function, torch._ops.HigherOrderOperator) and function.name() in CONTROL_FLOW
        ):
            bodies = (
                partial(self._body, a.graph) if isinstance(a, GraphModule) else a for a in args
            )
            return CONTROL_FLOW[function.name()](*bodies, **kwargs)
        elif node in self._schedule.on_integers and any(map(_is_float, args)):
            # An operand whose quantization is switched off is no longer rounded to integers.
            function = torch.mm if function is torch.ops.aten._int_mm.default else function
            args, kwargs = tree_map(_as_float, (args, kwargs))
        start = time.perf_counter()
        try:
            with self._random.in_use() if node in self._schedule.drawing else nullcontext():
                result = function(*args, **kwargs)
        except Exception as error:  # any op's own code runs here
            op = self._schedule.graph.producer(node.meta.get(ID, ""))
            raise TorchGraphvizError(
                f"{tensor_text(op.id, self._schedule.graph) if op else node.name} failed: "
                f"{type(error).__name__}: {first_line(error)}. Check that the inputs hold values "
                "that the model accepts." + (f"\n    {op.source}" if op and op.source else "")
            ) from error
        self.seconds[node.meta.get(ID, "")] += time.perf_counter() - start
        return result


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _as_float(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) else value


def tensor_text(id: str, graph: ir.Graph) -> str:
    named = graph.tensor.get(id) or graph.op[id]
    return f"{id} {named.name}" + (f" in {named.module}" if named.module else "")


# Branches and loops run in plain Python. torch's versions trace their bodies, hiding the values.
def _cond(predicate: Any, if_true: _Body, if_false: _Body, operands: _Values) -> Any:
    if predicate:
        return if_true(*operands)
    return if_false(*operands)


def _while_loop(condition: _Body, body: _Body, carried: _Values, extra: _Values) -> _Values:
    while condition(*carried, *extra):
        carried = body(*carried, *extra)
    return tuple(carried)


def _scan(body: _Body, carried: _Values, sequences: _Values, extra: _Values) -> _Values:
    count = len(carried)
    turns = []
    for items in zip(*sequences, strict=True):
        results = body(*carried, *items, *extra)
        carried = results[:count]
        turns.append(results[count:])
    return (*carried, *map(torch.stack, zip(*turns, strict=True)))


def _map(body: _Body, sequences: _Values, extra: _Values) -> _Values:
    return _scan(body, (), sequences, extra)


CONTROL_FLOW: dict[str, _Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}


def keeping(ids: Collection[str], into: dict[str, list[Any]]) -> Visitor:
    """Notes each value that these tensors take, which in a loop is one for each turn."""

    def keep(id: str, value: Any) -> None:
        if id in ids:
            into.setdefault(id, []).append(frozen_copy(value))

    return keep
