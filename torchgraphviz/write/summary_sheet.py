"""The layout of a workbook's first sheet: a title, then sentences and small tables."""

from collections.abc import Sequence

from torchgraphviz.write.cells import (
    COUNT,
    HEADER_COLOUR,
    CellLink,
    Style,
    fits,
    height_for,
    magnitudes,
    number_format,
    storable,
    text_cell,
)
from torchgraphviz.write.columns import Row
from torchgraphviz.write.sheet_xml import SheetXml

CHART_COLUMN = "F"
_WIDTHS = {"A": 52, "B": 20, "C": 18, "D": 14, "E": 3, CHART_COLUMN: 62}
"""Together they fill a laptop's window."""
_TITLE_HEIGHT = 24
_LEFT, _RIGHT = Style("left"), Style("right")


class SummarySheet:
    """It must be the workbook's first sheet, and is filled last, since it links to the others."""

    def __init__(self, xml: SheetXml) -> None:
        self._xml = xml
        self.sheet = xml.sheet
        self.next_row = 1
        for width in _WIDTHS.values():
            xml.add_column(width)
        self.sheet.sheet_view.showGridLines = False

    def add_title(self, title: str, headline: str) -> None:
        self._append([(title, Style(font="title"))], _TITLE_HEIGHT)
        self.add_sentence(headline, style=Style(font="bold"))

    def add_sentence(self, sentence: object, before: Row = (), style: Style = _LEFT) -> None:
        """It takes the rest of the row, after any values `before` it, and wraps if it must."""
        letters = list(_WIDTHS)[len(before) :]
        row = self.next_row
        text = _text_of(sentence)
        height = None
        if not fits(text, _WIDTHS[letters[0]]):
            self.sheet.merged_cells.add(f"{letters[0]}{row}:{letters[-1]}{row}")
            height = height_for(text, sum(_WIDTHS[letter] for letter in letters))
            style = style._replace(wraps=True)
        # A path that is too long keeps its end, which is where paths differ.
        labels = [
            (value, _LEFT if fits(_text_of(value), width) else _RIGHT)
            for value, width in zip(before, _WIDTHS.values(), strict=False)
        ]
        self._append([*labels, (sentence, style)], height)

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
            self._append([(label, _LEFT), *((figure, _RIGHT) for figure in figures)])

    def _add_headings(self, headings: Sequence[str], side: str) -> None:
        style = Style(font="bold", colour=HEADER_COLOUR)
        others = ((text, style._replace(side=side)) for text in headings[1:])
        self._append([])
        self._append([(headings[0], style), *others])

    def _append(self, cells: Sequence[tuple[object, Style]], height: int | None = None) -> None:
        row, texts = self.next_row, []
        for letter, (value, style) in zip(_WIDTHS, cells, strict=False):
            if isinstance(value, CellLink):
                self._xml.add_link(f"{letter}{row}", value)
                value = value.value
                style = style._replace(font="link")
            texts.append(self._cell(value, style))
        settings = f' ht="{height}" customHeight="1"' if height else ""
        self._xml.add_rows(f"<row{settings}>{''.join(texts)}</row>")
        self.next_row += 1

    def _cell(self, given: object, style: Style) -> str:
        value = storable(given)
        if value is None:
            return f'<c s="{self._xml.style_id(style)}"/>'
        if isinstance(value, str):
            return text_cell(value, self._xml.style_id(style))
        shown_as = COUNT if isinstance(value, int) else number_format(magnitudes([value])[0])[0]
        style_id = self._xml.style_id(style._replace(number_format=shown_as))
        return f'<c s="{style_id}"><v>{value:.16g}</v></c>'


def _text_of(value: object) -> str:
    return str(value.value if isinstance(value, CellLink) else value)
