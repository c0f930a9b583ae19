"""A rule about stored integers that did not fit their range, whatever op reads them."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.checks.accumulators import bias_overflow
from torchgraphviz.checks.context import (
    Answer,
    CannotCheck,
    Context,
    Encoded,
    Fault,
    channels_text,
    for_each,
    stored_encodings,
)
from torchgraphviz.checks.weights import values_of
from torchgraphviz.ir import Array, Encoding, element_count, is_float, widened
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.text import number_text

_MOST_VALUES = 65_536
SATURATED_ENERGY_SHARE = 0.01
"""Cutting off this much leaves a tensor 20 dB. An observer that clips on purpose cuts less."""
_INT32_MIN = -(2**31)


def value_overflow(context: Context) -> Iterator[Answer]:
    answers = list(_overflow(context))
    if any(answer.fault for answer in answers):
        # That rule has the better cure for a bias whose scale follows from its layer's.
        explained = {answer.id for answer in bias_overflow(context) if answer.fault}
        answers = [answer for answer in answers if answer.id not in explained]
    return iter(answers)


def _small_stored_integers(context: Context) -> Iterator[tuple[str, Encoded]]:
    """Reading every layer's matrix would take too long. `clipping` covers those, given data."""
    weights = (op.operand("weight") for op in context.ops if op.family in LAYERS)
    matrices = {operand.tensor for operand in weights if operand}
    for id, (tensor, encoding) in stored_encodings(context):
        is_small = (element_count(tensor.shape) or 0) <= _MOST_VALUES and id not in matrices
        is_fixed = tensor.is_stored and tensor.role != "state" and encoding.is_static
        if is_small and is_fixed and not is_float(tensor.dtype):
            yield id, Encoded(tensor, encoding)


@for_each(_small_stored_integers)
def _overflow(item: Encoded, context: Context) -> Fault | None:
    tensor, encoding = item
    if encoding.qmin is None or encoding.qmax is None:
        return None
    stored = values_of(tensor)
    low, high = stored.min(), stored.max()
    if encoding.qmin < low and high < encoding.qmax:
        return None
    original = tensor.float_values.load() if tensor.float_values else None
    if original is None:
        # The lowest int32 is either the most negative value or a wrapped positive one.
        if low == _INT32_MIN:
            raise CannotCheck
        return None
    original = widened(original).astype(float).reshape(stored.shape)
    restored = _restored(stored, encoding)
    if (wrapped := (stored == _INT32_MIN) & (original > 0)).any():
        first = f"+{number_text(original[wrapped][0])} became {number_text(restored[wrapped][0])}"
        subject = "The bias" if tensor.name.endswith("bias") else "A constant"
        return Fault(
            "error",
            f"{subject} overflowed int32 and changed its sign{channels_text(wrapped)}: {first}",
            "Quantizing in float32 rounds 2^31 - 1 up to 2^31. Before convert_pt2e, set "
            "quant_min=-2**30 and quant_max=2**30 on its observer.",
        )
    # A mask does its job as well at the end of any range.
    if tensor.id in context.maskable or not np.isfinite(original).all():
        return None
    at_an_end = (stored <= encoding.qmin) | (stored >= encoding.qmax)
    step = abs(_restored(stored.astype(float) + 1, encoding) - restored)
    lost = np.where(at_an_end & (abs(original - restored) > step), original - restored, 0)
    if np.square(lost).sum() <= SATURATED_ENERGY_SHARE * np.square(original).sum():
        return None
    worst = np.unravel_index(abs(lost).argmax(), lost.shape)
    return Fault(
        "warning",
        f"A constant saturated in {np.count_nonzero(lost):,} of {lost.size:,} values: "
        f"{number_text(original[worst])} became {number_text(restored[worst])}",
        "Its range is too narrow for it; give it a min-max observer of its own.",
    )


def _restored(stored: Array, encoding: Encoding) -> Array:
    index = encoding.scale_index(stored.shape, list(np.indices(stored.shape)))
    if index is None or encoding.scales is None or encoding.zero_points is None:
        raise CannotCheck
    return np.asarray((stored.astype(float) - encoding.zero_points[index]) * encoding.scales[index])
