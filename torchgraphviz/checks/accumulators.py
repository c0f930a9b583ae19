"""Rules about the integer arithmetic of a layer: input scale × weight scale, and what meets it."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.layers import largest_multiplier
from torchgraphviz.checks.context import (
    CannotCheck,
    Context,
    Fault,
    Layer,
    channels_text,
    for_each,
    numbers_of,
    output_axis,
    single_scale,
    step_count,
    summary_of,
)
from torchgraphviz.checks.weights import on_floor, values_of
from torchgraphviz.dialects import backend_running
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.ir import Array, Encoding, Operand, Tensor, is_float, is_real, widened
from torchgraphviz.ir.families import ACTIVATIONS
from torchgraphviz.ir.flow import read_as, result_bounds, written_as
from torchgraphviz.ir.text import number_text
from torchgraphviz.ir.weights import FloatOriginals

# A saturated bias lands within float32 rounding of 2^31, on either side.
BIAS_ERROR_STEPS, BIAS_WARNING_STEPS = 2**31 * (1 - 1e-6), 2**30
BIAS_SCALE_WARNING, BIAS_SCALE_ERROR = 1e-3, 2e-2
MULTIPLIER_LIMIT = XNNPACK.largest_multiplier


def _biased_layers(context: Context) -> Iterator[tuple[str, tuple[Layer, Operand]]]:
    return ((x.bias.tensor, (x, x.bias)) for x in context.layers if x.bias)


def _input_scale(layer: Layer, context: Context) -> float | None:
    """None unless the layer accumulates integers at a fixed scale for each channel."""
    if layer.encoding.scheme in ("per-block", "dynamic") or is_float(layer.encoding.dtype):
        return None
    return single_scale(read_as(layer.input, context.graph))


def _accumulator_scales(layer: Layer, input_scale: float, count: int, context: Context) -> Array:
    """One for each of `count` channels. NaN where the weight's scale is invalid."""
    scales = numbers_of(layer.encoding)[0].astype(float)
    if len(scales) > 1:
        if layer.encoding.axis != output_axis(layer, context.graph) or count % len(scales):
            raise CannotCheck
        if len(scales) != count and not layer.is_grouped_transposed:
            raise CannotCheck
    found = np.where(scales > 0, scales * input_scale, np.nan)
    return found if len(found) == count else np.resize(found, count)


def _real_bias(tensor: Tensor, encoding: Encoding | None) -> Array:
    values = widened(values_of(tensor)).astype(float).ravel()
    if is_real(tensor.dtype):
        return values
    if encoding is None or not {len(x) for x in numbers_of(encoding)} <= {1, len(values)}:
        raise CannotCheck
    scales, zero_points = numbers_of(encoding)
    return np.asarray((values - zero_points) * scales)


@for_each(_biased_layers)
def bias_overflow(item: tuple[Layer, Operand], context: Context) -> Fault | None:
    layer, bias = item
    tensor = context.graph.tensor[bias.tensor]
    input_scale = _input_scale(layer, context)
    # Only a sum of 32 bits is small enough to overflow.
    if input_scale is None or (bias.encoding and (bias.encoding.bits or 0) > 32):
        return None
    real = _real_bias(tensor, bias.encoding)
    if len(real) == 1:
        real = np.resize(real, summary_of(layer.encoding).count)
    steps = abs(real) / _accumulator_scales(layer, input_scale, len(real), context)
    overflows, is_near = steps >= BIAS_ERROR_STEPS, steps >= BIAS_WARNING_STEPS
    if not is_near.any():
        return None
    seen = "overflows int32" if overflows.any() else "takes over half of int32"
    where = channels_text(overflows if overflows.any() else is_near)
    # A float bias may stay float, but XNNPACK rounds it to int32 as it compiles the delegate.
    is_rounded = not is_real(tensor.dtype) or backend_running(layer.op, context.graph).rounds_bias
    is_damaged = overflows.any() and is_rounded
    why = "Input scale × weight scale is too small for it"
    if is_damaged and _relu_hides(layer, tensor, real, overflows, context):
        is_damaged, why = False, "It is negative there, so the ReLU hides it unless the sum wraps"
    return Fault(
        "error" if is_damaged else "warning",
        f"The bias {seen}{where}",
        f"{why}; raise the weight observer's eps, or prune channels whose weights are near zero.",
    )


