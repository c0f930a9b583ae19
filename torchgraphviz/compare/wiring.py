"""Holds two linked ops against each other: what they read, their arguments and their results."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from torchgraphviz.compare.arguments import (
    UNBOUNDED,
    Settings,
    are_named_alike,
    compare_arguments,
    settings,
    without_scales,
)
from torchgraphviz.compare.change import Aspect
from torchgraphviz.compare.order import OrderCheck
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import Link, Number, Reading, Step, number_of
from torchgraphviz.compare.symbols import Symbols
from torchgraphviz.compare.views import CannotFollow, Trail, is_fixed, literals
from torchgraphviz.compare.writes import Writes
from torchgraphviz.dialects import backend_defining, work_of
from torchgraphviz.ir import Op, Operand, Tensor, element_count, is_real
from torchgraphviz.ir.dtypes import rounded_to
from torchgraphviz.ir.families import ACTIVATIONS, HAS_WEIGHTS, ONE_FUNCTION, PRODUCTS
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.text import counted, listed, shape_text

REWRITTEN = "Lowering has split, fused or respelled {}, in a way that reading cannot follow."
COMPUTED = "Some arguments of {} are computed as they run."
_NOT_FOLLOWED = "The views before {} could not be followed, as their sizes or layouts are unknown."
_NO_COUNTERPART = "Some arguments of {} have no counterpart in the other form."


class Mismatch(NamedTuple):
    aspect: Aspect
    old: str
    new: str
    may_be_lowering: bool
    """A right lowering can bring this about, so between a program and its file it is hidden."""
    rests_on: Collection[tuple[str, str]]
    """It is a difference only if these pairs of tensors are right."""


class LinkEvidence(Struct):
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

    def add(
        self,
        aspect: Aspect,
        old: str,
        new: str,
        may_be_lowering: bool = False,
        rests_on: Collection[tuple[str, str]] = (),
    ) -> None:
        self.mismatches.append(Mismatch(aspect, old, new, may_be_lowering, rests_on))


class WiringCheck:
    """Takes the links in graph order, since a tensor's layout follows from that of its sources.

    Where one side is a program and the other a backend's form, the program is the old side.
    """

    def __init__(self, pairs: Correspondence, layouts: dict[str, int]) -> None:
        self._pairs = pairs
        self._order = OrderCheck(pairs, layouts)
        self.symbols = Symbols(pairs)
        self.writes = Writes(pairs.old.views), Writes(pairs.new.views)
        self._parameters = {
            tensor.name for tensor in pairs.old.graph.tensors if tensor.role == "parameter"
        }

    def check_link(self, link: Link) -> LinkEvidence:
        evidence = LinkEvidence(_are_one_op(link))
        has_pieces = link.is_split and not self._pairs.has_backend_form
        if has_pieces:
            evidence.unknown.append("The pieces of {} were not compared one by one.")
        layout = self._order.layout_of_step(link) if self._pairs.has_backend_form else 0
        for reading in link.readings:
            self._compare_reading(reading, link, layout, evidence)
        has_one_worker = link.old.is_ordered and link.new.is_ordered
        if not has_pieces or (has_one_worker and work_of(link.old.op) == work_of(link.new.op)):
            self._compare_arguments(link, layout, evidence)
        if self._pairs.crosses_backend and _has_other_results(link, self._pairs):
            evidence.unknown.append(REWRITTEN)
        return evidence

    def check_end(self, old: Operand, new: Operand) -> LinkEvidence:
        """Holds two outputs against each other, or two next values of a state."""
        evidence = LinkEvidence()
        self._compare_operands(old, new, None, 0, evidence)
        return evidence

    def _compare_reading(
        self, reading: Reading, link: Link, layout: int, evidence: LinkEvidence
    ) -> None:
        pairs, (old, new) = self._pairs, reading
        if old is None or new is None:
            extra, side = (old, pairs.old) if old else (new, pairs.new)
            is_bias = extra is not None and extra.name == "bias"
            if is_bias and pairs.has_backend_form and (link.norm or _is_zeros(extra, side)):
                return
            evidence.is_same_op = False
            if not self._is_listed_itself(reading):
                counts = len(link.old.inputs), len(link.new.inputs)
                evidence.add("inputs", counted(counts[0], "input"), counted(counts[1], "input"))
            return
        if _has_another_role(old.name, new.name, link):
            evidence.add("inputs", f"its {old.name}", f"its {new.name}")
        first, second = number_of(old, pairs.old.views), number_of(new, pairs.new.views)
        if first is not None and second is not None:
            for given, side in ((old, pairs.old), (new, pairs.new)):
                if isinstance(given, Operand):
                    source, views = side.views.trail(given)
                    evidence.consumed += [(side, tensor) for tensor in (source, *views)]
            if not _is_same_number(first, second, reading, link, pairs):
                evidence.add("arguments", f"{old.name}={first:.9g}", f"{old.name}={second:.9g}")
        elif isinstance(old, Operand) and isinstance(new, Operand):
            self._compare_operands(old, new, link, layout, evidence)
        elif not self._is_listed_itself(reading):
            before, after = ("a number" if isinstance(x, Number) else "a tensor" for x in reading)
            evidence.add("inputs", before, after, may_be_lowering=True)

    def _compare_operands(
        self, old: Operand, new: Operand, link: Link | None, layout: int, evidence: LinkEvidence
    ) -> None:
        pairs = self._pairs
        if (ids := pairs.sources(old, new)) not in pairs.tensors:
            self._note_other_source(old, new, link, evidence)
            return
        before, after = pairs.old.views.trail(old), pairs.new.views.trail(new)
        name = before.source.name
        op = link.old.op if link else None
        counterpart = link.new.op if link else None
        writes = self.writes[0].before(op, old), self.writes[1].before(counterpart, new)
        if writes[0] != writes[1]:
            first, second = (f"{name} after {counted(count, 'update')}" for count in writes)
            evidence.add("inputs", first, second)
        if pairs.has_backend_form:
            # A backend has its own layout for a weight, whose values are compared in that.
            checks_order = not is_fixed(before.source)
            has_own_shape = bool(link and (link.old.op.family in HAS_WEIGHTS or link.norm))
            checks_shape = checks_order or not has_own_shape
        else:
            # Between programs, only the views of a weight are no ops of their own.
            self._compare_weights(before, after, link, evidence)
            is_respelled = link is not None and link.old.op.kind != link.new.op.kind
            is_whole = link is None or work_of(link.old.op) == work_of(link.new.op)
            is_comparable = is_whole and before.source.shape == after.source.shape
            has_views = bool(before.views or after.views)
            checks_order = is_comparable and is_fixed(before.source) and (has_views or is_respelled)
            checks_shape = checks_order and not is_respelled
        try:
            if checks_order and not self._order.is_in_order(old, new, link, layout):
                is_reshaped = self._order.is_reshaped(before, after, layout)
                evidence.add("inputs", name, f"{name} in another order", is_reshaped, [ids])
            elif link and checks_shape and not self._order.has_equal_shapes(old, new, link, layout):
                evidence.is_same_op = False
                shapes = shape_text(before.end.shape), shape_text(after.end.shape)
                evidence.add("inputs", f"{name} as {shapes[0]}", f"{name} as {shapes[1]}")
            else:
                evidence.sources.append(ids)
                evidence.consumed += [(pairs.old, view) for view in before.views]
                evidence.consumed += [(pairs.new, view) for view in after.views]
        except CannotFollow:
            evidence.unknown.append(_NOT_FOLLOWED)

    def _note_other_source(
        self, old: Operand, new: Operand, link: Link | None, evidence: LinkEvidence
    ) -> None:
        pairs, views = self._pairs, self._pairs.old.views
        if self._is_listed_itself(Reading(old, new)):
            return
        before = views.source_of(old)
        after = pairs.new.views.source_of(new)
        first, second = pairs.old.partner.get(before.id, ""), pairs.new.partner.get(after.id, "")
        may_be_lowering = not (first and second) or before.id in views.overwritten
        if link and link.old.op.family in PRODUCTS:
            # torch multiplies some matrices the other way round.
            may_be_lowering |= any(
                views.source(operand.tensor) == second for operand in link.old.operands
            )
        texts = f"old {before.id} {before.name}", f"{after.id} {after.name}"
        evidence.add("inputs", *texts, may_be_lowering, [(before.id, first), (second, after.id)])

    def _is_listed_itself(self, reading: Reading) -> bool:
        """Reading what was added, or no longer what was removed, is no further change."""
        for given, side in zip(reading, (self._pairs.old, self._pairs.new), strict=True):
            if isinstance(given, Operand) and not self._pairs.crosses_backend:
                source = side.views.source_of(given)
                if source.id not in side.partner and source.op_id not in side.link:
                    return True
        return False

    def _compare_weights(
        self, before: Trail, after: Trail, link: Link | None, evidence: LinkEvidence
    ) -> None:
        """Between two programs, an op may read another of the weights, or round its own."""
        first, second = before.source, after.source
        is_in_place = link is not None and link.old.op.module == link.new.op.module
        is_renamed = first.role == second.role == "parameter" and first.name != second.name
        if is_in_place and is_renamed and second.name in self._parameters:
            evidence.add("inputs", first.name, second.name)
        if first.dtype == second.dtype and before.narrowings != after.narrowings:
            old_text = " as ".join([first.name, *before.narrowings])
            evidence.add("inputs", old_text, " as ".join([first.name, *after.narrowings]))

    def _compare_arguments(self, link: Link, layout: int, evidence: LinkEvidence) -> None:
        pairs = self._pairs
        old = link.old.op
        new = link.new.op
        before = settings(old, pairs.old.graph)
        after = settings(new, pairs.new.graph, layout)
        if link.norm is old:
            # A norm that became a layer is compared by its values.
            before = {}
            after = {name: value for name, value in after.items() if name == "bounds"}
        if pairs.has_backend_form and link.old.family != "clamp":
            self._add_fused_bounds(link, before, after, evidence)
        old_sizes = self.symbols.computed_arguments(old, pairs.old)
        new_sizes = self.symbols.computed_arguments(new, pairs.new)
        if not pairs.crosses_backend:
            before, after = before | old_sizes, after | new_sizes
        elif old_sizes or new_sizes:
            evidence.unknown.append(COMPUTED)
        is_exact = not pairs.crosses_backend and old.spec.is_kernel == new.spec.is_kernel
        adds_an_axis = _rank(link.old, pairs.old) != _rank(link.new, pairs.new)
        found = compare_arguments(old, new, before, after, adds_an_axis, is_exact)
        if old.spec.is_kernel and old.target == new.target and not found.changed and not layout:
            # A row does not translate all that a kernel takes.
            before, after = literals(without_scales(old)), literals(without_scales(new))
            found = compare_arguments(old, new, before, after, False, True)
        if found.changed:
            evidence.add("arguments", *found.texts(found.changed))
            evidence.changed_op = link.old.ops[-1] if found.changed == ["bounds"] else None
        if found.unmatched and old.target == new.target:
            evidence.unknown.append(f"The {listed(found.unmatched)} of {{}} cannot be read.")
        elif found.unmatched:
            evidence.unknown.append(_NO_COUNTERPART)
            if is_exact and old.kind == new.kind and not link.is_split:
                # These are two overloads of one op, whose defaults we do not know.
                evidence.add("op", *found.texts(found.unmatched))
        evidence.dropped += found.dropped

    def _add_fused_bounds(
        self, link: Link, before: Settings, after: Settings, evidence: LinkEvidence
    ) -> None:
        """A backend's op states the bounds of the activations that were fused into it."""
        if clamps := [op for op in link.old.ops if op.family in ACTIVATIONS]:
            lows, highs = zip(*map(result_bounds, clamps), strict=True)
            before["bounds"] = max(lows), min(highs)
        elif "bounds" in after and self._pairs.crosses_backend:
            evidence.unknown.append(REWRITTEN)
        if "bounds" in before and backend_defining(link.new.op).as_aten:
            after.setdefault("bounds", UNBOUNDED)


