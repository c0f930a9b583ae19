"""The sheets of a measured model, with their charts: `Error`, `Blame` and `Histograms`."""

import math
from collections.abc import Iterator
from typing import Any

from openpyxl.chart import BarChart, LineChart
from openpyxl.chart.marker import Marker
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.utils import get_column_letter

from torchgraphviz.ir import Graph, id_order
from torchgraphviz.ir.text import shortened
from torchgraphviz.results.blame import Blame, BlamedTensor, Histogram
from torchgraphviz.results.localization import Localization
from torchgraphviz.results.measurement import Measurement, TensorError
from torchgraphviz.write.charts import BLUE, RED, add_chart, column_range, series
from torchgraphviz.write.columns import (
    Column,
    Row,
    decibel_column,
    in_order,
    path_column,
    scale_column,
)
from torchgraphviz.write.sheets import Book, SheetTable
from torchgraphviz.write.tensor_facts import PLAN_ENTRY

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
_BACKEND_COLUMNS = (
    Column("id"),
    Column("name"),
    path_column("module"),
    Column("outcome"),
    decibel_column("sqnr_db", is_shaded=True),
    Column("steps", digits=3),
    Column("source", 90),
)
_SERIES: tuple[tuple[str, Any, str], ...] = (
    ("local", "circle", BLUE),
    ("total", "diamond", "8250DF"),
)
_BLAME_COLUMNS = (
    Column("rank"),
    Column("id"),
    path_column("name", 20),
    path_column("module"),
    decibel_column("alone_sqnr_db", is_shaded=True),
    Column("alone_metric", digits=3),
    Column("cause_kind"),
    Column("cause", 56, wraps=True),
    PLAN_ENTRY,
    Column("reader_entries", 60),
    decibel_column("estimated_sqnr_db"),
    Column("estimated_kl", digits=3),
    decibel_column("local_sqnr_db"),
    Column("kind"),
    Column("encoding"),
    Column("names"),
    Column("converted_name"),
    Column("chart_label"),
    Column("chart_damage", digits=3),
)
_BIN_COLUMNS = (
    Column("rank"),
    Column("id"),
    Column("unit"),
    Column("bin_start", digits=3),
    Column("within_range"),
    Column("clipped"),
)
_ROWS_A_CHART = 16


def add_error_sheet(book: Book, graph: Graph, measurement: Measurement) -> None:
    """Activations first and in graph order, since that is how error accumulates."""
    ranked = sorted(
        enumerate(measurement.tensors, 1),
        key=lambda each: (graph.tensor[each[1].id].is_weight, id_order(each[1].id)),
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


def add_blame_sheets(book: Book, blame: Blame) -> None:
    """The chart goes below the causes, since only the listed entries have one."""
    listed = [_blame_row(rank, each) for rank, each in enumerate(blame.tensors, 1)]
    rest = [_blame_row(None, each) for each in blame.others]
    table = book.add_table("Blame", _BLAME_COLUMNS, [*listed, *rest], frozen_columns=4)
    if listed:
        title = f"Damage to the output by each tensor alone, on {blame.data_text}"
        anchor = f"{get_column_letter(table.position('cause_kind') + 1)}{len(listed) + 3}"
        add_chart(table.sheet, _damage_chart(table, blame), title, anchor)
    _add_histograms(book, blame)


def _blame_row(rank: int | None, entry: BlamedTensor) -> Row:
    cells = {
        **vars(entry),
        "rank": rank,
        "alone_metric": entry.alone.value if entry.alone and entry.alone.name != "sqnr" else None,
        "names": ", ".join(entry.names),
        "reader_entries": f"[{', '.join(entry.reader_entries)}]" if entry.reader_entries else None,
    }
    if rank:
        cells |= {"chart_label": _label(entry), "chart_damage": _damage(entry)}
    return in_order(_BLAME_COLUMNS, cells)


def _label(entry: BlamedTensor) -> str:
    return f"{entry.id} {shortened(entry.name, 50)}"


def _damage(entry: BlamedTensor) -> float | None:
    """A longer bar is worse. Noise beyond the signal's own energy is cut off there."""
    if entry.alone and entry.alone.name == "kl":
        return entry.alone.value
    return None if entry.alone_sqnr_db is None else 10 ** (-max(entry.alone_sqnr_db, 0) / 10)


def _damage_chart(table: SheetTable, blame: Blame) -> Any:
    rows = range(len(blame.tensors))
    values, labels = (column_range(table, name, rows) for name in ("chart_damage", "chart_label"))
    chart: Any = BarChart(barDir="bar", gapWidth=50, ser=[series("damage", values, labels, RED)])
    is_kl = blame.whole is not None and blame.whole.name == "kl"
    chart.y_axis.title = "KL divergence" if is_kl else "noise as a share of the output's energy"
    chart.y_axis.number_format, chart.y_axis.crosses = "General", "max"
    chart.x_axis.scaling.orientation = "maxMin"
    chart.legend, chart.width, chart.height = None, 13, 9
    return chart


def _add_histograms(book: Book, blame: Blame) -> None:
    shown = [(rank, e, e.histogram) for rank, e in enumerate(blame.tensors, 1) if e.histogram]
    if not shown:
        return
    rows = [row for rank, entry, histogram in shown for row in _bins(rank, entry.id, histogram)]
    table = book.add_table("Histograms", _BIN_COLUMNS, rows)
    start = 0
    for place, (rank, entry, histogram) in enumerate(shown):
        own = range(start, start + len(histogram.counts))
        title = f"#{rank} {_label(entry)}\n{histogram.caption}"
        anchor = table.beside(2 + place * _ROWS_A_CHART)
        add_chart(table.sheet, _histogram_chart(table, own), title, anchor)
        start = own.stop


def _bins(rank: int, id: str, histogram: Histogram) -> Iterator[list[object]]:
    """A logarithmic axis cannot show zero, so an empty bin has empty cells."""
    width = (histogram.high - histogram.low) / len(histogram.counts)
    for at, (count, clipped) in enumerate(zip(histogram.counts, histogram.clipped, strict=True)):
        start = histogram.low + at * width
        yield [rank, id, histogram.unit, start, count - clipped or None, clipped or None]


def _histogram_chart(table: SheetTable, rows: range) -> Any:
    starts = column_range(table, "bin_start", rows)
    within = series("within the range", column_range(table, "within_range", rows), starts, BLUE)
    clipped = series("clipped", column_range(table, "clipped", rows), starts, RED)
    chart: Any = BarChart(gapWidth=10, overlap=100, ser=[within, clipped])
    # The axis starts below 1, or a bin with a single value would have no height.
    chart.y_axis.scaling.logBase, chart.y_axis.scaling.min = 10, 0.1
    chart.y_axis.number_format = '[<1]"";#,##0'
    chart.x_axis.crosses, chart.x_axis.tickLblSkip = "min", 8
    chart.legend.position, chart.width, chart.height = "b", 20, 7.5
    return chart


def add_backend_sheet(book: Book, located: Localization) -> None:
    rows = (
        [
            op.id,
            op.name,
            op.module,
            "differs" if op.differs else "agrees",
            op.sqnr_db,
            op.steps,
            op.source,
        ]
        for op in located.ops
    )
    if located.ops:
        book.add_table("Backend", _BACKEND_COLUMNS, rows, frozen_columns=2)
