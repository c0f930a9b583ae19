"""How a result shows itself. It says once what it has to say, as sections.

A result that derives from `Printed` gets its text for a terminal and its HTML for a notebook here.
"""

import abc
import base64
import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchgraphviz.ir.text import aligned, printable

BRIEF = 10
"""How many entries of a list are shown unasked."""
_TEXT_WIDTH = 94


class Section(NamedTuple):
    lines: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    """Its first row is the heading."""
    title: str = ""
    has_remarks: bool = False
    """The table's last column holds sentences, which a terminal puts below their row."""


class Printed(abc.ABC):
    @abc.abstractmethod
    def contents(self, most: int | None) -> Iterable[Section]:
        """The sections, with at most `most` entries in each list, or all of them."""

    def text(self, most: int | None = None) -> str:
        """The sections as text, with at most `most` entries in each list, or all of them."""
        return plain_text(self.contents(most))

    def __repr__(self) -> str:
        return self.text(BRIEF)

    def _repr_html_(self) -> str:
        return sections_html(self.contents(BRIEF))


def plain_text(sections: Iterable[Section]) -> str:
    blocks = []
    for section in sections:
        lines = [*map(printable, section.lines), *_table_lines(section)]
        if lines and section.title:
            lines = [section.title, *(f"  {line}" for line in lines)]
        if lines:
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def sections_html(sections: Iterable[Section]) -> str:
    return "".join(map(_section_html, sections))


def image_html(svg: str | None, description: str) -> str:
    """A notebook scales an image to its width, where it would crop an inline SVG."""
    if svg is None:
        return ""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="{description}" style="max-width:100%;height:auto" src="{source}">'


def _table_lines(section: Section) -> list[str]:
    if not section.has_remarks:
        return aligned(section.table).splitlines()
    rows = aligned([row[:-1] for row in section.table]).splitlines()
    lines = rows[:1]
    for line, (*_, remark) in zip(rows[1:], section.table[1:], strict=True):
        # Only the first paragraph is prose. The rest are there to be copied, and stay whole.
        prose, *verbatim = map(printable, remark.split("\n"))
        lines += [
            line,
            *(" " * 6 + part for part in (*textwrap.wrap(prose, _TEXT_WIDTH), *verbatim)),
        ]
    return lines


def _section_html(section: Section) -> str:
    def tagged(tag: str, texts: Iterable[str]) -> str:
        escaped = (html.escape("\n".join(map(printable, text.split("\n")))) for text in texts)
        style = "text-align:left;white-space:pre-wrap"
        return "".join(f'<{tag} style="{style}">{text}</{tag}>' for text in escaped)

    rows = (tagged("td" if number else "th", row) for number, row in enumerate(section.table))
    body = tagged("p", section.lines)
    if section.table:
        body += f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    return tagged("h4", [section.title]) + body if body and section.title else body
