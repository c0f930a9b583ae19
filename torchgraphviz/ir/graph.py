"""A whole program: one flat list of ops and tensors across its methods, branches and delegates."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.finding import CheckRecord
from torchgraphviz.ir.listing import aligned, listing
from torchgraphviz.ir.op import Op, Operand, id_order
from torchgraphviz.ir.sizes import Symbol
from torchgraphviz.ir.storage import MemoryPlan, Part
from torchgraphviz.ir.tensor import Tensor

ScopeKind = Literal["method", "delegate", "region", "branch", "loop"]


@dataclass(frozen=True)
class Scope:
    """A method, or a subgraph run by the op `caller`. Its ops refer to outer tensors directly."""

    name: str
    """Unique, such as `forward/XnnpackBackend %3`."""
    kind: ScopeKind
    label: str
    parent: str | None = None
    caller: str | None = None
    backend: str | None = None
    """Of the delegate that this scope is, or is inside."""
    size: int | None = None
    """The bytes of a compiled delegate, where they were read from a file."""
    compile_specs: tuple[tuple[str, str], ...] = ()
    method: str = ""
    """The name of the method that this scope is, or is inside."""

    def __post_init__(self) -> None:
        if not self.method:
            object.__setattr__(self, "method", self.name.partition("/")[0])


@dataclass(frozen=True)
class Output:
    """A result of a method, or the new value of a buffer. `tensor` is None for a literal."""

    name: str
    role: Literal["output", "state"]
    scope: str
    tensor: str | None
    literal: str = ""
    operand: Operand | None = None


@dataclass(frozen=True, repr=False)
class Graph:
    """Plain frozen data; `print(graph)` gives the listing."""

    name: str
    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]
    outputs: tuple[Output, ...]
    scopes: tuple[Scope, ...]
    symbols: tuple[Symbol, ...] = ()
    record: CheckRecord | None = field(default=None, compare=False)
    snapshot_version: int | None = field(default=None, compare=False)
    """Of the snapshot that it was read from, which tells what that could not state."""
    parts: tuple[Part, ...] = ()
    """Of the file that ships, if the graph was read from one."""
    memory: MemoryPlan | None = None

    @cached_property
    def op(self) -> Mapping[str, Op]:
        """Ops by id."""
        return {op.id: op for op in self.ops}

    @cached_property
    def tensor(self) -> Mapping[str, Tensor]:
        """Tensors by id."""
        return {tensor.id: tensor for tensor in self.tensors}

    @cached_property
    def scope(self) -> Mapping[str, Scope]:
        """Scopes by name."""
        return {scope.name: scope for scope in self.scopes}

    @cached_property
    def returned(self) -> frozenset[str]:
        """The ids of the tensors that leave the program, or become its new state."""
        return frozenset(output.operand.tensor for output in self.outputs if output.operand)

    def method_of(self, item: Op | Tensor | Output) -> str:
        return self.scope[item.scope].method

    @cached_property
    def _consumers(self) -> Mapping[str, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            if op.is_shown:
                for id in dict.fromkeys(operand.tensor for operand in op.operands):
                    found[id].append(op)
        return found

    def consumers(self, tensor_id: str) -> list[Op]:
        """The ops that read a tensor, looking through Q and DQ."""
        return self._consumers.get(tensor_id, [])

    def producer(self, tensor_id: str) -> Op | None:
        return self.op.get(tensor_id.partition(".")[0])

    def find_id(self, key: str | int) -> str:
        """The id for `42`, `%42`, `%42.1`, a node's name or a tensor's name."""
        text = str(key)
        id = "%" + text.removeprefix("%")
        if id in self.op or id in self.tensor:
            return id
        names = [(op.name, op.id) for op in self.ops]
        names += [(name, t.id) for t in self.tensors for name in (t.name, t.node)]
        matches = sorted({id for name, id in names if name == text}, key=id_order)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise OptionError(f"{text!r} names {', '.join(matches[:8])}. Give one of these ids.")
        last = max((id_order(id)[0] for _, id in names), default=0)
        near = near_matches(text, (name for name, _ in names))
        raise OptionError(f"No node is called {text!r}. Ids run from %0 to %{last}.{near}")

    def __str__(self) -> str:
        sizes = "".join(f"\n{symbol}" for symbol in self.symbols)
        return aligned(listing(self)) + sizes

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.ops)} ops, {len(self.tensors)} tensors>"


def near_matches(text: str, names: Iterable[str]) -> str:
    """A sentence to end an error message with, or nothing if no name is close."""
    close = difflib.get_close_matches(text, sorted(set(names)), n=4, cutoff=0.55)
    return f" Did you mean {', '.join(close)}?" if close else ""
