"""Compares every stored value.

A backend may permute and pad a weight, quantize a bias, or fold a batch norm into a layer. The same
is done here to the program's values, and then every element must agree. A quantized value stands
for all that would round to it, so two encodings of one weight agree, and two weights do not.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from torchgraphviz.compare.ledger import Case, Ledger, Noteworthy, Reason, State, change_of
from torchgraphviz.compare.order import aligned
from torchgraphviz.compare.scale_shift import ScaleShift
from torchgraphviz.compare.steps import Link, grouped
from torchgraphviz.compare.trust import link_key
from torchgraphviz.compare.views import CannotFollow
from torchgraphviz.compare.wiring import REWRITTEN
from torchgraphviz.dialects import backend_named, backend_running
from torchgraphviz.ir import (
    Array,
    Encoding,
    Graph,
    Op,
    Operand,
    Tensor,
    element_count,
    is_real,
    widened,
)
from torchgraphviz.ir.dtypes import is_float, normal_range, rounded_to, storage_bits
from torchgraphviz.ir.flow import is_written_before_it_is_read
from torchgraphviz.ir.text import counted, range_text
from torchgraphviz.ir.weights import FoldedNorm, folded_norm, norm_after

_NO_SCALES = "One side does not hold the scales of {}."
_FLOAT32_ERROR = 2.0**-21
"""Relative, for a few operations that lowering did in float32."""
_HALF_PRECISION_ERROR = 2.0**-7
_HALF_A_STEP = 0.501
_FLOAT8_ERROR = 2.0**-3


class _CannotCompare(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class _Numbers(NamedTuple):
    """Real values, and for inexact ones the lowest and highest that each may stand for."""

    values: Array
    ends: tuple[Array, Array] | None = None

    def map(self, function: Callable[[Array], Array]) -> "_Numbers":
        """The function may move the values, or multiply them."""
        if self.ends is None:
            return _Numbers(function(self.values))
        first, second = map(function, self.ends)
        return _Numbers(function(self.values), (np.fmin(first, second), np.fmax(first, second)))

    def computed(self) -> "_Numbers":
        """The same numbers, with room for float32's error.

        A sum can cancel, so that goes by the largest value.
        """
        error = 8 * _FLOAT32_ERROR * float(abs(self.values).max(initial=0))
        low, high = self.ends or (self.values, self.values)
        return _Numbers(self.values, (low - error, high + error))

    def differs_from(self, other: "_Numbers") -> Array:
        differs: Array = self.values != other.values
        if differs.any():
            low, high = self.ends or (self.values, self.values)
            other_low, other_high = other.ends or (other.values, other.values)
            differs &= ~((low <= other_high) & (other_low <= high))
            differs &= ~(np.isnan(self.values) & np.isnan(other.values))
        return differs


def compare_values(ledger: Ledger, tolerance: float) -> None:
    """Of a program and a backend's form, the program is the old side."""
    pairs = ledger.pairs
    comparison = _ValueComparison(ledger, tolerance)
    if pairs.has_backend_form:
        for link in pairs.links:
            comparison.compare_operands(link)
    for old_id, new_id in pairs.tensors:
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        if old.is_stored and new.is_stored and not comparison.is_done(old, new):
            comparison.compare_as_stored(old, new)


