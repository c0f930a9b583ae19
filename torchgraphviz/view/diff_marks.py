"""A difference as remarks on the cards of the new program."""

from torchgraphviz.ir.difference import Change, ChangeGroup, Difference
from torchgraphviz.ir.scale_shift import distance
from torchgraphviz.view.marks import Mark, finding_marks

_MOST_MARKED_ALIKE = 8


def diff_marks(difference: Difference) -> list[Mark]:
    marks = finding_marks(difference.new_findings)
    for group in difference.groups:
        for change in _worth_marking(group, difference):
            if change.aspect == "added":
                marks.append(Mark(change.new_id, "added", f"added: {change.name}"))
            elif change.aspect != "removed":
                marks.append(Mark(change.new_id, "changed", _text(change), _weight(change)))
            elif change.near_id:
                text = f"removed next to this: {change.name} {change.module}"
                marks.append(Mark(change.near_id, "removed", text))
    return marks


def _worth_marking(group: ChangeGroup, difference: Difference) -> tuple[Change, ...]:
    """A change that is nearly everywhere would colour the whole picture, and point at nothing.

    Its exceptions are marked, or else one example.
    """
    first, graph = group.changes[0], difference.new
    if first.aspect == "encoding" and first.kind == "tensor":
        is_weight = graph.tensor[first.new_id].is_weight
        peers = sum(bool(t.encodings) and t.is_weight == is_weight for t in graph.tensors)
        is_everywhere = 2 * len(group.changes) > peers
    else:
        is_everywhere = first.aspect in ("scale", "op")
    if is_everywhere and len(group.changes) > _MOST_MARKED_ALIKE:
        return group.notable or group.changes[:1]
    return group.changes


def _text(change: Change) -> str:
    """The card shows the new encoding already."""
    if change.kind == "op" or change.aspect not in ("scale", "encoding"):
        return f"{change.aspect}: {change.old} → {change.new}"
    name = change.name.removeprefix(f"{change.module}.")
    return f"{name} {change.size_text}{', ' if change.size_text else ''}was {change.old}"


def _weight(change: Change) -> float:
    """Decides which changes are opened when not all fit."""
    if change.ratio is not None:
        return 0.9 - 0.8 / float(distance(change.ratio))
    return {"Fallbacks": 1.0, "Encodings": 0.9}.get(change.section, 0.1)
