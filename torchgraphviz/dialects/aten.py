"""torch's own float ops, as ATen, `torch.nn`, Python operators and ExecuTorch spell them."""

from torchgraphviz.dialects.rows import (
    CLAMP,
    RELU,
    SIGMOID,
    SOFTMAX,
    TANH,
    TORCH_NAMESPACES,
    Rows,
    layer,
    own_families,
)
from torchgraphviz.ir.families import OpSpec

_PRODUCTS: Rows = {
    "conv1d conv2d conv3d convolution": layer("convolution", "OI*"),
    "conv_transpose1d conv_transpose2d conv_transpose3d convtranspose1d convtranspose2d "
    "convtranspose3d": layer("transposed_convolution", "IO*"),
    "linear": layer("linear", "OI"),
    "mm bmm matmul linalg_matmul int_mm": layer("matmul", "*IO", 0, 1),
    "addmm baddbmm": layer("matmul", "*IO", 1, 2, 0),
    "mv dot": layer("matmul", None, 0, 1),
    "addmv": layer("matmul", None, 1, 2, 0),
    "grouped_mm": layer("matmul", "*IO", 0, 1),
    "einsum": OpSpec("einsum"),
    "embedding embedding_bag embeddingbag": layer("embedding", "OI", 1, 0),
    "scaled_dot_product_attention scaled_dot_product_flash_attention_for_cpu "
    "scaled_dot_product_attention_math flex_attention": OpSpec("attention"),
    "lstm gru rnn_tanh rnn_relu": OpSpec("recurrent"),
}
_LAYOUT: Rows = {
    "contiguous clone detach alias lift_fresh clone_dim_order identity": OpSpec("copy"),
    "to to_dim_order type_as convert_element_type": OpSpec("cast"),
    "view reshape unsafe_view flatten unflatten squeeze unsqueeze reshape_as view_as "
    "et_view": OpSpec("reshape"),
    "permute transpose t numpy_t mt movedim moveaxis swapaxes swapdims": OpSpec("transpose"),
    "slice narrow": OpSpec("slice"),
    "split split_with_sizes chunk unbind tensor_split unsafe_split unsafe_chunk": OpSpec("split"),
    "expand expand_as broadcast_to": OpSpec("expand"),
    "dropout feature_dropout alpha_dropout native_dropout dropout1d dropout2d": OpSpec("dropout"),
    "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d": OpSpec("pad"),
    "gather index_select index take take_along_dim": OpSpec("gather"),
    "cat concat concatenate stack hstack vstack": OpSpec("concat"),
    "repeat tile repeat_interleave": OpSpec("repeat"),
    "copy et_copy_index index_put index_copy slice_scatter select_scatter scatter": OpSpec("write"),
    **own_families("select getitem carry flip"),
}
_ARITHMETIC: Rows = {
    "mul multiply imul": OpSpec("mul"),
    "div divide truediv true_divide": OpSpec("div"),
    "add iadd": OpSpec("add"),
    "sub subtract": OpSpec("sub"),
    "neg negative": OpSpec("neg"),
    "relu": RELU,
    "relu6": OpSpec("clamp", bounds=(0, 6)),
    "hardtanh": OpSpec("clamp", bounds=(-1, 1)),
    "clamp clip clamp_min clamp_max": CLAMP,
    "sigmoid": SIGMOID,
    "hardsigmoid": OpSpec("hardsigmoid", bounds=(0, 1)),
    "softmax safe_softmax": SOFTMAX,
    "tanh": TANH,
    "batch_norm batchnorm1d batchnorm2d batchnorm3d native_batch_norm native_batch_norm_legit "
    "native_batch_norm_legit_no_training native_batch_norm_legit_functional": OpSpec("batch_norm"),
    "layer_norm native_layer_norm layernorm": OpSpec("layer_norm"),
    "group_norm native_group_norm groupnorm": OpSpec("group_norm"),
    "rms_norm fused_rms_norm rmsnorm": OpSpec("rms_norm"),
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices maxpool1d "
    "maxpool2d adaptive_max_pool1d adaptive_max_pool2d": OpSpec("max_pool"),
    "mean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_avg_pool3d avgpool2d adaptiveavgpool2d": OpSpec("average"),
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact2d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": OpSpec("upsample"),
    "prelu prelu_kernel": OpSpec("prelu"),
    **own_families(
        "round floor ceil trunc sign floor_divide rsub reciprocal addcmul addcdiv abs sqrt rsqrt "
        "square pow exp exp2 expm1 log log2 log10 log1p erf sin cos tan asin acos atan atan2 sinh "
        "cosh asinh acosh atanh remainder fmod lerp maximum minimum where masked_fill nan_to_num "
        "gelu silu mish elu selu celu glu leaky_relu hardswish softplus log_sigmoid log_softmax "
        "threshold logit instance_norm linalg_vector_norm norm sum prod cumsum cumprod diff amax "
        "amin max min aminmax var std var_mean logsumexp argmax argmin argsort sort topk any all "
        "eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not logical_xor "
        "and or xor invert bitwise_and bitwise_or bitwise_xor bitwise_not lshift rshift "
        "bitwise_left_shift bitwise_right_shift nonzero masked_select one_hot tril triu roll "
        "diagonal unfold im2col col2im as_strided pixel_shuffle pixel_unshuffle channel_shuffle "
        "grid_sampler grid_sampler_2d upsample_bicubic2d scatter_add index_add fill outer "
        "arange linspace eye meshgrid item local_scalar_dense view_as_real view_as_complex polar "
        "reinterpret scatter_reduce index_reduce masked_scatter cdist cdist_forward pdist "
        "pdist_forward fft_c2r fft_r2c conj_physical upsample_bilinear2d_aa resize weight_norm"
    ),
}
_STRUCTURE: Rows = {
    "full full_like new_full scalar_tensor": OpSpec("full"),
    "zeros zeros_like new_zeros": OpSpec("zeros"),
    "ones ones_like new_ones": OpSpec("ones"),
    "empty empty_like new_empty empty_strided empty_dim_order": OpSpec("empty"),
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal "
    "uniform exponential": OpSpec("random"),
    "sym_size sym_numel sym_stride sym_storage_offset sym_is_contiguous": OpSpec("size"),
    "assert_tensor_metadata assert_scalar assert_async assert guardsfn alloc free "
    "sym_constrain_range sym_constrain_range_for_size make_token sink_tokens": OpSpec("noise"),
    "cond while_loop loop map_impl scan wrap_with_set_grad_enabled wrap_with_autocast": OpSpec(
        "control"
    ),
    "executorch_call_delegate": OpSpec("delegate"),
    "access_subclass_inner_tensor": OpSpec("unpack"),
}
TABLES = {TORCH_NAMESPACES: _PRODUCTS | _LAYOUT | _ARITHMETIC | _STRUCTURE}

