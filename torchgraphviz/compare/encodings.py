"""Compares the encodings of paired tensors, wherever views and fusion have put them."""

from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.forms import (
    EncodedTensor,
    form_text,
    judge_forms,
    judge_rounding,
    lone_encoding_change,
    sharing_changes,
    width_changes,
)
from torchgraphviz.compare.ledger import Case, Ledger, Reason, State, change_of
from torchgraphviz.compare.leftovers import one_sided
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.scale_shift import ScaleShift
from torchgraphviz.compare.steps import Link, grouped
from torchgraphviz.compare.trust import link_key
from torchgraphviz.ir import Encoding, Operand, Tensor
from torchgraphviz.ir.encoding import have_same_scales
from torchgraphviz.ir.families import KEEPS_VALUES
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.text import encoding_text
from torchgraphviz.ir.weights import as_rows
from torchgraphviz.quant.block_scales import in_layout_of_qnn

_UNREADABLE = "The scales of {} cannot be read."
_ONLY_A_SUMMARY = (
    "A snapshot has only a summary of the scales of {}, so channels are not listed for them and "
    "the tolerance does not apply."
)
_NO_ORDER = "A snapshot of version 1 or 2 does not say in which order {} are rounded."
NOT_FOUND = "The scales of {} are in one of the two, and were not found in the other."


class _LinkedOperands(NamedTuple):
    old: Operand
    new: Operand
    link: Link


def compare_encodings(ledger: Ledger, tolerance: float) -> None:
    pairs = ledger.pairs
    comparison = _EncodingComparison(ledger, tolerance)
    readings = grouped(
        (pairs.sources(old, new), _LinkedOperands(old, new, link))
        for link in pairs.links
        for old, new in link.operands
    )
    old_uses = Counter(old_id for old_id, _ in pairs.tensors)
    new_uses = Counter(new_id for _, new_id in pairs.tensors)
    for old_id, new_id in filter(ledger.trusted.__contains__, pairs.tensors):
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        before, after = encodings_at(old, pairs.old), encodings_at(new, pairs.new)
        own_readings = readings.get((old_id, new_id), [])
        if own_readings and old.is_static and max(old_uses[old_id], new_uses[new_id]) > 1:
            # A delegate's copy of a shared weight keeps only the encoding that its own op reads.
            read = {
                operand.encoding
                for reading in own_readings
                for operand in (reading.old, reading.new)
            }
            before = [encoded for encoded in before if encoded.encoding in read]
            after = [encoded for encoded in after if encoded.encoding in read]
        if before or after:
            comparison.compare_tensors(old, new, before, after)
        for reading in own_readings:
            if link_key(reading.link) in ledger.trusted:
                comparison.compare_reading(*reading)
    for _, first, second in pairs.outputs():
        if first and second and first.operand and second.operand:
            comparison.compare_reading(first.operand, second.operand, None)
    for side in (pairs.old, pairs.new):
        comparison.settle_the_rest(side)


def encodings_at(tensor: Tensor, side: Side) -> list[EncodedTensor]:
    """Its encodings, and those behind unpaired ops that only pass it on or are fused with it."""
    graph, tensors = side.graph, [tensor]
    for earlier in tensors:
        maker = graph.producer(earlier.id)
        fused = fused_next(maker, graph) if maker and not side.views.is_transparent else None
        for op in graph.consumers(earlier.id):
            if side.views.is_transparent:
                viewed = side.views.viewed
                later = [
                    id for id in op.results if id in viewed and viewed[id].tensor == earlier.id
                ]
            else:
                later = list(op.results) if op.role == "layout" or op is fused else []
            tensors += [graph.tensor[id] for id in later if id not in side.partner]
    return [
        EncodedTensor(tensor, encoding, graph)
        for tensor in tensors
        for encoding in tensor.encodings
    ]


