"""Whether a new program's outputs are better or worse than an old one's."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torchgraphviz.ir.measured import ACCURACY, LEAST_ACCURACY_CHANGE, OutputMetric
from torchgraphviz.ir.text import joined
from torchgraphviz.jobs.diff.latency import Latency

Outcome = Literal["better", "worse", "same", "mixed", "unknown"]
_WORDS = {"better": "Better", "worse": "Worse", "same": "About the same", "unknown": "Not judged"}
FLOAT_ROUNDING_DB = 90.0
"""Above this, an SQNR tells only in which order floats were added."""
_MOST_NAMED = 3


@dataclass(frozen=True)
class MethodMetric(OutputMetric):
    """A metric of one of several methods, whose name is put before the output's too."""

    method: str


@dataclass(frozen=True)
class MetricChange:
    """One metric of one output. A side that could not be run is None."""

    old: OutputMetric | None
    new: OutputMetric | None
    is_ranked: bool = True
    """False where the two figures say nothing about which side is better."""

    @property
    def sides(self) -> tuple[OutputMetric | None, OutputMetric | None]:
        return self.old, self.new

    @property
    def known(self) -> OutputMetric:
        """The figure of a side that was run, for the name and the output that both have."""
        known = self.new or self.old
        assert known is not None
        return known

    @property
    def method(self) -> str | None:
        """None unless several were run."""
        return self.known.method if isinstance(self.known, MethodMetric) else None

    @property
    def gain(self) -> float:
        """The change, in units of the least that counts: 0.2 dB, 5% of a KL, 2% of predictions."""
        if self.old is None or self.new is None:
            return 0.0
        old, new, name = self.old.goodness, self.new.goodness, self.new.name
        if name == "sqnr":
            old, new = min(old, FLOAT_ROUNDING_DB), min(new, FLOAT_ROUNDING_DB)
        if old == new or not math.isfinite(new - old):
            return 0.0 if old == new else new - old
        size = max(abs(old), abs(new))
        least = {"sqnr": 0.2, "kl": max(0.05 * size, 1e-9), "top1": 0.02, "agreement": 0.02}
        least[ACCURACY] = LEAST_ACCURACY_CHANGE
        return (new - old) / least.get(name, 0.001 * size)

    @property
    def outcome(self) -> Outcome:
        if self.old is None or self.new is None or not self.is_ranked:
            return "unknown"
        if abs(self.gain) <= 1:
            return "same"
        return "better" if self.gain > 0 else "worse"

    @property
    def texts(self) -> tuple[str, str]:
        old, new = (metric.value_text if metric else "?" for metric in self.sides)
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
    methods: tuple[str, ...] = ()
    """Those that were run, if there are several. Each output's name then starts with one."""
    latencies: tuple[Latency, ...] = ()
    """Each method's latency, if both sides are .pte files."""
    largest_loss: str = ""
    """A sentence on the changed tensor whose own error grew most, if any did."""
    remarks: tuple[str, ...] = ()
    """Further sentences on how to read it."""
    are_two_functions: bool = False
    """With quantization off, the run has told the two apart."""

    @property
    def outcome(self) -> Outcome:
        found = {
            metric.outcome for metric in self.metrics if self.chosen in (None, metric.known.name)
        }
        if self.obstacle or not found - {"unknown"}:
            return "unknown"
        if found >= {"better", "worse"}:
            return "mixed"
        if "better" in found:
            return "better"
        return "worse" if "worse" in found else "same"

    @property
    def measures_disagree(self) -> bool:
        return not self.obstacle and {metric.outcome for metric in self.metrics} >= {
            "better",
            "worse",
        }

    @property
    def word(self) -> str:
        """Such as `Worse`, or `Better by KL, worse by SQNR`."""
        if self.outcome == "same" and self.chosen:
            # What decides has not moved, but a reviewer should still hear of what has.
            worse = [self.label(metric) for metric in self.metrics if metric.outcome == "worse"]
            label = next(
                self.label(metric) for metric in self.metrics if metric.known.name == self.chosen
            )
            return f"About the same by {label}, worse by {worse[0]}" if worse else _WORDS["same"]
        if not self.measures_disagree:
            return _WORDS[self.outcome]
        order = ("worse", "better") if self.outcome == "worse" else ("better", "worse")
        parts = []
        for outcome in order:
            labels = [self.label(metric) for metric in self.metrics if metric.outcome == outcome]
            named = labels if len(labels) <= _MOST_NAMED else [*labels[: _MOST_NAMED - 1], "others"]
            parts.append(f"{outcome} by {joined(named)}")
        text = ", ".join(parts)
        return text[0].upper() + text[1:]

    def label(self, metric: MetricChange) -> str:
        """The metric's label, with the output's name where there are several."""
        has_several = len({metric.known.output for metric in self.metrics} - {""}) > 1
        known = metric.known
        return f"{known.label} of {known.output}" if has_several and known.output else known.label

    @property
    def figures(self) -> list[str]:
        """Each metric at the output that moved most, such as `SQNR 16.1 dB → 10.0 dB`."""
        moved_most: dict[str, MetricChange] = {}
        # Beside a figure that ranks the two, those that do not would only mislead.
        for change in [metric for metric in self.metrics if metric.is_ranked] or self.metrics:
            best = moved_most.setdefault(change.known.name, change)
            moved_most[change.known.name] = change if abs(change.gain) > abs(best.gain) else best
        return [
            f"{self.label(metric)} {' → '.join(metric.texts)}" for metric in moved_most.values()
        ]

    @property
    def latency_texts(self) -> list[str]:
        named = zip(self.methods or [""], self.latencies, strict=False)
        return [f"{method} {latency}".strip() for method, latency in named]

    @property
    def notes(self) -> list[str]:
        notes = []
        for method in self.methods:
            own = tuple(metric for metric in self.metrics if metric.method == method)
            chosen = (
                self.chosen if any(metric.known.name == self.chosen for metric in own) else None
            )
            part = replace(self, metrics=own, methods=(), chosen=chosen)
            notes.append(f"{method}: {part.word}: {' · '.join(part.figures)}".removesuffix(": "))
        notes += [f"Measured on {self.basis}.", *self.remarks, self.obstacle]
        if self.outcome in ("worse", "mixed"):
            notes.append(self.largest_loss)
        if self.measures_disagree:
            notes.append("The measures disagree.")
            outcomes = {metric.known.name: metric.outcome for metric in self.metrics}
            if {outcomes.get("sqnr"), outcomes.get("kl")} == {"better", "worse"}:
                notes[-1] += " For logits, trust KL: SQNR counts an offset that softmax ignores."
        return list(filter(None, notes))
