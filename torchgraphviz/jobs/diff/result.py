"""What changed between two programs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchgraphviz.compare.change import GAINS, SECTIONS, Change
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.printing import BRIEF, Printed, Section, image_html, sections_html
from torchgraphviz.ir.text import bytes_text, counted, listed
from torchgraphviz.jobs.diff.verdict import Verdict

_EXCEPTIONS_PRINTED = 5
_FINDINGS_OF_A_RULE = 3
_LEAST_PERCENTAGE = 0.001
"""A smaller change in size is given in bytes."""
_LEAST_FACTOR = 1.9


@dataclass(frozen=True)
class ChangeGroup:
    """The changes of one kind."""

    text: str
    """Such as `211 weights: groups of 32 → 64`."""
    changes: tuple[Change, ...]
    notable: tuple[Change, ...]
    """The changes that `text` does not cover, or all of a few. A shared scale comes once."""


@dataclass(frozen=True, repr=False)
class Difference(Printed):
    """True if anything differs. `changed` has structure, then encodings, then scales by ratio."""

    added: tuple[Change, ...]
    removed: tuple[Change, ...]
    changed: tuple[Change, ...]
    new_findings: tuple[Finding, ...]
    fixed_findings: tuple[Finding, ...]
    not_compared: tuple[str, ...]
    """Sentences on what was out of reach."""
    old: Graph
    new: Graph
    title: str = "Changes"
    groups: tuple[ChangeGroup, ...] = ()
    packed_bytes: tuple[int | None, int | None] = (None, None)
    """The packed size of all weights, old and new. None where a width is unknown."""
    verdict: Verdict | None = None
    """Given inputs, how the quality of the outputs moved."""
    costs: tuple[str, ...] = ()
    """Sentences on the layers' widths, the share of the work at each, and the delegates."""

    def __bool__(self) -> bool:
        lists = self.added, self.removed, self.changed, self.new_findings, self.fixed_findings
        if any(lists) or self.verdict is None:
            return any(lists)
        return self.verdict.are_two_functions or self.verdict.outcome not in ("same", "unknown")

    def sections(self) -> dict[str, list[Change]]:
        """The changes under headings, the most telling first. Empty ones are left out."""
        found: dict[str, list[Change]] = {title: [] for title in SECTIONS}
        for change in (*self.added, *self.removed, *self.changed):
            found[change.section].append(change)
        return {title: changes for title, changes in found.items() if changes}

    @property
    def headline(self) -> str:
        parts = " · ".join(self.headline_parts)
        return f"{self.verdict.word}: {parts}" if self.verdict else parts

    @property
    def headline_parts(self) -> list[str]:
        """Quality and size, then the errors that came and went, then what else changed."""
        new, fixed = (
            Counter(finding.severity for finding in findings)
            for findings in (self.new_findings, self.fixed_findings)
        )
        serious = _counts(
            (new["error"], "new error", ""),
            (fixed["error"], "error", " fixed"),
            (new["warning"], "new warning", ""),
            (fixed["warning"], "warning", " fixed"),
        )
        if self.verdict:
            costs = filter(None, [self.size_text, *self.verdict.latency_texts])
            return [*self.verdict.figures, *costs, *serious]
        is_resized = None not in self.sizes and self.sizes[1] != self.sizes[2]
        minor = _counts(
            (new["info"], "new info finding", ""), (fixed["info"], "info finding", " fixed")
        )
        if not self:
            scope = "what could be compared" if self.not_compared else "structure or encodings"
            return [f"No differences in {scope}"]
        size = [self.size_text] if is_resized else []
        return [*serious, *size, *self._change_counts(), *minor]

    @property
    def sizes(self) -> tuple[str, int | None, int | None]:
        """What is compared, and its old and new bytes. For two .pte files, that is all of them."""
        old, new = (sum(part.bytes for part in graph.parts) for graph in (self.old, self.new))
        return ("file size", old, new) if old and new else ("packed size", *self.packed_bytes)

    @property
    def size_text(self) -> str:
        """Such as `packed size 11.7 MB → 6.2 MB (-47%)`; empty if neither size is known."""
        label, old, new = self.sizes
        before, after = ("?" if size is None else bytes_text(size) for size in (old, new))
        if old == new:
            return f"{label} {before}, unchanged" if old else ""
        change = f" ({_size_change_text(old, new)})" if old and new else ""
        return f"{label} {before} → {after}{change}"

    def _change_counts(self) -> list[str]:
        found = Counter((change.section, change.aspect) for change in self.changed)
        whole = Counter((change.aspect, change.kind) for change in (*self.added, *self.removed))
        counts = _counts(
            (found["Fallbacks", "precision"], "op", " now in float"),
            (found["Fallbacks", "backend"], "op", " left a delegate"),
            *((count, kind, f" {aspect}") for (aspect, kind), count in whole.items()),
            (found["Encodings", "encoding"], "encoding", " changed"),
            (found["Scales", "scale"], "tensor", " with new scales"),
            (found[GAINS, "precision"], "op", " newly quantized"),
            (found[GAINS, "backend"], "op", " newly delegated"),
        )
        others = sum(count for (section, _), count in found.items() if section == "Structure")
        return counts + _counts((others, "other change" if counts else "change", ""))

    def contents(self, most: int | None) -> Iterator[Section]:
        yield Section([self.headline, *(self.verdict.notes if self.verdict else ()), *self.costs])
        titled = {
            "New findings": _finding_entries(self.new_findings, most, is_brief=False),
            "Fixed findings": _finding_entries(self.fixed_findings, most, is_brief=True),
            "Changes": [list(_group_lines(group, most)) for group in self.groups],
            "Not compared": [[sentence] for sentence in self.not_compared],
        }
        for title, entries in titled.items():
            lines = [line for entry in entries[:most] for line in entry]
            if most is not None and len(entries) > most:
                lines.append(_more(len(entries) - most))
            yield Section(lines, title=title)

    def __str__(self) -> str:
        return self.text(BRIEF)

    def __repr__(self) -> str:
        return f"<Difference: {self.headline}>"

    def _repr_html_(self) -> str:
        from torchgraphviz.jobs.diff.files import picture_contents
        from torchgraphviz.write.diagram import picture_svg

        opening, *details = self.contents(BRIEF)
        picture = image_html(picture_svg(picture_contents(self)), "The changes")
        return sections_html([opening]) + picture + sections_html(details)


