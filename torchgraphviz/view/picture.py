"""What a picture shows, before any layout: cards, their bars and remarks, frames and edges."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from msgspec import Struct

from torchgraphviz.ir import Finding, Graph

Tone = Literal["error", "warning", "added", "changed", "removed", "info"]
TONES: tuple[Tone, ...] = ("error", "warning", "added", "changed", "removed", "info")
"""Most pressing first: a folded card carries the first that it holds."""
CHANGES: frozenset[Tone] = frozenset({"added", "changed", "removed"})
GOOD_DB, BAD_DB = 40.0, 10.0
"""Eight bits give a bell-shaped tensor about 40 dB; at 10 dB a third of the amplitude is noise."""
NOTABLE_HEAT = 0.5
"""From this heat on, a figure stands out."""
CardKind = Literal[
    "quantized", "float", "mixed", "integer", "unknown", "port", "state", "outside", "mismatch"
]
FrameKind = Literal["module", "method", "delegate", "subgraph", "blocks", "part"]
CardShape = Literal["card", "pill", "heading"]
Tint = Tone | Literal["usual", "shown", "unusual", "float", "width 1", "width 2", "width 3"]
"""What the colour of a bar, and of the note that explains it, stands for."""


class Mark(Struct, frozen=True):
    id: str
    tone: Tone
    text: str
    """Empty for a figure that is too small to be worth words."""
    heat: float | None = None
    """It goes from 0 to 1. It is the height of a bar, and ranks marks of one tone."""
    rule: str = ""
    seen: str = ""
    """The part of a finding's text that says what its rule saw."""


def pressing_first(mark: Mark) -> tuple[int, float]:
    return TONES.index(mark.tone), -(mark.heat or 0)


def marks_by_holder(
    marks: Iterable[Mark], graph: Graph, is_raw: bool = False
) -> dict[str, list[Mark]]:
    """The marks by the id of the op or input whose card shows them.

    A weight's go to the ops that read it.
    """
    found = defaultdict(list)
    for mark in marks:
        id = mark.id if is_raw or mark.id not in graph.tensor else graph.shown_source(mark.id)
        tensor = graph.tensor.get(id)
        is_in_card = tensor and tensor.is_stored and tensor.role != "state" and not is_raw
        readers = [op.id for op in graph.consumers(id)] if is_in_card else []
        if id in graph.op and graph.op[id].role == "call":
            # A delegate's call has no card, so its first op holds its marks.
            inside = (op for op in graph.ops if graph.scope[op.scope].caller == id and op.is_shown)
            readers = [op.id for op in islice(inside, 1)]
        for holder in readers or [id.partition(".")[0]]:
            found[holder].append(mark)
    return dict(found)


def finding_marks(findings: Iterable[Finding]) -> list[Mark]:
    return [_finding_mark(finding) for finding in findings if finding.id]


def _finding_mark(finding: Finding) -> Mark:
    """Mere information does not earn the room to say what was seen."""
    seen = f": {finding.summary or finding.message}".rstrip(".")
    seen = "" if finding.severity == "info" else seen
    text = f"{finding.severity}: {finding.rule}{seen}"
    return Mark(finding.id, finding.severity, text, rule=finding.rule, seen=seen)


class Frame(Struct, frozen=True):
    """A box around cards."""

    key: str
    kind: FrameKind
    title: str


class Bar(Struct, frozen=True):
    """One block of those that a card stands for, or one layer of a closed card."""

    name: str
    ids: tuple[str, ...]
    """Empty where the block has no such op."""
    value: float | None
    """The scale, or the heat of a mark."""
    height: float
    """It goes from 0 to 1."""
    tint: Tint


class Card(Struct, frozen=True):
    key: str
    kind: CardKind
    title: str
    subtitle: str
    rows: tuple[tuple[str, str], ...]
    """Pairs of a label and a text."""
    ids: tuple[str, ...] = ()
    """The ids of the ops, or of the input, that it stands for."""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    marks: tuple[Mark, ...] = ()
    """Most pressing first."""
    backend: str = ""
    """Set when no frame says who runs it."""
    is_folded: bool = False
    tooltip: str = ""
    fallback: str = ""
    """What it computes outside every delegate, or why, in a program that has delegates."""
    is_costly: bool = False
    """Some of that multiplies matrices, which is what is slow on a portable kernel."""
    shape: CardShape = "card"
    bars: tuple[Bar, ...] = ()
    notes: tuple[tuple[Tint, str], ...] = ()
    """Remarks on the bars that stand out."""
    row: int = 0
    about: str = ""
    """The id of the tensor that an `outside` card stands for."""
    is_entry: bool = False
    """That tensor enters the part that is drawn, as opposed to leaving it."""

    @property
    def heat(self) -> float | None:
        """The heat that its marks give, from a measurement, a ranking or times."""
        heats = (mark.heat for mark in self.marks if mark.tone == "info")
        return max((heat for heat in heats if heat is not None), default=None)


class Edge(Struct, frozen=True):
    source: str
    target: str
    span: int = 1
    """Roughly how many rows of cards it goes down."""
    ids: tuple[str, ...] = ()
    """The ids of the tensors that it carries."""
    label: str = ""
    """Names them, if it leaves a folded card that has several results."""
    is_on_spine: bool = False


class Picture(Struct, frozen=True):
    cards: tuple[Card, ...]
    edges: tuple[Edge, ...]
    notes: tuple[str, ...] = ()
    """What a reader must know beyond the legend."""
    above: tuple[tuple[str, str], ...] = ()
    """Pairs of cards with no edge, of which the first belongs higher up."""
    legend: tuple[str, ...] = ()
    """What its cards alone do not tell of how to read it."""
    has_rows: bool = False
    """The spans of its edges are exact, and so fix the row of every card."""
    has_named_edges: bool = False
    """Some edges are left out, and their tensors are named on the cards instead."""


def by_frame(cards: Iterable[Card], depth: int) -> tuple[list[Card], dict[Frame, list[Card]]]:
    """Sorts cards that share `depth` frames into those in no further one, and those in each."""
    loose = []
    framed: dict[Frame, list[Card]] = {}
    for card in cards:
        if depth < len(card.frames):
            framed.setdefault(card.frames[depth], []).append(card)
        else:
            loose.append(card)
    return loose, framed


def label_on_card(id: str, name: str) -> str:
    """A card holds several tensors, and shows the ids of its ops but not those of its weights."""
    slot = name.rpartition(".")[2]
    return slot if slot in ("weight", "bias") else id


def heat_of(sqnr: float) -> float:
    return min(max((GOOD_DB - sqnr) / (GOOD_DB - BAD_DB), 0.0), 1.0)
