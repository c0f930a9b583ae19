"""Reads a snapshot. Every version that was ever written has to keep opening."""

import graphlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchgraphviz.errors import ReadError
from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.encoding import Encoding, ScaleSummary, frozen_numbers
from torchgraphviz.ir.finding import CheckRecord, Finding
from torchgraphviz.ir.graph import Graph, Output, Scope
from torchgraphviz.ir.op import Argument, ModuleCall, Op, Operand, Ref, Source
from torchgraphviz.ir.sizes import Symbol
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.values import Stats, Values
from torchgraphviz.readers.assemble import MAX_SUBGRAPH_DEPTH
from torchgraphviz.readers.limits import MAX_ARGUMENT_DEPTH, blaming, parsed_json
from torchgraphviz.readers.snapshot_fields import (
    Fields,
    InvalidError,
    each,
    integer,
    mapping,
    number,
    one_of,
    record,
    refusal,
    row,
    shape,
    size,
    text,
)

FORMAT = "torchgraphviz-snapshot"
VERSION = 1

_RULES = "invalid-scale inconsistent-encoding uncalibrated left-in-float range-blown concat-drowned bias-overflow bias-scale moved-encoding scale-floor bounded-range channel-axis multiplier starved-channels duplicate-weight unreadable clipping"  # noqa: E501
_CURE = "Write it again with `torchgraphviz draw MODEL.pt2 -f json`."
_SCHEME = one_of("per-tensor", "per-channel", "per-block", "dynamic", "unreadable")
_TENSOR_ROLE = one_of("input", "parameter", "buffer", "constant", "state", "activation")
_OP_ROLE = one_of("compute", "layout", "mismatch", "folded", "size", "noise", "call")
_PRECISION = one_of("quantized", "float", "integer", "unknown")
_SCOPE_KIND = one_of("method", "delegate", "region", "branch", "loop")
_MODULES = each(row(ModuleCall, text, text, integer))
_SOURCE = row(Source, text, integer, text)


def read_snapshot(path: str, data: bytes) -> Graph:
    has_conflict = b"\n<<<<<<< " in data
    cure = f"It has an unresolved merge conflict. {_CURE}" if has_conflict else _CURE
    document = parsed_json(data, path, cure)
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ReadError(f"{path} is JSON but not a snapshot. Pass a .pt2 archive or a snapshot.")
    with blaming(path, _CURE):
        version = document.pop("version", None)
        if type(version) is not int or version != VERSION:
            raise ReadError(
                f"{path} is a snapshot of version {repr(version)[:20]}, and we read version "
                f"{VERSION}. Upgrade torchgraphviz."
            )
        try:
            return record(_Reader().graph)(document)
        except InvalidError as error:
            place = error.path.lstrip(".") or "it"
            raise ReadError(f"{path} is damaged: {place} {error}. {_CURE}") from None
        except ReadError as error:
            raise ReadError(f"{path} is damaged. {error}") from None


