"""Turns two measurements into a verdict, or into the reason why there is none.

Closeness to a reference ranks two programs only if both are that reference, quantized. Anything
else, such as a retraining, can be ranked by labels alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchgraphviz.ir import Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.results.difference import Difference
from torchgraphviz.results.measurement import (
    ACCURACY,
    LABELS,
    Measurement,
    OutputMetric,
    decibels_text,
)
from torchgraphviz.results.verdict import FLOAT_ROUNDING_DB, MetricChange, Verdict

SLIGHT_ROUNDING_DB = 30.0
"""Half precision, or a bias that is rounded anew, leaves one function at least this close."""
_NOTABLE_LOSS_DB = 1.0
_CLEAR_LOSS_DB = 3.0
"""Twice the noise, which is more than retraining alone brings about."""
_RETRAINED = "The two float models differ, as after retraining"
_ADD_LABELS = f"To rank them, add the array `{LABELS}` to the inputs."


@dataclass(frozen=True)
class RunResults:
    """What the runs showed. A side that cannot be run has no measurement."""

    old: Measurement | None
    new: Measurement | None
    doubts: tuple[str, str] = ("", "")
    """For each side, why it is not known to be its reference's function, as half a sentence."""
    sameness_db: float | None = None
    """How close the two are without quantization, where no one reference stands for both."""
    reference_count: int = 0
    """How many the caller gave."""
    unused_labels: str = ""
    """A sentence on why they were not used."""


def verdict_of(difference: Difference, results: RunResults, chosen: str | None) -> Verdict:
    """`chosen` is the name of the metric that the caller wants to decide."""
    old, new = results.old, results.new
    known = new or old
    assert known is not None
    metrics = _paired_metrics(results)
    has_accuracy = any(m.known.name == ACCURACY and m.old and m.new for m in metrics)
    obstacle = _obstacle(difference, results, metrics)
    remarks = [results.unused_labels]
    if not obstacle and _has_two_functions(difference, results) and chosen in (None, ACCURACY):
        metrics = [m if not has_accuracy and _is_clear_loss(m) else _unranked(m) for m in metrics]
        if has_accuracy:
            remarks.append(f"{_RETRAINED}, so only accuracy ranks them.")
        elif any(metric.is_ranked for metric in metrics):
            remarks.append(f"{_RETRAINED}, and quantizing loses far more of the new one.")
        else:
            obstacle = (
                f"{_RETRAINED}, so these figures say only what quantizing loses. {_ADD_LABELS}"
            )
    if obstacle:
        metrics = [_unranked(metric) for metric in metrics]
    chosen = chosen or (ACCURACY if has_accuracy else None)
    is_ranked = any(metric.is_ranked and metric.known.name != ACCURACY for metric in metrics)
    return Verdict(
        metrics=tuple(metrics),
        basis=_basis(known, results, metrics),
        chosen=chosen,
        obstacle="" if has_accuracy and chosen == ACCURACY else obstacle,
        largest_loss=_largest_loss(difference, old, new) if old and new and is_ranked else "",
        remarks=tuple(filter(None, remarks)),
    )


def computes_in_half(*graphs: Graph) -> bool:
    tensors = (t for graph in graphs for t in graph.tensors if not (t.is_folded or t.is_stored))
    return any(tensor.dtype in ("float16", "bfloat16") for tensor in tensors)


def _paired_metrics(results: RunResults) -> list[MetricChange]:
    """A side's distance from another model than its own means nothing, and is left out."""
    before, after = (
        {
            (metric.name, metric.output): metric
            for metric in (measurement.metrics if measurement else ())
            if metric.name == ACCURACY or not doubt
        }
        for measurement, doubt in zip((results.old, results.new), results.doubts, strict=True)
    )
    if before and after and before.keys().isdisjoint(after):
        # The outputs were renamed, so each metric's worst output stands for them all.
        before, after = _worst_of_each(before), _worst_of_each(after)
    return [MetricChange(before.get(key), after.get(key)) for key in after | before]


def _worst_of_each(
    metrics: dict[tuple[str, str], OutputMetric],
) -> dict[tuple[str, str], OutputMetric]:
    worst: dict[tuple[str, str], OutputMetric] = {}
    for metric in metrics.values():
        worst.setdefault((metric.name, ""), metric)
    return worst


def _unranked(metric: MetricChange) -> MetricChange:
    """Accuracy needs no reference, and so always counts."""
    return replace(metric, is_ranked=metric.known.name == ACCURACY)


def _is_clear_loss(metric: MetricChange) -> bool:
    if metric.known.name != "sqnr" or metric.old is None or metric.new is None:
        return False
    return metric.new.goodness < min(metric.old.goodness, FLOAT_ROUNDING_DB) - _CLEAR_LOSS_DB


