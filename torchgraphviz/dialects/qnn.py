"""Qualcomm's op wrappers, whose tensors carry their own encodings, and its annotated graphs."""

from torchgraphviz.dialects.rows import (
    CLAMP,
    RELU,
    SIGMOID,
    SOFTMAX,
    TANH,
    Backend,
    Rows,
    kernels,
    layer,
    own_families,
)
from torchgraphviz.ir import Encoding
from torchgraphviz.ir.families import OpSpec

_FAMILIES = {
    "copy": "Identity",
    "cast": "Cast",
    "reshape": "Reshape Squeeze ExpandDims",
    "transpose": "Transpose",
    "slice": "StridedSlice",
    "split": "Split UnPack",
    "concat": "Concat Pack",
    "gather": "Gather GatherElements GatherNd",
    "repeat": "Tile",
    "write": "ScatterNd ScatterElements",
    "quantize": "Quantize",
    "dequantize": "Dequantize",
    "requantize": "Convert",
    "add": "ElementWiseAdd",
    "sub": "ElementWiseSubtract",
    "mul": "ElementWiseMultiply",
    "div": "ElementWiseDivide",
    "pow": "ElementWisePower",
    "sqrt": "ElementWiseSquareRoot",
    "where": "ElementWiseSelect",
    "max_pool": "PoolMax2d",
    "average": "ReduceMean PoolAvg2d PoolAvg3d",
    "sum": "ReduceSum",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "cumsum": "CumulativeSum",
    "upsample": "Resize ResizeBilinear ResizeNearestNeighbor",
    "batch_norm": "Batchnorm",
    "layer_norm": "LayerNorm",
    "group_norm": "GroupNorm",
    "instance_norm": "InstanceNorm",
    "rms_norm": "RmsNorm",
    "log_softmax": "LogSoftmax",
    "pixel_shuffle": "DepthToSpace",
    "pixel_unshuffle": "SpaceToDepth",
    "random": "RandomNormalLike RandomUniformLike",
}
_ELEMENTWISE = "Abs Asin Atan Ceil Cos Exp Floor Log Maximum Minimum Neg Round Rsqrt Sign Sin"
_OPS: Rows = {
    "Conv2d Conv3d DepthWiseConv2d": layer("convolution", "*IO"),
    "TransposeConv2d TransposeConv3d": layer("transposed_convolution", "*IO"),
    "FullyConnected": layer("linear", "OI"),
    # Whether it transposes its operands is a parameter, whose value the binding hides.
    "MatMul": layer("matmul", None),
    "Relu": RELU,
    "ReluMinMax": CLAMP,
    "Sigmoid": SIGMOID,
    "Softmax": SOFTMAX,
    "Tanh": TANH,
    **{names: OpSpec(family) for family, names in _FAMILIES.items()},
    **{f"ElementWise{name}": OpSpec(name.lower()) for name in _ELEMENTWISE.split()},
    **own_families(
        "Pad Gelu Elu Prelu HardSwish Argmax Argmin TopK IsInf IsNan GridSample ChannelShuffle "
        "HadamardTransform ElementWiseAnd ElementWiseOr ElementWiseXor ElementWiseNot "
        "ElementWiseEqual ElementWiseNotEqual ElementWiseGreater ElementWiseGreaterEqual "
        "ElementWiseLess ElementWiseLessEqual ElementWiseFloorDiv ElementWiseBinary "
        "ElementWiseUnary ElementWiseNeuron"
    ),
}
TABLES = {"qnn": kernels(_OPS, rescales_bias=True)}
QNN = Backend("QnnBackend", state_cure="Lower with skip_mutable_buffer=True.")
BACKENDS = {QNN.name: QNN}


def may_be_qualcomms(activation: Encoding | None) -> bool:
    """Its quantizer makes activations unsigned. XNNPACK's and Arm's never do."""
    return activation is not None and activation.is_static and activation.qmin == 0


METADATA = {
    "quant_attrs": {
        "scale": "scale scales",
        "zero_point": "zero_point zero_points",
        "dtype": "dtype input_dtype output_dtype",
    }
}
"""Under this key of a node's `meta` is its encoding, whose fields go by one of these names."""