class _Reader:
    def __init__(self) -> None:
        self._ids: dict[str, str] = {}
        self._scopes: dict[str, Scope] = {}
        self._depths: dict[str | None, int] = {None: -1}
        self._tensors: dict[str, Tensor] = {}

    def graph(self, fields: Fields) -> Graph:
        keys = fields.take("nodes", each(text))
        self._ids = {key: f"%{index}" for index, key in enumerate(keys)}
        scopes = fields.take("scopes", each(record(self._scope)))
        tensors = fields.take("tensors", each(record(self._tensor)))
        self._tensors = {tensor.id: tensor for tensor in tensors}
        checked = CheckRecord(
            fields.take("findings", each(record(self._finding))),
            fields.take("not_checked", each(record(self._not_checked))),
            tuple((rule, 1) for rule in _RULES.split()),
        )
        graph = Graph(
            name=fields.take("name", text),
            ops=fields.take("ops", each(record(self._op))),
            tensors=tensors,
            outputs=fields.take("outputs", each(record(self._output))),
            scopes=scopes,
            symbols=fields.take("symbols", each(record(_symbol))),
            record=checked,
        )
        if problem := next(_inconsistencies(graph, keys), None):
            raise InvalidError(problem)
        return graph

    def _id(self, key: object) -> str:
        node, _, index = text(key).partition(":")
        if node not in self._ids or not (index.isdecimal() or node == key):
            raise refusal(key, "the key of a node")
        return self._ids[node] + (index and f".{int(index)}")

    def _tensor_id(self, key: object) -> str:
        if (id := self._id(key)) not in self._tensors:
            raise refusal(key, "the key of a tensor")
        return id

    def _scope_name(self, key: object) -> str:
        if text(key) not in self._scopes:
            raise refusal(key, "the key of an earlier scope")
        return self._scopes[text(key)].name

    def _scope(self, fields: Fields) -> Scope:
        scope = Scope(
            name=fields.take("name", text),
            kind=fields.take("kind", _SCOPE_KIND),
            label=fields.take("label", text),
            parent=fields.maybe("parent", self._scope_name),
            caller=fields.maybe("caller", self._id),
            backend=fields.maybe("backend", text),
        )
        key, depth = fields.take("key", text), self._depths[scope.parent] + 1
        if key in self._scopes or scope.name in self._depths:
            raise InvalidError("repeats an earlier scope")
        if depth > MAX_SUBGRAPH_DEPTH:
            raise InvalidError(f"is nested more than {MAX_SUBGRAPH_DEPTH} deep")
        if {scope.parent is None, scope.caller is None} != {scope.kind == "method"}:
            raise InvalidError("needs a parent and a caller, unless it is a method")
        self._scopes[key], self._depths[scope.name] = scope, depth
        return scope

    def _tensor(self, fields: Fields) -> Tensor:
        id, key = fields.take("key", lambda key: (self._id(key), key))
        values = None
        if (samples := fields.maybe("samples", each(number))) is not None:
            stats = Stats(fields.take("min", number), fields.take("max", number), samples)
            values = Values(recorded_stats=stats)
        return Tensor(
            id=id,
            name=fields.take("name", text),
            node=fields.maybe("node", text) or key,
            role=fields.take("role", _TENSOR_ROLE),
            dtype=fields.maybe("dtype", text),
            shape=fields.maybe("shape", shape),
            scope=fields.take("scope", self._scope_name),
            module=fields.maybe("module", text) or "",
            size=fields.maybe("size", size),
            encodings=fields.maybe("encodings", each(record(_encoding))) or (),
            is_folded=fields.flag("folded"),
            is_static=fields.flag("static"),
            is_unused=fields.flag("unused"),
            original=fields.maybe("original", self._id),
            values=values,
        )

    def _op(self, fields: Fields) -> Op:
        id, key = fields.take("key", lambda key: (self._id(key), key))
        return Op(
            id=id,
            name=fields.maybe("name", text) or key,
            target=fields.take("target", text),
            kind=fields.take("kind", text),
            arguments=fields.take("arguments", self._arguments),
            results=fields.take("results", each(self._tensor_id)),
            scope=fields.take("scope", self._scope_name),
            modules=fields.maybe("modules", _MODULES) or (),
            source=fields.maybe("source", _SOURCE),
            role=fields.take("role", _OP_ROLE),
            precision=fields.maybe("precision", _PRECISION),
            operands=fields.maybe("operands", each(record(self._operand))) or (),
        )

    def _arguments(self, given: object) -> dict[str, Argument]:
        return {name: self._argument(value, 0) for name, value in mapping(given).items()}

    def _argument(self, given: Any, depth: int) -> Argument:
        if type(given) is list:
            if depth >= MAX_ARGUMENT_DEPTH:
                raise InvalidError(f"is nested more than {MAX_ARGUMENT_DEPTH} deep")
            return tuple([self._argument(item, depth + 1) for item in given])
        if type(given) is not dict:
            plain: Argument = given
            return plain
        if given.keys() == {"tensor"}:
            return Ref(self._tensor_id(given["tensor"]))
        if given.keys() == {"float"}:
            return number(given["float"])
        raise refusal(given, "an argument")

    def _operand(self, fields: Fields) -> Operand:
        id, index = fields.take("tensor", self._tensor_id), fields.maybe("encoding", integer)
        encodings = self._tensors[id].encodings
        if index is not None and not 0 <= index < len(encodings):
            raise InvalidError(f"reads encoding {index} of a tensor that has {len(encodings)}")
        return Operand(
            name=fields.take("name", text),
            tensor=id,
            encoding=None if index is None else encodings[index],
            through=fields.maybe("through", each(self._id)) or (),
            mismatch=fields.maybe("mismatch", self._id),
        )

    def _output(self, fields: Fields) -> Output:
        return Output(
            name=fields.take("name", text),
            role=fields.take("role", one_of("output", "state")),
            scope=fields.take("scope", self._scope_name),
            tensor=fields.maybe("tensor", self._tensor_id),
            literal=fields.maybe("literal", text) or "",
            operand=fields.maybe("operand", record(self._operand)),
        )

    def _finding(self, fields: Fields) -> Finding:
        return Finding(
            rule=fields.take("rule", text),
            severity=fields.take("severity", one_of("error", "warning", "info")),
            id=fields.maybe("key", self._id) or "",
            name=fields.take("name", text),
            module=fields.take("module", text),
            message=fields.take("message", text),
            source=fields.maybe("source", text) or "",
        )

    def _not_checked(self, fields: Fields) -> tuple[str, str]:
        return fields.take("rule", text), fields.maybe("tensor", self._id) or ""


