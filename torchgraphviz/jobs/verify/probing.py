"""Tries the ops that reading could not match on some values, apart from the model.

A run may never reach a clamp's bounds, and inside a quantized delegate a wrong activation or
scale of attention may move the result less than rounding does. But each side's ops are known, and
torch can compute both:

    program   x ── silu ────────── y
    file      x ── Sigmoid, Mul ── y          the same function, whatever surrounds it

`probed_db` asks whether elementwise ops are one function over their input's whole range, and needs
no shapes. `probed_stretches` asks whether any ops move and mix usual values alike, in their shapes.
"""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.compare.arguments import UNBOUNDED, settings
from torchgraphviz.compare.ends import paired_ends
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.order import aligned
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.steps import Island, Link
from torchgraphviz.compare.trust import has_weights
from torchgraphviz.compare.views import CannotFollow, with_channels_moved
from torchgraphviz.ir import Op, Operand, id_order, is_real
from torchgraphviz.jobs.verify.unrounded import Computation, applied, is_elementwise
from torchgraphviz.run.inputs.random_batches import Range
from torchgraphviz.run.scoring.closeness import closeness_of

_VALUES = 1024
_USUAL_REACH = 4.0
_REACHES = (1e-4, _USUAL_REACH, 1000.0)
"""Where nothing bounds the values: an eps shows only on tiny ones, and a clamp may lie far out."""


def probed_db(island: Island, ledger: Ledger) -> float | None:
    """The SQNR of the file's elementwise ops against the program's. None if they cannot be tried.

    A side without ops passes its value on. Portable pieces are left to the run, which traces each.
    """
    program, shipped = ledger.pairs.old, ledger.pairs.new
    is_inside = all(op.spec.is_kernel for op in island.new)
    if not shipped.is_fully_described or not (is_inside or not island.old):
        return None
    inputs = dict(_inputs_of(island, ledger))
    if not inputs or not all(op.results for op in (*island.old, *island.new)):
        return None
    first = next(iter(inputs))
    old_end = island.old[-1].results[0] if island.old else first[0]
    new_end = island.new[-1].results[0] if island.new else first[1]
    if (old_end, new_end) not in ledger.trusted:
        return None
    generator = torch.Generator().manual_seed(0)
    scores = []
    for reach in _REACHES:
        before, after = {}, {}
        for (old_id, new_id), ends in inputs.items():
            before[old_id] = after[new_id] = _drawn((_VALUES,), ends, reach, generator)
        try:
            _compute(island.old, program, before)
            _compute(island.new, shipped, after)
        except CannotFollow:
            return None
        if old_end not in before or new_end not in after:
            return None
        wanted, given = before[old_end].expand(_VALUES), after[new_end].expand(_VALUES)
        scores.append(closeness_of(wanted[:, None], given[:, None]).score)
    return min(scores)


def _inputs_of(island: Island, ledger: Ledger) -> Iterator[tuple[tuple[str, str], Range]]:
    """The pairs of tensors that it reads, each with the range that its values may have."""
    program, shipped = ledger.pairs.old, ledger.pairs.new
    side, ops = (program, island.old) if island.old else (shipped, island.new)
    for operand in (operand for op in ops for operand in op.operands):
        source = side.views.source(operand.tensor)
        if source not in side.partner or side.views.number(operand) is not None:
            continue
        ids = (source, side.partner[source]) if island.old else (side.partner[source], source)
        maker = shipped.graph.producer(ids[1])
        is_read = maker is None or ledger.state("op", shipped, maker.id) != "hidden"
        if is_read or (ids in ledger.trusted and all(island)):
            yield ids, _range_of(operand, side, ids[1], shipped)


def probed_stretches(ledger: Ledger, ops: Container[str]) -> Iterator[tuple[Island, float]]:
    """The SQNR of any unread ops that lead to one that was read, with their shapes and views.

    `ops` are the ids of those of the program that may be the last.
    """
    pairs = ledger.pairs
    if not pairs.is_fully_described:
        return
    tried = set()
    for old, new, link in _sure_operands(ledger):
        maker = pairs.old.views.source_of(old).op_id
        is_unread = maker in ops and ledger.state("op", pairs.old, maker) == "hidden"
        if is_unread and (old.tensor, new.tensor) not in tried:
            tried.add((old.tensor, new.tensor))
            with contextlib.suppress(CannotFollow):
                yield _Stretch(ledger).probed(old, new, link)


