"""Compares the encodings of two matched graphs."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from torchgraphviz.analysis.diff.labels import slots
from torchgraphviz.analysis.diff.matching import Matching, Side
from torchgraphviz.ir import kinds
from torchgraphviz.ir.difference import Aspect, Change, ScaleShift
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import encoding_text

_LONGEST_DETOUR = 4
_FUSED = kinds.ACTIVATIONS | kinds.BATCH_NORMS


class _Held(NamedTuple):
    tensor: Tensor
    encoding: Encoding


def encoding_changes(matching: Matching, tolerance: float) -> Iterator[Change]:
    """Also pairs the encoded results of ops that lowering replaced."""
    _pair_by_reader(matching)
    for old_id, new_id in matching.tensors:
        old, new = matching.old.graph.tensor[old_id], matching.new.graph.tensor[new_id]
        if old.encodings == new.encodings:
            continue
        lost, gained = _own(old, new, matching.new), _own(new, old, matching.old)
        if lost and not new.encodings:
            gained = _downstream(new, matching.new)[:1]
        elif gained and not old.encodings:
            lost = _downstream(old, matching.old)[:1]
        for before, after in zip_longest(lost, gained):
            if change := _compared(old, new, before, after, tolerance):
                yield change


def _pair_by_reader(matching: Matching) -> None:
    """Where an op became several, its encoding is on the last, which the same op still reads."""
    if not matching.old.unpaired or not matching.new.unpaired:
        return
    readings = [(slots(old), slots(new)) for old, new in matching.ops]
    outputs = matching.new.outputs()
    for key, output in matching.old.outputs().items():
        if output.operand and key in outputs and (other := outputs[key].operand):
            readings.append(((output.operand,), (other,)))
    for old_operands, new_operands in readings:
        for first, second in zip(old_operands, new_operands, strict=False):
            old, new = _unpaired_source(first, matching.old), _unpaired_source(second, matching.new)
            if old and new and (old.encodings or new.encodings):
                matching.pair_tensors(old.id, new.id)


def _unpaired_source(operand: Operand, side: Side) -> Tensor | None:
    tensor = side.graph.tensor[operand.tensor]
    while (op := side.unpaired.get(tensor.op_id)) and tensor.id not in side.partner:
        if tensor.encodings or op.role != "layout" or not op.operands:
            return tensor
        if op.operands[0].tensor in side.partner:
            return None
        tensor = side.graph.tensor[op.operands[0].tensor]
    return None


def _own(tensor: Tensor, partner: Tensor, other_side: Side) -> list[_Held]:
    """The encodings that are neither on the partner nor on a view that lowering put after it."""
    known = {*partner.encodings, *(held.encoding for held in _downstream(partner, other_side))}
    return [_Held(tensor, encoding) for encoding in tensor.encodings if encoding not in known]


def _downstream(tensor: Tensor, side: Side) -> list[_Held]:
    """Encodings behind unpaired ops that only pass the tensor on, or are fused with its op."""
    found, ring = [], [tensor]
    for _ in range(_LONGEST_DETOUR):
        if not (ops := side.after(each.id for each in ring)):
            break
        ops = [op for op in ops if op.role == "layout" or op.kind in _FUSED or _adds_bias(op, side)]
        ring = [side.graph.tensor[id] for op in ops for id in op.results]
        found += [_Held(each, encoding) for each in ring for encoding in each.encodings]
    return found


def _adds_bias(op: Op, side: Side) -> bool:
    return op.kind == "add" and any(side.graph.tensor[o.tensor].is_stored for o in op.operands)


def _compared(
    old: Tensor, new: Tensor, before: _Held | None, after: _Held | None, tolerance: float
) -> Change | None:
    shift = None
    if before and after and _form(before.encoding) == _form(after.encoding):
        shift = ScaleShift(before.encoding, after.encoding, tolerance)
        if shift.count == 0 or not before.encoding.is_static:
            return None
    old, new = before.tensor if before else old, after.tensor if after else new
    texts = [encoding_text(held.encoding) if held else "" for held in (before, after)]
    if before and after and not shift and _range(before.encoding) != _range(after.encoding):
        texts = [
            f"{t}  q {_range(h.encoding)}" for t, h in zip(texts, (before, after), strict=True)
        ]
    first, second = (
        text or ("no such encoding" if tensor.encodings else f"{tensor.dtype or 'not quantized'}")
        for text, tensor in zip(texts, (old, new), strict=True)
    )
    aspect: Aspect = "scale" if shift else "encoding"
    pair = before.encoding if before else None, after.encoding if after else None
    place = new.name, new.module, old.id, new.id
    return Change("tensor", aspect, *place, first, second, pair, shift)


def _form(encoding: Encoding) -> tuple[object, ...]:
    """All but the numbers. A symbolic block size is named anew by each export."""
    block = [n if isinstance(n, int) else None for n in encoding.block or ()]
    count = encoding.summary and encoding.summary.count
    return encoding.scheme, encoding.dtype, _range(encoding), encoding.axis, block, count


def _range(encoding: Encoding) -> str:
    return "?" if encoding.qmin is None else f"{encoding.qmin}…{encoding.qmax}"
