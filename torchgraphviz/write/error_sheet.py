"""The `Error` sheet: each quantized tensor's measured error in graph order, and a chart of it."""

import math
from typing import Any

from openpyxl.chart import LineChart, Reference
from openpyxl.chart.marker import Marker
from openpyxl.chart.series_factory import SeriesFactory
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.utils import get_column_letter

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement, TensorError
from torchgraphviz.ir.op import id_order
from torchgraphviz.write.sheets import SCALE_FORMAT, Book, Column, add_chart

_COLUMNS = (
    Column("id", 7),
    Column("name", 30),
    Column("module", 24),
    Column("kind"),
    Column("rank", 6),
    Column("local_sqnr_db", number_format="0.0", is_sqnr=True),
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
    Column("clipping_sqnr_db", number_format="0.0"),
    Column("note", 34),
    Column("chart_local", number_format="0.0"),
    Column("chart_total", number_format="0.0"),
)
_SERIES: tuple[tuple[str, Any, str], ...] = (
    ("local", "circle", "0969DA"),
    ("total", "diamond", "8250DF"),
)


def add_error_sheet(book: Book, graph: Graph, measurement: Measurement) -> None:
    """Activations first and in graph order, since that is how error accumulates."""
    ranked = sorted(
        enumerate(measurement.tensors, 1),
        key=lambda each: (graph.tensor[each[1].id].is_weight, id_order(each[1].id)),
    )
    rows = [_row(rank, error, graph, measurement) for rank, error in ranked]
    sheet = book.add_table("Error", _COLUMNS, rows)
    activations = sum(not graph.tensor[error.id].is_weight for _, error in ranked)
    groups = {"activations": range(activations), "weights": range(activations, len(rows))}
    top = 2
    for kind, places in groups.items():
        errors = [ranked[place][1] for place in places]
        if any(error.local_sqnr_db is not None for error in errors):
            title = f"SQNR of {kind} on {measurement.data_text}"
            has_total = any(error.total_sqnr_db is not None for error in errors)
            chart = _chart(sheet, places[0] + 2, places[-1] + 2, title, has_total)
            add_chart(sheet, chart, f"{get_column_letter(len(_COLUMNS) + 2)}{top}")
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
        error.clipping_sqnr_db if error.clipped_share else None,
        "; ".join(note for note, applies in notes.items() if applies),
        *map(plotted, (local, error.total_sqnr_db)),
    ]


def plotted(sqnr: float | None) -> float | None:
    """A chart draws the text `inf` as 0 dB, which is right only for the worst of values."""
    return None if sqnr is None or sqnr == math.inf else 0 if sqnr == -math.inf else sqnr


def _chart(sheet: Any, first: int, last: int, title: str, has_total: bool) -> Any:
    chart: Any = LineChart()
    for column, (name, symbol, colour) in enumerate(_SERIES[: 1 + has_total], len(_COLUMNS) - 1):
        series: Any = SeriesFactory(Reference(sheet, column, first, column, last), title=name)
        series.marker = Marker(symbol, 6, GraphicalProperties(solidFill=colour))
        series.graphicalProperties.line.noFill = True
        chart.series.append(series)
    chart.set_categories(Reference(sheet, 1, first, 1, last))
    chart.title, chart.width, chart.height = title, 24, 10
    chart.legend.position = "b"
    chart.y_axis.title, chart.x_axis.tickLblPos = "dB; lower is worse", "low"
    return chart
