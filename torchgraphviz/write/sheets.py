"""A workbook of tables, whose columns are as wide as their contents need."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from msgspec import Struct
from openpyxl import Workbook
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.utils import get_column_letter

from torchgraphviz.view.picture import BAD_DB, GOOD_DB
from torchgraphviz.write.cells import (
    HEADER_COLOUR,
    Style,
    register_style,
    storable_text,
    text_cell,
)
from torchgraphviz.write.columns import Column, Row
from torchgraphviz.write.files import replacing
from torchgraphviz.write.sheet_xml import SheetXml, SplicingWriter
from torchgraphviz.write.table_rows import Batch, TableRows, in_batches

MAX_ROWS = 1_048_576
_BYTES_IN_MEMORY = 1 << 19
"""The rows of a longer sheet wait in a temporary file."""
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


class Book(Workbook):
    def __init__(self, scratch: contextlib.ExitStack) -> None:
        super().__init__(write_only=True)
        self.properties.creator = "torchgraphviz"
        self._scratch = scratch
        self._filled: list[SheetXml] = []
        self._style_ids: dict[Style, int] = {}

    def add_sheet(self, name: str) -> SheetXml:
        file = self._scratch.enter_context(SpooledTemporaryFile(_BYTES_IN_MEMORY))  # noqa: SIM115
        self._filled.append(SheetXml(self.create_sheet(name), self._style_id, file))
        return self._filled[-1]

    def _style_id(self, style: Style) -> int:
        if style not in self._style_ids:
            self._style_ids[style] = register_style(self._filled[0].sheet, style)
        return self._style_ids[style]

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
        kept = rows if isinstance(rows, Sequence) else ()
        sheet = self.add_batches(name, columns, in_batches(rows), frozen_columns, filter_out)
        return SheetTable(sheet, columns, kept)

    def add_batches(
        self,
        name: str,
        columns: Sequence[Column],
        batches: Iterable[Batch],
        frozen_columns: int = 2,
        filter_out: tuple[str, str] | None = None,
    ) -> Any:
        """Adds a table, as `add_table` does, from rows that are at hand by columns.

        It gives the sheet, or None.
        """
        batches = iter(batches)
        if (first := next(batches, None)) is None:
            return None
        xml = self.add_sheet(name)
        body = TableRows(xml, columns, filter_out)
        for batch in chain([first], batches):
            body.extend(batch)
        _lay_out(xml, body, frozen_columns)
        return xml.sheet

    def write(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            SplicingWriter(self, archive, self._filled).write_data()


def _lay_out(xml: SheetXml, body: TableRows, frozen: int) -> None:
    """The widths go before the header in the file, so both wait until the rows are known."""
    sheet = xml.sheet
    writers = body.writers
    last_row = body.last_row
    headings = []
    for writer in writers:
        column, letter = writer.column, writer.letter
        xml.add_column(writer.width, is_hidden=writer.is_empty)
        # An indent keeps a heading clear of its filter's button.
        side, indent = ("right", 2) if writer.longest_number else ("left", 1)
        style = Style(side, font="bold", colour=HEADER_COLOUR, indent=indent)
        headings.append(text_cell(storable_text(column.name), xml.style_id(style)))
        if (column.colour_scale or column.is_sqnr) and not writer.is_empty:
            stops = _SQNR_STOPS if column.is_sqnr else _SIZE_STOPS
            rule = ColorScaleRule(**stops)  # type: ignore[no-untyped-call]
            sheet.conditional_formatting.add(f"{letter}2:{letter}{last_row}", rule)
    sheet.freeze_panes = f"{writers[frozen].letter}2"
    sheet.auto_filter.ref = f"A1:{writers[-1].letter}{last_row}"
    if body.filtered_column is not None:
        sheet.auto_filter.add_filter_column(body.filtered_column, sorted(body.shown_values))
    xml.heading_row = f"<row>{''.join(headings)}</row>"


@contextlib.contextmanager
def new_workbook(path: Path) -> Iterator[Book]:
    """A workbook that replaces `path` once it is complete."""
    with replacing(path) as draft, contextlib.ExitStack() as scratch:
        draft.touch()  # so that an unwritable folder is found before the work is done
        book = Book(scratch)
        yield book
        book.write(draft)
