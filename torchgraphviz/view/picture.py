"""What a picture shows, before any layout: cards, the remarks on them, frames and edges."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir import Finding

Tone = Literal["error", "warning", "added", "changed", "removed", "info"]
TONES: tuple[Tone, ...] = ("error", "warning", "added", "changed", "removed", "info")
"""Most pressing first: a folded card carries the first that it holds."""
CardKind = Literal[
    "quantized", "float", "mixed", "integer", "unknown", "port", "state", "outside", "mismatch"
]
FrameKind = Literal["module", "method", "delegate", "subgraph", "part"]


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


@dataclass(frozen=True)
class Frame:
    """A box around cards."""

    key: str
    kind: FrameKind
    title: str


@dataclass(frozen=True)
class Card:
    key: str
    kind: CardKind
    title: str
    subtitle: str
    rows: tuple[tuple[str, str], ...]
    """Pairs of a label and a text."""
    ids: tuple[str, ...] = ()
    """Of the ops, or the input, that it stands for."""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    marks: tuple[Mark, ...] = ()
    """Most pressing first."""
    backend: str = ""
    """Set when no frame says who runs it."""
    is_folded: bool = False
    tooltip: str = ""
    focus: str = ""
    """The `focus` that opens a folded card."""
    gist: tuple[str, ...] = ()
    """The texts that matter most, for a picture with little room."""
    fallback: str = ""
    """What it computes outside every delegate, or why, in a program that has delegates."""
    is_costly: bool = False
    """Some of that multiplies matrices, which is what is slow on a portable kernel."""
    weight_bits: tuple[int, ...] = ()
    """The widths of its layers' quantized weights, narrowest first."""
    about: str = ""
    """The id of the tensor that an `outside` card stands for."""
    is_entry: bool = False
    """That tensor enters the part that is drawn, as opposed to leaving it."""


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    span: int = 1
    """Roughly how many rows of cards it goes down."""
    ids: tuple[str, ...] = ()
    """Of the tensors that it carries."""
    label: str = ""
    """Names them, if it leaves a folded card that has several results."""


@dataclass(frozen=True)
class Picture:
    cards: tuple[Card, ...]
    edges: tuple[Edge, ...]
    notes: tuple[str, ...] = ()
    """What was folded, and how to open it."""
    above: tuple[tuple[str, str], ...] = ()
    """Pairs of cards with no edge, of which the first belongs higher up."""
    has_named_edges: bool = False
    """Some edges are left out, and their tensors are named on the cards instead."""
