"""Marks tensors that hold quantized values but got no encoding, so that none passes for plain."""

from dataclasses import replace

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float, is_narrow
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.parameters import unreadable

_QUANTIZED_LIBRARIES = ("quantized_decomposed.", "quantized.", "torchao.", "cortex_m.", "cadence.")
_EAGER_QUANTIZERS = ("quantize_per_tensor", "quantize_per_channel", "quantize_per_tensor_dynamic")
_KEEPS_VALUES = kinds.REARRANGING | kinds.SELECTIONS | {"clamp", "carry"}
_NO_SCALE = "it holds quantized values, but the graph does not state their scale"


def mark_leftovers(graph: Graph) -> Graph:
    found = {
        tensor.id: unreadable(tensor.dtype, _NO_SCALE)
        for tensor in graph.tensors
        if not tensor.encodings and (tensor.dtype or "").startswith(("qint", "quint"))
    }
    for op in graph.ops:
        if op.kind in _EAGER_QUANTIZERS:
            found |= dict.fromkeys(op.results, unreadable(None, "eager quantization is not read"))
    # Accumulators and other wide integers have no encoding, but pass one on.
    sources: dict[str, Encoding] = {}
    for op in graph.ops:
        if op.role not in ("compute", "layout") or "choose_" in op.kind:
            continue
        is_kernel = op.kind in kinds.PRODUCTS or op.kind.startswith(_QUANTIZED_LIBRARIES)
        for operand in op.operands:
            tensor = graph.tensor[operand.tensor]
            if not tensor.encodings and is_narrow(tensor.dtype):
                is_matrix = tensor.is_stored and len(tensor.shape or ()) >= 2
                is_scaled = op.kind in ("sub", "clamp", "embedding") and tensor.dtype != "uint8"
                if is_kernel or (is_matrix and is_scaled):
                    found.setdefault(tensor.id, unreadable(tensor.dtype, _NO_SCALE))
        results = [graph.tensor[id] for id in op.results]
        if not (integers := [result for result in results if _is_open_integer(result)]):
            continue
        carried = [e for o in op.operands if (e := o.encoding or found.get(o.tensor))]
        carried = carried if _reads_integers(op, graph) else []
        carried += [sources[o.tensor] for o in op.operands if o.tensor in sources]
        for result in integers:
            source = unreadable(None, _NO_SCALE) if is_kernel else next(iter(carried), None)
            if source and is_narrow(result.dtype):
                found[result.id] = _passed_on(source, op, result)
            elif source and carried:
                is_exact = op.kind in _KEEPS_VALUES or source.scheme == "dynamic"
                sources[result.id] = source if is_exact else unreadable(None, _NO_SCALE)
    return _with_encodings(graph, found) if found else graph


def _is_open_integer(tensor: Tensor) -> bool:
    is_index = tensor.dtype in (None, "bool", "int64") or tensor.shape is None
    return not (tensor.encodings or is_index) and (
        is_narrow(tensor.dtype) or not is_float(tensor.dtype)
    )


def _reads_integers(op: Op, graph: Graph) -> bool:
    """Whether it takes stored values as they are, with no DQ between."""
    dtypes = (graph.tensor[id].dtype for _, id in op.references())
    return any(is_narrow(dtype) or dtype in ("int16", "int32") for dtype in dtypes)


def _passed_on(source: Encoding, op: Op, result: Tensor) -> Encoding:
    is_same = op.kind in _KEEPS_VALUES and source.dtype == result.dtype
    if source.scheme == "dynamic":
        return source if is_same else Encoding("dynamic", result.dtype, note=source.note)
    return (
        source if is_same and source.scheme == "per-tensor" else unreadable(result.dtype, _NO_SCALE)
    )


def _with_encodings(graph: Graph, found: dict[str, Encoding]) -> Graph:
    def read(operand: Operand) -> Operand:
        return replace(operand, encoding=found.get(operand.tensor, operand.encoding))

    return replace(
        graph,
        tensors=tuple(
            replace(t, encodings=(found[t.id],)) if t.id in found else t for t in graph.tensors
        ),
        ops=tuple(replace(op, operands=tuple(map(read, op.operands))) for op in graph.ops),
        outputs=tuple(replace(o, operand=o.operand and read(o.operand)) for o in graph.outputs),
    )
