"""A graph's units, stacks and places, found once for the picture and the workbook together."""

from collections.abc import Collection, Sequence
from functools import cached_property

from torchgraphviz.ir import Graph
from torchgraphviz.view.blocks import Stack, find_stacks
from torchgraphviz.view.outline import Outline
from torchgraphviz.view.places import CardPlace, stacked_places
from torchgraphviz.view.units import Unit


class Structure:
    """The arguments are those of `Outline`."""

    def __init__(
        self, graph: Graph, selected: Collection[str] | None = None, kept: Collection[str] = ()
    ) -> None:
        self.graph = graph
        self.outline = Outline(graph, selected, kept)

    @cached_property
    def units(self) -> list[Unit]:
        return self.outline.merged()

    @cached_property
    def stacks(self) -> list[Stack]:
        methods = by_method(self.units, self.graph)
        return [stack for units in methods for stack in find_stacks(units, self.graph)]

    @cached_property
    def places(self) -> list[list[CardPlace]]:
        """Those of each stack."""
        return [stacked_places(stack, self.graph) for stack in self.stacks]


def by_method(units: Sequence[Unit], graph: Graph) -> list[list[Unit]]:
    """The units that compute, in a list for each method."""
    return [
        [unit for unit in units if unit.ops and graph.scope[unit.scope].method == method]
        for method in graph.methods
    ]
