"""Rules about an encoding's own numbers."""

import math
from collections.abc import Iterator

import numpy as np

from torchgraphviz.checks.context import (
    Answer,
    Context,
    Encoded,
    Fault,
    channels_text,
    for_each,
    have_same_numbers,
    numbers_of,
    stored_encodings,
    summary_of,
)
from torchgraphviz.checks.weights import peak_steps
from torchgraphviz.ir import Array, Encoding, Tensor, element_count, is_float
from torchgraphviz.ir.dtypes import full_range, normal_range
from torchgraphviz.ir.families import ROUNDS
from torchgraphviz.ir.text import counted, encoding_text, number_text, shape_text

_FILLS_THE_RANGE = 16


@for_each(stored_encodings)
def invalid_scale(item: Encoded, context: Context) -> Fault | None:
    tensor, encoding = item
    summary = summary_of(encoding)
    tiny, huge = normal_range(encoding.scale_dtype)
    if tiny <= summary.scale_min and summary.scale_max <= huge:
        return None
    scales = numbers_of(encoding)[0]
    subnormal = (abs(scales) > 0) & (abs(scales) < tiny)
    broken = ~((abs(scales) >= tiny) & (abs(scales) <= huge))
    if encoding.scale_dtype == "float16":
        # Small weights ordinarily have such scales, and kernels widen them before use.
        broken &= ~subnormal
    if not broken.any():
        return _doubtful_scale(scales < 0, subnormal, encoding)
    where = channels_text(broken, encoding)
    if not scales[broken].any() and context.has_values(tensor):
        peaks = peak_steps(tensor, encoding)
        if not (peaks if len(scales) == 1 else peaks[broken]).any():
            return Fault(
                "warning",
                f"The scale is 0{where}, where every value is 0 too",
                "Backends that divide by it will fail; give the observer a positive eps.",
            )
    first = float(scales[broken][0])
    what = number_text(first)
    if first and math.isfinite(first):
        what += f", {'subnormal in' if abs(first) < tiny else 'beyond'} {encoding.scale_dtype}"
    kinds = {"0": scales == 0, "NaN": np.isnan(scales), "infinite": np.isinf(scales)}
    kinds["out of range"] = broken & np.isfinite(scales) & (scales != 0)
    if len(found := [name for name, places in kinds.items() if places.any()]) > 1:
        what = " and ".join(name + channels_text(kinds[name], encoding) for name in found)
        where = ""
    return Fault(
        "error",
        f"The scale is {what}{where}",
        "Values under it are lost; look for NaN, infinity or constants in the calibration data and "
        "weights, and check eps.",
    )


def _doubtful_scale(negative: Array, subnormal: Array, encoding: Encoding) -> Fault:
    if not negative.any():
        return Fault(
            "info",
            f"The scale is subnormal in float16{channels_text(subnormal, encoding)}",
            "It has fewer digits, and a device that flushes such numbers to zero loses the values.",
        )
    seen = f"The scale is negative{channels_text(negative, encoding)}"
    if encoding.scheme == "per-block" and (encoding.bits or 8) <= 4:
        return Fault("info", seen, "Some 4-bit formats mean this; check that the backend takes it.")
    return Fault("warning", seen, "Most backends reject that; negate the values instead.")


def inconsistent_encoding(context: Context) -> Iterator[Answer]:
    for part in (_unequal_pair, _contradiction, _integer_input):
        yield from part(context)


@for_each(lambda context: ((e.tensor.id, e) for e in context.encodings))
def _contradiction(item: Encoded, context: Context) -> Fault | None:
    if _lacks_channels(item, context):
        return None
    seen = _bad_range(item.encoding) or _bad_count(*item) or _bad_zero_point(item.encoding)
    advice = "Backends reject or misread this; check the quantization spec and later passes."
    return Fault("error", seen, advice) if seen else None


def _bad_range(encoding: Encoding) -> str | None:
    qmin = encoding.qmin
    qmax = encoding.qmax
    limits = full_range(encoding.dtype)
    if qmin is None or qmax is None:
        return None
    if qmin >= qmax:
        return f"The range {qmin}…{qmax} is empty"
    if limits and (qmin < limits[0] or qmax > limits[1]):
        return f"The range {qmin}…{qmax} does not fit {encoding.dtype}"
    return None


