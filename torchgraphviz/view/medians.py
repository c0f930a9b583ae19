"""Each scale against the median of the same place in like blocks, as the picture's bars have it."""

from collections.abc import Hashable, Sequence
from itertools import chain

from torchgraphviz.ir import Encoding, Graph
from torchgraphviz.view.bars import over_median, unit_widths
from torchgraphviz.view.layers import largest_scale
from torchgraphviz.view.structure import Structure
from torchgraphviz.view.units import Unit

ScaleRatios = dict[tuple[str, Encoding], float]
"""Each scale over its median, by a tensor's id and one of its encodings."""


def scale_ratios(structure: Structure) -> ScaleRatios:
    """The ratios of the results and weights of repeated blocks. Too few blocks give no median."""
    ratios: ScaleRatios = {}
    if any(tensor.encodings for tensor in structure.graph.tensors):
        for place in chain.from_iterable(structure.places):
            ratios |= _of_place(place.units, structure.graph)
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
