"""Ops, tensors and their numbers, as the page's script reads them."""

import base64
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

import numpy as np

from torchgraphviz.analysis.coverage import compute_ops
from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.op import Argument, Op, Operand, Ref
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import argument_text, dtype_text, encoding_text, printable, shape_text

Record = dict[str, object]

_MOST_SCALES_IN_FULL = 250_000
_PLOT_BINS = 128


def node_records(
    graph: Graph, findings: Sequence[Finding], measurement: Measurement | None
) -> Record:
    needed = {operand.tensor for op in graph.ops if op.is_shown for operand in op.operands}
    needed |= {finding.id for finding in findings}
    tensors = {t.id: t for t in graph.tensors if not t.is_folded or t.id in needed}
    makers = {tensor.op_id for tensor in tensors.values()}
    ops = {op.id: op for op in graph.ops if op.is_shown or op.role == "call" or op.id in makers}
    computing = {op.id for op in compute_ops(graph)}
    whole = _kept_in_full(tensors.values(), findings)
    errors = defaultdict(list)
    for error in measurement.tensors if measurement else ():
        numbers = {k: _number(v) for k, v in asdict(error).items() if not isinstance(v, str)}
        errors[error.id].append(_present(numbers))
    leaving = defaultdict(list)
    for output in graph.outputs:
        if id := output.operand.tensor if output.operand else output.tensor:
            leaving[id].append("output" if output.role == "output" else "state update")
    return {
        "ops": [_op_record(op, graph, tensors, id in computing) for id, op in ops.items()],
        "tensors": [
            _tensor_record(tensor, whole)
            | _present({"errors": errors.get(id), "leaves": leaving.get(id)})
            for id, tensor in tensors.items()
        ],
        "folded": _folded_records(graph, ops.keys() | tensors.keys()),
        "measured": measurement and _measurement_record(measurement),
    }


def _measurement_record(measurement: Measurement) -> Record:
    outputs = [(e.id, printable(e.name), _number(e.total_sqnr_db)) for e in measurement.outputs]
    return {"data": measurement.data_text, "outputs": outputs, "unmatched": measurement.unmatched}


def _op_record(op: Op, graph: Graph, tensors: Collection[str], is_compute: bool) -> Record:
    scope, read = graph.scope[op.scope], {operand.name for operand in op.operands}
    return _present(
        {
            "id": op.id,
            "name": printable(op.name),
            "target": printable(op.target),
            "title": printable(op.title),
            "module": printable(op.module),
            "graph": printable(op.scope),
            "backend": scope.backend,
            "caller": scope.caller,
            "precision": op.precision,
            "is_compute": is_compute or None,
            "source": op.source and printable(str(op.source)),
            "arguments": [
                (name, printable(argument_text(value, graph.tensor)))
                for name, value in op.arguments.items()
                if not (name in read and _is_all_tensors(value))
            ],
            "inputs": [
                _input_record(each, graph) for each in op.operands if each.tensor in tensors
            ],
            "results": [id for id in op.results if id in tensors],
        }
    )


def _is_all_tensors(argument: Argument) -> bool:
    items = argument if isinstance(argument, tuple) else (argument,)
    return all(isinstance(item, Ref) for item in items)


def _input_record(operand: Operand, graph: Graph) -> Record:
    """`read_as` is left out where the tensor has no other encoding to confuse it with."""
    record: Record = {"name": operand.name, "id": operand.tensor, "mismatch": operand.mismatch}
    tensor, encoding = graph.tensor[operand.tensor], operand.encoding
    if tensor.encodings != ((encoding,) if encoding else ()):
        record["read_as"] = encoding_text(encoding) if encoding else tensor.dtype
    record["through"] = " → ".join(graph.op[id].title for id in operand.through) or None
    return _present(record)


