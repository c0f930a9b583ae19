"""Which pairs between a program and its file can be relied on.

The pieces of a split op look like any other ops, so a link may be wrong. A right lowering keeps the
inputs, the outputs and the layers' weights. Trust spreads from those through ops that are the same
in every respect, forward and backward:

    input ── conv ── relu ── silu ──────── linear ── output
    input ── conv ── relu ── sigmoid, mul ─ linear ── output
          ✓        ✓       ✓               ✓         ✓         the tensors, but not the pieces
"""

from collections.abc import Iterable, Sequence

from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import Link, layer_weight
from torchgraphviz.compare.wiring import Evidence

_Pairs = set[tuple[str, str]]


def trusted_pairs(
    pairs: Correspondence, checked: Sequence[tuple[Link, Evidence]], ends: Iterable[Evidence]
) -> _Pairs:
    """The ids of tensors, and of the ops of each link that is sure."""
    tensors = pairs.old.graph.tensor
    trusted = {ids for ids in pairs.tensors if tensors[ids[0]].role in ("input", "state")}
    trusted.update(ids for end in ends for ids in end.sources)
    waiting = list(checked)
    while True:
        doubtful = []
        for link, evidence in waiting:
            if _is_sure(link, evidence, pairs, trusted):
                trusted |= _vouched_for(link, evidence, pairs)
            else:
                doubtful.append((link, evidence))
        if len(doubtful) == len(waiting):
            return trusted
        waiting = doubtful[::-1]


def link_key(link: Link) -> tuple[str, str]:
    """An op has the id of its only result, so a link goes by other text than that pair."""
    return f"op {link.old.op.id}", f"op {link.new.op.id}"


def _is_sure(link: Link, evidence: Evidence, pairs: Correspondence, trusted: _Pairs) -> bool:
    if _has_weights(link, pairs):
        return True
    if not evidence.is_same_op:
        return False
    if not trusted.isdisjoint(zip(link.old.results, link.new.results, strict=False)):
        return True
    sources = [pairs.sources(old, new) for old, new in link.operands]
    varying = [ids for ids in sources if not pairs.old.graph.tensor[ids[0]].is_static]
    return bool(varying) and all(ids in trusted and ids in evidence.sources for ids in varying)


def _vouched_for(link: Link, evidence: Evidence, pairs: Correspondence) -> _Pairs:
    is_whole = not evidence.unknown and not any(m.may_be_lowering for m in evidence.mismatches)
    if not (is_whole or _has_weights(link, pairs)):
        weights = {ids for ids in evidence.sources if pairs.old.graph.tensor[ids[0]].is_stored}
        return {link_key(link), *weights}
    results = zip(link.old.results, link.new.results, strict=False)
    return {link_key(link), *evidence.sources, *(ids for ids in results if ids in pairs.tensors)}


def _has_weights(link: Link, pairs: Correspondence) -> bool:
    old, new = (
        layer_weight(link.old.op, pairs.old.views),
        layer_weight(link.new.op, pairs.new.views),
    )
    return old is not None and new is not None
