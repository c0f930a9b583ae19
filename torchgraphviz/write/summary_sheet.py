"""The layout of a workbook's first sheet: a title, then sentences and small tables."""

import math
from collections.abc import Sequence
from typing import Any

from openpyxl.worksheet.hyperlink import Hyperlink

from torchgraphviz.write.cells import (
    COUNT,
    HEADER_COLOUR,
    CellLink,
    Style,
    cell,
    fits,
    height_for,
    number_format,
)
from torchgraphviz.write.sheets import Row, print_on_one_page_across

CHART_COLUMN = "F"
_WIDTHS = {"A": 52, "B": 20, "C": 18, "D": 14, "E": 3, CHART_COLUMN: 62}
"""Together they fill a laptop's window."""
_TITLE_HEIGHT = 24
_LEFT, _RIGHT = Style("left"), Style("right")


class SummarySheet:
    """It must be the workbook's first sheet, and is filled last, since it links to the others."""

    def __init__(self, sheet: Any) -> None:
        self.sheet, self.next_row = sheet, 1
        for letter, width in _WIDTHS.items():
            sheet.column_dimensions[letter].width = width
        sheet.sheet_view.showGridLines = False
        print_on_one_page_across(sheet)

    def add_title(self, title: str, headline: str) -> None:
        self.sheet.row_dimensions[self.next_row].height = _TITLE_HEIGHT
        self._append([cell(self.sheet, title, Style(font="title"))])
        self.add_sentence(headline, style=Style(font="bold"))

    def add_sentence(self, sentence: object, before: Row = (), style: Style = _LEFT) -> None:
        """It takes the rest of the row, after any values `before` it, and wraps if it must."""
        letters, row = list(_WIDTHS)[len(before) :], self.next_row
        text = _text_of(sentence)
        if not fits(text, _WIDTHS[letters[0]]):
            self.sheet.merged_cells.add(f"{letters[0]}{row}:{letters[-1]}{row}")
            width = sum(_WIDTHS[letter] for letter in letters)
            self.sheet.row_dimensions[row].height = height_for(text, width)
            style = style._replace(wraps=True)
        # A path that is too long keeps its end, which is where paths differ.
        labels = [
            self._cell(value, _LEFT if fits(_text_of(value), width) else _RIGHT)
            for value, width in zip(before, _WIDTHS.values(), strict=False)
        ]
        self._append([*labels, self._cell(sentence, style)])

    def add_sentences(self, headings: Sequence[str], rows: Sequence[Row]) -> None:
        """A table whose last column holds sentences. Without rows there is none."""
        if rows:
            self._add_headings([*headings, *[""] * (len(_WIDTHS) - len(headings))], "left")
        for *before, sentence in rows:
            self.add_sentence(sentence, before)

    def add_figures(self, headings: Sequence[str], rows: Sequence[Row]) -> None:
        """A table of labels and their figures. Without rows there is none."""
        if rows:
            self._add_headings(headings, "right")
        for label, *figures in rows:
            self._append([self._cell(label, _LEFT), *(self._cell(f, _RIGHT) for f in figures)])

    def _add_headings(self, headings: Sequence[str], side: str) -> None:
        style = Style(font="bold", colour=HEADER_COLOUR)
        others = (cell(self.sheet, text, style._replace(side=side)) for text in headings[1:])
        self._append([])
        self._append([cell(self.sheet, headings[0], style), *others])

    def _cell(self, value: object, style: Style) -> Any:
        if isinstance(value, CellLink):
            made = self._cell(value.value, style._replace(font="link"))
            made.hyperlink = Hyperlink(ref="", location=value.location)
            return made
        if isinstance(value, int):
            style = style._replace(number_format=COUNT)
        elif isinstance(value, float) and math.isfinite(value):
            style = style._replace(number_format=number_format(value)[0])
        return cell(self.sheet, value, style)

    def _append(self, cells: Sequence[Any]) -> None:
        self.sheet.append(cells)
        self.next_row += 1


def _text_of(value: object) -> str:
    return str(value.value if isinstance(value, CellLink) else value)
