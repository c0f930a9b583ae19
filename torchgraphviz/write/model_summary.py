"""What the first sheet of one model's workbook says: first what stands out, then the totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from openpyxl.chart import LineChart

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
from torchgraphviz.write.charts import BLUE, add_chart, cell_range, series
from torchgraphviz.write.columns import Row
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.overlay import SummaryTable
from torchgraphviz.write.standouts import standout_rows
from torchgraphviz.write.summary_sheet import CHART_COLUMN, SummarySheet
from torchgraphviz.write.tables import CHANNEL_ROW_LIMIT, Tables

_MOST_LISTED = 40


def fill_summary(summary: SummarySheet, contents: Contents, tables: Tables) -> None:
    graph = contents.graph
    summary.add_title(graph.name, headline(graph, contents.findings))
    for sentence in (*contents.overlay.summary_sentences(), *_remarks(tables)):
        summary.add_sentence(sentence)
    summary.add_sentences(("Stands out", "tensor", "why"), standout_rows(contents, tables))
    chart_row = summary.next_row + 1
    sections = [*contents.overlay.summary_tables(), *_sections(tables), *_storage(graph)]
    for headings, rows in sections:
        summary.add_figures(headings, rows)
    _add_ranges(summary, tables, chart_row)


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


def _storage(graph: Graph) -> Iterator[SummaryTable]:
    yield ("File, by kind", "bytes"), list(bytes_by_kind(graph.parts))
    if graph.memory:
        yield (
            ("Planned memory, without delegates' own", "bytes"),
            list(arena_bytes(graph.memory).items()),
        )
    yield ("Scratch memory that delegates state", "bytes"), list(scratch_bytes(graph).items())


def _sections(tables: Tables) -> Iterator[SummaryTable]:
    graph = tables.graph
    coverage, ops = coverage_of(graph), compute_ops(graph)
    shares = {
        "compute ops": coverage.ops,
        "MACs": coverage.macs,
        "weight bytes": coverage.weight_bytes,
    }
    rows: list[Sequence[object]] = []
    for name, share in shares.items():
        if share is None:
            rows.append((name, "unknown"))
        else:
            rows.append((name, *share, str(share) if share.total else None))
    yield ("Coverage", "quantized", "of", "share"), rows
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
    sizes: list[Sequence[object]] = [
        (symbol.name, symbol.low, symbol.high, symbol.value) for symbol in graph.symbols
    ]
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
    stored = (entry.tensor for entry in tables.weights if entry.tensor.is_stored)
    for tensor in {tables.graph.first_copy(tensor.id): tensor for tensor in stored}.values():
        label = str(tensor.dtype)
        first = next(iter(tensor.encodings), None)
        if first and first.bits and (held := dtype_text(first)) != label:
            label += f", holding {held}" if "int" in label else f", read as {held}"
        if tensor.is_unused:
            label += ", unused"
        tensors[label] += 1
        nbytes[label] += tensor.nbytes or 0
    return [(label, tensors[label], size) for label, size in nbytes.most_common()]


def _add_ranges(summary: SummarySheet, tables: Tables, chart_row: int) -> None:
    """The chart has rows of its own, since sorting or filtering Activations would change it."""
    rows: list[Row] = []
    for tensor, low, high in tables.activation_ranges():
        place = shortened(place_text(tensor.id, tensor.name, tensor.module), 56)
        rows.append([place, low, high, high - low])
    if not rows:
        return
    summary.add_figures(("Activation ranges", "real_min", "real_max", "range"), rows)
    first_row = summary.next_row - len(rows)
    labels = cell_range(summary.sheet, 1, first_row, [row[0] for row in rows])
    widths = cell_range(summary.sheet, 4, first_row, [row[3] for row in rows])
    line = series("range", widths, labels, BLUE)
    line.graphicalProperties.line.solidFill, line.graphicalProperties.line.width = BLUE, 19050
    chart: Any = LineChart(ser=[line])
    # On a linear axis, one very wide range would flatten all the others.
    chart.y_axis.scaling.logBase, chart.y_axis.number_format = 10, "General"
    chart.legend = None
    chart.width, chart.height = 11.5, 8
    title = "The width of each activation's range\nfrom the input to the output"
    add_chart(summary.sheet, chart, title, f"{CHART_COLUMN}{chart_row}")
    chart.x_axis.delete = True  # No label of so many would fit. The table has them.
