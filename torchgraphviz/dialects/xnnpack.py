"""XNNPACK."""

QUANTIZED_FAMILIES = {
    "XnnpackBackend": frozenset(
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
