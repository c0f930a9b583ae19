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


def finding_marks(findings: Iterable[Finding]) -> list[Mark]:
    """Only the first sentence, which says what was seen."""
    return [
        Mark(f.id, f.severity, f"{f.severity}: {f.rule}: {f.message.split('. ')[0].rstrip('.')}")
        for f in findings
        if f.id
    ]
