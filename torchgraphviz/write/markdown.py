"""One model as Markdown for a pull request. The budgets of its parts add up to under 60,000."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchgraphviz.analysis.coverage import compute_ops, fallback_ops, headline
from torchgraphviz.ir import Graph, Op, Tensor
from torchgraphviz.ir.text import (
    counted,
    encoding_text,
    shape_text,
)
from torchgraphviz.view.grid import LEGEND, BlockGrid, Cell, block_grids
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.markdown_parts import (
    code,
    decibels_cell,
    document,
    findings_blocks,
    folded,
    picture_blocks,
    place,
    table,
    text,
)

_MOST_GRIDS, _MOST_LAYERS = 3, 24
_GRID_BYTES = 9_000
_WORST_CELLS = 3


def model_markdown(contents: Contents, picture: Path | None = None) -> str:
    graph, findings, overlay = contents.graph, contents.findings, contents.overlay
    added = overlay.markdown(graph)
    encoded = [tensor for tensor in graph.tensors if tensor.encodings]
    return document(
        [
            f"## {text(graph.name, 100)}",
            *added.above_headline,
            f"**{text(headline(graph, findings))}**",
            *added.below_headline,
            *(findings_blocks("Findings", findings) if findings else ["No findings."]),
            *picture_blocks(graph, contents.marks, picture),
            *added.below_picture,
            *_fallbacks(graph, overlay.ms_by_id),
            *_grids(block_grids(graph, overlay.figures)),
            _ops(graph),
            _encodings(
                "Quantized activations", [tensor for tensor in encoded if not tensor.is_weight]
            ),
            _encodings("Quantized weights", [tensor for tensor in encoded if tensor.is_weight]),
        ]
    )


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
        error = decibels_cell(cell.sqnr_db)
        return f"{width} {f'**{error}**' if cell.sqnr_db in worst else error}".strip()

    return [
        [
            text(row.block, 60),
            *(words(cell, u) if cell else "" for cell, u in zip(row.cells, usual, strict=True)),
        ]
        for row in grid.runs()
    ]


def _fallbacks(graph: Graph, ms: Mapping[str, float]) -> list[str]:
    """It lists only ops that compute, as reshapes and indices are cheap wherever they run."""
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
