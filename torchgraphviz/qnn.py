"""A drop-in for the `DrawGraph` class of ExecuTorch's Qualcomm backend."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torchgraphviz.api import write_report
from torchgraphviz.ir.graph import Graph
from torchgraphviz.loading import read
from torchgraphviz.write.sheet_rows import MAX_CELL_CHARACTERS
from torchgraphviz.write.sheets import Book, Column

__all__ = ["DrawGraph"]

_COLUMNS = (Column("name", 50), Column("scale", 50), Column("offset", 30))


class DrawGraph:
    """Writes `filename`.svg and .xlsx, and .dot if `dot_string` is set, all in `directory`.

    Beside our sheets, the workbook has the original's `Parameters` and `Scales`.
    """

    def __init__(
        self,
        filename: str,
        directory: str | os.PathLike[str],
        py_op_wrapper_list: Sequence[Any],
        dot_string: bool = False,
    ) -> None:
        self.filename, self.directory = filename, directory
        self.py_op_wrapper_list, self.dot_string = py_op_wrapper_list, dot_string
        self.draw()

    def draw(self) -> None:
        graph = read(self.py_op_wrapper_list)
        formats = ["svg", "xlsx", *(["dot"] if self.dot_string else [])]
        # The extension keeps a filename such as "model.png" whole.
        path = os.path.join(self.directory, f"{self.filename}.svg")
        sheets = [partial(_add_list_sheets, graph=graph)]
        self.report = write_report(graph, path, formats, channels="all", more_sheets=sheets)


def _add_list_sheets(book: Book, graph: Graph) -> None:
    book.add_table("Parameters", _COLUMNS, _list_rows(graph, stored=True), frozen_columns=1)
    book.add_table("Scales", _COLUMNS, _list_rows(graph, stored=False), frozen_columns=1)


def _list_rows(graph: Graph, stored: bool) -> Iterator[list[str]]:
    for tensor in graph.tensors:
        if tensor.is_stored != stored or tensor.is_folded:
            continue
        if not tensor.encodings:
            yield [tensor.name, "[]", "[]"]
        for encoding in tensor.encodings:
            if encoding.scales is None or encoding.zero_points is None:
                yield [tensor.name, *[f"{encoding.scheme}: {encoding.note}"] * 2]
                continue
            lists = encoding.scales.tolist(), [-zero for zero in encoding.zero_points.tolist()]
            pointer = f"{len(encoding.scales)} values: see {tensor.id} on Channels"
            texts = (text if len(text := str(x)) <= MAX_CELL_CHARACTERS else pointer for x in lists)
            yield [tensor.name, *texts]
