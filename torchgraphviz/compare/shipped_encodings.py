"""Compares the scales and zero points of a .pte with its program's, tensor by tensor."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.checks.context import channels_text
from torchgraphviz.compare.correspondence import Correspondence
from torchgraphviz.compare.pairing import paired_operands, paired_outputs
from torchgraphviz.compare.shipped_notes import NO_SCALES, Notes
from torchgraphviz.ir import Array, Encoding, Graph, Operand
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.families import KEEPS_VALUES
from torchgraphviz.ir.flow import read_as, upstream, written_as
from torchgraphviz.ir.text import encoding_text, range_text

_Pair = tuple[str, Encoding | None, Encoding | None]
"""The id of a tensor in the file, and its encoding in the program and in the file."""


def compare_encodings(found: Correspondence, notes: Notes) -> None:
    program, shipped = found.old.graph, found.new.graph
    pairs = dict.fromkeys(_pairs(found))
    wanted, kept = _digests(program), _digests(shipped)
    hides_scales = any(op.family == "delegate" and op.results for op in shipped.ops) or any(
        encoding.scheme == "unreadable" for _, encoding in _encodings(shipped)
    )
    for id, old, new in pairs:
        if old and new:
            _compare(id, old, new, notes)
            _compare_ranges(id, old, new, shipped, notes)
        elif hides_scales or shipped.tensor[id].is_static:
            continue  # A weight that was dequantized for good is compared by its values.
        elif old and old.summary and not old.is_off and _digest(old) not in kept:
            seen = f"The file does not quantize it, and the program has {encoding_text(old)}"
            notes.error("scale-differs", id, seen)
    # A backend adds conversions and transposes, whose encodings are those of their neighbours.
    paired = {new for _, old, new in pairs if old}
    for id, encoding in _encodings(shipped):
        if encoding.scheme == "unreadable":
            notes.skip(id, NO_SCALES)
        elif encoding in paired or encoding.dtype == "int32":  # A bias is compared by its values.
            continue
        elif _digest(encoding) in wanted or "unreadable" in wanted:
            notes.skip(id, "The scales of {} were not paired with a tensor of the program.")
        else:
            seen = f"No tensor of the program has {encoding_text(encoding)}"
            notes.error("scale-differs", id, seen)
    paired = {old for _, old, new in pairs if new}
    for id, encoding in _encodings(program):
        if encoding not in paired and _digest(encoding) not in kept and encoding.dtype != "int32":
            notes.skip(id, "We did not find the scales of the program's {} in the file.", program)


def _encodings(graph: Graph) -> Iterator[tuple[str, Encoding]]:
    used = (tensor for tensor in graph.tensors if not tensor.is_unused)
    return ((tensor.id, each) for tensor in used for each in tensor.encodings if not each.is_off)


def _digests(graph: Graph) -> set[str]:
    return {_digest(encoding) for _, encoding in _encodings(graph)}


def _digest(encoding: Encoding) -> str:
    """The scheme stands in where there are no numbers."""
    return encoding.summary.digest if encoding.summary else encoding.scheme


def _pairs(found: Correspondence) -> Iterator[_Pair]:
    program, shipped = found.old.graph, found.new.graph
    for link in found.links:
        for old, new in paired_operands(link):
            yield _read_pair(old, new, found)
        if link.new.results:
            written = written_as(link.old.ops[-1], program), written_as(link.new.ops[-1], shipped)
            yield link.new.results[0], *written
    for first, second in paired_outputs(program, shipped).values():
        if first and second and first.operand and second.operand:
            yield _read_pair(first.operand, second.operand, found)


def _read_pair(old: Operand, new: Operand, found: Correspondence) -> _Pair:
    wanted, kept = read_as(old, found.old.graph), read_as(new, found.new.graph)
    if wanted and wanted.is_static and not kept:
        # A backend has a node for the dequantize, so the scale is that of what this node reads.
        before = upstream(new, found.new.graph, KEEPS_VALUES | {"requantize"})
        new = next((each for each in before if each.encoding), new)
        kept = new.encoding
    return new.tensor, wanted, kept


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


def _compare_ranges(id: str, old: Encoding, new: Encoding, shipped: Graph, notes: Notes) -> None:
    """Where an activation saturates. Leaving out -128 changes no value by more than a step."""
    if old.qmin is None or old.qmax is None or new.qmin is None or new.qmax is None:
        return
    below, above = old.qmin - new.qmin, new.qmax - old.qmax
    if shipped.tensor[id].is_static or not new.is_static or max(abs(below), abs(above)) <= 1:
        return
    ops = (shipped.producer(id), *shipped.consumers(id))
    ranges = range_text(new.qmin, new.qmax), range_text(old.qmin, old.qmax)
    seen = "Its range is {}, and in the program {}".format(*ranges)
    if min(below, above) >= 0 and any(op and op.spec.is_kernel for op in ops):
        advice = (
            "Values that the program clips pass through; run it on real inputs to see if any do."
        )
        notes.warning("scale-differs", id, seen, advice)
    else:
        notes.error("scale-differs", id, seen)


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
