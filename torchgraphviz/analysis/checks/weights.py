"""Rules about how a weight is quantized."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.checks.layers import Layer, layers, output_axis
from torchgraphviz.analysis.checks.ranges import NATURAL_RANGES
from torchgraphviz.analysis.checks.subject import (
    CannotCheck,
    Encoded,
    Judgement,
    Subject,
    Verdict,
    channels_text,
    for_each,
    numbers_of,
    steps_of,
    stored_encodings,
    summary_of,
)
from torchgraphviz.analysis.checks.usage import extremes, holds_real_values, peak_steps, values_of
from torchgraphviz.ir.dtypes import Array, is_float, widened
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import number_text
from torchgraphviz.ir.values import sample_positions
from torchgraphviz.ir.weights import is_quantized_from

FLOORS = (2.0**-23, 2.0**-16, 2.0**-12, 1e-4 / 255, 1e-4 / 65535)
FLOOR_CHANNEL_SHARE, FLOOR_RANGE_SHARE = 0.1, 1 / 16
STARVED_CHANNEL_SHARE, STARVED_RANGE_SHARE = 0.25, 1 / 32
_SIGN_PROBES = 32


def on_floor(scales: Array) -> Array:
    found = np.zeros(scales.shape, bool)
    for floor in FLOORS:
        found |= (scales >= floor * (1 - 1e-6)) & (scales <= floor * (1 + 1e-6))
    return found


def _layer_weights(subject: Subject) -> Iterator[tuple[str, Layer]]:
    return ((layer.weight.tensor, layer) for layer in layers(subject))


@for_each(stored_encodings)
def scale_floor(item: Encoded, subject: Subject) -> Judgement | None:
    tensor, encoding = item
    if (encoding.bits or 0) > 16 or is_float(encoding.dtype):
        return None
    if summary_of(encoding).scale_min > max(FLOORS) * 1.001:
        return None
    scales = numbers_of(encoding)[0]
    floored = on_floor(scales)
    if floored.mean() <= FLOOR_CHANNEL_SHARE:
        return None
    if tensor.is_stored:
        flagged = floored & _underused(item, subject)
    elif (op := subject.graph.producer(tensor.id)) and op.kind in NATURAL_RANGES:
        return None  # 2^-16 is also the right scale for a 16-bit softmax
    elif seen := subject.observed_range(tensor.id):
        flagged = floored & (seen[1] - seen[0] < scales * steps_of(encoding) * FLOOR_RANGE_SHARE)
    else:
        raise CannotCheck
    if flagged.mean() <= FLOOR_CHANNEL_SHARE:
        return None
    return "warning", (
        f"Under 1/16 of the range is used{channels_text(flagged, encoding)}. The scale is held at "
        f"the observer's floor of {number_text(float(scales[floored][0]))}; lower its eps if "
        "these small values matter."
    )


def _underused(item: Encoded, subject: Subject) -> Array:
    """Channels that were all zero to begin with lose nothing."""
    tensor, encoding = item
    peaks = peak_steps(tensor, encoding)
    if len(tensor.shape or ()) < 2 and encoding.scheme == "per-tensor":
        peaks = peaks.max(keepdims=True)
    flagged = 2 * peaks < steps_of(encoding) * FLOOR_RANGE_SHARE
    original = subject.graph.tensor.get(tensor.original or "")
    if holds_real_values(tensor):
        flagged &= peaks > 0
    elif original and not peaks.all() and subject.has_values(original):
        low, high = extremes(original, encoding)
        flagged &= (low != 0) | (high != 0) if len(low) == len(peaks) else True
    return flagged


@for_each(_layer_weights)
def starved_channels(layer: Layer, subject: Subject) -> Judgement | None:
    encoding = layer.encoding
    if encoding.scheme != "per-tensor" or encoding.bits != 8 or is_float(encoding.dtype):
        return None
    tensor = subject.graph.tensor[layer.weight.tensor]
    peaks = peak_steps(tensor, encoding, output_axis(layer, subject.graph))
    is_live = peaks > 0
    original = subject.graph.tensor.get(tensor.original or "")
    if original and not is_live.all() and subject.has_values(original):
        low, high = extremes(original, encoding, output_axis(layer, subject.graph))
        is_live = (low != 0) | (high != 0)
    starved = is_live & (2 * peaks < steps_of(encoding) * STARVED_RANGE_SHARE)
    if starved.sum() <= is_live.sum() * STARVED_CHANNEL_SHARE:
        return None
    return "info", (
        f"Under 1/32 of the range is used{channels_text(starved)}. "
        "Larger channels set the one scale; quantize this weight per channel."
    )


@for_each(_layer_weights)
def channel_axis(layer: Layer, subject: Subject) -> Judgement | None:
    axis = layer.encoding.axis
    if axis is None or layer.encoding.scheme == "dynamic":
        return None
    if layer.is_grouped_transposed:
        return "info", (
            f"Scales follow axis {axis} of a grouped transposed convolution. No single axis holds "
            "its output channels; check which one the backend expects."
        )
    if axis == (expected := output_axis(layer, subject.graph)):
        return None
    return "warning", (
        f"Scales follow axis {axis}, but the output channels are on axis {expected}. "
        f"Integer kernels need one scale for each output; set ch_axis={expected}."
    )


def duplicate_weight(subject: Subject) -> Iterator[Verdict]:
    graph = subject.graph
    in_float: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for operand in (operand for op in subject.ops for operand in op.operands):
        tensor = graph.tensor[operand.tensor]
        is_matrix = tensor.role == "parameter" and len(tensor.shape or ()) > 1
        if is_matrix and operand.encoding is None and holds_real_values(tensor):
            in_float[tensor.shape][tensor.id] = tensor
    signs: dict[object, Array] = {}
    for tensor, encoding in subject.encodings:
        if not tensor.is_stored or not (twins := in_float.get(tensor.shape)):
            continue
        try:
            twin = twins.get(tensor.id)
            if twin is None:
                # Signs rule out nearly every pair at once; comparing each would be quadratic.
                if tensor.shape not in signs:
                    signs[tensor.shape] = np.array([_signs(t) for t in twins.values()])
                summary = summary_of(encoding)
                own = _signs(tensor, summary.zero_point_min, summary.zero_point_max)
                agree = (signs[tensor.shape] * own >= 0).all(axis=1) & own.any()
                likely = (t for t, agrees in zip(twins.values(), agree, strict=True) if agrees)
                numbers_of(encoding)
                twin = next((t for t in likely if is_quantized_from(tensor, t)), None)
        except CannotCheck:
            yield Verdict(tensor.id, None)
            continue
        if twin:
            message = (
                f"Also used in float, as {twin.name}. Both copies are stored; "
                "quantize every use of a tied weight."
            )
            yield Verdict(tensor.id, ("info", message))


def _signs(tensor: Tensor, zero_low: float = 0, zero_high: float = 0) -> Array:
    values = values_of(tensor)
    probes = widened(np.asarray(values.flat[sample_positions(values.size, _SIGN_PROBES)]))
    return np.asarray((probes > zero_high).astype(int) - (probes < zero_low))
