"""Write-only worksheets that keep text as text and never drop a number."""

import contextlib
import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter

from torchgraphviz.view.error_marks import BAD_DB, GOOD_DB
from torchgraphviz.write.files import replacing
from torchgraphviz.write.sheet_rows import Body, storable, write_spliced

MAX_ROWS = 1_048_576
SCALE_FORMAT = "0.000000E+00"
BOLD = Font("Calibri", 11, bold=True)
HEADER_FILL = PatternFill("solid", fgColor="DFEBFB")
LINK_FONT = Font("Calibri", 11, color="0969DA", underline="single")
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


@dataclass(frozen=True)
class Column:
    name: str
    width: float = 11
    number_format: str = "General"
    colour_scale: bool = False
    """White for the lowest values and blue for the highest. Red is kept for faults."""
    is_sqnr: bool = False
    """White where the error is small, and red where it swamps the values."""
    shows_ends: bool = False
    """Aligned right, so that a text too long for it loses its start."""

    def fitted(self, texts: Iterable[str]) -> "Column":
        """No wider than its texts need. Paths that are cut keep the end, where they differ."""
        longest = max(map(len, texts), default=0) + 1
        return replace(self, width=min(longest, self.width), shows_ends=longest > self.width + 4)


class Book(Workbook):
    def __init__(self, scratch: contextlib.ExitStack) -> None:
        super().__init__(write_only=True)
        self.properties.creator = "torchgraphviz"
        self._scratch = scratch
        self._bodies: dict[Any, Body] = {}

    def add_table(
        self,
        name: str,
        columns: Sequence[Column],
        rows: Iterable[Sequence[object]],
        frozen_columns: int = 2,
    ) -> Any:
        """A sheet with a frozen, filtered header in row 1."""
        sheet = self.create_sheet(name)
        letters = [get_column_letter(index + 1) for index in range(len(columns))]
        for letter, column in zip(letters, columns, strict=True):
            sheet.column_dimensions[letter].width = max(column.width, len(column.name) + 4)
        sheet.freeze_panes = f"{letters[frozen_columns]}2"
        sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
        sheet.sheet_properties.pageSetUpPr.fitToPage = True
        heading = {"font": BOLD, "fill": HEADER_FILL, "alignment": Alignment("left")}
        sheet.append([cell(sheet, column.name, **heading) for column in columns])
        body = self._bodies[sheet] = Body(
            self._scratch.enter_context(tempfile.TemporaryFile()),  # noqa: SIM115
            styles=[_style_id(sheet, column) for column in columns],
            link_style=cell(sheet, 0, font=LINK_FONT).style_id,
            shade_style=lambda colour: cell(sheet, 0, fill=PatternFill("solid", colour)).style_id,
        )
        body.extend(rows)
        sheet.auto_filter.ref = f"A1:{letters[-1]}{body.last_row}"
        for letter, column in zip(letters, columns, strict=True):
            if (column.colour_scale or column.is_sqnr) and body.last_row > 1:
                stops = _SQNR_STOPS if column.is_sqnr else _SIZE_STOPS
                rule = ColorScaleRule(**stops)  # type: ignore[no-untyped-call]
                sheet.conditional_formatting.add(f"{letter}2:{letter}{body.last_row}", rule)
        return sheet

    def write(self, path: Path) -> None:
        self.save(package := io.BytesIO())
        bodies = {sheet.path.lstrip("/"): body for sheet, body in self._bodies.items()}
        write_spliced(package, bodies, path)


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


def add_chart(sheet: Any, chart: Any, anchor: str) -> None:
    """Left unsaid, these default to true in Excel, which colours each point and covers the plot."""
    chart.varyColors = False
    for text in (chart.title, chart.legend, chart.x_axis.title, chart.y_axis.title):
        if text is not None:
            text.overlay = False
    chart.x_axis.delete = chart.y_axis.delete = False
    sheet.add_chart(chart, anchor)


def _style_id(sheet: Any, column: Column) -> int:
    style = {"alignment": Alignment("right", indent=1)} if column.shows_ends else {}
    return int(cell(sheet, 0, number_format=column.number_format, **style).style_id)


def cell(sheet: Any, value: object, **style: Any) -> Any:
    """A cell for any value. `style` sets attributes such as `font`."""
    made = WriteOnlyCell(sheet, storable(value))
    if made.data_type in ("f", "e"):
        made.data_type = "s"
    for name, setting in style.items():
        setattr(made, name, setting)
    return made
