"""Write-only worksheets that keep text as text and never drop a number.

The rows of tables are spliced as XML into the file that openpyxl has written, since its own cells
take ten times as long, and round a double to 16 digits.
"""

import contextlib
import io
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from html import escape
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter

from torchgraphviz.ir.text import printable
from torchgraphviz.view.marks import BAD_DB, GOOD_DB
from torchgraphviz.write.files import replacing

MAX_CELL_CHARACTERS = 32_767
_MAX_LINKS = 65_000
_SAMPLED_ROWS = 1000
_CUT_MARK = " … (cut)"
_INSIDE_ESCAPE = re.compile("(?<=_)(?=x[0-9A-Fa-f]{4}_)")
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
class CellLink:
    """A value that leads to a row of a sheet."""

    value: object
    sheet: str
    row: int


@dataclass(frozen=True)
class Shaded:
    """A value, which may be a link, on a background given as RRGGBB."""

    value: object
    colour: str


class SheetBody:
    """The rows under a header.

    `styles` has openpyxl's style id for each column, and `shade_style` gives that of a colour.
    """

    def __init__(
        self,
        file: IO[bytes],
        styles: Sequence[int],
        link_style: int,
        shade_style: Callable[[str], int],
    ) -> None:
        self._file, self._link_style = file, f' s="{link_style}"'
        self._shade_style = cache(shade_style)
        self._letters = [get_column_letter(index + 1) for index in range(len(styles))]
        self._styles = [f' s="{style}"' if style else "" for style in styles]
        self._links: list[str] = []
        self.last_row = 1

    def extend(self, rows: Iterable[Sequence[object]]) -> None:
        for row in rows:
            self.last_row += 1
            number = str(self.last_row)
            cells = []
            for value, letter, style in zip(row, self._letters, self._styles, strict=True):
                if type(value) is CellLink or type(value) is Shaded:
                    value, style = self._unwrapped(value, letter + number, style)
                if type(value) is not int and type(value) is not str and value is not None:
                    value = storable(value)
                if type(value) is str:
                    cells.append(value and f'<c r="{letter}{number}"{style}{_text(value)}')
                elif value is not None:
                    cells.append(f'<c r="{letter}{number}"{style}><v>{value!r}</v></c>')
            self._file.write(f'<row r="{number}">{"".join(cells)}</row>'.encode())

    def splice(self, sheet: bytes, into: IO[bytes]) -> None:
        head, end, tail = sheet.partition(b"</sheetData>")
        if self._links:
            links = f"<hyperlinks>{''.join(self._links)}</hyperlinks><pageMargins"
            tail = tail.replace(b"<pageMargins", links.encode())
        into.write(head)
        self._file.seek(0)
        shutil.copyfileobj(self._file, into)
        into.write(end + tail)

    def _unwrapped(self, given: CellLink | Shaded, place: str, style: str) -> tuple[object, str]:
        """The plain value and its style. A link is noted, for the end of the sheet."""
        value = given.value if isinstance(given, Shaded) else given
        if isinstance(value, CellLink):
            if len(self._links) < _MAX_LINKS:
                target = f"'{value.sheet}'!A{value.row}"
                self._links.append(f'<hyperlink ref="{place}" location="{target}"/>')
                style = self._link_style
            value = value.value
        if isinstance(given, Shaded):
            style = f' s="{self._shade_style(given.colour)}"'
        return value, style


def write_spliced(package: IO[bytes], bodies: Mapping[str, SheetBody], path: Path) -> None:
    """`bodies` are by the name of their sheet's file in the package."""
    with (
        zipfile.ZipFile(package) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as target,
    ):
        for name in source.namelist():
            with target.open(name, "w") as entry:
                if name in bodies:
                    bodies[name].splice(source.read(name), entry)
                else:
                    entry.write(source.read(name))


