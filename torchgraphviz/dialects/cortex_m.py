"""Cortex-M's kernels. They take multipliers and shifts; scales are in a live node's `meta` only."""

from torchgraphviz.dialects.rows import SOFTMAX, Rows, kernels, layer, per_tensor_pair, taking

_WINDOW = "input kernel_size stride padding"
_REQUANTIZE = "requantize_multipliers requantize_shifts"
_AFTER_CONVOLUTION = (
    f"input_offset output_offset {_REQUANTIZE} activation_min activation_max scratch output_scratch"
)
_HELPERS = f"{_REQUANTIZE} scratch output_scratch kernel_sum"
_OPS: Rows = {
    **{
        f"quantized_{name} quantized_{name}_nhwc": taking(
            spec, f"input weight bias stride padding {more} {_AFTER_CONVOLUTION}", helpers=_HELPERS
        )
        for name, spec, more in (
            ("conv2d", layer("convolution", "O*I"), "dilation"),
            ("depthwise_conv2d", layer("convolution", "I*O"), "dilation depth_multiplier"),
            (
                "transpose_conv2d",
                layer("transposed_convolution", "O??I"),
                "output_padding dilation",
            ),
        )
    },
    "quantized_linear": taking(
        layer("linear", "OI"),
        f"input weights bias kernel_sum input_offset filter_offset output_offset {_REQUANTIZE} "
        "activation_max activation_min",
        helpers=_HELPERS,
    ),
    "quantized_batch_matmul": taking(
        layer("matmul", "*OI", 0, 2),
        "lhs lhs_zero_point rhs_transposed rhs_zero_point output_zero_point output_multiplier "
        "output_shift scratch",
        helpers="scratch",
    ),
    "quantized_add": taking(
        "add",
        "self self_zero_point self_multiplier self_shift other other_zero_point other_multiplier "
        "other_shift output_zero_point output_multiplier output_shift activation_min "
        "activation_max",
    ),
    "quantized_mul": taking(
        "mul",
        "self self_zero_point other other_zero_point output_zero_point output_multiplier "
        "output_shift",
    ),
    "quantized_div": taking(
        "div", "self self_zero_point other other_zero_point output_zero_point output_scale"
    ),
    "quantized_max_pool2d quantized_max_pool2d_nhwc": taking(
        "max_pool",
        f"{_WINDOW} dilation ceil_mode input_zero_point output_zero_point activation_min "
        "activation_max",
    ),
    "quantized_avg_pool2d quantized_avg_pool2d_nhwc": taking(
        "average", f"{_WINDOW} ceil_mode zero_point multiplier shift scratch", helpers="scratch"
    ),
    "quantized_activation": taking("table", "input lut", helpers="lut"),
    "softmax": taking(
        SOFTMAX,
        "input dim input_zero_point output_zero_point input_multiplier input_shift diff_min",
    ),
    "transpose": taking("transpose", "input perm"),
    "pad": taking("pad", "input pre_pad post_pad pad_value"),
    "maximum": taking("maximum", "self other"),
    "minimum": taking("minimum", "self other"),
    **per_tensor_pair(),
}
TABLES = {"cortex_m": kernels(_OPS)}
