"""Ops, tensors and their numbers, as the page's script reads them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from torchgraphviz.analysis.coverage import compute_ops, fallback_ops
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.op import Argument, Op, Operand, Ref
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import argument_text, encoding_text, printable, shape_text
from torchgraphviz.ir.weights import packed_bytes
from torchgraphviz.view.grid import is_layer_weight
from torchgraphviz.write.page.measured import error_records
from torchgraphviz.write.page.records import Record, number, present
from torchgraphviz.write.page.scales import encoding_record, kept_in_full


def node_records(
    graph: Graph, findings: Sequence[Finding], measurement: Measurement | None
) -> Record:
    needed = {operand.tensor for op in graph.ops if op.is_shown for operand in op.operands}
    needed |= {finding.id for finding in findings}
    tensors = {t.id: t for t in graph.tensors if not t.is_folded or t.id in needed}
    makers = {tensor.op_id for tensor in tensors.values()}
    ops = {op.id: op for op in graph.ops if op.is_shown or op.role == "call" or op.id in makers}
    whole = kept_in_full(tensors.values(), findings)
    op_records = {id: _op_record(op, graph, tensors) for id, op in ops.items()}
    tensor_records = {id: _tensor_record(tensor, whole) for id, tensor in tensors.items()}
    for op in compute_ops(graph):
        op_records[op.id]["is_compute"] = True
    for op in fallback_ops(graph):
        op_records[op.id]["is_fallback"] = True
    for more, name in ((error_records(measurement), "errors"), (_leaving(graph), "leaves")):
        for id in more.keys() & tensors.keys():
            tensor_records[id][name] = more[id]
    if sum(scope.kind == "method" for scope in graph.scopes) > 1:
        for id, op in ops.items():
            op_records[id]["method"] = printable(graph.method_of(op))
        for id, tensor in tensors.items():
            tensor_records[id]["method"] = printable(graph.method_of(tensor))
    return {
        "ops": list(op_records.values()),
        "tensors": list(tensor_records.values()),
        "folded": _folded_records(graph, ops.keys() | tensors.keys()),
        "is_lowered": any(scope.kind == "delegate" for scope in graph.scopes),
    }


def _leaving(graph: Graph) -> dict[str, list[str]]:
    """As what each tensor leaves the program, by its id."""
    leaving = defaultdict(list)
    for output in graph.outputs:
        if id := output.operand.tensor if output.operand else output.tensor:
            leaving[id].append("output" if output.role == "output" else "state update")
    return leaving


def _op_record(op: Op, graph: Graph, tensors: Collection[str]) -> Record:
    scope, read = graph.scope[op.scope], {operand.name for operand in op.operands}
    return present(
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
            "role": op.role,
            "fallback_reason": printable(op.fallback_reason) or None,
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
    return present(record)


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
        "is_layer_weight": is_layer_weight(tensor) or None,
        "dim_order": _order_text(tensor),
        "is_folded": tensor.is_folded or None,
        "encodings": [encoding_record(each, each in whole) for each in tensor.encodings],
    }
    if tensor.is_weight:
        record["bytes"] = tensor.nbytes
        record["packed_bytes"] = packed_bytes(tensor)
        if stats := tensor.stats:
            record |= {"min": number(stats.low), "max": number(stats.high)}
            record["samples"] = [number(sample) for sample in stats.samples]
    return present(record)


def _order_text(tensor: Tensor) -> str | None:
    """Nothing for the usual order, which nearly every tensor has."""
    order = tensor.dim_order
    if order is None or list(order) == sorted(order):
        return None
    return shape_text(order) + (", channels last" if order == (0, 2, 3, 1) else "")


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
