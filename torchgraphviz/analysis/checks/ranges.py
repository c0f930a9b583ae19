"""Rules about the range that an activation's encoding covers."""

from collections.abc import Iterator

from torchgraphviz.analysis.checks.parameters import unequal_pairs
from torchgraphviz.analysis.checks.subject import (
    KEEPS_VALUES,
    CannotCheck,
    Encoded,
    Judgement,
    Subject,
    Verdict,
    for_each,
    have_same_numbers,
    ops_of,
    real_range,
    single_scale,
    steps_of,
    stored_encodings,
)
from torchgraphviz.ir import kinds
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.text import encoding_text, number_text, range_text

BLOWN_RANGE = 1e8
COARSE_LOGITS_8_BIT, COARSE_LOGITS_16_BIT = 2.0, 0.25
DROWNED_WARNING_LEVELS, DROWNED_ERROR_LEVELS = 16, 2
BOUNDED_SHARE = 1 / 8
CLIPPED_SHARE = 0.01

NATURAL_RANGES = {
    **dict.fromkeys(kinds.SOFTMAXES | {"sigmoid", "hardsigmoid"}, (0.0, 1.0)),
    "tanh": (-1.0, 1.0),
}
_NEVER_WIDENS = KEEPS_VALUES | {"relu", "mean", "avg_pool2d", "adaptive_avg_pool2d"}
_NEVER_WIDENS |= {"upsample_nearest2d", "upsample_bilinear2d", "convert"}


def range_blown(subject: Subject) -> Iterator[Verdict]:
    yield from _huge_range(subject)
    yield from _coarse_logits(subject)


@for_each(lambda subject: (x for x in stored_encodings(subject) if not x[1].tensor.is_stored))
def _huge_range(item: Encoded, subject: Subject) -> Judgement | None:
    tensor, encoding = item
    if (encoding.bits or 0) > 16:
        return None
    low, high = real_range(encoding)
    if not BLOWN_RANGE <= max(-low, high) < float("inf"):
        return None
    seen = subject.observed_range(tensor.id)
    measured = f", and the data spans {range_text(*seen)}" if seen else ""
    return "error", (
        f"The range is {range_text(low, high)}{measured}. Ordinary values all round to one level; "
        "if a mask such as finfo.min was observed, use a small one like -100 or keep it in float."
    )


def _softmax_inputs(subject: Subject) -> Iterator[tuple[str, Encoding]]:
    for op in subject.ops:
        if op.kind in kinds.SOFTMAXES and op.operands:
            for operand in subject.upstream(op.operands[0], KEEPS_VALUES):
                if operand.encoding:
                    yield operand.tensor, operand.encoding
                    break


@for_each(_softmax_inputs)
def _coarse_logits(encoding: Encoding, subject: Subject) -> Judgement | None:
    scale = single_scale(encoding)
    limit = COARSE_LOGITS_8_BIT if (encoding.bits or 8) <= 8 else COARSE_LOGITS_16_BIT
    if scale is None or scale < limit:
        return None
    return "warning", (
        f"A softmax reads it in steps of {number_text(scale)}. That is too coarse to keep the "
        "probabilities; use a smaller mask value, more bits, or float."
    )


@for_each(ops_of(kinds.CONCATS))
def concat_drowned(op: Op, subject: Subject) -> Judgement | None:
    output = subject.written_as(op.results[0], kinds.REARRANGING)
    if output is None or (scale := single_scale(output)) is None:
        return None
    inputs = [o for o in op.operands if not subject.graph.tensor[o.tensor].is_static]
    spans = {operand.tensor: _own_span(operand, output, subject) for operand in inputs}
    span, id = min(((s, id) for id, s in spans.items() if s), default=(float("inf"), ""))
    if (levels := span / scale) >= DROWNED_WARNING_LEVELS:
        if len(spans) > 1 and None in spans.values():
            raise CannotCheck
        return None
    return "error" if levels < DROWNED_ERROR_LEVELS else "warning", (
        f"Input {subject.graph.tensor[id].name} gets {levels:.2g} levels of the result. It spans "
        f"{number_text(span)} and the shared scale is {number_text(scale)}; bring the inputs to "
        "similar ranges, or keep them apart."
    )