def _size_change_text(old: int, new: int) -> str:
    share = new / old - 1
    if abs(share) < _LEAST_PERCENTAGE:
        return f"{'+' if new > old else '-'}{bytes_text(abs(new - old))}"
    if new > _LEAST_FACTOR * old:
        return f"×{new / old:.1f}"
    # Two digits would round the loss of nearly everything to 100%.
    return f"{100 * share:+.2g}%" if share > -0.995 else f"×{new / old:.2g}"


def findings_by_rule(findings: Sequence[Finding]) -> list[str]:
    """A line for each rule, such as `error: range-blown: 6 tensors (%12 add, %40 add_1, …)`."""
    lines = []
    for (severity, rule), found in _by_rule(findings).items():
        places = [
            place_text(finding.id, finding.name, finding.module) for finding in found if finding.id
        ]
        where = listed(places, 2)
        where = f"{counted(len(places), 'tensor')} ({where})" if len(places) > 1 else where
        lines.append(f"{severity}: {rule}: {where or found[0].summary}".rstrip(": "))
    return lines


def _by_rule(findings: Sequence[Finding]) -> dict[tuple[str, str], list[Finding]]:
    found: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        found.setdefault((finding.severity, finding.rule), []).append(finding)
    return found


def _finding_entries(
    findings: Sequence[Finding], limit: int | None, is_brief: bool
) -> list[list[str]]:
    if limit is None:
        return [str(finding).split("\n") for finding in findings]
    if is_brief:
        return [[line] for line in findings_by_rule(findings)]
    entries = []
    for (severity, _), found in _by_rule(findings).items():
        most = _FINDINGS_OF_A_RULE if severity == "error" else 1
        lines = [line for finding in found[:most] for line in str(finding).split("\n")]
        entries.append(lines + [f"… and {line}" for line in findings_by_rule(found[most:])])
    return entries


def _group_lines(group: ChangeGroup, limit: int | None) -> Iterator[str]:
    if len(group.changes) == 1 and not group.changes[0].encodings[1]:
        yield str(group.changes[0])
        return
    yield group.text
    listed = group.changes if limit is None else group.notable[:_EXCEPTIONS_PRINTED]
    yield from (f"  {change}" for change in listed)
    if len(group.notable) > len(listed):
        yield f"  {_more(len(group.notable) - len(listed))}"


def _more(count: int) -> str:
    return f"… and {count:,} more; --json and the workbook list them all"


def _counts(*counts: tuple[int, str, str]) -> list[str]:
    return [counted(count, noun) + verb for count, noun, verb in counts if count]
