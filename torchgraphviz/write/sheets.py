"""A workbook of tables, whose columns are as wide as their contents need.

The rows of tables are spliced as XML into the file that openpyxl has written, since its own cells
take ten times as long, and round a double to 16 digits.
"""

import contextlib
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, islice, repeat
from numbers import Real
from pathlib import Path
from typing import IO, Any

from msgspec import Struct
from openpyxl import Workbook
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.utils import get_column_letter

from torchgraphviz.view.marks import BAD_DB, GOOD_DB
from torchgraphviz.write.cells import (
    DECIBELS,
    HEADER_COLOUR,
    CellLink,
    Shaded,
    Style,
    cell,
    fits,
    height_for,
    length_in,
    number_format,
    storable,
    text_xml,
)
from torchgraphviz.write.files import replacing

Row = Sequence[object]
MAX_ROWS = 1_048_576
_MAX_LINKS = 65_000
_ROWS_AT_ONCE = 4096
_TEXT = "General"
"""The format of a cell that holds text."""
_FILTER_BUTTON = 4
"""The characters that a heading needs beside its own."""
_SIZE_STOPS = {
    "start_type": "min",
    "start_color": "FFFFFF",
    "end_type": "max",
    "end_color": "9EC5FE",
}
_SQNR_STOPS = {
    "start_type": "num",
    "start_value": BAD_DB,
    "start_color": "F8696B",
    # Healthy 4-bit weights have about 20 dB, which must not look like a fault.
    "mid_type": "num",
    "mid_value": 18,
    "mid_color": "FFF7D6",
    "end_type": "num",
    "end_value": GOOD_DB,
    "end_color": "FFFFFF",
}


class Column(Struct, frozen=True):
    name: str
    widest: int = 40
    """The most characters that it gives to a text. A number always gets the room that it needs."""
    fixed_format: str = ""
    """Without one, each number shows `digits` significant digits."""
    digits: int = 4
    colour_scale: bool = False
    """White for the lowest values and blue for the highest. Red is kept for faults."""
    is_sqnr: bool = False
    """White where the error is small, and red where it swamps the values."""
    is_path: bool = False
    """Where its texts are cut they keep their ends, since that is where paths differ."""
    wraps: bool = False
    """It holds sentences, which go on in further lines."""


def path_column(name: str, widest: int = 44) -> Column:
    return Column(name, widest, is_path=True)


def scale_column(name: str, colour_scale: bool = False) -> Column:
    return Column(name, digits=5, colour_scale=colour_scale)


def decibel_column(name: str, is_shaded: bool = False) -> Column:
    return Column(name, fixed_format=DECIBELS, is_sqnr=is_shaded)


def in_order(columns: Sequence[Column], cells: Mapping[str, object]) -> list[object]:
    """A row, from its values by the names of their columns."""
    return [cells.get(column.name) for column in columns]


class SheetTable(Struct, frozen=True):
    """A sheet that was added, with its rows for a chart to quote."""

    sheet: Any
    columns: Sequence[Column]
    rows: Sequence[Row]

    def position(self, name: str) -> int:
        return [column.name for column in self.columns].index(name)

    def beside(self, row: int) -> str:
        """The address of a free cell to the right of the table."""
        return f"{get_column_letter(len(self.columns) + 2)}{row}"


