"""Write-only worksheets that keep text as text and never drop a number."""

import contextlib
import io
import tempfile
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

from torchgraphviz.write.files import replacing
from torchgraphviz.write.sheet_rows import Body, storable, write_spliced

MAX_ROWS = 1_048_576
SCALE_FORMAT = "0.000000E+00"
BOLD = Font("Calibri", 11, bold=True)
HEADER_FILL = PatternFill("solid", fgColor="DFEBFB")
_LINK_FONT = Font("Calibri", 11, color="0969DA", underline="single")


@dataclass(frozen=True)
class Column:
    name: str
    width: float = 11
    number_format: str = "General"
    colour_scale: bool = False
    """Blue for the lowest values and red for the highest, white around the median."""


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
            [cell(sheet, 0, number_format=column.number_format).style_id for column in columns],
            cell(sheet, 0, font=_LINK_FONT).style_id,
        )
        body.extend(rows)
        sheet.auto_filter.ref = f"A1:{letters[-1]}{body.last_row}"
        for letter, column in zip(letters, columns, strict=True):
            if column.colour_scale and body.last_row > 1:
                rule = ColorScaleRule(
                    "min", None, "9EC5FE", "percentile", 50, "FFFFFF", "max", None, "F8696B"
                )  # type: ignore[no-untyped-call]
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
        except SerialisationError as error:  # how lxml reports a full disk
            raise OSError(str(error)) from error
        finally:
            for sheet in book.worksheets:
                # Each streams to a temporary file, and complains if it is just dropped.
                with contextlib.suppress(Exception):
                    sheet.close()


def cell(sheet: Any, value: object, **style: Any) -> Any:
    """A cell for any value. `style` sets attributes such as `font`."""
    made = WriteOnlyCell(sheet, storable(value))
    if made.data_type in ("f", "e"):
        made.data_type = "s"
    for name, setting in style.items():
        setattr(made, name, setting)
    return made
