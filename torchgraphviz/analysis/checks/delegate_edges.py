"""Finds the tensors whose two ends in a delegate, or at its edge, do not agree.

XNNPACK emits no node for a Q or DQ that belongs to a quantized op. If that op then stays outside
the delegate, the conversion is simply lost. A .pte shows this in its ops, and the reader of a live
program marks what it found in the blob.
"""

from collections.abc import Iterator

from torchgraphviz.analysis.checks.context import Answer, Context, Fault
from torchgraphviz.dialects.xnnpack import BACKEND, lacks_a_conversion
from torchgraphviz.ir.dtypes import is_real
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Miswiring, Op


def miswired(context: Context) -> Iterator[Answer]:
    for op in context.graph.ops:
        if op.results and (found := op.miswiring or _in_file(op, context.graph)):
            fault = None if found.place == "unread blob" else _fault(found, op)
            yield Answer(context.shown_source(op.results[0]), fault)


def _in_file(op: Op, graph: Graph) -> Miswiring | None:
    if op.family == "undefined":
        result = graph.tensor[op.results[0]]
        is_read = result.encodings or graph.consumers(result.id) or result.id in graph.returned
        return Miswiring("unwritten") if is_read else None
    is_xnnpack_node = op.spec.is_kernel and graph.scope[op.scope].backend == BACKEND
    if not op.operands or not (is_xnnpack_node or op.family == "reinterpret"):
        return None
    source, result = graph.tensor[op.references()[0][1]], graph.tensor[op.results[0]]
    if op.family == "reinterpret":
        return Miswiring("edge", source.dtype, result.dtype)
    is_converted = op.family == "requantize" or source.is_stored
    is_dynamic = any(each.scheme == "dynamic" for each in source.encodings)
    if not is_converted and lacks_a_conversion(source.dtype, result.dtype, is_dynamic=is_dynamic):
        return Miswiring("node", source.dtype, result.dtype)
    return None


def _fault(found: Miswiring, op: Op) -> Fault:
    place, given, taken = found
    seen = {
        "edge": f"At the delegate's edge, the bytes of {given} are read as {taken}",
        "node": f"In the delegate, {op.title} reads {given} and writes {taken}",
        "unwritten": "The delegate leaves out the node that should write a value which is read",
    }[place]
    if is_real(given) and is_real(taken):
        cure = "Export a statically quantized model in float32."
    else:
        cure = "Quantize an op's input and result to int8 together, or neither of them."
    return Fault("error", seen, f"The file gives garbage, or does not load. {cure}")
