"""The sheets of a measured model, with their charts: `Error`, `Blame` and `Histograms`."""

import math
from collections.abc import Iterator
from typing import Any

from openpyxl.chart import BarChart, LineChart, Reference
from openpyxl.chart.marker import Marker
from openpyxl.chart.series_factory import SeriesFactory
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.drawing.text import CharacterProperties
from openpyxl.utils import get_column_letter

from torchgraphviz.ir import Graph, id_order
from torchgraphviz.ir.text import shortened
from torchgraphviz.results.blame import Blame, BlamedTensor, Histogram
from torchgraphviz.results.localization import Localization
from torchgraphviz.results.measurement import Measurement, TensorError
from torchgraphviz.write.sheets import SCALE_FORMAT, Book, Column, add_chart

_ERROR_COLUMNS = (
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
_BACKEND_COLUMNS = (
    Column("id", 7),
    Column("name", 30),
    Column("module", 40),
    Column("outcome"),
    Column("sqnr_db", number_format="0.0", is_sqnr=True),
    Column("steps", number_format="0.0"),
    Column("source", 60),
)
_SERIES: tuple[tuple[str, Any, str], ...] = (
    ("local", "circle", "0969DA"),
    ("total", "diamond", "8250DF"),
)
_BLAME_COLUMNS = (
    Column("rank", 6),
    Column("id", 7),
    Column("name", 34),
    Column("alone_sqnr_db", number_format="0.0", is_sqnr=True),
    Column("alone_metric", number_format="0.0000"),
    Column("estimated_sqnr_db", number_format="0.0"),
    Column("estimated_kl", number_format="0.0000"),
    Column("cause_kind"),
    Column("cause", 160),
    Column("local_sqnr_db", number_format="0.0"),
    Column("kind"),
    Column("encoding", 30),
    Column("module", 30),
    Column("names", 30),
    Column("chart_label", 30),
    Column("chart_damage", number_format="0.0000"),
)
_BIN_COLUMNS = (
    Column("rank", 6),
    Column("id", 7),
    Column("unit", 6),
    Column("bin_start", number_format="0.00"),
    Column("within_range"),
    Column("clipped"),
)
_BLUE, _RED = "0969DA", "CF222E"
_ROWS_A_CHART = 16


def add_error_sheet(book: Book, graph: Graph, measurement: Measurement) -> None:
    """Activations first and in graph order, since that is how error accumulates."""
    ranked = sorted(
        enumerate(measurement.tensors, 1),
        key=lambda each: (graph.tensor[each[1].id].is_weight, id_order(each[1].id)),
    )
    rows = [_error_row(rank, error, graph, measurement) for rank, error in ranked]
    sheet = book.add_table("Error", _ERROR_COLUMNS, rows)
    activations = sum(not graph.tensor[error.id].is_weight for _, error in ranked)
    groups = {"activations": range(activations), "weights": range(activations, len(rows))}
    top = 2
    for kind, places in groups.items():
        errors = [ranked[place][1] for place in places]
        if any(error.local_sqnr_db is not None for error in errors):
            title = f"SQNR of {kind} on {measurement.data_text}"
            has_total = any(error.total_sqnr_db is not None for error in errors)
            chart = _error_chart(sheet, places[0] + 2, places[-1] + 2, title, has_total)
            add_chart(sheet, chart, f"{get_column_letter(len(_ERROR_COLUMNS) + 2)}{top}")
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


def _error_chart(sheet: Any, first: int, last: int, title: str, has_total: bool) -> Any:
    chart: Any = LineChart()
    for column, (name, symbol, colour) in enumerate(
        _SERIES[: 1 + has_total], len(_ERROR_COLUMNS) - 1
    ):
        series: Any = SeriesFactory(Reference(sheet, column, first, column, last), title=name)
        series.marker = Marker(symbol, 6, GraphicalProperties(solidFill=colour))
        series.graphicalProperties.line.noFill = True
        chart.series.append(series)
    chart.set_categories(Reference(sheet, 1, first, 1, last))
    chart.title, chart.width, chart.height = title, 24, 10
    chart.legend.position = "b"
    chart.y_axis.title, chart.x_axis.tickLblPos = "dB; lower is worse", "low"
    return chart


def add_blame_sheets(book: Book, blame: Blame) -> None:
    """The chart goes below the causes, since only the listed entries have one."""
    listed = [_blame_row(rank, each) for rank, each in enumerate(blame.tensors, 1)]
    rest = [_blame_row(None, each) for each in blame.others]
    sheet = book.add_table("Blame", _BLAME_COLUMNS, [*listed, *rest], frozen_columns=3)
    if listed:
        add_chart(sheet, _damage_chart(sheet, blame), f"H{len(listed) + 3}")
    _add_histograms(book, blame)


def _blame_row(rank: int | None, entry: BlamedTensor) -> list[object]:
    other = entry.alone.value if entry.alone and entry.alone.name != "sqnr" else None
    return [
        *(rank, entry.id, entry.name, entry.alone_sqnr_db, other),
        *(entry.estimated_sqnr_db, entry.estimated_kl, entry.cause_kind, entry.cause),
        *(entry.local_sqnr_db, entry.kind, entry.encoding, entry.module, ", ".join(entry.names)),
        *((_label(entry), _damage(entry)) if rank else (None, None)),
    ]


def _label(entry: BlamedTensor) -> str:
    return f"{entry.id} {shortened(entry.name, 50)}"


def _damage(entry: BlamedTensor) -> float | None:
    """A longer bar is worse. Noise beyond the signal's own energy is cut off there."""
    if entry.alone and entry.alone.name == "kl":
        return entry.alone.value
    return None if entry.alone_sqnr_db is None else 10 ** (-max(entry.alone_sqnr_db, 0) / 10)


def _damage_chart(sheet: Any, blame: Blame) -> Any:
    last, column = len(blame.tensors) + 1, len(_BLAME_COLUMNS)
    chart: Any = BarChart(barDir="bar", gapWidth=50)
    chart.series.append(_series(Reference(sheet, column, 2, column, last), "damage", _RED))
    chart.set_categories(Reference(sheet, column - 1, 2, column - 1, last))
    _set_title(chart, f"Damage to the output by each decision alone, on {blame.data_text}")
    is_kl = blame.whole is not None and blame.whole.name == "kl"
    chart.y_axis.title = "KL divergence" if is_kl else "noise as a share of the output's energy"
    chart.y_axis.number_format, chart.y_axis.crosses = "General", "max"
    chart.x_axis.scaling.orientation = "maxMin"
    chart.legend, chart.width, chart.height = None, 20, 10
    return chart


def _add_histograms(book: Book, blame: Blame) -> None:
    shown = [(rank, e, e.histogram) for rank, e in enumerate(blame.tensors, 1) if e.histogram]
    if not shown:
        return
    rows = (row for rank, entry, histogram in shown for row in _bins(rank, entry.id, histogram))
    sheet = book.add_table("Histograms", _BIN_COLUMNS, rows)
    first = 2
    for place, (rank, entry, histogram) in enumerate(shown):
        last = first + len(histogram.counts) - 1
        chart = _histogram_chart(sheet, first, last)
        _set_title(chart, f"#{rank} {_label(entry)}\n{histogram.caption}")
        add_chart(sheet, chart, f"H{2 + place * _ROWS_A_CHART}")
        first = last + 1


def _bins(rank: int, id: str, histogram: Histogram) -> Iterator[list[object]]:
    """A logarithmic axis cannot show zero, so an empty bin has empty cells."""
    width = (histogram.high - histogram.low) / len(histogram.counts)
    for at, (count, clipped) in enumerate(zip(histogram.counts, histogram.clipped, strict=True)):
        start = histogram.low + at * width
        yield [rank, id, histogram.unit, start, count - clipped or None, clipped or None]


def _histogram_chart(sheet: Any, first: int, last: int) -> Any:
    chart: Any = BarChart(gapWidth=10, overlap=100)
    for column, name, colour in ((5, "within the range", _BLUE), (6, "clipped", _RED)):
        chart.series.append(_series(Reference(sheet, column, first, column, last), name, colour))
    chart.set_categories(Reference(sheet, 4, first, 4, last))
    # The axis starts below 1, or a bin with a single value would have no height.
    chart.y_axis.scaling.logBase, chart.y_axis.scaling.min = 10, 0.1
    chart.y_axis.number_format = '[<1]"";#,##0'
    chart.x_axis.crosses, chart.x_axis.tickLblSkip = "min", 8
    chart.legend.position, chart.width, chart.height = "b", 20, 7.5
    return chart


def _series(values: Reference, name: str, colour: str) -> Any:
    series: Any = SeriesFactory(values, title=name)
    series.graphicalProperties = GraphicalProperties(solidFill=colour)
    series.invertIfNegative = False
    return series


def _set_title(chart: Any, text: str) -> None:
    """These titles are long, and the default size would leave no room for the plot."""
    chart.title = text
    for paragraph in chart.title.tx.rich.p:
        paragraph.r[0].rPr = CharacterProperties(sz=1000, b=paragraph is chart.title.tx.rich.p[0])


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
