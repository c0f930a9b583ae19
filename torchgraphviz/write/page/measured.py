"""What running the model showed, and the grids of block by layer, for the page's script."""

from collections import defaultdict
from dataclasses import asdict

from torchgraphviz.ir.blame import Blame, BlamedTensor
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.text import printable
from torchgraphviz.view.error_marks import BAD_DB, GOOD_DB
from torchgraphviz.view.grid import LEGEND, Cell, Grid, block_grids
from torchgraphviz.write.page.records import Record, number, present


def error_records(measurement: Measurement | None) -> dict[str, list[Record]]:
    """By the id of the tensor."""
    errors = defaultdict(list)
    for error in measurement.tensors if measurement else ():
        numbers = {k: number(v) for k, v in asdict(error).items() if not isinstance(v, str)}
        errors[error.id].append(present(numbers))
    return errors


def measurement_record(measurement: Measurement) -> Record:
    return {
        "data": measurement.data_text,
        "baseline": measurement.baseline_text,
        "metrics": [
            (printable(metric.label), printable(metric.output), metric.value_text)
            for metric in measurement.metrics
            # Each of `outputs` has its SQNR, and a link as well.
            if metric.name != "sqnr" or not measurement.outputs
        ],
        "outputs": [
            (output.id, printable(output.name), number(output.total_sqnr_db))
            for output in measurement.outputs
        ],
        "good_db": GOOD_DB,
        "bad_db": BAD_DB,
        "unmatched": measurement.unmatched,
        "weights_not_measured": measurement.weights_not_measured,
    }


def grid_records(graph: Graph, measurement: Measurement | None) -> Record:
    grids = [_grid_record(grid) for grid in block_grids(graph, measurement)]
    return {"grids": grids, "grid_legend": LEGEND}


def _grid_record(grid: Grid) -> Record:
    rows = [
        {
            "block": printable(row.block),
            "cells": [cell and _cell_record(cell) for cell in row.cells],
        }
        for row in grid.rows
    ]
    return {"path": printable(grid.path), "layers": [*map(printable, grid.layers)], "rows": rows}


def _cell_record(cell: Cell) -> Record:
    return present(asdict(cell) | {"sqnr_db": number(cell.sqnr_db)})


def blame_record(blame: Blame) -> Record:
    entries = [_blamed_record(each, rank) for rank, each in enumerate(blame.tensors, 1)]
    return {
        "departure": printable(str(blame.departure or "")),
        "opening": [*map(printable, blame.opening())],
        "closing": [*map(printable, blame.closing())],
        "entries": entries + [_blamed_record(each, None) for each in blame.others],
    }


def _blamed_record(entry: BlamedTensor, rank: int | None) -> Record:
    histogram = entry.histogram
    return present(
        {
            "rank": rank,
            "id": entry.id,
            "ids": entry.ids,
            "name": printable(entry.name),
            "names": [*map(printable, entry.names)],
            "module": printable(entry.module),
            "encoding": printable(entry.encoding),
            "alone": printable(entry.alone_text),
            "estimate": entry.estimate_text,
            "cause": printable(entry.cause),
            "cause_kind": entry.cause_kind,
            "histogram": histogram and asdict(histogram) | {"caption": histogram.caption},
        }
    )
