"""The records of a snapshot, as docs/files.md lists them, and how earlier versions become them.

An attribute has the name of the field of `ir/` that it stores, so a plain field needs one line
here and none elsewhere. Records refer to each other by key, since one new op shifts every id.

Unknown fields are refused on reading, so a new field means a new version.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from torchgraphviz.ir import Severity
from torchgraphviz.ir.encoding import Scheme
from torchgraphviz.ir.graph import Arena, GraphStage, Part, ScopeKind, Slot, Unstated
from torchgraphviz.ir.op import Miswiring, ModuleCall, OpRole, Precision, Source
from torchgraphviz.ir.tensor import TensorRole
from torchgraphviz.readers.limits import MAX_RANK

FORMAT = "torchgraphviz-snapshot"
VERSION = 4

Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Number = float | Literal["inf", "-inf", "nan"]
Shape = Annotated[tuple[Integer | str, ...], Meta(max_length=MAX_RANK)]

_RULES_OF_VERSION_1 = """
    invalid-scale inconsistent-encoding uncalibrated left-in-float range-blown concat-drowned
    bias-overflow bias-scale moved-encoding scale-floor bounded-range channel-axis multiplier
    starved-channels duplicate-weight unreadable clipping
"""


def from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 2 only added fields. All may be left out, except which rules ran on the weights."""
    rules = dict.fromkeys(_RULES_OF_VERSION_1.split(), 1)
    unstated = ["dynamic blocks", "switches", "unreadable tensors"]
    return {**document, "rules": rules, "unstated": unstated}


def from_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Version 3 states the stage, an operand's earlier roundings, and a .pte's upper bounds."""
    given = document.get("unstated")
    unstated = [*(given if type(given) is list else ()), "earlier roundings"]
    document = {**document, "unstated": unstated}
    ops = document.get("ops")
    targets = {str(op.get("target")) for op in ops if type(op) is dict} if type(ops) is list else ()
    if document.get("parts"):
        return {**document, "stage": "file", "unstated": [*unstated, "size bounds"]}
    if any(target.startswith("qnn.") for target in targets):
        return {**document, "stage": "wrappers"}
    return {**document, "stage": "final" if "memory.alloc" in targets else "program"}


def from_version_3(document: dict[str, Any]) -> dict[str, Any]:
    """The fields that it lacks may all be left out."""
    return document


MIGRATIONS = (from_version_1, from_version_2, from_version_3)


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Unknown fields are refused, since a misspelt field would pass for an absent one."""


class Symbol(Record):
    name: str
    low: Integer | None = field(default=None, name="min")
    high: Integer | None = field(default=None, name="max")
    is_data_dependent: bool = field(default=False, name="data_dependent")
    value: Integer | None = None


class Scope(Record):
    key: str
    name: str
    kind: ScopeKind
    label: str
    parent: str | None = None
    caller: str | None = None
    backend: str | None = None
    size: Count | None = None
    compile_specs: tuple[tuple[str, str], ...] = ()
    scratch: Count | None = None


class Summary(Record, kw_only=True):
    count: Count
    scale_min: Number
    scale_max: Number
    zero_point_min: Number
    zero_point_max: Number
    real_min: Number | None = None
    real_max: Number | None = None
    digest: str


class Encoding(Record):
    scheme: Scheme
    dtype: str | None = None
    qmin: Integer | None = None
    qmax: int | None = None  # That of uint64 is no `Integer`.
    axis: Integer | None = None
    block: Shape | None = None
    scale_dtype: str | None = None
    note: str = ""
    saw_no_data: bool = False
    is_off: bool = field(default=False, name="off")
    zero_point: Integer | Number | None = None
    zero_points: Annotated[list[Integer | Number], Meta(min_length=1)] | None = None
    float32: bool = False
    scales: Annotated[list[Number], Meta(min_length=1)] | None = None
    summary: Summary | None = None


class Tensor(Record, kw_only=True):
    name: str
    module: str = ""
    role: TensorRole
    dtype: str | None = None
    shape: Shape | None = None
    dim_order: tuple[Count, ...] | None = None
    size: Integer | str | None = None
    encodings: tuple[Encoding, ...] = ()
    min: Number | None = None
    max: Number | None = None
    samples: tuple[Number, ...] | None = None
    is_folded: bool = field(default=False, name="folded")
    is_static: bool = field(default=False, name="static")
    is_unused: bool = field(default=False, name="unused")
    starts_unset: bool = False
    is_bounded: bool = field(default=False, name="bounded")
    original: str | None = None
    key: str
    node: str | None = None
    scope: str


class Operand(Record):
    name: str
    tensor: str
    encoding: Count | None = None
    through: tuple[str, ...] = ()
    mismatch: str | None = None
    earlier: tuple[Count, ...] = ()


class Op(Record, kw_only=True):
    key: str
    name: str | None = None
    target: str
    kind: str
    role: OpRole
    precision: Precision | None = None
    arguments: dict[str, Any]
    operands: tuple[Operand, ...] = ()
    results: tuple[str, ...]
    scope: str
    modules: tuple[ModuleCall, ...] = ()
    source: Source | None = None
    lineage: tuple[str, ...] = ()
    debug_handle: Integer | None = None
    fallback_reason: str = ""
    miswiring: Miswiring | None = None
    is_for_arm: bool = False


class Output(Record):
    name: str
    role: Literal["output", "state"]
    scope: str
    tensor: str | None = None
    literal: str = ""
    operand: Operand | None = None
    keys: tuple[str, ...] | None = None


class Finding(Record):
    rule: str
    severity: Severity
    name: str
    module: str
    message: str
    summary: str = ""
    source: str = ""
    key: str | None = None


class NotChecked(Record):
    rule: str
    tensor: str | None = None


class Snapshot(Record, kw_only=True):
    format: str
    version: int
    name: str
    stage: GraphStage
    unstated: tuple[Unstated, ...] = ()
    symbols: list[Symbol]
    findings: list[Finding]
    not_checked: list[NotChecked]
    rules: dict[str, Count]
    tensors: list[Tensor]
    outputs: list[Output]
    scopes: Annotated[list[Scope], Meta(min_length=1)]
    ops: list[Op]
    nodes: list[str]
    parts: tuple[Part, ...] = ()
    arenas: tuple[Arena, ...] | None = None
    slots: tuple[Slot, ...] = ()
