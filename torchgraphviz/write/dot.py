"""A picture as DOT. All text from the program goes through `_text` or `_plain`."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import graphviz

from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.view.grid import LEGEND as GRID_LEGEND
from torchgraphviz.view.grid import BlockGrid, width_colour
from torchgraphviz.view.picture import Card, CardKind, Frame, FrameKind, Mark, Picture, Tone

# Arial and its stand-ins share their widths, so text fits its card on every machine.
_FONT = "Arial,Helvetica,sans-serif"
_MUTED, _DELEGATE, _FALLBACK = "#57606a", "#8250df", "#bc4c00"
_CARD_COLOURS: dict[CardKind, tuple[str, str]] = {
    "quantized": ("#3b74c4", "#dfebfb"),
    "mixed": ("#3b74c4", "#eef3fa"),
    "float": ("#6e7781", "#eef0f2"),
    "integer": ("#afb8c1", "#ffffff"),
    "unknown": ("#6e7781", "#ffffff"),
    "port": ("#2d8a56", "#dcf3e4"),
    "state": ("#1b7c83", "#d9f3f4"),
    "outside": ("#afb8c1", "#ffffff"),
    "mismatch": ("#cf222e", "#ffe0e0"),
}
_TONE_COLOURS: dict[Tone, tuple[str, str]] = {
    "error": ("#a40e26", "#ffe0e0"),
    "warning": ("#7d4e00", "#fff1cc"),
    "added": ("#116329", "#d2f7dc"),
    "changed": ("#7d4e00", "#fff1cc"),
    "removed": ("#a40e26", "#ffe0e0"),
    "info": ("#424a53", "#f3f5f7"),
}
_FRAME_STYLES: dict[FrameKind, dict[str, str]] = {
    "module": {"style": "rounded,filled", "color": "#d0d7de", "fontcolor": _MUTED},
    "method": {"style": "rounded,bold", "color": _MUTED, "fontcolor": "black"},
    "delegate": {"style": "rounded,dashed", "color": _DELEGATE, "fontcolor": _DELEGATE},
    "subgraph": {"style": "rounded,dashed", "color": "#1b7c83", "fontcolor": "#1b7c83"},
    "part": {"style": "dotted", "color": "#afb8c1", "fontcolor": _MUTED},
}
_LEGEND = (
    "solid blue: quantized · dashed grey: float · green: input or output",
    "real = s × (q − zp); zp is 0 where it is not shown",
)
_MOST_MARKS = 2
_MARK_COLUMNS = 62


@dataclass(frozen=True)
class Heading:
    title: str
    headline: str
    grids: Sequence[BlockGrid] = ()
    shading: str = "local SQNR, from pale at 40 dB to red at 10 dB"


def dot_source(
    picture: Picture,
    heading: Heading,
    *,
    columns: int | None = None,
    clusters: bool = True,
    newrank: bool = False,
) -> str:
    """Cards become nodes `n0`, `n1` and so on. `columns` sets unconnected parts in that many."""
    dot = graphviz.Digraph("model")
    dot.graph_attr.update(fontname=_FONT, fontsize="10", bgcolor="white", pad="0.2")
    dot.graph_attr.update(nodesep="0.25", ranksep="0.25", labelloc="t", labeljust="l")
    dot.node_attr.update(shape="plain", fontname=_FONT, fontsize="9")
    dot.edge_attr.update(color="#6e7781", arrowsize="0.6")
    dot.edge_attr.update(fontname=_FONT, fontsize="9", fontcolor=_MUTED)
    dot.graph_attr["label"] = _heading(heading, (*_legend(picture, heading), *picture.notes))
    if newrank:
        dot.graph_attr["newrank"] = "true"
    if any(card.frames and card.frames[0].kind == "part" for card in picture.cards[:1]):
        columns = len(picture.cards)
    if columns:
        dot.graph_attr.update(pack="16", packmode=f"array_it{columns}")
    shows_bits = len({bits for card in picture.cards for bits in card.weight_bits}) > 1
    names = {card.key: f"n{index}" for index, card in enumerate(picture.cards)}
    stack: list[tuple[Frame | None, graphviz.Digraph]] = [(None, dot)]

    def close_to(depth: int) -> None:
        while len(stack) > depth + 1:
            inner = stack.pop()[1]
            stack[-1][1].subgraph(inner)

    for card in picture.cards:
        frames = card.frames if clusters else ()
        depth = 0
        while depth < min(len(frames), len(stack) - 1) and stack[depth + 1][0] == frames[depth]:
            depth += 1
        close_to(depth)
        for frame in frames[depth:]:
            stack.append((frame, _cluster(frame, f"{names[card.key]}_{len(stack)}", len(stack))))
        name, tooltip = names[card.key], _plain(card.tooltip or card.title)
        stack[-1][1].node(name, _card_label(card, shows_bits), id=name, tooltip=tooltip)
    close_to(0)
    for edge in picture.edges:
        # Heavy short edges keep the main line straight and push skip connections aside.
        weight = "8" if edge.span == 1 else None
        label = f"< {_text(edge.label)} >" if edge.label else None
        dot.edge(names[edge.source], names[edge.target], label, weight=weight)
    for source, target in picture.above:
        dot.edge(names[source], names[target], style="invis")
    return str(dot.source)


def _cluster(frame: Frame, name: str, depth: int) -> graphviz.Digraph:
    style = {**_FRAME_STYLES[frame.kind], "fillcolor": "#f8f9fb" if depth % 2 else "#f0f2f5"}
    label = f"<{_text(shortened(frame.title, 80)) or ' '}>"
    return graphviz.Digraph(f"cluster_{name}", graph_attr={**style, "label": label, "margin": "7"})


def _legend(picture: Picture, heading: Heading) -> Iterator[str]:
    yield from _LEGEND
    if any(card.is_costly for card in picture.cards):
        yield "orange: a layer outside every delegate"
    if picture.has_named_edges:
        yield "also reads: an input whose arrow is left out"
    if any(map(_heats, picture.cards)):
        yield f"shading: {heading.shading}"


def _heats(card: Card) -> list[float]:
    return [mark.heat for mark in card.marks if mark.heat is not None and mark.tone == "info"]


def _heading(heading: Heading, notes: Sequence[str]) -> str:
    lines = [f'<FONT POINT-SIZE="14"><B>{_text(shortened(heading.title, 80)) or " "}</B></FONT>']
    lines += map(_text, textwrap.wrap(shortened(heading.headline, 900), 90))
    small = [line for note in notes for line in textwrap.wrap(note, 105)]
    lines += [_coloured(line, _MUTED, ' POINT-SIZE="9"') for line in small]
    for grid in heading.grids:
        lines += [" ", _text(f"{shortened(grid.path, 40)}: {GRID_LEGEND}"), _grid_table(grid)]
    rows = "".join(f'<TR><TD ALIGN="LEFT">{line}</TD></TR>' for line in (*lines, " "))
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{rows}</TABLE>>'


def _grid_table(grid: BlockGrid) -> str:
    def label(text: str) -> str:
        return f"<TD>{_coloured(shortened(text, 20), _MUTED)}</TD>"

    rows = ["".join(map(label, ("", *grid.layers)))]
    for row in grid.runs():
        cells = (_chip(cell.text, cell.bits) if cell else "<TD></TD>" for cell in row.cells)
        rows.append(label(row.block) + "".join(cells))
    body = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="2" CELLPADDING="2">{body}</TABLE>'


def _chip(text: str, bits: int | None) -> str:
    return f'<TD BGCOLOR="#{width_colour(bits)}" CELLPADDING="2">{_text(text)}</TD>'


def _card_label(card: Card, shows_bits: bool) -> str:
    border, fill = _CARD_COLOURS[card.kind]
    border = _FALLBACK if card.is_costly else border
    fill = _heat_colour(max(heats)) if (heats := _heats(card)) else fill
    style = {"float": ' STYLE="dashed"', "outside": ' STYLE="dotted"'}.get(card.kind, "")
    title = f'<FONT POINT-SIZE="11"><B>{_text(card.title) or " "}</B></FONT>'
    subtitle = _coloured(card.subtitle, _MUTED)
    chips = "".join(_chip(f"W{bits}", bits) for bits in card.weight_bits if shows_bits)
    head = (
        '<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR>'
        f'<TD ALIGN="LEFT">{title}</TD><TD WIDTH="14"></TD><TD ALIGN="RIGHT">{subtitle}</TD>'
        f"""{chips and '<TD WIDTH="6"></TD>'}{chips}</TR></TABLE>"""
    )
    rows = [f'<TD COLSPAN="2" BGCOLOR="{fill}" CELLPADDING="4">{head}</TD>']
    cells = [(_coloured(label, _MUTED), _text(text)) for label, text in card.rows]
    if card.backend:
        cells.append(
            (_coloured("on", _DELEGATE), _coloured(shortened(card.backend, 60), _DELEGATE))
        )
    rows += [f'<TD ALIGN="LEFT">{a}</TD><TD ALIGN="LEFT">{b}</TD>' for a, b in cells]
    if card.fallback:
        colours = ("white", _FALLBACK) if card.is_costly else _TONE_COLOURS["info"]
        rows.append(_banner(shortened(card.fallback, 170), *colours))
    shown = card.marks[: 1 if card.is_folded else _MOST_MARKS]
    for mark in shown:
        hidden = len(card.marks) - len(shown) if mark is shown[-1] else 0
        rows.append(_mark_cell(mark, mark.id if card.is_folded else "", hidden))
    table = (
        f'<TABLE BORDER="1" COLOR="{border}" BGCOLOR="white" CELLBORDER="0" CELLSPACING="0" '
        f'CELLPADDING="3"{style}>{"".join(f"<TR>{row}</TR>" for row in rows)}</TABLE>'
    )
    if card.is_folded:
        table = (
            f'<TABLE BORDER="1" COLOR="{border}" CELLBORDER="0" CELLSPACING="0" CELLPADDING="2"'
            f"{style}><TR><TD>{table}</TD></TR></TABLE>"
        )
    return f"<{table}>"


def _mark_cell(mark: Mark, prefix: str, hidden: int) -> str:
    # A measured tensor's text starts with its id already.
    prefix = "" if mark.text.startswith(f"{prefix} ") else prefix
    text = f"{prefix} {shortened(mark.text, 170)}" + (f" (+{hidden} more)" if hidden else "")
    return _banner(text.strip(), *_TONE_COLOURS[mark.tone])


def _banner(text: str, ink: str, fill: str) -> str:
    lines = "<BR/>".join(map(_text, textwrap.wrap(text, _MARK_COLUMNS))) or " "
    cell = f'<TD ALIGN="LEFT" BALIGN="LEFT" COLSPAN="2" BGCOLOR="{fill}">'
    return f'{cell}<FONT COLOR="{ink}">{lines}</FONT></TD>'


def _heat_colour(heat: float) -> str:
    """From pale yellow to red, light enough for black text."""
    heat = min(max(heat, 0.0), 1.0)
    return f"#ff{round(250 - 130 * heat):02x}{round(225 - 125 * heat):02x}"


def _coloured(text: str, colour: str, more: str = "") -> str:
    # Graphviz rejects a FONT element with nothing in it.
    return f'<FONT COLOR="{colour}"{more}>{_text(text)}</FONT>' if text else ""


def _text(text: str) -> str:
    """For HTML labels, where Graphviz also expands backslash escapes such as \\N."""
    return html.escape(printable(text)).replace("\\", "\\\\")


def _plain(text: str) -> str:
    """For tooltips, whose escapes Graphviz expands twice; a look-alike spares the backslash."""
    lines = shortened(text, 1500).replace("\\", "\uff3c").split("\n")
    return "&#10;".join(html.escape(printable(line)) for line in lines)