def storable(value: object) -> Any:
    """A cell cannot hold inf, NaN, control characters or very long text."""
    if isinstance(value, float | Real):
        if type(value) is not float and isinstance(value, Integral):
            return int(value)
        return float(value) if math.isfinite(value) else str(value)
    text = "" if value is None else printable(str(value))
    if len(text) > MAX_CELL_CHARACTERS:
        return text[: MAX_CELL_CHARACTERS - len(_CUT_MARK)] + _CUT_MARK
    return text or None


@lru_cache(maxsize=4096)
def _text(value: str) -> str:
    """Excel would read `_x0041_` as `A`, but not if it is split over two runs."""
    parts = _INSIDE_ESCAPE.split(escape(storable(value), quote=False))
    texts = [f'<t xml:space="preserve">{p}</t>' if " " in p else f"<t>{p}</t>" for p in parts]
    content = texts[0] if len(texts) == 1 else "".join(f"<r>{text}</r>" for text in texts)
    return f' t="inlineStr"><is>{content}</is></c>'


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
        self._bodies: dict[Any, SheetBody] = {}

    def add_table(
        self,
        name: str,
        columns: Sequence[Column],
        rows: Iterable[Sequence[object]],
        frozen_columns: int = 2,
    ) -> Any:
        """A sheet with a frozen, filtered header in row 1. Without rows there is none."""
        rows = iter(rows)
        if not (sample := list(islice(rows, _SAMPLED_ROWS))):
            return None
        sheet = self.create_sheet(name)
        letters = [get_column_letter(index + 1) for index in range(len(columns))]
        for letter, column in zip(letters, columns, strict=True):
            sheet.column_dimensions[letter].width = max(column.width, len(column.name) + 4) + 1
        sheet.freeze_panes = f"{letters[frozen_columns]}2"
        sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
        sheet.sheet_properties.pageSetUpPr.fitToPage = True
        numeric = [any(_is_number(row[index]) for row in sample) for index in range(len(columns))]
        # An indent keeps a heading clear of its filter's button.
        sides = [
            Alignment("right", indent=2)
            if each or column.shows_ends
            else Alignment("left", indent=1)
            for each, column in zip(numeric, columns, strict=True)
        ]
        heading = {"font": BOLD, "fill": HEADER_FILL}
        pairs = list(zip(columns, sides, strict=True))
        sheet.append([cell(sheet, each.name, alignment=side, **heading) for each, side in pairs])
        body = self._bodies[sheet] = SheetBody(
            self._scratch.enter_context(tempfile.TemporaryFile()),  # noqa: SIM115
            styles=[_style_id(sheet, *pair) for pair in zip(columns, numeric, strict=True)],
            link_style=cell(sheet, 0, font=LINK_FONT).style_id,
            shade_style=lambda colour: cell(sheet, 0, fill=PatternFill("solid", colour)).style_id,
        )
        body.extend(chain(sample, rows))
        sheet.auto_filter.ref = f"A1:{letters[-1]}{body.last_row}"
        for letter, column in zip(letters, columns, strict=True):
            if column.colour_scale or column.is_sqnr:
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


def _is_number(value: object) -> bool:
    while isinstance(value, CellLink | Shaded):
        value = value.value
    return isinstance(value, Real)


def _style_id(sheet: Any, column: Column, has_numbers: bool) -> int:
    """LibreOffice drops the indent of a number that follows another, so its format has the gap."""
    side = "right" if has_numbers or column.shows_ends else "left"
    alignment = Alignment(side, indent=0 if has_numbers else 1)
    number_format = column.number_format + ('" "' if has_numbers else "")
    return int(cell(sheet, 0, number_format=number_format, alignment=alignment).style_id)


def cell(sheet: Any, value: object, **style: Any) -> Any:
    """A cell for any value. `style` sets attributes such as `font`."""
    made = WriteOnlyCell(sheet, storable(value))
    if made.data_type in ("f", "e"):
        made.data_type = "s"
    for name, setting in style.items():
        setattr(made, name, setting)
    return made
