"""Writes a graph as a snapshot. The same graph gives the same bytes."""

import json
import math
import re
from collections import Counter
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from torchgraphviz.ir import (
    Argument,
    Array,
    Encoding,
    Graph,
    Op,
    Operand,
    Output,
    Ref,
    Scope,
    Tensor,
    id_order,
)
from torchgraphviz.ir.finding import CheckRecord
from torchgraphviz.ir.text import json_number
from torchgraphviz.snapshot import schema

MAX_CHANNEL_SCALES = 262_144
MAX_BLOCK_SCALES = 8_192

_Record = TypeVar("_Record", bound=schema.Record)


def snapshot_text(graph: Graph, record: CheckRecord) -> str:
    """One record a line, so that a change to the model is a short change to the file."""
    encode = json.JSONEncoder(allow_nan=False).encode
    parts = []
    for name, value in msgspec.to_builtins(_Writer(graph).snapshot(record)).items():
        if isinstance(value, list | tuple):
            lines = ",".join(f"\n  {encode(record)}" for record in value)
            parts.append(f'"{name}": [{lines}\n]')
        else:
            parts.append(f'"{name}": {encode(value)}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _record(kind: type[_Record], item: object, /, **given: object) -> _Record:
    """The fields that are not given are copied from the item."""
    copied = {name: getattr(item, name) for name in kind.__struct_fields__ if name not in given}
    # msgspec omits a default only if it is the same object, and on Python 3.10 not every () is.
    fields = {name: () if value == () else value for name, value in (copied | given).items()}
    return kind(**fields)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        names = {tensor.op_id: tensor.node for tensor in graph.tensors} | {
            op.id: op.name for op in graph.ops
        }
        uses: Counter[str] = Counter()
        self._keys: dict[str, str] = {}
        for id in sorted(names, key=id_order):
            name = re.sub("[:#]", "_", names[id]) or "_"
            uses[name] += 1
            self._keys[id] = name if uses[name] == 1 else f"{name}#{uses[name]}"
        self._scopes = {
            scope.name: f"{scope.label} of {self._key(scope.caller)}"
            if scope.caller
            else scope.name
            for scope in graph.scopes
        }

    def snapshot(self, checks: CheckRecord) -> schema.Snapshot:
        graph = self._graph
        memory = self._graph.memory
        key = self._key
        optional = self._optional
        return schema.Snapshot(
            format=schema.FORMAT,
            version=schema.VERSION,
            name=graph.name,
            stage=graph.stage,
            unstated=tuple(sorted(graph.unstated)),
            symbols=[_record(schema.Symbol, symbol) for symbol in graph.symbols],
            findings=[
                _record(schema.Finding, finding, key=optional(finding.id))
                for finding in checks.findings
            ],
            not_checked=[schema.NotChecked(rule, optional(id)) for rule, id in checks.not_checked],
            rules=dict(checks.revisions),
            tensors=[self._tensor(tensor) for tensor in graph.tensors],
            outputs=[self._output(output) for output in graph.outputs],
            scopes=[self._scope(scope) for scope in graph.scopes],
            ops=[self._op(op) for op in graph.ops],
            nodes=list(self._keys.values()),
            parts=tuple(
                replace(part, tensors=tuple(map(key, part.tensors))) for part in graph.parts
            ),
            arenas=memory.arenas if memory else None,
            slots=tuple(replace(slot, tensor=key(slot.tensor)) for slot in memory.slots)
            if memory
            else (),
        )

    def _optional(self, id: str | None) -> str | None:
        return self._key(id) if id else None

    def _key(self, id: str) -> str:
        node, _, index = id.partition(".")
        return f"{self._keys[node]}:{index}" if index else self._keys[node]

    def _scope(self, scope: Scope) -> schema.Scope:
        parent = None if scope.parent is None else self._scopes[scope.parent]
        key = self._scopes[scope.name]
        caller = self._optional(scope.caller)
        return _record(schema.Scope, scope, key=key, parent=parent, caller=caller)

    def _tensor(self, tensor: Tensor) -> schema.Tensor:
        key = self._key(tensor.id)
        stats = tensor.stats
        return _record(
            schema.Tensor,
            tensor,
            key=key,
            node=None if tensor.node == key else tensor.node,
            scope=self._scopes[tensor.scope],
            original=self._optional(tensor.original),
            encodings=tuple(map(_encoding, tensor.encodings)),
            min=json_number(stats.low) if stats else None,
            max=json_number(stats.high) if stats else None,
            samples=tuple(map(json_number, stats.samples)) if stats else None,
        )

    def _op(self, op: Op) -> schema.Op:
        key = self._key(op.id)
        return _record(
            schema.Op,
            op,
            key=key,
            name=None if op.name == key else op.name,
            scope=self._scopes[op.scope],
            arguments={name: self._argument(value) for name, value in op.arguments.items()},
            operands=tuple(map(self._operand, op.operands)),
            results=tuple(map(self._key, op.results)),
        )

    def _output(self, output: Output) -> schema.Output:
        scope = self._scopes[output.scope]
        tensor = self._optional(output.tensor)
        operand = self._operand(output.operand) if output.operand else None
        return _record(schema.Output, output, scope=scope, tensor=tensor, operand=operand)

    def _operand(self, operand: Operand) -> schema.Operand:
        encodings = self._graph.tensor[operand.tensor].encodings
        return _record(
            schema.Operand,
            operand,
            tensor=self._key(operand.tensor),
            encoding=encodings.index(operand.encoding) if operand.encoding else None,
            through=tuple(map(self._key, operand.through)),
            mismatch=self._optional(operand.mismatch),
            earlier=tuple(map(encodings.index, operand.earlier)),
        )

    def _argument(self, value: Argument) -> object:
        if isinstance(value, Ref):
            return {"tensor": self._key(value.id)}
        if isinstance(value, tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        return value


def _encoding(encoding: Encoding) -> schema.Encoding:
    given: dict[str, object] = dict.fromkeys(["scales", "zero_point", "zero_points", "summary"])
    scales = encoding.scales
    zero_points = encoding.zero_points
    short = None
    limit = MAX_BLOCK_SCALES if encoding.scheme == "per-block" else MAX_CHANNEL_SCALES
    if scales is not None and zero_points is not None and len(scales) <= limit:
        short = _shortest_float32(scales)
        given["scales"] = _numbers(scales if short is None else short)
        if len(zero_points) == len(scales) and zero_points.min() == zero_points.max():
            given["zero_point"] = _numbers(zero_points[:1])[0]
        else:
            given["zero_points"] = _numbers(zero_points)
    elif summary := encoding.summary:
        floats = {
            name: json_number(x) for name, x in asdict(summary).items() if isinstance(x, float)
        }
        given["summary"] = _record(schema.Summary, summary, **floats)
    dtype = None if encoding.scale_dtype == "float32" else encoding.scale_dtype
    return _record(schema.Encoding, encoding, scale_dtype=dtype, float32=short is not None, **given)


def _shortest_float32(scales: Array) -> Array | None:
    """Doubles with half the digits, provided that they round back to the same float32."""
    if scales.dtype != np.float32:
        return None
    short = scales.astype(str).astype(np.float64)
    return short if np.array_equal(short.astype(np.float32), scales, equal_nan=True) else None


def _numbers(array: Array) -> list[Any]:
    numbers: list[Any] = (array.astype(int) if array.dtype == bool else array).tolist()
    return numbers if np.isfinite(array).all() else [json_number(number) for number in numbers]
