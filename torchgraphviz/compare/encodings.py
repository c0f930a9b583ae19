"""Compares the encodings of paired tensors, wherever views and fusion have put them."""

from collections import Counter
from itertools import zip_longest

import numpy as np

from torchgraphviz.compare.forms import (
    Held,
    described,
    judge_forms,
    judge_rounding,
    sharing_changes,
    width_changes,
)
from torchgraphviz.compare.ledger import Ledger, State, change_of
from torchgraphviz.compare.leftovers import NOT_DESCRIBED, is_fully_described
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.steps import Link, grouped
from torchgraphviz.ir import Encoding, Operand, Tensor
from torchgraphviz.ir.encoding import have_same_scales
from torchgraphviz.ir.families import KEEPS_VALUES
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.text import encoding_text, joined
from torchgraphviz.ir.weights import as_rows
from torchgraphviz.results.scale_shift import ScaleShift

_UNREADABLE = "The scales of {} cannot be read."
_ONLY_A_SUMMARY = (
    "A snapshot has only a summary of the scales of {}, so channels are not listed for them and "
    "the tolerance does not apply."
)
NOT_FOUND = "The scales of {} are in one of the two, and were not found in the other."
SHARED_OTHERWISE = "other values share a scale"


def compare_encodings(ledger: Ledger, tolerance: float) -> None:
    pairs = ledger.pairs
    comparison = _EncodingComparison(ledger, tolerance)
    readings = [(old, new, link) for link in pairs.links for old, new in link.operands]
    by_pair = grouped(
        ((pairs.old.views.source(old.tensor), pairs.new.views.source(new.tensor)), (old, new, link))
        for old, new, link in readings
    )
    uses = Counter((side, pair[side]) for pair in pairs.tensors for side in (0, 1))
    for ids in pairs.tensors:
        old, new = pairs.old.graph.tensor[ids[0]], pairs.new.graph.tensor[ids[1]]
        before, after = held_at(old, pairs.old), held_at(new, pairs.new)
        if uses[0, old.id] + uses[1, new.id] > 2 and ids in by_pair:
            # A delegate's copy of a shared weight keeps only the encoding that its own op reads.
            read = {o.encoding for *operands, _ in by_pair[ids] for o in operands}
            before, after = ([h for h in held if h.encoding in read] for held in (before, after))
        if before or after:
            comparison.compare_tensors(old, new, before, after)
        for old_operand, new_operand, link in by_pair.get(ids, ()):
            comparison.compare_reading(old_operand, new_operand, link)
    for _, first, second in pairs.outputs():
        if first and second and first.operand and second.operand:
            comparison.compare_reading(first.operand, second.operand, None)
    for side in (pairs.old, pairs.new):
        comparison.settle_the_rest(side)


def held_at(tensor: Tensor, side: Side) -> list[Held]:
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
    return [Held(each, encoding, graph) for each in tensors for encoding in each.encodings]


