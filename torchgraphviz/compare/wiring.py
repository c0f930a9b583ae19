"""Holds two linked ops against each other: what they read, their arguments and their results."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.arguments import (
    UNBOUNDED,
    Settings,
    compare_arguments,
    settings,
    without_scales,
)
from torchgraphviz.compare.order import OrderCheck
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import Link, Number, Reading, Step
from torchgraphviz.compare.symbols import Symbols
from torchgraphviz.compare.views import CannotFollow, Writes, literals
from torchgraphviz.dialects import backend_defining, work_of
from torchgraphviz.ir import Op, Operand, Tensor, element_count, is_real
from torchgraphviz.ir.dtypes import rounded_to
from torchgraphviz.ir.families import ACTIVATIONS, HAS_WEIGHTS, ONE_FUNCTION, PRODUCTS
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.text import counted, listed, shape_text
from torchgraphviz.results.difference import Aspect

REWRITTEN = "Lowering has split, fused or respelled {}, in a way that reading cannot follow."
_NOT_FOLLOWED = "The views before {} could not be followed, as their sizes or layouts are unknown."
_NO_COUNTERPART = "Some arguments of {} have no counterpart in the other form."


class Mismatch(NamedTuple):
    aspect: Aspect
    old: str
    new: str
    may_be_lowering: bool = False
    """A right lowering can bring this about, so between a program and its file it is hidden."""
    rests_on: tuple[tuple[str, str], ...] = ()
    """It is a difference only if these pairs of tensors are right."""


@dataclass
class Evidence:
    """What was found of a link, or of an output."""

    is_same_op: bool = True
    mismatches: list[Mismatch] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """The reasons why something could not be compared."""
    dropped: list[str] = field(default_factory=list)
    """The arguments that the backend ignores."""
    changed_op: Op | None = None
    """The old op whose arguments differ, if that is an activation that was fused in."""
    sources: list[tuple[str, str]] = field(default_factory=list)
    """The pairs of tensors that the two read alike."""
    consumed: list[tuple[Side, Tensor]] = field(default_factory=list)
    """The views that were followed, and the tensors that were compared as numbers."""


class WiringCheck:
    """Takes the links in graph order, since a tensor's layout follows from that of its sources.

    Where one side is a program and the other a backend's form, the program is the old side.
    """

    def __init__(self, pairs: Correspondence, layouts: dict[str, int]) -> None:
        self._pairs, self._layouts = pairs, layouts
        self._order, self.symbols = OrderCheck(pairs, layouts), Symbols(pairs)
        self.writes = Writes(pairs.old.graph), Writes(pairs.new.graph)
        self._parameters = {t.name for t in pairs.old.graph.tensors if t.role == "parameter"}

    def check_link(self, link: Link) -> Evidence:
        evidence = Evidence(_are_one_op(link))
        has_pieces = link.is_split and not self._pairs.has_backend_form
        if has_pieces:
            evidence.unknown.append("The pieces of {} were not compared one by one.")
        if has_pieces and not (link.old.is_ordered and link.new.is_ordered):
            self._compare_unordered(link, evidence)
            return evidence
        layout = self._layout_of(link)
        for reading in link.readings:
            self._compare_reading(reading, link, layout, evidence)
        if not has_pieces or work_of(link.old.op) == work_of(link.new.op):
            self._compare_arguments(link, layout, evidence)
        if self._pairs.crosses_backend:
            self._compare_results(link, evidence)
        return evidence

    def check_end(self, old: Operand, new: Operand) -> Evidence:
        """For an output, or the next value of a state."""
        evidence = Evidence()
        self._compare_operands(old, new, None, 0, evidence)
        return evidence

    def _layout_of(self, link: Link) -> int:
        """The one in which the new step reads the most operands rightly."""
        if not self._pairs.has_backend_form:
            return 0
        options = self._order.possible_layouts(link)
        operands = [pair for pair in link.operands if self._are_paired_activations(*pair)]
        try:
            if len(options) > 1 and not operands:
                raise CannotFollow
            layout = options[0]
            if len(options) > 1:
                layout = max(
                    options,
                    key=lambda option: sum(
                        self._order.is_in_order(old, new, link, option) for old, new in operands
                    ),
                )
        except CannotFollow:
            return options[0]
        self._layouts.update(dict.fromkeys(link.new.results, layout))
        return layout

    def _compare_reading(
        self, reading: Reading, link: Link, layout: int, evidence: Evidence
    ) -> None:
        pairs, (old, new) = self._pairs, reading
        if old is None or new is None:
            extra, side = (old, pairs.old) if old else (new, pairs.new)
            is_bias = extra is not None and extra.name == "bias"
            if is_bias and pairs.has_backend_form and (link.norm or _is_zeros(extra, side)):
                return
            evidence.is_same_op = False
            if not self._is_listed_itself(extra, side):
                before, after = (counted(len(step.inputs), "input") for step in link[:2])
                evidence.mismatches.append(Mismatch("inputs", before, after, True))
            return
        if _has_another_role(old.name, new.name, link):
            evidence.mismatches.append(Mismatch("inputs", f"its {old.name}", f"its {new.name}"))
        first, second = _number(old, pairs.old), _number(new, pairs.new)
        if first is not None and second is not None:
            for given, side in ((old, pairs.old), (new, pairs.new)):
                if isinstance(given, Operand):
                    source, views = side.views.trail(given)
                    evidence.consumed += [(side, tensor) for tensor in (source, *views)]
            if not _is_same_number(first, second, reading, link, pairs):
                texts = f"{old.name}={first:.9g}", f"{old.name}={second:.9g}"
                evidence.mismatches.append(Mismatch("arguments", *texts))
        elif isinstance(old, Operand) and isinstance(new, Operand):
            self._compare_operands(old, new, link, layout, evidence)
        elif not (self._is_listed_itself(old, pairs.old) or self._is_listed_itself(new, pairs.new)):
            before, after = ("a number" if isinstance(x, Number) else "a tensor" for x in reading)
            evidence.mismatches.append(Mismatch("inputs", before, after, True))

    def _compare_operands(
        self, old: Operand, new: Operand, link: Link | None, layout: int, evidence: Evidence
    ) -> None:
        pairs = self._pairs
        ids = pairs.sources(old, new)
        before, after = pairs.old.views.trail(old), pairs.new.views.trail(new)
        if ids not in pairs.tensors:
            self._note_other_source(old, new, link, evidence)
            return
        if mismatch := self._other_moment(old, new, link):
            evidence.mismatches.append(mismatch)
        is_weight = not self._are_paired_activations(old, new)
        if not pairs.has_backend_form:
            if is_weight:
                self._compare_weights_in_place(old, new, link, evidence)
            return
        name = before.source.name
        # A backend has its own layout for a weight, whose values are compared in that.
        has_own_layout = link and is_weight and (link.old.op.family in HAS_WEIGHTS or link.norm)
        try:
            if not is_weight and not self._order.is_in_order(old, new, link, layout):
                is_reshaped = before.end.shape != after.end.shape
                text = f"{name} in another order"
                evidence.mismatches.append(Mismatch("inputs", name, text, is_reshaped, (ids,)))
                return
            if (
                link
                and not has_own_layout
                and not self._order.has_equal_shapes(old, new, link, layout)
            ):
                evidence.is_same_op = False
                old_text, new_text = (
                    f"{old.name} as {shape_text(trail.end.shape)}" for trail in (before, after)
                )
                evidence.mismatches.append(Mismatch("inputs", old_text, new_text, True))
                return
        except CannotFollow:
            evidence.unknown.append(_NOT_FOLLOWED)
            return
        evidence.sources.append(ids)
        evidence.consumed += [(pairs.old, view) for view in before.views]
        evidence.consumed += [(pairs.new, view) for view in after.views]

    def _note_other_source(
        self, old: Operand, new: Operand, link: Link | None, evidence: Evidence
    ) -> None:
        pairs = self._pairs
        if self._is_listed_itself(old, pairs.old) or self._is_listed_itself(new, pairs.new):
            return
        before, after = pairs.old.views.source_of(old), pairs.new.views.source_of(new)
        first, second = pairs.old.partner.get(before.id), pairs.new.partner.get(after.id)
        texts = f"old {before.id} {before.name}", f"{after.id} {after.name}"
        # torch multiplies some matrices the other way round.
        may_be_swapped = (
            link is not None
            and link.old.op.family in PRODUCTS
            and any(
                pairs.old.views.source(operand.tensor) == second for operand in link.old.operands
            )
        )
        if first and second and not may_be_swapped and before.id not in pairs.old.views.overwritten:
            rests_on = (before.id, first), (second, after.id)
            evidence.mismatches.append(Mismatch("inputs", *texts, rests_on=rests_on))
        else:
            evidence.mismatches.append(Mismatch("inputs", *texts, True))

    def _is_listed_itself(self, given: Operand | Number | None, side: Side) -> bool:
        """Reading what was added, or no longer what was removed, is no further change."""
        if not isinstance(given, Operand) or self._pairs.crosses_backend:
            return False
        source = side.views.source_of(given)
        return source.id not in side.partner and source.op_id not in side.link

    def _other_moment(self, old: Operand, new: Operand, link: Link | None) -> Mismatch | None:
        """A tensor is the same one before and after a write, so only the order tells them apart."""
        pairs = self._pairs
        ops = (link.old.op, link.new.op) if link else (None, None)
        if not pairs.has_backend_form:
            counts = self.writes[0].before(ops[0], old), self.writes[1].before(ops[1], new)
        elif link and pairs.old.views.source_of(old).role == "state":
            counts = (
                pairs.old.views.writes_before(link.old.op, old),
                pairs.new.views.writes_before(link.new.op, new),
            )
        else:
            return None
        name = pairs.old.views.source_of(old).name
        before, after = (f"{name} after {counted(count, 'write')}" for count in counts)
        return None if before == after else Mismatch("inputs", before, after)

    def _compare_weights_in_place(
        self, old: Operand, new: Operand, link: Link | None, evidence: Evidence
    ) -> None:
        """Between two programs, an op may read another weight, or one transposed or rounded."""
        before, after = self._pairs.old.views.trail(old), self._pairs.new.views.trail(new)
        first, second = before.source, after.source
        is_named = first.role == second.role == "parameter" and second.name in self._parameters
        if (
            link
            and link.old.op.module == link.new.op.module
            and is_named
            and first.name != second.name
        ):
            evidence.mismatches.append(Mismatch("inputs", first.name, second.name))
        if first.dtype == second.dtype and before.narrowings != after.narrowings:
            old_text, new_text = (
                " as ".join([first.name, *trail.narrowings]) for trail in (before, after)
            )
            evidence.mismatches.append(Mismatch("inputs", old_text, new_text))
        is_respelled = link is not None and link.old.op.kind != link.new.op.kind
        is_whole = link is None or work_of(link.old.op) == work_of(link.new.op)
        if not (old.through or new.through or is_respelled) or first.shape != second.shape:
            return
        try:
            if is_whole and not self._order.is_in_order(old, new, link, 0):
                mismatch = Mismatch("inputs", first.name, f"{second.name} in another order")
                evidence.mismatches.append(mismatch)
            elif link and not is_respelled and before.end.shape != after.end.shape:
                old_text, new_text = (
                    f"{first.name} as {shape_text(each.end.shape)}" for each in (before, after)
                )
                evidence.mismatches.append(Mismatch("inputs", old_text, new_text))
        except CannotFollow:
            evidence.unknown.append(_NOT_FOLLOWED)

    def _compare_unordered(self, link: Link, evidence: Evidence) -> None:
        """The pieces of an op read their tensors in an order of their own."""
        pairs = self._pairs
        old_ids = [operand.tensor for operand in link.old.operands]
        new_ids = [operand.tensor for operand in link.new.operands]
        partners = {pairs.old.partner.get(id) for id in old_ids}
        is_all_paired = None not in partners and all(id in pairs.new.partner for id in new_ids)
        if old_ids and new_ids and is_all_paired and partners != set(new_ids):
            before = ", ".join(pairs.old.graph.tensor[id].name for id in old_ids)
            after = ", ".join(pairs.new.graph.tensor[id].name for id in new_ids)
            evidence.mismatches.append(Mismatch("inputs", before, after))

    def _compare_arguments(self, link: Link, layout: int, evidence: Evidence) -> None:
        pairs, old, new = self._pairs, link.old.op, link.new.op
        before, after = settings(old, pairs.old.graph), settings(new, pairs.new.graph, layout)
        if link.norm is old:
            # A norm that became a layer is compared by its values.
            before, after = {}, {name: value for name, value in after.items() if name == "bounds"}
        if pairs.has_backend_form and link.old.family != "clamp":
            self._add_fused_bounds(link, before, after, evidence)
        old_sizes = self.symbols.computed_arguments(old, pairs.old)
        new_sizes = self.symbols.computed_arguments(new, pairs.new)
        if not pairs.crosses_backend:
            before, after = before | old_sizes, after | new_sizes
        elif old_sizes or new_sizes:
            evidence.unknown.append("Some arguments of {} are computed as they run.")
        is_exact = not pairs.crosses_backend and old.spec.is_kernel == new.spec.is_kernel
        adds_an_axis = _rank(link.old, pairs.old) != _rank(link.new, pairs.new)
        found = compare_arguments(old, new, before, after, adds_an_axis, is_exact)
        if old.spec.is_kernel and old.target == new.target and not found.changed and not layout:
            # A row does not translate all that a kernel takes.
            before, after = literals(without_scales(old)), literals(without_scales(new))
            found = compare_arguments(old, new, before, after, False, True)
        if found.changed:
            evidence.mismatches.append(Mismatch("arguments", *found.texts(found.changed)))
            evidence.changed_op = link.old.ops[-1] if found.changed == ["bounds"] else None
        if found.unmatched and old.target == new.target:
            evidence.unknown.append(f"The {listed(found.unmatched)} of {{}} cannot be read.")
        elif found.unmatched:
            evidence.unknown.append(_NO_COUNTERPART)
            if is_exact and old.kind == new.kind and not link.is_split:
                # Two overloads of one op, whose defaults we do not know.
                evidence.mismatches.append(Mismatch("op", *found.texts(found.unmatched)))
        evidence.dropped += found.dropped

    def _add_fused_bounds(
        self, link: Link, before: Settings, after: Settings, evidence: Evidence
    ) -> None:
        """A backend's op states the bounds of the activations that were fused into it."""
        if clamps := [op for op in link.old.ops if op.family in ACTIVATIONS]:
            lows, highs = zip(*map(result_bounds, clamps), strict=True)
            before["bounds"] = max(lows), min(highs)
        elif "bounds" in after and self._pairs.crosses_backend:
            evidence.unknown.append(REWRITTEN)
        if "bounds" in before and backend_defining(link.new.op).as_aten:
            after.setdefault("bounds", UNBOUNDED)

    def _compare_results(self, link: Link, evidence: Evidence) -> None:
        """A backend's op that gives other sizes or another dtype may be a piece of the other."""
        for old_id, new_id in zip(link.old.results, link.new.results, strict=False):
            old, new = self._pairs.old.graph.tensor[old_id], self._pairs.new.graph.tensor[new_id]
            counts = element_count(old.shape), element_count(new.shape)
            has_other_size = None not in counts and counts[0] != counts[1] and not new.is_bounded
            has_other_dtype = old.dtype != new.dtype and not (old.encodings or new.encodings)
            if has_other_size or has_other_dtype:
                evidence.unknown.append(REWRITTEN)

    def _are_paired_activations(self, old: Operand, new: Operand) -> bool:
        source = self._pairs.old.views.source_of(old)
        is_paired = self._pairs.sources(old, new) in self._pairs.tensors
        return is_paired and (not source.is_stored or source.role == "state")


