"""Compares every stored value.

A backend may permute and pad a weight, quantize a bias, or fold a batch norm into a layer. The same
is done here to the program's values, and then every element must agree.
"""

from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.ledger import Ledger, Noteworthy, State, change_of
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.steps import Link, Reading
from torchgraphviz.compare.views import CannotFollow, Trail
from torchgraphviz.compare.wiring import aligned_for
from torchgraphviz.dialects import backend_named, backend_running
from torchgraphviz.ir import Array, Encoding, Op, Operand, Tensor, is_real, widened
from torchgraphviz.ir.dtypes import normal_range, storage_bits
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.flow import is_written_before_it_is_read
from torchgraphviz.ir.text import counted, range_text
from torchgraphviz.ir.weights import folded_norm, norm_after

NO_VALUES = "One side does not hold the values of {}."
LEFT_UNSET = "The file leaves out the first value of {}."
_NOT_FOUND = "The values of {} are in one of the two, and were not found in the other."
_NO_SCALES = "The file does not hold the scales of {}."
_FLOAT32_ERROR = 2.0**-21
"""Relative, for a few operations that lowering did in float32."""
_BFLOAT16_ERROR = 2.0**-8
_HALF_A_STEP = 0.501


class _CannotCompare(Exception):
    """Its argument is the reason, for the ledger."""


class _Expected(NamedTuple):
    """Two arrays in one layout, whose elements may differ by `slack`."""

    wanted: Array
    stored: Array
    slack: Array | float = 0

    @classmethod
    def computed(cls, wanted: Array, stored: Array) -> "_Expected":
        """A sum can cancel, so the error goes by the largest value."""
        return cls(wanted, stored, 8 * _FLOAT32_ERROR * float(abs(wanted).max(initial=0)))


def compare_values(ledger: Ledger) -> None:
    pairs = ledger.pairs
    comparison = _ValueComparison(ledger)
    for link in pairs.links if pairs.has_backend_form else ():
        comparison.compare_operands(link)
    for ids in pairs.tensors:
        old, new = pairs.old.graph.tensor[ids[0]], pairs.new.graph.tensor[ids[1]]
        is_open = not ledger.state("value", pairs.new, new.id) or not pairs.has_backend_form
        if old.is_stored and new.is_stored and is_open:
            comparison.compare_as_stored(old, new)
    for side in (pairs.old, pairs.new):
        for tensor in side.tensors:
            if tensor.is_stored and not ledger.state("value", side, tensor.id):
                _settle_with_its_readers(tensor, side, ledger)


def _settle_with_its_readers(tensor: Tensor, side: Side, ledger: Ledger) -> None:
    """For a value without a partner. It may be a number, or be folded in, or go with its op."""
    states = {ledger.state("op", side, op.id) for op in side.views.readers(tensor.id)}
    if "different" in states or (tensor.role == "state" and "hidden" not in states):
        ledger.add_on(side, "value", "different", tensor.id)
    elif "hidden" in states:
        ledger.add_on(side, "value", "hidden", tensor.id, _NOT_FOUND)
    else:
        ledger.add_on(side, "value", "explained", tensor.id)


