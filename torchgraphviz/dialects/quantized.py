"""torch's and torchao's quantize ops and packed kernels, and ExecuTorch's portable ones."""

import numpy as np
from msgspec.structs import replace

from torchgraphviz.dialects.rows import (
    TORCH_NAMESPACES,
    Rows,
    conversion,
    kernels,
    layer,
    prefixed,
    taking,
)
from torchgraphviz.ir import Array
from torchgraphviz.ir.families import RESULT, OpSpec, Packing, ScaleArguments

# Samsung's backend keeps ATen's ops, and moves each encoding into the node's `meta`.
METADATA = {
    "quantize_attrs": {"scale": "scales", "zero_point": "zero_points", "dtype": "quant_dtype"}
}


def _beside_offsets(pairs: Array, channels: int) -> tuple[Array, Array]:
    """The kernel computes `(q - 8) * scale + offset`, from pairs in [groups, channels, 2]."""
    scales, offsets = pairs[..., 0].T, pairs[..., 1].T
    return scales, 8 - np.divide(offsets, scales, dtype=np.float64)


_WEIGHT = ScaleArguments(
    "weight", "weight_scales", "weight_zero_points", "block", "weight_quant_min", "weight_quant_max"
)
_EMBEDDING = replace(layer("embedding", "OI", 5, 0), needs_no_delegate=True)
_LINEAR = layer("linear", "OI", 0, 1)
_TINYGEMM = ScaleArguments(
    "mat2", "qScaleAndZeros", per="block", packing=Packing("uint4", None), arrange=_beside_offsets
)


def _packed_embedding(dtype: str, *shifts: int) -> OpSpec:
    return replace(_EMBEDDING, scales=(replace(_WEIGHT, packing=Packing(dtype, shifts)),))