class _ValueComparison:
    def __init__(self, ledger: Ledger, tolerance: float) -> None:
        self._ledger = ledger
        self._pairs = ledger.pairs
        self._tolerance = tolerance

    def is_done(self, old: Tensor, new: Tensor) -> bool:
        """Whether both were compared as an op reads them, which may be as a number."""
        pairs = self._pairs
        is_read = pairs.has_backend_form or pairs.old.views.number(Operand("", old.id)) is not None
        sides = (pairs.old, old), (pairs.new, new)
        is_settled = all(
            self._ledger.is_settled("value", side, tensor.id) for side, tensor in sides
        )
        return is_read and is_settled and old.role != "state"

    def compare_as_stored(self, old: Tensor, new: Tensor) -> None:
        """Compares two programs' weights, a state, or what the pieces of an op read."""
        ledger, pairs = self._ledger, self._pairs
        if new.starts_unset and new.stats is None and old.stats and not old.starts_unset:
            is_zero = old.stats.low == old.stats.high == 0
            if is_zero or is_written_before_it_is_read(old, pairs.old.graph):
                ledger.settle("value", "explained", old.id, new.id, "{} need no first value.")
            else:
                before = range_text(old.stats.low, old.stats.high)
                change = change_of("values", old, new, before, "unset")
                ledger.add_change("value", change, reason=Case.LEFT_UNSET)
            return
        if old.shape != new.shape and not pairs.has_backend_form:
            ledger.settle("value", "different", old.id, new.id)  # Its shape is listed.
            return
        first, second = (
            Operand("", tensor.id, next(iter(tensor.encodings), None)) for tensor in (old, new)
        )
        try:
            wanted, given = self._numbers(first, second)
            if not pairs.has_backend_form and wanted.differs_from(given).any():
                wanted, given = self._with_lone_norm(first, second) or (wanted, given)
        except _CannotCompare as error:
            ledger.settle("value", "hidden", old.id, new.id, error.reason)
            return
        self._judge(old, new, wanted, given, (old.id, new.id) in ledger.trusted)

    def compare_operands(self, link: Link) -> None:
        pairs = self._pairs
        is_sure = link_key(link) in self._ledger.trusted
        for old, new in link.operands:
            first, second = pairs.old.views.source_of(old), pairs.new.views.source_of(new)
            numbers = pairs.old.views.number(old), pairs.new.views.number(new)
            is_folded_bias = link.norm is not None and new == link.new.op.operand("bias")
            if None not in numbers or is_folded_bias or "state" in (first.role, second.role):
                continue
            try:
                if first.is_stored and second.is_stored:
                    is_known = (first.id, second.id) in self._ledger.trusted
                    is_known = is_known or self._is_lost(first, second, link)
                    self._judge(first, second, *self._as_read(old, new, link), is_known)
                elif pairs.crosses_backend and first.is_stored and numbers[1] is not None:
                    wanted = _loaded(first, pairs.old.views.read_as(old), is_exact=True)
                    filled = wanted.map(partial(np.full_like, fill_value=numbers[1]))
                    self._judge(first, second, wanted, filled, is_sure)
                elif pairs.crosses_backend and second.is_stored and numbers[0] is not None:
                    given = _loaded(second, pairs.new.views.read_as(new), is_exact=False)
                    filled = _Numbers(np.full_like(given.values, numbers[0]))
                    self._judge(first, second, filled, given, is_sure)
            except _CannotCompare as error:
                self._ledger.settle("value", "hidden", first.id, second.id, error.reason)
        if link.norm:
            self._compare_folded(link, link.norm)

    def _is_lost(self, old: Tensor, new: Tensor, link: Link) -> bool:
        """Whether the file has these values nowhere, so that no mispairing can be the cause.

        A run could not settle that, since it may read only some rows of a table.
        """
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        if not (is_alike and link.old.family == link.new.family and self._pairs.is_fully_described):
            return False
        values = old.load()
        for other in self._loose_values.get(element_count(old.shape), ()):
            if (other.shape, other.dtype) != (old.shape, old.dtype):
                return False
            if (stored := other.load()) is None or values is None or np.array_equal(stored, values):
                return False
        return True

    @cached_property
    def _loose_values(self) -> dict[int | None, list[Tensor]]:
        """The file's stored tensors that have no trusted partner, by their number of values."""
        taken = {new_id for _, new_id in self._ledger.trusted}
        loose = (
            tensor
            for tensor in self._pairs.new.tensors
            if tensor.is_stored and tensor.id not in taken
        )
        return grouped((element_count(tensor.shape), tensor) for tensor in loose)

    def _numbers(
        self, old: Operand, new: Operand, as_real: bool = False
    ) -> tuple[_Numbers, _Numbers]:
        """Both sides' numbers, in the layouts that they are stored in.

        Unless `as_real`, integers may stay integers.
        """
        pairs = self._pairs
        first, second = pairs.old.views.source_of(old), pairs.new.views.source_of(new)
        before, after = pairs.old.views.read_as(old), pairs.new.views.read_as(new)
        are_quantized = _is_quantized(first, before), _is_quantized(second, after)
        if all(are_quantized) and not as_real and self._is_one_grid(before, after):
            return _loaded(first, None, True), _loaded(second, None, True)
        if not any(are_quantized):
            # Where the program rounds a float weight as it runs, the file may have done so.
            is_rounded = pairs.crosses_backend and before and before.is_static and not after
            return _loaded(first, before if is_rounded else None, True), _loaded(second, None, True)
        if pairs.crosses_backend and not are_quantized[1]:
            return _loaded(first, before, True).computed(), _loaded(second, after, True)
        wanted = _loaded(first, before if are_quantized[0] else None, False)
        return wanted, _loaded(second, after if are_quantized[1] else None, False)

    def _is_one_grid(self, old: Encoding | None, new: Encoding | None) -> bool:
        """Whether equal values must be equal integers. A file has the program's integers."""
        if self._pairs.crosses_backend or old == new:
            return True
        assert old and new
        before, after = (
            (encoding.qmin, encoding.qmax, encoding.axis, encoding.block) for encoding in (old, new)
        )
        return before == after and ScaleShift(old, new, self._tolerance).count == 0

    def _as_read(self, old: Operand, new: Operand, link: Link) -> tuple[_Numbers, _Numbers]:
        """Both in one layout, as the two ops take them."""
        old_views, new_views = self._pairs.old.views, self._pairs.new.views
        is_folded = link.norm is not None and old == link.old.op.operand("weight")
        wanted, given = self._numbers(old, new, as_real=is_folded)
        layout = self._ledger.channels_moved.get(next(iter(link.new.results), ""), 0)
        trails = old_views.trail(old), new_views.trail(new)
        wanted, given = wanted.map(trails[0].narrowed), given.map(trails[1].narrowed)
        try:
            wanted = wanted.map(partial(old_views.followed, trail=trails[0]))
            given = given.map(partial(new_views.followed, trail=trails[1]))
            if is_folded:
                wanted = _folded_weight(wanted, link.old.op, _norm(link.norm, old_views.graph))
            like_wanted, like_given = wanted.values, given.values
            wanted = wanted.map(lambda x: aligned(x, like_given, old, link, old_views, layout)[0])
            given = given.map(lambda x: aligned(like_wanted, x, old, link, old_views, layout)[1])
        except CannotFollow:
            raise _CannotCompare("The views of {} could not be followed.") from None
        is_padded = backend_running(link.new.op, new_views.graph).pads_weights
        if is_padded and given.values.ndim == wanted.values.ndim:
            unpadded = tuple(map(slice, wanted.values.shape))
            given = given.map(lambda array: array[unpadded])
        return wanted, given

    def _compare_folded(self, link: Link, norm: Op) -> None:
        """The bias that a norm has gone into, and the weight of a norm that became a layer."""
        program, lowered, layer = self._pairs.old, self._pairs.new, link.old.op
        own_bias = None if layer is norm else layer.operand("bias")
        original = program.views.source_of(own_bias or norm.operands[-1])
        for statistic in norm.operands[1:]:
            reason = "{} are folded into a layer."
            self._ledger.settle_on(program, "value", "explained", statistic.tensor, reason)
        for role in ("bias", "weight") if layer is norm else ("bias",):
            operand = link.new.op.operand(role)
            stored = lowered.graph.tensor[operand.tensor if operand else link.new.results[0]]
            try:
                folded = _norm(norm, program.graph)
                wanted = _Numbers(folded.factors if role == "weight" else folded.shifts)
                if own_bias:
                    wanted = _loaded(original, own_bias.encoding, True).map(folded.bias)
                given = wanted.map(np.zeros_like)
                if operand:
                    given = _loaded(stored, operand.encoding, False)
                self._judge(original, stored, wanted.computed(), given, True)
            except _CannotCompare as error:
                self._ledger.settle("value", "hidden", original.id, stored.id, error.reason)

    def _with_lone_norm(self, old: Operand, new: Operand) -> tuple[_Numbers, _Numbers] | None:
        """Two programs' numbers, with a batch norm folded in that only one has after the layer."""
        for index, (side, operand) in enumerate([(self._pairs.old, old), (self._pairs.new, new)]):
            for layer in side.graph.consumers(operand.tensor)[:1]:
                norm = norm_after(layer, side.graph)
                weight = layer.operand("weight")
                if norm is None or norm.id in side.link:
                    continue
                both = list(self._numbers(old, new, as_real=True))
                folded = _norm(norm, side.graph)
                if weight and weight.tensor == operand.tensor:
                    both[index] = _folded_weight(both[index], layer, folded)
                elif both[index].values.shape == folded.shifts.shape:
                    both[index] = both[index].map(folded.bias).computed()
                return both[0], both[1]
        return None

    def _judge(
        self, old: Tensor, new: Tensor, wanted: _Numbers, given: _Numbers, is_trusted: bool
    ) -> None:
        state: State = "equal"
        reason, extent = "", ""
        texts = counted(wanted.values.size, "value"), counted(given.values.size, "value")
        if wanted.values.size == given.values.size:
            wanted, given = wanted.map(np.ravel), given.map(np.ravel)
            differs = wanted.differs_from(given)
            if differs.any() and (dtype := self._allowed_rounding(old, new)):
                limit = normal_range(dtype)[1]
                rounded = (
                    side.map(lambda x: rounded_to(x.clip(-limit, limit), dtype))
                    for side in (wanted, given)
                )
                differs = _Numbers.differs_from(*rounded)
                state, reason = "explained", f"The values of {{}} are rounded to {dtype}."
                reason = Noteworthy(reason) if storage_bits(dtype) == 16 else reason
            if not differs.any():
                self._ledger.settle("value", state, old.id, new.id, reason)
                return
            first = differs.argmax()
            texts = f"{wanted.values[first].item():.9g}", f"{given.values[first].item():.9g}"
            extent = f"in {np.count_nonzero(differs):,} of {counted(differs.size, 'value')}"
        if is_trusted:
            self._ledger.add_change("value", change_of("values", old, new, *texts, extent=extent))
        else:
            self._ledger.settle("value", "hidden", old.id, new.id, REWRITTEN)

    def _allowed_rounding(self, old: Tensor, new: Tensor) -> str | None:
        """The narrower of two float dtypes. Between two programs, that change is listed itself."""
        if old.dtype == new.dtype or not (is_real(old.dtype) and is_real(new.dtype)):
            return None
        dtype = min(str(old.dtype), str(new.dtype), key=lambda dtype: storage_bits(dtype) or 0)
        backend = backend_named(self._pairs.new.graph.scope[new.scope].backend)
        is_allowed = storage_bits(dtype) != 16 or (dtype == "float16" and backend.may_use_half)
        return dtype if is_allowed or not self._pairs.has_backend_form else None


