"""What a change costs, in sentences: the layers' widths, the work at each, and the delegates."""

from collections import Counter
from collections.abc import Iterator

from torchgraphviz.analysis.coverage import Share, compute_ops
from torchgraphviz.analysis.layers import layer_scales, macs_by_widths
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import grouped
from torchgraphviz.ir import Graph
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted, joined
from torchgraphviz.jobs.diff.modules import modules_text

_LEGEND = "W gives the bits of a weight and A those of an activation."
_MOST_WIDTH_CHANGES = 3


def cost_sentences(pairs: Correspondence, has_other_widths: bool) -> tuple[str, ...]:
    """`has_other_widths` says that some encoding or precision changed, if not a layer's."""
    old, new = pairs.old.graph, pairs.new.graph
    sentences = list(_width_changes(pairs))
    before, after = macs_by_widths(old), macs_by_widths(new)
    if before and after and (sentences or has_other_widths or _shares(before) != _shares(after)):
        sentences.append(_work(_shares(before), _shares(after)))
    return *sentences, *_delegates(old, new)


def _width_changes(pairs: Correspondence) -> Iterator[str]:
    changes = []
    for link in pairs.links:
        old = layer_scales(link.old.op, pairs.old.graph)
        new = layer_scales(link.new.op, pairs.new.graph) if old else None
        if old and new and old.widths != new.widths and "?" not in old.widths + new.widths:
            changes.append(((old.widths, new.widths), new.op.module or old.op.module))
    kinds = sorted(grouped(changes).items(), key=lambda kind: -len(kind[1]))
    for (before, after), modules in kinds[:_MOST_WIDTH_CHANGES]:
        where = modules_text(modules, pairs.new.graph)
        layers = counted(len(modules), "layer")
        yield f"{layers} went from {before} to {after}{f': {where}' if where else ''}."
    if rest := sum(len(modules) for _, modules in kinds[_MOST_WIDTH_CHANGES:]):
        yield f"The widths of {counted(rest, 'more layer')} changed too."


def _shares(macs: Counter[str]) -> dict[str, str]:
    total = macs.total()
    return {widths: str(Share(count, total)) for widths, count in macs.most_common() if count}


def _work(before: dict[str, str], after: dict[str, str]) -> str:
    if before == after:
        parts = [f"{share} in {widths}" for widths, share in after.items()]
        text = f"The multiply-adds run as before: {joined(parts)}."
    else:
        parts = [
            f"{after.get(widths, '0%')} in {widths} (was {before.get(widths, '0%')})"
            for widths in after | before
        ]
        text = f"The multiply-adds now run {joined(parts)}."
    has_codes = any(widths.startswith(("W", "A")) for widths in after | before)
    return f"{text} {_LEGEND}" if has_codes else text


def _delegates(old: Graph, new: Graph) -> Iterator[str]:
    before, after = (
        sum(scope.kind == "delegate" for scope in graph.scopes) for graph in (old, new)
    )
    if not before and not after:
        return
    left_before, left = (
        sum(backend_of(op, graph) is None for op in compute_ops(graph)) for graph in (old, new)
    )
    delegates, ops = counted(after, "delegate"), counted(left, "compute op")
    if (before, left_before) == (after, left):
        yield f"It still has {delegates}, and {ops} outside any delegate."
    else:
        yield (
            f"It now has {delegates} (was {before:,}), and {ops} outside any delegate "
            f"(was {left_before:,})."
        )
