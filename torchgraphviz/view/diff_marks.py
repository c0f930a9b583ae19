"""A difference as remarks on the cards of the new program."""

from torchgraphviz.ir.difference import Change, Difference, distance
from torchgraphviz.view.marks import Mark, finding_marks


def diff_marks(difference: Difference) -> list[Mark]:
    marks = finding_marks(difference.new_findings)
    marks += [Mark(change.new_id, "added", f"added: {change.name}") for change in difference.added]
    marks += [
        Mark(change.near_id, "removed", f"removed next to this: {change.name} {change.module}")
        for change in difference.removed
        if change.near_id
    ]
    for title, changes in difference.sections().items():
        marks += [
            Mark(change.new_id, "changed", _text(change), _weight(change, title))
            for change in changes
            if change.old_id and change.new_id
        ]
    return marks


def _text(change: Change) -> str:
    """The card shows the new encoding already."""
    if change.kind == "op" or change.aspect not in ("scale", "encoding"):
        return f"{change.aspect}: {change.old} → {change.new}"
    name = change.name.removeprefix(f"{change.module}.")
    return f"{name} {change.size_text}{', ' if change.shift else ''}was {change.old}"


def _weight(change: Change, section: str) -> float:
    """Decides which changes are opened when not all fit."""
    if change.ratio is not None:
        return 0.9 - 0.8 / float(distance(change.ratio))
    return {"Fallbacks": 1.0, "Encodings": 0.9}.get(section, 0.1)
