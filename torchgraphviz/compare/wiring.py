"""Compares what paired ops read: the same tensors, with their values in the same order."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from itertools import dropwhile, filterfalse
from typing import Any

import numpy as np

from torchgraphviz.compare.ledger import Ledger, change_of
from torchgraphviz.compare.leftovers import NOT_DESCRIBED, SPLIT_UP, is_fully_described
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import Link, Number, Reading
from torchgraphviz.compare.views import REARRANGEMENTS, CannotFollow, Views, with_channels_moved
from torchgraphviz.dialects import backend_named
from torchgraphviz.dialects.lowering import core_form, may_be_split, work_of
from torchgraphviz.ir import Array, Op, Operand, element_count, is_real
from torchgraphviz.ir.dtypes import rounded_to
from torchgraphviz.ir.families import ALONG_AXES, HAS_WEIGHTS, LAYERS, MAY_MULTIPLY
from torchgraphviz.ir.text import counted, shape_text
from torchgraphviz.ir.weights import as_rows
from torchgraphviz.results.difference import Aspect, Change

_NOT_FOLLOWED = "The views before {} could not be followed, as their sizes are not known."


class WiringCheck:
    """Takes the links in graph order, since a tensor's layout follows from that of its sources."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._pairs = ledger, ledger.pairs
        pairs = self._pairs
        self._is_reversed = pairs.crosses_backend and pairs.old.graph.is_backend_form
        program, lowered = (pairs.new, pairs.old) if self._is_reversed else (pairs.old, pairs.new)
        self._program, self._lowered = program, lowered
        self._is_described = not pairs.crosses_backend or is_fully_described(lowered)
        self._overwritten = program.views.overwritten if pairs.crosses_backend else {}
        self._parameters = {t.name for t in pairs.old.graph.tensors if t.role == "parameter"}
        self._answers: dict[Hashable, bool] = {}

    def compare_link(self, link: Link) -> int:
        """Returns how the new step has moved the channels, as `with_channels_moved` takes it."""
        old, new = link.old.op, link.new.op
        facts: list[tuple[Aspect, str, str]] = []
        for reading in link.readings:
            facts += self._compare_reading(reading, link)
        if not self._pairs.has_backend_form:
            if len(link.old.inputs) != len(link.new.inputs) or link.is_split:
                facts = [fact for fact in facts if fact[0] == "arguments"]
                facts += self._compare_unordered(link)
            facts += self._compare_weights_in_place(link)
        moved, misread = self._layout_of(link.reversed() if self._is_reversed else link, old, new)
        facts += [("inputs", name, f"{name} in another order") for name in misread]
        if self._pairs.has_backend_form and not misread:
            facts += self._compare_shapes(link.reversed() if self._is_reversed else link, moved)
        for aspect, before, after in facts:
            if aspect == "inputs" and (reason := self._excuse(link)):
                self._ledger.add("op", "hidden", old.id, new.id, reason)
            else:
                self._ledger.add_change(
                    "op", change_of(aspect, old, new, before, after, gist=new.title)
                )
        return -moved if self._is_reversed else moved

    def compare_end(self, name: str, old: Operand, new: Operand) -> None:
        """For an output, or the next value of a state."""
        ledger, pairs = self._ledger, self._pairs
        tensors = pairs.old.graph.tensor[old.tensor], pairs.new.graph.tensor[new.tensor]
        texts = self._other_source(
            old, new, lambda why: ledger.add("output", "hidden", name, name, why)
        )
        if not texts and pairs.has_backend_form and self._are_paired_activations(old, new):
            ours, theirs = (new, old) if self._is_reversed else (old, new)
            try:
                shapes = [
                    side.views.shape(tensor) or (1,)
                    for side, tensor in zip((pairs.old, pairs.new), tensors, strict=True)
                ]
                is_static = (
                    element_count(tensors[0].shape) is not None
                    and element_count(tensors[1].shape) is not None
                )
                if not self._is_in_order(Reading(ours, theirs), None, 0):
                    texts = tensors[0].name, f"{tensors[0].name} in another order"
                elif shapes[0] != shapes[1] and is_static and not (old.through or new.through):
                    texts = shape_text(shapes[0]), shape_text(shapes[1])
            except CannotFollow:
                ledger.add("output", "hidden", name, name, _NOT_FOLLOWED)
        if texts and not self._is_described:
            ledger.add("output", "hidden", name, name, NOT_DESCRIBED)
        elif texts:
            change = Change("tensor", "inputs", name, "", old.tensor, new.tensor, *texts)
            ledger.add("output", "different", name, name, change=change)

    def _excuse(self, link: Link) -> str:
        """Why other wiring than the program's proves nothing here, if it does not."""
        if not self._is_described:
            return NOT_DESCRIBED
        whole = (link.new if self._is_reversed else link.old).op
        is_doubtful = whole.kind == "matmul" and may_be_split(whole, self._program.graph)
        return SPLIT_UP if self._pairs.crosses_backend and is_doubtful else ""

    def _compare_reading(self, reading: Reading, link: Link) -> Iterator[tuple[Aspect, str, str]]:
        pairs, (old, new, _) = self._pairs, reading
        if old is None or new is None:
            extra, side = (old, pairs.old) if old else (new, pairs.new)
            is_bias = extra is not None and extra.name == "bias"
            if pairs.has_backend_form and not (is_bias and (link.norm or _is_zeros(extra, side))):
                before, after = (counted(len(step.inputs), "input") for step in link[:2])
                yield "inputs", before, after
            return
        numbers = [
            each.value if isinstance(each, Number) else side.views.number(each)
            for each, side in ((old, pairs.old), (new, pairs.new))
        ]
        if isinstance(old, Operand) and isinstance(new, Operand):
            ids = link.old.op.id, link.new.op.id
            texts = self._other_source(
                old, new, lambda why: self._ledger.add("op", "hidden", *ids, why)
            )
            if (
                not texts
                and pairs.old.graph.tensor[pairs.old.views.source(old.tensor)].role == "state"
            ):
                texts = self._other_moment(old, new, link)
            if numbers[0] is None or numbers[1] is None:
                if texts:
                    yield "inputs", texts[0], texts[1]
                return
        if numbers[0] is not None and numbers[1] is not None:
            if not _is_same_number(numbers[0], numbers[1], link, pairs):
                name = old.name
                yield "arguments", f"{name}={numbers[0]:.9g}", f"{name}={numbers[1]:.9g}"
        elif pairs.has_backend_form:
            tensor = next(
                s.graph.tensor[s.views.source(x.tensor)]
                for x, s in ((old, pairs.old), (new, pairs.new))
                if isinstance(x, Operand)
            )
            if tensor.is_static:
                self._ledger.add("op", "hidden", link.old.op.id, link.new.op.id, SPLIT_UP)
            else:
                before, after = (
                    "a number" if isinstance(x, Number) else tensor.name for x in (old, new)
                )
                yield "inputs", before, after

    def _other_source(
        self, old: Operand, new: Operand, hide: Callable[[str], None]
    ) -> tuple[str, str] | None:
        """Their names, if the two are not each other's partners and no unpaired op says why."""
        pairs = self._pairs
        before = pairs.old.graph.tensor[pairs.old.views.source(old.tensor)]
        after = pairs.new.graph.tensor[pairs.new.views.source(new.tensor)]
        if (before.id, after.id) in pairs.tensors:
            return None
        for side, tensor in ((pairs.old, before), (pairs.new, after)):
            if side is self._program and tensor.id in self._overwritten:
                hide(SPLIT_UP)
                return None
            if tensor.id in side.partner:
                continue
            # Reading the result of an added op, or no longer that of a removed one, is no news.
            is_unpaired = side.graph.producer(tensor.id) and tensor.op_id not in side.link
            if is_unpaired or not pairs.has_backend_form:
                return None
        return f"old {before.id} {before.name}", f"{after.id} {after.name}"

    def _other_moment(self, old: Operand, new: Operand, link: Link) -> tuple[str, str] | None:
        """A cache is one tensor before and after its update, so only the order tells them apart."""
        before = self._pairs.old.views.writes_before(link.old.op, old)
        after = self._pairs.new.views.writes_before(link.new.op, new)
        if before == after or not self._pairs.has_backend_form:
            return None
        first, second = (f"its {old.name} after {counted(n, 'update')}" for n in (before, after))
        return first, second

    def _compare_unordered(self, link: Link) -> Iterator[tuple[Aspect, str, str]]:
        """An operand that is itself new or gone has been reported already."""
        pairs = self._pairs
        old_ids, new_ids = (
            [operand.tensor for operand in step.operands] for step in (link.old, link.new)
        )
        sides = (old_ids, pairs.old), (new_ids, pairs.new)
        if not (old_ids and new_ids) or any(id not in s.partner for ids, s in sides for id in ids):
            return
        paired = [(old, new) for old in old_ids for new in new_ids if (old, new) in pairs.tensors]
        is_alike = {a for a, _ in paired} == set(old_ids) and {b for _, b in paired} == set(new_ids)
        if not is_alike or (link.old.op.target == link.new.op.target and not link.is_split):
            before, after = (", ".join(s.graph.tensor[id].name for id in ids) for ids, s in sides)
            yield "inputs", before, after

    def _compare_weights_in_place(self, link: Link) -> Iterator[tuple[Aspect, str, str]]:
        """Between two programs: an op reads another of the model's weights, or one transposed."""
        for old, new in link.operands:
            before, after = (
                self._pairs.old.graph.tensor[old.tensor],
                self._pairs.new.graph.tensor[new.tensor],
            )
            if (before.id, after.id) not in self._pairs.tensors or not (
                before.is_stored and after.is_stored
            ):
                continue
            is_named = (
                before.role == after.role == "parameter"
                and link.old.op.module == link.new.op.module
            )
            if is_named and after.name != before.name and after.name in self._parameters:
                yield "inputs", before.name, after.name
            is_rearranged = old.through or new.through or link.old.op.kind != link.new.op.kind
            is_whole = (
                work_of(link.old.op) == work_of(link.new.op)
                and len(link.old.ops) + len(link.new.ops) < 8
            )
            if is_rearranged and is_whole and before.shape == after.shape:
                with contextlib.suppress(CannotFollow):
                    if not self._is_in_order(Reading(old, new), link, 0):
                        yield "inputs", before.name, f"{after.name} in another order"

    def _layout_of(self, link: Link, old: Op, new: Op) -> tuple[int, list[str]]:
        """How the backend's step has moved the channels, and the tensors that it misreads so."""
        if not self._pairs.has_backend_form:
            return 0, []
        readings = [
            reading
            for reading in link.readings
            if isinstance(reading.old, Operand) and isinstance(reading.new, Operand)
            if self._are_paired_activations(*(reading[1::-1] if self._is_reversed else reading[:2]))
        ]
        outcomes: list[tuple[int, list[str]]] = []
        try:
            for moved in self._possible_layouts(link):
                wrong = [r.old for r in readings if not self._is_in_order(r, link, moved)]
                names = [
                    self._program.graph.tensor[o.tensor].name
                    for o in wrong
                    if isinstance(o, Operand)
                ]
                outcomes.append((moved, names))
                if not names:
                    break
        except CannotFollow:
            self._ledger.add("op", "hidden", old.id, new.id, _NOT_FOLLOWED)
        moved, names = min(outcomes, key=lambda each: len(each[1]), default=(0, []))
        self._ledger.channels_moved |= dict.fromkeys(link.new.results, moved)
        return moved, names

    def _compare_shapes(self, link: Link, moved: int) -> Iterator[tuple[Aspect, str, str]]:
        """Equal values in one order may still be other rows or images, or broadcast otherwise."""
        op, ours, theirs = link.old.op, self._program.views, self._lowered.views
        works_along_axes = op.family in ALONG_AXES or not {"dim", "dims"}.isdisjoint(op.arguments)
        broadcasts = len(link.old.operands) > 1 and op.family not in MAY_MULTIPLY | LAYERS
        if link.is_decomposed and op.family != "masked_fill":
            return
        for old, new in link.operands if works_along_axes or broadcasts else ():
            trails = ours.trail(old), theirs.trail(new)
            if trails[0].source.is_static and (op.family in HAS_WEIGHTS or link.norm):
                continue  # A backend has its own layout for a weight, and its values are compared.
            with contextlib.suppress(CannotFollow):
                wanted, given = (
                    views.shape((trail.source, *trail.views)[-1])
                    for views, trail in zip((ours, theirs), trails, strict=True)
                )
                wanted = with_channels_moved(np.broadcast_to(0, wanted), moved).shape
                # A backend adds an axis to run a 1-D op as a 2-D one.
                drop = filterfalse if len(wanted) != len(given) and works_along_axes else dropwhile
                sizes = [list(drop(lambda size: size == 1, shape)) for shape in (wanted, given)]
                if sizes[0] != sizes[1] and math.prod(wanted) == math.prod(given):
                    texts = [f"{old.name} as {shape_text(shape)}" for shape in (wanted, given)]
                    yield (
                        ("inputs", texts[1], texts[0])
                        if self._is_reversed
                        else ("inputs", texts[0], texts[1])
                    )

    def _possible_layouts(self, link: Link) -> list[int]:
        ours, theirs = link.old.op, link.new.op
        if not (ours.spec.is_kernel or theirs.spec.is_kernel) or not (
            link.old.results and link.new.results
        ):
            return [0]
        shapes = [
            side.graph.tensor[step.results[0]].shape or ()
            for side, step in ((self._program, link.old), (self._lowered, link.new))
        ]
        first = (
            self._program.graph.tensor[link.old.operands[0].tensor].shape
            if link.old.operands
            else ()
        )
        rank = max(len(shapes[0]), len(first or ()))
        needs = [
            op.spec.is_kernel
            and op.family in backend_named(op.target.partition(".")[0]).channels_last
            for op in (ours, theirs)
        ]
        if needs[0] or needs[1]:
            return [rank * (needs[1] - needs[0])]
        options = [0, rank, -rank] if ours.spec.is_kernel else [0, rank]
        if rank < 3:
            return [0]
        # Where a tensor has one channel, only the shape shows which layout is meant.
        is_moved = (
            shapes[0] != shapes[1]
            and shapes[1][-1:] == shapes[0][1:2]
            and len(shapes[1]) == 4 == len(shapes[0])
        )
        return options[::-1] if is_moved and not ours.spec.is_kernel else options

    def _are_paired_activations(self, old: Any, new: Any) -> bool:
        ids = self._pairs.old.views.source(old.tensor), self._pairs.new.views.source(new.tensor)
        source = self._pairs.old.graph.tensor[ids[0]]
        return ids in self._pairs.tensors and (not source.is_stored or source.role == "state")

    def _is_in_order(self, reading: Reading, link: Link | None, moved: int) -> bool:
        """`reading` and `link` have the program as their old side."""
        ours, theirs = self._program.views, self._lowered.views
        assert isinstance(reading.old, Operand) and isinstance(reading.new, Operand)
        old, new = ours.trail(reading.old), theirs.trail(reading.new)
        moved_before = self._ledger.channels_moved.get(new.source.id, 0)
        moves = ours.moves(old), theirs.moves(new)
        is_weight = (
            link is not None
            and reading.old == link.old.op.operand("weight")
            and link.old.op.family in LAYERS
        )
        layouts = (
            link and is_weight and (link.old.op.spec.weight_layout, link.new.op.spec.weight_layout)
        )
        is_plain = not reading.rearranged and (not layouts or layouts[0] == layouts[1])
        shapes = tuple(
            (trail.views[-1] if trail.views else trail.source).shape for trail in (old, new)
        )
        if (
            is_plain
            and moved == moved_before
            and moves == ((), ())
            and (not moved or shapes[0] == old.source.shape)
        ):
            return True
        # Each block of a model asks the same again.
        result = link and link.old.results and self._program.graph.tensor[link.old.results[0]].shape
        before_views = tuple(
            tuple(v.shape for v in (trail.source, *trail.views)) for trail in (old, new)
        )
        key = (
            moves,
            before_views,
            moved,
            moved_before,
            reading.rearranged,
            layouts,
            result,
            link and link.old.family,
        )
        if key not in self._answers:
            if (
                ours.count(old.source.id) != theirs.count(new.source.id)
                or ours.count(old.source.id) is None
            ):
                raise CannotFollow
            shape = ours.shape(old.source)
            numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
            wanted = ours.followed(numbers, old)
            given = theirs.followed(with_channels_moved(numbers, moved_before), new)
            wanted, given = aligned_for(wanted, given, reading, link, ours, moved)
            self._answers[key] = np.array_equal(wanted, given)
        return self._answers[key]