def _is_quantized(tensor: Tensor, encoding: Encoding | None) -> bool:
    return encoding is not None and not is_real(tensor.dtype)


def _loaded(tensor: Tensor, encoding: Encoding | None, is_exact: bool) -> _Numbers:
    """The values under the encoding. Floats are rounded to it first."""
    stored = tensor.load()
    if stored is None:
        raise _CannotCompare(Case.NO_VALUES)
    if encoding is None or encoding.is_off:
        return _Numbers(widened(stored))
    scales, zero_points = _spread(encoding, stored.shape)
    steps: Any = widened(stored).astype(np.float64 if tensor.dtype == "int32" else np.float32)
    if is_real(tensor.dtype):
        steps = (np.round(steps * (1 / scales)) + zero_points).clip(encoding.qmin, encoding.qmax)
    values = np.asarray((steps - zero_points) * scales)
    if is_exact:
        return _Numbers(values)
    # The integers may have been chosen in half precision, or before the scales were rounded to it.
    error = _HALF_PRECISION_ERROR if storage_bits(encoding.scale_dtype) == 16 else _FLOAT32_ERROR
    slack = _HALF_A_STEP + abs(steps) * (_FLOAT8_ERROR if is_float(tensor.dtype) else error)
    low = steps - slack
    high = steps + slack
    if tensor.dtype != "int32":  # A bias that does not fit is a fault, not a rounding.
        low = np.where(steps == encoding.qmin, -np.inf, low)
        high = np.where(steps == encoding.qmax, np.inf, high)
    return _Numbers(steps, (low, high)).map(lambda x: np.asarray((x - zero_points) * scales))


def _spread(encoding: Encoding, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scale and zero point of each value."""
    if encoding.scales is None or encoding.zero_points is None:
        raise _CannotCompare(_NO_SCALES)
    index: Array | None = np.zeros((), int)
    if len(encoding.scales) > 1:
        index = encoding.scale_index(shape, np.indices(shape, sparse=True))
    if index is None:
        raise _CannotCompare(_NO_SCALES)
    return encoding.scales.astype(np.float32)[index], encoding.zero_points.astype(np.float32)[index]


def _norm(norm: Op | None, graph: Graph) -> FoldedNorm:
    folded = folded_norm(norm, graph) if norm else None
    if folded is None:
        raise _CannotCompare(Case.NO_VALUES)
    return folded


def _folded_weight(weight: _Numbers, layer: Op, norm: FoldedNorm) -> _Numbers:
    factors = norm.weight(np.ones(weight.values.shape), layer)
    if factors is None:
        raise _CannotCompare("The batch norm after {} has other channels.")
    return weight.map(lambda array: array * factors).computed()
