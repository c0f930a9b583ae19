"""Writes a graph as a snapshot, in the format that docs/files.md fixes as version 1."""

import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.finding import CheckRecord, Finding
from torchgraphviz.ir.graph import Graph, Output, Scope
from torchgraphviz.ir.op import Argument, Op, Operand, Ref, id_order
from torchgraphviz.ir.sizes import Symbol
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import json_number
from torchgraphviz.readers.snapshot import FORMAT, VERSION

MAX_CHANNEL_SCALES = 262_144
MAX_BLOCK_SCALES = 8_192

_Fields = dict[str, Any]


def snapshot_text(graph: Graph, record: CheckRecord) -> str:
    """One record a line. They refer to each other by key, since one new op shifts every id."""
    writer = _Writer(graph)
    sections: dict[str, list[Any]] = {
        "symbols": [_symbol(symbol) for symbol in graph.symbols],
        "findings": [writer.finding(finding) for finding in record.findings],
        "not_checked": [
            _stated(rule=rule, tensor=writer.key(id)) for rule, id in record.not_checked
        ],
        "tensors": [writer.tensor(tensor) for tensor in graph.tensors],
        "outputs": [writer.output(output) for output in graph.outputs],
        "scopes": [writer.scope(scope) for scope in graph.scopes],
        "ops": [writer.op(op) for op in graph.ops],
        "nodes": list(writer.keys.values()),
    }
    encode = json.JSONEncoder(allow_nan=False).encode
    header = {"format": FORMAT, "version": VERSION, "name": graph.name}
    parts = [f'"{name}": {encode(value)}' for name, value in header.items()]
    for name, records in sections.items():
        lines = ",".join(f"\n  {encode(each)}" for each in records)
        parts.append(f'"{name}": [{lines}\n]')
    return "{\n" + ",\n".join(parts) + "\n}\n"


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        names = {t.op_id: t.node for t in graph.tensors} | {op.id: op.name for op in graph.ops}
        uses: Counter[str] = Counter()
        self.keys: dict[str, str] = {}
        for id in sorted(names, key=id_order):
            name = re.sub("[:#]", "_", names[id]) or "_"
            uses[name] += 1
            self.keys[id] = name if uses[name] == 1 else f"{name}#{uses[name]}"
        self._scopes = {
            scope.name: f"{scope.label} of {self.key(scope.caller)}" if scope.caller else scope.name
            for scope in graph.scopes
        }

    def key(self, id: str | None) -> str | None:
        if not id:
            return None
        node, _, index = id.partition(".")
        return self.keys[node] + (index and f":{index}")

    def scope(self, scope: Scope) -> _Fields:
        return _stated(
            key=self._scopes[scope.name],
            name=scope.name,
            kind=scope.kind,
            label=scope.label,
            parent=None if scope.parent is None else self._scopes[scope.parent],
            caller=self.key(scope.caller),
            backend=scope.backend,
        )

    def tensor(self, tensor: Tensor) -> _Fields:
        stats = tensor.stats
        return _stated(
            name=tensor.name,
            module=tensor.module or None,
            role=tensor.role,
            dtype=tensor.dtype,
            shape=tensor.shape,
            size=tensor.size,
            encodings=[_encoding(encoding) for encoding in tensor.encodings] or None,
            min=stats and json_number(stats.low),
            max=stats and json_number(stats.high),
            samples=stats and [json_number(sample) for sample in stats.samples],
            folded=tensor.is_folded or None,
            static=tensor.is_static or None,
            unused=tensor.is_unused or None,
            original=self.key(tensor.original),
            key=self.key(tensor.id),
            node=None if tensor.node == self.key(tensor.id) else tensor.node,
            scope=self._scopes[tensor.scope],
        )

    def op(self, op: Op) -> _Fields:
        return _stated(
            key=self.key(op.id),
            name=None if op.name == self.key(op.id) else op.name,
            target=op.target,
            kind=op.kind,
            role=op.role,
            precision=op.precision,
            arguments={name: self._argument(value) for name, value in op.arguments.items()},
            operands=[self._operand(operand) for operand in op.operands] or None,
            results=[self.key(id) for id in op.results],
            scope=self._scopes[op.scope],
            modules=[[call.path, call.type, call.call] for call in op.modules] or None,
            source=op.source and [op.source.file, op.source.line, op.source.code],
        )

    def output(self, output: Output) -> _Fields:
        return _stated(
            name=output.name,
            role=output.role,
            scope=self._scopes[output.scope],
            tensor=self.key(output.tensor),
            literal=output.literal or None,
            operand=output.operand and self._operand(output.operand),
        )

    def finding(self, finding: Finding) -> _Fields:
        return _stated(
            rule=finding.rule,
            severity=finding.severity,
            name=finding.name,
            module=finding.module,
            message=finding.message,
            source=finding.source or None,
            key=self.key(finding.id),
        )

    def _operand(self, operand: Operand) -> _Fields:
        encodings = self._graph.tensor[operand.tensor].encodings
        return _stated(
            name=operand.name,
            tensor=self.key(operand.tensor),
            encoding=operand.encoding and encodings.index(operand.encoding),
            through=[self.key(id) for id in operand.through] or None,
            mismatch=self.key(operand.mismatch),
        )

    def _argument(self, value: Argument) -> object:
        if isinstance(value, Ref):
            return {"tensor": self.key(value.id)}
        if isinstance(value, tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        return value


def _symbol(symbol: Symbol) -> _Fields:
    return _stated(
        name=symbol.name,
        min=symbol.low,
        max=symbol.high,
        data_dependent=symbol.is_data_dependent or None,
        value=symbol.value,
    )


def _encoding(encoding: Encoding) -> _Fields:
    fields = _stated(
        scheme=encoding.scheme,
        dtype=encoding.dtype,
        qmin=encoding.qmin,
        qmax=encoding.qmax,
        axis=encoding.axis,
        block=encoding.block,
        scale_dtype=None if encoding.scale_dtype == "float32" else encoding.scale_dtype,
        note=encoding.note or None,
        saw_no_data=encoding.saw_no_data or None,
    )
    scales, zero_points, summary = encoding.scales, encoding.zero_points, encoding.summary
    limit = MAX_BLOCK_SCALES if encoding.scheme == "per-block" else MAX_CHANNEL_SCALES
    if scales is not None and zero_points is not None and len(scales) <= limit:
        is_shared = len(zero_points) == len(scales) and zero_points.min() == zero_points.max()
        short = _shortest_float32(scales)
        return fields | _stated(
            zero_point=json_number(zero_points[0].item()) if is_shared else None,
            zero_points=None if is_shared else _numbers(zero_points),
            float32=short is not None or None,
            scales=_numbers(scales if short is None else short),
        )
    if summary:
        fields["summary"] = _stated(
            count=summary.count,
            scale_min=json_number(summary.scale_min),
            scale_max=json_number(summary.scale_max),
            zero_point_min=json_number(summary.zero_point_min),
            zero_point_max=json_number(summary.zero_point_max),
            real_min=json_number(summary.real_min),
            real_max=json_number(summary.real_max),
            digest=summary.digest,
        )
    return fields


def _shortest_float32(scales: Array) -> Array | None:
    """Doubles with half the digits, provided that they round back to the same float32."""
    if scales.dtype != np.float32:
        return None
    short = scales.astype(str).astype(np.float64)
    return short if np.array_equal(short.astype(np.float32), scales, equal_nan=True) else None


def _numbers(array: Array) -> list[Any]:
    numbers: list[Any] = (array.astype(int) if array.dtype == bool else array).tolist()
    return numbers if np.isfinite(array).all() else [json_number(number) for number in numbers]


def _stated(**fields: object) -> _Fields:
    return {name: value for name, value in fields.items() if value is not None}
