"""What an op is. The tables in `dialects/` give every op that we know an `OpSpec`.

A family is one name for the forms that an op takes through lowering: `aten.conv2d`, `qnn.Conv2d`
and `tosa.CONV2D` are all `convolution`. Code asks for an op's family, and never for its name.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

from torchgraphviz.ir.dtypes import Array

OperandRole = Literal["input", "weight", "bias"]
RESULT = "result"
"""Stands for the op's result where an argument's name is expected."""


class Packing(Struct, frozen=True):
    """How a kernel stores several values in a byte, along the last axis."""

    dtype: str
    shifts: tuple[int, ...] | None
    """Where in the byte each value lies, offset to be unsigned. None if that is not known."""


class ScaleArguments(Struct, frozen=True):
    """The arguments of an op that hold the encoding of one of its tensors."""

    tensor: str
    scale: str
    zero_point: str | None = None
    per: Literal["tensor", "channel", "block", "token"] = "tensor"
    """Channels follow the `axis` argument, or else the outputs. Blocks are as the `block_size` or
    `group_size` argument says, or else follow from the shape of the scales."""
    quant_min: str = "quant_min"
    quant_max: str = "quant_max"
    packing: Packing | None = None
    arrange: Callable[[Array, int], tuple[Array, Array | None]] | None = None
    """It makes plain scales and zero points from the scale argument and the channel count."""


class OpSpec(Struct, frozen=True):
    family: str
    operands: Mapping[OperandRole, int] = field(default_factory=dict)
    """The position of each role. An argument that is named after the role comes first."""
    weight_layout: str | None = None
    """O marks output channels and I input channels. `*` is any number of other axes, and `?` an
    axis whose size says nothing, as when it is padded."""
    scales: tuple[ScaleArguments, ...] = ()
    arguments: tuple[str, ...] = ()
    """Their names in order, for the files that keep only positions."""
    helpers: tuple[str, ...] = ()
    """Arguments that only serve the integer arithmetic, such as multipliers and scratch memory."""
    bounds: tuple[float, float] | None = None
    """What the result lies within, unless arguments say otherwise."""
    writes: tuple[str, ...] = ()
    """Arguments that it changes in place, although its name does not end in an underscore."""
    rescales_bias: bool = False
    """It takes a bias at any scale, and not only at input scale × weight scale."""
    is_kernel: bool = False
    """A backend's own op. Where there is one, the backend has already fused all that it will."""
    needs_no_delegate: bool = False
    """Its kernel is written to run outside every delegate, so there it has not fallen back."""


UNKNOWN = OpSpec("unknown")

CONVOLUTIONS = frozenset({"convolution", "transposed_convolution"})
PRODUCTS = CONVOLUTIONS | {"linear", "matmul", "einsum"}
LAYERS = PRODUCTS | {"embedding", "recurrent"}
"""The ops whose weight is a matrix."""
ACTIVATIONS = frozenset({"relu", "clamp"})
SQUASHING = frozenset({"softmax", "sigmoid", "hardsigmoid", "tanh"})
"""Their results fill a fixed range."""
CONVERSIONS = frozenset({"quantize", "dequantize", "fake_quantize"})

REARRANGING = frozenset({"copy", "cast", "reshape", "transpose"})
"""The result holds each value of the first operand once."""
SELECTIONS = frozenset({"slice", "select", "split", "getitem", "expand"})
ALIASES = SELECTIONS | {"reshape", "transpose", "diagonal", "unfold", "as_strided"}
"""The result may share the memory of the first operand."""
LAYOUT = REARRANGING | SELECTIONS | {"dropout", "carry", "requantize", "quantize", "dequantize"}
"""These do not count as computing."""
KEEPS_VALUES = REARRANGING | SELECTIONS | {"dropout", "pad", "gather", "max_pool", "repeat", "flip"}
"""Every value of the result is one of the first operand's, or padding."""
MOVES = KEEPS_VALUES - {"copy", "cast", "dropout"} | {"concat"}
"""A backend runs these on the stored integers, so input and result should share a scale."""
STAYS_ON_THE_GRID = KEEPS_VALUES | {"concat", "relu"}
"""Given quantized values, these give no others."""
SHARES_AN_OBSERVER = STAYS_ON_THE_GRID | ACTIVATIONS | {"average", "upsample"}
"""Quantizers give their input and result one scale."""
NEVER_WIDENS = KEEPS_VALUES | {"relu", "average", "upsample", "requantize"}
"""The result lies within the range of the first operand."""
KEEPS_ORDER = frozenset({"reshape", "copy", "cast", "dropout"})
"""The result holds the first operand's values, in their order."""
KEEPS_INDICES = LAYOUT | {"concat", "repeat", "flip", "roll"}
"""What is an index after these was one before."""
FILLS = frozenset({"full", "zeros", "ones"})
ROUNDS = frozenset({"floor", "ceil", "round", "trunc", "sign", "floor_divide"})
"""These give whole numbers."""
RANKS = frozenset({"argmax", "argmin", "argsort", "sort", "topk", "max", "min"})
"""The kinds of op that give the indices of the largest or smallest values."""
SOFTMAXES = frozenset({"softmax", "log_softmax"})
MASKING = frozenset({"add", "where", "masked_fill", "maximum"})
"""The ways to put a mask on scores."""
NORMS = frozenset({"layer_norm", "group_norm", "rms_norm", "batch_norm"})
HAS_WEIGHTS = CONVOLUTIONS | NORMS | {"linear", "prelu"}
"""Every operand but the first is a weight."""
ALONG_AXES = (
    CONVOLUTIONS
    | SOFTMAXES
    | {"max_pool", "average", "upsample", "pad", "layer_norm", "group_norm", "batch_norm", "prelu"}
)
"""What these give depends on the shape of their input, and not only on its values."""
MAY_MULTIPLY = PRODUCTS | {"attention", "recurrent", "delegate", "unknown"}
"""These count towards MACs."""
ONE_FUNCTION = (
    CONVOLUTIONS
    | NORMS
    | ACTIVATIONS
    | FILLS
    | {"linear", "matmul", "max_pool", "pad", "cast", "slice"}
)
"""In each of these, all kinds of op are one function of their arguments, under several names."""
SAME_WORK = {
    "linear": "matmul",
    "relu": "clamp",
    "dropout": "copy",
    "zeros": "full",
    "ones": "full",
    "item": "local_scalar_dense",
    "invert": "bitwise_not",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
"""The families whose ops are matched with those of another."""


@lru_cache(maxsize=256)
def axes_of(letter: str, layout: str, rank: int) -> tuple[int, ...]:
    """The axes that a weight layout marks with the letter: (2,) for O in `*IO` at rank 3."""
    spelled = layout.replace("*", "." * (rank - len(layout) + 1))
    return tuple(
        i
        for i, spelled_letter in enumerate(spelled)
        if spelled_letter == letter and len(spelled) == rank
    )