def _sure_operands(ledger: Ledger) -> Iterator[tuple[Operand, Operand, Link | None]]:
    """Those that are equal if the file is right. The link is None for an output."""
    pairs = ledger.pairs
    for link in pairs.links:
        # A layer is known by its weight, whatever reading has made of its input.
        is_layer = has_weights(link, pairs) and link.old.op.family == link.new.op.family
        is_read = ledger.state("op", pairs.old, link.old.op.id) != "hidden"
        for old, new in link.operands:
            if is_layer or (is_read and pairs.sources(old, new) in ledger.trusted):
                yield old, new, link
    for _, old, new in paired_ends(pairs):
        if pairs.sources(old, new) in ledger.trusted:
            yield old, new, None


class _Stretch:
    """Both sides start from the same random values, at the nearest tensors that were read."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._program = ledger.pairs.old
        self._shipped = ledger.pairs.new
        self._generator = torch.Generator().manual_seed(0)
        self._starts: dict[str, Tensor] = {}
        """The values to start from, by the file's id. Each is taken out as the file reads it."""

    def probed(self, old: Operand, new: Operand, link: Link | None) -> tuple[Island, float]:
        program, shipped = self._program, self._shipped
        before = Computation(program.views, self._start_of_the_program)
        after = Computation(shipped.views, self._start_of_the_file)
        wanted, given = before.read(old).numpy(), after.read(new).numpy()
        if wanted.dtype.kind != "f":
            raise CannotFollow  # A run holds integers to every value, so rounding hides nothing.
        layout = self._layout_of(link.new.results[0]) if link and link.new.results else 0
        wanted, given = aligned(wanted, given, old, link, program.views, layout)
        # Two starts may depend on each other, so each side must have read them all.
        if self._starts or wanted.shape != given.shape:
            raise CannotFollow
        ops = (tuple(sorted(side.ops, key=lambda op: id_order(op.id))) for side in (before, after))
        wanted, given = wanted.reshape(-1, 1).copy(), given.reshape(-1, 1).copy()
        return Island(*ops), closeness_of(torch.from_numpy(wanted), torch.from_numpy(given)).score

    def _start_of_the_program(self, operand: Operand) -> Tensor | None:
        program = self._program
        source = self._program.views.source_of(operand)
        new_id = program.partner.get(source.id, "")
        maker = program.graph.producer(source.id)
        is_read = maker is None or self._ledger.state("op", program, maker.id) != "hidden"
        if source.is_static or not is_read or (source.id, new_id) not in self._ledger.trusted:
            return None
        shape = program.views.shape(source)
        if source.encodings or is_real(source.dtype):
            ends = _range_of(operand, program, new_id, self._shipped)
            value = _drawn(shape, ends, _USUAL_REACH, self._generator).float()
        else:
            # These are right for a mask, and for an index.
            value = torch.randint(2, shape, generator=self._generator)
        layout = self._layout_of(new_id) if maker else 0
        self._starts[new_id] = torch.from_numpy(with_channels_moved(value.numpy(), layout))
        return value

    def _start_of_the_file(self, operand: Operand) -> Tensor | None:
        return self._starts.pop(self._shipped.views.source(operand.tensor), None)

    def _layout_of(self, new_id: str) -> int:
        if new_id not in self._ledger.channels_moved:
            raise CannotFollow
        return self._ledger.channels_moved[new_id]


def _range_of(operand: Operand, side: Side, new_id: str, shipped: Side) -> Range:
    """`new_id` is the file's tensor, whose op may have a clamp fused into it."""
    encoding, maker = side.views.read_as(operand), shipped.graph.producer(new_id)
    bounds: Any = settings(maker, shipped.graph).get("bounds", UNBOUNDED) if maker else UNBOUNDED
    summary = encoding.summary if encoding else None
    if summary is None or summary.real_min is None or summary.real_max is None:
        return bounds[0], bounds[1]
    return max(summary.real_min, bounds[0]), min(summary.real_max, bounds[1])


def _drawn(shape: Sequence[int], ends: Range, reach: float, generator: torch.Generator) -> Tensor:
    low, high = ends if math.isfinite(ends[1] - ends[0]) else (-reach, reach)
    drawn = torch.rand(shape, generator=generator, dtype=torch.float64)
    return (low + drawn * (high - low)).clamp(*ends)


def _compute(ops: Sequence[Op], side: Side, values: dict[str, Tensor]) -> None:
    """`values` has the tensors that the ops read from outside, and gets their results."""

    def read(operand: Operand) -> Tensor:
        if (number := side.views.number(operand)) is not None:
            return torch.tensor(number)
        if (source := side.views.source(operand.tensor)) not in values:
            raise CannotFollow
        return values[source]

    for op in ops:
        result = side.graph.tensor[op.results[0]]
        if not is_elementwise(op) or not (result.encodings or is_real(result.dtype)):
            raise CannotFollow
        values[result.id] = applied(op, read)