class _ColumnWriter:
    """Gives the XML of one column's cells, and notes how much room they need."""

    def __init__(self, sheet: Any, column: Column, letter: str) -> None:
        self._sheet, self.column, self.letter = sheet, column, letter
        self.longest_text = self.longest_number = 0
        self._style = cache(self._new_style)
        self._cached_xml = lru_cache(maxsize=_ROWS_AT_ONCE, typed=True)(self._xml)
        self.links: list[str] = []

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

    def cells(self, values: Sequence[object], first_row: int) -> Iterator[str]:
        """A link is noted, for the end of the sheet."""
        if not {CellLink, Shaded}.isdisjoint(map(type, values)):
            for row, given in enumerate(values, first_row):
                value = given.value if isinstance(given, Shaded) else given
                if isinstance(value, CellLink):
                    address = f"{self.letter}{row}"
                    self.links.append(f'<hyperlink ref="{address}" location="{value.location}"/>')
        return map(self._cached_xml, values)

    def _xml(self, given: object) -> str:
        """A cell has no address, and so an empty one must be there too."""
        is_link, colour = False, ""
        if type(given) is Shaded:
            colour, given = given.colour, given.value
        if type(given) is CellLink:
            given, is_link = given.value, True
        value = storable(given)
        if value is None:
            return "<c/>"
        if type(value) is str:
            self.longest_text = max(self.longest_text, len(value))
            is_cut = self.column.is_path and not fits(value, self.column.widest)
            # Infinity and NaN stand among numbers.
            side = "right" if is_cut or isinstance(given, Real) else "left"
            style = self._style(_TEXT, side, is_link, colour)
            return f'<c s="{style}" t="inlineStr">{text_xml(value)}</c>'
        if shown_as := self.column.fixed_format:
            length = length_in(shown_as, value)
        else:
            shown_as, length = number_format(value, self.column.digits)
        if length > self.longest_number:
            self.longest_number = length
        return f'<c s="{self._style(shown_as, "right", is_link, colour)}"><v>{value!r}</v></c>'

    def _new_style(self, shown_as: str, side: str, is_link: bool, colour: str) -> int:
        # LibreOffice drops the indent of a number that follows another, so numbers have none.
        indent = 1 if shown_as == _TEXT else 0
        style = Style(
            side, shown_as, "link" if is_link else "plain", colour, indent, self.column.wraps
        )
        return int(cell(self._sheet, 0, style).style_id)


class _Body:
    """The rows under a header, in a file of their own until the workbook is put together."""

    def __init__(self, file: IO[bytes], writers: Sequence[_ColumnWriter]) -> None:
        self._file, self._writers = file, writers
        self._wrapping = [(i, w.column.widest) for i, w in enumerate(writers) if w.column.wraps]
        """The position and the width of each column of sentences."""
        self.last_row = 1

    def extend(self, rows: Iterable[Row], filter_out: tuple[int, str] | None) -> None:
        """It goes by columns, in which values repeat. `filter_out` has a position and a value."""
        rows = iter(rows)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            first_row = self.last_row + 1
            self.last_row += len(batch)
            starts = [
                f'<row r="{number}"{self._settings(row, filter_out)}>'
                for number, row in enumerate(batch, first_row)
            ]
            columns = zip(self._writers, zip(*batch, strict=True), strict=True)
            cells = [writer.cells(values, first_row) for writer, values in columns]
            parts = chain.from_iterable(zip(starts, *cells, repeat("</row>")))
            self._file.write("".join(parts).encode())

    def splice(self, sheet: bytes, into: IO[bytes]) -> None:
        head, end, tail = sheet.partition(b"</sheetData>")
        if links := [link for writer in self._writers for link in writer.links][:_MAX_LINKS]:
            listed = f"<hyperlinks>{''.join(links)}</hyperlinks><pageMargins"
            tail = tail.replace(b"<pageMargins", listed.encode())
        into.write(head)
        self._file.seek(0)
        shutil.copyfileobj(self._file, into)
        into.write(end + tail)

    def _settings(self, row: Row, filter_out: tuple[int, str] | None) -> str:
        settings = ' hidden="1"' if filter_out and row[filter_out[0]] == filter_out[1] else ""
        if self._wrapping:
            heights = (height_for(str(row[i] or ""), width) for i, width in self._wrapping)
            settings += f' ht="{max(heights)}" customHeight="1"'
        return settings


