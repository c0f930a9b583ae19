"""Pairs the tensors that would hold equal values, were it not for quantization."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from torchgraphviz.compare.arguments import settings, unequal_settings
from torchgraphviz.compare.correspondence import Correspondence, Link, correspondence
from torchgraphviz.compare.pairing import Pairing, paired_results
from torchgraphviz.compare.steps import Step
from torchgraphviz.ir import Graph, Op, element_count, is_float
from torchgraphviz.ir.families import PRODUCTS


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
    pairing = Pairing(reference, graph, methods or (None, None), inputs)
    theirs, ours = _Values(reference), _Values(graph)
    # By our id, the reference's. Inputs and weights are equal by their place.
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
        if not _is_equal(link, theirs, ours, same):
            continue
        if norm := _absorbed_norm(link, reference, paired):
            link = Link(
                replace(link.old, ops=(*link.old.ops, norm), results=norm.results), link.new
            )
        links.append(link)
        for old, new in paired_results(link, reference, graph):
            same.setdefault(ours.origin(new), theirs.origin(old))
        _pair_transposed_inputs(link, theirs, ours, same)
    same |= {id: same[origin] for id, origin in ours.origins.items() if origin in same}
    return correspondence(reference, graph, links, ((old, new) for new, old in same.items()))


class _Values:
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
        return op.role == "mismatch" or op.family in ("reshape", "copy", "dropout")


def _is_equal(link: Link, theirs: _Values, ours: _Values, same: Mapping[str, str]) -> bool:
    old, new = link
    if not old.results or not new.results or (new.results[0] in ours.origins and len(new.ops) == 1):
        return False
    results = paired_results(link, theirs.graph, ours.graph)
    unequal = unequal_settings(settings(old.op, theirs.graph), settings(new.op, ours.graph))
    if (unequal and not link.is_split) or not all(
        _is_same_size(theirs, a, ours, b) for a, b in results
    ):
        return False
    expected, found = theirs.sources(old), [same.get(id) for id in ours.sources(new)]
    is_ordered = old.is_ordered and new.is_ordered
    if expected == found if is_ordered else Counter(expected) == Counter(found):
        return True
    # A quantizer may rewrite what comes before an op, so its place in the model counts too.
    reads_others = len(expected) == len(found) and None not in found
    is_in_place = old.op.role == "compute" and old.op.modules[-1:] == new.op.modules[-1:]
    return is_in_place and not reads_others


def _is_same_size(theirs: _Values, old: str, ours: _Values, new: str) -> bool:
    counts = theirs.count(old), ours.count(new)
    return None in counts or counts[0] == counts[1]


def _absorbed_norm(link: Link, reference: Graph, paired: set[str]) -> Op | None:
    readers = reference.consumers(link.old.results[0])
    is_norm = [op.family for op in readers] == ["batch_norm"] and readers[0].id not in paired
    return readers[0] if is_norm and link.new.op.family in PRODUCTS else None


def _pair_transposed_inputs(
    link: Link, theirs: _Values, ours: _Values, same: dict[str, str]
) -> None:
    """What paired layers read is the same, as after an attention that only one side decomposed.

    Not if other kinds of op made it: a quantizer may have rescaled it to suit the layer.
    """
    old, new = theirs.sources(link.old), ours.sources(link.new)
    if link.new.op.family in PRODUCTS and len(old) == len(new) == 1:
        makers = theirs.graph.producer(old[0]), ours.graph.producer(new[0])
        are_transposed = all(op and op.family == "transpose" for op in makers)
        if are_transposed and _is_same_size(theirs, old[0], ours, new[0]):
            same.setdefault(new[0], old[0])
