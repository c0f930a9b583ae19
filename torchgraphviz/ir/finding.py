"""What a check found."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """`id` and `name` are those of the tensor, and empty when it is about the whole graph."""

    rule: str
    severity: Severity
    id: str
    name: str
    module: str
    message: str
    source: str = ""

    def __str__(self) -> str:
        place = " ".join(filter(None, (self.id, self.name, self.module and f"in {self.module}")))
        head = f"{self.severity}: {self.rule}: " + (f"{place}: " if place else "")
        return head + self.message + (f"\n    {self.source}" if self.source else "")


@dataclass(frozen=True)
class CheckRecord:
    """What the checks said while the weights were at hand, for a snapshot to repeat."""

    findings: tuple[Finding, ...]
    not_checked: tuple[tuple[str, str], ...]
    """Pairs of rule and tensor id."""