def _has_other_results(link: Link, pairs: Correspondence) -> bool:
    """A backend's op that gives other sizes or another dtype may be a piece of the program's."""
    for old_id, new_id in zip(link.old.results, link.new.results, strict=False):
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        counts = element_count(old.shape), element_count(new.shape)
        if None not in counts and counts[0] != counts[1] and not new.is_bounded:
            return True
        if old.dtype != new.dtype and not (old.encodings or new.encodings):
            return True
    return False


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
    is_one_target = old.target == new.target and are_named_alike(old, new)
    return is_one_target or old_name in new.arguments or new_name in old.arguments


def _rank(step: Step, side: Side) -> int:
    return len(side.graph.tensor[step.operands[0].tensor].shape or ()) if step.operands else 0


def _is_zeros(given: Operand | Number | None, side: Side) -> bool:
    stats = side.graph.tensor[given.tensor].stats if isinstance(given, Operand) else None
    return stats is not None and stats.low == stats.high == 0


def _is_same_number(
    old: float, new: float, reading: Reading, link: Link, pairs: Correspondence
) -> bool:
    """A number that has become a tensor is rounded to the dtype that the op computes in."""
    if type(reading.old) is type(reading.new) and not pairs.crosses_backend:
        return old == new != 0 or repr(float(old)) == repr(float(new))  # Zero has a sign.
    if old == new or (math.isnan(old) and math.isnan(new)):
        return True
    dtypes = set()
    for side, step in ((pairs.old, link.old), (pairs.new, link.new)):
        for id in (*step.results, *(operand.tensor for operand in step.operands)):
            tensor = side.graph.tensor[id]
            if tensor.encodings or is_real(tensor.dtype):
                # What is computed in half precision is rounded to float32 first.
                dtypes |= {"float32", "float32" if tensor.encodings else str(tensor.dtype)}
    rounded = (rounded_to(np.array([old, new], np.float32), dtype) for dtype in dtypes)
    return any(first == second for first, second in rounded)
