"""The rows of a table as XML. They are made a column at a time, since values repeat in columns."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, filterfalse, groupby, islice, repeat
from math import isfinite
from numbers import Integral, Real
from operator import attrgetter
from types import NoneType
from typing import Any, Literal

import msgspec
from openpyxl.utils import get_column_letter

from torchgraphviz.write.cells import (
    CellLink,
    Shaded,
    Style,
    fits,
    height_for,
    length_in,
    magnitudes,
    number_format,
    storable_text,
    text_cell,
)
from torchgraphviz.write.columns import Column, Row
from torchgraphviz.write.sheet_xml import SheetXml

Batch = Sequence[Sequence[object]]
"""Some rows in a row, as the values of each column."""
ROWS_AT_ONCE = 4096
_TEXT = "General"
"""The format of a cell that holds text."""
_FILTER_BUTTON = 4
"""The characters that a heading needs beside its own."""


def in_batches(rows: Iterable[Row]) -> Iterator[Batch]:
    rows = iter(rows)
    while some := list(islice(rows, ROWS_AT_ONCE)):
        yield list(zip(*some, strict=True))


class ColumnWriter:
    """Gives the XML of one column's cells, and notes how much room they need."""

    def __init__(self, sheet: SheetXml, column: Column, letter: str) -> None:
        self._sheet, self.column, self.letter = sheet, column, letter
        self.longest_text = self.longest_number = 0
        self._style = cache(partial(_style_id, sheet, column.wraps))
        self._recent: dict[object, str] = {}
        """The XML of the values that came last."""
        self._has_links = False

    @property
    def is_empty(self) -> bool:
        return not (self.longest_text or self.longest_number)

    @property
    def width(self) -> int:
        """A text is indented, and has a gap after it."""
        text = min(self.longest_text + 2, self.column.widest)
        name = self.column.name
        wide_letters = name.count("m") + name.count("w")
        heading = len(name) + wide_letters // 2 + _FILTER_BUTTON
        return max(text, self.longest_number + 1, heading)

    def cells(self, values: Sequence[object], first_row: int) -> str | Iterable[str]:
        """The XML of each cell, or just one text if all are equal. A link is noted in the sheet."""
        cells: str | Iterable[str]
        if values.count(values[0]) == len(values):
            (cells,) = self._xml(values[:1])
        elif isinstance(values[0], float):
            cells = self._xml(values)  # Floats seldom repeat, so they are not worth looking up.
        else:
            recent = self._recent
            if len(recent) > ROWS_AT_ONCE:
                recent.clear()
            new = dict.fromkeys(filterfalse(recent.__contains__, values))
            recent.update(zip(new, self._xml(new), strict=True))
            cells = map(recent.__getitem__, values)
        if self._has_links:
            for row, given in enumerate(values, first_row):
                value = given.value if isinstance(given, Shaded) else given
                if isinstance(value, CellLink):
                    self._sheet.add_link(f"{self.letter}{row}", value)
        return cells

    def _xml(self, values: Iterable[Any], is_link: bool = False, colour: str = "") -> list[str]:
        """Values of one type that follow each other are written together."""
        cells = []
        for kind, run in groupby(values, type):
            if kind is NoneType:
                cells += ["<c/>" for _ in run]
            elif kind is Shaded:
                for shade, alike in groupby(run, attrgetter("colour")):
                    cells += self._xml([shaded.value for shaded in alike], is_link, shade)
            elif kind is CellLink:
                self._has_links = True
                cells += self._xml([link.value for link in run], True, colour)
            elif issubclass(kind, Integral):
                cells += self._numbers_xml(list(map(int, run)), is_link, colour)
            elif issubclass(kind, Real):
                for is_finite, numbers in groupby(map(float, run), isfinite):
                    if is_finite:
                        cells += self._numbers_xml(list(numbers), is_link, colour)
                    else:  # Infinity and NaN are text, which stands among numbers.
                        cells += self._texts_xml(map(str, numbers), "right", is_link, colour)
            else:
                cells += self._texts_xml(map(str, run), "left", is_link, colour)
        return cells

    def _texts_xml(self, texts: Iterable[str], side: str, is_link: bool, colour: str) -> list[str]:
        column, cells = self.column, []
        for text in map(storable_text, texts):
            if not text:
                cells.append("<c/>")
                continue
            if len(text) > self.longest_text:
                self.longest_text = len(text)
            is_cut = column.is_path and not fits(text, column.widest)
            style = self._style(_TEXT, "right" if is_cut else side, is_link, colour)
            cells.append(text_cell(text, style))
        return cells

    def _numbers_xml(self, numbers: Sequence[float], is_link: bool, colour: str) -> list[str]:
        fixed_format = self.column.fixed_format
        sizes = magnitudes(numbers)
        lengths, starts = [self.longest_number], {}
        for size in dict.fromkeys(sizes):
            shown_as, length = number_format(size, self.column.digits)
            style = self._style(fixed_format or shown_as, "right", is_link, colour)
            starts[size] = f'<c s="{style}"><v>'
            if fixed_format:
                lengths += [length_in(fixed_format, end(numbers)) for end in (min, max)]
            elif size is None:
                whole = [n for n, its_size in zip(numbers, sizes, strict=True) if its_size is None]
                lengths += [len(str(int(end(whole)))) for end in (min, max)]
            else:
                lengths.append(length)
        self.longest_number = max(lengths)
        # JSON has the same digits as `repr` gives, in a seventh of the time.
        texts = msgspec.json.encode(numbers)[1:-1].decode().split(",")
        return [f"{starts[size]}{text}</v></c>" for size, text in zip(sizes, texts, strict=True)]


