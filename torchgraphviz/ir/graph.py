"""A whole program: one flat list of ops and tensors across its methods, branches and delegates."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.finding import CheckRecord
from torchgraphviz.ir.frozen import PartlyCompared
from torchgraphviz.ir.op import Argument, Op, Operand, id_order
from torchgraphviz.ir.printing import Section, sections_html
from torchgraphviz.ir.sizes import Symbol
from torchgraphviz.ir.tensor import Tensor, Values
from torchgraphviz.ir.text import (
    aligned,
    encoding_text,
    listed,
    near_matches,
    printable,
    shape_text,
    shortened,
)

_ROWS_IN_A_NOTEBOOK = 30
PartKind = Literal["weights", "scales", "state", "delegate", "graph", "other data", "padding"]
ScopeKind = Literal["method", "delegate", "region", "branch", "loop"]
GraphStage = Literal["program", "final", "file", "wrappers"]
"""A program at any step up to partitioning, one after `to_executorch`, a .pte, or QNN's ops."""
Unstated = Literal[
    "dynamic blocks", "switches", "unreadable tensors", "size bounds", "earlier roundings"
]
Constants: TypeAlias = "tuple[Argument | Values, ...]"
_Item = TypeVar("_Item", Op, Tensor)
COLUMNS = ("id", "op", "inputs", "dtype", "shape", "encoding", "module")


class Part(Struct, frozen=True):
    """Bytes of one file. The parts of a file add up to its length."""

    file: str
    """Its name has no folder, since outputs get published."""
    kind: PartKind
    bytes: int
    name: str = ""
    """Only a part that belongs to no tensor has one."""
    tensors: tuple[str, ...] = ()
    """Ids of the tensors that it holds or scales. Equal tensors can share one part."""


class Arena(Struct, frozen=True):
    """A buffer that the application provides for a method."""

    method: str
    index: int
    bytes: int


class Slot(Struct, frozen=True):
    """A tensor's place in an arena, from instruction `first` to `last` of its method."""

    tensor: str
    method: str
    arena: int
    address: int
    bytes: int
    first: int
    last: int


class MemoryPlan(Struct, frozen=True):
    """What a delegate allocates for itself is not in the plan."""

    arenas: tuple[Arena, ...]
    slots: tuple[Slot, ...]


class Instruction(Struct, frozen=True):
    """A portable op or a delegate's call in a .pte, which is what the runtime traces."""

    method: str
    index: int
    results: tuple[str, ...]
    tensor_count: int
    """A trace holds that many tensors for it: its results, and a delegate's inputs too."""
    fixed_bytes: int
    bounded_bytes: int
    """The bytes of the tensors whose size varies, at their largest."""
    op: str = ""
    """The id of the portable op, or of the call."""


class Scope(Struct, frozen=True):
    """A method, or a subgraph run by the op `caller`. Its ops refer to outer tensors directly."""

    name: str
    """Unique, such as `forward/XnnpackBackend %3`."""
    kind: ScopeKind
    label: str
    parent: str | None = None
    caller: str | None = None
    backend: str | None = None
    """The backend of the delegate that this scope is, or is inside."""
    size: int | None = None
    """The bytes of a compiled delegate, where they were read from a file."""
    compile_specs: tuple[tuple[str, str], ...] = ()
    scratch: int | None = None
    """The bytes of memory that a compiled delegate says that it needs."""
    method: str = ""
    """The name of the method that this scope is, or is inside."""

    def __post_init__(self) -> None:
        if not self.method:
            force_setattr(self, "method", self.name.partition("/")[0])


class Output(PartlyCompared, frozen=True):
    """A result of a method, or the new value of a buffer. `tensor` is None for a literal."""

    NOT_COMPARED = ("keys",)

    name: str
    role: Literal["output", "state"]
    scope: str
    tensor: str | None
    literal: str = ""
    operand: Operand | None = None
    keys: tuple[str, ...] | None = None
    """Those of the dicts that it is returned in, from the outermost. None if they are not known."""


class _ById(dict[str, _Item]):
    """Ops or tensors by id. Brackets take a name too, while `in` and `get` know only ids."""

    def __missing__(self, key: str) -> _Item:
        named = [item for item in self.values() if item.name == key]
        if len(named) == 1:
            return named[0]
        if named:
            ids = listed((item.id for item in named), 8)
            raise KeyError(f"{key} is the name of {ids}. Give one of these ids.")
        near = near_matches(str(key), (item.name for item in self.values()))
        raise KeyError(f"Nothing here has the name or the id {key}. An id looks like %42.{near}")


