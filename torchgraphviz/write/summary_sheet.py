"""The layout of a workbook's first sheet: a title, then sentences and small tables."""

from collections.abc import Sequence
from typing import Any

from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.hyperlink import Hyperlink

from torchgraphviz.write.cells import (
    BOLD,
    COUNT,
    HEADER_FILL,
    LINK_FONT,
    CellLink,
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
        self._append([cell(self.sheet, title, font=Font("Calibri", 16, bold=True))])
        self.add_sentence(headline, font=BOLD)

    def add_sentence(self, sentence: object, before: Row = (), **style: Any) -> None:
        """It takes the rest of the row, after any values `before` it, and wraps if it must."""
        letters = list(_WIDTHS)[len(before) :]
        last = self._cell(sentence, "left", **style)
        text, row = last.value or "", self.next_row
        if not fits(text, _WIDTHS[letters[0]]):
            self.sheet.merged_cells.add(f"{letters[0]}{row}:{letters[-1]}{row}")
            width = sum(_WIDTHS[letter] for letter in letters)
            self.sheet.row_dimensions[row].height = height_for(text, width)
            last.alignment = Alignment("left", "top", wrap_text=True)
        self._append([*(self._cell(value, "left") for value in before), last])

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
            self._append([self._cell(label, "left"), *(self._cell(f, "right") for f in figures)])

    def _add_headings(self, headings: Sequence[str], side: str) -> None:
        sides = ["left", *[side] * (len(headings) - 1)]
        self._append([])
        self._append(
            [
                cell(self.sheet, text, alignment=Alignment(side), font=BOLD, fill=HEADER_FILL)
                for text, side in zip(headings, sides, strict=True)
            ]
        )

    def _cell(self, value: object, side: str, **style: Any) -> Any:
        link, value = (value, value.value) if isinstance(value, CellLink) else (None, value)
        made = cell(self.sheet, value, alignment=Alignment(side, "top"), **style)
        if isinstance(made.value, int):
            made.number_format = COUNT
        elif isinstance(made.value, float):
            made.number_format = number_format(made.value)[0]
        if link:
            made.font, made.hyperlink = LINK_FONT, Hyperlink(ref="", location=link.location)
        return made

    def _append(self, cells: Sequence[Any]) -> None:
        self.sheet.append(cells)
        self.next_row += 1
