"""The sheet `Error`, with its charts."""

import math
from typing import Any

from openpyxl.chart import LineChart
from openpyxl.chart.marker import Marker
from openpyxl.chart.shapes import GraphicalProperties

from torchgraphviz.ir import Graph, id_order
from torchgraphviz.ir.measured import TensorError
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.write.charts import BLUE, add_chart, column_range, plotted, series
from torchgraphviz.write.columns import (
    Column,
    decibel_column,
    in_order,
    path_column,
    scale_column,
)
from torchgraphviz.write.sheets import Book, SheetTable

_ERROR_COLUMNS = (
    Column("id"),
    path_column("name", 24),
    path_column("module"),
    Column("kind"),
    Column("rank"),
    decibel_column("local_sqnr_db", is_shaded=True),
    decibel_column("total_sqnr_db"),
    Column("rmse_over_scale", digits=3),
    Column("clipped_share", fixed_format="0.00%"),
    Column("levels_used"),
    Column("bits"),
    scale_column("scale"),
    Column("observed_min"),
    Column("observed_max"),
    Column("real_min"),
    Column("real_max"),
    decibel_column("clipping_sqnr_db"),
    Column("note"),
    decibel_column("chart_local"),
    decibel_column("chart_total"),
)
_SERIES: tuple[tuple[str, Any, str], ...] = (
    ("local", "circle", BLUE),
    ("total", "diamond", "8250DF"),
)


def add_error_sheet(book: Book, graph: Graph, measurement: Measurement) -> None:
    """Activations first and in graph order, since that is how error accumulates."""
    ranked = sorted(
        enumerate(measurement.tensors, 1),
        key=lambda pair: (graph.tensor[pair[1].id].is_weight, id_order(pair[1].id)),
    )
    rows = [_error_row(rank, error, graph, measurement) for rank, error in ranked]
    table = book.add_table("Error", _ERROR_COLUMNS, rows)
    activations = sum(not graph.tensor[error.id].is_weight for _, error in ranked)
    groups = {"activations": range(activations), "weights": range(activations, len(rows))}
    top = 2
    for kind, places in groups.items():
        errors = [ranked[place][1] for place in places]
        if any(error.local_sqnr_db is not None for error in errors):
            title = f"SQNR of {kind} on {measurement.data_text}"
            has_total = any(error.total_sqnr_db is not None for error in errors)
            add_chart(table.sheet, _error_chart(table, places, has_total), title, table.beside(top))
            top += 22


def _error_row(
    rank: int, error: TensorError, graph: Graph, measurement: Measurement
) -> list[object]:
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
    cells = {
        **vars(error),
        "kind": "weight" if tensor.is_weight else "activation",
        "rank": None if local is None else rank,
        "bits": encoding.bits,
        "clipping_sqnr_db": error.clipping_sqnr_db if error.clipped_share else None,
        "note": "; ".join(note for note, applies in notes.items() if applies),
        "chart_local": plotted(local),
        "chart_total": plotted(error.total_sqnr_db),
    }
    if summary:
        cells |= {"real_min": summary.real_min, "real_max": summary.real_max}
        if summary.count == 1:
            cells["scale"] = summary.scale_min
    return in_order(_ERROR_COLUMNS, cells)


def _error_chart(table: SheetTable, rows: range, has_total: bool) -> Any:
    chart: Any = LineChart()
    for name, symbol, colour in _SERIES if has_total else _SERIES[:1]:
        values = column_range(table, f"chart_{name}", rows)
        points = series(name, values, column_range(table, "id", rows), colour)
        points.marker = Marker(symbol, 6, GraphicalProperties(solidFill=colour))
        points.graphicalProperties.line.noFill = True
        chart.series.append(points)
    chart.width, chart.height, chart.legend.position = 24, 10, "b"
    chart.y_axis.title, chart.x_axis.tickLblPos = "dB; lower is worse", "low"
    return chart
