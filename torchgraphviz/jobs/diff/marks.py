"""A difference as remarks on the cards of the picture."""

from torchgraphviz.compare.change import Change
from torchgraphviz.compare.scale_shift import distance
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import dtype_text
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.view.picture import Mark, finding_marks


def diff_marks(difference: Difference) -> list[Mark]:
    changes = (*difference.added, *difference.removed, *difference.changed)
    marks = (_change_mark(change, difference.new) for change in changes)
    return [*finding_marks(difference.new_findings), *marks]


def _change_mark(change: Change, graph: Graph) -> Mark:
    if change.aspect == "added":
        return Mark(change.new_id, "added", f"added: {change.name}", 1.0)
    if change.aspect != "removed":
        return Mark(change.new_id, "changed", _text(change, graph), _weight(change))
    where = " next to this" if change.near_id else ""
    return Mark(
        change.near_id, "removed", f"removed{where}: {change.name} {change.module}".strip(), 1.0
    )


def _text(change: Change, graph: Graph) -> str:
    """The card shows the new encoding already."""
    if change.kind == "op" or change.aspect not in ("scale", "encoding"):
        return f"{change.aspect}: {change.old} → {change.new}"
    name = change.name.removeprefix(f"{change.module}.")
    if change.encodings[0] is None and change.encodings[1] is not None:
        also = "also " if len(graph.tensor[change.new_id].encodings) > 1 else ""
        return f"{name} is now {also}quantized to {dtype_text(change.encodings[1])}"
    return f"{name} {change.size_text}{', ' if change.size_text else ''}was {change.old}"


def _weight(change: Change) -> float:
    """The height of its bar. A scale's grows with its ratio, and stays below a new encoding's."""
    if change.ratio is not None:
        return 0.9 - 0.8 / float(distance(change.ratio))
    return {"Fallbacks": 1.0, "Encodings": 0.9}.get(change.section, 0.1)
