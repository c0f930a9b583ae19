"""Which pairs between a program and its file can be relied on.

The pieces of a split op look like any other ops, so a link may be wrong. A right lowering keeps the
inputs, the outputs and the layers' weights. Trust spreads from those through ops that are the same
in every respect, forward and backward:

    input ── conv ── relu ── silu ──────── linear ── output
    input ── conv ── relu ── sigmoid, mul ─ linear ── output
          ✓        ✓       ✓               ✓         ✓         the tensors, but not the pieces
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import Link, layer_weight
from torchgraphviz.compare.wiring import COMPUTED, LinkEvidence

_Pairs = set[tuple[str, str]]


def trusted_pairs(
    pairs: Correspondence,
    checked: Sequence[tuple[Link, LinkEvidence]],
    ends: Iterable[LinkEvidence],
) -> _Pairs:
    """The ids of tensors, and of the ops of each link that is sure."""
    tensors = pairs.old.graph.tensor
    trusted = {ids for ids in pairs.tensors if tensors[ids[0]].role in ("input", "state")}
    trusted.update(ids for end in ends for ids in end.sources)
    # Where a later tensor of the file takes the place of an op's result, its link is only a piece.
    partners = Counter(old_id for old_id, _ in pairs.tensors)
    only_pairs = {ids for ids in pairs.tensors if partners[ids[0]] == 1}
    waiting = list(checked)
    while True:
        doubtful = []
        for link, evidence in waiting:
            if _is_sure(link, evidence, pairs, trusted):
                trusted |= _vouched_for(link, evidence, pairs, only_pairs)
            else:
                doubtful.append((link, evidence))
        if len(doubtful) == len(waiting):
            return trusted
        waiting = doubtful[::-1]


def link_key(link: Link) -> tuple[str, str]:
    """An op has the id of its only result, so a link goes by other text than that pair."""
    return f"op {link.old.op.id}", f"op {link.new.op.id}"


def _is_sure(link: Link, evidence: LinkEvidence, pairs: Correspondence, trusted: _Pairs) -> bool:
    if has_weights(link, pairs):
        return True
    if not evidence.is_same_op:
        return False
    if not trusted.isdisjoint(zip(link.old.results, link.new.results, strict=False)):
        return True
    sources = [pairs.sources(old, new) for old, new in link.operands]
    varying = [ids for ids in sources if not pairs.old.graph.tensor[ids[0]].is_static]
    if not varying or not all(ids in trusted and ids in evidence.sources for ids in varying):
        return False
    # Of several like ops on one tensor, one with other arguments may just be the wrong one.
    alike = [op for op in pairs.new.views.readers(varying[0][1]) if op.kind == link.new.op.kind]
    return not evidence.mismatches or len(alike) == 1


def _vouched_for(
    link: Link, evidence: LinkEvidence, pairs: Correspondence, only_pairs: _Pairs
) -> _Pairs:
    # An op whose sizes are computed is no piece for that.
    is_whole = set(evidence.unknown) <= {COMPUTED} or has_weights(link, pairs)
    is_doubtful = any(mismatch.may_be_lowering for mismatch in evidence.mismatches)
    if is_doubtful or not (is_whole and evidence.is_same_op):
        weights = {ids for ids in evidence.sources if pairs.old.graph.tensor[ids[0]].is_stored}
        return {link_key(link), *weights}
    results = zip(link.old.results, link.new.results, strict=False)
    return {link_key(link), *evidence.sources, *only_pairs.intersection(results)}


def has_weights(link: Link, pairs: Correspondence) -> bool:
    old = layer_weight(link.old.op, pairs.old.views)
    new = layer_weight(link.new.op, pairs.new.views)
    return old is not None and new is not None
