"""The sheets about a lowered program: `Fallbacks`, and for a .pte `Sizes` and `Memory`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from openpyxl.chart import BarChart, LineChart, Reference
from openpyxl.chart.series_factory import SeriesFactory
from openpyxl.utils import get_column_letter

from torchgraphviz.analysis.cost import (
    NOT_PLANNED,
    arena_bytes,
    bytes_by_kind,
    has_delegate,
    macs_of,
    with_live_bytes,
)
from torchgraphviz.analysis.coverage import fallback_ops
from torchgraphviz.ir import Graph, Op
from torchgraphviz.ir.graph import MemoryPlan, Part
from torchgraphviz.ir.text import counted, type_text
from torchgraphviz.write.sheets import Book, Column, add_chart

_BYTES = "#,##0"
_BLUE, _GREY = "0969DA", "6E7781"
_PARTS_CHARTED = 15
_NO_REASON = "none was recorded"
_FALLBACKS = (
    Column("id", 7),
    Column("op", 28),
    Column("module", 40),
    Column("reason", 50),
    Column("macs", 14, _BYTES),
    Column("ms", 10, "0.000", colour_scale=True),
    Column("source", 60),
)
_SIZES = (
    Column("kind"),
    Column("module", 30),
    Column("name", 44),
    Column("bytes", 14, _BYTES, colour_scale=True),
    Column("share", 8, "0.0%"),
    Column("id", 7),
    Column("type", 22),
    Column("file", 20),
    Column("note", 24),
    Column("chart_kind"),
    Column("chart_total", 14, _BYTES),
)
_MEMORY = (
    Column("id", 7),
    Column("name", 36),
    Column("graph", 12),
    Column("arena", 6),
    Column("address", 12, _BYTES),
    Column("bytes", 12, _BYTES, colour_scale=True),
    Column("first", 6),
    Column("last", 6),
    Column("type", 22),
    Column("live_bytes", 12, _BYTES),
    Column("arena_bytes", 12, _BYTES),
    Column("note", 42),
)


def add_storage_sheets(book: Book, graph: Graph, ms: Mapping[str, float]) -> None:
    # A recording has reasons too where the backends took nothing, and so left no delegate.
    fallbacks = fallback_ops(graph, ms) or [op for op in graph.ops if op.fallback_reason]
    if fallbacks or has_delegate(graph):
        book.add_table("Fallbacks", _FALLBACKS, _fallback_rows(fallbacks, graph, ms))
    if graph.parts:
        _add_sizes(book, graph)
    if graph.memory:
        _add_memory(book, graph, graph.memory)


def _fallback_rows(
    ops: Sequence[Op], graph: Graph, ms: Mapping[str, float]
) -> Iterator[list[object]]:
    for op in ops:
        reason = op.fallback_reason or _NO_REASON
        yield [
            op.id,
            op.title,
            op.module,
            reason,
            macs_of(op, graph),
            ms.get(op.id),
            op.source and str(op.source),
        ]


def _add_sizes(book: Book, graph: Graph) -> None:
    parts = sorted(graph.parts, key=lambda part: -part.bytes)
    total, kinds = sum(part.bytes for part in parts), bytes_by_kind(parts)
    rows = [_size_row(part, total, graph) for part in parts]
    rows = [[*row, *kind] for row, kind in zip_longest(rows, kinds, fillvalue=(None, None))]
    columns = [c.fitted(str(row[i]) for row in rows) for i, c in enumerate(_SIZES[:3])]
    sheet = book.add_table("Sizes", [*columns, *_SIZES[3:]], rows, 1)
    largest = min(len(parts), _PARTS_CHARTED)
    for top, title, labels, values, count in (
        (2, f"{total:,} bytes, by kind", "chart_kind", "chart_total", len(kinds)),
        (18, f"The largest {counted(largest, 'part')}, in bytes", "name", "bytes", largest),
    ):
        chart = _bars(sheet, _SIZES, labels, values, range(count), title)
        chart.type, chart.legend, chart.height = "bar", None, 7 if top == 2 else 11
        chart.x_axis.scaling.orientation = "maxMin"
        add_chart(sheet, chart, f"{get_column_letter(len(_SIZES) + 2)}{top}")


def _size_row(part: Part, total: int, graph: Graph) -> list[object]:
    tensors = [graph.tensor[id] for id in part.tensors]
    if not tensors:
        name = part.name or part.kind
        return [part.kind, "", name, part.bytes, part.bytes / total, "", "", part.file, ""]
    first, others = tensors[0], len(tensors) - 1
    name = f"{first.name} (scales)" if part.kind == "scales" else first.name
    type = "" if part.kind == "scales" else type_text(first)
    note = f"shared with {counted(others, 'equal tensor')}" if others else ""
    share = part.bytes / total
    return [part.kind, first.module, name, part.bytes, share, first.id, type, part.file, note]


def _add_memory(book: Book, graph: Graph, plan: MemoryPlan) -> None:
    slots, provided = with_live_bytes(plan), arena_bytes(plan)
    note = NOT_PLANNED if has_delegate(graph) else ""
    rows = [
        [
            *(slot.tensor, graph.tensor[slot.tensor].name, slot.method),
            *(slot.arena, slot.address, slot.bytes, slot.first, slot.last),
            *(type_text(graph.tensor[slot.tensor]), alive, provided[slot.method]),
            "" if number else note,
        ]
        for number, (slot, alive) in enumerate(slots)
    ]
    sheet = book.add_table("Memory", _MEMORY, rows)
    for number, method in enumerate(dict.fromkeys(slot.method for slot, _ in slots)):
        places = [place for place, (slot, _) in enumerate(slots) if slot.method == method]
        own = range(places[0], places[-1] + 1)
        title = f"Bytes alive in {method}, as each tensor is written\n{note}".strip()
        chart = _bars(sheet, _MEMORY, "id", "live_bytes", own, title)
        chart.legend.position = "b"
        limit: Any = LineChart()
        limit.series.append(_series(sheet, _MEMORY, "arena_bytes", own))
        limit.series[0].graphicalProperties.line.solidFill = _GREY
        limit.series[0].marker.symbol = "none"
        chart += limit
        add_chart(sheet, chart, f"{get_column_letter(len(_MEMORY) + 2)}{2 + 22 * number}")


def _bars(
    sheet: Any, columns: Sequence[Column], labels: str, values: str, rows: range, title: str
) -> Any:
    chart: Any = BarChart()
    chart.series.append(_series(sheet, columns, values, rows))
    chart.series[0].graphicalProperties.solidFill = _BLUE
    chart.set_categories(_cells(sheet, columns, labels, rows))
    chart.title, chart.width, chart.height, chart.gapWidth = title, 24, 10, 40
    chart.y_axis.scaling.min = 0
    return chart


def _series(sheet: Any, columns: Sequence[Column], name: str, rows: range) -> Any:
    return SeriesFactory(_cells(sheet, columns, name, rows), title=name)


def _cells(sheet: Any, columns: Sequence[Column], name: str, rows: range) -> Reference:
    column = [each.name for each in columns].index(name) + 1
    return Reference(sheet, column, rows[0] + 2, column, rows[-1] + 2)
