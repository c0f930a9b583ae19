"""What goes into a cell: text stays text, and each number reads as people write it."""

import re
import textwrap
from collections.abc import Iterable
from html import escape
from math import floor, isfinite, log10
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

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
_TOO_LONG_IN_FULL = 10.0**_PLAIN_EXPONENTS.stop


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
        return float(value) if isfinite(value) else str(value)
    if isinstance(value, str) or not isinstance(value, Real):
        return storable_text("" if value is None else str(value)) or None
    return int(value) if isinstance(value, Integral) else storable(float(value))


def storable_text(text: str) -> str:
    text = printable(text)
    if len(text) > MAX_CELL_CHARACTERS:
        return text[: MAX_CELL_CHARACTERS - len(_CUT_MARK)] + _CUT_MARK
    return text


def magnitudes(numbers: Iterable[float]) -> list[int | None]:
    """The power of ten of each finite number, or None for a whole one that is shown in full."""
    return [
        floor(log10(abs(number))) if number % 1 or abs(number) >= _TOO_LONG_IN_FULL else None
        for number in numbers
    ]


def number_format(magnitude: int | None, digits: int = 4) -> tuple[str, int]:
    """The format that shows so many significant digits, and the most characters that it takes.

    A whole number takes as many as it has, which is not counted here.
    """
    if magnitude is None:
        return "0", 0
    if magnitude not in _PLAIN_EXPONENTS:
        return f"0.0{'#' * (digits - 2)}E+00", digits + len("-.E+00")
    decimals = digits - 1 - magnitude
    if decimals <= 0:
        return "0", magnitude + 2
    return f"0.0{'#' * (decimals - 1)}", max(magnitude, 0) + decimals + len("-0.")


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


def text_cell(text: str, style_id: int) -> str:
    """The XML of a cell. Excel would read `_x0041_` as `A`, unless it is split over two runs."""
    text = escape(text, quote=False)
    start = '<t xml:space="preserve">' if " " in text else "<t>"
    if "_x" in text:
        content = "".join(f"<r>{start}{part}</t></r>" for part in _INSIDE_ESCAPE.split(text))
    else:
        content = f"{start}{text}</t>"
    return f'<c s="{style_id}" t="inlineStr"><is>{content}</is></c>'


class Style(NamedTuple):
    side: str = "left"
    number_format: str = "General"
    font: Literal["plain", "bold", "title", "link"] = "plain"
    colour: str = ""
    indent: int = 0
    wraps: bool = False


def register_style(sheet: Any, style: Style) -> int:
    """The number by which the cells of the sheet's workbook refer to the style."""
    made: Any = WriteOnlyCell(sheet)
    made.font, made.number_format = _FONTS[style.font], style.number_format
    made.alignment = Alignment(style.side, "top", wrap_text=style.wraps, indent=style.indent)
    if style.colour:
        made.fill = PatternFill("solid", style.colour)
    return int(made.style_id)