def aligned_for(
    wanted: Array, given: Array, reading: Reading, link: Link | None, views: Views, moved: int
) -> tuple[Array, Array]:
    """The program's and the backend's operand in one order, whatever layouts their ops take."""
    if link is not None:
        whole = link.old.op
        result = views.shape(views.graph.tensor[link.old.results[0]]) if link.old.results else ()
        for name in reading.rearranged:
            dim = core_form(whole).arguments.get("dim")
            wanted = REARRANGEMENTS[name](wanted, result, dim if isinstance(dim, int) else -1)
        is_weight = whole.family in LAYERS and reading.old == whole.operand("weight")
        is_product = whole.family in ("matmul", "linear") or whole.family == "attention"
        # A batched product takes a copy of a shared operand for each item of the batch.
        is_shared = is_product and 0 < wanted.size < given.size and wanted.ndim >= 2
        is_rows = is_weight and not link.is_decomposed
        if is_shared and not (is_rows and wanted.ndim == 2):
            with contextlib.suppress(ValueError):
                wanted = np.broadcast_to(wanted, (*result[:-2], *wanted.shape[-2:]))
        if is_rows:
            wanted, given = as_rows(wanted, whole), as_rows(given, link.new.op)
            if is_shared and not given.size % wanted.size:
                wanted = np.tile(wanted, given.size // wanted.size)
        elif whole.family == "prelu" and wanted.ndim == 1:
            return wanted, given.ravel()
        else:
            wanted = with_channels_moved(wanted, moved)
    return (wanted.reshape(given.shape) if wanted.size == given.size else wanted), given


def _is_zeros(given: Operand | Number | None, side: Side) -> bool:
    stats = side.graph.tensor[given.tensor].stats if isinstance(given, Operand) else None
    return stats is not None and stats.low == stats.high == 0


def _is_same_number(old: float, new: float, link: Link, pairs: Correspondence) -> bool:
    """A number that has become a tensor is rounded to the dtype that the op computes in."""
    steps = (pairs.old, link.old), (pairs.new, link.new)
    tensors = [
        side.graph.tensor[id]
        for side, step in steps
        for id in (*step.results, *(o.tensor for o in step.operands))
    ]
    dtypes = ["float32" if tensor.encodings else tensor.dtype for tensor in tensors]
    if old == new or (math.isnan(old) and math.isnan(new)):
        return True
    # Integers are exact. What is computed in half precision is rounded to float32 first.
    roundings = {dtype for dtype in dtypes if dtype and is_real(dtype)}
    for dtype in roundings | {"float32"} if roundings else ():
        first, second = rounded_to(np.array([old, new], np.float32), dtype)
        if first == second:
            return True
    return False
