"""Compares the scales and zero points of a .pte with its program's, tensor by tensor."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.checks.context import channels_text
from torchgraphviz.analysis.shipped.notes import NO_SCALES, Notes
from torchgraphviz.ir.dtypes import Array, numpy_dtype
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.flow import read_as, written_as
from torchgraphviz.ir.text import encoding_text
from torchgraphviz.match import Correspondence
from torchgraphviz.match.pairing import paired_operands, paired_outputs

_Pair = tuple[str, Encoding | None, Encoding | None]
"""The id of a tensor in the file, and its encoding in the program and in the file."""


def compare_encodings(found: Correspondence, notes: Notes) -> None:
    shipped, seen = found.new.graph, set()
    for id, old, new in dict.fromkeys(_pairs(found)):
        if old and new:
            seen.add(new)
            _compare(id, old, new, notes)
    # A backend adds conversions and transposes, whose encodings are those of their neighbours.
    known = {e.summary.digest for t in found.old.graph.tensors for e in t.encodings if e.summary}
    for tensor in shipped.tensors:
        for encoding in tensor.encodings:
            if encoding.scheme == "unreadable":
                notes.skip(tensor.id, NO_SCALES)
            elif encoding.summary and encoding not in seen and encoding.dtype != "int32":
                if encoding.summary.digest in known:
                    notes.skip(
                        tensor.id, "The scales of {} are the program's, but were not paired."
                    )
                else:
                    seen_text = f"No tensor of the program has {encoding_text(encoding)}"
                    notes.error("scale-differs", tensor.id, seen_text)


def _pairs(found: Correspondence) -> Iterator[_Pair]:
    program, shipped = found.old.graph, found.new.graph
    for link in found.links:
        for old, new in paired_operands(link):
            yield new.tensor, read_as(old, program), read_as(new, shipped)
        if link.new.results:
            written = written_as(link.old.ops[-1], program), written_as(link.new.ops[-1], shipped)
            yield link.new.results[0], *written
    for first, second in paired_outputs(program, shipped).values():
        if first and second and first.operand and second.operand:
            pair = read_as(first.operand, program), read_as(second.operand, shipped)
            yield second.operand.tensor, *pair


def _compare(id: str, old: Encoding, new: Encoding, notes: Notes) -> None:
    if new.scheme == "unreadable":
        return
    if old.scheme == new.scheme == "dynamic":
        notes.encodings.add((id, new))
        if old.block is None and old.axis is None and new.block is not None:
            notes.rounding(
                id, "The dynamic scales of {} are one for each token, not for the tensor"
            )
    elif "dynamic" in (old.scheme, new.scheme):
        _differs(id, old, new, "", notes)
    elif old.summary is None or new.summary is None:
        notes.skip(id, "The program does not hold the scales of {}.")
    elif old.summary.digest == new.summary.digest:
        notes.encodings.add((id, new))
    elif old.scales is None or new.scales is None:
        # A snapshot keeps only a digest of many scales, which rounding changes.
        if new.scale_dtype == "bfloat16":
            notes.skip(id, "The snapshot holds only a summary of the scales of {}.")
        else:
            _differs(id, old, new, "", notes)
    else:
        notes.encodings.add((id, new))
        _compare_numbers(id, old, new, old.scales, new.scales, notes)


def _compare_numbers(
    id: str, old: Encoding, new: Encoding, wanted: Array, found: Array, notes: Notes
) -> None:
    if wanted.shape != found.shape:
        return _differs(id, old, new, "", notes)
    if (zero_points := np.asarray(old.zero_points != new.zero_points)).any():
        return _differs(
            id, old, new, f"; zero points differ{channels_text(zero_points, new)}", notes
        )
    wanted = wanted.astype(np.float32)
    rounded = wanted.astype(numpy_dtype(new.scale_dtype) or np.float32).astype(np.float32)
    if (changed := rounded != found.astype(np.float32)).any():
        first = np.flatnonzero(changed)[0]
        numbers = f"{float(found[first]):.9g} for {float(wanted[first]):.9g}"
        return _differs(
            id, old, new, f"; scales differ{channels_text(changed, new)}: {numbers}", notes
        )
    moved = float(np.nan_to_num(abs(rounded / wanted - 1)).max())
    return notes.rounding(id, f"The scales of {{}} are rounded to {new.scale_dtype}", moved)


def _differs(id: str, old: Encoding, new: Encoding, detail: str, notes: Notes) -> None:
    seen = f"The file has {encoding_text(new)}, and the program {encoding_text(old)}{detail}"
    notes.error("scale-differs", id, seen)
