"""Rules about what Qualcomm's builder and compiler do to a layer. Each was seen on its emulator."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.checks.context import Answer, CannotCheck, Context, Fault
from torchgraphviz.checks.weights import peak_steps
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.ir import Array, Encoding, Tensor
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.text import counted, number_text
from torchgraphviz.quant.block_scales import ROUNDED, STEPS, awaiting_rounding, rounded

HARMFUL_MOVE = 0.1
"""The root mean square of the scales' relative moves. Four bits round a weight by as much."""


def block_scales(context: Context) -> Iterator[Answer]:
    """A warning for each weight that the rounding hurts, and one info for all the others."""
    graph = context.graph
    waiting = {op.id for op, _ in awaiting_rounding(graph)}
    mild: dict[str, float] = {}
    for layer in context.layers:
        if layer.op.id not in waiting and layer.encoding.note != ROUNDED:
            continue
        weight = graph.tensor[layer.weight.tensor]
        try:
            factors = _factors(weight, rounded(layer.encoding, weight.shape, layer.op), context)
        except CannotCheck:
            yield Answer(weight.id, None)
            continue
        if _typical_move(factors) < HARMFUL_MOVE:
            mild[weight.id] = _typical_move(factors)
            continue
        seen = (
            f"Qualcomm's builder rounds its block scales to {STEPS} steps for each channel, which "
            f"moves them by {_typical_move(factors):.0%} on average, and by up to "
            f"×{number_text(float(factors.max()))}"
        )
        advice = (
            "The stored integers stay, so the weights change as much. Its blocks differ too much "
            "in size; quantize it per channel, as 16a8w does."
        )
        yield Answer(weight.id, Fault("warning", seen, advice))
    if any(mild.values()):
        worst = max(mild, key=mild.__getitem__)
        seen = (
            f"Qualcomm's builder rounds the block scales of {counted(len(mild), 'weight')}, which "
            f"moves them by at most {mild[worst]:.0%} on average"
        )
        yield Answer(worst, Fault("info", seen, "The lowered program shows those that run."))


def _factors(weight: Tensor, compiled: Encoding, context: Context) -> Array:
    """How much the scale of each block changes, for the blocks that hold more than zeros."""
    has_values = context.has_values(weight)
    if compiled.scales is None or compiled.unrounded_scales is None:
        raise CannotCheck
    factors = np.nan_to_num(compiled.scales / compiled.unrounded_scales, nan=1, posinf=1)
    # The weight is only read where it could matter, since reading all would take long.
    if _typical_move(factors) >= HARMFUL_MOVE and has_values:
        factors = factors[peak_steps(weight, compiled) > 0]
    return np.asarray(factors)


def _typical_move(factors: Array) -> float:
    return float(np.sqrt(np.square(factors - 1).mean())) if factors.size else 0.0


def depthwise_transposed(context: Context) -> Iterator[Answer]:
    for layer in context.layers:
        if not (layer.is_grouped_transposed and layer.encoding.scheme == "per-channel"):
            continue
        is_depthwise = (context.graph.tensor[layer.weight.tensor].shape or ())[1:2] == (1,)
        stride = layer.op.arguments.get("stride", 1)
        is_strided = any(step != 1 for step in (stride if isinstance(stride, tuple) else [stride]))
        if is_depthwise and is_strided and may_be_qualcomms(read_as(layer.input, context.graph)):
            seen = "A depthwise transposed convolution with a stride is quantized per channel"
            advice = "Qualcomm's compiler fails on that; quantize this weight per tensor."
            yield Answer(layer.weight.tensor, Fault("warning", seen, advice))
