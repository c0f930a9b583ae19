"""The sheets about a lowered program: `Fallbacks`, and for a .pte `Sizes` and `Memory`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from openpyxl.chart import BarChart, LineChart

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
from torchgraphviz.write.cells import COUNT, SHARE
from torchgraphviz.write.charts import BLUE, GREY, add_chart, column_range, series
from torchgraphviz.write.columns import Column, path_column
from torchgraphviz.write.sheets import Book, SheetTable

_PARTS_CHARTED = 15
_NO_REASON = "none was recorded"
_FALLBACKS = (
    Column("id"),
    Column("op"),
    path_column("module"),
    Column("reason", 60, wraps=True),
    Column("macs", fixed_format=COUNT),
    Column("ms", digits=3, colour_scale=True),
    Column("source", 90),
)
_SIZES = (
    Column("kind"),
    path_column("module", 30),
    path_column("name"),
    Column("bytes", fixed_format=COUNT, colour_scale=True),
    Column("share", fixed_format=SHARE),
    Column("id"),
    Column("type"),
    Column("file"),
    Column("note"),
    Column("chart_kind"),
    Column("chart_total", fixed_format=COUNT),
)
_MEMORY = (
    Column("id"),
    path_column("name", 36),
    Column("graph"),
    Column("arena"),
    Column("address", fixed_format=COUNT),
    Column("bytes", fixed_format=COUNT, colour_scale=True),
    Column("first"),
    Column("last"),
    Column("type"),
    Column("live_bytes", fixed_format=COUNT),
    Column("arena_bytes", fixed_format=COUNT),
    Column("note", 50),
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
            str(op.source) if op.source else None,
        ]


def _add_sizes(book: Book, graph: Graph) -> None:
    parts = sorted(graph.parts, key=lambda part: -part.bytes)
    total = sum(part.bytes for part in parts)
    kinds = bytes_by_kind(parts)
    rows = [_size_row(part, total, graph) for part in parts]
    rows = [[*row, *kind] for row, kind in zip_longest(rows, kinds, fillvalue=(None, None))]
    table = book.add_table("Sizes", _SIZES, rows, 1)
    largest = min(len(parts), _PARTS_CHARTED)
    for top, title, labels, values, count in (
        (2, f"{total:,} bytes, by kind", "chart_kind", "chart_total", len(kinds)),
        (18, f"The largest {counted(largest, 'part')}, in bytes", "name", "bytes", largest),
    ):
        chart = _bars(table, labels, values, range(count))
        chart.type = "bar"
        chart.legend = None
        chart.height = 7 if top == 2 else 11
        chart.x_axis.scaling.orientation = "maxMin"
        add_chart(table.sheet, chart, title, table.beside(top))


def _size_row(part: Part, total: int, graph: Graph) -> list[object]:
    tensors = [graph.tensor[id] for id in part.tensors]
    if not tensors:
        name = part.name or part.kind
        return [part.kind, "", name, part.bytes, part.bytes / total, "", "", part.file, ""]
    first = tensors[0]
    others = len(tensors) - 1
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
    table = book.add_table("Memory", _MEMORY, rows)
    for number, method in enumerate(dict.fromkeys(slot.method for slot, _ in slots)):
        places = [place for place, (slot, _) in enumerate(slots) if slot.method == method]
        own = range(places[0], places[-1] + 1)
        title = f"Bytes alive in {method}, as each tensor is written\n{note}".strip()
        chart = _bars(table, "id", "live_bytes", own)
        chart.legend.position = "b"
        limit = _series(table, "id", "arena_bytes", own, GREY)
        limit.graphicalProperties.line.solidFill, limit.marker.symbol = GREY, "none"
        chart += LineChart(ser=[limit])
        add_chart(table.sheet, chart, title, table.beside(2 + 22 * number))


def _bars(table: SheetTable, labels: str, values: str, rows: range) -> Any:
    chart: Any = BarChart(ser=[_series(table, labels, values, rows, BLUE)], gapWidth=40)
    chart.width, chart.height = 24, 10
    chart.y_axis.scaling.min, chart.y_axis.number_format = 0, COUNT
    return chart


def _series(table: SheetTable, labels: str, values: str, rows: range, colour: str) -> Any:
    numbers, names = column_range(table, values, rows), column_range(table, labels, rows)
    return series(values, numbers, names, colour)
