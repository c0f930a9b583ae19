"""Sets the measurements of two programs side by side."""

from torchgraphviz.results.difference import Difference, MetricChange, Verdict
from torchgraphviz.results.measurement import Measurement, OutputMetric


def verdict_of(
    difference: Difference, old: Measurement | None, new: Measurement | None, is_chosen: bool
) -> Verdict:
    """A side that cannot be run is None. With `is_chosen`, the first metric alone decides."""
    known = new or old
    assert known is not None
    before, after = _by_output(old), _by_output(new)
    if before and after and before.keys().isdisjoint(after):
        # The outputs were renamed, so each metric's worst output stands for them all.
        before, after = (
            {(m.name, ""): m for m in reversed(each.values())} for each in (before, after)
        )
    metrics = tuple(MetricChange(before.get(key), after.get(key)) for key in after | before)
    baseline = "the reference" if known.has_reference else "each program with quantization off"
    return Verdict(
        metrics=metrics,
        basis=f"{known.data_text}, against {baseline}",
        chosen=known.score.name if known.score and is_chosen else None,
        obstacle=_obstacle(difference, old, new),
    )


def _by_output(measurement: Measurement | None) -> dict[tuple[str, str], OutputMetric]:
    return {(each.name, each.output): each for each in measurement.metrics} if measurement else {}


def _obstacle(difference: Difference, old: Measurement | None, new: Measurement | None) -> str:
    if old is None or new is None:
        side = "old" if old is None else "new"
        return f"The {side} program cannot be run. For a verdict, give its .pt2 file."
    if not old.metrics or not new.metrics:
        return "No output could be compared. Give the float model as the reference."
    weights = (difference.new.tensor[c.new_id] for c in difference.changed if any(c.encodings))
    is_partial = not new.has_reference and (old.weights_not_measured or new.weights_not_measured)
    # A bias follows its input's scale, and its rounding is slight.
    if is_partial and any(each.is_weight and len(each.shape or ()) > 1 for each in weights):
        return (
            "Weights changed, and without their float values these figures leave that out. "
            "Give the float model as the reference."
        )
    return ""
