"""The rows of tables as worksheet XML, spliced into the file that openpyxl has written.

openpyxl's own cells take ten times as long, and round a double to 16 digits.
"""

import math
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from html import escape
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any

from openpyxl.utils import get_column_letter

from torchgraphviz.ir.text import printable

MAX_CELL_CHARACTERS = 32_767
_MAX_LINKS = 65_000
_CUT_MARK = " … (cut)"
_INSIDE_ESCAPE = re.compile("(?<=_)(?=x[0-9A-Fa-f]{4}_)")


@dataclass(frozen=True)
class Link:
    """A value that leads to a row of a sheet."""

    value: object
    sheet: str
    row: int


@dataclass(frozen=True)
class Shaded:
    """A value, which may be a link, on a background given as RRGGBB."""

    value: object
    colour: str


class Body:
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
                if type(value) is Link or type(value) is Shaded:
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

    def _unwrapped(self, given: Link | Shaded, place: str, style: str) -> tuple[object, str]:
        """The plain value and its style. A link is noted, for the end of the sheet."""
        value = given.value if isinstance(given, Shaded) else given
        if isinstance(value, Link):
            if len(self._links) < _MAX_LINKS:
                target = f"'{value.sheet}'!A{value.row}"
                self._links.append(f'<hyperlink ref="{place}" location="{target}"/>')
                style = self._link_style
            value = value.value
        if isinstance(given, Shaded):
            style = f' s="{self._shade_style(given.colour)}"'
        return value, style


def write_spliced(package: IO[bytes], bodies: Mapping[str, Body], path: Path) -> None:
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