def _bad_count(tensor: Tensor, encoding: Encoding) -> str | None:
    shape, axis, block = tensor.shape, encoding.axis, encoding.block
    if encoding.summary is None or shape is None or encoding.scheme == "per-tensor":
        return None
    if axis is not None and not 0 <= axis < len(shape):
        return f"The shape {shape_text(shape)} has no axis {axis}"
    if block and len(block) != len(shape):
        return f"Blocks of {shape_text(block)} do not fit the shape {shape_text(shape)}"
    counts = encoding.block_counts(shape) if axis is None else shape[axis : axis + 1]
    if (needed := element_count(counts)) in (None, encoding.summary.count):
        return None
    parts = counted(needed or 0, "block" if axis is None else "channel")
    return f"It has {counted(encoding.summary.count, 'scale')} for {parts}"


def _bad_zero_point(encoding: Encoding) -> str | None:
    summary, qmin, qmax = encoding.summary, encoding.qmin, encoding.qmax
    if summary is None or qmin is None or qmax is None:
        return None
    if qmin <= summary.zero_point_min and summary.zero_point_max <= qmax:
        return None
    zero_points = numbers_of(encoding)[1].astype(float)
    if np.isfinite(zero_points).all() and (zero_points % 1).any():  # float offsets lie anywhere
        return None
    outside = ~((zero_points >= qmin) & (zero_points <= qmax))
    first = number_text(zero_points[outside][0])
    where = channels_text(outside, encoding)
    return f"The zero point {first} is outside {qmin}…{qmax}{where}"


def unequal_pairs(context: Context) -> Iterator[tuple[str, tuple[Encoding, Encoding]]]:
    """The encodings of each Q and the DQ that differs from it."""
    graph = context.graph
    operands = [operand for op in graph.ops for operand in op.operands if operand.mismatch]
    operands += [out.operand for out in graph.outputs if out.operand]
    for operand in operands:
        if operand.mismatch and operand.encoding:
            for source in graph.op[operand.mismatch].operands:
                if source.encoding:
                    yield source.tensor, (source.encoding, operand.encoding)


@for_each(unequal_pairs)
def _unequal_pair(pair: tuple[Encoding, Encoding], context: Context) -> Fault | None:
    written, read = pair
    forms = {(encoding.dtype, encoding.axis, encoding.block) for encoding in pair}
    if len(forms) == 1 and have_same_numbers(written, read):
        return None
    where = ""
    if len(forms) == 1:
        (scales, zeros), (read_scales, read_zeros) = numbers_of(written), numbers_of(read)
        if scales.shape == read_scales.shape == zeros.shape == read_zeros.shape:
            where = channels_text((scales != read_scales) | (zeros != read_zeros), read)
    return Fault(
        "error",
        f"Quantized as {encoding_text(written)} but dequantized as {encoding_text(read)}{where}",
        "The values come back wrong; look for a pass that changed one node of the pair.",
    )


def _integer_input(context: Context) -> Iterator[Answer]:
    graph = context.graph
    for op in graph.ops:
        if op.role != "folded" or op.family != "quantize" or not op.references():
            continue
        source = graph.tensor[op.references()[0][1]]
        if source.is_stored or source.dtype is None or is_float(source.dtype):
            continue
        fault = Fault(
            "error",
            f"A quantize reads {source.dtype} values",
            "It takes floats only, so the program fails or loses them; keep the quantizer from "
            "annotating integer tensors.",
        )
        yield Answer(context.graph.shown_source(source.id), fault)


