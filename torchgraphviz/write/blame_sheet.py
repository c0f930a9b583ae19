"""The `Blame` sheet: every decision by its damage to the output, and a chart of the worst."""

from typing import Any

from openpyxl.chart import BarChart, Reference
from openpyxl.chart.series_factory import SeriesFactory
from openpyxl.chart.shapes import GraphicalProperties

from torchgraphviz.ir.blame import Blame, BlamedTensor
from torchgraphviz.ir.text import shortened
from torchgraphviz.write.sheets import Book, Column, add_chart

_COLUMNS = (
    Column("rank", 6),
    Column("id", 7),
    Column("name", 34),
    Column("alone_sqnr_db", number_format="0.0", is_sqnr=True),
    Column("alone_metric", number_format="0.0000"),
    Column("cause_kind"),
    Column("cause", 120),
    Column("estimated_sqnr_db", number_format="0.0"),
    Column("estimated_kl", number_format="0.0000"),
    Column("local_sqnr_db", number_format="0.0"),
    Column("kind"),
    Column("encoding", 30),
    Column("module", 30),
    Column("names", 30),
    Column("chart_label", 30),
    Column("chart_damage", number_format="0.0000"),
)


def add_blame_sheet(book: Book, blame: Blame) -> None:
    """The chart goes below the causes, since only the listed entries have one."""
    listed = [_row(rank, each) for rank, each in enumerate(blame.tensors, 1)]
    rest = [_row(None, each) for each in blame.others]
    sheet = book.add_table("Blame", _COLUMNS, [*listed, *rest], frozen_columns=3)
    if listed:
        add_chart(sheet, _chart(sheet, blame), f"G{len(listed) + 3}")


def _row(rank: int | None, entry: BlamedTensor) -> list[object]:
    other = entry.alone.value if entry.alone and entry.alone.name != "sqnr" else None
    label = f"{entry.id} {shortened(entry.name, 40)}"
    return [
        *(rank, entry.id, entry.name, entry.alone_sqnr_db, other, entry.cause_kind, entry.cause),
        *(entry.estimated_sqnr_db, entry.estimated_kl, entry.local_sqnr_db),
        *(entry.kind, entry.encoding, entry.module, ", ".join(entry.names)),
        *((label, _damage(entry)) if rank else (None, None)),
    ]


def _damage(entry: BlamedTensor) -> float | None:
    """A longer bar is worse. Noise beyond the signal's own energy is cut off there."""
    if entry.alone and entry.alone.name == "kl":
        return entry.alone.value
    return None if entry.alone_sqnr_db is None else 10 ** (-max(entry.alone_sqnr_db, 0) / 10)


def _chart(sheet: Any, blame: Blame) -> Any:
    last, column = len(blame.tensors) + 1, len(_COLUMNS)
    chart: Any = BarChart(barDir="bar", gapWidth=50)
    series: Any = SeriesFactory(Reference(sheet, column, 2, column, last))
    series.graphicalProperties = GraphicalProperties(solidFill="CF222E")
    chart.series.append(series)
    chart.set_categories(Reference(sheet, column - 1, 2, column - 1, last))
    chart.title = f"Damage to the output by each decision alone, on {blame.data_text}"
    is_kl = blame.whole is not None and blame.whole.name == "kl"
    chart.y_axis.title = "KL divergence" if is_kl else "noise as a share of the output's energy"
    chart.y_axis.number_format, chart.y_axis.crosses = "General", "max"
    chart.x_axis.scaling.orientation = "maxMin"
    chart.legend, chart.width, chart.height = None, 20, 10
    return chart
