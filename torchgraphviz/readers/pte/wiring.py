"""Turns values that are read and written by index into nodes that refer to each other."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from torchgraphviz.ir import Ref
from torchgraphviz.readers.pte.container import Container
from torchgraphviz.readers.pte.values import Indices, Lifetimes, PlanTensor, PlanValues
from torchgraphviz.readers.raw import Namer, RawGraph, RawNode, RawOutput


class Body(Struct):
    """The method, or a branch or loop in it, which takes what it needs from around it."""

    parent: "Body | None" = None
    carried: frozenset[int] = frozenset()
    """The values that a loop writes, and so may read from its last turn."""
    nodes: list[RawNode] = field(default_factory=list)
    current: dict[int, Any] = field(default_factory=dict)
    taken: dict[int, tuple[RawNode, Any]] = field(default_factory=dict)
    """The input that stands for each value from outside, and what is passed to that input."""


class Wiring:
    def __init__(self, values: PlanValues, lifetimes: Lifetimes, container: Container) -> None:
        self.values, self.lifetimes, self._container = values, lifetimes, container
        self.name = Namer()
        self.top = self.body = Body()
        self.position = 0
        self._states: dict[int, RawNode] = {}
        self._defined: set[int] = set()

    def add_sources(self, inputs: Sequence[int], names: Sequence[str], last: int) -> None:
        """Inputs, and state, which is planned like any tensor but comes before the inputs."""
        given = set(inputs)
        last_input = max(inputs, default=0)
        for index in range(len(self.values)):
            tensor = self.values.tensor(index)
            if tensor and index not in given and _is_state(tensor, index < last_input):
                self._add_state(index, tensor)
                self.lifetimes.extend(index, last)
        for index, name in zip(inputs, names, strict=True):
            self._add(self._input(index, name), [index])

    def add_op(self, target: str, arguments: dict[str, Any], written: Sequence[int]) -> RawNode:
        results = [self.values.raw_value(index) for index in written]
        return self._add(self.name.op(target, arguments, results), written)

    def move(self, source: int, target: int) -> None:
        self.body.current[target] = self.read(source)
        self._defined.add(target)

    def closed(self, body: Body, inputs: Sequence[int], results: Sequence[int]) -> RawGraph:
        """The body as a subgraph that takes and returns these values."""
        self._container.budget.spend(len(inputs))
        nodes = [body.taken[i][0] if i in body.taken else self._input(i) for i in inputs]
        return RawGraph(nodes + body.nodes, [RawOutput(body.current.get(i)) for i in results])

    def is_defined(self, index: int) -> bool:
        """False for a tensor that nothing has written yet, which may still be a view."""
        tensor = self.values.tensor(index)
        return index in self._defined or tensor is None or tensor.data is not None

    def state_outputs(self) -> list[RawOutput]:
        return [
            RawOutput(self.top.current[i], "state", node.target) for i, node in self._states.items()
        ]

    def read(self, index: int, use: str = "") -> Any:
        """The argument for a value: a `Ref`, a literal or a tuple. `use` is the argument's name."""
        if isinstance(self.values[index], Indices):
            return tuple(
                [self.read(i, use) if i >= 0 else None for i in self.values.members(index)]
            )
        found = self._read_in(self.body, index, use)
        self.lifetimes.read(index, self.position)
        return found

    def _read_in(self, body: Body, index: int, use: str) -> Any:
        if index in body.current:
            return body.current[index]
        tensor = self.values.tensor(index)
        if body.parent and (self.is_defined(index) or index in body.carried):
            outer = self._read_in(body.parent, index, use)
            if not isinstance(outer, Ref) and index not in body.carried:
                return outer
            node = self._input(index)
            body.taken[index], body.current[index] = (node, outer), Ref(node.results[0].key)
        elif tensor is None:
            return self.values[index]
        else:
            self._add(self._unwritten(body, index, tensor, use), [index], body)
        return body.current[index]

    def _input(self, index: int, word: str = "carry") -> RawNode:
        name = self.name(word)
        return RawNode(name, name, [self.values.raw_value(index)], "input")

    def _unwritten(self, body: Body, index: int, tensor: PlanTensor, use: str) -> RawNode:
        """A constant, a view, or memory that a kernel needs for itself."""
        value = self.values.raw_value(index)
        if tensor.data is not None:
            node = self.name.stored(use, value, tensor.name)
            layout = tensor.dtype, tensor.shape, tensor.dim_order
            node.values = self._container.weights(tensor.data, value.key, *layout)
            return node
        base = None if use.endswith("scratch") else self.lifetimes.base_of(tensor)
        if base is None or base == index:
            # A delegate has no scratch argument: this is an output that its blob has forgotten.
            return self.name.op(
                "memory.undefined" if use == "delegate" else "memory.alloc", {}, [value]
            )
        self.lifetimes.add_view(index, base)
        arguments = {"self": self._read_in(body, base, use), "size": tensor.shape}
        return self.name.op("memory.view", arguments, [value])

    def _add_state(self, index: int, tensor: PlanTensor) -> None:
        name = self.name("state")
        value = self.values.raw_value(index)
        node = RawNode(name, tensor.name or name, [value], "buffer")
        node.starts_unset = tensor.data is None
        if tensor.data is not None:
            layout = tensor.dtype, tensor.shape, tensor.dim_order
            node.values = self._container.weights(tensor.data, value.key, *layout, kind="state")
        self._states[index] = self._add(node, [index])

    def _add(self, node: RawNode, written: Sequence[int], body: Body | None = None) -> RawNode:
        body = body or self.body
        body.nodes.append(node)
        for index, value in zip(written, node.results, strict=True):
            body.current[index] = Ref(value.key)
            self._defined.add(index)
            self.lifetimes.write(index, value.key, self.position)
        return node


def _is_state(tensor: PlanTensor, is_before_inputs: bool) -> bool:
    if tensor.place is None:  # state that the application allocates must have a name
        return bool(tensor.name) and tensor.data is None
    return is_before_inputs or bool(tensor.name) or tensor.data is not None
