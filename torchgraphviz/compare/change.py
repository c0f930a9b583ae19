"""One difference between two programs, as the ledger holds it and `diff` lists it."""

from dataclasses import dataclass, field
from typing import Literal

from torchgraphviz.compare.scale_shift import ScaleShift, distance, ratio_text
from torchgraphviz.ir import Encoding
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.text import counted

Aspect = Literal[
    "added", "removed", "op", "arguments", "inputs", "shape", "dtype", "layout",
    "values", "precision", "backend", "encoding", "scale",
]  # fmt: skip
DEFAULT_TOLERANCE = 1e-6
NO_DELEGATE = "no delegate"
GAINS = "Newly quantized or delegated"
SECTIONS = ("Fallbacks", "Encodings", "Scales", "Structure", GAINS)
_LEAST_RANGE_RATIO = 1.01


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
    group_text: str = field(default="", repr=False)
    """What it has in common with others of its kind, such as `groups of 32 → 64`."""

    extent: str = field(default="", repr=False)
    """How many of a weight's values differ. `old` and `new` are then the first that does."""
    is_fallback: bool = field(default=False, repr=False)
    """The op now computes in float, or has left its delegate."""

    @property
    def has_encoding(self) -> bool:
        """Whether the old side has one, the new side, or both."""
        return any(self.encodings)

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
            return "Fallbacks" if self.is_fallback else GAINS
        return {"encoding": "Encodings", "scale": "Scales"}.get(self.aspect, "Structure")

    @property
    def size_text(self) -> str:
        """Such as `×1.5 in 1 of 64 channels (channel 3)`; empty unless scales or range moved."""
        if self.extent:
            return self.extent
        if self.shift is None or (summary := self.shift.new.summary) is None:
            has_moved = (
                self.range_ratio is not None and distance(self.range_ratio) > _LEAST_RANGE_RATIO
            )
            return f"range {ratio_text(self.range_ratio)}" if has_moved else ""
        count = self.shift.count
        factor = ratio_text(self.ratio)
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
