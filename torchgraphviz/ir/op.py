"""A step of the computation."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import UNKNOWN, OperandRole, OpSpec
from torchgraphviz.ir.frozen import PartlyCompared

OpRole = Literal["compute", "layout", "mismatch", "folded", "size", "noise", "call"]
"""`mismatch` is a DQ that disagrees with its Q; `call` runs a delegate or region exactly once."""
Precision = Literal["quantized", "float", "integer", "unknown"]
UNREAD = "(unread)"
"""The value of an argument that the program has, and does not let us read."""


class Ref(Struct, frozen=True):
    """An argument that is a tensor of the graph."""

    id: str


Argument: TypeAlias = "bool | int | float | str | Ref | tuple[Argument, ...] | None"


class ModuleCall(NamedTuple):
    """One call of a module; `call` counts from 0."""

    path: str
    type: str
    call: int = 0


class Source(NamedTuple):
    """A line of the model's code. `file` has no folder, and `code` went through `bare_code`."""

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}"


_COMMENT_OR_STRING = re.compile(
    r"""
    (?P<comment>\#.*)
    # The fields of an f-string may hold quotes of its own kind, so it takes the rest of the line.
    | (?P<prefix>\b(?:r?[ft]|[ft]r))["'].*
    | (?P<quote>["'])(?!(?P=quote){2})(?:\\.|(?!(?P=quote))[^\\])*(?P=quote)
    | (?P<unclosed>["'])
    """,
    re.VERBOSE | re.IGNORECASE,
)


def bare_code(line: str) -> str:
    """A line of Python without its comment and its strings' contents, since outputs get published.

    Where a string spans lines, any part of this line may lie inside it, so nothing is kept.
    """
    strings = [found for found in _COMMENT_OR_STRING.finditer(line) if not found["comment"]]
    goes_on = bool(strings) and line.rstrip().endswith("\\")
    if goes_on or any(found["unclosed"] for found in strings):
        return "…"
    return _COMMENT_OR_STRING.sub(
        lambda found: "" if found["comment"] else f'{found["prefix"] or ""}"…"', line
    ).strip()


class Miswiring(NamedTuple):
    """Where the two ends of a tensor in a delegate's blob do not agree, with the dtype of each."""

    place: Literal["edge", "node", "unwritten", "surplus", "unread blob"]
    given: str | None = None
    """What comes to the delegate's edge, or what the node reads."""
    taken: str | None = None
    """What the other side of the edge takes it for, or what the node writes."""


class Operand(Struct, frozen=True):
    """A tensor as an op reads it, once Q and DQ are folded."""

    name: str
    tensor: str
    encoding: Encoding | None = None
    through: tuple[str, ...] = ()
    """Ids of the ops that transpose, reshape or cast a weight on its way here."""
    mismatch: str | None = None
    """The id of the unequal DQ that it passes."""
    earlier: tuple[Encoding, ...] = ()
    """The tensor's other encodings that it is rounded to on its way, before `encoding`."""


class Parameters(Struct, frozen=True):
    """What a program says about an encoding. Numbers may be literals, arrays or a `Ref`."""

    scale: object = None
    zero_point: object = None
    dtype: str | None = None
    quant_min: object = None
    quant_max: object = None
    axis: int | None = None
    block_size: tuple[object, ...] | None = None
    scale_dtype: str | None = None
    range_unknown: bool = False
    """The dtype's full range cannot stand in for a missing `quant_min` and `quant_max`."""
    is_dynamic: bool = False
    is_off: bool = False
    saw_no_data: bool = False
    note: str = ""
    unreadable: str = ""
    """The reason, if the numbers are out of reach."""


class Annotation(Struct, frozen=True):
    """Parameters that an observer or a backend attached to a node.

    They describe result `index`, for the `consumer` node alone if one is named, or the tensors in
    `argument` if that is given.
    """

    parameters: Parameters
    index: int = 0
    consumer: str | None = None
    argument: str | None = None