_WINDOW = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
DEFAULTS = {
    "conv1d conv2d conv3d": _WINDOW,
    "conv_transpose1d conv_transpose2d conv_transpose3d": _WINDOW | {"output_padding": 0},
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices": {
        "padding": 0,
        "dilation": 1,
        "ceil_mode": False,
    },
    "avg_pool1d avg_pool2d avg_pool3d": {
        "padding": 0,
        "ceil_mode": False,
        "count_include_pad": True,
    },
    "add sub rsub": {"alpha": 1},
    "addmm baddbmm addmv": {"alpha": 1, "beta": 1},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1, "scale": 1, "input_scale": 1},
    "gelu": {"approximate": "none"},
    "layer_norm group_norm": {"eps": 1e-5},
    "batch_norm": {"training": False},
    "softmax log_softmax": {"half_to_float": False},
    "mean sum prod amax amin max min argmax argmin any all": {"keepdim": False},
    "cat concat concatenate stack split split_with_sizes chunk unbind": {"dim": 0},
    "slice": {"dim": 0, "step": 1},
    "topk": {"dim": -1, "largest": True, "sorted": True},
    "sort": {"dim": -1, "descending": False},
    "pad": {"mode": "constant"},
    "constant_pad_nd": {"value": 0},
    "embedding": {"padding_idx": -1, "scale_grad_by_freq": False, "sparse": False},
    "gather": {"sparse_grad": False},
    "index_put": {"accumulate": False},
    "to to_dim_order clone_dim_order copy": {"non_blocking": False},
    "scaled_dot_product_attention": {"dropout_p": 0, "is_causal": False, "enable_gqa": False},
}
"""By kind, what holds where an argument is left out: by export, or by another form of the op."""
