"""Each scale against the median of the same place in like blocks, as the picture's bars have it."""

from collections.abc import Hashable, Sequence

from torchgraphviz.ir import Encoding, Graph
from torchgraphviz.view.bars import over_median, unit_widths
from torchgraphviz.view.blocks import find_stacks
from torchgraphviz.view.layers import largest_scale
from torchgraphviz.view.outline import Outline
from torchgraphviz.view.places import stacked_places
from torchgraphviz.view.units import Unit

ScaleRatios = dict[tuple[str, Encoding], float]
"""By a tensor's id and one of its encodings."""


def scale_ratios(graph: Graph) -> ScaleRatios:
    """For the results and weights of repeated blocks. Too few blocks give no median."""
    if not any(tensor.encodings for tensor in graph.tensors):
        return {}
    ratios: ScaleRatios = {}
    units = Outline(graph).merged()
    for method in graph.methods:
        own = [unit for unit in units if unit.ops and graph.scope[unit.scope].method == method]
        for stack in find_stacks(own, graph):
            for place in stacked_places(stack, graph):
                ratios |= _of_place(place.units, graph)
    return ratios


def _of_place(units: Sequence[Unit], graph: Graph) -> ScaleRatios:
    kinds: list[Hashable] = []
    scaled: list[tuple[Encoding, list[str]]] = []
    for unit in units:
        widths = unit_widths([unit], graph)
        results = [id for op in (*unit.ops[-1:], *unit.views) for id in op.results]
        # A unit may give several scales, as a split does, and each has a median of its own.
        for number, encoding in enumerate(unit.scales(graph)):
            kinds.append((widths, number, encoding.bits))
            scaled.append((encoding, results))
        if unit.weight and unit.weight.encoding:
            kinds.append((widths, "weight"))
            scaled.append((unit.weight.encoding, [unit.weight.tensor]))
    ratios = over_median(kinds, [largest_scale([encoding]) for encoding, _ in scaled])
    return {
        (id, encoding): ratio.value
        for (encoding, ids), ratio in zip(scaled, ratios, strict=True)
        if ratio and ratio.is_telling
        for id in ids
    }
