"""A picture as DOT. All text from the program goes through `escaped` or `_plain`."""

import html
import textwrap
from collections.abc import Iterator, Sequence

import graphviz
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.view.picture import (
    Card,
    FrameKind,
    Picture,
    by_frame,
)
from torchgraphviz.write.dot_cards import (
    DELEGATE,
    MUTED,
    card_label,
    coloured,
    escaped,
    left,
    table,
)

# Arial and its stand-ins share their widths, so text fits its card on every machine.
_FONT = "Arial,Helvetica,sans-serif"
_FRAME_STYLES: dict[FrameKind, dict[str, str]] = {
    "module": {"style": "rounded,filled", "color": "#d0d7de", "fontcolor": MUTED},
    "blocks": {"style": "rounded,filled", "color": "#c4ccd4", "fontcolor": MUTED},
    "method": {"style": "rounded,bold", "color": MUTED, "fontcolor": "black"},
    "delegate": {"style": "rounded,dashed", "color": DELEGATE, "fontcolor": DELEGATE},
    "subgraph": {"style": "rounded,dashed", "color": MUTED, "fontcolor": MUTED},
    "part": {"style": "dotted", "color": "#afb8c1", "fontcolor": MUTED},
}
_SCALE_BARS = "out scale (else largest W) of each block or layer, log"
_SPINE_WEIGHT = "1000"
"""Graphviz keeps a frame narrow with a weight of 128, which must not bend the spine."""


class Heading(Struct, frozen=True):
    title: str
    headline: str
    figure: str = ""
    """What the bars and the shading show, if that is not the scale."""


def dot_source(
    picture: Picture,
    heading: Heading,
    *,
    clusters: bool = True,
    newrank: bool = False,
) -> str:
    """Cards become nodes `n0`, `n1` and so on."""
    dot = graphviz.Digraph("model")
    dot.graph_attr.update(fontname=_FONT, fontsize="10", bgcolor="white", pad="0.15")
    dot.graph_attr.update(nodesep="0.2", ranksep="0.22", labelloc="t", labeljust="l")
    dot.node_attr.update(shape="plain", fontname=_FONT, fontsize="9")
    dot.edge_attr.update(color="#6e7781", arrowsize="0.55")
    dot.edge_attr.update(fontname=_FONT, fontsize="9", fontcolor=MUTED)
    dot.graph_attr["label"] = _heading(heading, picture)
    if newrank or picture.has_rows:
        dot.graph_attr["newrank"] = "true"
    if any(card.frames and card.frames[0].kind == "part" for card in picture.cards[:1]):
        dot.graph_attr.update(pack="16", packmode=f"array_it{len(picture.cards)}")
    names = {card.key: f"n{index}" for index, card in enumerate(picture.cards)}
    cards = picture.cards if clusters else [replace(card, frames=()) for card in picture.cards]
    _add_cards(dot, cards, names, 0)
    for edge in picture.edges:
        # Heavy short edges keep the main line straight and push skip connections aside.
        style = {"weight": "8"} if edge.span == 1 and not picture.has_rows else {}
        if picture.has_rows:
            style["minlen"] = str(edge.span)
        if edge.is_on_spine:
            style["weight"] = _SPINE_WEIGHT
        label = f"< {escaped(edge.label)} >" if edge.label else None
        dot.edge(names[edge.source], names[edge.target], label, **style)
    for source, target in picture.above:
        dot.edge(
            names[source],
            names[target],
            style="invis",
            **({"weight": _SPINE_WEIGHT} if picture.has_rows else {}),
        )
    return str(dot.source)


def _add_cards(
    graph: graphviz.Digraph, cards: Sequence[Card], names: dict[str, str], depth: int
) -> None:
    """`depth` is how many frames are around `graph`."""
    loose, framed = by_frame(cards, depth)
    for card in loose:
        name = names[card.key]
        tooltip = _plain(card.tooltip or card.title)
        graph.node(name, f"<{card_label(card)}>", id=name, tooltip=tooltip)
    for frame, inside in framed.items():
        style = {**_FRAME_STYLES[frame.kind], "fillcolor": "#f0f2f5" if depth % 2 else "#f8f9fb"}
        style["label"] = f"<{escaped(shortened(frame.title, 80))}>" if frame.title else ""
        name = f"cluster_{names[inside[0].key]}_{depth}"
        cluster = graphviz.Digraph(name, graph_attr={**style, "margin": "7"})
        _add_cards(cluster, inside, names, depth + 1)
        graph.subgraph(cluster)


def _legend(picture: Picture, heading: Heading) -> Iterator[str]:
    """The legend has only what this picture uses."""
    cards = picture.cards
    kinds = {card.kind for card in cards}
    if kinds & {"quantized", "mixed"}:
        yield "blue: quantized"
    if "float" in kinds:
        yield "dashed: float"
    if any("  s " in text for card in cards for _, text in card.rows):
        yield "real = s × (q − zp)"
    if any(card.bars for card in cards):
        yield f"bars: {heading.figure or _SCALE_BARS}"
    elif any(card.heat is not None for card in cards):
        yield f"shading: {heading.figure}"
    yield from picture.legend
    if picture.has_named_edges:
        yield "also reads: an input with no arrow"


def _heading(heading: Heading, picture: Picture) -> str:
    lines = [f'<FONT POINT-SIZE="14"><B>{escaped(shortened(heading.title, 80)) or " "}</B></FONT>']
    lines += map(escaped, textwrap.wrap(shortened(heading.headline, 900), 115))
    small = [" · ".join(_legend(picture, heading))]
    small += [line for note in picture.notes for line in textwrap.wrap(note, 130)]
    lines += [coloured(line, MUTED, ' POINT-SIZE="8"') for line in small if line]
    return f"<{table(map(left, lines), padding=1)}>"


def _plain(text: str) -> str:
    """The text for a tooltip. Graphviz expands its escapes twice, so it can have no backslash."""
    lines = shortened(text, 1500).replace("\\", "\uff3c").split("\n")
    return "&#10;".join(html.escape(printable(line)) for line in lines)
