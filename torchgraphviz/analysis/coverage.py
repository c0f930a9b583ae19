"""How much of a graph is quantized, and who runs it.

A program and its file have the same share of multiply-adds. In a tiny model their shares of weight
bytes can differ by a few points, since a file stores equal weights once and does not say that a
vector, such as a norm's gain, was a parameter.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.analysis.cost import has_delegate, macs_of, may_multiply
from torchgraphviz.ir import Finding, Graph, Op, Tensor
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted
from torchgraphviz.ir.weights import packed_bytes


class Share(NamedTuple):
    quantized: int
    total: int

    def __str__(self) -> str:
        """Neither 0% nor 100% unless it is exactly that."""
        percent = round(100 * self.quantized / self.total)
        return f"{min(max(percent, 1), 99) if 0 < self.quantized < self.total else percent}%"


class Coverage(Struct, frozen=True):
    ops: Share
    unknown_ops: int
    weight_bytes: Share
    """It leaves out the layers' biases.

    Its total is 0 where a compiled delegate holds some weights.
    """
    macs: Share | None
    """None if sizes are symbolic, or the work or precision of some op is unknown."""


def coverage_of(graph: Graph) -> Coverage:
    ops = compute_ops(graph)
    quantized = [op for op in ops if op.precision == "quantized"]
    weights = [] if _hides_weights(graph) else used_weights(graph)
    # Whether a bias is an integer is the backend's affair, and changes on the way to the file.
    biases = {bias.tensor for op in ops if op.family in PRODUCTS and (bias := op.operand("bias"))}
    sizes = [
        (weight_size(tensor), is_quantized(tensor)) for tensor in weights if tensor.id not in biases
    ]
    macs = {op.id: macs_of(op, graph) for op in ops if may_multiply(op)}
    known = {id: count for id, count in macs.items() if isinstance(count, int)}
    by_macs = Share(sum(known.get(op.id, 0) for op in quantized), sum(known.values()))
    is_known = all(id in known and graph.op[id].precision != "unknown" for id in macs)
    return Coverage(
        ops=Share(len(quantized), len(ops)),
        unknown_ops=sum(op.precision == "unknown" for op in ops),
        weight_bytes=Share(sum(n for n, counts in sizes if counts), sum(n for n, _ in sizes)),
        macs=by_macs if is_known else None,
    )


def compute_ops(graph: Graph) -> list[Op]:
    """Ops that compute with real values, as opposed to moving them or working out indices."""
    return [op for op in graph.ops if op.role == "compute" and op.precision != "integer"]


def used_weights(graph: Graph) -> list[Tensor]:
    """Parameters and quantized constants. One that is computed stands for those it is made of."""
    made_into = {
        tensor.id
        for tensor in graph.tensors
        if tensor.is_static and tensor.encodings and not tensor.is_stored
    }
    if made_into:
        for op in reversed(graph.ops):
            if not made_into.isdisjoint(op.results):
                made_into.update(operand.tensor for operand in op.operands)
    weights = []
    for tensor in graph.tensors:
        if not tensor.is_static or tensor.is_folded or tensor.is_unused:
            continue
        if tensor.encodings or _is_learned(tensor):
            readers = graph.consumers(tensor.id)
            if any(made_into.isdisjoint(op.results) for op in readers):
                weights.append(tensor)
    each_once: dict[str, Tensor] = {}
    for weight in weights:
        each_once.setdefault(graph.first_copy(weight.id), weight)
    return list(each_once.values())


def _is_learned(tensor: Tensor) -> bool:
    """A .pte does not tell its parameters from other constants, but none is an index or a mask."""
    return tensor.role == "parameter" and tensor.dtype not in ("int64", "bool")


def packed_size(graph: Graph) -> int | None:
    """The packed bytes of all weights. None if any is unknown or hidden."""
    sizes = [packed_bytes(weight) for weight in used_weights(graph)]
    return None if None in sizes or _hides_weights(graph) else sum(filter(None, sizes))


def _hides_weights(graph: Graph) -> bool:
    return any(op.family == "delegate" and op.is_shown for op in graph.ops)


def weight_size(weight: Tensor) -> int:
    """Its packed size, or as it is stored where its width is unknown."""
    if weight.encodings and weight.encodings[0].saw_no_data:
        # Calibration will choose the scales, but not how many there are.
        encoding = weight.encodings[0]
        scales = np.ones(math.prod(encoding.block_counts(weight.shape or ()) or ()))
        calibrated = replace(encoding, scales=scales, zero_points=0 * scales, scale_dtype="float32")
        weight = replace(weight, encodings=(calibrated,))
    return packed_bytes(weight) or weight.nbytes or 0


def is_quantized(tensor: Tensor) -> bool:
    return any(not encoding.is_off for encoding in tensor.encodings)


def fallback_ops(graph: Graph, ms: Mapping[str, float] = {}) -> list[Op]:
    """The ops outside every delegate, in a program that has one. The most costly come first.

    That goes by their time, where `ms` has it by id, and then by their MACs and their size.
    """
    if not has_delegate(graph):
        return []

    def cost(op: Op) -> tuple[float, int, bool, int]:
        macs = macs_of(op, graph)
        written = sum(graph.tensor[id].nbytes or 0 for id in op.results)
        # A size that varies leaves the MACs unknown, but they are more than none.
        count = macs if isinstance(macs, int) else int(may_multiply(op))
        return ms.get(op.id, 0), count, op.role == "compute" and op.precision != "integer", written

    outside = (op for op in graph.ops if op.is_shown and not backend_of(op, graph))
    return sorted(outside, key=cost, reverse=True)


def ops_by_backend(graph: Graph) -> dict[str | None, Counter[str]]:
    """How often each backend, or None for the fallback, runs each op."""
    found: dict[str | None, Counter[str]] = defaultdict(Counter)
    for op in graph.ops:
        if op.is_shown:
            found[backend_of(op, graph)][op.title] += 1
    return found


def headline(graph: Graph, findings: Sequence[Finding] = ()) -> str:
    coverage = coverage_of(graph)
    # Nothing is known of what a compiled delegate holds, so it counts neither way.
    compiled = sum(op.family == "delegate" for op in compute_ops(graph))
    total = coverage.ops.total - compiled
    noun = "other compute op" if compiled else "compute op"
    ops = f"{coverage.ops.quantized:,} of {counted(total, noun)}"
    parts = [f"{ops} quantized"]
    shares = {"multiply-adds": coverage.macs, "weight bytes": coverage.weight_bytes}
    if any(share and share.quantized for share in shares.values()):
        texts = (f"{share} of {noun}" for noun, share in shares.items() if share and share.total)
        parts = [f"{' and '.join(texts)} quantized ({ops})"]
    if compiled:
        parts = [f"{counted(compiled, 'compiled delegate')}", *(parts if total else [])]
    if unknown := coverage.unknown_ops - compiled:
        parts.append(f"{counted(unknown, 'op')} of unknown precision")
    if delegates := sum(scope.kind == "delegate" for scope in graph.scopes) - compiled:
        taken = sum(backend_of(op, graph) is not None for op in compute_ops(graph)) - compiled
        parts.append(f"{counted(delegates, 'delegate')} with {counted(taken, 'compute op')}")
    counts = Counter(finding.severity for finding in findings)
    parts += [counted(counts[level], level) for level in SEVERITIES[:2] if counts[level]]
    parts += [str(symbol) for symbol in graph.symbols if not symbol.is_data_dependent]
    return " · ".join(parts)
