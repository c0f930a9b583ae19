"""The `Error` sheet: each quantized tensor's measured error in graph order, and a chart of it."""

import math
from collections.abc import Iterable
from typing import Any

from openpyxl import Workbook
from openpyxl.chart import ScatterChart
from openpyxl.chart.data_source import AxDataSource, NumData, NumDataSource, NumVal
from openpyxl.chart.marker import Marker
from openpyxl.chart.series import Series, SeriesLabel
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.drawing.line import LineProperties
from openpyxl.utils import get_column_letter

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement, TensorError
from torchgraphviz.ir.op import id_order
from torchgraphviz.write.sheets import SCALE_FORMAT, Column, add_table

_COLUMNS = (
    Column("id", 7),
    Column("name", 30),
    Column("module", 24),
    Column("kind"),
    Column("rank", 6),
    Column("local_sqnr_db", number_format="0.0"),
    Column("total_sqnr_db", number_format="0.0"),
    Column("rmse_over_scale", number_format="0.000"),
    Column("clipped_share", number_format="0.00%"),
    Column("levels_used"),
    Column("bits", 6),
    Column("scale", 14, SCALE_FORMAT),
    Column("observed_min"),
    Column("observed_max"),
    Column("real_min"),
    Column("real_max"),
    Column("note", 34),
)
_SERIES: tuple[tuple[str, Any, str], ...] = (
    ("local_sqnr_db", "circle", "0969DA"),
    ("total_sqnr_db", "diamond", "CF222E"),
)


def add_error_sheet(book: Workbook, graph: Graph, measurement: Measurement) -> None:
    """Activations first and in graph order, since that is how error accumulates."""
    ranked = sorted(
        enumerate(measurement.tensors, 1),
        key=lambda each: (graph.tensor[each[1].id].is_weight, id_order(each[1].id)),
    )
    rows = [_row(rank, error, graph, measurement) for rank, error in ranked]
    sheet, _ = add_table(book, "Error", _COLUMNS, rows)
    activations = sum(not graph.tensor[error.id].is_weight for _, error in ranked)
    groups = {"activations": range(activations), "weights": range(activations, len(rows))}
    top = 2
    for kind, places in groups.items():
        errors = {place + 2: ranked[place][1] for place in places}
        if chart := _chart(errors, f"SQNR of {kind} on {measurement.data_text}"):
            sheet.add_chart(chart, f"{get_column_letter(len(_COLUMNS) + 2)}{top}")
            top += 22


def _row(rank: int, error: TensorError, graph: Graph, measurement: Measurement) -> list[object]:
    tensor = graph.tensor[error.id]
    encoding = tensor.encodings[error.encoding_index]
    summary, local = encoding.summary, error.local_sqnr_db
    notes = {
        "exact: already on the grid": local == math.inf,
        "no float weight to compare with": local is None and tensor.is_stored,
        "not measured": local is None and not tensor.is_stored,
        "not in the reference": error.id in measurement.unmatched,
        "random data": measurement.is_random and not tensor.is_weight,
    }
    return [
        *(error.id, error.name, error.module, "weight" if tensor.is_weight else "activation"),
        *(None if local is None else rank, local, error.total_sqnr_db, error.rmse_over_scale),
        *(error.clipped_share, error.levels_used, encoding.bits),
        summary.scale_min if summary and summary.count == 1 else None,
        *(error.observed_min, error.observed_max),
        *((summary.real_min, summary.real_max) if summary else (None, None)),
        "; ".join(note for note, applies in notes.items() if applies),
    ]


def _chart(errors: dict[int, TensorError], title: str) -> Any:
    """The points are the chart's own: it would draw the text `inf` in a cell as 0 dB."""
    chart: Any = ScatterChart()
    for field, symbol, colour in _SERIES:
        values = {row: getattr(error, field) for row, error in errors.items()}
        # Values that are not finite are the worst of all, so they are drawn at 0 dB.
        points = {
            r: 0 if v == -math.inf else v for r, v in values.items() if v not in (None, math.inf)
        }
        if points:
            series = Series(
                tx=SeriesLabel(v=field),
                xVal=AxDataSource(numLit=_numbers(points)),
                yVal=NumDataSource(numLit=_numbers(points.values())),
                marker=Marker(symbol, 6, GraphicalProperties(solidFill=colour)),
            )
            series.graphicalProperties = GraphicalProperties(ln=LineProperties(noFill=True))
            chart.series.append(series)
    chart.title, chart.width, chart.height = title, 24, 10
    chart.title.overlay, chart.legend.position = False, "b"
    for axis, label in ((chart.x_axis, "row of this sheet"), (chart.y_axis, "dB; lower is worse")):
        axis.title, axis.delete, axis.tickLblPos, axis.majorGridlines = label, False, "low", None
    chart.x_axis.scaling.min, chart.x_axis.scaling.max = (
        min(errors, default=1) - 1,
        max(errors, default=1) + 1,
    )
    return chart if chart.series else None


def _numbers(values: Iterable[float]) -> NumData:
    points = [NumVal(idx=index, v=str(round(value, 2))) for index, value in enumerate(values)]
    return NumData(formatCode="General", ptCount=len(points), pt=points)
