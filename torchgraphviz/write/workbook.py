"""The workbook of every tensor's scales and offsets, and its first sheet, which sums it up."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl.chart import LineChart, Reference
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.hyperlink import Hyperlink

from torchgraphviz.analysis.cost import arena_bytes, bytes_by_kind, has_delegate, scratch_bytes
from torchgraphviz.analysis.coverage import (
    compute_ops,
    coverage_of,
    headline,
    ops_by_backend,
    packed_size,
)
from torchgraphviz.ir import Encoding, Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.text import counted, dtype_text, shortened
from torchgraphviz.results import BRIEF
from torchgraphviz.results.measurement import Measurement
from torchgraphviz.results.timing import Timing
from torchgraphviz.view.grid import BlockGrid, Cell, block_grids, width_colour
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.sheets import (
    BOLD,
    HEADER_FILL,
    LINK_FONT,
    CellLink,
    Column,
    Shaded,
    add_chart,
    cell,
    new_workbook,
)
from torchgraphviz.write.storage_sheets import add_storage_sheets
from torchgraphviz.write.tables import (
    ACTIVATION_COLUMNS,
    CHANNEL_COLUMNS,
    CHANNEL_ROW_LIMIT,
    FINDING_COLUMNS,
    OP_COLUMNS,
    ROWS_PER_SHEET,
    WEIGHT_COLUMNS,
    Tables,
    TensorRow,
    channel_sheet,
)

SummaryBlock = tuple[Sequence[str], list[Sequence[object]]]
_MOST_LISTED = 40
_LINKED = ("Findings", "Blame", "Histograms", "Error", "Blocks", "Fallbacks", "Sizes", "Memory")
"""The sheets that not every workbook has."""


def write_workbook(path: Path, contents: Contents) -> None:
    graph, ms = contents.graph, contents.timing.ms_by_id if contents.timing else {}
    tables = Tables(graph, contents.findings, contents.selected, contents.all_channels)
    with new_workbook(path) as book:
        summary = book.create_sheet("Summary")
        fitted = _fitted(ACTIVATION_COLUMNS, tables.activations)
        book.add_table("Activations", fitted, tables.activation_rows())
        fitted = _fitted(WEIGHT_COLUMNS, tables.weights)
        book.add_table("Weights", fitted, tables.weight_rows())
        channels = tables.channel_rows()
        for start in range(0, tables.channel_total, ROWS_PER_SHEET):
            rows = islice(channels, ROWS_PER_SHEET)
            book.add_table(channel_sheet(start)[0], CHANNEL_COLUMNS, rows)
        book.add_table("Ops", OP_COLUMNS, tables.op_rows(ms))
        book.add_table("Findings", FINDING_COLUMNS, tables.finding_rows())
        for number, grid in enumerate(block_grids(graph, contents.measurement), 1):
            name = "Blocks" if number == 1 else f"Blocks {number}"
            book.add_table(name, _grid_columns(grid), _grid_rows(grid, tables.links), 1)
        add_storage_sheets(book, graph, ms)
        for add_sheet in contents.more_sheets:
            add_sheet(book)
        fill_summary(summary, tables, contents.measurement, contents.timing)


def _fitted(given: Sequence[Column], entries: Sequence[TensorRow]) -> list[Column]:
    return [
        column.fitted(getattr(entry.tensor, column.name) for entry in entries)
        if column.name in ("name", "module")
        else column
        for column in given
    ]


def _grid_columns(grid: BlockGrid) -> list[Column]:
    """The widths, and to their right the errors."""
    found = [Column("block", 40).fitted(row.block for row in grid.rows)]
    found += [Column(layer, 8) for layer in grid.layers]
    if grid.is_measured:
        found += [Column(f"{layer} dB", 8, "0.0", is_sqnr=True) for layer in grid.layers]
    return found


def _grid_rows(grid: BlockGrid, links: Mapping[str, CellLink]) -> Iterator[list[object]]:
    def width(cell: Cell) -> Shaded:
        link = links.get(cell.weights[0]) if cell.weights else None
        return Shaded(
            replace(link, value=cell.text) if link else cell.text, width_colour(cell.bits)
        )

    def error(cell: Cell) -> object:
        """Minus infinity is written as text, which a colour scale passes over."""
        return Shaded(cell.sqnr_db, "F8696B") if cell.sqnr_db == -math.inf else cell.sqnr_db

    is_measured = grid.is_measured
    for row in grid.rows:
        errors = [cell and error(cell) for cell in row.cells if is_measured]
        yield [row.block, *(cell and width(cell) for cell in row.cells), *errors]


def fill_summary(
    sheet: Any, tables: Tables, measurement: Measurement | None, timing: Timing | None
) -> None:
    """It links to the other sheets, so it is filled last."""
    graph = tables.graph
    for letter, width in zip("ABCD", (42, 16, 16, 16), strict=True):
        sheet.column_dimensions[letter].width = width
    sheet.sheet_view.showGridLines = False
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
    rows = [[cell(sheet, graph.name, font=Font("Calibri", 16, bold=True))]]
    rows += [[cell(sheet, line)] for line in (headline(graph, tables.findings), *_remarks(tables))]
    rows.append([_link(sheet, name) for name in sheet.parent.sheetnames if name in _LINKED])
    chart_row = len(rows) + 2
    ranges = _activation_ranges(tables)
    sections = [
        *_quality(measurement),
        *_slowest(timing),
        *_sections(tables),
        *_storage(graph),
        (("Activation ranges", "real_min", "real_max", "range"), ranges),
    ]
    for headers, body in sections:
        if body:
            sides = ["left"] + ["right"] * (len(headers) - 1)
            style = {"font": BOLD, "fill": HEADER_FILL}
            pairs = zip(headers, sides, strict=True)
            rows += [[], [cell(sheet, h, alignment=Alignment(side), **style) for h, side in pairs]]
            for label, *values in body:
                rows.append([cell(sheet, label), *(_number_cell(sheet, each) for each in values)])
    for row in rows:
        sheet.append(row)
    if ranges:
        add_chart(sheet, _chart(sheet, len(rows) - len(ranges), len(rows)), f"F{chart_row}")


def _number_cell(sheet: Any, value: object) -> Any:
    if isinstance(value, float):
        is_ordinary = value == 0 or 0.01 <= abs(value) < 1e6
        return cell(sheet, value, number_format="0.000" if is_ordinary else "0.000E+00")
    if isinstance(value, int):
        return cell(sheet, value, number_format="#,##0")
    return cell(sheet, value, alignment=Alignment("right"))


def _remarks(tables: Tables) -> Iterator[str]:
    yield "real = scale × (q − zero_point). offset = −zero_point, as in QNN."
    summarised = [e for e in tables.left_out if e.encoding and e.encoding.scales is None]
    if too_many := [e for e in tables.left_out if e.encoding and e.encoding.scales is not None]:
        scales = sum(entry.channel_count for entry in too_many)
        yield (
            f"Channels holds up to {CHANNEL_ROW_LIMIT:,} rows, so {counted(scales, 'scale')} of "
            f"{counted(len(too_many), 'tensor')} are left out. "
            'Get them with focus="module" or channels="all".'
        )
    if summarised:
        yield (
            f"The snapshot keeps only statistics for {counted(len(summarised), 'tensor')}, "
            "whose scales are left out of Channels. Draw the model itself to list them."
        )
    if tables.channel_total and not tables.left_out:
        yield f"Channels lists all {tables.channel_total:,} per-channel and per-block scales."


def _link(sheet: Any, name: str) -> Any:
    made = cell(sheet, name, font=LINK_FONT)
    made.hyperlink = Hyperlink(ref="", location=f"'{name}'!A1")
    return made


def _quality(measurement: Measurement | None) -> Iterator[SummaryBlock]:
    if measurement:
        rows: list[Sequence[object]] = [
            (f"{each.label} of {each.output or 'the outputs'}", each.value_text)
            for each in measurement.metrics[:_MOST_LISTED]
        ]
        if rows:
            rows.append((f"Against {measurement.baseline_text}, on {measurement.data_text}.",))
        yield ("Output", "value"), rows


def _slowest(timing: Timing | None) -> Iterator[SummaryBlock]:
    if timing:
        rows: list[Sequence[object]] = [
            (shortened(place_text(op.id, op.name, op.module), 44), op.ms, f"{op.share:.1%}")
            for op in timing.ops[:BRIEF]
        ]
        yield ("Slowest ops and delegates", "ms", "share"), [*rows, (f"{timing.headline}.",)]


def _storage(graph: Graph) -> Iterator[SummaryBlock]:
    yield ("File, by kind", "bytes"), list(bytes_by_kind(graph.parts))
    if graph.memory:
        yield (
            ("Planned memory, without delegates' own", "bytes"),
            list(arena_bytes(graph.memory).items()),
        )
    yield ("Scratch memory that delegates state", "bytes"), list(scratch_bytes(graph).items())


def _sections(tables: Tables) -> Iterator[SummaryBlock]:
    graph = tables.graph
    coverage, ops = coverage_of(graph), compute_ops(graph)
    shares = {
        "compute ops": coverage.ops,
        "MACs": coverage.macs,
        "weight bytes": coverage.weight_bytes,
    }
    yield (
        ("Coverage", "quantized", "of", "share"),
        [
            (name, *share, str(share) if share.total else None) if share else (name, "unknown")
            for name, share in shares.items()
        ],
    )
    counts: list[Sequence[object]] = [("quantized", coverage.ops.quantized)]
    for precision in ("float", "unknown"):
        titles = Counter(op.title for op in ops if op.precision == precision)
        if titles or precision == "float":
            counts += [(precision, titles.total()), *((f"    {t}", n) for t, n in _top(titles))]
    yield ("Compute ops", "count"), counts
    found = Counter(f"{finding.severity}: {finding.rule}" for finding in tables.findings)
    yield ("Findings", "count"), list(found.items())
    activations, weights = (
        Counter(_scheme(entry.encoding) for entry in entries)
        for entries in (tables.activations, tables.weights)
    )
    schemes = sorted(activations | weights)
    yield ("Scheme", "activations", "weights"), [(s, activations[s], weights[s]) for s in schemes]
    yield ("Weights by stored dtype", "tensors", "bytes"), _sizes(tables)
    size = packed_size(graph)
    yield ("Packed size", "bytes"), [("weights in use", "unknown" if size is None else size)]
    backends = ops_by_backend(graph)
    if has_delegate(graph):
        for backend in sorted(backends.keys() - {None}, key=str):
            yield (f"Taken by {backend}", "ops"), list(_top(backends[backend]))
        yield ("Not delegated", "ops"), list(_top(backends[None])) or [("none", 0)]
    sizes: list[Sequence[object]] = [(s.name, s.low, s.high, s.value) for s in graph.symbols]
    yield ("Symbolic size", "lowest", "highest", "bound to"), sizes


def _scheme(encoding: Encoding | None) -> str:
    if encoding is None:
        return "none"
    return f"{encoding.scheme}, switched off" if encoding.is_off else encoding.scheme


def _top(counts: Counter[str]) -> Iterator[tuple[str, int]]:
    ranked = counts.most_common()
    yield from ranked[:_MOST_LISTED]
    if rest := ranked[_MOST_LISTED:]:
        yield "others; see Ops", sum(count for _, count in rest)


def _sizes(tables: Tables) -> list[Sequence[object]]:
    tensors: Counter[str] = Counter()
    nbytes: Counter[str] = Counter()
    for tensor in {e.tensor.id: e.tensor for e in tables.weights if e.tensor.is_stored}.values():
        label = str(tensor.dtype)
        first = next(iter(tensor.encodings), None)
        if first and first.bits and (held := dtype_text(first)) != label:
            label += f", holding {held}" if "int" in label else f", read as {held}"
        label += ", unused" if tensor.is_unused else ""
        tensors[label] += 1
        nbytes[label] += tensor.nbytes or 0
    return [(label, tensors[label], size) for label, size in nbytes.most_common()]


def _activation_ranges(tables: Tables) -> list[Sequence[object]]:
    """The chart's own data, since Activations has many rows without a range."""
    ranges: list[Sequence[object]] = []
    for entry in tables.activations:
        summary = entry.encoding and entry.encoding.summary
        low, high = (summary.real_min, summary.real_max) if summary else (None, None)
        if low is not None and high is not None and 0 < high - low < math.inf:
            ranges.append((f"{entry.tensor.id} {entry.tensor.name}", low, high, high - low))
    return ranges


def _chart(sheet: Any, header_row: int, last_row: int) -> LineChart:
    chart: Any = LineChart()
    chart.title = "The width of each activation's range, along the model"
    chart.add_data(Reference(sheet, 4, header_row, 4, last_row), titles_from_data=True)
    chart.set_categories(Reference(sheet, 1, header_row + 1, 1, last_row))
    (series,) = chart.series
    series.smooth = False
    series.graphicalProperties.line.solidFill = "3B74C4"
    series.graphicalProperties.line.width = 19050
    # On a linear axis, one very wide range would flatten all the others.
    chart.y_axis.scaling.logBase, chart.y_axis.number_format = 10, "General"
    chart.x_axis.tickLblPos, chart.legend = "low", None
    chart.width, chart.height = 24, 14
    return chart  # type: ignore[no-any-return]
