"""From anything that we accept as a program to its graph."""

import contextlib
import gc
import os
from collections.abc import Iterator

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.ir.graph import Graph
from torchgraphviz.quant import recognise
from torchgraphviz.quant.precision import judged_again
from torchgraphviz.readers.assemble import Assembly
from torchgraphviz.readers.files import read_file
from torchgraphviz.readers.limits import blaming
from torchgraphviz.readers.live import read_live


def read(program: object, *, sizes: Sizes | None = None) -> Graph:
    """Read a program into plain frozen data. `print(graph)` gives the listing with ids.

    `sizes` binds symbolic sizes: `{"batch": 4}` by name, or `{"x": (4, 3, 224, 224)}` by input.
    """
    with collector_paused():
        return bind_sizes(_graph_of(program), sizes)


def recognised(assembly: Assembly) -> Graph:
    return recognise(assembly.graph, assembly.annotations, assembly.spare_weights)


def _graph_of(program: object) -> Graph:
    if isinstance(program, Graph):
        return program
    if not isinstance(program, str | os.PathLike):
        return recognised(read_live(program))
    found = read_file(program)
    if isinstance(found, Graph):
        return judged_again(found)
    with blaming(os.fsdecode(program), "If torch.export.load opens it, please report this."):
        return recognised(found)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Reading makes millions of objects and no cycles; looking for some doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
