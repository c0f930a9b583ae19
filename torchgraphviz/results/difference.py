"""What changed between two programs, and whether the new one's outputs are better or worse."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torchgraphviz.ir import Encoding, Finding, Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.text import bytes_text, counted, listed
from torchgraphviz.results import BRIEF, Printed, Section
from torchgraphviz.results.measurement import OutputMetric
from torchgraphviz.results.scale_shift import ScaleShift, distance, ratio_text
from torchgraphviz.results.timing import Latency

Outcome = Literal["better", "worse", "same", "mixed", "unknown"]
_WORDS = {"better": "Better", "worse": "Worse", "same": "About the same", "unknown": "Not judged"}
FLOAT_ROUNDING_DB = 90.0
"""Above this, an SQNR tells only in which order floats were added."""
Aspect = Literal[
    "added", "removed", "op", "arguments", "inputs", "shape", "dtype", "layout",
    "values", "precision", "backend", "encoding", "scale",
]  # fmt: skip
DEFAULT_TOLERANCE = 1e-6
NO_DELEGATE = "no delegate"
_GAINS = "Newly quantized or delegated"
SECTIONS = ("Fallbacks", "Encodings", "Scales", "Structure", _GAINS)
_EXCEPTIONS_PRINTED = 5
_FINDINGS_OF_A_RULE = 3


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
            old, new = min(old, FLOAT_ROUNDING_DB), min(new, FLOAT_ROUNDING_DB)
        if old == new or not math.isfinite(new - old):
            return 0.0 if old == new else new - old
        size = max(abs(old), abs(new))
        least = {"sqnr": 0.2, "kl": max(0.05 * size, 1e-9), "top1": 0.02, "agreement": 0.02}
        return (new - old) / least.get(name, 0.001 * size)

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
    methods: tuple[str, ...] = ()
    """Those that were run, if there are several. Each output's name then starts with one."""
    latencies: tuple[Latency, ...] = ()
    """For two .pte files, that of each method."""
    largest_loss: str = ""
    """A sentence on the changed tensor whose own error grew most, if any did."""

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
                f"{outcome} by {' and '.join(labels if len(labels) < 3 else [*labels[:2], 'more'])}"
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
    def latency_texts(self) -> list[str]:
        named = zip(self.methods or [""], self.latencies, strict=False)
        return [f"{method} {latency}".strip() for method, latency in named]

    @property
    def notes(self) -> list[str]:
        notes = []
        for method in self.methods:
            own = tuple(m for m in self.metrics if m.known.output.partition(" ")[0] == method)
            part = replace(self, metrics=own, methods=())
            notes.append(f"{method}: {part.word}: {' · '.join(part.figures)}".removesuffix(": "))
        notes += [f"Measured on {self.basis}.", self.obstacle]
        if self.outcome in ("worse", "mixed"):
            notes.append(self.largest_loss)
        if self.measures_disagree:
            notes.append("The measures disagree.")
            outcomes = {each.known.name: each.outcome for each in self.metrics}
            if {outcomes.get("sqnr"), outcomes.get("kl")} == {"better", "worse"}:
                notes[-1] += " For logits, trust KL: SQNR counts an offset that softmax ignores."
        return list(filter(None, notes))


