"""Repeated blocks as a grid: a row for each block, a column for each layer in it.

Blocks are found by their numbered paths, so `layers.3.mlp.up_proj` is the layer `mlp.up_proj` of
the block `layers.3`. They need not be alike: the grid is there to show where they differ.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.analysis.layers import layer_path, width_text, widths_text
from torchgraphviz.ir import Graph, Op, Operand, Tensor
from torchgraphviz.ir.measured import Figures
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.weight_kinds import is_layer_weight, weight_of
from torchgraphviz.view.paths import (
    Blocks,
    block_families,
    distinct_ends,
    distinct_parts,
    is_within,
    layer_counts,
)

OTHER = "other"
"""The column for a block's quantized tensors that no layer reads or writes."""
LEGEND = "W4A8 means 4-bit weights that meet 8-bit activations"
_WIDTH_COLOURS = ((2, "8F8CF0"), (4, "6AAEF7"), (7, "9CC7F8"), (8, "CFE3FB"), (math.inf, "EAF3FE"))

_Reading = tuple[Op, Operand]


class Cell(Struct, frozen=True):
    text: str
    """Such as `W4A8`, `W8` if the layer's input stays float, or `float`."""
    bits: int | None
    """The width of the weight, if it is quantized and has a known one."""
    weights: tuple[str, ...] = ()
    """Their ids."""
    sqnr_db: float | None = None
    """The worst local SQNR among the layer's weight, input and result, if any was measured."""
    worst: str | None = None
    """The id of the tensor that has it."""


class GridRow(Struct, frozen=True):
    block: str
    """A module's path."""
    cells: tuple[Cell | None, ...]
    """None where the block lacks the layer."""


class BlockGrid(Struct, frozen=True):
    path: str
    """Such as `model.layers.*`."""
    layers: tuple[str, ...]
    """The heads of the columns: the shortest ends of the layers' paths that tell them apart."""
    rows: tuple[GridRow, ...]

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells if cell]

    @property
    def is_measured(self) -> bool:
        return any(cell.sqnr_db is not None for cell in self.cells)

    @property
    def is_mixed(self) -> bool:
        """Whether some layer has other widths in one block than in another."""
        columns = zip(*(row.cells for row in self.rows), strict=True)
        return any(len({c.text for c in column if c and c.weights}) > 1 for column in columns)

    def runs(self) -> list[GridRow]:
        """Neighbours that have the same widths and errors as one row, named like `1–6`."""
        names = distinct_parts([row.block for row in self.rows])
        rows = (replace(row, block=name) for row, name in zip(self.rows, names, strict=True))
        runs = []
        for _, alike in groupby(
            rows, lambda row: [cell and (cell.text, cell.sqnr_db) for cell in row.cells]
        ):
            first, *rest = alike
            runs.append(replace(first, block=f"{first.block}–{rest[-1].block}") if rest else first)
        return runs


def block_grids(graph: Graph, measurement: Figures | None = None) -> list[BlockGrid]:
    """One for each family of blocks that has something quantized, the largest first."""
    layers: dict[str, list[_Reading]] = defaultdict(list)
    for op in graph.ops:
        # A quantized mask looks like a weight too, but the op that adds it is no layer.
        if not op.is_shown or not (op.precision == "unknown" or weight_of(op, graph)):
            continue
        for operand in op.operands:
            if is_layer_weight(weight := graph.tensor[operand.tensor]):
                layers[layer_path(weight, op)].append((op, operand))
    errors: dict[str, float] = {}
    if measurement:
        for error in measurement.tensors:
            if error.local_sqnr_db is not None:
                errors.setdefault(error.id, error.local_sqnr_db)
    grids = [_grid(path, blocks, layers, graph, errors) for path, blocks in block_families(layers)]
    quantized = [grid for grid in grids if any(cell.text != "float" for cell in grid.cells)]
    return sorted(quantized, key=lambda grid: -len(grid.cells))


def width_colour(bits: int | None) -> str:
    """The colour as RRGGBB: a stronger blue for each narrower width, and grey for none."""
    if bits is None:
        return "EEF0F2"
    return next(colour for widest, colour in _WIDTH_COLOURS if bits <= widest)


def _grid(
    pattern: str,
    blocks: Blocks,
    layers: Mapping[str, list[_Reading]],
    graph: Graph,
    errors: Mapping[str, float],
) -> BlockGrid:
    names = list(layer_counts(blocks))
    others = _other_tensors(blocks, layers, graph)
    rows = []
    for block in blocks:
        cells: list[Cell | None] = []
        for name in names:
            readings = layers.get(f"{block}.{name}", [])
            ids = _touched(readings, block, graph)
            cell = _layer_cell(readings, graph) if readings else None
            cells.append(_with_worst(cell, ids, errors) if cell else None)
        if others:
            cells.append(_other_cell(others[block], errors) if block in others else None)
        rows.append(GridRow(block, tuple(cells)))
    heads = [*distinct_ends(names, taken=[OTHER]), *([OTHER] if others else [])]
    return BlockGrid(pattern, tuple(heads), tuple(rows))


def _layer_cell(readings: Sequence[_Reading], graph: Graph) -> Cell:
    texts = [widths_text(op, weight, graph) for op, weight in readings]
    widths = [
        operand.encoding.bits
        for _, operand in readings
        if operand.encoding and width_text(operand.encoding)
    ]
    return Cell(
        ", ".join(dict.fromkeys(texts)),
        bits=min(filter(None, widths), default=None),
        weights=tuple(dict.fromkeys(weight.tensor for _, weight in readings)),
    )


def _other_cell(tensors: Sequence[Tensor], errors: Mapping[str, float]) -> Cell:
    widths = {
        width_text(encoding)
        for tensor in tensors
        if not tensor.is_weight
        for encoding in tensor.encodings
    } - {""}
    text = ", ".join(f"A{width}" for width in sorted(widths, key=lambda text: (len(text), text)))
    return _with_worst(Cell(text or "float", None), (tensor.id for tensor in tensors), errors)


def _other_tensors(
    blocks: Blocks, layers: Mapping[str, list[_Reading]], graph: Graph
) -> dict[str, list[Tensor]]:
    """Each block's quantized tensors that no layer touches.

    Without them, a block's worst tensor could be in no cell.
    """
    taken: set[str] = set()
    for block, paths in blocks.items():
        for path in paths:
            taken.update(_touched(layers[path], block, graph))
    found = defaultdict(list)
    for tensor in graph.tensors:
        if tensor.encodings and not tensor.is_folded and tensor.id not in taken:
            for block in filter(blocks.__contains__, enclosing_paths(tensor.module)):
                found[block].append(tensor)
    return found


def _touched(readings: Iterable[_Reading], block: str, graph: Graph) -> Iterator[str]:
    """A layer's weights, results and inputs, except an input that another block made."""
    for op, _ in readings:
        yield from op.results
        for tensor in (graph.tensor[operand.tensor] for operand in op.operands):
            if tensor.is_weight or is_within(tensor.module, block):
                yield tensor.id


def _with_worst(cell: Cell, ids: Iterable[str], errors: Mapping[str, float]) -> Cell:
    worst = min((id for id in ids if id in errors), key=errors.__getitem__, default=None)
    return cell if worst is None else replace(cell, sqnr_db=errors[worst], worst=worst)
