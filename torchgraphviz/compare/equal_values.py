"""Pairs the tensors that would hold equal values, were it not for quantization."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from torchgraphviz.compare.arguments import is_same_setting, settings
from torchgraphviz.compare.pairing import (
    Correspondence,
    Pairing,
    correspondence,
    paired_methods,
    paired_results,
)
from torchgraphviz.compare.steps import Link, Number, Step
from torchgraphviz.compare.views import Views
from torchgraphviz.ir import Graph, Op, element_count, is_float
from torchgraphviz.ir.families import KEEPS_ORDER, PRODUCTS
from torchgraphviz.ir.weights import norm_after


def match_values(
    reference: Graph,
    graph: Graph,
    methods: tuple[str, str] | None = None,
    inputs: Mapping[str, str] | None = None,
) -> Correspondence:
    """Paired tensors have the same elements in the same order, though maybe not the same shape.

    The reference is the old side. A layer that has absorbed a batch norm is linked with the
    reference's layer and norm together, and its result is paired with the norm's.
    """
    named = {methods[0]: methods[1]} if methods else paired_methods(reference, graph)
    pairing = Pairing(reference, graph, named, inputs or {})
    old_values, new_values = _SameValues(reference), _SameValues(graph)
    # This maps the graph's ids to the reference's. Inputs and weights are equal by their place.
    same = {
        new: old
        for old, new in pairing.tensors
        if graph.producer(new) is None
        and not ((maker := reference.producer(old)) and maker.family == "transpose")
    }
    paired = {op.id for link in pairing.links for op in link.old.ops}
    place = {op.id: index for index, op in enumerate(graph.ops)}
    links = []
    for link in sorted(pairing.links, key=lambda link: place[link.new.ops[-1].id]):
        if not _is_equal(link, old_values, new_values, same):
            continue
        norm = norm_after(link.old.op, reference)
        if norm and norm.id not in paired:
            step = replace(link.old, ops=(*link.old.ops, norm), results=norm.results)
            link = link._replace(old=step, norm=norm)
        links.append(link)
        for old, new in paired_results(link, reference, graph):
            same.setdefault(new_values.origin(new), old_values.origin(old))
        _pair_transposed_inputs(link, old_values, new_values, same)
    same |= {id: same[origin] for id, origin in new_values.origins.items() if origin in same}
    views = Views(reference, is_transparent=False), Views(graph, is_transparent=False)
    return correspondence(*views, named, links, ((old, new) for new, old in same.items()))


class _SameValues:
    """One graph, in which a reshaped or copied tensor counts as the tensor that it came from."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.origins: dict[str, str] = {}
        for op in graph.ops:
            if op.is_shown and op.results and op.operands and self._keeps_order(op):
                self.origins[op.results[0]] = self.origin(op.operands[0].tensor)

    def origin(self, id: str) -> str:
        return self.origins.get(id, id)

    def sources(self, step: Step) -> list[str]:
        """What it reads, other than weights."""
        ids = dict.fromkeys(self.origin(operand.tensor) for operand in step.operands)
        return [id for id in ids if not self.graph.tensor[id].is_static]

    def count(self, id: str) -> int | None:
        return element_count(self.graph.tensor[id].shape)

    def _keeps_order(self, op: Op) -> bool:
        source, result = (self.graph.tensor[id] for id in (op.operands[0].tensor, op.results[0]))
        if op.family == "cast":
            return is_float(result.dtype)
        if op.family in ("expand", "slice"):
            return source.shape is not None and source.shape == result.shape
        return op.role == "mismatch" or op.family in KEEPS_ORDER


def _is_equal(
    link: Link, old_values: _SameValues, new_values: _SameValues, same: Mapping[str, str]
) -> bool:
    old, new = link.old, link.new
    if (
        not old.results
        or not new.results
        or (new.results[0] in new_values.origins and len(new.ops) == 1)
    ):
        return False
    results = paired_results(link, old_values.graph, new_values.graph)
    unequal = _has_other_settings(link, old_values.graph, new_values.graph)
    if (unequal and not link.is_split) or not all(
        _is_same_size(old_values, a, new_values, b) for a, b in results
    ):
        return False
    expected = old_values.sources(old)
    found = [same.get(id) for id in new_values.sources(new)]
    is_ordered = old.is_ordered and new.is_ordered
    if expected == found if is_ordered else Counter(expected) == Counter(found):
        return True
    # A quantizer may rewrite what comes before an op, so its place in the model counts too.
    reads_others = len(expected) == len(found) and None not in found
    is_in_place = old.op.role == "compute" and old.op.modules[-1:] == new.op.modules[-1:]
    return is_in_place and not reads_others


def _is_same_size(old_values: _SameValues, old: str, new_values: _SameValues, new: str) -> bool:
    counts = old_values.count(old), new_values.count(new)
    return None in counts or counts[0] == counts[1]


def _pair_transposed_inputs(
    link: Link, old_values: _SameValues, new_values: _SameValues, same: dict[str, str]
) -> None:
    """What paired layers read is the same, as after an attention that only one side decomposed.

    Not if other kinds of op made it: a quantizer may have rescaled it to suit the layer.
    """
    old, new = old_values.sources(link.old), new_values.sources(link.new)
    if link.new.op.family in PRODUCTS and len(old) == len(new) == 1:
        makers = old_values.graph.producer(old[0]), new_values.graph.producer(new[0])
        are_transposed = all(op and op.family == "transpose" for op in makers)
        if are_transposed and _is_same_size(old_values, old[0], new_values, new[0]):
            same.setdefault(new[0], old[0])


def _has_other_settings(link: Link, reference: Graph, graph: Graph) -> bool:
    """Such ops give other values on purpose. Another eps does not: it is a fault to be shown."""
    old, new = settings(link.old.op, reference), settings(link.new.op, graph)
    numbers = [
        (a.value, b.value) for a, b in link.readings if type(a) is Number and type(b) is Number
    ]
    shared = [(old[name], new[name]) for name in old.keys() & new.keys() if name != "eps"]
    # `padding="same"` cannot be compared with a number.
    return any(
        isinstance(a, str) == isinstance(b, str) and not is_same_setting(a, b)
        for a, b in (*shared, *numbers)
    )
