"""Tries the elementwise ops that reading could not match on some values, apart from the model.

Inside a quantized delegate nothing is traced, and a residual may water a wrong activation down to
less than the noise. Each side's ops are known, though, and torch can compute both:

    program   x ── silu ────────── y
    file      x ── Sigmoid, Mul ── y          the same function, whatever surrounds it
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.compare.arguments import in_aten_terms
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.pairing import Side, without_constants
from torchgraphviz.compare.steps import Island
from torchgraphviz.dialects import backend_defining, families_of, work_of
from torchgraphviz.dialects.rows import ANY_VALUE
from torchgraphviz.ir import Op, Operand, is_real
from torchgraphviz.run.closeness import closeness_of

_VALUES = 1024
_USUAL_RANGE = (-4.0, 4.0)


def probed_db(island: Island, ledger: Ledger) -> float | None:
    """The SQNR of a delegate's ops against the program's. None unless both can be tried."""
    program, shipped = ledger.pairs.old, ledger.pairs.new
    if not (island.old and island.new and shipped.is_fully_described):
        return None
    ends = island.old[-1].results[:1] + island.new[-1].results[:1]
    if ends not in ledger.trusted or not all(op.spec.is_kernel for op in island.new):
        return None
    generator = torch.Generator().manual_seed(0)
    before: dict[str, Tensor] = {}
    after: dict[str, Tensor] = {}
    for operand in (operand for op in island.old for operand in op.operands):
        source = program.views.source_of(operand)
        partner = program.partner.get(source.id, "")
        if (source.id, partner) in ledger.trusted and source.id not in before:
            low, high = _range_of(operand, program)
            drawn = torch.empty(_VALUES).uniform_(low, high, generator=generator)
            before[source.id] = after[partner] = drawn
    try:
        wanted, given = _result(island.old, program, before), _result(island.new, shipped, after)
    except (AttributeError, LookupError, RuntimeError, TypeError):
        return None  # An op is not elementwise, reads something else, or takes other arguments.
    return closeness_of(wanted[:, None], given[:, None]).score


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


def _range_of(operand: Operand, side: Side) -> tuple[float, float]:
    encoding = side.views.read_as(operand)
    summary = encoding.summary if encoding else None
    if summary is None or summary.real_min is None or summary.real_max is None:
        return _USUAL_RANGE
    is_finite = math.isfinite(summary.real_max - summary.real_min)
    return (summary.real_min, summary.real_max) if is_finite else _USUAL_RANGE


def _result(ops: Sequence[Op], side: Side, values: dict[str, Tensor]) -> Tensor:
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
            function: Any = reduce(getattr, op.target.split("."), torch.ops)
            values[result.id] = function(**arguments)
    return values[ops[-1].results[0]].expand(_VALUES)
