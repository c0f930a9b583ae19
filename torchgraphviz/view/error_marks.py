"""Shades the cards of a picture by measured error."""

from torchgraphviz.ir.measurement import Measurement, TensorError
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


def _heat(sqnr: float) -> float:
    return min(max((GOOD_DB - sqnr) / (GOOD_DB - BAD_DB), 0.0), 1.0)


def _text(tensor: TensorError, sqnr: float) -> str:
    # A card holds several tensors, and shows the ids of its ops but not those of its weights.
    slot = tensor.name.rpartition(".")[2]
    parts = [f"{slot if slot in ('weight', 'bias') else tensor.id} SQNR {_decibels(sqnr)}"]
    if tensor.total_sqnr_db is not None and _decibels(tensor.total_sqnr_db) != _decibels(sqnr):
        parts.append(f"total {_decibels(tensor.total_sqnr_db)}")
    if (share := tensor.clipped_share or 0) >= _NOTABLE_CLIPPING:
        parts.append(f"{share:.1%} clipped")
    return ", ".join(parts)


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == float("inf") else f"{sqnr:.1f} dB"