class _EncodingComparison:
    def __init__(self, ledger: Ledger, tolerance: float) -> None:
        self._ledger = ledger
        self._pairs = ledger.pairs
        self._tolerance = tolerance
        self._counterparts: set[tuple[Encoding | None, Encoding | None]] = set()
        """The pairs that were compared. Any difference between them is in the ledger."""

    def compare_tensors(
        self, old: Tensor, new: Tensor, before: list[EncodedTensor], after: list[EncodedTensor]
    ) -> None:
        olds, news = _first_of_each(before), _first_of_each(after)
        for encoding in filter(news.__contains__, olds):
            ids = olds[encoding].tensor.id, news[encoding].tensor.id
            if encoding.scheme == "unreadable":
                self._ledger.settle("encoding", "hidden", *ids, _UNREADABLE)
            else:
                self._ledger.settle("encoding", "equal", *ids)
        lost = [encoded for encoding, encoded in olds.items() if encoding not in news]
        gained = [encoded for encoding, encoded in news.items() if encoding not in olds]
        if not self._pairs.has_backend_form:
            # Between programs, an encoding behind an added or removed op comes and goes with it.
            own_lost = [encoded for encoded in lost if encoded.tensor is old]
            own_gained = [encoded for encoded in gained if encoded.tensor is new]
            lost = lost[:1] if own_gained and not old.encodings else own_lost
            gained = gained[:1] if own_lost and not new.encodings else own_gained
        # The same numbers in another form are each other's counterparts, wherever they stand.
        for first in list(lost):
            alike = (other for other in gained if have_same_scales(first.encoding, other.encoding))
            if second := next(alike, None):
                lost.remove(first)
                gained.remove(second)
                self._compare(first, second)
        for one, other in zip_longest(lost, gained):
            if one and other:
                self._compare(one, other)
            else:
                self._one_sided(old, new, one, other)
        for side, found in ((self._pairs.old, before), (self._pairs.new, after)):
            for tensor in (encoded.tensor for encoded in found if side.views.is_transparent):
                if not self._ledger.is_settled("encoding", side, tensor.id):
                    reason = "{} repeat the rounding of what they are views of."
                    self._ledger.settle_on(side, "encoding", "explained", tensor.id, reason)

    def compare_reading(self, old: Operand, new: Operand, link: Link | None) -> None:
        """A tensor may have the right encodings, and an op still read the wrong one of them."""
        ledger, pairs = self._ledger, self._pairs
        ids = pairs.sources(old, new)
        if ids not in pairs.tensors or ids not in ledger.trusted:
            return
        first, second = pairs.old.graph.tensor[ids[0]], pairs.new.graph.tensor[ids[1]]
        if any(
            ledger.is_settled("encoding", side, tensor.id)
            and ledger.state("encoding", side, tensor.id) in ("different", "hidden")
            for side, tensor in ((pairs.old, first), (pairs.new, second))
        ):
            return  # That entry says it already.
        if first.is_stored and pairs.has_backend_form:
            if link and old == link.old.op.operand("weight"):
                self._compare_sharing(old, new, link)
            return
        has_no_order = "earlier roundings" in pairs.old.graph.unstated | pairs.new.graph.unstated
        if has_no_order and old.encoding and len(first.encodings) > 1:
            ledger.settle("encoding", "hidden", *ids, _NO_ORDER)
        is_alike = (old.encoding, old.earlier) == (new.encoding, new.earlier)
        is_listed = set(first.encodings) != set(second.encodings)
        if not pairs.has_backend_form and (is_alike or is_listed):
            return
        read = pairs.old.views.read_as(old), pairs.new.views.read_as(new)
        texts = [f"reads {encoding_text(encoding) if encoding else 'float'}" for encoding in read]
        if self._is_settled(*read):
            extra = ([], []) if has_no_order else self._extra_roundings(old, new)
            if not any(extra):
                return
            for index, encodings in enumerate(extra):
                if encodings:
                    texts[index] += f" after rounding to {encoding_text(encodings[0])}"
        # The pieces of an op may move rounded values where the whole op seems to compute.
        has_pieces = any(
            tensor.role == "activation" and tensor.op_id not in side.link
            for side, tensor in ((pairs.old, first), (pairs.new, second))
        )
        if pairs.crosses_backend and (has_pieces or not self._pairs.is_fully_described):
            ledger.settle("encoding", "hidden", *ids, NOT_FOUND)
        elif link:
            change = change_of(
                "encoding", link.old.op, link.new.op, *texts, group_text=link.new.op.title
            )
            ledger.settle("encoding", "different", *ids, change=change)
        else:
            ledger.add_change("encoding", change_of("encoding", first, second, *texts))

    def _is_settled(self, old: Encoding | None, new: Encoding | None) -> bool:
        """Whether the two are the same, or the ledger has all that can be said of them."""
        if old == new or any(
            encoding and encoding.scheme == "unreadable" for encoding in (old, new)
        ):
            return True
        if not self._counterparts.isdisjoint([(old, new), (old, None), (None, new)]):
            return True
        return bool(old and new and self._pairs.crosses_backend and have_same_scales(old, new))

    def _extra_roundings(self, old: Operand, new: Operand) -> tuple[list[Encoding], list[Encoding]]:
        """The roundings that only one side's operand goes through, or that come out of turn."""
        pairs = self._pairs
        sides = (pairs.old.views, old), (pairs.new.views, new)
        olds, news = (views.roundings(operand) for views, operand in sides)
        # Rounding changes nothing where the source's values lie on that grid already.
        old_grid, new_grid = (
            views.read_as(Operand("", views.source(operand.tensor))) for views, operand in sides
        )
        only_old = [
            encoding
            for encoding in olds
            if not any(self._is_settled(encoding, b) for b in (*news, new_grid))
        ]
        only_new = [
            b
            for b in news
            if not any(self._is_settled(encoding, b) for encoding in (*olds, old_grid))
        ]
        return (only_old, only_new) if only_old or only_new else _out_of_order(olds, news)

    def settle_the_rest(self, side: Side) -> None:
        """The encodings of tensors without a trusted partner. What is left goes with its op."""
        ledger = self._ledger
        for tensor in side.tensors:
            if not tensor.encodings or ledger.is_settled("encoding", side, tensor.id):
                continue
            link, source = side.link.get(tensor.op_id), side.views.source(tensor.id)
            if any(encoding.scheme == "unreadable" for encoding in tensor.encodings):
                ledger.settle_on(side, "encoding", "hidden", tensor.id, _UNREADABLE)
            elif link and link.is_split and tensor.id not in side.partner:
                self._settle_between_pieces(tensor, link, side)
            elif self._pairs.crosses_backend:
                for encoding in tensor.encodings:
                    self._settle_lone(EncodedTensor(tensor, encoding, side.graph), side)
            elif source in side.partner and self._pairs.has_backend_form:
                ledger.settle_on(side, "encoding", "explained", tensor.id, "No op reads {} so.")

    def _settle_lone(self, encoded: EncodedTensor, side: Side) -> None:
        state, reason = self._judge_one_sided(encoded, side, is_placed=False)
        change = None
        if state == "different":
            text = encoding_text(encoded.encoding)
            is_new = side is self._pairs.new
            change = one_sided(encoded.tensor, text, "rounding", is_new, {})
        self._ledger.settle_on(side, "encoding", state, encoded.tensor.id, reason, change)

    def _settle_between_pieces(self, tensor: Tensor, link: Link, side: Side) -> None:
        """The pieces of an op may round more often than the whole op does."""
        is_old = side is self._pairs.old
        step, other = (link.old, link.new) if is_old else (link.new, link.old)
        ends = [
            side.graph.tensor[id]
            for id in (*step.results, *(operand.tensor for operand in step.operands))
        ]
        known = {encoded.encoding for end in ends for encoded in encodings_at(end, side)}
        for encoding in tensor.encodings:
            encoded = EncodedTensor(tensor, encoding, side.graph)
            if encoding in known or not other.results:
                reason = "The pieces of an op round {} as its ends are rounded."
                self._ledger.settle_on(side, "encoding", "explained", tensor.id, reason)
                continue
            result = self._pairs.other(side).graph.tensor[other.results[0]]
            if is_old:
                self._one_sided(tensor, result, encoded, None)
            else:
                self._one_sided(result, tensor, None, encoded)

    def _one_sided(
        self, old: Tensor, new: Tensor, before: EncodedTensor | None, after: EncodedTensor | None
    ) -> None:
        """A tensor that gained or lost an encoding."""
        pairs = self._pairs
        encoded = before or after
        assert encoded is not None
        pair = before.encoding if before else None, after.encoding if after else None
        self._counterparts.add(pair)
        ids = (before.tensor if before else old).id, (after.tensor if after else new).id
        state: State = "different"
        reason: Reason = ""
        is_unreadable = encoded.encoding.scheme == "unreadable"
        if is_unreadable and (pairs.has_backend_form or old.dtype == new.dtype):
            state, reason = "hidden", _UNREADABLE
        elif pairs.crosses_backend:
            is_placed = _lies_between_links(old, pairs.old) and _lies_between_links(new, pairs.new)
            side = pairs.old if before else pairs.new
            state, reason = self._judge_one_sided(encoded, side, is_placed)
        change = lone_encoding_change(old, new, before, after) if state == "different" else None
        self._ledger.settle("encoding", state, *ids, reason, change)

    def _judge_one_sided(
        self, encoded: EncodedTensor, side: Side, is_placed: bool
    ) -> tuple[State, Reason]:
        """Judges an encoding that only a program or only its file has.

        Unless `is_placed`, it may lie elsewhere in the other.
        """
        encoding = encoded.encoding
        source = side.views.source_of(Operand("", encoded.tensor.id))
        is_bias = (encoding.bits or 0) >= 32
        if source.is_stored and (is_bias or not side.graph.is_backend_form):
            return "explained", "The values of {} are compared as they are rounded."
        maker = side.graph.producer(source.id)
        is_moved = maker is not None and maker.family in KEEPS_VALUES and bool(maker.operands)
        if is_moved and maker and side.views.read_as(maker.operands[0]) == encoding:
            return "explained", "The values of {} lie on that grid already."
        if encoding.is_off or not _is_needed(encoded, side) or 0 in (encoded.tensor.shape or ()):
            return "explained", "No output needs the rounding of {}."
        is_placed = is_placed and source.id not in side.views.overwritten
        # Lowering may work out what is constant, and with it its roundings.
        if not self._pairs.is_fully_described or (source.is_static and not is_placed):
            return "hidden", NOT_FOUND
        digest = encoding.summary.digest if encoding.summary else None
        if not is_placed and digest in self._pairs.other(side).scales:
            return "hidden", NOT_FOUND
        return "different", ""

    def _compare(self, before: EncodedTensor, after: EncodedTensor) -> None:
        ledger, crosses_backend = self._ledger, self._pairs.crosses_backend
        old, new = pair = before.encoding, after.encoding
        tensors, ids = (before.tensor, after.tensor), (before.tensor.id, after.tensor.id)
        program, lowered = (after, before) if before.graph.is_backend_form else (before, after)
        self._counterparts.add(pair)
        if "unreadable" in (old.scheme, new.scheme):
            ledger.settle("encoding", "hidden", *ids, _UNREADABLE)
        forms = [
            *width_changes(old, new, crosses_backend),
            *sharing_changes(before, after, crosses_backend),
        ]
        for trait in (form.trait for form in forms if form.old is None):
            unstated = f"Only one program states the {trait} of the encoding of {{}}."
            ledger.settle("encoding", "explained" if crosses_backend else "hidden", *ids, unstated)
        forms = [form for form in forms if form.old != form.new]
        shift = ScaleShift(*_in_one_layout(before, after), self._tolerance)
        digests = {encoding.summary.digest for encoding in pair if encoding.summary}
        has_moved = len(digests) == 2 and shift.count != 0
        state: State = "different"
        reason: Reason = ""
        if forms:
            first = form_text(before, {form.trait: form.old or "" for form in forms})
            second = form_text(after, {form.trait: form.new or "" for form in forms})
            group_text = ", ".join(map(str, forms))
            change = change_of(
                "encoding", *tensors, first, second, encodings=pair, group_text=group_text
            )
            if crosses_backend and not has_moved:
                state, reason = judge_forms(program, lowered, forms)
            ledger.add_change("encoding", change, state, reason)
        elif has_moved:
            group_text = ""
            if old.scale_dtype != new.scale_dtype:
                group_text = f"{old.scale_dtype} → {new.scale_dtype}"
            texts = encoding_text(old), encoding_text(new)
            change = change_of(
                "scale", *tensors, *texts, encodings=pair, shift=shift, group_text=group_text
            )
            if crosses_backend:
                state, reason = judge_rounding(program, lowered)
            ledger.add_change("encoding", change, state, reason)
            if shift.count is None and state == "different":
                ledger.settle("encoding", "hidden", *ids, _ONLY_A_SUMMARY)
        else:
            ledger.settle("encoding", "equal", *ids)

    def _compare_sharing(self, old: Operand, new: Operand, link: Link) -> None:
        """Equal scales along another axis of a layer's weight give other values."""
        marks, tensors = [], []
        for operand, step, side in (
            (old, link.old, self._pairs.old),
            (new, link.new, self._pairs.new),
        ):
            trail = side.views.trail(operand)
            encoding = operand.encoding
            is_spread = encoding and encoding.summary and encoding.summary.count > 1
            block = (
                encoding.block_shape(trail.source.shape or ()) if encoding and is_spread else None
            )
            if block is None or operand.tensor != trail.source.id:
                return
            has_first_scale = np.zeros(side.views.shape(trail.source), bool)
            has_first_scale[tuple(map(slice, block))] = True
            marks.append(as_rows(side.views.followed(has_first_scale, trail), step.op))
            tensors.append(trail.source)
        if marks[0].shape == marks[1].shape and not np.array_equal(marks[0], marks[1]):
            texts = "its scales", "the same, shared by other values"
            pair, group_text = (old.encoding, new.encoding), "other values share a scale"
            change = change_of(
                "encoding", tensors[0], tensors[1], *texts, encodings=pair, group_text=group_text
            )
            self._ledger.add_change("encoding", change, reason=Case.SHARED_OTHERWISE)