def _has_two_functions(difference: Difference, results: RunResults) -> bool:
    """Whether each side has a reference of its own, and the two differ."""
    if results.reference_count < 2 or results.sameness_db is None:
        return False
    is_half = computes_in_half(difference.old, difference.new)
    return results.sameness_db < (SLIGHT_ROUNDING_DB if is_half else FLOAT_ROUNDING_DB)


def _basis(known: Measurement, results: RunResults, metrics: Sequence[MetricChange]) -> str:
    baselines = []
    if labelled := [metric.known for metric in metrics if metric.known.name == ACCURACY]:
        baselines.append(f"{sum(metric.count for metric in labelled):,} labels")
    if len(labelled) < len(metrics):
        if results.reference_count == 2:
            baselines.append("each side's own float model")
        elif known.has_reference:
            baselines.append("the reference")
        else:
            baselines.append("each program with quantization off")
    return known.data_text + (f", against {' and '.join(baselines)}" if baselines else "")


def _obstacle(difference: Difference, results: RunResults, metrics: Sequence[MetricChange]) -> str:
    """Why closeness cannot rank the two, if it cannot."""
    old, new = results.old, results.new
    if old is None or new is None:
        side = "old" if old is None else "new"
        return f"The {side} program cannot be run. For a verdict, give its .pt2 or .pte file."
    if lack := _lack_of_numbers(metrics):
        return lack
    if any(results.doubts):
        return _not_the_reference(results)
    if not new.has_reference and (obstacle := _without_reference(difference, results, old, new)):
        return obstacle
    if not any(metric.old and metric.new for metric in metrics if metric.known.name != ACCURACY):
        return "No output could be compared. Give the float model as the reference."
    return ""


def _not_the_reference(results: RunResults) -> str:
    side, doubt = ("old", results.doubts[0]) if results.doubts[0] else ("new", results.doubts[1])
    if results.reference_count == 0:
        return f"The two compute different functions: {doubt}. {_ADD_LABELS}"
    cure = "Give each side's own float model as a reference, the old one first"
    return (
        f"The {side} program is not known to be its reference, quantized: {doubt}. {cure}, "
        f"or add the array `{LABELS}` to the inputs."
    )


def _without_reference(
    difference: Difference, results: RunResults, old: Measurement, new: Measurement
) -> str:
    if old.is_of_a_file or new.is_of_a_file:
        return "To judge the output of a quantized .pte, give the float model as the reference."
    recoded = [difference.new.tensor[c.new_id] for c in difference.changed if any(c.encodings)]
    is_partial = old.weights_not_measured or new.weights_not_measured
    weights = [each for each in recoded if each.is_weight and is_partial]
    # A bias follows its input's scale, and its rounding is slight.
    if any(len(each.shape or ()) > 1 for each in weights):
        return (
            "Weights changed, and without their float values these figures leave that out. "
            "Give the float model as the reference."
        )
    is_rounded = weights or computes_in_half(difference.old, difference.new)
    needed = SLIGHT_ROUNDING_DB if is_rounded else FLOAT_ROUNDING_DB
    if results.sameness_db is not None and results.sameness_db < needed:
        apart = distance_text(results.sameness_db)
        return f"The two compute different functions: {apart}. {_ADD_LABELS}"
    return ""


def distance_text(sameness_db: float) -> str:
    apart = f"an SQNR of {decibels_text(sameness_db)} against each other"
    if not math.isfinite(sameness_db):
        apart = "other shapes, or NaN in other places"
    return f"with quantization off, their outputs have {apart}"


def _lack_of_numbers(metrics: Sequence[MetricChange]) -> str:
    for metric in metrics:
        old, new = metric.sides
        if old and new and old.goodness == new.goodness == -math.inf:
            return (
                f"Both programs give NaN or infinite values in {new.output or 'their outputs'}. "
                "Check that the inputs are finite."
            )
    return ""


def _largest_loss(difference: Difference, old: Measurement, new: Measurement) -> str:
    before, after = ({t.id: t.local_sqnr_db for t in reversed(m.tensors)} for m in (old, new))
    losses = []
    for change in (each for each in difference.changed if any(each.encodings)):
        # A tensor that was not quantized had no error.
        was, now = before.get(change.old_id, math.inf), after.get(change.new_id)
        if was is not None and now is not None and now < was - _NOTABLE_LOSS_DB:
            grown = 10 ** (-max(now, -1000) / 10) - 10 ** (-max(was, -1000) / 10)
            losses.append((grown, was, now, change))
    if not losses:
        return ""
    _, was, now, change = max(losses, key=lambda each: each[0])
    return (
        f"Rounding error grew most in {place_text(change.new_id, change.name, change.module)}, "
        f"from {decibels_text(was)} to {decibels_text(now)}; `blame` ranks what reaches the output."
    )
