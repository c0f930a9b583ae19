"""A small picture of a graph as a Mermaid flowchart, which GitHub draws inline."""

import re
from collections.abc import Sequence

from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import counted, printable, shortened
from torchgraphviz.view.choose import pictures
from torchgraphviz.view.picture import Card, Frame, Mark

MAX_BYTES = 16_000
_MOST_CARDS = 24
_MOST_EDGES = 200
_NOTABLE_HEAT = 0.5
_COMPACT = '%%{init: {"flowchart": {"wrappingWidth": 480, "padding": 8}}}%%'
_STYLES = {
    "quantized": "fill:#dfebfb,stroke:#3b74c4",
    "float": "fill:#eef0f2,stroke:#6e7781,stroke-dasharray:4 3",
    "unknown": "fill:#ffffff,stroke:#6e7781",
    "fallback": "fill:#ffe7d1,stroke:#bc4c00,stroke-width:2px",
    "port": "fill:#dcf3e4,stroke:#2d8a56",
    "error": "fill:#ffe0e0,stroke:#cf222e,stroke-width:2px",
    "warning": "fill:#fff1cc,stroke:#9a6700,stroke-width:2px",
    "added": "fill:#d2f7dc,stroke:#116329,stroke-width:2px",
}
_STYLE_OF = {
    "mixed": "quantized",
    "state": "port",
    "mismatch": "error",
    "removed": "error",
    "changed": "warning",
}
# Mermaid takes "direction TB" as a statement even between quotes.
_SPECIAL = re.compile(r"[^\w .,…×→/+=()\[\]-]|_|(?<=direction) ")


def flowchart(
    graph: Graph, marks: Sequence[Mark], fold_unmarked: bool = False
) -> tuple[str, list[str]]:
    """The Mermaid text, and sentences on what it leaves out."""
    for picture in pictures(graph, marks, None, fold_unmarked, _MOST_CARDS):
        if len(picture.cards) <= _MOST_CARDS:
            break
    cards = picture.cards[: 2 * _MOST_CARDS]
    while True:
        names = {card.key: f"n{index}" for index, card in enumerate(cards)}
        edges = [e for e in picture.edges if e.source in names and e.target in names][:_MOST_EDGES]
        lines = ["flowchart TD", _COMPACT, *_card_lines(cards)]
        for edge in edges:
            label = f'|"{_text(edge.label)}"|' if edge.label else ""
            lines.append(f"{names[edge.source]} -->{label} {names[edge.target]}")
        lines += [f"classDef is_{name} {style},color:#1f2328" for name, style in _STYLES.items()]
        if len((text := "\n".join(lines)).encode()) <= MAX_BYTES:
            break
        cards = cards[: len(cards) * 3 // 4]
    notes = []
    if folded := [card for card in cards if card.is_folded]:
        ops = counted(sum(len(card.ids) for card in folded), "op")
        notes.append(f"{ops} folded into {counted(len(folded), 'double-sided card')}.")
    if len(edges) < len(picture.edges) or len(cards) < len(picture.cards):
        lost_cards, lost_edges = len(picture.cards) - len(cards), len(picture.edges) - len(edges)
        notes.append(f"{counted(lost_cards, 'card')} and {counted(lost_edges, 'edge')} left out.")
    if picture.has_named_edges:
        notes.append("Edges from widely shared tensors are not drawn.")
    return text, notes


def _card_lines(cards: Sequence[Card]) -> list[str]:
    lines: list[str] = []
    frames: list[Frame] = []
    for index, card in enumerate(cards):
        while tuple(frames) != card.frames[: len(frames)]:
            frames.pop()
            lines.append("end")
        for frame in card.frames[len(frames) :]:
            frames.append(frame)
            name = f"f{index}_{len(frames)}"
            lines.append(f'subgraph {name}["{_text(frame.title) or " "}"]')
            lines.append(f"style {name} fill:none,stroke:#8c959f")
        lines.append(_card_line(f"n{index}", card))
    return lines + ["end"] * len(frames)


def _card_line(name: str, card: Card) -> str:
    rows = [f"<b>{_text(card.title)}</b> {_text(card.subtitle)}"]
    rows += map(_text, card.gist)
    rows += [_text(f"on {card.backend}")] if card.backend else []
    rows += [f"<b>{_text(card.fallback)}</b>"] if card.fallback else []
    marks = [mark for mark in card.marks if mark.tone != "info"]
    if marks:
        more = f" (+{len(marks) - 1:,} more)" if len(marks) > 1 else ""
        rows.append(f"<i>{_text(marks[0].text, 110)}{more}</i>")
    elif worst := next((m for m in card.marks if (m.heat or 0) >= _NOTABLE_HEAT), None):
        rows.append(f"<i>{_text(worst.text, 110)}</i>")
    tone = marks[0].tone if marks else "fallback" if card.is_costly else card.kind
    style = _STYLE_OF.get(tone, tone if tone in _STYLES else "float")
    label = f'"{"<br/>".join(rows)}"'
    return f"{name}{f'[[{label}]]' if card.is_folded else f'[{label}]'}:::is_{style}"


def _text(text: str, limit: int = 70) -> str:
    plain = " ".join(printable(shortened(text, limit)).split())
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", plain)
