"""Reads a snapshot. Every version that was ever written has to keep opening.

The schema checks each value's type. The rest of this file checks what every later step takes for
granted of a graph, and a hand or a merge can break.
"""

import graphlib
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from torchgraphviz.errors import ReadError
from torchgraphviz.ir import (
    Argument,
    Encoding,
    Finding,
    Graph,
    Op,
    Operand,
    Output,
    Ref,
    Scope,
    Tensor,
    Values,
)
from torchgraphviz.ir.encoding import ScaleSummary, frozen_numbers
from torchgraphviz.ir.finding import CheckRecord
from torchgraphviz.ir.graph import MemoryPlan
from torchgraphviz.ir.op import bare_code
from torchgraphviz.ir.sizes import Symbol, substitute
from torchgraphviz.ir.tensor import Stats
from torchgraphviz.quant.precision import judged_again
from torchgraphviz.readers.assemble import MAX_SUBGRAPH_DEPTH
from torchgraphviz.readers.limits import MAX_ARGUMENT_DEPTH, DamageError, blaming, parsed_json
from torchgraphviz.snapshot import schema

_T = TypeVar("_T")
_CURE = "Write it again with `torchgraphviz draw MODEL.pt2 -f json`."
_MOST_DIGITS = 9


def read_snapshot(path: str, data: bytes) -> Graph:
    has_conflict = b"\n<<<<<<< " in data
    cure = f"It has an unresolved merge conflict. {_CURE}" if has_conflict else _CURE
    document = parsed_json(data, path, cure)
    if not isinstance(document, dict) or document.get("format") != schema.FORMAT:
        raise ReadError(f"{path} is JSON but not a snapshot. Pass a .pt2 archive or a snapshot.")
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= schema.VERSION:
        raise ReadError(
            f"{path} is a snapshot of version {repr(version)[:20]}, and we read versions up to "
            f"{schema.VERSION}. Upgrade torchgraphviz."
        )
    for migration in schema.MIGRATIONS[version - 1 :]:
        document = migration(document)
    with blaming(path, _CURE):
        try:
            snapshot = msgspec.convert(document, schema.Snapshot)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise DamageError(str(error)[:300]) from None
        return judged_again(_SnapshotReader(snapshot).graph())


def _restored(kind: type[_T], record: schema.Record, /, *left_out: str, **given: object) -> _T:
    """The fields that are neither given nor left out are copied from the record."""
    fields = asdict(record) | given
    for name in left_out:
        del fields[name]
    return kind(**fields)


def _bare(source: str) -> str:
    place, colon, code = source.partition(": ")
    return place + colon + bare_code(code)


