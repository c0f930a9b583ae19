"""The sheets `Blame` and `Histograms`, with their charts."""

from collections.abc import Iterator
from typing import Any

from openpyxl.chart import BarChart
from openpyxl.utils import get_column_letter

from torchgraphviz.ir.text import shortened
from torchgraphviz.jobs.blame.result import Blame, BlamedTensor, Histogram
from torchgraphviz.write.charts import BLUE, RED, add_chart, column_range, series
from torchgraphviz.write.columns import (
    Column,
    Row,
    decibel_column,
    in_order,
    path_column,
)
from torchgraphviz.write.sheets import Book, SheetTable
from torchgraphviz.write.tensor_facts import PLAN_ENTRY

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


def add_blame_sheets(book: Book, blame: Blame) -> None:
    """The chart goes below the causes, since only the listed entries have one."""
    listed = [_blame_row(rank, entry) for rank, entry in enumerate(blame.tensors, 1)]
    rest = [_blame_row(None, entry) for entry in blame.others]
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
    shown = [
        (rank, entry, entry.histogram)
        for rank, entry in enumerate(blame.tensors, 1)
        if entry.histogram
    ]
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
