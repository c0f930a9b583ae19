"""A result as remarks on the cards: what changed, the measured error, or the blame."""

from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import dtype_text
from torchgraphviz.results.blame import Blame
from torchgraphviz.results.difference import Change, Difference
from torchgraphviz.results.measurement import Measurement, TensorError, decibels_text
from torchgraphviz.results.scale_shift import distance
from torchgraphviz.results.timing import Timing
from torchgraphviz.view.picture import BAD_DB, GOOD_DB, Mark, finding_marks

_NOTABLE_CLIPPING = 0.001
_NOTABLE_TIME = 0.02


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


def error_marks(measurement: Measurement) -> list[Mark]:
    """The shade follows local error: accumulated error would stain all that follows a fault."""
    worst: dict[str, TensorError] = {}
    for tensor in measurement.tensors:
        worst.setdefault(tensor.id, tensor)
    return [
        Mark(tensor.id, "info", _error_text(tensor, sqnr), _heat(sqnr))
        for tensor in worst.values()
        if (sqnr := tensor.local_sqnr_db) is not None
    ]


def blame_marks(blame: Blame) -> list[Mark]:
    """The shade follows the output's SQNR, but never against the order of the ranking."""
    marks, heat = [], 1.0
    for rank, entry in enumerate(blame.tensors, 1):
        if entry.alone_sqnr_db is not None:
            heat = min(heat, _heat(entry.alone_sqnr_db) if rank > 1 else 1.0)
        cause = f", {entry.cause_kind}" if entry.cause_kind else ""
        text = f"{_label(entry.id, entry.name)} blame #{rank}{cause}: output {entry.alone_text}"
        marks.append(Mark(entry.id, "info", text, heat))
    return marks


def time_marks(timing: Timing, graph: Graph) -> list[Mark]:
    """A delegate's time goes on its first op, and that of a Q or DQ on its tensor."""
    marks = []
    for timed in timing.ops:
        id, op, whose = timed.id, graph.op[timed.id], ""
        if timed.inner:
            id = timed.inner[0]
            whose = f"the {timed.name} that starts here: " if len(timed.inner) > 1 else ""
        elif op.role == "folded" and op.results:
            id, whose = graph.shown_source(op.results[0]), f"its {op.title}: "
        text = whose + timed.figures if timed.share >= _NOTABLE_TIME else ""
        marks.append(Mark(id, "info", text, timed.ms / (timing.ops[0].ms or 1)))
    return marks


def _label(id: str, name: str) -> str:
    """A card holds several tensors, and shows the ids of its ops but not those of its weights."""
    slot = name.rpartition(".")[2]
    return slot if slot in ("weight", "bias") else id


def _heat(sqnr: float) -> float:
    return min(max((GOOD_DB - sqnr) / (GOOD_DB - BAD_DB), 0.0), 1.0)


def _error_text(tensor: TensorError, sqnr: float) -> str:
    parts = [f"{_label(tensor.id, tensor.name)} SQNR {decibels_text(sqnr)}"]
    if tensor.total_sqnr_db is not None and decibels_text(tensor.total_sqnr_db) != decibels_text(
        sqnr
    ):
        parts.append(f"total {decibels_text(tensor.total_sqnr_db)}")
    if (share := tensor.clipped_share or 0) >= _NOTABLE_CLIPPING:
        parts.append(f"{share:.1%} clipped")
    return ", ".join(parts)
