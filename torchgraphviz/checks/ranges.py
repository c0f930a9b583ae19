"""Rules about the range that an activation's encoding covers."""

from collections import defaultdict
from collections.abc import Iterator

from torchgraphviz.checks.context import (
    Answer,
    CannotCheck,
    Context,
    Encoded,
    Fault,
    for_each,
    have_same_numbers,
    numbers_of,
    ops_of,
    real_range,
    single_scale,
    step_count,
    stored_encodings,
)
from torchgraphviz.checks.parameters import unequal_pairs
from torchgraphviz.checks.weights import on_floor
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.ir import Encoding, Op, Operand
from torchgraphviz.ir.families import KEEPS_VALUES, MOVES, NEVER_WIDENS, SQUASHING
from torchgraphviz.ir.flow import read_as, result_bounds, upstream, written_as
from torchgraphviz.ir.text import counted, encoding_text, number_text, range_text

BLOWN_RANGE = 1e8
COARSE_LOGITS_8_BIT, COARSE_LOGITS_16_BIT = 2.0, 0.25
DROWNED_WARNING_LEVELS, DROWNED_ERROR_LEVELS = 16, 2
BOUNDED_SHARE = 1 / 8
_COSTS_A_STEP = "That costs a step at run time; share one observer unless the change is meant."


def range_blown(context: Context) -> Iterator[Answer]:
    yield from _huge_range(context)
    yield from _coarse_logits(context)


@for_each(lambda context: (x for x in stored_encodings(context) if not x[1].tensor.is_stored))
def _huge_range(item: Encoded, context: Context) -> Fault | None:
    tensor, encoding = item
    if (encoding.bits or 0) > 16:
        return None  # An accumulator's range is huge by design.
    low, high = real_range(encoding)
    if not BLOWN_RANGE <= max(-low, high) < float("inf"):
        return None
    seen = context.observed_range(tensor.id)
    measured = f", and the data spans {range_text(*seen)}" if seen else ""
    return Fault(
        "error",
        f"The range is {range_text(low, high)}{measured}",
        "Ordinary values all round to one level; if a mask such as finfo.min was observed, use a "
        "small one like -100 or keep it in float.",
    )


def _softmax_inputs(context: Context) -> Iterator[tuple[str, Encoded]]:
    for op in context.ops:
        if op.family == "softmax" and op.operands:
            for operand in upstream(op.operands[0], context.graph, KEEPS_VALUES):
                if operand.encoding:
                    yield (
                        operand.tensor,
                        Encoded(context.graph.tensor[operand.tensor], operand.encoding),
                    )
                    break


@for_each(_softmax_inputs)
def _coarse_logits(item: Encoded, context: Context) -> Fault | None:
    scale = single_scale(item.encoding)
    limit = COARSE_LOGITS_8_BIT if (item.encoding.bits or 8) <= 8 else COARSE_LOGITS_16_BIT
    if scale is None or scale < limit:
        return None
    cure = "use more bits, or float"
    if item.tensor.id in context.maskable:
        cure = "use a smaller mask value, more bits, or float"
    seen = f"A softmax reads it in steps of {number_text(scale)}"
    return Fault("warning", seen, f"That is too coarse to keep the probabilities; {cure}.")


@for_each(ops_of("concat"))
def concat_drowned(op: Op, context: Context) -> Fault | None:
    output = written_as(op, context.graph)
    if output is None or (scale := single_scale(output)) is None:
        return None
    inputs = [
        operand for operand in op.operands if not context.graph.tensor[operand.tensor].is_static
    ]
    spans = {operand.tensor: _own_span(operand, output, context) for operand in inputs}
    span, id = min(((s, id) for id, s in spans.items() if s), default=(float("inf"), ""))
    if (levels := span / scale) >= DROWNED_WARNING_LEVELS:
        if None in spans.values() and sum(span != 0 for span in spans.values()) > 1:
            raise CannotCheck
        return None
    return Fault(
        "error" if levels < DROWNED_ERROR_LEVELS else "warning",
        f"Input {context.graph.tensor[id].name} gets {levels:.2g} levels of the result",
        f"It spans {number_text(span)} and the shared scale is {number_text(scale)}; bring the "
        "inputs to similar ranges, or keep them apart.",
    )