def _tensor_record(tensor: Tensor, whole: Collection[Encoding]) -> Record:
    record: Record = {
        "id": tensor.id,
        "name": printable(tensor.name),
        "node": printable(tensor.node),
        "module": printable(tensor.module),
        "role": "unused" if tensor.is_unused else tensor.role,
        "dtype": tensor.dtype,
        "shape": shape_text(tensor.shape) if tensor.size is None else str(tensor.size),
        "is_weight": tensor.is_weight or None,
        "is_folded": tensor.is_folded or None,
        "encodings": [_encoding_record(each, each in whole) for each in tensor.encodings],
    }
    if tensor.is_weight:
        record["bytes"] = tensor.nbytes
        if stats := tensor.stats:
            record |= {"min": _number(stats.low), "max": _number(stats.high)}
            record["samples"] = [_number(sample) for sample in stats.samples]
    return _present(record)


def _encoding_record(encoding: Encoding, is_whole: bool) -> Record:
    names = ("scheme", "dtype", "bits", "axis", "qmin", "qmax")
    record: Record = {name: getattr(encoding, name) for name in names}
    record["type"] = dtype_text(encoding)
    record["block"] = shape_text(encoding.block) or None
    record["note"] = printable(encoding.note) or None
    if not (summary := encoding.summary):
        return _present(record)
    record |= {name: _number(value) for name, value in vars(summary).items() if name != "digest"}
    scales, zero_points = encoding.scales, encoding.zero_points
    if scales is not None and zero_points is not None and len(scales) > 1:
        if is_whole or len(scales) <= _PLOT_BINS:
            record["scales"] = _packed(scales, "<f4")
            if summary.zero_point_min != summary.zero_point_max:
                record["zero_points"] = _packed(zero_points, "<f8")
        else:
            step = -(-len(scales) // _PLOT_BINS)
            starts = np.arange(0, len(scales), step)
            with np.errstate(invalid="ignore"):
                lows, highs = (f.reduceat(scales, starts) for f in (np.minimum, np.maximum))
            record |= {"step": step, "lows": _packed(lows, "<f4"), "highs": _packed(highs, "<f4")}
    return _present(record)


def _kept_in_full(tensors: Collection[Tensor], findings: Sequence[Finding]) -> set[Encoding]:
    """Those with findings first, and then the smallest, while there is room."""
    flagged = {finding.id for finding in findings if finding.severity != "info"}
    candidates = [
        (tensor.id not in flagged, len(encoding.scales), encoding)
        for tensor in tensors
        for encoding in tensor.encodings
        if encoding.scales is not None
    ]
    kept, room = set(), _MOST_SCALES_IN_FULL
    for _, count, encoding in sorted(candidates, key=lambda candidate: candidate[:2]):
        if count <= room:
            kept.add(encoding)
            room -= count
    return kept


def _folded_records(graph: Graph, listed: Collection[str]) -> list[tuple[str, str, str]]:
    """Id, name and stand-in of each Q, DQ, scale and the like, so that any id leads somewhere."""
    stand_ins = {id: id for id in listed}
    hidden = [op for op in graph.ops if op.id not in listed]
    for op in hidden:
        sources = (stand_ins[id] for _, id in op.references() if id in stand_ins)
        if source := next(sources, None):
            stand_ins |= {id: source for id in (op.id, *op.results) if id not in listed}
    for op in reversed(graph.ops):
        for _, id in op.references() if op.id in stand_ins else ():
            stand_ins.setdefault(id, stand_ins[op.id])
    names = {tensor.id: tensor.node for tensor in graph.tensors} | {op.id: op.name for op in hidden}
    return [(id, printable(names[id]), other) for id, other in stand_ins.items() if id != other]


def _number(number: float | None) -> float | str | None:
    """JSON has no NaN or infinity; these are the spellings that JavaScript's `Number` reads."""
    if number is None or math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _packed(numbers: Array, dtype: str) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(numbers.astype(dtype).tobytes()).decode()


def _present(record: Mapping[str, object]) -> Record:
    return {name: value for name, value in record.items() if value is not None}
