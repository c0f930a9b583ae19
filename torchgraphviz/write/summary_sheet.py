"""The workbook's first sheet: what a reviewer should know before opening a table."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from openpyxl.chart import LineChart, Reference
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.hyperlink import Hyperlink

from torchgraphviz.analysis.coverage import (
    compute_ops,
    coverage_of,
    headline,
    ops_by_backend,
    packed_size,
)
from torchgraphviz.analysis.storage import arena_bytes, bytes_by_kind, has_delegate
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.text import counted, dtype_text
from torchgraphviz.write.sheets import BOLD, HEADER_FILL, LINK_FONT, add_chart, cell
from torchgraphviz.write.tables import CHANNEL_ROW_LIMIT, Tables

Section = tuple[Sequence[str], list[Sequence[object]]]
_MOST_LISTED = 40
_LINKED = ("Findings", "Blame", "Histograms", "Error", "Blocks", "Fallbacks", "Sizes", "Memory")
"""The sheets that not every workbook has."""


def fill_summary(sheet: Any, tables: Tables, measurement: Measurement | None) -> None:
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
        *_sections(tables),
        *_storage(graph),
        (("Activation ranges", "real_min", "real_max"), ranges),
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
    if not tables.left_out:
        yield f"Channels lists all {tables.channel_total:,} per-channel and per-block scales."


def _link(sheet: Any, name: str) -> Any:
    made = cell(sheet, name, font=LINK_FONT)
    made.hyperlink = Hyperlink(ref="", location=f"'{name}'!A1")
    return made


def _quality(measurement: Measurement | None) -> Iterator[Section]:
    if measurement:
        rows: list[Sequence[object]] = [
            (f"{each.label} of {each.output or 'the outputs'}", each.value_text)
            for each in measurement.metrics[:_MOST_LISTED]
        ]
        if rows:
            rows.append((f"Against {measurement.baseline_text}, on {measurement.data_text}.",))
        yield ("Output", "value"), rows


def _storage(graph: Graph) -> Iterator[Section]:
    yield ("File, by kind", "bytes"), list(bytes_by_kind(graph.parts))
    if graph.memory:
        yield (
            ("Planned memory, without delegates' own", "bytes"),
            list(arena_bytes(graph.memory).items()),
        )


def _sections(tables: Tables) -> Iterator[Section]:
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
        yield ("Not delegated (fell back)", "ops"), list(_top(backends[None])) or [("none", 0)]
    sizes: list[Sequence[object]] = [(s.name, s.low, s.high, s.value) for s in graph.symbols]
    yield ("Symbolic size", "lowest", "highest", "bound to"), sizes


def _scheme(encoding: Encoding | None) -> str:
    return encoding.scheme + ", switched off" * encoding.is_off if encoding else "none"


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
        if (
            tensor.encodings
            and (held := dtype_text(tensor.encodings[0])) != label
            and "?" not in held
        ):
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
        if summary and summary.real_min is not None and math.isfinite(summary.real_min):
            ranges.append(
                (f"{entry.tensor.id} {entry.tensor.name}", summary.real_min, summary.real_max)
            )
    return ranges


def _chart(sheet: Any, header_row: int, last_row: int) -> LineChart:
    chart: Any = LineChart()
    chart.title = "Activation ranges along the model"
    chart.add_data(Reference(sheet, 2, header_row, 3, last_row), titles_from_data=True)
    chart.set_categories(Reference(sheet, 1, header_row + 1, 1, last_row))
    for series, colour in zip(chart.series, ("1B7C83", "3B74C4"), strict=True):
        series.smooth = False
        series.graphicalProperties.line.solidFill = colour
        series.graphicalProperties.line.width = 19050
    chart.x_axis.tickLblPos, chart.legend.position = "low", "b"
    chart.width, chart.height = 24, 14
    return chart  # type: ignore[no-any-return]
