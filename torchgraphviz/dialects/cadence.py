"""Cadence's kernels. A convolution states the scales of its bias and result, a linear none."""

from torchgraphviz.dialects.rows import (
    RELU,
    SOFTMAX,
    Rows,
    kernels,
    layer,
    own_families,
    per_tensor_pair,
    prefixed,
    taking,
)
from torchgraphviz.ir.families import RESULT, OpSpec, ScaleArguments


def _typed(name: str, *signatures: str) -> str:
    """The name, and those of its variants for signed and unsigned values, where ? is s or u."""
    variants = (
        f"{name}_{signature.replace('?', sign)}" for signature in signatures for sign in "su"
    )
    return " ".join([name, *variants])


def _convolution(spec: OpSpec, window: str = "stride padding dilation") -> OpSpec:
    return taking(
        spec,
        f"input weight bias {window} groups input_zero_point weight_zero_point bias_scale "
        "out_scale out_zero_point out_multiplier out_shift offset",
        ScaleArguments("bias", "bias_scale", per="channel"),
        _OUT,
        helpers=_HELPERS,
    )


_OUT = prefixed(RESULT, "out")
_HELPERS = "X_zero_point weight_zero_point out_multiplier out_shift offset"
_BINARY = "asym8?xasym8?_asym8?"
_CONVOLUTIONS = [f"{kind}asym8?xsym8?_asym8?" for kind in ("", "depthwise_", "dilated_")]
_TWO_INPUTS = "X X_scale X_zero_point Y Y_scale Y_zero_point out_scale out_zero_point"
_ONE_INPUT = "X X_scale X_zero_point Y out_scale out_zero_point"
_FLOAT_INPUT = ScaleArguments("weight", "w_scale"), ScaleArguments("bias", "b_scale")
_OPS: Rows = {
    _typed("quantized_conv2d_nchw", *_CONVOLUTIONS): _convolution(layer("convolution", "OI*")),
    "quantized_conv1d_ncl quantized_depthwise_conv1d_ncl": _convolution(
        layer("convolution", "OI*")
    ),
    # With channels last, the weight's layout depends on whether it is depthwise.
    _typed("quantized_conv2d_nhwc", *_CONVOLUTIONS): _convolution(layer("convolution", None)),
    "quantized_conv1d_nlc quantized_depthwise_conv1d_nlc quantized_conv2d_depthwise_nhwc": (
        _convolution(layer("convolution", None))
    ),
    "quantized_transposed_conv": _convolution(
        layer("transposed_convolution", None), "stride padding dilation output_padding"
    ),
    f"{_typed('quantized_linear', _BINARY)} {_typed('quantized_fully_connected', _BINARY)}": taking(
        layer("linear", "OI"),
        "src weight bias src_zero_point weight_zero_point out_multiplier out_shift out_zero_point "
        "offset",
        helpers=_HELPERS,
    ),
    _typed("quantized_matmul", _BINARY): taking(
        layer("matmul", None, 0, 2),
        "X X_zero_point Y Y_zero_point bias out_multiplier out_shift out_zero_point transposed",
    ),
    "quantized_w8a32_linear": taking(
        layer("linear", None, 0), "input weight w_scale bias b_scale", *_FLOAT_INPUT
    ),
    "quantized_w8a32_conv": taking(
        layer("convolution", None, 0), "input weight w_scale bias b_scale", *_FLOAT_INPUT
    ),
    "quantized_embedding_byte": taking(
        layer("embedding", "OI", 3, 0),
        "weight weight_scales weight_zero_points indices pruned_weights",
        ScaleArguments("weight", "weight_scales", "weight_zero_points", "block"),
    ),
    _typed("quantized_add", _BINARY): taking("add", _TWO_INPUTS, *map(prefixed, "XY"), _OUT),
    "quantized_mul": taking("mul", _TWO_INPUTS, *map(prefixed, "XY"), _OUT),
    "quantized_add_Scalar": taking("add", _ONE_INPUT, prefixed("X"), _OUT),
    "quantized_mul_Scalar": taking("mul", _ONE_INPUT, prefixed("X"), _OUT),
    _typed("quantized_relu", "asym8?_asym8?"): taking(
        RELU, "X X_zero_point out_zero_point out_multiplier out_shift", helpers=_HELPERS
    ),
    "quantized_layer_norm": taking(
        "layer_norm",
        "X X_scale X_zero_point normalized_shape weight bias eps output_scale output_zero_point",
        prefixed("X"),
        prefixed(RESULT, "output"),
    ),
    "quantized_softmax": taking(
        SOFTMAX,
        "input mask dim mask_type pos in_scale in_zero_point out_scale out_zero_point",
        prefixed("input", "in"),
        _OUT,
        helpers="mask pos",
    ),
    "requantize": taking(
        "requantize",
        "input in_scale in_zero_point out_scale out_zero_point out_dtype",
        prefixed("input", "in"),
        _OUT,
    ),
    "quantized_max_pool2d_nchw quantized_max_pool2d_nhwc": OpSpec("max_pool"),
    "avg_pool2d": OpSpec("average", helpers=("in_zero_point",)),
    "conv1d conv2d conv3d": layer("convolution", "OI*"),
    "fully_connected": layer("linear", "OI"),
    "softmax_f32_f32": SOFTMAX,
    **own_families("im2row transposed_im2row rope", helpers=("in_zero_point",)),
    **per_tensor_pair("_asym8s", "_asym8u", "_asym16s", "_asym16u", "_asym32s"),
}
TABLES = {"cadence": kernels(_OPS)}
