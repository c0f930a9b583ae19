"""Vulkan's fused ops. Weights are flattened, and padded to whole texels as their scales are."""

from msgspec.structs import replace

from torchgraphviz.dialects.rows import (
    RELU,
    Backend,
    Rows,
    kernels,
    layer,
    own_families,
    prefixed,
    restated,
    taking,
)
from torchgraphviz.ir import Array, Op
from torchgraphviz.ir.families import RESULT, OpSpec, Packing, ScaleArguments


def _unpadded(scales: Array, channels: int) -> tuple[Array, None]:
    """Block scales are stored as [groups, channels]."""
    return scales.T[:channels], None


_IN, _OUT = prefixed("x", "input"), prefixed(RESULT, "output")
_CHANNELS = ScaleArguments("weights", "weight_scales", per="channel", arrange=_unpadded)
_GROUPS = replace(_CHANNELS, per="block", packing=Packing("int4", (0, 4)))
_INT8 = "x input_scale input_zero_point weights weight_sums weight_scales"
_TO_INT8 = f"{_INT8} output_scale output_zero_point bias"
_WINDOW = "kernel_size stride padding dilation groups activation"


def _int8(family: str, weight_layout: str, rest: str) -> OpSpec:
    spec = layer(family, weight_layout, 0, 3)
    return taking(spec, f"{_TO_INT8} {rest}", _IN, _CHANNELS, _OUT, helpers="weight_sums")


_OPS: Rows = {
    "q8ta_conv2d q8ta_conv2d_pw": _int8("convolution", "O?", _WINDOW),
    "q8ta_conv2d_dw": _int8("convolution", "*O", _WINDOW),
    "q8ta_conv2d_transposed": _int8(
        "transposed_convolution", "O?", _WINDOW.replace("padding", "padding output_padding")
    ),
    "q8ta_linear q8ta_linear_gemv": _int8("linear", "O?", "activation"),
    "linear_q8ta_q8csw": taking(
        layer("linear", "O?", 0, 3), f"{_INT8} bias", _IN, _CHANNELS, helpers="weight_sums"
    ),
    "linear_q4gsw": taking(
        layer("linear", "O?", 0, 1), "self weights weight_scales group_size bias", _GROUPS
    ),
    "linear_dq8ca_q4gsw": taking(
        layer("linear", "O?", 0, 3),
        "input input_scales input_zp weights weight_sums weight_scales group_size bias",
        ScaleArguments("input", "input_scales", "input_zp", "token"),
        _GROUPS,
        helpers="weight_sums",
    ),
    "linear_qcs4w": taking(
        layer("linear", "OI", 0, 1),
        "self weight scales",
        ScaleArguments("weight", "scales", per="channel", packing=Packing("int4", (4, 0))),
    ),
    # The order within a byte depends on its last argument.
    "embedding_q4gsw": taking(
        layer("embedding", "OI", 3, 0),
        "weight weight_scales group_size indices is_linear_weight",
        ScaleArguments("weight", "weight_scales", per="block", packing=Packing("int4", None)),
    ),
    "q8ta_add": taking(
        "add",
        "input_a input_b input_a_scale input_a_zero_point input_b_scale input_b_zero_point "
        "output_scale output_zero_point alpha",
        prefixed("input_a"),
        prefixed("input_b"),
        _OUT,
    ),
    "q8ta_relu": taking(
        RELU,
        "input input_scale input_zero_point output_scale output_zero_point",
        prefixed("input"),
        _OUT,
    ),
    "conv_with_clamp": taking(
        layer("convolution", "OI*"),
        "input weight bias stride padding dilation transposed output_padding groups output_min "
        "output_max",
    ),
    "prepack": OpSpec("copy"),
    "sdpa": OpSpec("attention"),
    "apply_rotary_emb apply_rotary_emb_hf apply_rotary_emb_interleaved": OpSpec("rope"),
    **own_families("q8ta_pixel_shuffle rms_norm swiglu grid_priors select_as_symint"),
}
TABLES = {"et_vk": kernels(_OPS)}


def _as_aten(op: Op) -> Op:
    low, high = op.arguments.get("output_min"), op.arguments.get("output_max")
    if op.arguments.get("activation") == "relu":
        low = 0
    dropped = "activation", "output_min", "output_max", "kernel_size", "group_size"
    return restated(op, "", *dropped, min=low, max=high)


_VULKAN = Backend(
    "VulkanBackend", "et_vk", _as_aten, pads_weights=True, may_use_half=True, narrows_scales=True
)
BACKENDS = {_VULKAN.name: _VULKAN}