def _symbol(fields: Fields) -> Symbol:
    return Symbol(
        name=fields.take("name", text),
        low=fields.maybe("min", integer),
        high=fields.maybe("max", integer),
        is_data_dependent=fields.flag("data_dependent"),
        value=fields.maybe("value", integer),
    )


def _encoding(fields: Fields) -> Encoding:
    scales, zero_points = _numbers(fields) or (None, None)
    scale_dtype = fields.maybe("scale_dtype", text)
    encoding = Encoding(
        scheme=fields.take("scheme", _SCHEME),
        dtype=fields.maybe("dtype", text),
        qmin=fields.maybe("qmin", integer),
        qmax=fields.maybe("qmax", integer),
        scales=scales,
        zero_points=zero_points,
        axis=fields.maybe("axis", integer),
        block=fields.maybe("block", shape),
        scale_dtype="float32" if scale_dtype is None else scale_dtype,
        note=fields.maybe("note", text) or "",
        saw_no_data=fields.flag("saw_no_data"),
        recorded_summary=fields.maybe("summary", record(_summary)),
    )
    if (scales is not None) + (encoding.recorded_summary is not None) != encoding.is_static:
        raise InvalidError("needs either scales or a summary if it is static, and else neither")
    if encoding.scheme == "per-tensor" and scales is not None and len(scales) > 1:
        raise InvalidError("is per-tensor, with several scales")
    return encoding


def _numbers(fields: Fields) -> tuple[Array, Array] | None:
    if (scales := fields.maybe("scales", each(number))) is None:
        return None
    shared = fields.maybe("zero_point", number)
    zero_points = fields.take("zero_points", each(number)) if shared is None else (shared,)
    if not scales or not zero_points:
        raise InvalidError("has an empty list of scales or zero points")
    is_whole = all(type(point) is int and abs(point) < 2**63 for point in zero_points)
    with np.errstate(over="ignore"):
        stored = np.array(scales, np.float32 if fields.flag("float32") else np.float64)
    return frozen_numbers(stored, np.array(zero_points, np.int64 if is_whole else np.float64))


def _summary(fields: Fields) -> ScaleSummary:
    return ScaleSummary(
        count=fields.take("count", integer),
        scale_min=fields.take("scale_min", number),
        scale_max=fields.take("scale_max", number),
        zero_point_min=fields.take("zero_point_min", number),
        zero_point_max=fields.take("zero_point_max", number),
        real_min=fields.maybe("real_min", number),
        real_max=fields.maybe("real_max", number),
        digest=fields.take("digest", text),
    )


def _inconsistencies(graph: Graph, keys: tuple[str, ...]) -> Iterator[str]:
    """What every later step takes for granted of a graph, and a hand or a merge can break."""
    ops, tensors = graph.op, graph.tensor
    sources = [tensor.id for tensor in graph.tensors if tensor.role != "activation"]
    if sorted([*sources, *(op.id for op in graph.ops)]) != sorted(
        f"%{i}" for i in range(len(keys))
    ):
        yield "does not have one op, input or constant for each of its nodes"
    results = [id for op in graph.ops for id in op.results if tensors[id].op_id == op.id]
    is_each_once = sorted([*sources, *results]) == sorted(tensor.id for tensor in graph.tensors)
    if not is_each_once or len(results) != sum(len(op.results) for op in graph.ops):
        yield "does not have one tensor for each result of an op"
    if not graph.scopes:
        yield "has no method"
    for scope in graph.scopes:
        if scope.caller and (scope.caller not in ops or ops[scope.caller].scope != scope.parent):
            yield f"has no op in the parent scope that calls {scope.name!r}"
    operands = [operand for op in graph.ops for operand in op.operands]
    operands += [output.operand for output in graph.outputs if output.operand]
    named_ops = {id for operand in operands for id in (*operand.through, operand.mismatch)}
    checked = graph.record or CheckRecord((), ())
    others = {finding.id for finding in checked.findings} | {id for _, id in checked.not_checked}
    if (
        named_ops - {None, *ops}
        or {tensor.original for tensor in graph.tensors} - {None, *tensors}
        or others - {"", *ops, *tensors}
    ):
        yield "refers to an op or a tensor that it does not have"
    needs = {
        op.id: [id.partition(".")[0] for _, id in op.references()]
        + [operand.tensor.partition(".")[0] for operand in op.operands]
        for op in graph.ops
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        yield "has ops that read their own results"