def _own_span(operand: Operand, shared: Encoding, context: Context) -> float | None:
    """The width of an input's values, by the best evidence other than the shared encoding."""
    if seen := context.observed_range(operand.tensor):
        return seen[1] - seen[0]
    ranges = []
    for source in upstream(operand, context.graph, NEVER_WIDENS):
        if (op := context.graph.producer(source.tensor)) and op.family in SQUASHING:
            ranges.append(result_bounds(op))
        for own in context.graph.tensor[source.tensor].encodings:
            if own != shared and single_scale(own):
                # An observer that saw only zeros gives its floor, which is no evidence of a range.
                ranges.append((0, 0) if on_floor(numbers_of(own)[0]).all() else real_range(own))
    return min((high - low for low, high in ranges), default=None)


@for_each(ops_of(*SQUASHING))
def bounded_range(op: Op, context: Context) -> Fault | None:
    encoding = written_as(op, context.graph, also=KEEPS_VALUES)
    if encoding is None or (scale := single_scale(encoding)) is None:
        return None
    (low, high), (lowest, highest) = real_range(encoding), result_bounds(op)
    levels = max(min(high, highest) - max(low, lowest), 0) / scale
    steps = step_count(encoding)
    if levels >= steps * BOUNDED_SHARE:
        return None
    return Fault(
        "warning",
        f"Only {levels:,.0f} of {steps + 1:,} levels lie in {range_text(lowest, highest)}",
        f"{op.title} gives nothing outside it; give its result an observer of its own, or fixed "
        "parameters.",
    )


def moved_encoding(context: Context) -> Iterator[Answer]:
    """Stock recipes requantize in every block, so one info stands for all of a kind."""
    harmless: dict[str, list[Answer]] = defaultdict(list)
    for answer in (*_changed_by_move(context), *_requantizations(context)):
        if answer.fault and answer.fault.severity == "info":
            harmless[answer.fault.seen.partition(" ")[0]].append(answer)
        else:
            yield answer
    for (id, fault), *others in harmless.values():
        if fault and others:
            fault = fault._replace(
                seen=f"{fault.seen}, as in {counted(len(others), 'other place')}"
            )
        yield Answer(id, fault)


def _requantizations(context: Context) -> Iterator[Answer]:
    misread = {(id, read) for id, (_, read) in unequal_pairs(context)}
    for tensor in context.graph.tensors:
        if len(tensor.encodings) > 1 and not tensor.is_weight:
            own = [
                encoding for encoding in tensor.encodings if (tensor.id, encoding) not in misread
            ]
            own = [encoding for encoding in own if encoding.scheme == "per-tensor"]
            if len(own) > 1:
                yield Answer(tensor.id, _requantized(*own[:2]))
    for op in context.ops:
        if op.family == "requantize" and op.operands and (before := op.operands[0].encoding):
            for after in context.graph.tensor[op.results[0]].encodings[:1]:
                # Into and out of an accumulator is how integer kernels work.
                if max(before.bits or 32, after.bits or 32) <= 16:
                    yield Answer(op.results[0], _requantized(before, after))


def _requantized(before: Encoding, after: Encoding) -> Fault:
    seen = f"Requantized from {encoding_text(before)} to {encoding_text(after)}"
    return Fault("info", seen, _COSTS_A_STEP)


def _moved_results(context: Context) -> Iterator[tuple[str, tuple[Op, Encoding]]]:
    for op in context.ops:
        if op.family not in MOVES:
            continue
        for id in op.results:
            for encoding in context.graph.tensor[id].encodings[:1]:
                yield id, (op, encoding)


@for_each(_moved_results)
def _changed_by_move(item: tuple[Op, Encoding], context: Context) -> Fault | None:
    op, after = item
    if single_scale(after) is None:
        return None
    for operand in op.operands if op.family == "concat" else op.operands[:1]:
        before = read_as(operand, context.graph)
        # An observer that saw only zeros gives its floor, and zero is exact at any scale.
        if not (before and single_scale(before)) or on_floor(numbers_of(before)[0]).all():
            continue
        if have_same_numbers(before, after):
            continue
        seen = f"{op.title} changes {encoding_text(before)} to {encoding_text(after)}"
        # Qualcomm's HTP requantizes in any op, and XNNPACK leaves a pad or a slice in float.
        if op.family not in XNNPACK.keeps_encoding or may_be_qualcomms(after):
            return Fault("info", seen, _COSTS_A_STEP)
        advice = (
            "It only moves values, so a backend may round twice, refuse it or ignore the change; "
            "share the observer across it."
        )
        return Fault("warning", seen, advice)
    return None
