"""What goes into a cell: text stays text, and each number reads as people write it."""

import math
import re
import textwrap
from functools import cache
from html import escape
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Alignment, Font, PatternFill

from torchgraphviz.ir.text import printable

MAX_CELL_CHARACTERS = 32_767
HEADER_COLOUR = "DFEBFB"
_FONTS = {
    "plain": Font("Calibri", 11),
    "bold": Font("Calibri", 11, bold=True),
    "title": Font("Calibri", 16, bold=True),
    "link": Font("Calibri", 11, color="0969DA", underline="single"),
}
COUNT, DECIBELS, SHARE = "#,##0", "0.0", "0.0%"
"""The number formats that do not depend on the value."""
_LINE_HEIGHT, _TALLEST_ROW = 15, 409
_LETTERS_A_DIGIT = 1.08
"""A column's width counts digits, and letters are narrower on average."""
_CUT_MARK = " … (cut)"
_INSIDE_ESCAPE = re.compile("(?<=_)(?=x[0-9A-Fa-f]{4}_)")
_PLAIN_EXPONENTS = range(-4, 10)


class CellLink(Struct, frozen=True):
    """A value that leads to a row of a sheet."""

    value: object
    sheet: str
    row: int

    @property
    def location(self) -> str:
        return f"'{self.sheet}'!A{self.row}"


class Shaded(Struct, frozen=True):
    """A value, which may be a link, on a background given as RRGGBB."""

    value: object
    colour: str


def storable(value: object) -> Any:
    """A cell cannot hold inf, NaN, control characters or very long text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else storable(float(value))
    text = "" if value is None else printable(str(value))
    if len(text) > MAX_CELL_CHARACTERS:
        return text[: MAX_CELL_CHARACTERS - len(_CUT_MARK)] + _CUT_MARK
    return text or None


def number_format(number: float, digits: int = 4) -> tuple[str, int]:
    """The format that shows so many significant digits, and the most characters that it takes."""
    if not number % 1 and abs(number) < 10**_PLAIN_EXPONENTS.stop:
        return "0", len(str(int(number)))
    return _format_at(math.floor(math.log10(abs(number))), digits)


@cache
def _format_at(exponent: int, digits: int) -> tuple[str, int]:
    if exponent not in _PLAIN_EXPONENTS:
        return f"0.0{'#' * (digits - 2)}E+00", digits + len("-.E+00")
    decimals = digits - 1 - exponent
    if decimals <= 0:
        return "0", exponent + 2
    return f"0.0{'#' * (decimals - 1)}", max(exponent, 0) + decimals + len("-0.")


def length_in(fixed_format: str, number: float) -> int:
    """The most characters that a number takes in a format such as `SHARE`."""
    whole = number * 100 if fixed_format.endswith("%") else number
    return len(f"{whole:,.0f}") + len(fixed_format.lstrip("#,0"))


def fits(text: str, width: int) -> bool:
    return len(text) <= width * _LETTERS_A_DIGIT


def height_for(text: str, width: int) -> int:
    """The points that a row needs to show the text wrapped. Not every viewer works that out."""
    lines = 1 if fits(text, width) else len(textwrap.wrap(text, int(width * _LETTERS_A_DIGIT)))
    return min(_LINE_HEIGHT * lines, _TALLEST_ROW)


def text_xml(text: str) -> str:
    """Excel would read `_x0041_` as `A`, but not if it is split over two runs."""
    parts = _INSIDE_ESCAPE.split(escape(text, quote=False))
    texts = [f'<t xml:space="preserve">{p}</t>' if " " in p else f"<t>{p}</t>" for p in parts]
    content = texts[0] if len(texts) == 1 else "".join(f"<r>{text}</r>" for text in texts)
    return f"<is>{content}</is>"


class Style(NamedTuple):
    side: str = "left"
    number_format: str = "General"
    font: Literal["plain", "bold", "title", "link"] = "plain"
    colour: str = ""
    indent: int = 0
    wraps: bool = False


_STYLES: "WeakKeyDictionary[Any, dict[Style, Any]]" = WeakKeyDictionary()
"""By workbook, openpyxl's form of each style. Making one takes as long as a hundred cells."""


def cell(sheet: Any, value: object, style: Style) -> Any:
    """One of openpyxl's cells, for any value."""
    made: Any = WriteOnlyCell(sheet, storable(value))
    if made.data_type in ("f", "e"):
        made.data_type = "s"
    known = _STYLES.setdefault(sheet.parent, {})
    if style not in known:
        made.font, made.number_format = _FONTS[style.font], style.number_format
        made.alignment = Alignment(style.side, "top", wrap_text=style.wraps, indent=style.indent)
        if style.colour:
            made.fill = PatternFill("solid", style.colour)
        known[style] = made._style
    made._style = known[style]
    return made
