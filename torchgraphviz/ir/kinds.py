"""Families of ops, by `Op.kind`."""

from functools import cache

from torchgraphviz.ir.op import Op


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KNOWN_NAMESPACES = _words(
    "aten prims torch nn method operator builtins math memory dim_order_ops higher_order "
    "loop qnn tosa export executorch_prim"
)

COPIES = _words("contiguous clone detach alias lift_fresh clone_dim_order identity")
CASTS = _words("to to_dim_order type_as convert_element_type cast")
RESHAPES = _words(
    "view reshape unsafe_view flatten unflatten squeeze unsqueeze reshape_as view_as et_view"
)
TRANSPOSES = _words("permute transpose t")
SELECTIONS = _words(
    "slice select narrow split split_with_sizes chunk unbind getitem expand expand_as stridedslice"
)
REARRANGING = COPIES | CASTS | RESHAPES | TRANSPOSES
LAYOUT = REARRANGING | SELECTIONS | _words("dropout movedim carry quantize dequantize convert")
MOVES = (
    RESHAPES
    | TRANSPOSES
    | SELECTIONS
    | _words("pad constant_pad_nd gather index_select max_pool1d max_pool2d max_pool3d poolmax2d")
    | _words("max_pool2d_with_indices cat concat")
)

TRANSPOSED_CONVOLUTIONS = _words(
    "conv_transpose1d conv_transpose2d conv_transpose3d convtranspose1d convtranspose2d "
    "convtranspose3d transposeconv2d"
)
CONVOLUTIONS = TRANSPOSED_CONVOLUTIONS | _words(
    "conv1d conv2d conv3d convolution depthwiseconv2d depthwise_conv2d"
)
LINEARS = _words("linear fullyconnected quantized_decomposed.mixed_linear torchao.da8w4_linear_cpu")
MATMULS = _words("mm addmm bmm baddbmm matmul int_mm scaled_mm quantized_decomposed.mixed_mm")
PRODUCTS = CONVOLUTIONS | LINEARS | MATMULS | {"einsum"}
ACTIVATIONS = _words("relu relu6 hardtanh clamp reluminmax")
BATCH_NORMS = _words(
    "batch_norm batchnorm1d batchnorm2d native_batch_norm_legit_no_training native_batch_norm"
)
SOFTMAXES = _words("softmax safe_softmax")
CONCATS = _words("cat concat concatenate stack")
NOISE = _words(
    "assert_tensor_metadata assert_scalar assert_async assert guardsfn alloc free "
    "sym_constrain_range sym_constrain_range_for_size"
)
SIZES = _words("sym_size sym_numel sym_stride sym_storage_offset")


@cache
def kind_of(target: str) -> str:
    """In-place, copying and out variants share a kind. Other libraries keep their namespace."""
    namespace, _, rest = target.partition(".")
    name = rest.partition(".")[0]
    if namespace not in _KNOWN_NAMESPACES:
        return f"{namespace}.{name}"
    name = name.lower().strip("_")
    return name if name == "index_copy" else name.removesuffix("_copy")


def permutation(op: Op, rank: int) -> tuple[int, ...] | None:
    """For each axis of a transposing op's result, the axis of its input; None if unknown."""
    axes, given = list(range(rank)), op.arguments
    if op.kind == "t":
        return tuple(reversed(axes))
    first, second, order = given.get("dim0"), given.get("dim1"), given.get("dims")
    if rank and isinstance(first, int) and isinstance(second, int):
        first, second = first % rank, second % rank
        axes[first], axes[second] = second, first
        return tuple(axes)
    if rank and isinstance(order, tuple):
        found = [axis % rank for axis in order if isinstance(axis, int)]
        return tuple(found) if sorted(found) == axes else None
    return None
