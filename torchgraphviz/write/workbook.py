"""The workbook of every tensor's scales and offsets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchgraphviz.view.grid import Cell, Grid, block_grids, width_colour
from torchgraphviz.write import columns
from torchgraphviz.write import tables as t
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.sheet_rows import Link, Shaded
from torchgraphviz.write.sheets import Column, new_workbook
from torchgraphviz.write.storage_sheets import add_storage_sheets
from torchgraphviz.write.summary_sheet import fill_summary


def write_workbook(path: Path, contents: Contents) -> None:
    graph = contents.graph
    tables = t.Tables(graph, contents.findings, contents.selected, contents.all_channels)
    with new_workbook(path) as book:
        summary = book.create_sheet("Summary")
        fitted = _fitted(columns.ACTIVATION_COLUMNS, tables.activations)
        book.add_table("Activations", fitted, tables.activation_rows())
        fitted = _fitted(columns.WEIGHT_COLUMNS, tables.weights)
        book.add_table("Weights", fitted, tables.weight_rows())
        channels = tables.channel_rows()
        for start in range(0, tables.channel_total or 1, t.ROWS_PER_SHEET):
            rows = islice(channels, t.ROWS_PER_SHEET)
            book.add_table(t.channel_sheet(start)[0], columns.CHANNEL_COLUMNS, rows)
        book.add_table("Ops", columns.OP_COLUMNS, tables.op_rows())
        if contents.findings:
            book.add_table("Findings", columns.FINDING_COLUMNS, tables.finding_rows())
        for number, grid in enumerate(block_grids(graph, contents.measurement), 1):
            name = "Blocks" if number == 1 else f"Blocks {number}"
            book.add_table(name, _grid_columns(grid), _grid_rows(grid, tables.links), 1)
        add_storage_sheets(book, graph)
        for add_sheet in contents.more_sheets:
            add_sheet(book)
        fill_summary(summary, tables, contents.measurement)


def _fitted(given: Sequence[Column], entries: Sequence[t.Entry]) -> list[Column]:
    return [
        column.fitted(getattr(entry.tensor, column.name) for entry in entries)
        if column.name in ("name", "module")
        else column
        for column in given
    ]


def _grid_columns(grid: Grid) -> list[Column]:
    """The widths, and to their right the errors."""
    found = [Column("block", 40).fitted(row.block for row in grid.rows)]
    found += [Column(layer, 8) for layer in grid.layers]
    if grid.is_measured:
        found += [Column(f"{layer} dB", 8, "0.0", is_sqnr=True) for layer in grid.layers]
    return found


def _grid_rows(grid: Grid, links: Mapping[str, Link]) -> Iterator[list[object]]:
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
