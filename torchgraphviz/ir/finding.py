"""What a check found."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from torchgraphviz.ir.printing import BRIEF, Printed, Section, sections_html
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

    @property
    def advice(self) -> str:
        return self.message.removeprefix(self.summary).removeprefix(". ")

    def __str__(self) -> str:
        place = place_text(self.id, self.name, self.module)
        head = f"{self.severity}: {self.rule}: " + (f"{place}: " if place else "")
        lines = head + self.message, self.source
        return "\n    ".join(printable(line) for line in lines if line)


class Findings(Printed, tuple[Finding, ...]):
    """A tuple of findings, errors first, that prints as `check` does on the command line."""

    def contents(self, most: int | None) -> Iterator[Section]:
        lines = [line for finding in self[:most] for line in str(finding).split("\n")]
        yield Section(lines or ["No findings."])
        yield self._rest(most)

    def _repr_html_(self) -> str:
        if not self:
            return super()._repr_html_()
        rows = [
            (
                finding.severity,
                finding.rule,
                place_text(finding.id, finding.name, finding.module),
                finding.message,
                finding.source,
            )
            for finding in self[:BRIEF]
        ]
        heading = "severity", "rule", "tensor", "message", "source"
        return sections_html([Section(table=[heading, *rows]), self._rest(BRIEF)])

    def _rest(self, most: int | None) -> Section:
        if most is None or len(self) <= most:
            return Section()
        return Section([f"… and {len(self) - most:,} more, which `text()` lists."])


def place_text(id: str, name: str, module: str) -> str:
    """Such as `%7 relu in block`. A weight's name holds its module already."""
    is_implied = not module or name.startswith(f"{module}.")
    return f"{id} {name}".strip() + ("" if is_implied else f" in {module}")


def alike(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one severity and rule that give the same advice, and so have the same cure."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        advice = re.sub(r"[%\d]\S*", "", finding.advice)
        groups.setdefault((finding.severity, finding.rule, advice), []).append(finding)
    return list(groups.values())


def others_text(group: Sequence[Finding]) -> str:
    """A sentence on all but the first of like findings, or nothing."""
    others = group[1:]
    if not others:
        return ""
    # A finding about a whole graph, or about an op without a result, has no id.
    places = listed(
        filter(None, (finding.id or finding.name or finding.module for finding in others)), 3
    )
    return f"The same at {counted(len(others), 'more place')}{f' ({places})' if places else ''}."


class CheckRecord(Struct, frozen=True):
    """What the checks said while the weights were at hand, for a snapshot to repeat."""

    findings: tuple[Finding, ...]
    not_checked: tuple[tuple[str, str], ...]
    """Pairs of rule and tensor id. A finding with such a pair was made by an earlier revision."""
    revisions: tuple[tuple[str, int], ...] = ()
    """Each rule that ran, and which revision of it."""
