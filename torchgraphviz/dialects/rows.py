"""What the tables are written with."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Argument, Op
from torchgraphviz.ir.families import RESULT, OpSpec, ScaleArguments

Rows = dict[str, OpSpec]
"""Each key is some op names with spaces between. `*` is every other op of the namespace."""

TORCH_NAMESPACES = (
    "aten prims torch nn method operator builtins math memory dim_order_ops higher_order "
    "loop export executorch_prim"
)
RELU = OpSpec("relu", bounds=(0, math.inf))
CLAMP = OpSpec("clamp", bounds=(-math.inf, math.inf))
SIGMOID = OpSpec("sigmoid", bounds=(0, 1))
SOFTMAX = OpSpec("softmax", bounds=(0, 1))
TANH = OpSpec("tanh", bounds=(-1, 1))
PER_TENSOR_ARGUMENTS = "input scale zero_point quant_min quant_max dtype"
ANY_VALUE = "(any)"
"""It marks an argument that a backend's op serves alike, whatever its value."""


def plain_name(name: str) -> str:
    """`view` for `view_copy.default`, `add` for `add_.Tensor`, and `conv2d` for `CONV2D`."""
    name = name.partition(".")[0].lower().strip("_")
    return name if name == "index_copy" else name.removesuffix("_copy")


def own_families(names: str, **fields: Any) -> Rows:
    """Rows for ops whose family goes by their own name."""
    return {name: OpSpec(plain_name(name), **fields) for name in names.split()}


def layer(family: str, weight_layout: str | None, *positions: int | None) -> OpSpec:
    """`positions` are those of the input, weight and bias, if they are not the first three."""
    roles = zip(("input", "weight", "bias"), positions or (0, 1, 2), strict=False)
    operands: Any = {role: position for role, position in roles if position is not None}
    return OpSpec(family, operands, weight_layout)


def taking(
    spec: OpSpec | str, arguments: str, *scales: ScaleArguments, helpers: str = ""
) -> OpSpec:
    """The spec or family, with the names of its arguments and the scales among them."""
    spec = OpSpec(spec) if isinstance(spec, str) else spec
    names, helping = tuple(arguments.split()), tuple(helpers.split())
    return replace(spec, arguments=names, scales=scales, helpers=helping)


def prefixed(tensor: str, prefix: str = "") -> ScaleArguments:
    """The arguments of one scale in `prefix_scale`, and its zero point in `prefix_zero_point`."""
    prefix = prefix or tensor
    return ScaleArguments(
        tensor,
        f"{prefix}_scale",
        f"{prefix}_zero_point",
        quant_min=f"{prefix}_quant_min",
        quant_max=f"{prefix}_quant_max",
    )


def conversion(
    family: str, scale: str = "scale", zero_point: str | None = "zero_point", per: Any = "tensor"
) -> OpSpec:
    """A quantize, dequantize or fake quantize of the first argument."""
    return OpSpec(family, scales=(ScaleArguments(RESULT, scale, zero_point, per),))


def per_tensor_pair(*suffixes: str) -> Rows:
    """The quantize and dequantize that a backend defines for itself."""
    return {
        f"{family}_per_tensor{suffix}": replace(
            conversion(family), arguments=tuple(PER_TENSOR_ARGUMENTS.split())
        )
        for family in ("quantize", "dequantize")
        for suffix in ("", *suffixes)
    }


def kernels(rows: Rows, **fields: Any) -> Rows:
    """The same rows, marked as a backend's own ops."""
    return {names: replace(spec, is_kernel=True, **fields) for names, spec in rows.items()}


def restated(op: Op, family: str = "", /, *dropped: str, **arguments: Argument) -> Op:
    """The op with another family, without some arguments and with others."""
    kept = {name: value for name, value in op.arguments.items() if name not in dropped}
    spec = replace(op.spec, family=family) if family else op.spec
    return replace(op, spec=spec, family=spec.family, arguments=kept | arguments)


class Backend(Struct, frozen=True):
    """What a backend does to a program, and what it refuses."""

    name: str = ""
    namespace: str = ""
    """That of its own ops."""
    as_aten: Callable[[Op], Op] | None = None
    """Restates one of its ops with ATen's arguments, and a fused activation as `min` and `max`."""
    is_fully_described: bool = False
    """It keeps the roundings and the wiring of the ops that it takes whole."""
    channels_last: frozenset[str] = frozenset()
    """The families that it always runs with the channels last."""
    pads_weights: bool = False
    may_use_half: bool = False
    """It may store floats as float16, and clamps what lies beyond that."""
    narrows_scales: bool = False
    """It may store the scales of a weight in 16 bits."""
    scales_each_token: bool = False
    """It gives each token its own dynamic scale, where the program has one for the tensor."""
    state_cure: str = ""
    """What to do if the backend keeps state in a delegate and does not set its first value."""
    quantized_families: frozenset[str] | None = None
    """The families that it runs on integers. It dequantizes before any other op."""
    float_kinds: frozenset[str] = frozenset()
    """The ops of those families that it runs in float all the same."""
    keeps_encoding: frozenset[str] = frozenset()
    """It runs these on stored integers, and refuses one whose input and result differ in scale."""
    activation_range: tuple[int, int] = (-128, 127)
    """Where its activations saturate, whatever range the program gave them."""
    largest_multiplier: float = math.inf
    """It refuses a layer whose input scale × weight scale / output scale reaches this."""
    rounds_bias: bool = False
    """It rounds a float bias to int32 as it compiles a delegate."""
