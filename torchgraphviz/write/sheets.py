"""Write-only worksheets that keep text as text and never drop a number."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lxml.etree import SerialisationError
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.hyperlink import Hyperlink

from torchgraphviz.ir.text import printable
from torchgraphviz.write.files import replacing

MAX_ROWS = 1_048_576
MAX_CELL_CHARACTERS = 32_767
SCALE_FORMAT = "0.000000E+00"
_MAX_LINKS = 65_000
_CUT_MARK = " … (cut)"
BOLD = Font("Calibri", 11, bold=True)
HEADER_FILL = PatternFill("solid", fgColor="DFEBFB")


@dataclass(frozen=True)
class Column:
    name: str
    width: float = 11
    number_format: str | None = None
    colour_scale: bool = False
    """Blue for the lowest values and red for the highest, white around the median."""


@dataclass(frozen=True)
class Link:
    """A value that leads to a row of a sheet."""

    value: object
    sheet: str
    row: int


@contextlib.contextmanager
def new_workbook(path: Path) -> Iterator[Workbook]:
    """A workbook that replaces `path` once it is complete."""
    book = Workbook(write_only=True)
    book.properties.creator = "torchgraphviz"
    try:
        with replacing(path) as draft:
            draft.touch()  # so that an unwritable folder is found before the work is done
            try:
                yield book
                book.save(draft)
            except SerialisationError as error:  # how lxml reports a full disk
                raise OSError(str(error)) from error
    except BaseException:
        for sheet in book.worksheets:
            # Each streams to a temporary file, and complains if it is just dropped.
            with contextlib.suppress(Exception):
                sheet.close()
        raise


def cell(sheet: Any, value: object, **style: Any) -> Any:
    """A cell for any value. `style` sets attributes such as `font`."""
    made = WriteOnlyCell(sheet, _storable(value))
    if made.data_type in ("f", "e"):
        made.data_type = "s"
    for name, setting in style.items():
        setattr(made, name, setting)
    return made


def add_table(
    book: Workbook,
    name: str,
    columns: Sequence[Column],
    rows: Iterable[Sequence[object]],
    frozen_columns: int = 2,
) -> tuple[Any, int]:
    """A sheet with a frozen, filtered header in row 1. Returns it and its last row."""
    sheet = book.create_sheet(name)
    for index, column in enumerate(columns, 1):
        sheet.column_dimensions[get_column_letter(index)].width = max(
            column.width, len(column.name) + 4
        )
    sheet.freeze_panes = f"{get_column_letter(frozen_columns + 1)}2"
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
    heading = {"font": BOLD, "fill": HEADER_FILL, "alignment": Alignment("left")}
    sheet.append([cell(sheet, column.name, **heading) for column in columns])
    # A row is written as it is appended, so one styled cell serves a whole column.
    formatted = [c.number_format and cell(sheet, 0, number_format=c.number_format) for c in columns]
    link_font = Font("Calibri", 11, color="0969DA", underline="single")
    last_row, links = 1, 0
    for row in rows:
        last_row += 1
        cells: list[object] = []
        for value, template in zip(row, formatted, strict=True):
            if type(value) is Link and (links := links + 1) <= _MAX_LINKS:
                cells.append(linked := cell(sheet, value.value, font=link_font))
                linked.hyperlink = Hyperlink("", location=f"'{value.sheet}'!A{value.row}")
                continue
            plain = _storable(value.value if type(value) is Link else value)
            if type(plain) is str:
                cells.append(cell(sheet, plain) if plain[0] in "=#" else plain)
            elif template and plain is not None:
                template.value = plain
                cells.append(template)
            else:
                cells.append(plain)
        sheet.append(cells)
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{last_row}"
    for index, column in enumerate(columns, 1):
        if column.colour_scale and last_row > 1:
            letter = get_column_letter(index)
            rule = ColorScaleRule(
                "min", None, "9EC5FE", "percentile", 50, "FFFFFF", "max", None, "F8696B"
            )  # type: ignore[no-untyped-call]
            sheet.conditional_formatting.add(f"{letter}2:{letter}{last_row}", rule)
    return sheet, last_row


def _storable(value: object) -> Any:
    """openpyxl would leave inf and NaN empty, raise on control characters and cut long text."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bool):
        return value
    text = printable(str(value))
    if len(text) > MAX_CELL_CHARACTERS:
        return text[: MAX_CELL_CHARACTERS - len(_CUT_MARK)] + _CUT_MARK
    return text or None
