"""Rules about the integer arithmetic of a layer: input scale × weight scale, and what meets it."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.checks.layers import Layer, layers, output_axis
from torchgraphviz.analysis.checks.subject import (
    CannotCheck,
    Judgement,
    Subject,
    channels_text,
    for_each,
    numbers_of,
    single_scale,
    steps_of,
    summary_of,
)
from torchgraphviz.analysis.checks.usage import holds_real_values, values_of
from torchgraphviz.analysis.checks.weights import on_floor
from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import Array, is_float, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Operand
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import number_text

# A saturated bias lands within float32 rounding of 2^31, on either side.
BIAS_ERROR_STEPS, BIAS_WARNING_STEPS = 2**31 * (1 - 1e-6), 2**30
BIAS_SCALE_WARNING, BIAS_SCALE_ERROR = 1e-3, 2e-2
MULTIPLIER_LIMIT = 256


def _biased_layers(subject: Subject) -> Iterator[tuple[str, tuple[Layer, Operand]]]:
    return ((x.bias.tensor, (x, x.bias)) for x in layers(subject) if x.bias)


def _input_scale(layer: Layer, subject: Subject) -> float | None:
    """None unless the layer accumulates integers at a fixed scale for each channel."""
    if layer.encoding.scheme in ("per-block", "dynamic") or is_float(layer.encoding.dtype):
        return None
    return single_scale(subject.read_as(layer.input))


def _accumulator_scales(layer: Layer, input_scale: float, count: int, subject: Subject) -> Array:
    """One for each of `count` channels. NaN where the weight's scale is invalid."""
    scales = numbers_of(layer.encoding)[0].astype(float)
    if len(scales) > 1:
        if layer.encoding.axis != output_axis(layer, subject.graph) or count % len(scales):
            raise CannotCheck
        if len(scales) != count and not layer.is_grouped_transposed:
            raise CannotCheck
    return np.resize(np.where(scales > 0, scales * input_scale, np.nan), count)


def _real_bias(tensor: Tensor, encoding: Encoding | None) -> Array:
    values = widened(values_of(tensor)).astype(float).ravel()
    if holds_real_values(tensor):
        return values
    if encoding is None or not {len(x) for x in numbers_of(encoding)} <= {1, len(values)}:
        raise CannotCheck
    scales, zero_points = numbers_of(encoding)
    return np.asarray((values - zero_points) * scales)


@for_each(_biased_layers)
def bias_overflow(item: tuple[Layer, Operand], subject: Subject) -> Judgement | None:
    layer, bias = item
    tensor, input_scale = subject.graph.tensor[bias.tensor], _input_scale(layer, subject)
    if input_scale is None or (bias.encoding and (bias.encoding.bits or 0) > 32):
        return None
    real = _real_bias(tensor, bias.encoding)
    if len(real) == 1:
        real = np.resize(real, summary_of(layer.encoding).count)
    steps = abs(real) / _accumulator_scales(layer, input_scale, len(real), subject)
    overflows, is_near = steps >= BIAS_ERROR_STEPS, steps >= BIAS_WARNING_STEPS
    if not is_near.any():
        return None
    seen = "overflows int32" if overflows.any() else "takes over half of int32"
    where = channels_text(overflows if overflows.any() else is_near)
    is_damaged = overflows.any() and not holds_real_values(tensor)
    why = "Input scale × weight scale is too small for it"
    if is_damaged and _relu_hides(layer, tensor, real, overflows, subject):
        is_damaged, why = False, "It is negative there, so the ReLU hides it unless the sum wraps"
    return "error" if is_damaged else "warning", (
        f"The bias {seen}{where}. {why}; raise the weight observer's eps, or prune channels "
        "whose weights are near zero."
    )


def _relu_hides(layer: Layer, bias: Tensor, real: Array, flagged: Array, subject: Subject) -> bool:
    """Trained networks have dead channels: no weights to speak of, and a negative bias."""
    after = subject.graph.consumers(layer.op.results[0])
    if not after or not all(
        op.kind in ("relu", "relu6") or op.arguments.get("min_val") == 0 for op in after
    ):
        return False
    # Quantizing can wrap a positive bias round, so the float one has the last word on the sign.
    for tensor in subject.graph.tensors:
        is_original = tensor.id == bias.original or (tensor.is_unused and tensor.name == bias.name)
        if is_original and tensor.shape == bias.shape and subject.has_values(tensor):
            real = np.resize(_real_bias(tensor, None), len(real))
    return bool((real[flagged] < 0).all())


@for_each(_biased_layers)
def bias_scale(item: tuple[Layer, Operand], subject: Subject) -> Judgement | None:
    layer, bias = item
    tensor, encoding = subject.graph.tensor[bias.tensor], bias.encoding
    if encoding is None or encoding.scheme == "dynamic" or is_float(encoding.dtype):
        return None
    if (input_scale := _input_scale(layer, subject)) is None:
        return None
    scales = numbers_of(encoding)[0]
    count = max(len(scales), summary_of(layer.encoding).count)
    ratios = np.resize(scales, count) / _accumulator_scales(layer, input_scale, count, subject)
    errors = np.nan_to_num(abs(ratios - 1), nan=0)
    if errors.max() <= BIAS_SCALE_WARNING or _has_own_observer(layer, tensor, encoding, subject):
        return None
    if subject.has_values(tensor):
        matters = _real_bias(tensor, encoding) != 0
        errors = errors * (matters if len(matters) == count else matters.any())
    if errors.max() <= BIAS_SCALE_WARNING:
        return None
    ratio, where = ratios[errors.argmax()], channels_text(errors > BIAS_SCALE_WARNING)
    return "error" if errors.max() > BIAS_SCALE_ERROR else "warning", (
        f"The bias scale is {number_text(ratio)} times input scale × weight scale{where}. A "
        f"backend that adds it unscaled in {layer.op.name} gets it wrong by that factor; derive "
        "it again, with a separate bias for each op."
    )


def _has_own_observer(layer: Layer, tensor: Tensor, encoding: Encoding, subject: Subject) -> bool:
    """QNN observes a per-tensor bias like a weight, and rescales it on the device."""
    if encoding.scheme != "per-tensor":
        return False
    scales = numbers_of(encoding)[0]
    if layer.op.target.startswith("qnn.") or on_floor(scales).all():
        return True
    peak = abs(_real_bias(tensor, encoding)).max() if subject.has_values(tensor) else 0
    return bool(peak / scales[0] >= 0.49 * steps_of(encoding))


@for_each(lambda subject: ((layer.op.results[0], layer) for layer in layers(subject)))
def multiplier(layer: Layer, subject: Subject) -> Judgement | None:
    output = subject.written_as(layer.op.results[0], kinds.ACTIVATIONS | kinds.REARRANGING)
    input_scale = _input_scale(layer, subject)
    if input_scale is None or (output_scale := single_scale(output)) is None:
        return None
    largest = input_scale * summary_of(layer.encoding).scale_max / output_scale
    if not MULTIPLIER_LIMIT <= largest < np.inf:
        return None
    flagged = numbers_of(layer.encoding)[0].astype(float) * input_scale / output_scale
    backend = subject.graph.scope[layer.op.scope].backend or ""
    return "error" if "xnnpack" in backend.lower() else "warning", (
        f"Input scale × weight scale / output scale reaches {number_text(largest)}"
        f"{channels_text(flagged >= MULTIPLIER_LIMIT)}. XNNPACK refuses {MULTIPLIER_LIMIT} or "
        "more; the result was probably near constant in calibration, so use more varied data."
    )
