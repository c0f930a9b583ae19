"""Shades the cards of a picture by measured error, or by blame."""

from torchgraphviz.ir.blame import Blame
from torchgraphviz.ir.measurement import Measurement, TensorError, decibels_text
from torchgraphviz.view.marks import Mark

GOOD_DB, BAD_DB = 40.0, 10.0
"""Eight bits give a bell-shaped tensor about 40 dB; at 10 dB a third of the amplitude is noise."""
_NOTABLE_CLIPPING = 0.001


def error_marks(measurement: Measurement) -> list[Mark]:
    """The shade follows local error: accumulated error would stain all that follows a fault."""
    worst: dict[str, TensorError] = {}
    for tensor in measurement.tensors:
        worst.setdefault(tensor.id, tensor)
    return [
        Mark(tensor.id, "info", _text(tensor, sqnr), _heat(sqnr))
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


def _label(id: str, name: str) -> str:
    """A card holds several tensors, and shows the ids of its ops but not those of its weights."""
    slot = name.rpartition(".")[2]
    return slot if slot in ("weight", "bias") else id


def _heat(sqnr: float) -> float:
    return min(max((GOOD_DB - sqnr) / (GOOD_DB - BAD_DB), 0.0), 1.0)


def _text(tensor: TensorError, sqnr: float) -> str:
    parts = [f"{_label(tensor.id, tensor.name)} SQNR {decibels_text(sqnr)}"]
    if tensor.total_sqnr_db is not None and decibels_text(tensor.total_sqnr_db) != decibels_text(
        sqnr
    ):
        parts.append(f"total {decibels_text(tensor.total_sqnr_db)}")
    if (share := tensor.clipped_share or 0) >= _NOTABLE_CLIPPING:
        parts.append(f"{share:.1%} clipped")
    return ", ".join(parts)
