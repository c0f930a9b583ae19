"""Which tensors count as weights. That depends on what is being asked.

Tensor.is_weight    it is stored, or is quantized after being computed from what is stored
is_used_weight      it is stored and read, and so counts towards the model's size
is_layer_weight     it is a matrix or a kernel, and not a bias or a norm's gains
weight_of           it is the one that makes this op a layer
"""

from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.families import KEEPS_VALUES, LAYERS
from torchgraphviz.ir.flow import upstream
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor


def is_used_weight(tensor: Tensor) -> bool:
    return tensor.is_stored and not tensor.is_folded and not tensor.is_unused


def is_layer_weight(tensor: Tensor) -> bool:
    """A matrix or kernel, as opposed to a bias, a norm's gains or a float table."""
    is_learned = tensor.role == "parameter" or (tensor.is_weight and bool(tensor.encodings))
    return is_learned and tensor.role != "state" and len(tensor.shape or ()) >= 2


def weight_of(op: Op, graph: Graph) -> Operand | None:
    """The matrix or kernel that makes the op a layer, before any view of it. None for other ops."""
    if not op.results or (op.family not in LAYERS and op.family != "gather"):
        return None
    if op.family in ("matmul", "einsum", "gather"):
        # With constants alone these make a position table or a weight, and are no layer.
        if graph.tensor[op.results[0]].is_static:
            return None
        candidates = op.factors[::-1]
        if op.family == "gather":
            # Some backends look an embedding up so. Choosing among matrices is left to the product.
            candidates = tuple(
                operand
                for operand in op.operands[:1]
                if len(graph.tensor[operand.tensor].shape or ()) == 2
            )
    else:
        weight = op.operand("weight")
        candidates = (weight,) if weight else op.operands
    for operand in candidates:
        for source in upstream(operand, graph, KEEPS_VALUES):
            tensor = graph.tensor[source.tensor]
            is_matrix = tensor.is_stored and tensor.role != "state" and len(tensor.shape or ()) > 1
            is_multiplied = is_matrix and op.family != "gather"
            has_values = source.encoding or (tensor.is_stored and is_float(tensor.dtype))
            if is_multiplied or (is_layer_weight(tensor) and has_values):
                return source
    weight = op.operand("weight")
    if weight and op.family not in ("matmul", "einsum") and graph.tensor[weight.tensor].is_static:
        return weight
    return None


def is_weight_of(op: Op, operand: Operand) -> bool:
    """Whether a layer takes the operand as its argument `weight`, stored or not."""
    return op.family in LAYERS and operand == op.operand("weight")
