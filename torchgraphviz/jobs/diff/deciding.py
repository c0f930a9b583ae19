"""Turns two measurements into a verdict, or into the reason why there is none.

Closeness to a reference ranks two programs only if both are that reference, quantized. Anything
else, such as a retraining, can be ranked by labels alone.
"""

import dataclasses
import math
from collections.abc import Sequence

from msgspec import Struct

from torchgraphviz.ir import Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import ACCURACY, LABELS, OutputMetric, decibels_text
from torchgraphviz.ir.text import counted
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.jobs.diff.verdict import FLOAT_ROUNDING_DB, MetricChange, Verdict
from torchgraphviz.jobs.measure.result import Measurement

SLIGHT_ROUNDING_DB = 30.0
"""Half precision, or a bias that is rounded anew, leaves one function at least this close."""
_NOTABLE_LOSS_DB = 1.0
_CLEAR_LOSS_DB = 3.0
_RETRAINED = "The two float models differ, as after retraining"


class RunResults(Struct, frozen=True):
    """What the runs showed. A side that cannot be run has no measurement."""

    old: Measurement | None
    new: Measurement | None
    doubts: tuple[str, str] = ("", "")
    """For each side, why it is not known to be its reference's function, as half a sentence."""
    sameness_db: float | None = None
    """How close the sides' float models are. Without references, each is its side unquantized."""
    reference_count: int = 0
    """How many the caller gave."""
    labels_can_decide: bool = False
    """Whether every method has an accuracy on both sides, with no gap that may be chance."""
    has_labels: bool = False
    remarks: tuple[str, ...] = ()
    """Sentences on labels that were not used, and on what was taken on trust."""


def verdict_of(difference: Difference, results: RunResults, asked: str | None) -> Verdict:
    """`asked` is the name of the metric that the caller wants to decide."""
    old = results.old
    new = results.new
    metrics = _paired_metrics(results)
    accuracies = [metric for metric in metrics if metric.known.name == ACCURACY]
    closenesses = [metric for metric in metrics if metric.known.name != ACCURACY]
    by_labels = asked in (None, ACCURACY) and results.labels_can_decide
    ranked: list[MetricChange] = []
    remark = ""
    obstacle = _obstacle(difference, results, closenesses)
    if not obstacle:
        ranked, remark = _rankable(closenesses, difference, results, asked)
    if by_labels:
        obstacle = ""
    elif asked == ACCURACY and old and new:
        obstacle = "Accuracy cannot tell them apart."
    elif not obstacle and not ranked:
        obstacle = f"{remark} {_cure(results)}".strip()
        remark = ""
    return Verdict(
        metrics=(
            *(
                dataclasses.replace(metric, is_ranked=results.labels_can_decide)
                for metric in accuracies
            ),
            *(dataclasses.replace(metric, is_ranked=metric in ranked) for metric in closenesses),
        ),
        basis=_basis(results, metrics),
        chosen=ACCURACY if by_labels else asked,
        obstacle=obstacle,
        largest_loss=_largest_loss(difference, old, new) if old and new and ranked else "",
        remarks=tuple(filter(None, (*results.remarks, remark))),
        are_two_functions=_are_two_functions(difference, results),
    )


def one_function_db(*graphs: Graph) -> float:
    """How close two runs of one function are, at the precision in which these compute."""
    tensors = (
        tensor
        for graph in graphs
        for tensor in graph.tensors
        if not (tensor.is_folded or tensor.is_stored)
    )
    is_half = any(tensor.dtype in ("float16", "bfloat16") for tensor in tensors)
    return SLIGHT_ROUNDING_DB if is_half else FLOAT_ROUNDING_DB


def _are_two_functions(difference: Difference, results: RunResults) -> bool:
    needed = one_function_db(difference.old, difference.new)
    if results.sameness_db is not None and results.sameness_db < needed:
        return True
    # One side is its reference, and the other is not.
    return bool(results.old and results.new) and bool(results.doubts[0]) != bool(results.doubts[1])


def _rankable(
    closenesses: list[MetricChange], difference: Difference, results: RunResults, asked: str | None
) -> tuple[list[MetricChange], str]:
    """Those that tell which side is better, and a sentence if the sides' float models differ."""
    has_two = results.reference_count == 2 and results.sameness_db is not None
    if not has_two or (results.sameness_db or 0) >= one_function_db(difference.old, difference.new):
        return closenesses, ""
    if asked not in (None, ACCURACY):
        return closenesses, f"{_RETRAINED}, so this ranks only what quantizing loses of each."
    if results.labels_can_decide:
        return [], f"{_RETRAINED}, so only accuracy ranks them."
    # Training alone moves the SQNR by many decibels, so a loss counts only with a new recipe.
    is_recoded = any(
        change.aspect == "encoding" and all(change.encodings) for change in difference.changed
    )
    if is_recoded and (losses := [metric for metric in closenesses if _is_clear_loss(metric)]):
        return losses, f"{_RETRAINED}, and the new encodings lose far more of theirs."
    return [], f"{_RETRAINED}, so these figures say only what quantizing loses of each."


