"""What lowering may do to torch's own ops, whatever the backend: respell them, or split them up."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from torchgraphviz.dialects import spec_of
from torchgraphviz.dialects.rows import restated
from torchgraphviz.ir import Argument, Graph, Op
from torchgraphviz.ir.families import FILLS
from torchgraphviz.ir.op import wrapped_target

_SAME_WORK = {
    "linear": "matmul",
    "relu": "clamp",
    "dropout": "copy",
    "item": "local_scalar_dense",
    "invert": "bitwise_not",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_NEVER_SPLIT = """
    convolution transposed_convolution linear matmul add sub rsub mul div neg pow square relu clamp
    sigmoid tanh gelu elu leaky_relu softmax log_softmax layer_norm group_norm batch_norm max_pool
    average concat pad cast flip abs sqrt rsqrt reciprocal exp log log1p sin cos erf round floor
    ceil sign maximum minimum where eq ne lt le gt ge sum cumsum amax amin argmax argmin sort topk
"""
_SPLIT_ALL_THE_SAME = re.compile(
    r"adaptive_max|(reflection|replication)_pad|[hv]stack|baddbmm|mv|dot|addmv|grouped_mm"
)
DEFAULTS: Mapping[str, Argument] = {
    **dict.fromkeys(("stride", "dilation", "groups", "alpha", "beta", "scale", "input_scale"), 1),
    **dict.fromkeys(("step", "correction"), 1),
    **dict.fromkeys(("padding", "start", "value", "diagonal"), 0),
    **dict.fromkeys(("descending", "stable", "training", "align_corners", "accumulate"), False),
    **dict.fromkeys(("is_causal", "is_seq_at_dim_2", "drpout_p"), False),
    **dict.fromkeys(("count_include_pad", "largest", "sorted", "unbiased"), True),
    **dict.fromkeys(("kernel_size", "dim", "rounding_mode", "divisor_override"), None),
    "bounds": (-math.inf, math.inf),
    "approximate": "none",
    "negative_slope": 0.01,
    "eps": 1e-5,
    "mode": "constant",
}
"""A saved program leaves out the arguments that were not given, and a .pte spells them all out."""
SHOWN_BY_THE_RESULT = frozenset(
    """
    dtype layout device pin_memory memory_format dim_order non_blocking half_to_float cudnn_enable
    cudnn_enabled size keepdim output_size scale_factors output_padding ceil_mode normalized_shape
    N C HxW momentum padding_idx scale_grad_by_freq sparse sparse_grad implicit transposed end
    """.split()  # noqa: SIM905
)
"""Arguments that change no value, or only along with the result's shape or dtype."""
NUMBER_ARGUMENTS = ("self", "input", "other", "exponent")
"""An op takes a number or a tensor for these, and lowering turns the one into the other."""

_SOFTPLUS = "where(gt(x, threshold or 20), x, log1p(exp(x)))"
_PIECES = {
    "linear": ["add(matmul(input, transposed(weight)), bias)"],
    "silu": ["mul(x, sigmoid(x))"],
    "softplus": [_SOFTPLUS],
    "mish": [f"mul(x, tanh({_SOFTPLUS}))"],
    "hardsigmoid": ["div(clamp(clamp(add(x, 3))), 6)"],
    "hardswish": ["div(mul(x, clamp(clamp(add(x, 3)))), 6)"],
    "glu": ["mul(first_half(x), sigmoid(second_half(x)))"],
    "prelu": ["where(gt(x, 0), x, mul(weight, x))"],
    "masked_fill": ["where(mask, value, x)"],
    "tril": ["where(le(sub(arange(), arange()), diagonal or 0), x, 0)"],
    "triu": ["where(ge(sub(arange(), arange()), diagonal or 0), x, 0)"],
    "rms_norm": [
        "mul(mul(x, rsqrt(add(average(pow(x, 2)), eps or 1.1920929e-07))), weight)",
        "mul(x, rsqrt(add(average(pow(x, 2)), eps or 1.1920929e-07)))",
    ],
    "weight_norm": ["mul(v, div(g, pow(sum(pow(v, 2)), 0.5)))"],
    "all": ["logical_not(any(logical_not(x)))"],
}
"""By an op's kind, what it may be split into. A call is a family, and a name one of the op's
arguments, of which `x` is the first. `compare/views.py` has the calls that only rearrange."""