def uncalibrated(context: Context) -> Iterator[Answer]:
    items = [item for _, item in stored_encodings(context)]
    yield from (
        Answer(tensor.id, None)
        for tensor, encoding in items
        if not (encoding.summary or encoding.saw_no_data)
    )
    found = [item for item in items if _is_default(item, context)]
    activations, defaults = (
        sum(not tensor.is_weight for tensor, _ in some) for some in (items, found)
    )
    is_general = defaults >= 2 and defaults > activations / 2
    advice = "Run real data through the prepared model before converting it."
    if is_general:
        advice = f"{defaults:,} of {activations:,} activations are uncalibrated. {advice}"
    for tensor, encoding in found:
        seen = "Its observer saw no data" if encoding.saw_no_data else "Scale 1 and zero point 0"
        if tensor.role == "input" and not encoding.saw_no_data:
            doubt = "That suits whole numbers such as pixels; otherwise, calibrate."
            yield Answer(tensor.id, Fault("info", seen, doubt))
        else:
            if not encoding.saw_no_data:
                seen += ", as an observer gives without data"
            is_sure = is_general or _lacks_channels(Encoded(tensor, encoding), context)
            yield Answer(tensor.id, Fault("error" if is_sure else "warning", seen, advice))


def _is_default(item: Encoded, context: Context) -> bool:
    tensor, encoding = item
    summary = encoding.summary
    # A scale of 1 is nothing unusual for a float dtype, or for the 32 bits of a bias.
    if summary is None or is_float(encoding.dtype) or (encoding.bits or 0) > 16:
        return encoding.saw_no_data
    if not summary.scale_min == summary.scale_max == 1:
        return False
    if summary.zero_point_min or summary.zero_point_max:
        return False
    if (seen := context.observed_range(tensor.id)) and encoding.qmax and encoding.qmin is not None:
        is_inside = encoding.qmin <= seen[0] and seen[1] <= encoding.qmax
        if is_inside and seen[1] - seen[0] >= (encoding.qmax - encoding.qmin) / _FILLS_THE_RANGE:
            return False
    op = context.graph.producer(tensor.id)
    if op and op.role == "layout" and op.operands:
        source = context.graph.tensor[op.operands[0].tensor]
        if source.dtype and not is_float(source.dtype) and not source.encodings:
            return False
    return op is None or op.family not in ROUNDS


def _lacks_channels(item: Encoded, context: Context) -> bool:
    """An observer that saw no data gives one scale, however many channels there are."""
    summary = item.encoding.summary
    is_single = summary is not None and summary.count == 1
    return is_single and _is_default(item, context) and _bad_count(*item) is not None


def unreadable(context: Context) -> Iterator[Answer]:
    answers = list(_unreadable(context))
    if not (answers and context.graph.parts):
        return iter(answers)
    # Integer kernels need only multipliers, so a healthy .pte may hold no inner scale.
    seen = f"The scales of {counted(len({id for id, _ in answers}), 'tensor')} are unreadable"
    advice = "The file does not hold them; check the program from before lowering."
    return iter([Answer("", Fault("info", seen, advice))])


@for_each(stored_encodings)
def _unreadable(item: Encoded, context: Context) -> Fault | None:
    if item.encoding.scheme != "unreadable" or item.encoding.saw_no_data:
        return None
    return Fault(
        "warning",
        "Its scale cannot be read",
        f"The reason: {item.encoding.note or 'unknown'}; check an earlier stage of the program, "
        "with real weights.",
    )


_FLOAT16_OVERFLOW = 65520


def dequantize_overflow(context: Context) -> Iterator[Answer]:
    """With one scale, torch casts the stored numbers to the output's dtype before scaling them."""
    graph = context.graph
    for op in graph.ops:
        if (
            op.family != "dequantize"
            or not op.results
            or graph.tensor[op.results[0]].dtype != "float16"
        ):
            continue
        tensor = graph.tensor[context.graph.shown_source(op.results[0])]
        highest = op.arguments.get("quant_max")
        casts_first = any(place.per in ("tensor", "block") for place in op.spec.scales)
        if tensor.is_stored and tensor.stats:
            highest = max(tensor.stats.high, -tensor.stats.low)
        if (
            casts_first
            and isinstance(highest, int | float)
            and _FLOAT16_OVERFLOW <= highest < math.inf
        ):
            seen = f"Its dequantize casts numbers up to {number_text(highest)} to float16"
            seen += ", where they become infinite"
            yield Answer(
                tensor.id, Fault("error", seen, "Dequantize to float32, or use a signed range.")
            )