def _cure(results: RunResults) -> str:
    """Where labels were given, a remark has said what is wrong with them."""
    return "" if results.has_labels else f"To rank them, add the array `{LABELS}` to the inputs."


def _paired_metrics(results: RunResults) -> list[MetricChange]:
    """A side's distance from another model than its own means nothing, and is left out."""

    def by_key(side: Measurement | None, doubt: str) -> dict[tuple[str, str], OutputMetric]:
        metrics = side.metrics if side else ()
        kept = [metric for metric in metrics if metric.name == ACCURACY or not doubt]
        return {(metric.name, metric.output): metric for metric in kept}

    before, after = by_key(results.old, results.doubts[0]), by_key(results.new, results.doubts[1])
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


def _is_clear_loss(metric: MetricChange) -> bool:
    if metric.known.name != "sqnr" or metric.old is None or metric.new is None:
        return False
    return metric.new.goodness < min(metric.old.goodness, FLOAT_ROUNDING_DB) - _CLEAR_LOSS_DB


def _basis(results: RunResults, metrics: Sequence[MetricChange]) -> str:
    known = results.new or results.old
    assert known is not None
    baselines = []
    if labelled := [metric.known for metric in metrics if metric.known.name == ACCURACY]:
        baselines.append(counted(sum(metric.count for metric in labelled), "label"))
    if len(labelled) < len(metrics):
        if results.reference_count == 2:
            baselines.append("each side's own float model")
        elif known.has_reference:
            baselines.append("the reference" if results.reference_count else "the float side")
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
    if not any(metric.old and metric.new for metric in metrics):
        return "No output could be compared. Give the float model as the reference."
    return ""


def _not_the_reference(results: RunResults) -> str:
    side, doubt = ("old", results.doubts[0]) if results.doubts[0] else ("new", results.doubts[1])
    if results.reference_count == 0:
        return _two_functions(doubt, results)
    cure = "Give each side's own float model as a reference, the old one first."
    if results.reference_count == 2:
        cure = "Check that each is the one that its side was quantized from, the old one first."
    return f"The {side} program does not seem to come from its reference: {doubt}. {cure}"


def _two_functions(reason: str, results: RunResults) -> str:
    return f"The two compute different functions: {reason}. {_cure(results)}".strip()


def _without_reference(
    difference: Difference, results: RunResults, old: Measurement, new: Measurement
) -> str:
    if old.is_of_a_file or new.is_of_a_file:
        return "To judge the output of a quantized .pte, give the float model as the reference."
    recoded = [
        difference.new.tensor[change.new_id]
        for change in difference.changed
        if any(change.encodings)
    ]
    is_partial = old.weights_not_measured or new.weights_not_measured
    weights = [tensor for tensor in recoded if tensor.is_weight and is_partial]
    # A bias follows its input's scale, and its rounding is slight.
    if any(len(tensor.shape or ()) > 1 for tensor in weights):
        return (
            "Weights changed, and without their float values these figures leave that out. "
            "Give the float model as the reference."
        )
    needed = SLIGHT_ROUNDING_DB if weights else one_function_db(difference.old, difference.new)
    if results.sameness_db is not None and results.sameness_db < needed:
        return _two_functions(distance_text(results.sameness_db), results)
    return ""


def distance_text(sameness_db: float) -> str:
    if not math.isfinite(sameness_db):
        return "with quantization off, the outputs have other shapes, or NaN in other places"
    return f"with quantization off, the outputs agree to only {decibels_text(sameness_db)}"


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
    before, after = (
        {error.id: error.local_sqnr_db for error in reversed(m.tensors)} for m in (old, new)
    )
    losses = []
    for change in (change for change in difference.changed if any(change.encodings)):
        # A tensor that was not quantized had no error.
        was = before.get(change.old_id, math.inf)
        now = after.get(change.new_id)
        if was is not None and now is not None and now < was - _NOTABLE_LOSS_DB:
            grown = 10 ** (-max(now, -1000) / 10) - 10 ** (-max(was, -1000) / 10)
            losses.append((grown, was, now, change))
    if not losses:
        return ""
    _, was, now, change = max(losses, key=lambda loss: loss[0])
    return (
        f"Rounding error grew most in {place_text(change.new_id, change.name, change.module)}, "
        f"from {decibels_text(was)} to {decibels_text(now)}; `blame` ranks what reaches the output."
    )
