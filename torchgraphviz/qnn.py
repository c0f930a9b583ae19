"""A drop-in for the `DrawGraph` class of ExecuTorch's Qualcomm backend."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from graphviz import Digraph

from torchgraphviz.argument_types import Program
from torchgraphviz.cleanup import temporary_folder
from torchgraphviz.ir import Graph, Tensor
from torchgraphviz.jobs.draw import write_report
from torchgraphviz.loading import read
from torchgraphviz.readers.qnn import listed_tensors
from torchgraphviz.write.cells import MAX_CELL_CHARACTERS
from torchgraphviz.write.columns import Column
from torchgraphviz.write.overlay import Overlay
from torchgraphviz.write.sheets import Book

__all__ = ["DrawGraph"]

_COLUMNS = (Column("name", 50), Column("scale", 50), Column("offset", 30))


class DrawGraph:
    """Writes `filename`.svg and .xlsx, and .dot if `dot_string` is set, all in `directory`.

    The workbook opens with the original's `Parameters` and `Scales`, and goes on with our sheets.
    `names` is the program that the wrappers lower, for module paths and the names of weights.
    """

    def __init__(
        self,
        filename: str,
        directory: str | os.PathLike[str],
        py_op_wrapper_list: Sequence[Any],
        dot_string: bool = False,
        *,
        names: Program | None = None,
    ) -> None:
        self.filename, self.directory = filename, directory
        self.py_op_wrapper_list, self.dot_string = py_op_wrapper_list, dot_string
        self._names = names
        self.draw()

    def draw(self) -> None:
        graph = read(self.py_op_wrapper_list)
        named = read(graph, names=self._names)
        formats = ["svg", "xlsx", *(["dot"] if self.dot_string else [])]
        # The extension keeps a filename such as "model.png" whole.
        path = os.path.join(self.directory, f"{self.filename}.svg")
        listed = listed_tensors(self.py_op_wrapper_list)
        self.report = write_report(
            named,
            path,
            formats,
            _ListSheets(graph, listed),
            channels="all",
            title=str(self.filename),
        )

    @cached_property
    def dot(self) -> Digraph:
        """The diagram, to add to or to render in another format."""
        with temporary_folder() as folder:
            path = Path(folder, "graph.dot")
            write_report(self.report.graph, path, title=str(self.filename))
            source = path.read_text("utf-8")
        statements = source[source.index("{") + 1 : source.rindex("}")].lstrip("\n")
        return Digraph(self.filename, format="svg", body=statements.splitlines(keepends=True))

    def get_dot_graph(self) -> Digraph:
        return self.dot


class _ListSheets(Overlay):
    """The original's two sheets. `listed` tells for each tensor's name whether it is static."""

    def __init__(self, wrappers: Graph, listed: Mapping[str, bool]) -> None:
        self._tensors = {tensor.name: tensor for tensor in wrappers.tensors}
        self._listed = listed

    def add_sheets(self, book: Book, graph: Graph) -> None:
        for position, (title, is_static) in enumerate([("Parameters", True), ("Scales", False)]):
            names = [name for name in self._listed if self._listed[name] == is_static]
            rows = ([name, *_lists(self._tensors[name])] for name in names)
            book.add_table(title, _COLUMNS, rows, frozen_columns=1)
            book.move_sheet(title, position - book.sheetnames.index(title))


def _lists(tensor: Tensor) -> list[str]:
    """The scales and the offsets, each as a Python list. A comment says why any are left out."""
    if not tensor.encodings:
        return ["[]", "[]"]
    encoding = tensor.encodings[0]
    if encoding.scales is None or encoding.zero_points is None:
        return [f"[]  # {encoding.scheme}: {encoding.note}"] * 2
    texts = str(encoding.scales.tolist()), str([-zero for zero in encoding.zero_points.tolist()])
    # A script that computes with the ellipsis fails, where a shortened list would mislead it.
    pointer = f"[...]  # {len(encoding.scales)} values: see {tensor.id} on Channels"
    return [text if len(text) <= MAX_CELL_CHARACTERS else pointer for text in texts]
