"""A card as one of Graphviz's HTML labels. All text from the program goes through `escaped`."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.view.arrange import LONGEST_HEAD, NOTE_COLUMNS, bar_width, head_width
from torchgraphviz.view.picture import Bar, Card, CardKind, Tint

MUTED, DELEGATE, _FALLBACK = "#57606a", "#1b7c83", "#bc4c00"
_CARD_COLOURS: dict[CardKind, tuple[str, str]] = {
    "quantized": ("#3b74c4", "#dfebfb"),
    "mixed": ("#3b74c4", "#eef3fa"),
    "float": ("#8c959f", "#eef0f2"),
    "integer": ("#afb8c1", "#ffffff"),
    "unknown": ("#6e7781", "#ffffff"),
    "port": ("#2d8a56", "#dcf3e4"),
    "state": ("#1b7c83", "#d9f3f4"),
    "outside": ("#afb8c1", "#ffffff"),
    "mismatch": ("#cf222e", "#ffe0e0"),
}
_CHANGE = "#6639ba", "#efe3ff", "#8250df"
_TINTS: dict[Tint, tuple[str, str, str]] = {
    "error": ("#a40e26", "#ffe0e0", "#cf222e"),
    "warning": ("#7d4e00", "#fff1cc", "#e3b341"),
    "added": _CHANGE,
    "changed": _CHANGE,
    "removed": _CHANGE,
    "info": ("#424a53", "#f3f5f7", "#9db9e3"),
    "usual": ("#3b74c4", "white", "#9db9e3"),
    "shown": ("#1f4b8f", "white", "#1f4b8f"),
    "unusual": (_FALLBACK, "white", "#d1570f"),
    "float": (MUTED, "white", "#afb8c1"),
    "width 1": ("#0f766e", "white", "#2aa198"),
    "width 2": ("#a3246c", "white", "#d668a8"),
    "width 3": ("#5c6b00", "white", "#93a81c"),
}
"""The colours of a text, of the ground behind it, and of a bar."""
_MOST_MARKS = 3
_LONGEST_REMARK = 170
_TALLEST_BAR = 22
_SPARE_COLUMNS = 8


def card_label(card: Card) -> str:
    if card.shape == "heading":
        lines = [_head(card), *(coloured(text, MUTED) for _, text in card.rows)]
        return table((f"<TD>{line}</TD>" for line in lines), spacing=2)
    border, fill = _CARD_COLOURS[card.kind]
    thickness = 1
    if tones := [mark.tone for mark in card.marks if mark.tone != "info"]:
        border, thickness = _TINTS[tones[0]][2], 2
    elif card.is_costly:
        border, thickness = _FALLBACK, 2
    if card.heat is not None:
        fill = _heat_colour(card.heat)
    styles = {"float": ["dashed"], "outside": ["dotted"]}.get(card.kind, [])
    if card.shape == "pill":
        words = filter(None, [escaped(card.title), coloured(card.subtitle, MUTED)])
        head = f"<TD> {'  '.join(words)} </TD>"
        padding = 3
        styles.insert(0, "rounded")
        ground = "white" if card.kind == "float" and card.heat is None else fill
    else:
        head = f'<TD BGCOLOR="{fill}" CELLPADDING="3">{_head(card)}</TD>'
        padding = 2
        ground = "white"
    look = f' COLOR="{border}" BGCOLOR="{ground}"'
    if styles:
        look += f' STYLE="{",".join(styles)}"'
    label = table([head, *_body(card)], look, border=thickness, padding=padding)
    return table([f"<TD>{label}</TD>"], look, border=1, padding=2) if card.is_folded else label


def table(
    rows: Iterable[str], more: str = "", *, border: int = 0, spacing: int = 0, padding: int = 0
) -> str:
    """Each row is its cells. `more` has further attributes."""
    sizes = f'BORDER="{border}" CELLBORDER="0" CELLSPACING="{spacing}" CELLPADDING="{padding}"'
    return f"<TABLE {sizes}{more}>{''.join(f'<TR>{row}</TR>' for row in rows)}</TABLE>"


def left(content: str) -> str:
    return f'<TD ALIGN="LEFT">{content}</TD>'


def _head(card: Card) -> str:
    title = f'<FONT POINT-SIZE="10"><B>{escaped(card.title) or " "}</B></FONT>'
    subtitle = coloured(card.subtitle, MUTED)
    if card.shape == "heading" and not subtitle:
        return title
    if card.shape == "card" and subtitle and head_width(card) > LONGEST_HEAD:
        return table([left(title), left(subtitle)])
    return table([f'{left(title)}<TD WIDTH="8"></TD><TD ALIGN="RIGHT">{subtitle}</TD>'])


def _body(card: Card) -> Iterator[str]:
    """The cell of each row below the head."""
    pairs = [(coloured(label, MUTED), escaped(text)) for label, text in card.rows]
    if card.backend:
        backend = shortened(card.backend, 60)
        pairs.append((coloured("on", DELEGATE), coloured(backend, DELEGATE)))
    if pairs:
        # Spare width is shared among the columns, so empty ones keep the text near its label.
        gap = '<TD WIDTH="4"></TD>'
        spare = "<TD></TD>" * _SPARE_COLUMNS
        yield f"<TD>{table(left(label) + gap + left(text) + spare for label, text in pairs)}</TD>"
    if card.bars:
        yield f"<TD>{_bars(card.bars)}</TD>"
    for tint, text in card.notes:
        yield _remark(text, _TINTS[tint][0])
    if card.fallback:
        yield _remark(card.fallback, _FALLBACK if card.is_costly else MUTED)
    shown = card.marks[:_MOST_MARKS]
    for mark in shown:
        hidden = len(card.marks) - len(shown) if mark is shown[-1] else 0
        ink, ground, _ = _TINTS[mark.tone]
        yield _remark(mark.text + (f" (+{hidden} more)" if hidden else ""), ink, ground)


def _bars(bars: Sequence[Bar]) -> str:
    """A bar is an empty table of fixed size at the foot of its cell. A missing block is a gap."""
    step = bar_width(len(bars))
    width = step - 1 if step > 2 else step
    heights = [max(round(bar.height * _TALLEST_BAR), 1) for bar in bars]
    cells = []
    for bar, height in zip(bars, heights, strict=True):
        look = f'{_fixed(width, height)} VALIGN="BOTTOM"'
        if bar.ids:
            look += f' BGCOLOR="{_TINTS[bar.tint][2]}"'
        cells.append(f'<TD WIDTH="{step}">{table(["<TD></TD>"], look)}</TD>')
    return table(["".join(cells)], _fixed(step * len(bars), max(heights)))


def _fixed(width: int, height: int) -> str:
    return f' FIXEDSIZE="TRUE" WIDTH="{width}" HEIGHT="{height}"'


def _remark(text: str, ink: str, ground: str = "") -> str:
    lines = textwrap.wrap(shortened(text, _LONGEST_REMARK), NOTE_COLUMNS, break_on_hyphens=False)
    fill = f' BGCOLOR="{ground}"' if ground else ""
    words = "<BR/>".join(map(escaped, lines)) or " "
    return f'<TD ALIGN="LEFT" BALIGN="LEFT"{fill}><FONT COLOR="{ink}">{words}</FONT></TD>'


def _heat_colour(heat: float) -> str:
    """A colour from pale yellow to red, light enough for black text."""
    heat = min(max(heat, 0.0), 1.0)
    return f"#ff{round(250 - 130 * heat):02x}{round(225 - 125 * heat):02x}"


def coloured(text: str, colour: str, more: str = "") -> str:
    # Graphviz rejects a FONT element with nothing in it.
    return f'<FONT COLOR="{colour}"{more}>{escaped(text)}</FONT>' if text else ""


def escaped(text: str) -> str:
    """For HTML labels, where Graphviz also expands backslash escapes such as \\N."""
    return html.escape(printable(text)).replace("\\", "\\\\")