@dataclass(frozen=True)
class Change:
    """One difference. The id and text of a side where the op or tensor is absent are empty."""

    kind: Literal["op", "tensor"]
    aspect: Aspect
    name: str
    module: str
    old_id: str
    new_id: str
    old: str
    new: str
    encodings: tuple[Encoding | None, Encoding | None] = field(default=(None, None), repr=False)
    shift: ScaleShift | None = field(default=None, compare=False, repr=False)
    near_id: str = field(default="", repr=False)
    """For what was removed, a tensor of the new program that was next to it."""
    gist: str = field(default="", repr=False)
    """What it has in common with others of its kind, such as `groups of 32 → 64`."""

    extent: str = field(default="", repr=False)
    """For other values, how many differ. `old` and `new` are then the first that does."""
    is_fallback: bool = field(default=False, repr=False)
    """The op now computes in float, or has left its delegate."""

    @property
    def ratio(self) -> float | None:
        """New scale over old, where it moved most. None unless `aspect` is "scale"."""
        return self.shift.ratio if self.shift else None

    @property
    def real_ranges(self) -> tuple[tuple[float, float], tuple[float, float]] | None:
        """The lowest and highest real value that the old and the new encoding can hold."""
        ranges = []
        for encoding in self.encodings:
            summary = encoding.summary if encoding else None
            if summary is None or summary.real_min is None or summary.real_max is None:
                return None
            ranges.append((summary.real_min, summary.real_max))
        return ranges[0], ranges[1]

    @property
    def range_ratio(self) -> float | None:
        """The new real range's width over the old one's."""
        if self.real_ranges is None:
            return None
        old, new = (high - low for low, high in self.real_ranges)
        return new / old if old else None

    @property
    def section(self) -> str:
        if self.aspect in ("precision", "backend"):
            return "Fallbacks" if self.is_fallback else _GAINS
        return {"encoding": "Encodings", "scale": "Scales"}.get(self.aspect, "Structure")

    @property
    def size_text(self) -> str:
        """Such as `×1.5 in 1 of 64 channels (channel 3)`; empty unless scales or range moved."""
        if self.extent:
            return self.extent
        if self.shift is None or (summary := self.shift.new.summary) is None:
            has_moved = self.range_ratio is not None and distance(self.range_ratio) > 1.01
            return f"range {ratio_text(self.range_ratio)}" if has_moved else ""
        count, factor = self.shift.count, ratio_text(self.ratio)
        if count is None:
            return f"{factor} in its extremes" if factor else "differs within the same extremes"
        if summary.count == 1:
            return factor
        noun = "block" if self.shift.new.scheme == "per-block" else "channel"
        worst = self.shift.channels(1)[0].channel
        where = f"in {count:,} of {counted(summary.count, noun)}"
        return f"{factor} {where} ({'most in ' if count > 1 else ''}{noun} {worst})"

    def __str__(self) -> str:
        place = place_text(self.new_id or self.old_id, self.name, self.module)
        sides = " → ".join(filter(None, (self.old, self.new)))
        return ": ".join(filter(None, (self.aspect, place, self.size_text, sides)))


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
    """Of all weights, old and new. None where a width is unknown."""
    verdict: Verdict | None = None
    """Given inputs, how the quality of the outputs moved."""

    def __bool__(self) -> bool:
        lists = self.added, self.removed, self.changed, self.new_findings, self.fixed_findings
        return any(lists) or bool(self.verdict and self.verdict.outcome not in ("same", "unknown"))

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
            Counter(f.severity for f in each) for each in (self.new_findings, self.fixed_findings)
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
        share = ""
        if old and new and abs(new / old - 1) < 0.001:
            share = f" ({'+' if new > old else '-'}{bytes_text(abs(new - old))})"
        elif old and new:
            share = (
                f" (×{new / old:.1f})" if new > 1.9 * old else f" ({100 * (new / old - 1):+.2g}%)"
            )
        return f"{label} {before} → {after}{share}"

    def _change_counts(self) -> list[str]:
        found = Counter((change.section, change.aspect) for change in self.changed)
        whole = Counter((change.aspect, change.kind) for change in (*self.added, *self.removed))
        counts = _counts(
            (found["Fallbacks", "precision"], "op", " now in float"),
            (found["Fallbacks", "backend"], "op", " left a delegate"),
            *((count, kind, f" {aspect}") for (aspect, kind), count in whole.items()),
            (found["Encodings", "encoding"], "encoding", " changed"),
            (found["Scales", "scale"], "tensor", " with new scales"),
            (found[_GAINS, "precision"], "op", " newly quantized"),
            (found[_GAINS, "backend"], "op", " newly delegated"),
        )
        others = sum(count for (section, _), count in found.items() if section == "Structure")
        return counts + _counts((others, "other change" if counts else "change", ""))

    def contents(self, most: int | None) -> Iterator[Section]:
        yield Section([self.headline, *(self.verdict.notes if self.verdict else ())])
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


def findings_by_rule(findings: Sequence[Finding]) -> list[str]:
    """A line for each rule, such as `error: range-blown: 6 tensors (%12 add, %40 add_1, …)`."""
    lines = []
    for (severity, rule), found in _by_rule(findings).items():
        places = [place_text(f.id, f.name, f.module) for f in found if f.id]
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
