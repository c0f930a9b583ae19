"""Which of two .pte files is quicker on this computer."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir.text import ms_text

_LEAST_CHANGE, _CLOSE = 0.05, 0.15


@dataclass(frozen=True)
class Latency:
    """The calls of two files in milliseconds, taken in turns on this computer."""

    old: tuple[float, ...]
    new: tuple[float, ...]

    @property
    def medians(self) -> tuple[float, float]:
        return statistics.median(self.old), statistics.median(self.new)

    @property
    def outcome(self) -> Literal["faster", "slower", "same", "unknown"]:
        """It takes middle halves of the calls that lie clearly apart, or medians that are close."""
        (old_low, old_high), (new_low, new_high) = _middle_half(self.old), _middle_half(self.new)
        if new_high < old_low * (1 - _LEAST_CHANGE):
            return "faster"
        if old_high < new_low * (1 - _LEAST_CHANGE):
            return "slower"
        return "same" if max(self.medians) <= min(self.medians) * (1 + _CLOSE) else "unknown"

    def __str__(self) -> str:
        old, new = self.medians
        words = {"same": "the same within the noise", "unknown": "too noisy to tell"}
        change = words.get(self.outcome) or f"{max(old, new) / min(old, new):.2g}× {self.outcome}"
        return f"latency on this computer {ms_text(old)} → {ms_text(new)} ({change})"


def _middle_half(times: Sequence[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(times)
    return low, high
