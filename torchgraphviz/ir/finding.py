"""What a check found."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from torchgraphviz.ir.text import counted, listed, printable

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
    summary: str = field(default="", compare=False)
    """What was seen: the message without its advice."""

    def __str__(self) -> str:
        place = place_text(self.id, self.name, self.module)
        head = f"{self.severity}: {self.rule}: " + (f"{place}: " if place else "")
        lines = head + self.message, self.source
        return "\n    ".join(printable(line) for line in lines if line)


def place_text(id: str, name: str, module: str) -> str:
    """Such as `%7 relu in block`. A weight's name holds its module already."""
    is_implied = not module or name.startswith(f"{module}.")
    return f"{id} {name}".strip() + ("" if is_implied else f" in {module}")


def alike(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one severity and rule that give the same advice, and so have the same cure."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        advice = re.sub(r"[%\d]\S*", "", finding.message.removeprefix(finding.summary))
        groups.setdefault((finding.severity, finding.rule, advice), []).append(finding)
    return list(groups.values())


def others_text(group: Sequence[Finding]) -> str:
    """A sentence on all but the first of like findings, or nothing."""
    others = group[1:]
    if not others:
        return ""
    # A finding about a whole graph, or about an op without a result, has no id.
    places = listed(filter(None, (each.id or each.name or each.module for each in others)), 3)
    return f"The same at {counted(len(others), 'more place')}{f' ({places})' if places else ''}."


class CheckRecord(Struct, frozen=True):
    """What the checks said while the weights were at hand, for a snapshot to repeat."""

    findings: tuple[Finding, ...]
    not_checked: tuple[tuple[str, str], ...]
    """Pairs of rule and tensor id. A finding with such a pair was made by an earlier revision."""
    revisions: tuple[tuple[str, int], ...] = ()
    """Each rule that ran, and which revision of it."""
