"""Decides which ops compute on quantized values."""

from dataclasses import replace

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand, Precision

_LONGEST_FUSION = 4


def with_precision(graph: Graph) -> Graph:
    # Results that hold quantized values without an encoding of their own: views, and fused steps.
    on_grid: set[str] = set()
    ops = []
    for op in graph.ops:
        precision = _precision(op, graph, on_grid) if op.is_shown else None
        if precision == "quantized" and (op.role == "layout" or _fused_result(op, graph)):
            on_grid.update(op.results)
        ops.append(replace(op, precision=precision) if precision else op)
    return replace(graph, ops=tuple(ops))


def _precision(op: Op, graph: Graph, on_grid: set[str]) -> Precision:
    def is_quantized(operand: Operand) -> bool:
        return operand.encoding is not None or operand.tensor in on_grid

    def is_real(id: str) -> bool:
        tensor = graph.tensor[id]
        return tensor.dtype is None or is_float(tensor.dtype) or bool(tensor.encodings)

    real = [operand for operand in op.operands if is_real(operand.tensor)]
    if not real and not any(map(is_real, op.results)):
        from_quantized = op.kind in kinds.PRODUCTS or any(map(is_quantized, op.operands))
        return "quantized" if from_quantized else "integer"
    weights = [operand for operand in real if graph.tensor[operand.tensor].is_static]
    activations = [operand for operand in real if operand not in weights] or weights
    matrices = [w for w in weights if len(graph.tensor[w.tensor].shape or ()) > 1]
    if op.kind in kinds.PRODUCTS or "embedding" in op.kind:
        if any(map(is_quantized, matrices)):
            return "quantized"
        # Its neighbours' Q and DQ surround a skipped layer too.
        if any(graph.tensor[w.tensor].role == "parameter" for w in matrices):
            return "float"
    writes_quantized = _writes_quantized(op, graph) or bool(_fused_result(op, graph))
    if op.kind in ("quantize", "convert") or not real:
        return "quantized" if writes_quantized else "float"
    if not all(map(is_quantized, activations)):
        return "float"
    needs_no_scale = op.role != "compute" or not any(map(is_real, op.results))
    is_product = op.kind in kinds.PRODUCTS and not weights
    return "quantized" if writes_quantized or needs_no_scale or is_product else "float"


def _writes_quantized(op: Op, graph: Graph) -> bool:
    """A dynamic encoding belongs to the op that reads the tensor, not to its producer."""
    return any(e.scheme != "dynamic" for id in op.results for e in graph.tensor[id].encodings)


def _fused_result(op: Op, graph: Graph) -> Op | None:
    """The later op whose encoding also covers this one, as with conv and relu."""
    followers = kinds.ACTIVATIONS | kinds.BATCH_NORMS | kinds.REARRANGING | {"dropout"}
    if op.kind in kinds.MATMULS:
        followers |= {"add"}
    for _ in range(_LONGEST_FUSION):
        consumers = graph.consumers(op.results[0]) if op.results else []
        if (
            _writes_quantized(op, graph)
            or len(consumers) != 1
            or consumers[0].kind not in followers
        ):
            return None
        op = consumers[0]
        if _writes_quantized(op, graph):
            return op
    return None