def _in_one_layout(before: EncodedTensor, after: EncodedTensor) -> tuple[Encoding, Encoding]:
    """QNN's wrappers hold a weight's blocks in another order than the program does."""

    def like(own: EncodedTensor, other: EncodedTensor) -> Encoding:
        layers = own.graph.consumers(own.tensor.id)
        if other.graph.stage != "wrappers" or own.graph.is_backend_form or not layers:
            return own.encoding
        moved = in_layout_of_qnn(own.encoding, own.tensor.shape, layers[0], other.tensor.shape)
        return moved or own.encoding

    return like(before, after), like(after, before)


def _lies_between_links(tensor: Tensor, side: Side) -> bool:
    ops = [side.graph.producer(tensor.id), *side.views.readers(tensor.id)]
    return all(op.id in side.link for op in ops if op and op.id in side.views.needed)


def _first_of_each(encoded: list[EncodedTensor]) -> dict[Encoding, EncodedTensor]:
    alike = grouped((tensor.encoding, tensor) for tensor in encoded)
    return {encoding: tensors[0] for encoding, tensors in alike.items()}


def _out_of_order(
    olds: list[Encoding], news: list[Encoding]
) -> tuple[list[Encoding], list[Encoding]]:
    """The first two that have changed places, since another order gives other values."""
    matches = ([i for i, new in enumerate(news) if have_same_scales(old, new)] for old in olds)
    places = list(dict.fromkeys(found[0] for found in matches if found))
    for in_old, in_new in zip(places, sorted(places), strict=True):
        if in_old != in_new:
            return [news[in_old]], [news[in_new]]
    return [], []


def _is_needed(encoded: EncodedTensor, side: Side) -> bool:
    """Lowering drops a quantize along with the unneeded ops that alone read it."""
    readers = (op for op in side.graph.consumers(encoded.tensor.id) if op.id in side.views.needed)
    read = [operand for op in readers for operand in op.operands]
    if encoded.tensor.id in side.graph.returned:
        read += [out.operand for out in side.graph.outputs if out.operand]
    return any(
        operand.tensor == encoded.tensor.id
        and encoded.encoding in (operand.encoding, *operand.earlier)
        for operand in read
    )