class _Keys(dict[str, _T]):
    """What each key stands for. One that is missing or repeated is damage."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __missing__(self, key: str) -> _T:
        raise DamageError(f"{key[:80]!r} is not the key of {self._what}")

    def add(self, key: str, value: _T) -> None:
        if key in self:
            raise DamageError(f"it repeats {key[:80]!r} as the key of {self._what}")
        self[key] = value

    def optional(self, key: str | None) -> _T | None:
        return None if key is None else self[key]


class _SnapshotReader:
    def __init__(self, snapshot: schema.Snapshot) -> None:
        self._snapshot = snapshot
        nodes = _Keys[str]("a node")
        for index, key in enumerate(snapshot.nodes):
            nodes.add(key, f"%{index}")
        self._op_ids, self._tensor_ids = _Keys[str]("an op"), _Keys[str]("a tensor")
        for op in snapshot.ops:
            self._op_ids.add(op.key, nodes[op.key])
        for tensor in snapshot.tensors:
            node, _, result = tensor.key.partition(":")
            is_index = result.isascii() and result.isdigit() and len(result) <= _MOST_DIGITS
            id = f"{nodes[node]}.{int(result)}" if is_index else nodes[tensor.key]
            self._tensor_ids.add(tensor.key, id)
        self._scopes = _Keys[Scope]("an earlier scope")
        self._depths: dict[str | None, int] = {None: -1}
        for scope in snapshot.scopes:
            self._scopes.add(scope.key, self._scope(scope))
        self._tensors = {record.key: self._tensor(record) for record in snapshot.tensors}

    def graph(self) -> Graph:
        snapshot, ids = self._snapshot, self._tensor_ids
        findings = tuple(
            _restored(
                Finding,
                finding,
                "key",
                id=ids.optional(finding.key) or "",
                source=_bare(finding.source),
            )
            for finding in snapshot.findings
        )
        skipped = tuple((n.rule, ids.optional(n.tensor) or "") for n in snapshot.not_checked)
        parts = (
            replace(part, tensors=tuple(ids[key] for key in part.tensors))
            for part in snapshot.parts
        )
        slots = tuple(replace(slot, tensor=ids[slot.tensor]) for slot in snapshot.slots)
        graph = Graph(
            name=snapshot.name,
            ops=tuple(map(self._op, snapshot.ops)),
            tensors=tuple(self._tensors.values()),
            outputs=tuple(map(self._output, snapshot.outputs)),
            scopes=tuple(self._scopes.values()),
            symbols=tuple(_restored(Symbol, symbol) for symbol in snapshot.symbols),
            record=CheckRecord(findings, skipped, tuple(snapshot.rules.items())),
            stage=snapshot.stage,
            unstated=frozenset(snapshot.unstated),
            parts=tuple(parts),
            memory=None if snapshot.arenas is None else MemoryPlan(snapshot.arenas, slots),
        )
        _check_wiring(graph, len(snapshot.nodes))
        return graph

    def _scope(self, record: schema.Scope) -> Scope:
        parent, caller = self._scopes.optional(record.parent), self._op_ids.optional(record.caller)
        if {parent is None, caller is None} != {record.kind == "method"}:
            raise DamageError("a scope needs a parent and a caller, unless it is a method")
        outer, method = (parent.name, parent.method) if parent else (None, record.name)
        if record.name in self._depths or self._depths[outer] >= MAX_SUBGRAPH_DEPTH:
            raise DamageError(f"a scope is repeated, or nested over {MAX_SUBGRAPH_DEPTH} deep")
        self._depths[record.name] = self._depths[outer] + 1
        return _restored(Scope, record, "key", parent=outer, caller=caller, method=method)

    def _tensor(self, record: schema.Tensor) -> Tensor:
        _check_sizes((*(record.shape or ()), record.size))
        values = None
        if record.samples is not None:
            if record.min is None or record.max is None:
                raise DamageError(f"{record.key[:80]!r} has samples, and lacks their extremes")
            stats = Stats(float(record.min), float(record.max), tuple(map(float, record.samples)))
            values = Values(recorded_stats=stats)
        return _restored(
            Tensor,
            record,
            *("key", "min", "max", "samples"),
            id=self._tensor_ids[record.key],
            node=record.node or record.key,
            scope=self._scopes[record.scope].name,
            encodings=tuple(map(_encoding, record.encodings)),
            original=self._tensor_ids.optional(record.original),
            values=values,
        )

    def _op(self, record: schema.Op) -> Op:
        return _restored(
            Op,
            record,
            "key",
            id=self._op_ids[record.key],
            name=record.name or record.key,
            scope=self._scopes[record.scope].name,
            arguments={name: self._argument(value, 0) for name, value in record.arguments.items()},
            operands=tuple(map(self._operand, record.operands)),
            results=tuple([self._tensor_ids[key] for key in record.results]),
            # A snapshot may hold whole lines of source, which must not reach what is drawn from it.
            source=record.source and record.source._replace(code=bare_code(record.source.code)),
        )

    def _argument(self, given: Any, depth: int) -> Argument:
        match given:
            case None | bool() | int() | float() | str():
                return given
            case list() if depth < MAX_ARGUMENT_DEPTH:
                return tuple([self._argument(item, depth + 1) for item in given])
            case {"tensor": str(key)} if len(given) == 1:
                return Ref(self._tensor_ids[key])
            case {"float": "inf" | "-inf" | "nan" as text} if len(given) == 1:
                return float(text)
        raise DamageError(f"an argument is of no known kind, or over {MAX_ARGUMENT_DEPTH} deep")

    def _operand(self, record: schema.Operand) -> Operand:
        id, index = self._tensor_ids[record.tensor], record.encoding
        encodings = self._tensors[record.tensor].encodings
        for read in record.earlier if index is None else (*record.earlier, index):
            if read >= len(encodings):
                raise DamageError(f"an op reads encoding {read} of a tensor with {len(encodings)}")
        return Operand(
            name=record.name,
            tensor=id,
            encoding=None if index is None else encodings[index],
            through=tuple([self._op_ids[key] for key in record.through]),
            mismatch=self._op_ids.optional(record.mismatch),
            earlier=tuple([encodings[read] for read in record.earlier]),
        )

    def _output(self, record: schema.Output) -> Output:
        scope = self._scopes[record.scope].name
        tensor = self._tensor_ids.optional(record.tensor)
        operand = self._operand(record.operand) if record.operand else None
        return _restored(Output, record, scope=scope, tensor=tensor, operand=operand)


def _encoding(record: schema.Encoding) -> Encoding:
    _check_sizes(record.block or ())
    scales = zero_points = summary = None
    points = record.zero_points if record.zero_point is None else [record.zero_point]
    if record.scales and points:
        is_whole = all(type(point) is int for point in points)
        with np.errstate(over="ignore"):
            scales = np.array(record.scales, np.float32 if record.float32 else np.float64)
        zero_points = np.array(points, np.int64 if is_whole else np.float64)
        scales, zero_points = frozen_numbers(scales, zero_points)
    elif record.summary:
        spelled = asdict(record.summary).items()
        floats = {name: float(x) for name, x in spelled if x in ("inf", "-inf", "nan")}
        summary = _restored(ScaleSummary, record.summary, **floats)
    encoding = _restored(
        Encoding,
        record,
        *("zero_point", "float32", "summary"),
        scales=scales,
        zero_points=zero_points,
        scale_dtype="float32" if record.scale_dtype is None else record.scale_dtype,
        recorded_summary=summary,
    )
    if encoding.is_static != (scales is not None or summary is not None):
        raise DamageError("a static encoding needs numbers or a summary, and another has neither")
    if record.scheme == "per-tensor" and len(record.scales or ()) > 1:
        raise DamageError("a per-tensor encoding has several scales")
    if abs(record.qmax or 0) > 2**64:
        raise DamageError("an encoding has a range of over 64 bits")
    return encoding


def _check_sizes(sizes: tuple[int | str | None, ...]) -> None:
    for size in sizes:
        if isinstance(size, str):
            try:
                substitute(size, {})
            except ReadError:
                raise DamageError(f"{size[:80]!r} is not a size expression") from None


def _check_wiring(graph: Graph, node_count: int) -> None:
    sources = {tensor.id for tensor in graph.tensors if tensor.role != "activation"}
    if sorted([*sources, *graph.op]) != sorted(f"%{index}" for index in range(node_count)):
        raise DamageError("it does not have one op, input or constant for each of its nodes")
    results = sorted((op.id, id) for op in graph.ops for id in op.results)
    if results != sorted(
        (tensor.op_id, tensor.id) for tensor in graph.tensors if tensor.role == "activation"
    ):
        raise DamageError("it does not have one tensor for each result of an op")
    if any(scope.caller and graph.op[scope.caller].scope != scope.parent for scope in graph.scopes):
        raise DamageError("a scope is called from outside its parent")
    needs = {
        op.id: [id.partition(".")[0] for _, id in op.references()]
        + [operand.tensor.partition(".")[0] for operand in op.operands]
        for op in graph.ops
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        raise DamageError("it has ops that read their own results") from None