class Book(Workbook):
    def __init__(self, scratch: contextlib.ExitStack) -> None:
        super().__init__(write_only=True)
        self.properties.creator = "torchgraphviz"
        self._scratch = scratch
        self._bodies: dict[Any, _Body] = {}

    def add_table(
        self,
        name: str,
        columns: Sequence[Column],
        rows: Iterable[Row],
        frozen_columns: int = 2,
        filter_out: tuple[str, str] | None = None,
    ) -> SheetTable:
        """A sheet with a frozen header in row 1, and its empty columns hidden.

        Without rows there is no sheet. `filter_out` is a column's name and one of its values: the
        sheet opens without those rows, which a reader gets back by clearing the filter.
        """
        kept, rest = rows if isinstance(rows, Sequence) else (), iter(rows)
        if (first := next(rest, None)) is None:
            return SheetTable(None, columns, ())
        table = SheetTable(self.create_sheet(name), columns, kept)
        writers = [
            _ColumnWriter(table.sheet, column, get_column_letter(number))
            for number, column in enumerate(columns, 1)
        ]
        file = self._scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        body = self._bodies[table.sheet] = _Body(file, writers)
        hidden = None
        if filter_out:
            position, unwanted = hidden = table.position(filter_out[0]), filter_out[1]
            wanted = {str(row[position]) for row in kept} - {unwanted}
            table.sheet.auto_filter.add_filter_column(position, sorted(wanted))
        body.extend(chain([first], rest), hidden)
        _lay_out(table.sheet, writers, body.last_row, frozen_columns)
        return table

    def write(self, path: Path) -> None:
        self.save(package := io.BytesIO())
        bodies = {sheet.path.lstrip("/"): body for sheet, body in self._bodies.items()}
        with (
            zipfile.ZipFile(package) as source,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
        ):
            for name in source.namelist():
                with target.open(name, "w") as entry:
                    if name in bodies:
                        bodies[name].splice(source.read(name), entry)
                    else:
                        entry.write(source.read(name))


def _lay_out(sheet: Any, writers: Sequence[_ColumnWriter], last_row: int, frozen: int) -> None:
    """The widths go before the header in the file, so both wait until the rows are known."""
    headings = []
    for writer in writers:
        column, letter = writer.column, writer.letter
        sheet.column_dimensions[letter].width = writer.width
        sheet.column_dimensions[letter].hidden = writer.is_empty
        # An indent keeps a heading clear of its filter's button.
        side, indent = ("right", 2) if writer.longest_number else ("left", 1)
        style = Style(side, font="bold", colour=HEADER_COLOUR, indent=indent)
        headings.append(cell(sheet, column.name, style))
        if (column.colour_scale or column.is_sqnr) and not writer.is_empty:
            stops = _SQNR_STOPS if column.is_sqnr else _SIZE_STOPS
            rule = ColorScaleRule(**stops)  # type: ignore[no-untyped-call]
            sheet.conditional_formatting.add(f"{letter}2:{letter}{last_row}", rule)
    sheet.freeze_panes = f"{writers[frozen].letter}2"
    sheet.auto_filter.ref = f"A1:{writers[-1].letter}{last_row}"
    print_on_one_page_across(sheet)
    sheet.append(headings)


def print_on_one_page_across(sheet: Any) -> None:
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    sheet.sheet_properties.pageSetUpPr.fitToPage = True


@contextlib.contextmanager
def new_workbook(path: Path) -> Iterator[Book]:
    """A workbook that replaces `path` once it is complete."""
    with replacing(path) as draft, contextlib.ExitStack() as scratch:
        draft.touch()  # so that an unwritable folder is found before the work is done
        book = Book(scratch)
        try:
            yield book
            book.write(draft)
        except Exception as error:
            # openpyxl writes through lxml if that is installed, which reports a full disk so.
            if type(error).__name__ == "SerialisationError":
                raise OSError(str(error)) from error
            raise
        finally:
            for sheet in book.worksheets:
                # Each streams to a temporary file, and complains if it is just dropped.
                with contextlib.suppress(Exception):
                    sheet.close()
