"""XNNPACK's nodes, as its blob in a .pte has them. Their values carry their own encodings."""

import re
from typing import Any

from torchgraphviz.dialects.rows import (
    ANY_VALUE,
    CLAMP,
    SIGMOID,
    SOFTMAX,
    TANH,
    Backend,
    Rows,
    kernels,
    layer,
    own_families,
    restated,
)
from torchgraphviz.ir import Argument, Op, Ref, is_real
from torchgraphviz.ir.families import ACTIVATIONS, CONVOLUTIONS, PRODUCTS, OpSpec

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
    """Whether a node other than Convert cannot turn the one encoding into the other.

    It gives floats from integers only if their scale is dynamic.
    """
    if read in _QUANTIZED:
        return is_real(written) and not is_dynamic
    return is_real(read) and written in _QUANTIZED


def _as_aten(op: Op) -> Op:
    given: Any = op.arguments

    def pair(name: str) -> tuple[int, int]:
        return given[f"{name}_height"], given[f"{name}_width"]

    own: dict[str, Argument] = {}
    if "padding_top" in given:
        # The padding at the bottom and on the right shows in the result's shape.
        own["padding"] = given["padding_top"], given["padding_left"]
    if op.family in CONVOLUTIONS:
        own |= {"stride": pair("subsampling"), "dilation": pair("dilation")}
        own["groups"] = given["groups"]
        if op.family == "transposed_convolution":
            own["output_padding"] = pair("adjustment")
    elif op.kind == "globalavgpooling2d":
        own |= {"dim": (1, 2), "keepdim": True, "output_size": (1, 1)}
    elif op.kind in ("maxpooling2d", "avgpooling2d"):
        own |= {"kernel_size": pair("pooling"), "stride": pair("stride")}
        if op.family == "average":
            own["count_include_pad"] = False
        else:
            own["dilation"] = pair("dilation")
    elif op.family == "pad":
        sides = zip(given["pre_paddings"], given["post_paddings"], strict=False)
        own |= {"pad": sum(reversed(list(sides)), ()), "value": given["padding_value"]}
        own["mode"] = "constant"
    elif op.family == "upsample":
        own |= {"mode": "bilinear", "align_corners": bool(given.get("flags", 0) & _ALIGN_CORNERS)}
        own["output_size"] = pair("new")
    elif op.family == "concat":
        own["dim"] = given["axis"]
    elif op.family == "softmax":
        own["dim"] = -1
    elif op.family in ("add", "sub"):
        own["alpha"] = 1
    elif op.family == "elu":
        own |= {"scale": 1, "input_scale": 1}
    elif op.family == "pow":
        own["exponent"] = 2
    elif op.family == "gelu":
        # Before it had ApproxGelu, it ran both forms on the exact kernel.
        own["approximate"] = "tanh" if op.kind == "approxgelu" else ANY_VALUE
    is_kept = re.compile("min|max|alpha|negative_slope|dims").fullmatch
    dropped = [
        name for name, value in given.items() if type(value) is not Ref and not is_kept(name)
    ]
    return restated(op, "", *dropped, **own)


_ALIGN_CORNERS = 8
NARROW_SCALES = "lowering has stored each of its scales in two bytes"
XNNPACK = Backend(
    name="XnnpackBackend",
    namespace="xnnpack",
    as_aten=_as_aten,
    is_fully_described=True,
    narrows_scales=True,
    scales_each_token=True,
    channels_last=CONVOLUTIONS | {"max_pool", "average", "upsample"},
    quantized_families=PRODUCTS
    | ACTIVATIONS
    | {"add", "sub", "mul", "elu", "max_pool", "average", "concat"},
    float_kinds=frozenset({"avg_pool2d"}),
    keeps_encoding=frozenset({"max_pool", "concat", "transpose", "reshape"}),
    largest_multiplier=256,
    rounds_bias=True,
)
BACKENDS = {XNNPACK.name: XNNPACK}
