"""The workbook of one model: which sheets it has, and in which order."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from torchgraphviz.view.grid import BlockGrid, Cell, block_grids, width_colour
from torchgraphviz.write.cells import CellLink, Shaded
from torchgraphviz.write.columns import Column, decibel_column, path_column
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.layer_sheets import add_layers_sheet, add_ports_sheet
from torchgraphviz.write.model_summary import fill_summary
from torchgraphviz.write.sheets import new_workbook
from torchgraphviz.write.storage_sheets import add_storage_sheets
from torchgraphviz.write.summary_sheet import SummarySheet
from torchgraphviz.write.tables import (
    ACTIVATION_COLUMNS,
    CHANNEL_COLUMNS,
    FINDING_COLUMNS,
    OP_COLUMNS,
    WEIGHT_COLUMNS,
    Tables,
    filter_of,
)


def write_workbook(path: Path, contents: Contents) -> None:
    graph = contents.graph
    overlay = contents.overlay
    tables = Tables(contents)
    with new_workbook(path) as book:
        summary = SummarySheet(book.add_sheet("Summary"))
        add_layers_sheet(book, tables)
        rows = tables.activation_rows()
        book.add_table("Activations", ACTIVATION_COLUMNS, rows, 3, filter_of(tables.activations))
        rows = tables.weight_rows()
        book.add_table("Weights", WEIGHT_COLUMNS, rows, 3, filter_of(tables.weights))
        add_ports_sheet(book, graph)
        for name, batches in tables.channel_sheets():
            book.add_batches(name, CHANNEL_COLUMNS, batches)
        book.add_table("Ops", OP_COLUMNS, tables.op_rows())
        book.add_table("Findings", FINDING_COLUMNS, tables.finding_rows())
        for number, grid in enumerate(block_grids(graph, overlay.figures), 1):
            name = "Blocks" if number == 1 else f"Blocks {number}"
            book.add_table(name, _grid_columns(grid), _grid_rows(grid, tables.links), 1)
        add_storage_sheets(book, graph, overlay.ms_by_id)
        overlay.add_sheets(book, graph)
        fill_summary(summary, contents, tables)


def _grid_columns(grid: BlockGrid) -> list[Column]:
    """The widths, and to their right the errors."""
    found = [path_column("block"), *(Column(layer) for layer in grid.layers)]
    if grid.is_measured:
        found += [decibel_column(f"{layer} dB", is_shaded=True) for layer in grid.layers]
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
        errors = [error(cell) if cell else None for cell in row.cells if is_measured]
        yield [row.block, *(width(cell) if cell else None for cell in row.cells), *errors]
