"""A step of the computation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from torchgraphviz.ir.encoding import Encoding

OpRole = Literal["compute", "layout", "mismatch", "folded", "size", "noise", "call"]
"""`mismatch` is a DQ that disagrees with its Q; `call` runs a delegate or region exactly once."""
Precision = Literal["quantized", "float", "integer"]


@dataclass(frozen=True, slots=True)
class Ref:
    """An argument that is a tensor of the graph."""

    id: str


Argument: TypeAlias = "bool | int | float | str | Ref | tuple[Argument, ...] | None"


class ModuleCall(NamedTuple):
    """One call of a module; `call` counts from 0."""

    path: str
    type: str
    call: int = 0


class Source(NamedTuple):
    """A line of the model's code. `file` has no folder, since outputs get published."""

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}"


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor as an op reads it, once Q and DQ are folded."""

    name: str
    tensor: str
    encoding: Encoding | None = None
    through: tuple[str, ...] = ()
    """Ids of the ops that transpose, reshape or cast a weight on its way here."""
    mismatch: str | None = None
    """The id of the unequal DQ that it passes."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """Quantization parameters that a backend attached to a node, named as a Q op names them.

    They describe result `index`, for the `consumer` node alone if one is named, or the tensors in
    `argument` if that is given.
    """

    parameters: Mapping[str, object]
    index: int = 0
    consumer: str | None = None
    argument: str | None = None


@dataclass(frozen=True, slots=True)
class Op:
    """`arguments` are as in the program, by schema name; `operands` are those after folding."""

    id: str
    name: str
    target: str
    """Such as `aten.view_copy.default`."""
    kind: str
    """The target without namespace, overload or variant: `view`."""
    arguments: Mapping[str, Argument]
    results: tuple[str, ...]
    scope: str
    modules: tuple[ModuleCall, ...] = ()
    source: Source | None = None
    role: OpRole = "compute"
    precision: Precision | None = None
    operands: tuple[Operand, ...] = field(default=(), repr=False)

    @property
    def module(self) -> str:
        return self.modules[-1].path if self.modules else ""

    @property
    def title(self) -> str:
        """The target without namespace or overload."""
        return self.target.split(".")[1] if "." in self.target else self.target

    @property
    def is_shown(self) -> bool:
        return self.role in ("compute", "layout", "mismatch")

    def references(self) -> list[tuple[str, str]]:
        """Argument name and tensor id, for every tensor among the arguments."""
        return [(name, ref.id) for name, value in self.arguments.items() for ref in refs_in(value)]


def refs_in(argument: Argument) -> Iterator[Ref]:
    if type(argument) is Ref:
        yield argument
    elif type(argument) is tuple:
        for item in argument:
            if type(item) is not int:
                yield from refs_in(item)


def enclosing_paths(module: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def id_order(id: str) -> tuple[int, ...]:
    """A sort key that puts ids in graph order."""
    return tuple(map(int, id[1:].split(".")))