class Graph(PartlyCompared, frozen=True, dict=True):
    """Plain frozen data; `print(graph)` gives the listing."""

    NOT_COMPARED = ("record", "stage", "unstated", "instructions", "files", "constant_methods")

    name: str
    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]
    outputs: tuple[Output, ...]
    scopes: tuple[Scope, ...]
    symbols: tuple[Symbol, ...] = ()
    record: CheckRecord | None = None
    stage: GraphStage = "program"
    unstated: frozenset[Unstated] = frozenset()
    """What the snapshot that it was read from had no place for."""
    parts: tuple[Part, ...] = ()
    """The parts of the file that ships, if the graph was read from one."""
    memory: MemoryPlan | None = None
    instructions: tuple[Instruction, ...] = ()
    files: tuple[str, ...] = ()
    """The paths of the .pte that it was read from, and of the .ptd files that this needs."""
    constant_methods: tuple[tuple[str, Constants], ...] | None = None
    """Each method that only returns constants. Only a .pte and a program manager can say."""

    @cached_property
    def op(self) -> Mapping[str, Op]:
        return _ById({op.id: op for op in self.ops})

    @cached_property
    def tensor(self) -> Mapping[str, Tensor]:
        return _ById({tensor.id: tensor for tensor in self.tensors})

    @cached_property
    def scope(self) -> Mapping[str, Scope]:
        """Scopes by name."""
        return {scope.name: scope for scope in self.scopes}

    @cached_property
    def returned(self) -> frozenset[str]:
        """The ids of the tensors that leave the program, or become its new state."""
        return frozenset(output.operand.tensor for output in self.outputs if output.operand)

    @cached_property
    def _first_copies(self) -> Mapping[str, str]:
        parts = {id: part for part in self.parts if part.kind == "weights" for id in part.tensors}
        weights = [
            tensor
            for tensor in self.tensors
            if tensor.is_static and not (tensor.is_folded or tensor.is_unused)
        ]
        namesakes = Counter((weight.name, weight.dtype) for weight in weights)
        first_with: dict[object, str] = {}
        found = {}
        for weight in weights:
            data: object = parts.get(weight.id)
            # Before there is a file, the numbers tell. Reading them takes time, so it is done
            # only where lowering can have made a copy.
            may_be_copy = namesakes[weight.name, weight.dtype] > 1 or len(self.methods) > 1
            if data is None and may_be_copy:
                data = weight.stats
            if data is not None:
                key = data, weight.dtype, weight.shape, weight.encodings
                found[weight.id] = first_with.setdefault(key, weight.id)
        return found

    def first_copy(self, tensor_id: str) -> str:
        """The id under which a weight is counted.

        Lowering gives each delegate and method a tensor of its own for a weight that they share.
        """
        return self._first_copies.get(tensor_id, tensor_id)

    def method_of(self, item: Op | Tensor | Output) -> str:
        return self.scope[item.scope].method

    @property
    def is_backend_form(self) -> bool:
        """Whether its ops, layouts and names are a backend's own, and not the program's."""
        return self.stage in ("file", "wrappers")

    @property
    def has_weights(self) -> bool:
        """False for a snapshot, which keeps only what the checks said of them."""
        return self.record is None

    @cached_property
    def methods(self) -> tuple[str, ...]:
        return tuple(scope.name for scope in self.scopes if scope.kind == "method")

    def inputs_of(self, method: str) -> list[Tensor]:
        return [
            tensor for tensor in self.tensors if tensor.role == "input" and tensor.scope == method
        ]

    def outputs_of(self, method: str) -> list[Output]:
        return [out for out in self.outputs if out.role == "output" and out.scope == method]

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

    def shown_source(self, id: str) -> str:
        """The tensor itself, or the one that it stands for if it is part of a Q or DQ."""
        while self.tensor[id].is_folded and (op := self.producer(id)) and op.references():
            id = op.references()[0][1]
        return id

    def find_id(self, key: str | int) -> str:
        """The id for `42`, `%42`, `%42.1`, a node's name or a tensor's name."""
        text = str(key)
        id = "%" + text.removeprefix("%")
        if id in self.op or id in self.tensor:
            return id
        names = [(op.name, op.id) for op in self.ops]
        names += [
            (name, tensor.id) for tensor in self.tensors for name in (tensor.name, tensor.node)
        ]
        matches = sorted({id for name, id in names if name == text}, key=id_order)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise OptionError(f"{text!r} names {', '.join(matches[:8])}. Give one of these ids.")
        last = max((id_order(id)[0] for _, id in names), default=0)
        near = near_matches(text, (name for name, _ in names))
        raise OptionError(f"No node is called {text!r}. Ids run from %0 to %{last}.{near}")

    def __str__(self) -> str:
        return "\n".join([aligned(listing(self)), *listing_notes(self)])

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.ops)} ops, {len(self.tensors)} tensors>"

    def _repr_html_(self) -> str:
        heading, *rows = listing(self)
        notes = listing_notes(self)
        if len(rows) > _ROWS_IN_A_NOTEBOOK:
            notes.append(f"… and {len(rows) - _ROWS_IN_A_NOTEBOOK:,} more, which `print` lists.")
        table = Section(table=[heading, *rows[:_ROWS_IN_A_NOTEBOOK]], title=self.name)
        return sections_html([table, Section(notes)])


