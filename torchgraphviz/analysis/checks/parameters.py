"""Rules about an encoding's own numbers."""

import math
import re
from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.checks.subject import (
    Encoded,
    Judgement,
    Subject,
    Verdict,
    channels_text,
    for_each,
    have_same_numbers,
    numbers_of,
    stored_encodings,
    summary_of,
)
from torchgraphviz.analysis.checks.usage import peak_steps
from torchgraphviz.ir.dtypes import full_range, is_float
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import counted, encoding_text, number_text, shape_text

_FLOAT32_LIMITS = (2.0**-126, 3.4028235e38)
_NORMAL_LIMITS = {"float16": (2.0**-14, 65504.0), "float64": (2.0**-1022, 1.7976931348623157e308)}
_QUANTIZE = re.compile(r"\._?quantize_(per_|affine)")
_GIVES_WHOLE_NUMBERS = frozenset({"floor", "ceil", "round", "trunc", "sign", "floor_divide"})
_FILLS_THE_RANGE = 16


@for_each(stored_encodings)
def invalid_scale(item: Encoded, subject: Subject) -> Judgement | None:
    tensor, encoding = item
    summary = summary_of(encoding)
    tiny, huge = _NORMAL_LIMITS.get(encoding.scale_dtype, _FLOAT32_LIMITS)
    if tiny <= summary.scale_min and summary.scale_max <= huge:
        return None
    scales = numbers_of(encoding)[0]
    broken = ~((abs(scales) >= tiny) & (abs(scales) <= huge))
    if not broken.any():
        seen = f"The scale is negative{channels_text(scales < 0, encoding)}."
        if encoding.scheme == "per-block" and (encoding.bits or 8) <= 4:
            return "info", f"{seen} Some 4-bit formats mean this; check that the backend takes it."
        return "warning", f"{seen} Most backends reject that; negate the values instead."
    if not scales[broken].any() and subject.has_values(tensor):
        peaks = peak_steps(tensor, encoding)
        if not (peaks if len(scales) == 1 else peaks[broken]).any():
            return "warning", (
                f"The scale is 0{channels_text(broken, encoding)}, where every value is 0 too. "
                "Backends that divide by it will fail; give the observer a positive eps."
            )
    first = float(scales[broken][0])
    what = number_text(first)
    if first and math.isfinite(first):
        what += f", {'subnormal in' if abs(first) < tiny else 'beyond'} {encoding.scale_dtype}"
    return "error", (
        f"The scale is {what}{channels_text(broken, encoding)}. Values under it are lost; look "
        "for NaN, infinity or constants in the calibration data and weights, and check eps."
    )


def inconsistent_encoding(subject: Subject) -> Iterator[Verdict]:
    for part in (_unequal_pair, _contradiction, _integer_input):
        yield from part(subject)


@for_each(lambda subject: ((e.tensor.id, e) for e in subject.encodings))
def _contradiction(item: Encoded, subject: Subject) -> Judgement | None:
    seen = _bad_range(item.encoding) or _bad_count(*item) or _bad_zero_point(item.encoding)
    advice = "Backends reject or misread this; check the quantization spec and later passes."
    return ("error", f"{seen}. {advice}") if seen else None


