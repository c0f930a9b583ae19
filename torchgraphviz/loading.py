"""From anything that we accept as a program to its graph."""

from torchgraphviz.ir.graph import Graph
from torchgraphviz.quant import recognise
from torchgraphviz.readers.assemble import Assembly
from torchgraphviz.readers.live import read_live


def read(program: object) -> Graph:
    """Read a program into plain frozen data. `print(graph)` gives the listing with ids."""
    if isinstance(program, Graph):
        return program
    return recognised(read_live(program))


def recognised(assembly: Assembly) -> Graph:
    return recognise(assembly.graph, assembly.annotations, assembly.spare_weights)
