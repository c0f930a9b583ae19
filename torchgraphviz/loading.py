"""From anything that we accept as a program to its graph."""

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Sequence

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.analysis.cost import with_scale_parts
from torchgraphviz.argument_types import DataFiles, Program
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.quant import recognise
from torchgraphviz.quant.port_scales import with_stated_port_scales
from torchgraphviz.readers.assemble import Assembly
from torchgraphviz.readers.files import ONLY_FOR_PTE, read_file
from torchgraphviz.readers.live import read_live
from torchgraphviz.snapshot.reading import read_snapshot


def read(
    program: Program,
    *,
    sizes: Sizes | None = None,
    names: Program | None = None,
    weights: DataFiles = (),
) -> Graph:
    """Read a program into plain frozen data. `print(graph)` gives the listing with ids.

    Args:
        program: A live program, a dict of them by method name, a list of QNN op wrappers, a
            graph, a report, or the path of a `.pt2`, a `.pte`, a `.ptd`, an ETRecord or a snapshot.
        sizes: Values for symbolic sizes by name, as `{"batch": 4}`, or shapes by input name.
        names: For a `.pte` or QNN's wrappers, the program that they were lowered from, or its
            ETRecord. It gives them module paths, weight names and source lines.
        weights: For a `.pte`, the `.ptd` files that do not lie beside it.
    """
    with collector_paused():
        graph = _graph_of(program, data_paths(weights))
        if names is not None:
            from torchgraphviz.compare.names import with_names

            graph = with_names(graph, _graph_of(names))
        return bind_sizes(graph, sizes)


def recognised(assembly: Assembly) -> Graph:
    return recognise(assembly.graph, assembly.annotations, assembly.spare_weights)


def data_paths(weights: DataFiles) -> list[str]:
    given = [weights] if isinstance(weights, str) or not isinstance(weights, Iterable) else weights
    paths = list(given)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise OptionError("weights takes the paths of .ptd files.")
    return [os.fsdecode(path) for path in paths]


def _graph_of(program: object, weights: Sequence[str] = ()) -> Graph:
    if isinstance(program, str | os.PathLike):
        found = read_file(program, weights)
        if isinstance(found, bytes):
            return read_snapshot(os.fsdecode(program), found)
        return with_stated_port_scales(with_scale_parts(recognised(found)))
    if weights:
        raise OptionError(ONLY_FOR_PTE)
    # A report or an opened model holds its graph.
    graph = getattr(program, "graph", program)
    return graph if isinstance(graph, Graph) else recognised(read_live(program))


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
