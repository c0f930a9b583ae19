"""Repeated blocks as a grid: a row for each block, a column for each layer in it.

Blocks are found by their numbered paths, so `layers.3.mlp.up_proj` is the layer `mlp.up_proj` of
the block `layers.3`. Unlike a picture's repeats, they need not be alike: the grid is there to show
where they differ.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from torchgraphviz.ir import Encoding, Graph, Op, Operand, Tensor, is_float
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.results.measurement import Measurement

OTHER = "other"
"""The column for a block's quantized tensors that no layer reads or writes."""
LEGEND = "W4A8 means 4-bit weights that meet 8-bit activations"
_LEAST_FILLED = 0.6
_WIDTH_COLOURS = ((2, "8F8CF0"), (4, "6AAEF7"), (7, "9CC7F8"), (8, "CFE3FB"), (math.inf, "EAF3FE"))
_NUMBER = re.compile(r"\d+")

_Reading = tuple[Op, Operand]
_Blocks = dict[str, list[str]]
"""The paths of layers, by the path of their block."""


@dataclass(frozen=True)
class Cell:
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


@dataclass(frozen=True)
class GridRow:
    block: str
    """A module's path."""
    cells: tuple[Cell | None, ...]
    """None where the block lacks the layer."""


@dataclass(frozen=True)
class BlockGrid:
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
        names = _distinct_parts([row.block for row in self.rows])
        rows = (replace(row, block=name) for row, name in zip(self.rows, names, strict=True))
        runs = []
        for _, alike in groupby(rows, lambda row: [c and (c.text, c.sqnr_db) for c in row.cells]):
            first, *rest = alike
            runs.append(replace(first, block=f"{first.block}–{rest[-1].block}") if rest else first)
        return runs


def block_grids(graph: Graph, measurement: Measurement | None = None) -> list[BlockGrid]:
    """One for each family of blocks that has something quantized, the largest first."""
    layers: dict[str, list[_Reading]] = defaultdict(list)
    for op in graph.ops:
        for operand in op.operands if op.is_shown else ():
            if is_layer_weight(weight := graph.tensor[operand.tensor]):
                layers[_layer_path(weight, op)].append((op, operand))
    errors: dict[str, float] = {}
    for error in measurement.tensors if measurement else ():
        if error.local_sqnr_db is not None:
            errors.setdefault(error.id, error.local_sqnr_db)
    grids = [_grid(path, blocks, layers, graph, errors) for path, blocks in _families(layers)]
    quantized = [grid for grid in grids if any(cell.text != "float" for cell in grid.cells)]
    return sorted(quantized, key=lambda grid: -len(grid.cells))


def is_layer_weight(tensor: Tensor) -> bool:
    """A matrix or kernel, as opposed to a bias, a norm's gains or a float table."""
    is_learned = tensor.role == "parameter" or (tensor.is_weight and bool(tensor.encodings))
    return is_learned and tensor.role != "state" and len(tensor.shape or ()) >= 2


def width_colour(bits: int | None) -> str:
    """As RRGGBB: a stronger blue for each narrower width, and grey where there is none."""
    if bits is None:
        return "EEF0F2"
    return next(colour for widest, colour in _WIDTH_COLOURS if bits <= widest)


def _layer_path(weight: Tensor, op: Op) -> str:
    """The weight's own name tells apart the layers that one module runs, as in attention."""
    name = weight.name.removesuffix(" (computed)")
    return name.removesuffix(".weight") if name.startswith(f"{op.module}.") else op.module


def _families(paths: Iterable[str], depth: int = 0) -> Iterator[tuple[str, _Blocks]]:
    """Blocks whose paths differ only in numbers. `depth` counts the numbered parts to pass over."""
    found: dict[str, _Blocks] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        numbered = [each for each in enclosing_paths(path)[:-1] if each[-1:].isdigit()]
        if depth < len(numbered):
            found[_NUMBER.sub("*", numbered[depth])][numbered[depth]].append(path)
    for pattern, blocks in found.items():
        members = [path for layers in blocks.values() for path in layers]
        inner = list(_families(members, depth + 1))
        # A ResNet's stages hold blocks, which make the better rows if they are alike.
        takes_all = len(inner) == 1 and sum(map(len, inner[0][1].values())) == len(members)
        if len(blocks) == 1 or (takes_all and _filled_share(inner[0][1]) >= _LEAST_FILLED):
            yield from inner
        elif max(_layer_counts(blocks).values()) > 1:
            yield pattern, blocks


