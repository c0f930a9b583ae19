"""A sheet whose cells we write as XML, to splice into the file that openpyxl writes around them.

openpyxl's own cells take ten times as long, and would round a scale to 16 digits. Our rows and
cells have no address, so the empty ones are listed too.
"""

import io
import shutil
from collections.abc import Callable, Iterable
from typing import IO, Any
from zipfile import ZipFile

from openpyxl import Workbook
from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
from openpyxl.worksheet._writer import WorksheetWriter
from openpyxl.writer.excel import ExcelWriter
from zlib_ng import zlib_ng

from torchgraphviz.write.cells import CellLink, Style

_MAX_LINKS = 65_000
_BYTES_AT_ONCE = 1 << 18


class SheetXml:
    def __init__(self, sheet: Any, style_id: Callable[[Style], int], file: IO[bytes]) -> None:
        self.sheet, self.style_id = sheet, style_id
        """openpyxl's sheet, which takes the settings and the charts."""
        self.heading_row = ""
        """It goes before the other rows, although it is known last."""
        self._file = file
        self._columns: list[str] = []
        self._links: list[str] = []
        sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
        sheet.sheet_properties.pageSetUpPr.fitToPage = True

    def add_column(self, width: int, is_hidden: bool = False) -> None:
        number = len(self._columns) + 1
        hidden = ' hidden="1"' if is_hidden else ""
        place = f'min="{number}" max="{number}"'
        self._columns.append(f'<col {place} width="{width}" customWidth="1"{hidden}/>')

    def add_rows(self, xml: str) -> None:
        self._file.write(xml.encode())

    def add_link(self, address: str, link: CellLink) -> None:
        if len(self._links) < _MAX_LINKS:
            self._links.append(f'<hyperlink ref="{address}" location="{link.location}"/>')

    def splice(self, around: bytes, into: IO[bytes]) -> None:
        """`around` is the sheet as openpyxl has written it, without rows."""
        head, rest = around.decode().split("<sheetData", 1)
        # With lxml the empty element has an end tag, and without it has none.
        tail = rest.partition(">")[2].removeprefix("</sheetData>")
        if self._links:
            links = f"<hyperlinks>{''.join(self._links)}</hyperlinks>"
            tail = tail.replace("<pageMargins", f"{links}<pageMargins")
        columns = f"<cols>{''.join(self._columns)}</cols>"
        into.write(f"{head}{columns}<sheetData>{self.heading_row}".encode())
        self._file.seek(0)
        shutil.copyfileobj(self._file, into, _BYTES_AT_ONCE)
        into.write(f"</sheetData>{tail}".encode())


class SplicingWriter(ExcelWriter):
    """Writes a workbook with our rows in its sheets."""

    def __init__(self, book: Workbook, archive: ZipFile, sheets: Iterable[SheetXml]) -> None:
        super().__init__(book, archive)
        self._zip = archive
        self._by_title = {xml.sheet.title: xml for xml in sheets}

    def write_worksheet(self, ws: Any) -> None:
        """openpyxl's own takes each sheet through a file, and has no place to add rows."""
        around = WorksheetWriter(ws, io.BytesIO())
        around.write()
        with self._zip.open(ws.path.lstrip("/"), "w") as entry:
            # zipfile has no setting for this. zlib takes 2.5 times as long, for a larger file.
            entry._compressor = zlib_ng.compressobj(2, wbits=-zlib_ng.MAX_WBITS)  # type: ignore[attr-defined]
            self._by_title[ws.title].splice(around.read(), entry)
        # The rest of the writer looks here for the sheet's charts.
        ws._drawing, ws._rels = SpreadsheetDrawing(), around._rels  # type: ignore[attr-defined]
        ws._drawing.charts = ws._charts
        self.manifest.append(ws)