def _own_span(operand: Operand, shared: Encoding, subject: Subject) -> float | None:
    """The width of an input's values, by the best evidence other than the shared encoding."""
    if seen := subject.observed_range(operand.tensor):
        return seen[1] - seen[0]
    ranges = []
    for source in subject.upstream(operand, _NEVER_WIDENS):
        if (op := subject.graph.producer(source.tensor)) and op.kind in NATURAL_RANGES:
            ranges.append(NATURAL_RANGES[op.kind])
        encodings = subject.graph.tensor[source.tensor].encodings
        ranges += [real_range(e) for e in encodings if e != shared and single_scale(e)]
    return min((high - low for low, high in ranges), default=None)


@for_each(ops_of(NATURAL_RANGES))
def bounded_range(op: Op, subject: Subject) -> Judgement | None:
    encoding = subject.written_as(op.results[0], KEEPS_VALUES)
    if encoding is None or (scale := single_scale(encoding)) is None:
        return None
    (low, high), (lowest, highest) = real_range(encoding), NATURAL_RANGES[op.kind]
    levels, steps = max(min(high, highest) - max(low, lowest), 0) / scale, steps_of(encoding)
    if levels >= steps * BOUNDED_SHARE:
        return None
    return "warning", (
        f"Only {levels:,.0f} of {steps + 1:,} levels lie in {range_text(lowest, highest)}. "
        f"{op.title} gives nothing outside it; give its result an observer of its own, "
        "or fixed parameters."
    )


def moved_encoding(subject: Subject) -> Iterator[Verdict]:
    yield from _changed_by_move(subject)
    misread = {(id, read) for id, (_, read) in unequal_pairs(subject)}
    for tensor in subject.graph.tensors:
        if len(tensor.encodings) > 1 and not tensor.is_weight:
            own = [e for e in tensor.encodings if (tensor.id, e) not in misread]
            own = [e for e in own if e.scheme == "per-tensor"]
            if len(own) > 1:
                yield Verdict(tensor.id, _requantized(*own[:2]))
    for op in subject.ops:
        if op.kind == "convert" and op.operands and (before := op.operands[0].encoding):
            for after in subject.graph.tensor[op.results[0]].encodings[:1]:
                yield Verdict(op.results[0], _requantized(before, after))


def _requantized(before: Encoding, after: Encoding) -> Judgement:
    return "info", (
        f"Requantized from {encoding_text(before)} to {encoding_text(after)}. "
        "That costs a step at run time; share one observer unless the change is meant."
    )


@for_each(ops_of(kinds.MOVES))
def _changed_by_move(op: Op, subject: Subject) -> Judgement | None:
    results = [subject.graph.tensor[id].encodings for id in op.results]
    afters = [found[0] for found in results if found and single_scale(found[0])]
    if not afters:
        return None
    for operand in op.operands if op.kind in kinds.CONCATS else op.operands[:1]:
        before = subject.read_as(operand)
        if before is None or single_scale(before) is None:
            continue
        for after in afters:
            if not have_same_numbers(before, after):
                return "warning", (
                    f"{op.title} changes {encoding_text(before)} to {encoding_text(after)}. "
                    "It only moves values, so a backend may round twice, refuse it or ignore the "
                    "change; share the observer across it."
                )
    return None


def clipping(subject: Subject) -> Iterator[Verdict]:
    measurement = subject.measurement
    for seen in measurement.tensors if measurement else ():
        if (seen.clipped_share or 0) <= CLIPPED_SHARE or seen.id not in subject.graph.tensor:
            continue
        text = f"{seen.clipped_share:.1%} of its values lie outside the range"
        if subject.graph.tensor[seen.id].is_weight:
            judgement: Judgement = "warning", f"{text}. They saturate; widen the weight's range."
        elif measurement and measurement.is_random:
            judgement = "info", f"{text}, on random data. Measure real inputs to see if it matters."
        else:
            ends = subject.observed_range(seen.id)
            reach = f"The data spans {range_text(*ends)}" if ends else "They saturate"
            judgement = "warning", f"{text}. {reach}; calibrate on inputs like these."
        yield Verdict(seen.id, judgement)