def _layer_counts(blocks: _Blocks) -> Counter[str]:
    return Counter(path[len(block) + 1 :] for block, paths in blocks.items() for path in paths)


def _filled_share(blocks: _Blocks) -> float:
    counts = _layer_counts(blocks)
    return counts.total() / (len(counts) * len(blocks))


def _grid(
    pattern: str,
    blocks: _Blocks,
    layers: Mapping[str, list[_Reading]],
    graph: Graph,
    errors: Mapping[str, float],
) -> BlockGrid:
    names = list(_layer_counts(blocks))
    others = _other_tensors(blocks, layers, graph)
    rows = []
    for block in blocks:
        cells: list[Cell | None] = []
        for name in names:
            readings = layers.get(f"{block}.{name}", [])
            ids = _touched(readings, block, graph)
            cell = _layer_cell(readings, graph) if readings else None
            cells.append(cell and _with_worst(cell, ids, errors))
        if others:
            cells.append(_other_cell(others[block], errors) if block in others else None)
        rows.append(GridRow(block, tuple(cells)))
    heads = [*_distinct_ends(names), *([OTHER] if others else [])]
    return BlockGrid(pattern, tuple(heads), tuple(rows))


def _layer_cell(readings: Sequence[_Reading], graph: Graph) -> Cell:
    texts = []
    for op, weight in readings:
        inputs = [each for each in op.operands if not graph.tensor[each.tensor].is_weight]
        of_input = _width(inputs[0].encoding) if inputs else ""
        if of_weight := _width(weight.encoding):
            texts.append(f"W{of_weight}A{of_input}" if of_input else f"W{of_weight}")
        else:
            texts.append("float" if is_float(graph.tensor[weight.tensor].dtype) else "?")
    widths = [each.encoding.bits for _, each in readings if each.encoding and _width(each.encoding)]
    return Cell(
        ", ".join(dict.fromkeys(texts)),
        bits=min(filter(None, widths), default=None),
        weights=tuple(dict.fromkeys(weight.tensor for _, weight in readings)),
    )


def _other_cell(tensors: Sequence[Tensor], errors: Mapping[str, float]) -> Cell:
    widths = {_width(each) for t in tensors if not t.is_weight for each in t.encodings} - {""}
    text = ", ".join(f"A{width}" for width in sorted(widths, key=lambda text: (len(text), text)))
    return _with_worst(Cell(text or "float", None), (tensor.id for tensor in tensors), errors)


def _other_tensors(
    blocks: _Blocks, layers: Mapping[str, list[_Reading]], graph: Graph
) -> dict[str, list[Tensor]]:
    """By block. Without them, a block's worst tensor could be in no cell."""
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
            if tensor.is_weight or f"{tensor.module}.".startswith(f"{block}."):
                yield tensor.id


def _with_worst(cell: Cell, ids: Iterable[str], errors: Mapping[str, float]) -> Cell:
    worst = min((id for id in ids if id in errors), key=errors.__getitem__, default=None)
    return cell if worst is None else replace(cell, sqnr_db=errors[worst], worst=worst)


def _width(encoding: Encoding | None) -> str:
    """`8`, `f8` for float8, `?` if the program does not say, and nothing if it is not quantized."""
    if encoding is None or encoding.is_off:
        return ""
    return f"{'f' if is_float(encoding.dtype) else ''}{encoding.bits or '?'}"


def _distinct_ends(paths: Sequence[str]) -> list[str]:
    def shortest(path: str) -> str:
        parts = path.split(".")
        for start in reversed(range(len(parts))):
            end = ".".join(parts[start:])
            is_shared = any(f".{other}".endswith(f".{end}") for other in paths if other != path)
            if not (is_shared or parts[start].isdigit() or end == OTHER):
                return end
        return path

    return [shortest(path) for path in paths]


def _distinct_parts(paths: Sequence[str]) -> list[str]:
    """The paths without the leading modules that they all have."""
    parts = [path.split(".") for path in paths]
    start = next(index for index, same in enumerate(zip(*parts, strict=True)) if len(set(same)) > 1)
    return [".".join(each[start:]) for each in parts]
