"""Charts that carry their own values, since a preview draws them without reading any cell."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from openpyxl.chart import Reference
from openpyxl.chart.data_source import (
    AxDataSource,
    NumData,
    NumDataSource,
    NumRef,
    NumVal,
    StrData,
    StrRef,
    StrVal,
)
from openpyxl.chart.series import Series, SeriesLabel
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.drawing.text import CharacterProperties

from torchgraphviz.write.cells import CellLink, storable
from torchgraphviz.write.sheets import SheetTable

BLUE, RED, GREY = "0969DA", "CF222E", "6E7781"


class CellRange(NamedTuple):
    """Cells of one column, and what they hold."""

    address: str
    values: Sequence[object]


def cell_range(sheet: Any, column: int, first_row: int, values: Sequence[object]) -> CellRange:
    """Columns and rows count from 1, as in a sheet."""
    reference = Reference(sheet, column, first_row, column, first_row + len(values) - 1)
    plain = (value.value if isinstance(value, CellLink) else value for value in values)
    return CellRange(str(reference), [storable(value) for value in plain])


def column_range(table: SheetTable, name: str, rows: range) -> CellRange:
    """`rows` count from 0, as in the table's data."""
    position = table.position(name)
    values = [table.rows[row][position] for row in rows]
    return cell_range(table.sheet, position + 1, rows.start + 2, values)


def series(title: str, values: CellRange, labels: CellRange, colour: str) -> Any:
    made: Any = Series(tx=SeriesLabel(v=title), val=NumDataSource(_numbers(values)))
    if any(isinstance(label, str) for label in labels.values):
        points = [StrVal(index, str(label or "")) for index, label in enumerate(labels.values)]
        made.cat = AxDataSource(strRef=StrRef(labels.address, StrData(len(points), points)))
    else:
        made.cat = AxDataSource(numRef=_numbers(labels))
    made.graphicalProperties = GraphicalProperties(solidFill=colour)
    made.invertIfNegative = made.smooth = False
    return made


def _numbers(cells: CellRange) -> NumRef:
    points = [
        NumVal(index, v=repr(value))
        for index, value in enumerate(cells.values)
        if isinstance(value, int | float)
    ]
    return NumRef(cells.address, NumData("General", len(cells.values), points))


def add_chart(sheet: Any, chart: Any, title: str, anchor: str) -> None:
    """The title's first line is bold. At the default size it would leave no room for the plot."""
    chart.title = title
    for number, paragraph in enumerate(chart.title.tx.rich.p):
        paragraph.r[0].rPr = CharacterProperties(sz=1100, b=number == 0)
    # Left unsaid, these default to true in Excel, which colours each point and covers the plot.
    chart.varyColors = False
    for text in (chart.title, chart.legend, chart.x_axis.title, chart.y_axis.title):
        if text is not None:
            text.overlay = False
    chart.x_axis.delete = chart.y_axis.delete = False
    sheet.add_chart(chart, anchor)


def plotted(sqnr: float | None) -> float | None:
    """A chart draws the text `inf` as 0 dB, which is right only for the worst of values."""
    if sqnr == math.inf:
        return None
    return 0 if sqnr == -math.inf else sqnr
