"""What one stage did to one method: where each tensor went, and what changed on the way."""

from dataclasses import dataclass, replace

from torchgraphviz.compare.correspondence import Correspondence, Side, correspondence
from torchgraphviz.compare.diff_encodings import _downstream, encoding_changes
from torchgraphviz.compare.diff_findings import finding_changes
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.compare.diff_ops import op_changes
from torchgraphviz.compare.pairing import Pairing
from torchgraphviz.compare.shipped_names import named_after
from torchgraphviz.ir import Finding, Graph, Tensor
from torchgraphviz.ir.text import counted
from torchgraphviz.results.difference import DEFAULT_TOLERANCE, Change

_NAMED = 4


@dataclass(frozen=True)
class Transition:
    earlier: dict[str, str]
    """By the id of a tensor, the id that it had in the stage before."""
    moves: list[Change]
    """Encodings that changed or went. One that a tensor gains is no move."""
    turned_float: list[str]
    """Ids of ops."""
    appeared: list[Finding]
    gone: list[Finding]
    """With the ids of the stage before."""
    not_compared: tuple[str, ...]


def matched(old: Graph, new: Graph, methods: tuple[str, str]) -> Correspondence:
    pairing = Pairing(old, new, methods)
    pairing.pair_by_reader()
    return correspondence(old, new, pairing.links, pairing.tensors)


def transition(found: Correspondence, methods: tuple[str, str]) -> Transition:
    old, new = found.old.graph, found.new.graph
    gaps = Gaps(old, new)
    encodings = list(encoding_changes(found, DEFAULT_TOLERANCE, gaps))
    # Only what bears on quantization is wanted of the ops, so their gaps are not counted.
    precisions = [c for c in op_changes(found, Gaps(old, new)) if c.aspect == "precision"]
    appeared, gone = finding_changes(found, encodings + precisions, (None, None), Gaps(old, new))
    earlier = _earlier(found)
    return Transition(
        earlier=earlier,
        moves=[change for change in encodings if change.encodings[0]],
        turned_float=[change.new_id for change in precisions if change.new == "float"],
        appeared=findings_in(new, methods[1], appeared),
        gone=findings_in(old, methods[0], gone),
        not_compared=(*_lost(found, earlier, methods[0]), *gaps.sentences()),
    )


def findings_in(graph: Graph, method: str, findings: tuple[Finding, ...]) -> list[Finding]:
    return [f for f in findings if not f.id or graph.method_of(graph.tensor[f.id]) == method]


def _earlier(found: Correspondence) -> dict[str, str]:
    """An encoding is followed where a stage moves it across a view, or fuses two ops."""
    earlier = dict(found.new.partner)
    for old_id, new_id in found.tensors:
        old, new = found.old.graph.tensor[old_id], found.new.graph.tensor[new_id]
        if later := _taking_over(new, found.new, old):
            earlier.pop(new_id, None)
            earlier[later.id] = old_id
        elif later := _taking_over(old, found.old, new):
            earlier[new_id] = later.id
    return earlier


def _taking_over(tensor: Tensor, side: Side, partner: Tensor) -> Tensor | None:
    """The tensor just after this one that stands for its partner better than it does itself."""
    if not partner.encodings or not set(tensor.encodings).isdisjoint(partner.encodings):
        return None
    later = _downstream(tensor, side)
    equal = [each for each in later if each.encoding in partner.encodings]
    found = equal if equal or tensor.encodings else later
    return found[0].tensor if found else None


def _lost(found: Correspondence, earlier: dict[str, str], method: str) -> tuple[str, ...]:
    """A scale that we lost sight of must not pass for one that stayed."""
    old, followed = found.old.graph, {*earlier.values(), *found.old.partner}
    kept = {e.summary.digest for t in found.new.graph.tensors for e in t.encodings if e.summary}
    names = [
        tensor.name
        for tensor in old.tensors
        if tensor.id not in followed and old.method_of(tensor) == method and not tensor.is_unused
        if any(each.summary and each.summary.digest not in kept for each in tensor.encodings)
    ]
    listed = ", ".join(names[:_NAMED] + ["…"] * (len(names) > _NAMED))
    count = counted(len(names), "tensor")
    return (f"The scales of {count} of the stage before were not found ({listed}).",) * bool(names)


def named(graph: Graph, found: Correspondence) -> Graph:
    """A backend's form with the names of its program. It keeps its recorded findings."""
    result = named_after(correspondence(found.old.graph, graph, found.links, found.tensors))
    if not graph.record:
        return result
    findings = tuple(renamed(finding, result) for finding in graph.record.findings)
    return replace(result, record=replace(graph.record, findings=findings))


def renamed(finding: Finding, graph: Graph) -> Finding:
    tensor = graph.tensor.get(finding.id)
    return replace(finding, name=tensor.name, module=tensor.module) if tensor else finding
