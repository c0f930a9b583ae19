"""TOSA, as Arm's passes leave it. Scales are in the nodes' `meta`; RESCALE only has their ratio."""

from torchgraphviz.dialects.rows import (
    CLAMP,
    SIGMOID,
    TANH,
    Rows,
    kernels,
    layer,
    own_families,
    taking,
)
from torchgraphviz.ir import Graph, Op, is_real
from torchgraphviz.ir.families import OpSpec

_FAMILIES = {
    "copy": "IDENTITY",
    "repeat": "TILE",
    "flip": "REVERSE",
    "write": "SCATTER",
    "where": "SELECT",
    "neg": "NEGATE",
    "max_pool": "MAX_POOL2D MAX_POOL2D_ADAPTIVE",
    "upsample": "RESIZE",
    "sum": "REDUCE_SUM",
    "amax": "REDUCE_MAX",
    "amin": "REDUCE_MIN",
    "size": "CONST_SHAPE CONCAT_SHAPE SLICE_SHAPE ADD_SHAPE SUB_SHAPE MUL_SHAPE MOD_SHAPE "
    "MAX_SHAPE MIN_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE DIM",
    "noise": "ASSERT_EQUAL_SHAPE",
}
_OPS: Rows = {
    "CONV2D CONV3D": layer("convolution", "O*I"),
    # The last two axes are the input channels and the outputs of each.
    "DEPTHWISE_CONV2D": layer("convolution", "*OO"),
    "TRANSPOSE_CONV2D": layer("transposed_convolution", "O*I"),
    "MATMUL": layer("matmul", "*IO", 0, 1),
    "RESCALE": taking("requantize", "input1 dtype scale in_zp out_zp"),
    "TRANSPOSE": taking("transpose", "input perms"),
    "TABLE": taking("table", "input1 table", helpers="table"),
    "AVG_POOL2D AVG_POOL2D_ADAPTIVE": OpSpec("average", helpers=("input_zp", "output_zp")),
    "CLAMP": CLAMP,
    "SIGMOID": SIGMOID,
    "TANH": TANH,
    **{names: OpSpec(family) for family, names in _FAMILIES.items()},
    **own_families(
        "RESHAPE CAST SLICE CONCAT PAD GATHER ADD SUB MUL POW ABS CEIL FLOOR EXP LOG SIN COS ERF "
        "RSQRT RECIPROCAL MAXIMUM MINIMUM ARGMAX INTDIV CLZ EQUAL GREATER GREATER_EQUAL REDUCE_ALL "
        "REDUCE_ANY REDUCE_PRODUCT BITWISE_AND BITWISE_OR BITWISE_XOR BITWISE_NOT LOGICAL_AND "
        "LOGICAL_OR LOGICAL_XOR LOGICAL_NOT LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT "
        "ARITHMETIC_RIGHT_SHIFT"
    ),
}
TABLES = {"tosa": kernels(_OPS)}
ARM_MARK = "_arm_annotation_info"
"""Arm's quantizer leaves this key in the `custom` metadata of each op that it has looked at."""


def has_float_bias_for_arm(layer: Op, graph: Graph) -> bool:
    """Arm's partitioner refuses such a layer, although its weight is quantized."""
    bias = layer.operand("bias") if layer.is_for_arm else None
    if bias is None or bias.encoding or graph.scope[layer.scope].backend:
        return False
    return graph.tensor[bias.tensor].is_stored and is_real(graph.tensor[bias.tensor].dtype)
