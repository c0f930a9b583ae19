"""Tries the elementwise ops that reading could not match on some values, apart from the model.

A run may never reach a clamp's bounds, and inside a quantized delegate a residual may water a wrong
activation down to less than the noise. But each side's ops are known, and torch can compute both:

    program   x ── silu ────────── y
    file      x ── Sigmoid, Mul ── y          the same function, whatever surrounds it
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.compare.arguments import UNBOUNDED, in_aten_terms, settings
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.pairing import Side, without_constants
from torchgraphviz.compare.steps import Island
from torchgraphviz.dialects import backend_defining, families_of, work_of
from torchgraphviz.dialects.rows import ANY_VALUE
from torchgraphviz.ir import Op, Operand, is_real
from torchgraphviz.run.closeness import closeness_of
from torchgraphviz.run.random_inputs import Range

_VALUES = 1024
_REACHES = (4.0, 1000.0)
"""Where nothing bounds the values: an activation bends near zero, and a clamp may lie far out."""


def probed_db(island: Island, ledger: Ledger) -> float | None:
    """The SQNR of the file's ops against the program's. None unless both can be tried.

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
    generator, scores = torch.Generator().manual_seed(0), []
    for reach in _REACHES:
        before, after = {}, {}
        for (old_id, new_id), (low, high) in inputs.items():
            drawn = torch.empty(_VALUES).uniform_(-reach, reach, generator=generator)
            if math.isfinite(high - low):
                drawn = low + (drawn + reach) / (2 * reach) * (high - low)
            before[old_id] = after[new_id] = drawn.clamp(low, high)
        try:
            _compute(island.old, program, before)
            _compute(island.new, shipped, after)
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return None  # An op is not elementwise, reads something else, or takes other arguments.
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
            low, high = _range_of(operand, side)
            # The op before may have a clamp fused into it.
            bounds: Any = settings(maker, shipped.graph).get("bounds") if maker else None
            yield ids, (max(low, bounds[0]), min(high, bounds[1])) if bounds else (low, high)


def is_suspect(island: Island, ledger: Ledger) -> bool:
    """Whether the file has other ops there than lowering would make. That proves nothing yet."""
    program, shipped = ledger.pairs.old, ledger.pairs.new
    varying = without_constants(island, ledger.pairs)
    if not varying.looks_lowered:
        # An op that is not elementwise may have become a view.
        return bool(varying.new) or any(map(_is_elementwise, varying.old))
    backends = {backend_defining(op) for op in varying.new if op.spec.is_kernel}
    for op in varying.old:
        # Where its inputs are paired, an op that the backend has would have been paired too.
        is_known = any(work_of(op) in families_of(backend) for backend in backends)
        sources = (program.views.source_of(operand) for operand in op.operands)
        has_inputs = all(tensor.is_static or tensor.id in program.partner for tensor in sources)
        if op.id not in program.link and is_known and has_inputs and _is_elementwise(op):
            return shipped.is_fully_described
    return False


def _is_elementwise(op: Op) -> bool:
    name = op.family if op.spec.is_kernel else op.kind
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # torch has forgotten to tag hardswish.
    return name == "hardswish" or any(torch.Tag.pointwise in each.tags for each in overloads)


def _range_of(operand: Operand, side: Side) -> Range:
    encoding = side.views.read_as(operand)
    summary = encoding.summary if encoding else None
    if summary is None or summary.real_min is None or summary.real_max is None:
        return UNBOUNDED
    return summary.real_min, summary.real_max


def _compute(ops: Sequence[Op], side: Side, values: dict[str, Tensor]) -> None:
    """`values` has the tensors that the ops read from outside, and gets their results."""
    for op in map(in_aten_terms, ops):
        result = side.graph.tensor[op.results[0]]
        if not _is_elementwise(op) or not (result.encodings or is_real(result.dtype)):
            raise TypeError
        arguments: dict[str, Any] = {n: x for n, x in op.arguments.items() if x != ANY_VALUE}
        for operand in op.operands:
            number = side.views.number(operand)
            source = side.views.source(operand.tensor)
            arguments[operand.name] = (
                values[source].clone() if number is None else torch.tensor(number)
            )
        if op.spec.is_kernel:
            tensors = [arguments.pop(operand.name) for operand in op.operands]
            bounds = arguments.pop("min", -math.inf), arguments.pop("max", math.inf)
            computed = tensors[0]
            if op.family != "clamp":
                computed = getattr(torch.ops.aten, op.family)(*tensors, **arguments)
            values[result.id] = computed.clamp(*bounds)
        else:
            values[result.id] = getattr(torch.ops.aten, op.kind)(**arguments)
