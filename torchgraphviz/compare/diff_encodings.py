"""Compares the encodings of two matched graphs."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from torchgraphviz.compare.correspondence import Correspondence, Side
from torchgraphviz.compare.diff_forms import Held, form_changes
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.compare.pairing import paired_operands
from torchgraphviz.compare.steps import Step, grouped
from torchgraphviz.ir import Tensor
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.text import encoding_text, range_text
from torchgraphviz.results.difference import Change
from torchgraphviz.results.scale_shift import ScaleShift


def encoding_changes(found: Correspondence, tolerance: float, gaps: Gaps) -> Iterator[Change]:
    alike = _copies_read_alike(found)
    for old_id, new_id in found.tensors:
        old, new = found.old.graph.tensor[old_id], found.new.graph.tensor[new_id]
        if old.encodings == new.encodings or (old_id, new_id) in alike:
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
        if link.is_split and link.old.results and link.new.results:
            old = found.old.graph.tensor[link.old.results[0]]
            new = found.new.graph.tensor[link.new.results[0]]
            for before in _between_pieces(link.old, found.old):
                yield from _one_sided(before.tensor, new, before, None)
            for after in _between_pieces(link.new, found.new):
                yield from _one_sided(old, after.tensor, None, after)


def _copies_read_alike(found: Correspondence) -> set[tuple[str, str]]:
    """A delegate's copy of a shared weight keeps only the encoding that its own op reads."""
    uses = Counter((side, pair[side]) for pair in found.tensors for side in (0, 1))
    readings = grouped(
        ((old.tensor, new.tensor), old.encoding == new.encoding)
        for link in found.links
        for old, new in paired_operands(link)
    )
    shared = (pair for pair in found.tensors if uses[0, pair[0]] + uses[1, pair[1]] > 2)
    return {pair for pair in shared if all(readings.get(pair, [False]))}


def _own(tensor: Tensor, side: Side, partner: Tensor, after_partner: list[Held]) -> list[Held]:
    """The encodings that are neither on the partner nor on a view that lowering put after it."""
    known = {*partner.encodings, *(each.encoding for each in after_partner)}
    return [Held(tensor, each, side.graph) for each in tensor.encodings if each not in known]


def _downstream(tensor: Tensor, side: Side) -> list[Held]:
    """Encodings behind ops of this side alone that only pass the tensor on, or are fused."""
    graph, found, pending = side.graph, [], [tensor]
    for each in pending:
        maker = graph.producer(each.id)
        fused = fused_next(maker, graph) if maker else None
        for op in graph.consumers(each.id):
            if op.role == "layout" or op is fused:
                pending += [graph.tensor[id] for id in op.results if id not in side.partner]
        if each is not tensor:
            found += [Held(each, encoding, graph) for encoding in each.encodings]
    return found


def _between_pieces(step: Step, side: Side) -> Iterator[Held]:
    """Where the pieces of an op round more often than the whole op does."""
    edges = (*step.results, *(operand.tensor for operand in step.operands))
    known = {encoding for id in edges for encoding in side.graph.tensor[id].encodings}
    inner = (side.graph.tensor[id] for op in step.ops if op.role == "compute" for id in op.results)
    for tensor in inner:
        if tensor.id not in side.partner:
            yield from (Held(tensor, e, side.graph) for e in tensor.encodings if e not in known)


def _one_sided(
    old: Tensor, new: Tensor, before: Held | None, after: Held | None
) -> Iterator[Change]:
    """A tensor that gained or lost an encoding."""

    def texts(tensor: Tensor, side: Held | None) -> tuple[str, str]:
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
    before: Held, after: Held, crosses_backend: bool, tolerance: float, gaps: Gaps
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
            dtypes = dict.fromkeys((old.scale_dtype, new.scale_dtype))
            gist = " → ".join(dtypes) if len(dtypes) > 1 else ""
            texts = encoding_text(old), encoding_text(new)
            yield Change("tensor", "scale", *place, *texts, pair, shift, gist=gist)


def _described(side: Held, changed: dict[str, str]) -> str:
    """The usual text, and those of the changed traits that it leaves out."""
    summary, hidden = side.encoding.summary, ["storage", "range", "count"]
    hidden += ["granularity", "axis"] * (side.encoding.scheme == "dynamic")
    parts = [changed[trait] for trait in hidden if trait in changed]
    low, high = (summary.real_min, summary.real_max) if summary else (None, None)
    # Scales of two widths cannot be compared, but the real values that they reach can.
    if "dtype" in changed and low is not None and high is not None:
        parts.append(f"range {range_text(low, high)}")
    return "  ".join([encoding_text(side.encoding), *parts])
