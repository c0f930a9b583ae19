"""XNNPACK's nodes, as its blob in a .pte has them. Their values carry their own encodings."""

from torchgraphviz.dialects.rows import (
    CLAMP,
    SIGMOID,
    SOFTMAX,
    TANH,
    Rows,
    kernels,
    layer,
    own_families,
)
from torchgraphviz.ir import is_real
from torchgraphviz.ir.families import OpSpec

BACKEND = "XnnpackBackend"
QUANTIZED_FAMILIES = {
    BACKEND: frozenset(
        [
            "convolution",
            "transposed_convolution",
            "linear",
            "matmul",
            "add",
            "sub",
            "mul",
            "relu",
            "clamp",
            "average",
            "max_pool",
            "concat",
        ]
    )
}
"""It takes other ops too, but dequantizes before them."""
KEEPS_ENCODING = frozenset({"max_pool", "concat", "transpose", "reshape"})
"""It runs these on the stored integers, and refuses one whose input and result differ in scale."""

_QUANTIZED = ("int8", "uint8")
_FAMILIES = {
    "requantize": "Convert",
    "reshape": "StaticReshape",
    "transpose": "StaticTranspose",
    "slice": "StaticSlice",
    "pad": "StaticConstantPad",
    "concat": "Concatenate2 Concatenate3 Concatenate4 Concatenate5",
    "upsample": "StaticResizeBilinear2D",
    "max_pool": "MaxPooling2d ArgMaxPooling2d",
    "average": "AvgPooling2d GlobalAvgPooling2d",
    "attention": "ScaledDotProductAttention",
    "sub": "Subtract",
    "mul": "Multiply",
    "neg": "Negate",
    "ceil": "Ceiling",
    "sqrt": "SquareRoot",
    "rsqrt": "ReciprocalSquareRoot",
    "pow": "Square",
    "leaky_relu": "LeakyReLU",
    "gelu": "ApproxGelu",
}
_OPS: Rows = {
    "Conv2d": layer("convolution", "O*I"),
    "DepthwiseConv2d": layer("convolution", "I*O"),
    "ConvTranspose2d": layer("transposed_convolution", "O*I"),
    "FullyConnected": layer("linear", "OI"),
    # The blob has a flag for this, which the reader puts into the name.
    "FullyConnectedTransposed": layer("linear", "IO"),
    "BatchMatrixMultiply": layer("matmul", "*IO", 0, 1),
    "Clamp": CLAMP,
    "Sigmoid": SIGMOID,
    "Softmax": SOFTMAX,
    "Tanh": TANH,
    **{names: OpSpec(family) for family, names in _FAMILIES.items()},
    **own_families(
        "Add Div Minimum Maximum Floor Abs Hardswish ELU PReLU Log Gelu Exp Sin Cos Copy"
    ),
}
TABLES = {
    "xnnpack": kernels(_OPS),
    # The reader of a .pte adds the first two where a delegate is wired wrongly.
    "memory": own_families("reinterpret undefined"),
    "executorch_prim": {"et_copy_index": OpSpec("write")},
}


def lacks_a_conversion(read: str | None, written: str | None, *, is_dynamic: bool) -> bool:
    """For any node but Convert. It gives floats from integers only if their scale is dynamic."""
    if read in _QUANTIZED:
        return is_real(written) and not is_dynamic
    return is_real(read) and written in _QUANTIZED
