"""Rules about how a weight is quantized, and how much of its range it uses."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from torchgraphviz.checks.context import (
    Answer,
    CannotCheck,
    Context,
    Encoded,
    Fault,
    Layer,
    channels_text,
    for_each,
    numbers_of,
    output_axis,
    step_count,
    stored_encodings,
    summary_of,
)
from torchgraphviz.ir import Array, Encoding, Tensor, element_count, is_float, is_real, widened
from torchgraphviz.ir.families import HAS_WEIGHTS, SQUASHING
from torchgraphviz.ir.text import number_text
from torchgraphviz.ir.weights import FloatOriginals

FLOORS = (2.0**-23, 2.0**-20, 2.0**-16, 2.0**-14, 2.0**-12, 1e-6, 1e-4 / 255, 1e-4 / 65535)
_ABOVE_EVERY_FLOOR = max(FLOORS) * 1.001
FLOOR_CHANNEL_SHARE, FLOOR_RANGE_SHARE = 0.1, 1 / 16
STARVED_CHANNEL_SHARE, STARVED_RANGE_SHARE = 0.25, 1 / 32
_CHUNK_ELEMENTS = 1 << 22


def on_floor(scales: Array) -> Array:
    found = np.zeros(scales.shape, bool)
    if not (scales <= _ABOVE_EVERY_FLOOR).any():
        return found
    for floor in FLOORS:
        found |= (scales >= floor * (1 - 1e-6)) & (scales <= floor * (1 + 1e-6))
    return found


def _layer_weights(context: Context) -> Iterator[tuple[str, Layer]]:
    return ((layer.weight.tensor, layer) for layer in context.layers)


@for_each(stored_encodings)
def scale_floor(item: Encoded, context: Context) -> Fault | None:
    tensor, encoding = item
    # A bias's scale is a product of two, and comes from no observer with a floor.
    if (encoding.bits or 0) > 16 or is_float(encoding.dtype):
        return None
    if summary_of(encoding).scale_min > _ABOVE_EVERY_FLOOR:
        return None
    scales = numbers_of(encoding)[0]
    floored = on_floor(scales)
    if floored.mean() <= FLOOR_CHANNEL_SHARE:
        return None
    if tensor.is_stored:
        flagged = floored & _underused(item, context)
    elif (op := context.graph.producer(tensor.id)) and op.family in SQUASHING:
        return None  # 2^-16 is also the right scale for a 16-bit softmax
    elif seen := context.observed_range(tensor.id):
        flagged = floored & (seen[1] - seen[0] < scales * step_count(encoding) * FLOOR_RANGE_SHARE)
    else:
        raise CannotCheck
    if flagged.mean() <= FLOOR_CHANNEL_SHARE:
        return None
    return Fault(
        "warning",
        f"Under 1/16 of the range is used{channels_text(flagged, encoding)}",
        f"The scale is held at the observer's floor of {number_text(float(scales[floored][0]))}; "
        "lower its eps if these small values matter.",
    )


def _underused(item: Encoded, context: Context) -> Array:
    """Channels that were all zero to begin with lose nothing."""
    tensor, encoding = item
    peaks = peak_steps(tensor, encoding)
    if len(tensor.shape or ()) < 2 and encoding.scheme == "per-tensor":
        peaks = peaks.max(keepdims=True)
    flagged = 2 * peaks < step_count(encoding) * FLOOR_RANGE_SHARE
    is_one_number = element_count(tensor.shape) == 1
    if is_one_number and all(op.family == "add" for op in context.graph.consumers(tensor.id)):
        return np.zeros_like(flagged)  # An epsilon is lost in the rounding of the sum anyway.
    if is_real(tensor.dtype) or (is_one_number and not tensor.float_values):
        return np.asarray(flagged & (peaks > 0))
    if (flagged & (peaks == 0)).any():
        if (original := _float_original(tensor)) is not None:
            low, high = extremes(original, encoding)
            is_live = (low != 0) | (high != 0)
            flagged &= is_live if len(is_live) == len(peaks) else is_live.any()
        elif not peaks.any():
            raise CannotCheck  # It may have been all zeros, as what `zeros_like` gives is.
    return flagged


def _float_original(tensor: Tensor) -> Tensor | None:
    original = replace(tensor, dtype="float32", values=tensor.float_values)
    return None if original.peek() is None else original


@for_each(_layer_weights)
def starved_channels(layer: Layer, context: Context) -> Fault | None:
    encoding = layer.encoding
    if encoding.scheme != "per-tensor" or (encoding.bits or 16) > 8 or is_float(encoding.dtype):
        return None
    tensor = context.graph.tensor[layer.weight.tensor]
    peaks = peak_steps(tensor, encoding, output_axis(layer, context.graph))
    is_live = peaks > 0
    if not is_live.all() and (original := _float_original(tensor)):
        low, high = extremes(original, encoding, output_axis(layer, context.graph))
        is_live = (low != 0) | (high != 0)
    # With four bits a channel is lost long before it is down to 1/32 of the range.
    has_few_bits = encoding.bits != 8
    fewest_steps = 2 if has_few_bits else step_count(encoding) * STARVED_RANGE_SHARE / 2
    starved = is_live & (peaks < fewest_steps)
    # If all are starved, no channel set the scale; that is for `scale-floor` to say.
    if not is_live.sum() * STARVED_CHANNEL_SHARE < starved.sum() < is_live.sum():
        return None
    seen = "No value is over one step" if has_few_bits else "Under 1/32 of the range is used"
    return Fault(
        "warning" if has_few_bits else "info",
        f"{seen}{channels_text(starved)}",
        "Larger channels set the one scale; quantize this weight per channel.",
    )


@for_each(_layer_weights)
def channel_axis(layer: Layer, context: Context) -> Fault | None:
    axis = layer.encoding.axis
    # A kernel that takes the scales itself has them on the axis that it needs.
    if axis is None or layer.encoding.scheme == "dynamic" or layer.op.spec.scales:
        return None
    if layer.is_grouped_transposed:
        return Fault(
            "info",
            f"Scales follow axis {axis} of a grouped transposed convolution",
            "No single axis holds its output channels; check which one the backend expects.",
        )
    if axis == (expected := output_axis(layer, context.graph)):
        return None
    return Fault(
        "warning",
        f"Scales follow axis {axis}, but the output channels are on axis {expected}",
        f"Integer kernels need one scale for each output; set ch_axis={expected}.",
    )


def duplicate_weight(context: Context) -> Iterator[Answer]:
    tensors = context.graph.tensor
    read = (
        tensors[operand.tensor]
        for op in context.ops
        for operand in op.operands
        if operand.encoding is None
    )
    in_float = {
        tensor.id: tensor
        for tensor in read
        if tensor.role == "parameter" and len(tensor.shape or ()) > 1
    }
    originals = FloatOriginals(in_float.values())
    for tensor, encoding in context.encodings:
        if not tensor.is_stored or not (candidates := originals.candidates(tensor)):
            continue
        try:
            if (twin := in_float.get(tensor.id)) is None:
                if encoding.scales is None or tensor.peek() is None or candidates[0].peek() is None:
                    raise CannotCheck
                twin = originals.by_values(tensor)
        except CannotCheck:
            yield Answer(tensor.id, None)
            continue
        if twin:
            advice = "Both copies are stored; quantize every use of a tied weight."
            yield Answer(tensor.id, Fault("info", f"Also used in float, as {twin.name}", advice))


def values_of(tensor: Tensor) -> Array:
    array = tensor.load()
    if array is None or not array.size:
        raise CannotCheck
    return np.atleast_1d(array)


def peak_steps(tensor: Tensor, encoding: Encoding, axis: int = 0) -> Array:
    """For each channel or block, how many steps its largest value lies from zero.

    `axis` is that of the channels when the encoding is per-tensor.
    """
    scales, zero_points = numbers_of(encoding)
    low, high = extremes(tensor, encoding, axis)
    if not {len(scales), len(zero_points)} <= {1, len(low)}:
        raise CannotCheck
    if is_real(tensor.dtype):
        return np.asarray(np.where((low == 0) & (high == 0), 0, np.maximum(high, -low) / scales))
    return np.asarray(np.maximum(high - zero_points, zero_points - low))


def extremes(tensor: Tensor, encoding: Encoding, axis: int = 0) -> tuple[Array, Array]:
    """The lowest and highest stored value of each channel or block."""
    array = values_of(tensor)
    by_channel = replace(encoding, axis=axis) if encoding.scheme == "per-tensor" else encoding
    block, counts = by_channel.block_shape(array.shape), by_channel.block_counts(array.shape)
    if block is None or counts is None:
        raise CannotCheck
    spans_rows = counts[0] == 1
    unit = 1 if spans_rows else block[0]
    step = max(1, _CHUNK_ELEMENTS * len(array) // array.size // unit) * unit
    rest = [size for pair in zip(counts[1:], block[1:], strict=True) for size in pair]
    within = tuple(range(1, 2 * array.ndim, 2))
    lows, highs = [], []
    for start in range(0, len(array), step):
        # Mapping the file afresh gives back the pages already read.
        if start and tensor.values and tensor.values.is_mapped:
            array = values_of(tensor)
        rows = widened(array[start : start + step])
        # A block that is cut short is filled up with its last value, which changes no extreme.
        missing = [(0, -size % n) for size, n in zip(rows.shape, (unit, *block[1:]), strict=True)]
        rows = np.pad(rows, missing, "edge") if np.any(missing) else rows
        rows = rows.reshape(-1, len(rows) if spans_rows else unit, *rest)
        lows.append(rows.min(within))
        highs.append(rows.max(within))
    low, high = np.concatenate(lows), np.concatenate(highs)
    if spans_rows:
        low, high = low.min(0), high.max(0)
    return np.ravel(low).astype(float), np.ravel(high).astype(float)


def invalid_value(context: Context) -> Iterator[Answer]:
    """Only vectors are read, such as biases. A NaN in a quantized matrix shows in its scales."""
    for op in (op for op in context.ops if op.family in HAS_WEIGHTS):
        for tensor in (context.graph.tensor[operand.tensor] for operand in op.operands):
            is_vector = tensor.is_stored and is_real(tensor.dtype) and len(tensor.shape or ()) == 1
            if is_vector and (stats := tensor.stats) and not math.isfinite(stats.high - stats.low):
                seen = f"It holds {'NaN' if math.isnan(stats.low) else 'infinity'}"
                advice = "That spreads to all that follow; look at the checkpoint and its dtype."
                yield Answer(tensor.id, Fault("error", seen, advice))


@for_each(_layer_weights)
def computed_weight(layer: Layer, context: Context) -> Fault | None:
    weight, summary = context.graph.tensor[layer.weight.tensor], layer.encoding.summary
    maker = context.graph.producer(weight.id)
    is_signed = (layer.encoding.qmin or 0) < 0
    if (
        not (maker and summary and is_signed and summary.zero_point_max)
        or layer.op.family == "matmul"
    ):
        return None
    return Fault(
        "warning",
        f"This weight comes from {maker.title}, and so has a zero point, as an activation does",
        "Most backends refuse that or run it in float; store it as a parameter of its own.",
    )