def _relu_hides(layer: Layer, bias: Tensor, real: Array, flagged: Array, context: Context) -> bool:
    """Trained networks have dead channels: no weights to speak of, and a negative bias."""
    after = context.graph.consumers(layer.op.results[0])
    if not after or not all(op.family in ACTIVATIONS and result_bounds(op)[0] == 0 for op in after):
        return False
    # Quantizing can wrap a positive bias round, so the float one has the last word on the sign.
    unused = FloatOriginals(tensor for tensor in context.graph.tensors if tensor.is_unused)
    if bias.encodings and (original := unused.of(bias)) and context.has_values(original):
        real = np.resize(_real_bias(original, None), len(real))
    return bool((real[flagged] < 0).all())


@for_each(_biased_layers)
def bias_scale(item: tuple[Layer, Operand], context: Context) -> Fault | None:
    layer, bias = item
    tensor, encoding = context.graph.tensor[bias.tensor], bias.encoding
    if encoding is None or encoding.scheme == "dynamic" or is_float(encoding.dtype):
        return None
    if (input_scale := _input_scale(layer, context)) is None:
        return None
    scales = numbers_of(encoding)[0]
    count = max(len(scales), summary_of(layer.encoding).count)
    ratios = np.resize(scales, count) / _accumulator_scales(layer, input_scale, count, context)
    errors = np.nan_to_num(abs(ratios - 1), nan=0)
    if errors.max() <= BIAS_SCALE_WARNING or _has_own_observer(layer, tensor, encoding, context):
        return None
    if context.has_values(tensor):
        matters = _real_bias(tensor, encoding) != 0
        errors = errors * (matters if len(matters) == count else matters.any())
    if errors.max() <= BIAS_SCALE_WARNING:
        return None
    ratio = ratios[errors.argmax()]
    where = channels_text(errors > BIAS_SCALE_WARNING)
    return Fault(
        "error" if errors.max() > BIAS_SCALE_ERROR else "warning",
        f"The bias scale is {number_text(ratio)} times input scale × weight scale{where}",
        f"A backend that adds it unscaled in {layer.op.name} gets it wrong by that factor; derive "
        "it again, with a separate bias for each op.",
    )


def _has_own_observer(layer: Layer, tensor: Tensor, encoding: Encoding, context: Context) -> bool:
    """QNN observes a per-tensor bias like a weight, and rescales it on the device."""
    if encoding.scheme != "per-tensor":
        return False
    scales = numbers_of(encoding)[0]
    if layer.op.spec.rescales_bias or on_floor(scales).all():
        return True
    peak = abs(_real_bias(tensor, encoding)).max() if context.has_values(tensor) else 0
    return bool(peak / scales[0] >= 0.49 * step_count(encoding))


@for_each(lambda context: ((layer.op.results[0], layer) for layer in context.layers))
def multiplier(layer: Layer, context: Context) -> Fault | None:
    output = written_as(layer.op, context.graph)
    input_scale = _input_scale(layer, context)
    if input_scale is None or (output_scale := single_scale(output)) is None:
        return None
    largest = largest_multiplier(read_as(layer.input, context.graph), layer.encoding, output)
    if largest is None:
        raise CannotCheck
    if not MULTIPLIER_LIMIT <= largest < np.inf:
        return None
    flagged = numbers_of(layer.encoding)[0].astype(float) * input_scale / output_scale
    refusal = f"XNNPACK refuses {MULTIPLIER_LIMIT} or more"
    if may_be_qualcomms(output):
        refusal = f"One step of the sum is then {MULTIPLIER_LIMIT} or more of the result"
    return Fault(
        "error"
        if largest >= backend_running(layer.op, context.graph).largest_multiplier
        else "warning",
        f"Input scale × weight scale / output scale reaches {number_text(largest)}"
        f"{channels_text(flagged >= MULTIPLIER_LIMIT)}",
        f"{refusal}; the result was probably near constant in calibration, so use more varied "
        "data.",
    )
