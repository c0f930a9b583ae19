"""Finds the tensors that the two sides of a delegate's edge do not agree on.

XNNPACK emits no node for a Q or DQ that belongs to a quantized op, and marks it as implicit. If
that op then stays outside the delegate, the conversion is simply lost. A live program shows the
mark, and a .pte what came of it.
"""

from collections import defaultdict
from collections.abc import Iterator

from torchgraphviz.analysis.checks.context import Answer, Context, Fault
from torchgraphviz.dialects.xnnpack import BACKEND, IMPLICIT
from torchgraphviz.ir.dtypes import is_real
from torchgraphviz.ir.families import ACTIVATIONS
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op

_ADVICE = (
    "The file gives garbage, or does not load. Quantize a layer's input and result to int8 "
    "together, or neither of them."
)


def miswired(context: Context) -> Iterator[Answer]:
    graph = context.graph
    found = [(op.results[0], _in_file(op, graph)) for op in context.ops]
    if marked := [op for op in graph.ops if op.arguments.get(IMPLICIT) and op.results]:
        readers = defaultdict(set)
        for op in graph.ops:
            for _, id in op.references():
                readers[id].add(op.scope)
        for output in graph.outputs:
            readers[output.tensor or ""].add(output.scope)
        for op in marked:
            seen = _lost_conversion(op, readers[op.results[0]], graph)
            found.append((context.shown_source(op.results[0]), seen))
    return (Answer(id, Fault("error", seen, _ADVICE)) for id, seen in found if seen)


def _in_file(op: Op, graph: Graph) -> str:
    result = graph.tensor[op.results[0]]
    if op.family == "undefined":
        if result.encodings:
            return f"The delegate reads it as {result.dtype}, but leaves out the quantize before it"
        is_read = bool(graph.consumers(result.id)) or result.id in graph.returned
        return "It is read, but the delegate that should write it does not" * is_read
    source = graph.tensor[op.references()[0][1]] if op.operands else None
    if source and op.family == "reinterpret":
        return f"At the delegate's edge, the bytes of {source.dtype} are read as {result.dtype}"
    is_xnnpack_node = op.spec.is_kernel and graph.scope[op.scope].backend == BACKEND
    writes_integers = op.family != "requantize" and result.dtype in ("int8", "uint8")
    if source and is_xnnpack_node and writes_integers:
        is_mixed = is_real(source.dtype) and not source.is_stored
        return f"{op.title} reads {source.dtype} and writes {result.dtype}" * is_mixed
    return ""


def _lost_conversion(op: Op, reading_scopes: set[str], graph: Graph) -> str:
    result = graph.tensor[op.results[0]]
    if graph.scope[op.scope].backend != BACKEND or result.is_static:
        return ""
    if op.family == "dequantize":
        is_lost = bool(reading_scopes - {op.scope})
        return "It is read outside the delegate, which leaves out its dequantize" * is_lost
    if op.family != "quantize" or not isinstance(op.arguments.get("scale"), float):
        return ""
    maker = _maker(op, graph)
    while maker and maker.scope == op.scope and maker.family in ACTIVATIONS:
        maker = _maker(maker, graph)
    is_lost = maker is None or maker.scope != op.scope
    return "It enters the delegate in float, and its quantize is left out" * is_lost


def _maker(op: Op, graph: Graph) -> Op | None:
    """What made its first argument, with Q and DQ not folded away."""
    return next((graph.producer(id) for _, id in op.references()), None)
