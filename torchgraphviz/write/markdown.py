"""One model as Markdown for a pull request. The budgets of its parts add up to under 60,000."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchgraphviz.analysis.coverage import compute_ops, fallback_ops, headline, packed_size
from torchgraphviz.ir import Graph, Op, Tensor
from torchgraphviz.ir.text import (
    BAR_CHARACTERS,
    bytes_text,
    counted,
    encoding_text,
    number_text,
    shape_text,
)
from torchgraphviz.results.blame import Blame, BlamedTensor, Histogram
from torchgraphviz.results.measurement import LOCAL_ERROR_NOTE, Measurement, share_text
from torchgraphviz.results.timing import Timing
from torchgraphviz.view.grid import LEGEND, BlockGrid, Cell, block_grids
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.markdown_parts import (
    code,
    document,
    findings_blocks,
    folded,
    picture_blocks,
    place,
    prose,
    table,
    text,
)

_MOST_OUTPUTS = 3
_MOST_GRIDS, _MOST_LAYERS = 3, 24
_GRID_BYTES = 9_000
_WORST_CELLS = 3
_BINS_A_BAR = 2
_LEGEND = "In a histogram, `[` and `]` mark the quantized range, and heights are logarithmic."


def model_markdown(contents: Contents, picture: Path | None = None) -> str:
    graph, findings, measurement = contents.graph, contents.findings, contents.measurement
    blame, located, timing = contents.blame, contents.located, contents.timing
    encoded = [tensor for tensor in graph.tensors if tensor.encodings]
    return document(
        [
            f"## {text(graph.name, 100)}",
            *(_quality(graph, measurement) if measurement else []),
            f"**{text(headline(graph, findings))}**",
            *(
                [f"**{text(located.headline, 400)}**", *map(prose, located.notes)]
                if located
                else []
            ),
            *(blame_blocks(blame) if blame else []),
            *(_slowest(timing) if timing else []),
            *(findings_blocks("Findings", findings) if findings else ["No findings."]),
            *picture_blocks(graph, contents.marks, picture),
            *(_worst_tensors(measurement) if measurement else []),
            *_fallbacks(graph, timing.ms_by_id if timing else {}),
            *_grids(block_grids(graph, measurement)),
            _ops(graph),
            _encodings("Quantized activations", [t for t in encoded if not t.is_weight]),
            _encodings("Quantized weights", [t for t in encoded if t.is_weight]),
        ]
    )


def _quality(graph: Graph, measurement: Measurement) -> list[str]:
    """What a reviewer weighs: how good the output is against how large the model is."""
    by_output: dict[str, list[str]] = defaultdict(list)
    for metric in measurement.metrics:
        by_output[metric.output].append(text(str(metric), 80))
    parts = [
        f"{code(output, 40) if output and len(by_output) > 1 else 'Output'}: {', '.join(figures)}"
        for output, figures in list(by_output.items())[:_MOST_OUTPUTS]
    ]
    remark = f"Measured on {measurement.data_text}"
    remark += f", against {measurement.baseline_text}." if parts else "."
    if measurement.is_random:
        remark += " **Real inputs will give other figures.**"
    if len(by_output) > _MOST_OUTPUTS:
        remark += f" `measure` gives all {len(by_output):,} outputs."
    remark = " ".join([remark, *map(prose, measurement.notes)])
    size = packed_size(graph)
    packed = "packed size unknown" if size is None else f"{bytes_text(size)} packed"
    return [f"**{' · '.join(parts) or 'Output not measured'} · {packed}**", remark]


def _worst_tensors(measurement: Measurement) -> list[str]:
    rows = (
        [
            place(seen.id, seen.name, seen.module),
            _decibels(seen.local_sqnr_db),
            _decibels(seen.total_sqnr_db),
            "" if seen.clipped_share is None else text(share_text(seen.clipped_share)),
        ]
        for seen in measurement.tensors
    )
    remark = LOCAL_ERROR_NOTE
    if measurement.unmatched:
        remark += f" {counted(len(measurement.unmatched), 'tensor')} had no match in the reference."
    if count := measurement.weights_not_measured:
        remark += f" {counted(count, 'weight')} had no float values to be compared with."
    headers = "Tensor", "Local SQNR (dB)", "Total SQNR (dB)", "Clipped"
    body = table(headers, rows, len(measurement.tensors), 3_000, 10)
    return [folded("Worst tensors", None, remark, body)] if measurement.tensors else []


def _slowest(timing: Timing) -> list[str]:
    rows = (
        [place(op.id, op.name, op.module), text(op.backend or "portable"), text(op.figures)]
        for op in timing.ops[:3]
    )
    body = table(("Slowest", "Runs on", "Time"), rows, len(timing.ops[:3]), 1_500)
    return [f"**{text(timing.headline)}**", body]


def _decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _grids(grids: Sequence[BlockGrid]) -> list[str]:
    shown = [grid for grid in grids if len(grid.layers) <= _MOST_LAYERS][:_MOST_GRIDS]
    blocks = []
    for grid in shown:
        remark = f"{code(grid.path)}: {LEGEND}."
        if grid.is_measured:
            remark += " Each figure is the layer's worst local SQNR in dB."
        rows = _grid_rows(grid)
        headers = ["Block", *(text(layer, 30) for layer in grid.layers)]
        body = table(headers, rows, len(rows), _GRID_BYTES // len(shown) - len("".join(headers)))
        blocks += [remark, body]
    if len(grids) > len(shown):
        rest = counted(len(grids) - len(shown), "grid")
        blocks.append(f"{rest} left out. The workbook (format `xlsx`) has them all.")
    return [folded("Blocks", None, *blocks)]


def _grid_rows(grid: BlockGrid) -> list[list[str]]:
    """In bold are the widths that differ from most in their column, and the worst errors."""
    usual = [
        Counter(cell.text for cell in column if cell).most_common(1)[0][0]
        for column in zip(*(row.cells for row in grid.rows), strict=True)
    ]
    worst = sorted(cell.sqnr_db for cell in grid.cells if cell.sqnr_db is not None)[:_WORST_CELLS]

    def words(cell: Cell, usual_text: str) -> str:
        width = cell.text if cell.text == usual_text else f"**{cell.text}**"
        error = _decibels(cell.sqnr_db)
        return f"{width} {f'**{error}**' if cell.sqnr_db in worst else error}".strip()

    return [
        [
            text(row.block, 60),
            *(words(c, u) if c else "" for c, u in zip(row.cells, usual, strict=True)),
        ]
        for row in grid.runs()
    ]


def _fallbacks(graph: Graph, ms: Mapping[str, float]) -> list[str]:
    """Only those that compute: reshapes and indices are cheap wherever they run."""
    computing = {op.id for op in compute_ops(graph)}
    alike: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in fallback_ops(graph, ms):
        if op.id in computing:
            alike[op.title, op.fallback_reason].append(op)
    rows = (
        [code(title), f"{len(ops):,}", place(ops[0].id, ops[0].name, ops[0].module), text(why, 200)]
        for (title, why), ops in alike.items()
    )
    body = table(("Op", "Count", "Most costly", "Reason"), rows, len(alike), 2_000, 10)
    return [folded("Outside every delegate", sum(map(len, alike.values())), body)]


def _ops(graph: Graph) -> str:
    ops = compute_ops(graph)
    totals = Counter(op.title for op in ops)
    counts = Counter((op.title, str(op.precision)) for op in ops)
    kinds = ["quantized", "float"]
    if any(op.precision == "unknown" for op in ops):
        kinds.append("unknown")
    rows = (
        [code(title), *(f"{counts[title, kind]:,}" for kind in kinds)]
        for title, _ in totals.most_common()
    )
    body = table(["Op", *map(str.capitalize, kinds)], rows, len(totals), 2_000)
    return folded("Compute ops", len(ops), body)


def _encodings(title: str, tensors: Sequence[Tensor]) -> str:
    rows = (
        [
            place(tensor.id, tensor.name, tensor.module),
            code(shape_text(tensor.shape)),
            "<br>".join(code(encoding_text(encoding), 200) for encoding in tensor.encodings),
        ]
        for tensor in tensors
    )
    body = table(("Tensor", "Shape", "Encoding"), rows, len(tensors), 5_500)
    return folded(title, len(tensors), body)


def blame_blocks(blame: Blame) -> list[str]:
    rows = (
        [str(rank), place(each.id, each.name, each.module), text(each.alone_text), _cause(each)]
        for rank, each in enumerate(blame.tensors, 1)
    )
    headers = "Rank", "Tensor", "Output, with it alone quantized", "Cause, and its values"
    legend = [_LEGEND] if any(each.histogram for each in blame.tensors) else []
    return [
        "### What hurts the output",
        f"**{text(str(blame.departure), 700)}**" if blame.departure else "",
        " ".join(map(prose, blame.opening())),
        table(headers, rows, len(blame.tensors), 6_500, 20) if blame.tensors else "",
        " ".join([*map(prose, blame.closing()), *legend]),
    ]


def _cause(entry: BlamedTensor) -> str:
    if (histogram := entry.histogram) is None:
        return prose(entry.cause)
    line = f"{number_text(histogram.low)} {_sparkline(histogram)} {number_text(histogram.high)}"
    return f"{prose(entry.cause)}<br>{code(line)}" + (" steps" if histogram.unit == "step" else "")


def _sparkline(histogram: Histogram) -> str:
    """Such as `[▂▆█▃]···▁`. An end of the range that lies beyond the bins has no bracket."""
    starts = range(0, len(histogram.counts), _BINS_A_BAR)
    counts = [sum(histogram.counts[start : start + _BINS_A_BAR]) for start in starts]
    tallest = math.log(max(counts) + 1)
    bars = [
        BAR_CHARACTERS[int(len(BAR_CHARACTERS) * math.log(n) / tallest)] if n else "·"
        for n in counts
    ]
    for bracket, end in (("]", histogram.range_high), ("[", histogram.range_low)):
        if histogram.low <= end <= histogram.high:
            share = (end - histogram.low) / (histogram.high - histogram.low)
            bars.insert(round(share * len(counts)), bracket)
    return "".join(bars)