def listing(graph: Graph, ids: Container[str] | None = None) -> list[list[str]]:
    """A header, and the rows of `ids` or of everything, with any backends and methods."""
    ops = [op for op in graph.ops if ids is None or op.id in ids]
    tensors = (tensor for tensor in graph.tensors if ids is None or tensor.id in ids)
    rows = [list(COLUMNS), *listing_rows(ops, tensors)]
    if any(scope.kind == "delegate" for scope in graph.scopes):
        backends = {op.id: backend_of(op, graph) or "(none)" for op in ops if op.is_shown}
        backends["id"] = "backend"
        for row in rows:
            row.insert(-1, backends.get(row[0], ""))
    if len(graph.methods) > 1:
        rows[0].insert(-1, "method")
        for row in rows[1:]:
            row.insert(-1, graph.method_of(graph.op.get(row[0]) or graph.tensor[row[0]]))
    return rows


def listing_notes(graph: Graph) -> list[str]:
    lines = [str(symbol) for symbol in graph.symbols]
    for name, results in graph.constant_methods or ():
        lines.append(f"{name}() returns {constant_text(results)}")
    return [printable(line) for line in lines]


def constant_text(results: Constants) -> str:
    texts = ("a tensor" if isinstance(result, Values) else repr(result) for result in results)
    return shortened(", ".join(texts), 200) or "nothing"


def listing_rows(ops: Iterable[Op], tensors: Iterable[Tensor]) -> list[list[str]]:
    """A row of COLUMNS for each op, input and constant, and each further result of an op."""
    shown: Mapping[str, Tensor] = {
        tensor.id: tensor for tensor in tensors if not (tensor.is_folded or tensor.is_unused)
    }
    rows = [
        [tensor.id, tensor.role, tensor.name, *_type_cells(tensor), tensor.module]
        for tensor in shown.values()
        if tensor.role != "activation"
    ]
    for op in ops:
        if not op.is_shown and op.role != "call":
            continue
        inputs = " ".join(operand.tensor for operand in op.operands)
        if op.role == "call":
            inputs = " ".join(str(value) for value in op.arguments.values())
        own = _type_cells(shown[op.id]) if op.id in shown else ["", "", ""]
        rows.append([op.id, op.title, inputs, *own, op.module])
        parts = (shown[id] for id in op.results if id != op.id and id in shown)
        rows += [[part.id, "", "", *_type_cells(part), ""] for part in parts]
    return sorted(rows, key=lambda row: id_order(row[0]))


def backend_of(op: Op, graph: Graph) -> str | None:
    return (opaque_delegate(op, graph) or graph.scope[op.scope]).backend


def opaque_delegate(op: Op, graph: Graph) -> Scope | None:
    """A delegate that cannot be looked into is one op, which stands for this empty scope."""
    if op.family != "delegate":
        return None
    return next((scope for scope in graph.scopes if scope.caller == op.id), None)


def dim_order_text(tensor: Tensor) -> str:
    """Such as `dim order [0, 2, 3, 1]`, or nothing for a contiguous tensor."""
    order = tensor.dim_order or ()
    return "" if list(order) == sorted(order) else f"dim order {shape_text(order)}"


def _type_cells(tensor: Tensor) -> list[str]:
    shape = shape_text(tensor.shape) if tensor.size is None else str(tensor.size)
    if tensor.is_bounded:
        shape = f"up to {shape}"
    shape = f"{shape} {dim_order_text(tensor)}".strip()
    return [tensor.dtype or "", shape, "; ".join(map(encoding_text, tensor.encodings))]
