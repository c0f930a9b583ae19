"""A small picture of a graph as a Mermaid flowchart, which GitHub draws inline."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import BAR_CHARACTERS, counted, printable, shortened
from torchgraphviz.view.overview import Overview
from torchgraphviz.view.picture import NOTABLE_HEAT, Bar, Card, Mark, by_frame

MAX_BYTES = 16_000
_MOST_CARDS = 32
_MOST_ROWS, _MOST_BARS = 3, 48
_MOST_EDGES = 200
_COMPACT = '%%{init: {"flowchart": {"wrappingWidth": 480, "padding": 8}}}%%'
_STYLES = {
    "quantized": "fill:#dfebfb,stroke:#3b74c4",
    "float": "fill:#eef0f2,stroke:#6e7781,stroke-dasharray:4 3",
    "unknown": "fill:#ffffff,stroke:#6e7781",
    "fallback": "fill:#ffe7d1,stroke:#bc4c00,stroke-width:2px",
    "port": "fill:#dcf3e4,stroke:#2d8a56",
    "error": "fill:#ffe0e0,stroke:#cf222e,stroke-width:2px",
    "warning": "fill:#fff1cc,stroke:#9a6700,stroke-width:2px",
    "changed": "fill:#efe3ff,stroke:#8250df,stroke-width:2px",
    "outside": "fill:#ffffff,stroke:none",
}
_STYLE_OF = {
    "mixed": "quantized",
    "state": "port",
    "mismatch": "error",
    "added": "changed",
    "removed": "changed",
}
# Mermaid takes "direction TB" as a statement even between quotes.
_SPECIAL = re.compile(r"[^\w .,…×→/+=()\[\]-]|_|(?<=direction) ")


def flowchart(graph: Graph, marks: Sequence[Mark]) -> tuple[str, list[str]]:
    """The Mermaid text, and sentences on what it leaves out."""
    for form in Overview(graph, marks).forms():
        if len(form.cards) <= _MOST_CARDS and len(form.links) <= _MOST_EDGES:
            break
    cards = form.cards[: 2 * _MOST_CARDS]
    while True:
        names = {card.key: f"n{index}" for index, card in enumerate(cards)}
        links = [link for link in form.links if names.keys() >= set(link)][:_MOST_EDGES]
        lines = ["flowchart TD", _COMPACT, *_card_lines(cards, names, 0)]
        lines += [f"{names[source]} --> {names[target]}" for source, target in links]
        lines += [f"classDef is_{name} {style},color:#1f2328" for name, style in _STYLES.items()]
        if len((text := "\n".join(lines)).encode()) <= MAX_BYTES:
            break
        cards = cards[: len(cards) * 3 // 4]
    notes = [f"{part[0].upper()}{part[1:]}." for part in form.legend]
    if len(links) < len(form.links) or len(cards) < len(form.cards):
        lost_cards, lost_edges = len(form.cards) - len(cards), len(form.links) - len(links)
        notes.append(f"{counted(lost_cards, 'card')} and {counted(lost_edges, 'edge')} left out.")
    return text, notes


def _card_lines(cards: Sequence[Card], names: Mapping[str, str], depth: int) -> Iterator[str]:
    loose, framed = by_frame(cards, depth)
    yield from (_card_line(names[card.key], card) for card in loose)
    for frame, inside in framed.items():
        name = f"f{names[inside[0].key][1:]}_{depth}"
        yield f'subgraph {name}["{_text(frame.title) or " "}"]'
        yield f"style {name} fill:none,stroke:#8c959f"
        yield from _card_lines(inside, names, depth + 1)
        yield "end"


def _card_line(name: str, card: Card) -> str:
    rows = [f"<b>{_text(card.title)}</b> {_text(card.subtitle)}"]
    rows += [_text(f"{label} {text}") for label, text in card.rows[-_MOST_ROWS:]]
    if 0 < len(card.bars) <= _MOST_BARS:
        rows.append("".join(map(_bar, card.bars)))
    rows += [_text(text) for _, text in card.notes]
    if card.backend:
        rows.append(_text(f"on {card.backend}"))
    if card.fallback:
        rows.append(f"<b>{_text(card.fallback)}</b>")
    marks = [mark for mark in card.marks if mark.tone != "info"]
    if marks:
        rows += [f"<i>{_text(mark.text, 110)}</i>" for mark in marks[:2]]
    elif worst := next((mark for mark in card.marks if (mark.heat or 0) >= NOTABLE_HEAT), None):
        rows.append(f"<i>{_text(worst.text, 110)}</i>")
    tone: str = card.kind
    if marks:
        tone = marks[0].tone
    elif card.is_costly:
        tone = "fallback"
    style = _STYLE_OF.get(tone, tone if tone in _STYLES else "float")
    opening, closing = "[", "]"
    if card.is_folded:
        opening, closing = "[[", "]]"
    elif card.shape == "pill":
        opening, closing = "(", ")"
    return f'{name}{opening}"{"<br/>".join(rows)}"{closing}:::is_{style}'


def _bar(bar: Bar) -> str:
    return BAR_CHARACTERS[round(bar.height * (len(BAR_CHARACTERS) - 1))] if bar.ids else "·"


def _text(text: str, limit: int = 70) -> str:
    plain = " ".join(printable(shortened(text, limit)).split())
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", plain)