def _style_id(
    sheet: SheetXml, wraps: bool, shown_as: str, side: str, is_link: bool, colour: str
) -> int:
    # LibreOffice drops the indent of a number that follows another, so numbers have none.
    indent = 1 if shown_as == _TEXT else 0
    font: Literal["link", "plain"] = "link" if is_link else "plain"
    return sheet.style_id(Style(side, shown_as, font, colour, indent, wraps))


class TableRows:
    """The rows under a header.

    `filter_out` is a column's name and one of its values, whose rows are hidden.
    """

    def __init__(
        self, sheet: SheetXml, columns: Sequence[Column], filter_out: tuple[str, str] | None
    ) -> None:
        self._sheet = sheet
        self.writers = [
            ColumnWriter(sheet, column, get_column_letter(number))
            for number, column in enumerate(columns, 1)
        ]
        self.last_row = 1
        self.filtered_column: int | None = None
        self.shown_values: set[str] = set()
        if filter_out:
            name, self._hidden_value = filter_out
            self.filtered_column = [column.name for column in columns].index(name)

    def extend(self, batch: Batch) -> None:
        first_row = self.last_row + 1
        self.last_row += len(batch[0])
        columns = zip(self.writers, batch, strict=True)
        cells = [writer.cells(values, first_row) for writer, values in columns]
        pieces: list[Iterable[str]] = []
        # Neighbouring cells that are the same in every row are joined once, and not in each.
        for kind, neighbours in groupby([self._row_starts(batch), *cells, "</row>"], type):
            if kind is str:
                pieces.append(repeat("".join(map(str, neighbours)), len(batch[0])))
            else:
                pieces.extend(neighbours)
        self._sheet.add_rows("".join(chain.from_iterable(zip(*pieces, strict=True))))

    def _row_starts(self, batch: Batch) -> str | list[str]:
        """The tag that opens each row, or just one if no row is hidden or higher than usual."""
        heights = [
            [height_for(str(value or ""), writer.column.widest) for value in values]
            for writer, values in zip(self.writers, batch, strict=True)
            if writer.column.wraps
        ]
        if self.filtered_column is None and not heights:
            return "<row>"
        settings = [""] * len(batch[0])
        if self.filtered_column is not None:
            values = batch[self.filtered_column]
            self.shown_values |= set(map(str, values)) - {self._hidden_value}
            settings = [' hidden="1"' if value == self._hidden_value else "" for value in values]
        for row, of_row in enumerate(zip(*heights, strict=True)):
            settings[row] += f' ht="{max(of_row)}" customHeight="1"'
        return [f"<row{setting}>" for setting in settings]
