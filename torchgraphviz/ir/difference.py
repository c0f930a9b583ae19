"""What changed between two programs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.finding import Finding, place_text
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.text import counted, number_text, printable

Aspect = Literal[
    "added", "removed", "op", "arguments", "inputs", "shape", "dtype",
    "precision", "backend", "encoding", "scale",
]  # fmt: skip
DEFAULT_TOLERANCE = 1e-6
NO_DELEGATE = "no delegate"
_GAINS = "Newly quantized or delegated"
_MOST_STEPS = 65_535


class ChannelChange(NamedTuple):
    channel: int
    old_scale: float
    new_scale: float
    old_zero_point: float
    new_zero_point: float
    ratio: float


@dataclass(frozen=True)
class ScaleShift:
    """Two static encodings of one form. Arrays are made when asked for, as they can be huge."""

    old: Encoding
    new: Encoding
    tolerance: float

    @cached_property
    def _overall(self) -> tuple[int | None, float | None]:
        if found := self._moved():
            indices, ratios = found[:2]
            return len(indices), float(ratios[np.argmax(distance(ratios))]) if len(indices) else 1.0
        old, new = self.old.summary, self.new.summary
        if old is None or new is None:
            return None, None
        ends = _ratios(*(np.array([s.scale_min, s.scale_max]) for s in (old, new)))
        return None, None if (ends == 1).all() else float(ends[np.argmax(distance(ends))])

    @property
    def count(self) -> int | None:
        """How many scales or zero points moved. None where a snapshot kept only a summary."""
        return self._overall[0]

    @property
    def ratio(self) -> float | None:
        """New over old, for the scale that moved most; of a summary, for its extremes."""
        return self._overall[1]

    def channels(self, limit: int) -> list[ChannelChange]:
        """Those that moved most."""
        if not (found := self._moved()):
            return []
        indices, ratios, *numbers = found
        order = np.argsort(-distance(ratios), kind="stable")[:limit]
        columns = [array[indices[order]].astype(float).tolist() for array in numbers]
        rows = zip(indices[order].tolist(), *columns, ratios[order].tolist(), strict=True)
        return list(map(ChannelChange._make, rows))

    def _moved(self) -> tuple[Array, ...] | None:
        """Indices and ratios of what moved, then all old and new scales and zero points."""
        old, new = self.old, self.new
        given = old.scales, new.scales, old.zero_points, new.zero_points
        numbers = [array for array in given if array is not None]
        if len(numbers) < len(given) or len({len(array) for array in numbers}) > 1:
            return None
        ratios = _ratios(numbers[0], numbers[1])
        steps = min((old.qmax or 0) - (old.qmin or 0), _MOST_STEPS)
        zero_shifts = abs(numbers[2].astype(float) - numbers[3])
        moved = (distance(ratios) > 1 + self.tolerance) | (zero_shifts > self.tolerance * steps)
        moved |= np.isnan(numbers[2]) != np.isnan(numbers[3])
        return np.flatnonzero(moved), ratios[moved], *numbers


def _ratios(old: Array, new: Array) -> Array:
    """Taken at float32, which is all that a program keeps of a literal scale when it runs."""
    with np.errstate(all="ignore"):
        is_same = (old.astype(np.float32) == new.astype(np.float32)) | (
            np.isnan(old) & np.isnan(new)
        )
        return np.where(is_same, 1.0, new.astype(float) / old)


def distance(ratios: Array | float) -> Array:
    """1 for no change, 2 for doubled or halved, and infinite to or from an invalid scale."""
    with np.errstate(all="ignore"):
        return np.where(np.greater(ratios, 0), np.maximum(ratios, np.divide(1, ratios)), np.inf)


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

    @property
    def ratio(self) -> float | None:
        """New scale over old, where it moved most. None unless `aspect` is "scale"."""
        return self.shift.ratio if self.shift else None

    @property
    def size_text(self) -> str:
        """Such as `×1.5 in 1 of 64 channels (3)`; empty unless scales moved."""
        if self.shift is None or (summary := self.shift.new.summary) is None:
            return ""
        count, factor = self.shift.count, ratio_text(self.ratio)
        if count is None:
            return f"{factor} in its extremes" if factor else "differs within the same extremes"
        if summary.count == 1:
            return factor
        noun = "block" if self.shift.new.scheme == "per-block" else "channel"
        worst = self.shift.channels(1)[0].channel
        where = f"in {count:,} of {counted(summary.count, noun)}"
        return f"{factor} {where} ({'most in ' * (count > 1)}{noun} {worst})"

    def __str__(self) -> str:
        place = place_text(self.new_id or self.old_id, self.name, self.module)
        size = f"{self.size_text}: " if self.shift else ""
        return f"{self.aspect}: {place}: {size}" + " → ".join(filter(None, (self.old, self.new)))


def ratio_text(ratio: float | None) -> str:
    """With enough digits that a small change does not read as 1."""
    if ratio is None or ratio == 1:
        return "" if ratio is None else "zero point"
    if 0 < (gap := abs(ratio - 1)) < 0.01:
        return f"×{ratio:.{1 - math.floor(math.log10(gap))}f}"
    return f"×{number_text(ratio)}"


@dataclass(frozen=True, repr=False)
class Difference:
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

    def __bool__(self) -> bool:
        lists = self.added, self.removed, self.changed, self.new_findings, self.fixed_findings
        return any(lists)

    def sections(self) -> dict[str, list[Change]]:
        """The changes under headings, the most telling first. Empty ones are left out."""
        titles = ("Fallbacks", "Encodings", "Scales", "Structure", _GAINS)
        found: dict[str, list[Change]] = {title: [] for title in titles}
        for change in (*self.added, *self.removed, *self.changed):
            if change.aspect in ("precision", "backend"):
                title = "Fallbacks" if change.new in ("float", NO_DELEGATE) else _GAINS
            else:
                title = {"encoding": "Encodings", "scale": "Scales"}.get(change.aspect, "Structure")
            found[title].append(change)
        return {title: changes for title, changes in found.items() if changes}

    @property
    def headline(self) -> str:
        aspects: list[tuple[str, str]] = [(change.aspect, change.new) for change in self.changed]
        scales = sum(aspect == "scale" for aspect, _ in aspects)
        encodings = sum(aspect == "encoding" for aspect, _ in aspects)
        floats, quantized = (aspects.count(("precision", to)) for to in ("float", "quantized"))
        left = aspects.count(("backend", NO_DELEGATE))
        entered = sum(aspect == "backend" for aspect, _ in aspects) - left
        others = len(aspects) - scales - encodings - floats - quantized - left - entered
        counts = [
            (sum(f.severity == level for f in self.new_findings), f"new {level}", "")
            for level in ("error", "warning")
        ]
        counts += [(floats, "op", " fell back to float"), (left, "op", " left a delegate")]
        for verb, changes in ((" added", self.added), (" removed", self.removed)):
            counts += [(sum(c.kind == k for c in changes), k, verb) for k in ("op", "tensor")]
        counts += [(encodings, "encoding", " changed"), (scales, "tensor", " with new scales")]
        counts += [(quantized, "op", " newly quantized"), (entered, "op", " newly delegated")]
        counts += [(others, "other change" if any(n for n, *_ in counts) else "change", "")]
        counts += [(sum(f.severity == "info" for f in self.new_findings), "new info finding", "")]
        counts += [(len(self.fixed_findings), "finding", " fixed")]
        parts = [counted(count, noun) + verb for count, noun, verb in counts if count]
        return " · ".join(parts) or "No differences in structure or encodings"

    def text(self, limit: int | None = None) -> str:
        """With at most `limit` entries under each heading."""
        lines = [self.headline]
        sections: dict[str, Sequence[object]] = {"New findings": self.new_findings}
        sections |= {**self.sections(), "Fixed findings": self.fixed_findings}
        for title, entries in {**sections, "Not compared": self.not_compared}.items():
            lines += ["", f"{title} ({len(entries):,})"] if entries else []
            for entry in entries[:limit]:
                own = str(entry).split("\n") if isinstance(entry, Finding) else [str(entry)]
                lines += [f"  {printable(line)}" for line in own]
            if limit is not None and len(entries) > limit:
                lines.append(f"  … and {len(entries) - limit:,} more; --json lists them all")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Difference: {self.headline}>"
