"""Remarks that a picture shows on the card of an op or tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir.finding import Finding

Tone = Literal["error", "warning", "added", "changed", "removed", "info"]
TONES: tuple[Tone, ...] = ("error", "warning", "added", "changed", "removed", "info")
"""Most pressing first: a folded card carries the first that it holds."""


@dataclass(frozen=True)
class Mark:
    id: str
    tone: Tone
    text: str
    heat: float | None = None
    """From 0 to 1; shades the card, and ranks marks of one tone."""


def pressing_first(mark: Mark) -> tuple[int, float]:
    return TONES.index(mark.tone), -(mark.heat or 0)


def finding_marks(findings: Iterable[Finding]) -> list[Mark]:
    return [Mark(f.id, f.severity, _brief(f)) for f in findings if f.id]


def _brief(finding: Finding) -> str:
    """Mere information does not earn the room to say what was seen."""
    seen = (
        "" if finding.severity == "info" else f": {finding.summary or finding.message}".rstrip(".")
    )
    return f"{finding.severity}: {finding.rule}{seen}"