class _EncodingComparison:
    def __init__(self, ledger: Ledger, tolerance: float) -> None:
        self._ledger, self._pairs, self._tolerance = ledger, ledger.pairs, tolerance
        self._counterparts: set[tuple[Encoding | None, Encoding | None]] = set()
        """The pairs that were compared. Any difference between them is in the ledger."""

    def compare_tensors(
        self, old: Tensor, new: Tensor, before: list[Held], after: list[Held]
    ) -> None:
        olds = {held.encoding: held for held in reversed(before)}
        news = {held.encoding: held for held in reversed(after)}
        for encoding in (held.encoding for held in before if held is olds[held.encoding]):
            if encoding in news:
                state: State = "hidden" if encoding.scheme == "unreadable" else "equal"
                ids = olds[encoding].tensor.id, news[encoding].tensor.id
                self._ledger.add("encoding", state, *ids, _UNREADABLE if state == "hidden" else "")
        lost = [h for h in before if h is olds[h.encoding] and h.encoding not in news]
        gained = [h for h in after if h is news[h.encoding] and h.encoding not in olds]
        if not self._pairs.has_backend_form:
            # Between programs, an encoding behind an added or removed op comes and goes with it.
            own_lost, own_gained = (
                [h for h in lost if h.tensor is old],
                [h for h in gained if h.tensor is new],
            )
            lost = own_lost or (lost[:1] if own_gained and not old.encodings else [])
            gained = own_gained or (gained[:1] if own_lost and not new.encodings else [])
        # The same numbers in another form are each other's counterparts, wherever they stand.
        for first in list(lost):
            second = next((h for h in gained if have_same_scales(first.encoding, h.encoding)), None)
            if second:
                lost.remove(first)
                gained.remove(second)
                self._compare(first, second)
        for one, other in zip_longest(lost, gained):
            if one and other:
                self._compare(one, other)
            else:
                self._one_sided(old, new, one, other)

    def compare_reading(self, old: Operand, new: Operand, link: Link | None) -> None:
        """A tensor may have the right encodings, and an op still read the wrong one of them."""
        pairs = self._pairs
        ids = pairs.old.views.source(old.tensor), pairs.new.views.source(new.tensor)
        is_alike = (old.encoding, old.earlier) == (new.encoding, new.earlier)
        if ids not in pairs.tensors or (is_alike and not pairs.has_backend_form):
            return
        tensors = pairs.old.graph.tensor[ids[0]], pairs.new.graph.tensor[ids[1]]
        if tensors[0].is_stored and pairs.has_backend_form:
            is_weight = link and not link.is_decomposed and old == link.old.op.operand("weight")
            is_listed = self._ledger.state("encoding", pairs.new, ids[1]) == "different"
            if link and is_weight and not is_listed:
                self._compare_sharing(old, new, link)
            return
        is_reported = any(
            self._ledger.state("encoding", side, t.id) in ("different", "hidden")
            for side, t in zip((pairs.old, pairs.new), tensors, strict=True)
        )
        if is_reported or (
            not pairs.has_backend_form and set(tensors[0].encodings) != set(tensors[1].encodings)
        ):
            return
        read = pairs.old.views.read_as(old), pairs.new.views.read_as(new)
        texts = [f"reads {encoding_text(each) if each else 'float'}" for each in read]
        if self._is_settled(*read):
            extra = self._extra_roundings(old, new)
            if not any(extra):
                return
            for side, encodings in enumerate(extra):
                if encodings:
                    texts[side] += f" after rounding to {encoding_text(encodings[0])}"
        ends = (link.old.op, link.new.op) if link else tensors
        change = change_of(
            "encoding", ends[0], ends[1], *texts, gist=link.new.op.title if link else ""
        )
        lowered = pairs.new if pairs.new.graph.is_backend_form else pairs.old
        if pairs.crosses_backend and not is_fully_described(lowered):
            self._ledger.add("encoding", "hidden", *ids, NOT_DESCRIBED)
        else:
            self._ledger.add("encoding", "different", *ids, change=change)

    def _is_settled(self, old: Encoding | None, new: Encoding | None) -> bool:
        """Whether the two are the same, or the ledger has all that can be said of them."""
        if old == new or any(each and each.scheme == "unreadable" for each in (old, new)):
            return True
        if not self._counterparts.isdisjoint([(old, new), (old, None), (None, new)]):
            return True
        return bool(old and new and self._pairs.crosses_backend and have_same_scales(old, new))

    def _extra_roundings(self, old: Operand, new: Operand) -> tuple[list[Encoding], list[Encoding]]:
        """For each side, those that only its operand goes through, or that come out of turn."""
        pairs = self._pairs
        if "earlier roundings" in pairs.old.graph.unstated | pairs.new.graph.unstated:
            return [], []
        sides = (pairs.old.views, old), (pairs.new.views, new)
        olds, news = (views.roundings(operand) for views, operand in sides)
        # Rounding changes nothing where the source's values lie on that grid already.
        old_grid, new_grid = (
            views.read_as(Operand("", views.source(o.tensor))) for views, o in sides
        )
        only_old = [a for a in olds if not any(self._is_settled(a, b) for b in (*news, new_grid))]
        only_new = [b for b in news if not any(self._is_settled(a, b) for a in (*olds, old_grid))]
        return (only_old, only_new) if only_old or only_new else _out_of_order(olds, news)

    def settle_the_rest(self, side: Side) -> None:
        """The encodings of tensors that have no partner go the way of their ops."""
        ledger, graph = self._ledger, side.graph
        for tensor in side.tensors:
            if not tensor.encodings or ledger.state("encoding", side, tensor.id):
                continue
            source = side.views.source(tensor.id)
            link = side.link.get(tensor.op_id)
            ops = [op for op in (graph.producer(source),) if op] or graph.consumers(source)
            states = {ledger.state("op", side, op.id) for op in ops if op.id not in side.link}
            if any(encoding.scheme == "unreadable" for encoding in tensor.encodings):
                ledger.add_on(side, "encoding", "hidden", tensor.id, _UNREADABLE)
            elif (
                link and tensor.id not in side.partner and graph.op[tensor.op_id].role == "compute"
            ):
                self._settle_between_pieces(tensor, link, side)
            elif source not in side.partner and (worst := states & {"different", "hidden"}):
                state: State = "different" if "different" in worst else "hidden"
                ledger.add_on(side, "encoding", state, tensor.id, NOT_FOUND)
            else:
                ledger.add_on(side, "encoding", "explained", tensor.id)

    def _settle_between_pieces(self, tensor: Tensor, link: Link, side: Side) -> None:
        """The pieces of an op may round more often than the whole op does."""
        is_old = side is self._pairs.old
        step, other = (link.old, link.new) if is_old else (link.new, link.old)
        ends = [side.graph.tensor[id] for id in (*step.results, *(o.tensor for o in step.operands))]
        known = {held.encoding for end in ends for held in held_at(end, side)}
        self._ledger.add_on(side, "encoding", "explained", tensor.id)
        for encoding in tensor.encodings if link.is_split and other.results else ():
            held = Held(tensor, encoding, side.graph)
            if encoding not in known and is_old:
                self._one_sided(tensor, self._pairs.new.graph.tensor[other.results[0]], held, None)
            elif encoding not in known:
                self._one_sided(self._pairs.old.graph.tensor[other.results[0]], tensor, None, held)

    def _one_sided(self, old: Tensor, new: Tensor, before: Held | None, after: Held | None) -> None:
        """A tensor that gained or lost an encoding."""
        held = before or after
        assert held is not None
        pair = before.encoding if before else None, after.encoding if after else None
        self._counterparts.add(pair)
        ids = (before.tensor if before else old).id, (after.tensor if after else new).id
        state, reason = self._judge_one_sided(held, new if before else old)
        if state != "different":
            self._ledger.add("encoding", state, *ids, reason)
            return

        def texts(tensor: Tensor, side: Held | None) -> tuple[str, str]:
            """In full and in brief. A tensor may be rounded in two ways, for different readers."""
            own = [Held(tensor, each, held.graph) for each in tensor.encodings]
            shown = own if old.encodings and new.encodings else list(filter(None, [side]))
            if side and all(each.encoding != side.encoding for each in shown):
                shown.append(side)
            # The one that both sides have comes first.
            shown.sort(key=lambda each: each.encoding == held.encoding)
            if not shown:
                plain = "; ".join(map(encoding_text, tensor.encodings))
                return (plain or tensor.dtype or "not quantized",) * 2
            full = "; ".join(encoding_text(each.encoding) for each in shown)
            forms = list(dict.fromkeys(each.text for each in shown))
            if len(forms) < len(shown):
                return full, f"{joined(forms)} with {len(shown)} different scales"
            return full, f"both {joined(forms)}" if len(forms) == 2 else joined(forms)

        (first, old_form), (second, new_form) = texts(old, before), texts(new, after)
        gist = f"{old_form} → {new_form}"
        change = change_of("encoding", old, new, first, second, encodings=pair, gist=gist)
        self._ledger.add("encoding", "different", *ids, change=change)

    def _judge_one_sided(self, held: Held, other: Tensor) -> tuple[State, str]:
        pairs, encoding = self._pairs, held.encoding
        if encoding.scheme == "unreadable" and (
            pairs.has_backend_form or other.dtype == held.tensor.dtype
        ):
            return "hidden", _UNREADABLE
        if not pairs.crosses_backend:
            return "different", ""
        side, other_side = (
            (pairs.old, pairs.new) if held.graph is pairs.old.graph else (pairs.new, pairs.old)
        )
        source = side.graph.tensor[side.views.source(held.tensor.id)]
        is_bias = (encoding.bits or 0) >= 32
        if encoding.is_off or (source.is_stored and (is_bias or not side.graph.is_backend_form)):
            # A backend may round a bias, or store a weight dequantized. Their values are compared.
            return "explained", ""
        maker = side.graph.producer(source.id)
        if (
            maker
            and maker.family in KEEPS_VALUES
            and maker.operands
            and side.views.read_as(maker.operands[0]) == encoding
        ):
            return "explained", ""  # The values lie on that grid already.
        if not _is_needed(held, side) or 0 in (held.tensor.shape or ()):
            return "explained", ""
        lowered = side if side.graph.is_backend_form else other_side
        if source.id in side.views.overwritten:
            return "hidden", NOT_FOUND
        is_beside_hidden = any(
            self._ledger.state("op", each_side, op.id) == "hidden"
            for each_side, tensor in ((side, held.tensor), (other_side, other))
            for op in each_side.views.readers(tensor.id)
            if op.id not in each_side.link
        )
        if is_beside_hidden or not is_fully_described(lowered):
            return "hidden", NOT_FOUND
        return "different", ""

    def _compare(self, before: Held, after: Held) -> None:
        ledger, crosses_backend = self._ledger, self._pairs.crosses_backend
        old, new = pair = before.encoding, after.encoding
        tensors, ids = (before.tensor, after.tensor), (before.tensor.id, after.tensor.id)
        self._counterparts.add(pair)
        if "unreadable" in (old.scheme, new.scheme):
            ledger.add("encoding", "hidden", *ids, _UNREADABLE)
        forms = [
            *width_changes(old, new, crosses_backend),
            *sharing_changes(before, after, crosses_backend),
        ]
        for trait in (form.trait for form in forms if form.old is None):
            reason = f"Only one program states the {trait} of the encoding of {{}}."
            ledger.add("encoding", "explained" if crosses_backend else "hidden", *ids, reason)
        forms = [form for form in forms if form.old != form.new]
        shift = ScaleShift(old, new, self._tolerance)
        has_moved = (
            old.summary
            and new.summary
            and old.summary.digest != new.summary.digest
            and shift.count != 0
        )
        if forms:
            first = described(before, {form.trait: form.old or "" for form in forms})
            second = described(after, {form.trait: form.new or "" for form in forms})
            gist = ", ".join(map(str, forms))
            change = change_of("encoding", *tensors, first, second, encodings=pair, gist=gist)
            state, reason = (
                judge_forms(before, after, forms)
                if crosses_backend and not has_moved
                else ("different", "")
            )
            ledger.add_change("encoding", change, state, reason)
        elif has_moved:
            dtypes = dict.fromkeys((old.scale_dtype, new.scale_dtype))
            gist = " → ".join(dtypes) if len(dtypes) > 1 else ""
            texts = encoding_text(old), encoding_text(new)
            change = change_of("scale", *tensors, *texts, encodings=pair, shift=shift, gist=gist)
            state, reason = judge_rounding(old, new) if crosses_backend else ("different", "")
            ledger.add_change("encoding", change, state, reason)
            if shift.count is None and state == "different":
                ledger.add("encoding", "hidden", *ids, _ONLY_A_SUMMARY)
        else:
            ledger.add("encoding", "equal", *ids)

    def _compare_sharing(self, old: Operand, new: Operand, link: Link) -> None:
        """Equal scales along another axis of a layer's weight give other values."""
        marks, tensors = [], []
        for operand, step, side in (
            (old, link.old, self._pairs.old),
            (new, link.new, self._pairs.new),
        ):
            trail, encoding = side.views.trail(operand), operand.encoding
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
            pair, gist = (old.encoding, new.encoding), SHARED_OTHERWISE
            change = change_of(
                "encoding", tensors[0], tensors[1], *texts, encodings=pair, gist=gist
            )
            self._ledger.add_change("encoding", change)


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


def _is_needed(held: Held, side: Side) -> bool:
    """Lowering drops a quantize along with the unneeded ops that alone read it."""
    readers = (op for op in side.graph.consumers(held.tensor.id) if op.id in side.views.needed)
    read = [operand for op in readers for operand in op.operands]
    read += [out.operand for out in side.graph.outputs if out.operand]
    return any(
        o.tensor == held.tensor.id and held.encoding in (o.encoding, *o.earlier) for o in read
    )