class _ValueComparison:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, pairs = ledger, ledger.pairs
        self._is_reversed = pairs.crosses_backend and pairs.old.graph.is_backend_form
        self._program, self._lowered = (
            (pairs.new, pairs.old) if self._is_reversed else (pairs.old, pairs.new)
        )

    def compare_as_stored(self, old: Tensor, new: Tensor) -> None:
        """For two programs' weights, and for state, which no backend rearranges."""
        ledger, pairs = self._ledger, self._ledger.pairs
        program, lowered = (new, old) if self._is_reversed else (old, new)
        if (
            lowered.starts_unset
            and lowered.stats is None
            and (stats := program.stats)
            and not program.starts_unset
        ):
            is_zero = stats.low == stats.high == 0
            if is_zero or is_written_before_it_is_read(program, self._program.graph):
                ledger.add("value", "explained", old.id, new.id)
            else:
                change = change_of("values", old, new, range_text(stats.low, stats.high), "unset")
                ledger.add_change("value", change, reason=LEFT_UNSET)
            return
        is_recoded = not is_real(old.dtype) or not is_real(new.dtype)
        is_recoded &= ledger.state("encoding", pairs.new, new.id) == "different"
        layers = (
            (op, side.graph)
            for side, t in ((pairs.old, old), (pairs.new, new))
            for op in side.graph.consumers(t.id)[:1]
        )
        has_norm = {norm_after(op, graph) is not None for op, graph in layers}
        if is_recoded or len(has_norm) > 1 or old.shape != new.shape:
            # Its encoding, its shape or the norm that was folded in is listed, and says it all.
            ledger.add("value", "different", old.id, new.id)
        elif pairs.old.views.number(Operand("", old.id)) is not None and pairs.old.graph.consumers(
            old.id
        ):
            ledger.add("value", "explained", old.id, new.id)  # It is compared as an argument.
        else:
            ours, theirs = (
                Operand("", t.id, next(iter(t.encodings), None)) for t in (program, lowered)
            )
            self._compare(Reading(ours, theirs), None)

    def compare_operands(self, link: Link) -> None:
        link = link.reversed() if self._is_reversed else link
        ours, theirs = self._program, self._lowered
        for reading in link.readings:
            if isinstance(reading.old, Operand) and isinstance(reading.new, Operand):
                sources = (
                    ours.views.trail(reading.old).source,
                    theirs.views.trail(reading.new).source,
                )
                is_number = None not in (
                    ours.views.number(reading.old),
                    theirs.views.number(reading.new),
                )
                is_folded_bias = link.norm is not None and reading.new == link.new.op.operand(
                    "bias"
                )
                if is_number:
                    self._add("equal", *sources)  # Their wiring compares the two numbers.
                elif all(t.is_stored and t.role != "state" for t in sources) and not is_folded_bias:
                    self._compare(reading, link)
        if link.norm:
            self._compare_folded(link, link.norm)

    def _compare(self, reading: Reading, link: Link | None) -> None:
        assert isinstance(reading.old, Operand) and isinstance(reading.new, Operand)
        old, new = self._program.views.trail(reading.old), self._lowered.views.trail(reading.new)
        pairs = self._ledger.pairs
        is_recoded = self._ledger.state("encoding", pairs.new, new.source.id) == "different"
        if is_recoded and not pairs.crosses_backend and not is_real(new.source.dtype):
            # Other scales give other integers, so the encoding that is listed says it all.
            return self._add("different", old.source, new.source)
        try:
            self._judge(old.source, new.source, self._expected(reading, old, new, link))
        except _CannotCompare as error:
            self._add("hidden", old.source, new.source, str(error))
        except CannotFollow:
            self._add("hidden", old.source, new.source, "The views of {} could not be followed.")

    def _expected(self, reading: Reading, old: Trail, new: Trail, link: Link | None) -> _Expected:
        ours, theirs = self._program.views, self._lowered.views
        wanted, stored = old.source.load(), new.source.load()
        if wanted is None or stored is None:
            raise _CannotCompare(NO_VALUES)
        assert isinstance(reading.old, Operand) and isinstance(reading.new, Operand)
        before, after = ours.read_as(reading.old), theirs.read_as(reading.new)
        is_dequantized = before and not is_real(old.source.dtype) and is_real(new.source.dtype)
        is_quantized = after and is_real(old.source.dtype) and not is_real(new.source.dtype)
        is_computed = bool(is_dequantized)
        if is_dequantized:
            scales, zero_points = _spread(before, wanted.shape)
            wanted = (wanted.astype(np.float32) - zero_points) * scales
        if is_dequantized and after:
            # The other program rounds its float weight as it runs.
            scales, zero_points = _spread(after, stored.shape)
            steps = (np.round(stored * (1 / scales)) + zero_points).clip(after.qmin, after.qmax)
            stored = (steps - zero_points) * scales
        wanted = ours.followed(wanted, old)
        if link and link.norm and reading.old == link.old.op.operand("weight"):
            norm = folded_norm(link.norm, self._program.graph)
            folded = norm.weight(widened(wanted), link.old.op) if norm else None
            if folded is None:
                raise _CannotCompare(NO_VALUES)
            wanted, is_computed = folded, True
        moved = (
            self._ledger.channels_moved.get(link.new.results[0], 0)
            if link and link.new.results
            else 0
        )
        if link and link.old.op.family in LAYERS and reading.old == link.old.op.operand("bias"):
            moved = 0
        # The scales follow the stored values into their common layout.
        arrays = []
        for array in (stored, *(_spread(after, stored.shape) if is_quantized else ())):
            arranged, array = aligned_for(
                wanted, theirs.followed(array, new), reading, link, ours, moved
            )
            is_padded = link and backend_running(link.new.op, theirs.graph).pads_weights
            if is_padded and array.ndim == arranged.ndim:
                array = array[tuple(map(slice, arranged.shape))]
            arrays.append(array)
        if is_quantized and (limits := before or after) and arranged.size == arrays[0].size:
            steps = widened(arranged).reshape(arrays[0].shape) / arrays[1].astype(float) + arrays[2]
            if new.source.dtype != "int32":  # A bias that does not fit is a fault, not a rounding.
                steps = steps.clip(limits.qmin, limits.qmax)
            # A backend may round the scales to 16 bits, after the integers were chosen.
            error = _BFLOAT16_ERROR if storage_bits(limits.scale_dtype) == 16 else _FLOAT32_ERROR
            return _Expected(steps, arrays[0], _HALF_A_STEP + abs(steps) * error)
        return (
            _Expected.computed(arranged, arrays[0])
            if is_computed
            else _Expected(arranged, arrays[0])
        )

    def _compare_folded(self, link: Link, norm: Op) -> None:
        """The bias that a norm has gone into, and the weight of a norm that became a layer."""
        ours, theirs = self._program.graph, self._lowered.graph
        folded, own_bias = folded_norm(norm, ours), link.old.op.operand("bias")
        bias = ours.tensor[own_bias.tensor].load() if own_bias and link.old.op is not norm else None
        wanted = {"bias": folded.bias(bias) if folded else None}
        if link.old.op is norm:
            wanted["weight"] = folded.factors if folded else None
        original = ours.tensor[(own_bias or norm.operands[-1]).tensor]
        for operand in link.new.op.operands:
            if operand.name in wanted:
                stored = theirs.tensor[operand.tensor]
                values, expected = stored.load(), wanted[operand.name]
                if values is None or expected is None or not is_real(stored.dtype):
                    self._add("hidden", original, stored, NO_VALUES)
                else:
                    self._judge(original, stored, _Expected.computed(expected, values))

    def _judge(self, original: Tensor, stored: Tensor, expected: _Expected) -> None:
        wanted, values, slack = expected
        if wanted.size != values.size:
            texts = counted(wanted.size, "value"), counted(values.size, "value")
            return self._add("different", original, stored, texts=texts)
        wanted, reason = wanted.reshape(values.shape), ""
        unrounded = np.atleast_1d(wanted)
        if is_real(values.dtype.name) and wanted.dtype.itemsize > values.dtype.itemsize:
            if values.dtype.itemsize < 4:
                reason = Noteworthy(f"The values of {{}} are rounded to {values.dtype.name}.")
            if (
                values.dtype == np.float16
                and backend_named(self._lowered.graph.scope[stored.scope].backend).may_use_half
            ):
                wanted = wanted.clip(-normal_range("float16")[1], normal_range("float16")[1])
            wanted = wanted.astype(values.dtype)
        wanted, values = np.atleast_1d(widened(wanted), widened(values))
        differs = wanted != values
        if differs.any():
            differs &= ~(
                abs(wanted - values.astype(np.promote_types(values.dtype, float))) <= slack
            )
            differs &= ~(np.isnan(wanted) & np.isnan(values))
        if not (count := int(np.count_nonzero(differs))):
            return self._add("explained" if reason else "equal", original, stored, reason)
        first = np.unravel_index(differs.argmax(), differs.shape)
        texts = f"{unrounded[first].item():.9g}", f"{values[first].item():.9g}"
        extent = f"in {count:,} of {counted(values.size, 'value')}"
        return self._add("different", original, stored, texts=texts, extent=extent)

    def _add(
        self,
        state: State,
        original: Tensor,
        stored: Tensor,
        reason: str = "",
        texts: tuple[str, str] | None = None,
        extent: str = "",
    ) -> None:
        old, new = (stored, original) if self._is_reversed else (original, stored)
        change = None
        if texts:
            before, after = texts[::-1] if self._is_reversed else texts
            change = change_of("values", old, new, before, after, extent=extent)
        self._ledger.add("value", state, old.id, new.id, reason, change)


def _spread(encoding: Encoding | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scale and zero point of each value."""
    if encoding is None or encoding.scales is None or encoding.zero_points is None:
        raise _CannotCompare(_NO_SCALES)
    index: Array | None = np.zeros((), int)
    if len(encoding.scales) > 1:
        index = encoding.scale_index(shape, np.indices(shape, sparse=True))
    if index is None:
        raise _CannotCompare(_NO_SCALES)
    scales, zero_points = encoding.scales.astype(np.float32)[index], encoding.zero_points[index]
    return np.broadcast_to(scales, shape), np.broadcast_to(zero_points, shape)