class Op(PartlyCompared, frozen=True):
    """`arguments` are as in the program, by schema name; `operands` are those after folding."""

    NOT_COMPARED = ("spec", "family", "lineage", "debug_handle", "is_for_arm")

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
    operands: tuple[Operand, ...] = ()
    spec: OpSpec = UNKNOWN
    family: str = UNKNOWN.family
    """That of `spec`. It is asked for sixty times in a drawing, which a property would slow."""
    lineage: tuple[str, ...] = ()
    """The names of the nodes that it came from in earlier stages of a lowering, the oldest last."""
    debug_handle: int | None = None
    fallback_reason: str = ""
    """Why a backend refused it, in the backend's words, if that was recorded."""
    miswiring: Miswiring | None = None
    """A fault in the blob of a live delegate, which has no ops of its own in the graph."""
    is_for_arm: bool = False
    """Arm's quantizer has annotated it. No other quantizer leaves a trace in the program."""

    @property
    def module(self) -> str:
        return self.modules[-1].path if self.modules else ""

    @property
    def title(self) -> str:
        """The target without namespace or overload. A wrapper goes by the op that it runs."""
        target = wrapped_target(self.target, self.arguments) or self.target
        return target.split(".")[1] if "." in target else target

    @property
    def is_shown(self) -> bool:
        return self.role in ("compute", "layout", "mismatch")

    def argument_name(self, role: OperandRole) -> str | None:
        """Which argument is the input, the weight or the bias."""
        if role in self.arguments:
            return role
        position = self.spec.operands.get(role)
        if position is None or position >= len(self.arguments):
            return None
        return list(self.arguments)[position]

    def argument(self, role: OperandRole) -> Argument:
        return self.arguments.get(self.argument_name(role) or "")

    def operand(self, role: OperandRole) -> Operand | None:
        name = self.argument_name(role)
        for operand in self.operands:
            if operand.name == name:
                return operand
        return None

    @property
    def factors(self) -> tuple[Operand, ...]:
        """The operands that a product multiplies."""
        if self.family == "einsum":
            return self.operands
        return tuple(filter(None, (self.operand("input"), self.operand("weight"))))

    def references(self) -> list[tuple[str, str]]:
        """Argument name and tensor id, for every tensor among the arguments."""
        found = []
        for name, value in self.arguments.items():
            if type(value) is Ref:
                found.append((name, value.id))
            elif type(value) is tuple:
                found += [(name, ref.id) for ref in refs_in(value)]
        return found


def wrapped_target(target: str, arguments: Mapping[str, Argument]) -> str | None:
    """The op that torch runs through `out_dtype`, `auto_functionalized` or `with_effects`."""
    if not target.startswith("higher_order."):
        return None
    wrapped = arguments.get("1" if target.endswith("with_effects") else "0")
    is_op = isinstance(wrapped, str) and wrapped.count(".") == 2
    return str(wrapped) if is_op else None


def refs_in(argument: Argument) -> Iterator[Ref]:
    if type(argument) is Ref:
        yield argument
    elif type(argument) is tuple:
        for item in argument:
            if type(item) is not int:
                yield from refs_in(item)


@lru_cache(maxsize=4096)
def enclosing_paths(module: str) -> tuple[str, ...]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    return tuple(accumulate(module.split("."), "{}.{}".format))


def id_order(id: str) -> tuple[int, ...]:
    """A sort key that puts ids in graph order."""
    return tuple(map(int, id[1:].split("."))) if id else ()


_LAYER_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")


def split_at_layer(module: str) -> tuple[str, int | None, str]:
    """A path around its first number: `layers.`, 3 and `.mlp` for `layers.3.mlp`."""
    number = _LAYER_NUMBER.search(module)
    if number is None:
        return module, None, ""
    return module[: number.start()], int(number[0]), module[number.end() :]


@cache
def unnumbered(module: str) -> str:
    """The path without its numbers, since a layer put into a Sequential renames all after it."""
    return _LAYER_NUMBER.sub("", module)


def is_stated_by_a_backend(fallback_reason: str) -> bool:
    """Snapshots keep the reason as text. A backend's own words follow its name and a colon."""
    return ":" in fallback_reason
