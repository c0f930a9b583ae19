"""Compares the encodings of two matched graphs."""

from collections.abc import Iterator
from itertools import zip_longest

from torchgraphviz.analysis.diff.forms import Encoded, form_changes
from torchgraphviz.analysis.diff.gaps import Gaps
from torchgraphviz.ir.difference import Change
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.scale_shift import ScaleShift
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import encoding_text, number_text
from torchgraphviz.match import Correspondence, Side, Step


def encoding_changes(found: Correspondence, tolerance: float, gaps: Gaps) -> Iterator[Change]:
    for old_id, new_id in found.tensors:
        old, new = found.old.graph.tensor[old_id], found.new.graph.tensor[new_id]
        if old.encodings == new.encodings:
            continue
        old_later, new_later = _downstream(old, found.old), _downstream(new, found.new)
        lost = _own(old, found.old, new, new_later)
        gained = _own(new, found.new, old, old_later)
        if lost and not new.encodings:
            gained = new_later[:1]
        elif gained and not old.encodings:
            lost = old_later[:1]
        for before, after in zip_longest(lost, gained):
            if before and after:
                yield from _compared(before, after, found.crosses_backend, tolerance, gaps)
            else:
                yield from _one_sided(old, new, before, after)
    for link in found.links:
        if link.is_split:
            old, new = (
                s.graph.tensor[step.results[0]]
                for s, step in ((found.old, link.old), (found.new, link.new))
            )
            for before in _between_pieces(link.old, found.old):
                yield from _one_sided(before.tensor, new, before, None)
            for after in _between_pieces(link.new, found.new):
                yield from _one_sided(old, after.tensor, None, after)


def _own(
    tensor: Tensor, side: Side, partner: Tensor, after_partner: list[Encoded]
) -> list[Encoded]:
    """The encodings that are neither on the partner nor on a view that lowering put after it."""
    known = {*partner.encodings, *(each.encoding for each in after_partner)}
    return [Encoded(tensor, each, side.graph) for each in tensor.encodings if each not in known]


def _downstream(tensor: Tensor, side: Side) -> list[Encoded]:
    """Encodings behind ops of this side alone that only pass the tensor on, or are fused."""
    graph, found, pending = side.graph, [], [tensor]
    for each in pending:
        maker = graph.producer(each.id)
        fused = fused_next(maker, graph) if maker else None
        for op in graph.consumers(each.id):
            if op.role == "layout" or op is fused:
                pending += [graph.tensor[id] for id in op.results if id not in side.partner]
        if each is not tensor:
            found += [Encoded(each, encoding, graph) for encoding in each.encodings]
    return found


def _between_pieces(step: Step, side: Side) -> Iterator[Encoded]:
    """Where the pieces of an op round more often than the whole op does."""
    edges = (*step.results, *(operand.tensor for operand in step.operands))
    known = {encoding for id in edges for encoding in side.graph.tensor[id].encodings}
    inner = (side.graph.tensor[id] for op in step.ops if op.role == "compute" for id in op.results)
    for tensor in inner:
        if tensor.id not in side.partner:
            yield from (Encoded(tensor, e, side.graph) for e in tensor.encodings if e not in known)


def _one_sided(
    old: Tensor, new: Tensor, before: Encoded | None, after: Encoded | None
) -> Iterator[Change]:
    """A tensor that gained or lost an encoding."""

    def texts(tensor: Tensor, side: Encoded | None) -> tuple[str, str]:
        plain = "no such encoding" if tensor.encodings else tensor.dtype or "not quantized"
        return (encoding_text(side.encoding), side.text) if side else (plain, plain)

    known = before or after
    if known and known.encoding.scheme == "unreadable" and old.dtype == new.dtype:
        return  # Whether it is quantized at all is not known, and `Gaps` counts it.
    (first, old_form), (second, new_form) = texts(old, before), texts(new, after)
    gist = f"{old_form} → {new_form}"
    if old.encodings and new.encodings:
        gist = f"no longer also as {old_form}" if before else f"now also as {new_form}"
    pair = before.encoding if before else None, after.encoding if after else None
    place = new.name, new.module, old.id, new.id
    yield Change("tensor", "encoding", *place, first, second, pair, gist=gist)


def _compared(
    before: Encoded, after: Encoded, crosses_backend: bool, tolerance: float, gaps: Gaps
) -> Iterator[Change]:
    old, new = pair = before.encoding, after.encoding
    place = after.tensor.name, after.tensor.module, before.tensor.id, after.tensor.id
    found = form_changes(before, after, crosses_backend)
    if unstated := [change.trait for change in found if change.old is None]:
        gaps.add("encoding", after.tensor.id, *unstated)
    if changes := [change for change in found if change.old is not None]:
        first = _described(before, {change.trait: change.old or "" for change in changes})
        second = _described(after, {change.trait: change.new or "" for change in changes})
        gist = ", ".join(map(str, changes))
        yield Change("tensor", "encoding", *place, first, second, pair, gist=gist)
    elif old.summary and new.summary and old.summary.digest != new.summary.digest:
        shift = ScaleShift(old, new, tolerance)
        if shift.count is None:
            gaps.add("summary", after.tensor.id)
        if shift.count != 0:
            gist = (
                ""
                if old.scale_dtype == new.scale_dtype
                else f"{old.scale_dtype} → {new.scale_dtype}"
            )
            yield Change(
                "tensor",
                "scale",
                *place,
                encoding_text(old),
                encoding_text(new),
                pair,
                shift,
                gist=gist,
            )


def _described(side: Encoded, changed: dict[str, str]) -> str:
    """The usual text, and those of the changed traits that it leaves out."""
    summary, hidden = side.encoding.summary, ["storage", "range", "count"]
    hidden += ["granularity", "axis"] * (side.encoding.scheme == "dynamic")
    parts = [
        encoding_text(side.encoding),
        *(changed[trait] for trait in hidden if trait in changed),
    ]
    # Scales of two widths cannot be compared, but the real values that they reach can.
    if (
        "dtype" in changed
        and summary
        and summary.real_min is not None
        and summary.real_max is not None
    ):
        parts.append(f"range {number_text(summary.real_min)}…{number_text(summary.real_max)}")
    return "  ".join(parts)
