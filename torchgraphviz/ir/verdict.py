"""Whether the new program's outputs are better or worse than the old one's."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchgraphviz.ir.measurement import OutputMetric

Outcome = Literal["better", "worse", "same", "mixed", "unknown"]
_WORDS = {"better": "Better", "worse": "Worse", "same": "About the same", "unknown": "Not judged"}
_FLOAT_ROUNDING_DB = 90.0
"""Above this, an SQNR tells only in which order floats were added."""


class MetricChange(NamedTuple):
    """One metric of one output. A side that could not be run is None."""

    old: OutputMetric | None
    new: OutputMetric | None

    @property
    def known(self) -> OutputMetric:
        known = self.new or self.old
        assert known is not None
        return known

    @property
    def gain(self) -> float:
        """In units of the least change that counts: 0.2 dB, 5% of a KL, 2% of the predictions."""
        if self.old is None or self.new is None:
            return 0.0
        old, new, name = self.old.goodness, self.new.goodness, self.new.name
        if name == "sqnr":
            old, new = min(old, _FLOAT_ROUNDING_DB), min(new, _FLOAT_ROUNDING_DB)
        if old == new or not math.isfinite(new - old):
            return 0.0 if old == new else new - old
        size = max(abs(old), abs(new))
        least = {"sqnr": 0.2, "kl": max(0.05 * size, 1e-9), "top1": 0.02}.get(name, 0.001 * size)
        return (new - old) / least

    @property
    def outcome(self) -> Outcome:
        if self.old is None or self.new is None:
            return "unknown"
        return "same" if abs(self.gain) <= 1 else "better" if self.gain > 0 else "worse"

    @property
    def texts(self) -> tuple[str, str]:
        old, new = (each.value_text if each else "?" for each in self)
        return old, new


@dataclass(frozen=True)
class Verdict:
    metrics: tuple[MetricChange, ...]
    basis: str
    """What was measured, such as `4 batches, against the reference`."""
    chosen: str | None = None
    """The name of the metric that decides. Without one, all must agree."""
    obstacle: str = ""
    """Why the two sides cannot be judged against each other, if they cannot."""

    @property
    def outcome(self) -> Outcome:
        found = {m.outcome for m in self.metrics if self.chosen in (None, m.known.name)}
        if self.obstacle or not found - {"unknown"}:
            return "unknown"
        if found >= {"better", "worse"}:
            return "mixed"
        return "better" if "better" in found else "worse" if "worse" in found else "same"

    @property
    def measures_disagree(self) -> bool:
        return not self.obstacle and {m.outcome for m in self.metrics} >= {"better", "worse"}

    @property
    def word(self) -> str:
        """Such as `Worse`, or `Better by KL, worse by SQNR`."""
        if not self.measures_disagree:
            return _WORDS[self.outcome]
        order = ("worse", "better") if self.outcome == "worse" else ("better", "worse")
        parts = []
        for outcome in order:
            labels = [self.label(each) for each in self.metrics if each.outcome == outcome]
            parts.append(
                f"{outcome} by {' and '.join(labels[:2])}{' and more' * (len(labels) > 2)}"
            )
        text = ", ".join(parts)
        return text[0].upper() + text[1:]

    def label(self, metric: MetricChange) -> str:
        """With the output's name, where there are several."""
        has_several = len({each.known.output for each in self.metrics} - {""}) > 1
        known = metric.known
        return f"{known.label} of {known.output}" if has_several and known.output else known.label

    @property
    def figures(self) -> list[str]:
        """For each metric, the output that moved most: `SQNR 16.1 dB → 10.0 dB`."""
        moved_most: dict[str, MetricChange] = {}
        for each in self.metrics:
            best = moved_most.setdefault(each.known.name, each)
            moved_most[each.known.name] = each if abs(each.gain) > abs(best.gain) else best
        return [f"{self.label(each)} {' → '.join(each.texts)}" for each in moved_most.values()]

    @property
    def notes(self) -> list[str]:
        notes = [f"Measured on {self.basis}.", self.obstacle]
        if self.measures_disagree:
            notes.append("The measures disagree.")
            outcomes = {each.known.name: each.outcome for each in self.metrics}
            if {outcomes.get("sqnr"), outcomes.get("kl")} == {"better", "worse"}:
                notes[-1] += " For logits, trust KL: SQNR counts an offset that softmax ignores."
        return list(filter(None, notes))
