"""What a search aims for, and within which limits."""

import math
import time
from numbers import Real

from msgspec import Struct

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measured import Metric, OutputMetric
from torchgraphviz.ir.text import number_text


class Goal(Struct, frozen=True):
    metric: Metric
    target: float | None
    max_bytes: float | None
    deadline: float
    """It is a time of `time.monotonic`."""

    def fits(self, size: int | None) -> bool:
        """A size that is unknown is not known to fit."""
        return self.max_bytes is None or (size is not None and size <= self.max_bytes)

    def is_met_by(self, score: OutputMetric) -> bool:
        if self.target is None:
            return False
        return score.value <= self.target if score.name == "kl" else score.value >= self.target

    def text(self, label: str) -> str:
        """Such as `SQNR at least 20 dB within 1,000 bytes`, given the metric's label."""
        parts = []
        if self.target is not None:
            bound = "at most" if self.metric == "kl" else "at least"
            unit = " dB" if self.metric == "sqnr" else ""
            parts.append(f"{label} {bound} {number_text(self.target)}{unit}")
        if self.max_bytes is not None:
            parts.append(f"within {int(self.max_bytes):,} bytes")
        return " ".join(parts)


def chosen_goal(
    target_db: float | None,
    metric: Metric | None,
    target: float | None,
    max_bytes: float | None,
    time_limit: float | None,
) -> Goal:
    limits = {"max_bytes": max_bytes, "time_limit": time_limit}
    for name, value in {"target_db": target_db, "target": target, **limits}.items():
        least = 0 if name in limits else -math.inf
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and least < value < math.inf):
            kind = "positive" if name in limits else "finite"
            raise OptionError(f"{name} must be a {kind} number, not {value!r}.")
    if target_db is not None:
        if target is not None or metric not in (None, "sqnr"):
            raise OptionError("target_db is a goal by SQNR. With another metric, give only target.")
        target = target_db
    elif target is not None and metric is None:
        raise OptionError("target needs a metric, such as metric='kl'. For SQNR, give target_db.")
    if target is None and max_bytes is None:
        raise OptionError("Give a goal: target_db, or metric with target, or max_bytes.")
    if target is not None and metric == "top1" and not 0 <= target <= 1:
        raise OptionError(f"A target for top1 is a share from 0 to 1, not {target!r}.")
    if target is not None and metric == "kl" and target < 0:
        raise OptionError(f"A target for kl cannot be below 0, as {target!r} is.")
    return Goal(
        metric="sqnr" if metric is None else metric,
        target=target,
        max_bytes=max_bytes,
        deadline=time.monotonic() + (time_limit or math.inf),
    )
