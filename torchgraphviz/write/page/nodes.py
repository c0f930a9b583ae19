"""Ops, tensors and their numbers, as the page's script reads them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from torchgraphviz.analysis.cost import has_delegate, may_multiply
from torchgraphviz.analysis.coverage import compute_ops, fallback_ops
from torchgraphviz.ir import Argument, Encoding, Finding, Graph, Op, Operand, Ref, Tensor
from torchgraphviz.ir.graph import backend_of, dim_order_text, opaque_delegate
from torchgraphviz.ir.measured import Figures
from torchgraphviz.ir.text import argument_text, encoding_text, printable, shape_text
from torchgraphviz.ir.weight_kinds import is_layer_weight
from torchgraphviz.ir.weights import packed_bytes
from torchgraphviz.write.page.records import (
    Record,
    encoding_record,
    error_records,
    kept_in_full,
    number,
)


class _Input(Struct, omit_defaults=True):
    name: str
    id: str
    mismatch: str | None = None
    read_as: str | None = None
    """Left out where the tensor has no other encoding to confuse it with."""
    through: str | None = None


class _Op(Struct, omit_defaults=True):
    id: str
    name: str
    target: str
    title: str
    module: str
    graph: str
    role: str
    arguments: list[tuple[str, str]]
    inputs: list[_Input]
    results: list[str]
    backend: str | None = None
    compiled_bytes: int | None = None
    compile_specs: list[tuple[str, str]] | None = None
    caller: str | None = None
    precision: str | None = None
    source: str | None = None
    method: str | None = None
    """Left out unless the program has several."""
    is_compute: bool = False
    is_fallback: bool = False
    fallback_reason: str | None = None
    fallback_rank: int | None = None
    """It is 0 for the most costly."""
    is_costly: bool = False
    ms: float | None = None
    delegate_ms: float | None = None
    """The time of the whole delegate that it is in."""


class _Tensor(Struct, omit_defaults=True):
    id: str
    name: str
    node: str
    module: str
    role: str
    shape: str
    encodings: list[Record]
    dtype: str | None = None
    dim_order: str | None = None
    method: str | None = None
    is_weight: bool = False
    is_layer_weight: bool = False
    is_folded: bool = False
    errors: list[Record] | None = None
    leaves: list[str] | None = None
    """As what it leaves the program."""
    bytes: int | None = None
    packed_bytes: int | None = None
    min: float | str | None = None
    max: float | str | None = None
    samples: list[float | str | None] | None = None


def node_records(
    graph: Graph,
    findings: Sequence[Finding],
    measurement: Figures | None,
    ms: Mapping[str, float],
) -> Record:
    needed = {operand.tensor for op in graph.ops if op.is_shown for operand in op.operands}
    needed |= {finding.id for finding in findings}
    tensors = {
        tensor.id: tensor for tensor in graph.tensors if not tensor.is_folded or tensor.id in needed
    }
    makers = {tensor.op_id for tensor in tensors.values()}
    ops = {op.id: op for op in graph.ops if op.is_shown or op.role == "call" or op.id in makers}
    whole = kept_in_full(tensors.values(), findings)
    op_records = {id: _op_record(op, graph, tensors) for id, op in ops.items()}
    tensor_records = {id: _tensor_record(tensor, whole) for id, tensor in tensors.items()}
    for op in compute_ops(graph):
        op_records[op.id].is_compute = True
    for rank, op in enumerate(fallback_ops(graph, ms)):
        if not op.spec.needs_no_delegate:
            fallback = op_records[op.id]
            fallback.is_fallback, fallback.fallback_rank = True, rank
            fallback.is_costly = may_multiply(op)
    if ms:
        for id, op in ops.items():
            op_records[id].ms = ms.get(id)
            op_records[id].delegate_ms = ms.get(graph.scope[op.scope].caller or "")
    errors, leaving = error_records(measurement), _leaving(graph)
    for id, record in tensor_records.items():
        record.errors, record.leaves = errors.get(id), leaving.get(id)
    if len(graph.methods) > 1:
        for id, op in ops.items():
            op_records[id].method = printable(graph.method_of(op))
        for id, tensor in tensors.items():
            tensor_records[id].method = printable(graph.method_of(tensor))
    return {
        "ops": list(op_records.values()),
        "tensors": list(tensor_records.values()),
        "folded": _folded_records(graph, ops.keys() | tensors.keys()),
        "is_lowered": has_delegate(graph),
    }


def _leaving(graph: Graph) -> dict[str, list[str]]:
    leaving = defaultdict(list)
    for output in graph.outputs:
        if id := output.operand.tensor if output.operand else output.tensor:
            leaving[id].append("output" if output.role == "output" else "state update")
    return leaving


def _op_record(op: Op, graph: Graph, tensors: Collection[str]) -> _Op:
    scope = graph.scope[op.scope]
    read = {operand.name for operand in op.operands}
    backend, compiled = backend_of(op, graph), opaque_delegate(op, graph)
    specs = compiled.compile_specs if compiled else ()
    return _Op(
        id=op.id,
        name=printable(op.name),
        target=printable(op.target),
        title=printable(op.title),
        module=printable(op.module),
        graph=printable(op.scope),
        role=op.role,
        arguments=[
            (printable(name), printable(argument_text(value, graph.tensor)))
            for name, value in op.arguments.items()
            if not (name in read and _is_all_tensors(value))
        ],
        inputs=[
            _input_record(operand, graph) for operand in op.operands if operand.tensor in tensors
        ],
        results=[id for id in op.results if id in tensors],
        backend=backend and printable(backend),
        compiled_bytes=compiled.size if compiled else None,
        compile_specs=[(printable(key), printable(value)) for key, value in specs] or None,
        caller=scope.caller,
        precision=op.precision,
        source=printable(str(op.source)) if op.source else None,
        fallback_reason=printable(op.fallback_reason) if op.fallback_reason else None,
    )


def _is_all_tensors(argument: Argument) -> bool:
    if isinstance(argument, tuple):
        return all(isinstance(item, Ref) for item in argument)
    return isinstance(argument, Ref)


def _input_record(operand: Operand, graph: Graph) -> _Input:
    record = _Input(printable(operand.name), operand.tensor, operand.mismatch)
    tensor, encoding = graph.tensor[operand.tensor], operand.encoding
    if tensor.encodings != ((encoding,) if encoding else ()):
        record.read_as = printable(encoding_text(encoding) if encoding else tensor.dtype or "")
    if operand.through:
        record.through = printable(" → ".join(graph.op[id].title for id in operand.through))
    return record


def _tensor_record(tensor: Tensor, whole: Collection[Encoding]) -> _Tensor:
    record = _Tensor(
        id=tensor.id,
        name=printable(tensor.name),
        node=printable(tensor.node),
        module=printable(tensor.module),
        role="unused" if tensor.is_unused else tensor.role,
        shape=printable(shape_text(tensor.shape) if tensor.size is None else str(tensor.size)),
        encodings=[encoding_record(encoding, encoding in whole) for encoding in tensor.encodings],
        dtype=tensor.dtype and printable(tensor.dtype),
        dim_order=(tensor.dim_order and dim_order_text(tensor)) or None,
        is_folded=tensor.is_folded,
    )
    if tensor.is_weight:
        record.is_weight, record.is_layer_weight = True, is_layer_weight(tensor)
        record.bytes, record.packed_bytes = tensor.nbytes, packed_bytes(tensor)
        if stats := tensor.stats:
            record.min, record.max = number(stats.low), number(stats.high)
            record.samples = [number(sample) for sample in stats.samples]
    return record


def _folded_records(graph: Graph, listed: Collection[str]) -> list[tuple[str, str, str]]:
    """Id, name and stand-in of each Q, DQ, scale and the like, so that any id leads somewhere."""
    stand_ins = {id: id for id in listed}
    hidden = [op for op in graph.ops if op.id not in listed]
    read = {op.id: op.references() for op in graph.ops}
    for op in hidden:
        sources = (stand_ins[id] for _, id in read[op.id] if id in stand_ins)
        if source := next(sources, None):
            stand_ins |= {id: source for id in (op.id, *op.results) if id not in listed}
    for op in reversed(graph.ops):
        if op.id not in stand_ins:
            continue
        for _, id in read[op.id]:
            stand_ins.setdefault(id, stand_ins[op.id])
    names = {tensor.id: tensor.node for tensor in graph.tensors} | {op.id: op.name for op in hidden}
    return [(id, printable(names[id]), other) for id, other in stand_ins.items() if id != other]