def pieces_of(op: Op, graph: Graph) -> list[str]:
    if op.kind == "diff" and (op.arguments.get("n", 1), op.arguments.get("dim", -1)) == (1, -1):
        return ["sub(concat(prepend, x), concat(prepend, x))"]
    if op.kind != "scaled_dot_product_attention":
        return _PIECES.get("linear" if op.spec.weight_layout == "OI" else op.kind, [])
    width = (graph.tensor[op.operands[0].tensor].shape or (1,))[-1]
    scale = op.arguments.get("scale") or (width**-0.5 if isinstance(width, int) else None)
    if not isinstance(scale, float | int) or scale < 0:
        return []
    scores = f"matmul(mul(query, {scale**0.5}), mul(transposed(each_head(key)), {scale**0.5}))"
    if op.arguments.get("is_causal"):
        masks = ["where(logical_and(le(sub(arange(), arange()), 0), 1), 0, -inf)"]
    elif any(o.name == "attn_mask" and graph.tensor[o.tensor].dtype == "bool" for o in op.operands):
        masks = ["where(attn_mask, 0, -inf)", "where(logical_not(attn_mask), -inf, 0)"]
    else:
        masks = ["attn_mask"]
    is_masked = op.arguments.get("is_causal") or op.arguments.get("attn_mask")
    forms = []
    for masked in [f"add({scores}, {mask})" for mask in masks] if is_masked else [scores]:
        # A row that is masked throughout gives zeros, where a plain softmax would give NaN.
        safe = f"where(logical_not(any(logical_not(eq({masked}, -inf)))), 0, softmax({masked}))"
        forms += [f"matmul({each}, each_head(value))" for each in (safe, f"softmax({masked})")]
    return forms


def may_be_split(op: Op, graph: Graph) -> bool:
    """Whether lowering may turn the op into others, so that their absence proves nothing."""
    ranks = [len(graph.tensor[operand.tensor].shape or ()) for operand in op.operands]
    if op.kind == "matmul" and len(ranks) == 2 and (ranks[0] < 3 <= ranks[1] or 1 in ranks):
        return True  # torch multiplies these the other way round, or element by element.
    if (
        isinstance(op.arguments.get("padding"), str)
        or op.arguments.get("mode", "constant") != "constant"
    ):
        return True
    is_kept = op.family in _NEVER_SPLIT.split() or op.kind == "embedding"
    return not is_kept or _SPLIT_ALL_THE_SAME.match(op.kind) is not None


def work_of(op: Op) -> str:
    """The family, merged with those that it turns into. An unknown op is like its own kind only."""
    return op.kind if op.family == "unknown" else _SAME_WORK.get(op.family, op.family)


def core_form(op: Op) -> Op:
    """One of torch's ops, restated as the op that lowering turns it into."""
    given = op.arguments
    if op.spec.writes and (wrapped := wrapped_target(op.target, given)):
        return _writing_in_place(op, wrapped)
    if op.family == "square":
        return restated(op, "pow", exponent=2)
    if op.family == "rsub" and given.get("alpha", 1) == 1:
        swapped = {"other": given.get("other"), **given}
        return replace(restated(op, "sub"), arguments=swapped)
    if op.family in FILLS:
        fill = {"zeros": 0, "ones": 1}.get(op.family, given.get("fill_value", given.get("s")))
        return replace(restated(op, "full"), arguments={"fill_value": fill}, operands=())
    if op.family == "selu":
        return restated(op, "elu", alpha=1.6732632423543772, scale=1.0507009873554805)
    if op.family == "group_norm" and "num_groups" in given:
        return restated(op, "", "num_groups", group=given["num_groups"])
    if op.family == "upsample":
        return restated(op, mode=re.sub(r"^upsample_|\dd$", "", op.kind))
    if op.family == "pad" and op.kind not in ("pad", "constant_pad_nd"):
        return restated(op, mode=op.kind)
    if op.family == "concat" or op.kind == "glu":
        return restated(op, dim=given.get("dim", 0 if op.family == "concat" else -1))
    if op.family in ("sort", "topk"):
        return restated(op, dim=given.get("dim", -1))
    if "kernel_size" in given and op.family in ("max_pool", "average") and not given.get("stride"):
        return restated(op, stride=given["kernel_size"])
    if op.kind.startswith("adaptive_avg_pool") and given.get("output_size") in ((1,), (1, 1)):
        return restated(op, dim=(-1,) if op.kind.endswith("1d") else (-2, -1))
    return op


def _writing_in_place(op: Op, wrapped: str) -> Op:
    """Export wraps an op that writes, so that it returns the new values. Lowering unwraps it."""
    given, bases = dict(op.arguments), [o for o in op.operands if o.name == "_all_bases"]
    operands = {operand.name: operand for operand in op.operands}
    for name in op.spec.writes:
        if isinstance(index := given.pop(f"_{name}_base_index", None), int) and index < len(bases):
            operands[name] = replace(bases[index], name=name)
    del given["0"]
    ordered = (operands[name] for name in spec_of(wrapped).arguments if name in operands)
    return replace(op, arguments=given, operands=tuple(ordered))