def _are_one_op(link: Link) -> bool:
    old, new = link.old.op, link.new.op
    if old.kind == new.kind or link.norm is old:
        return True
    is_named_otherwise = new.spec.is_kernel or old.spec.is_kernel or old.family in ONE_FUNCTION
    return is_named_otherwise and link.old.family == link.new.family


def _has_another_role(old_name: str, new_name: str, link: Link) -> bool:
    """`clamp(min=y)` and `clamp(max=y)` have their tensors at the same positions."""
    old, new = link.old.op, link.new.op
    if old_name == new_name or link.is_split or (old.spec.operands and old.kind != new.kind):
        return False
    return old.target == new.target or old_name in new.arguments or new_name in old.arguments


def _rank(step: Step, side: Side) -> int:
    return len(side.graph.tensor[step.operands[0].tensor].shape or ()) if step.operands else 0


def _number(given: Operand | Number, side: Side) -> float | None:
    return given.value if isinstance(given, Number) else side.views.number(given)


def _is_zeros(given: Operand | Number | None, side: Side) -> bool:
    stats = side.graph.tensor[given.tensor].stats if isinstance(given, Operand) else None
    return stats is not None and stats.low == stats.high == 0


def _is_same_number(
    old: float, new: float, reading: Reading, link: Link, pairs: Correspondence
) -> bool:
    """A number that has become a tensor is rounded to the dtype that the op computes in."""
    if old == new or (math.isnan(old) and math.isnan(new)):
        return True
    if type(reading.old) is type(reading.new) and not pairs.crosses_backend:
        return False
    dtypes = set()
    for side, step in ((pairs.old, link.old), (pairs.new, link.new)):
        for id in (*step.results, *(operand.tensor for operand in step.operands)):
            tensor = side.graph.tensor[id]
            if tensor.encodings or is_real(tensor.dtype):
                # What is computed in half precision is rounded to float32 first.
                dtypes |= {"float32", "float32" if tensor.encodings else str(tensor.dtype)}
    rounded = (rounded_to(np.array([old, new], np.float32), dtype) for dtype in dtypes)
    return any(first == second for first, second in rounded)
