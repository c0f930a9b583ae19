"""The sheets `Blame` and `Histograms`: every decision by its damage, and charts of the worst."""

from collections.abc import Iterator
from typing import Any

from openpyxl.chart import BarChart, Reference
from openpyxl.chart.series_factory import SeriesFactory
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.drawing.text import CharacterProperties

from torchgraphviz.ir.blame import Blame, BlamedTensor, Histogram
from torchgraphviz.ir.text import shortened
from torchgraphviz.write.sheets import Book, Column, add_chart

_COLUMNS = (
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


def add_blame_sheets(book: Book, blame: Blame) -> None:
    """The chart goes below the causes, since only the listed entries have one."""
    listed = [_row(rank, each) for rank, each in enumerate(blame.tensors, 1)]
    rest = [_row(None, each) for each in blame.others]
    sheet = book.add_table("Blame", _COLUMNS, [*listed, *rest], frozen_columns=3)
    if listed:
        add_chart(sheet, _damage_chart(sheet, blame), f"H{len(listed) + 3}")
    _add_histograms(book, blame)


def _row(rank: int | None, entry: BlamedTensor) -> list[object]:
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
    last, column = len(blame.tensors) + 1, len(_COLUMNS)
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