_DECOMPOSED: Rows = {
    **{
        f"{family}_{name}": conversion(family, scale, zero_point, per)
        for family in ("quantize", "dequantize")
        for name, (scale, zero_point, per) in {
            "per_tensor": ("scale", "zero_point", "tensor"),
            "per_channel": ("scales", "zero_points", "channel"),
            "per_channel_group": ("scales", "zero_points", "block"),
            "per_token": ("scales", "zero_points", "token"),
            "affine": ("scale", "zero_point", "block"),
            "affine_float8": ("scale", None, "block"),
            "affine_float8_non_decomposed": ("scale", None, "block"),
        }.items()
    },
    "fake_quant_per_channel": conversion("fake_quantize", "scales", "zero_points", "channel"),
    "choose_qparams choose_qparams_symmetric choose_qparams_per_token choose_qparams_affine "
    "choose_qparams_per_token_asymmetric choose_qparams_per_token_asymmetric_impl "
    "choose_scale_float8": OpSpec("choose_scales", needs_no_delegate=True),
    "convert_element_type": OpSpec("cast"),
    "embedding_byte": replace(_EMBEDDING, scales=(_WEIGHT,)),
    "embedding_4bit": _packed_embedding("int4", 4, 0),
    "embedding_2bit": _packed_embedding("int2", 0, 2, 4, 6),
    "mixed_linear": replace(_LINEAR, scales=(_WEIGHT,)),
    # Its scales follow the rows of the weight, which are its input channels.
    "mixed_mm": replace(layer("matmul", "IO", 0, 1), scales=(_WEIGHT,)),
    "add add_relu": OpSpec(
        "add",
        scales=(
            *(prefixed(name, name[-1]) for name in ("a", "qa", "b", "qb")),
            prefixed(RESULT, "out"),
        ),
    ),
    "da8w4_linear_cpu float8_linear_cpu": layer("linear", None, 0),
}
_ATEN: Rows = {
    **{
        " ".join(
            f"fake_quantize_{learnable}per_{per}_affine{suffix}"
            for learnable in ("", "learnable_")
            for suffix in ("", "_cachemask", "_cachemask_tensor_qparams")
        ): conversion("fake_quantize", per=per)
        for per in ("tensor", "channel")
    },
    "fused_moving_avg_obs_fake_quant fused_moving_avg_obs_fq_helper "
    "fused_moving_avg_obs_fq_helper_functional": conversion("fake_quantize"),
    # Eager quantization keeps its scales inside the tensor, where we do not read them.
    "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic": OpSpec("quantize"),
    "dequantize": OpSpec("dequantize"),
    "weight_int8pack_mm": taking(
        _LINEAR, "self mat2 scales", ScaleArguments("mat2", "scales", per="channel")
    ),
    "weight_int4pack_mm_for_cpu": taking(_LINEAR, "self mat2 qGroupSize qScaleAndZeros", _TINYGEMM),
    "weight_int4pack_mm weight_int4pack_mm_with_scales_and_zeros dyn_quant_matmul_4bit": layer(
        "linear", None, 0, 1
    ),
    "scaled_mm": taking(
        layer("matmul", "IO", 0, 1),
        "self mat2 scale_a scale_b bias scale_result",
        ScaleArguments("self", "scale_a", per="block"),
        ScaleArguments("mat2", "scale_b", per="block"),
    ),
    "scaled_grouped_mm": layer("matmul", "*IO", 0, 1),
}
_ONEDNN_SCALES = (
    prefixed("qx", "x"),
    ScaleArguments("qw", "w_scale", "w_zero_point", "channel"),
    prefixed(RESULT, "output"),
)
_ONEDNN: Rows = {
    "qconv_pointwise qconv1d_pointwise qconv2d_pointwise qconv3d_pointwise": replace(
        layer("convolution", "OI*", 0, 3), scales=_ONEDNN_SCALES
    ),
    "qlinear_pointwise": replace(layer("linear", "IO", 0, 3), scales=_ONEDNN_SCALES),
    "qadd qadd_relu": OpSpec(
        "add", scales=(prefixed("self"), prefixed("other"), prefixed(RESULT, "output"))
    ),
}
_ATTENTION = "query key value start_pos attn_mask drpout_p is_causal scale"
_UPDATE = OpSpec("update_cache", writes=("cache",))
_LLAMA: Rows = {
    "custom_sdpa": taking("attention", _ATTENTION),
    "custom_quantized_sdpa": taking(
        "attention",
        f"{_ATTENTION} q_zero_points q_scales k_zero_points k_scales v_zero_points v_scales "
        "is_seq_at_dim_2",
        *(
            ScaleArguments(name, f"{name[0]}_scales", f"{name[0]}_zero_points", "token")
            for name in ("query", "key", "value")
        ),
    ),
    "sdpa_with_kv_cache": taking(
        OpSpec("attention", writes=("key_cache", "value_cache")),
        "query key value key_cache value_cache start_pos seq_len attn_mask drpout_p is_causal "
        "scale",
    ),
    "update_cache": taking(_UPDATE, "value cache start_pos"),
    "update_cache_with_indices": taking(_UPDATE, "value cache start_pos indices"),
    "fast_hadamard_transform": OpSpec("hadamard"),
}
# torchao's kernels for Arm pack a weight into one run of bytes, in an order of their own.
_LOW_BIT: Rows = {
    names.format(bits): spec
    for bits in range(1, 9)
    for names, spec in {
        "embedding_{}bit": taking(
            layer("embedding", None, 5, 0),
            "packed_weight_qvals num_embeddings embedding_dim weight_scales weight_zeros indices",
            ScaleArguments("packed_weight_qvals", "weight_scales", "weight_zeros", "block"),
        ),
        "linear_8bit_act_{}bit_weight": layer("linear", None, 0, 1),
    }.items()
}
DEFAULTS = {
    "llama.custom_sdpa llama.sdpa_with_kv_cache": {"drpout_p": 0, "is_causal": False},
    "llama.custom_quantized_sdpa": {"drpout_p": 0, "is_causal": False, "is_seq_at_dim_2": False},
}
TABLES = {
    "quantized_decomposed torchao pt2e_quant": _DECOMPOSED,
    TORCH_NAMESPACES: _ATEN,
    "onednn": kernels(_ONEDNN),
    "llama": {names: replace(spec, needs_no_delegate=True) for names, spec in _LLAMA.items()},
    "torchao": {names: replace(spec, needs_no_delegate=True) for names, spec in _LOW_BIT.items()},
    # Model Optimizer's ops state a largest value, from which each kernel derives its scale.
    "tensorrt": {"quantize_op dynamic_block_quantize_op": OpSpec("fake_quantize")},
    "observer": {"*": OpSpec("fake_quantize")},
}