def _bad_range(encoding: Encoding) -> str | None:
    qmin, qmax, limits = encoding.qmin, encoding.qmax, full_range(encoding.dtype)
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
    count, needed = encoding.summary.count, None
    if axis is not None:
        if not 0 <= axis < len(shape):
            return f"The shape {shape_text(shape)} has no axis {axis}"
        needed = shape[axis]
    elif block and all(isinstance(size, int) and size > 0 for size in (*shape, *block)):
        if len(block) != len(shape):
            return f"Blocks of {shape_text(block)} do not fit the shape {shape_text(shape)}"
        needed = math.prod(-(-int(n) // int(b)) for n, b in zip(shape, block, strict=True))
    if isinstance(needed, int) and needed != count:
        parts = counted(needed, "block" if axis is None else "channel")
        return f"It has {counted(count, 'scale')} for {parts}"
    return None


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
    first, where = number_text(zero_points[outside][0]), channels_text(outside, encoding)
    return f"The zero point {first} is outside {qmin}…{qmax}{where}"


def unequal_pairs(subject: Subject) -> Iterator[tuple[str, tuple[Encoding, Encoding]]]:
    """The encodings of each Q and the DQ that differs from it."""
    graph = subject.graph
    operands = [operand for op in graph.ops for operand in op.operands if operand.mismatch]
    operands += [out.operand for out in graph.outputs if out.operand]
    for operand in operands:
        if operand.mismatch and operand.encoding:
            for source in graph.op[operand.mismatch].operands:
                if source.encoding:
                    yield source.tensor, (source.encoding, operand.encoding)


@for_each(unequal_pairs)
def _unequal_pair(pair: tuple[Encoding, Encoding], subject: Subject) -> Judgement | None:
    written, read = pair
    forms = {(e.dtype, e.axis, e.block) for e in pair}
    if len(forms) == 1 and have_same_numbers(written, read):
        return None
    where = ""
    if len(forms) == 1:
        (scales, zeros), (read_scales, read_zeros) = numbers_of(written), numbers_of(read)
        if scales.shape == read_scales.shape == zeros.shape == read_zeros.shape:
            where = channels_text((scales != read_scales) | (zeros != read_zeros), read)
    return "error", (
        f"Quantized as {encoding_text(written)} but dequantized as {encoding_text(read)}{where}. "
        "The values come back wrong; look for a pass that changed one node of the pair."
    )


def _integer_input(subject: Subject) -> Iterator[Verdict]:
    graph = subject.graph
    for op in graph.ops:
        if op.role != "folded" or not _QUANTIZE.search(op.kind) or not op.references():
            continue
        source = graph.tensor[op.references()[0][1]]
        if source.is_stored or source.dtype is None or is_float(source.dtype):
            continue
        message = (
            f"A quantize reads {source.dtype} values. It takes floats only, so the program fails "
            "or loses them; keep the quantizer from annotating integer tensors."
        )
        while source.is_folded and (before := graph.producer(source.id)) and before.references():
            source = graph.tensor[before.references()[0][1]]
        yield Verdict(source.id, ("error", message))


def uncalibrated(subject: Subject) -> Iterator[Verdict]:
    items = [item for _, item in stored_encodings(subject)]
    yield from (Verdict(t.id, None) for t, e in items if not (e.summary or e.saw_no_data))
    found = [item for item in items if _is_default(item, subject)]
    activations, defaults = (sum(not t.is_weight for t, _ in some) for some in (items, found))
    is_general = defaults >= 2 and defaults > activations / 2
    advice = "Run real data through the prepared model before converting it."
    if is_general:
        advice = f"{defaults:,} of {activations:,} activations are uncalibrated. {advice}"
    for tensor, encoding in found:
        seen = "Its observer saw no data" if encoding.saw_no_data else "Scale 1 and zero point 0"
        if tensor.role == "input" and not encoding.saw_no_data:
            message = f"{seen}. That suits whole numbers such as pixels; otherwise, calibrate."
            yield Verdict(tensor.id, ("info", message))
        else:
            seen += "" if encoding.saw_no_data else ", as an observer gives without data"
            yield Verdict(tensor.id, ("error" if is_general else "warning", f"{seen}. {advice}"))


def _is_default(item: Encoded, subject: Subject) -> bool:
    tensor, encoding = item
    summary = encoding.summary
    if summary is None or is_float(encoding.dtype) or (encoding.bits or 0) > 16:
        return encoding.saw_no_data
    if not summary.scale_min == summary.scale_max == 1:
        return False
    if summary.zero_point_min or summary.zero_point_max:
        return False
    if (seen := subject.observed_range(tensor.id)) and encoding.qmax and encoding.qmin is not None:
        is_inside = encoding.qmin <= seen[0] and seen[1] <= encoding.qmax
        if is_inside and seen[1] - seen[0] >= (encoding.qmax - encoding.qmin) / _FILLS_THE_RANGE:
            return False
    op = subject.graph.producer(tensor.id)
    if op and op.role == "layout" and op.operands:
        source = subject.graph.tensor[op.operands[0].tensor]
        if source.dtype and not is_float(source.dtype) and not source.encodings:
            return False
    return op is None or op.kind not in _GIVES_WHOLE_NUMBERS


@for_each(stored_encodings)
def unreadable(item: Encoded, subject: Subject) -> Judgement | None:
    if item.encoding.scheme != "unreadable" or item.encoding.saw_no_data:
        return None
    return "warning", (
        f"Its scale cannot be read. The reason: {item.encoding.note or 'unknown'}; "
        "check an earlier stage of the program, with real weights."
    )
