"""Where in a run each tensor is quantized, and which of its values matter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float, is_narrow
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op
from torchgraphviz.quant.program import RECOGNISERS, Conversion, Holding, Program, annotated_source
from torchgraphviz.readers.assemble import Assembly

_BEFORE_SOFTMAX = (
    kinds.LAYOUT | kinds.CONCATS | {"add", "mul", "div", "where", "masked_fill", "maximum"}
)
_UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Site:
    """`source` has been quantized once `trigger` is computed. Both are ids of the raw view."""

    tensor: str
    source: str
    trigger: str
    written: Encoding
    read: Encoding
    """Differs from `written` where a DQ disagrees with its Q."""
    parameters: tuple[str, ...] = ()
    """Ids of the scale and zero point that a run computes."""
    is_simulated: bool = False
    """The graph only marks the tensor, or would go on learning its scale: we quantize it."""


def sites(assembly: Assembly, graph: Graph) -> list[Site]:
    """One for each float tensor and encoding, and every one where we do the quantizing."""
    found: dict[object, Site] = {}
    for site in _candidates(assembly):
        tensor = graph.tensor[site.tensor]
        source = assembly.graph.tensor[site.source]
        # A quantized subclass reports float32, but holds no float values.
        is_subclass = source.values is not None and source.values.subclass is not None
        is_real = source.dtype is None or (is_float(source.dtype) and not is_narrow(source.dtype))
        if site.read in tensor.encodings and is_real and not is_subclass:
            found.setdefault((site.tensor, site.read, site.is_simulated and site.trigger), site)
    return list(found.values())


def _candidates(assembly: Assembly) -> Iterator[Site]:
    program = Program(assembly.graph, assembly.annotations)
    for tensor in assembly.graph.tensors:
        if tensor.role != "activation":
            yield from (_held(f) for f in annotated_source(tensor, program) if type(f) is Holding)
    roots: dict[str, str] = {}
    writers: dict[str, Site] = {}
    for op in assembly.graph.ops:
        for fact in (fact for recogniser in RECOGNISERS for fact in recogniser(op, program)):
            if isinstance(fact, Holding):
                yield _held(fact)
                continue
            root = roots[fact.result] = roots.get(fact.source, fact.source)
            if fact.encoding is None:
                continue
            if fact.direction != "dequantize":
                site = writers[fact.result] = _converted(root, fact, fact.encoding, op)
                yield site
            elif (writer := writers.get(fact.source)) and fact.encoding.is_static:
                yield replace(writer, read=fact.encoding)


def _held(fact: Holding) -> Site:
    id, encoding = fact.tensor, fact.encoding
    return Site(id, id, id, encoding, encoding, is_simulated=fact.consumer is None)


def _converted(root: str, fact: Conversion, encoding: Encoding, op: Op) -> Site:
    is_observer = op.target.startswith("observer.") or "running_min" in op.arguments
    return Site(root, fact.source, fact.result, encoding, encoding, fact.unread, is_observer)


def activation_bounds(graph: Graph, id: str) -> tuple[float, float]:
    """What survives, if only clamping activations read the tensor."""
    bounds = [_bounds(op) for op in graph.consumers(id)]
    if not bounds or any(out.operand and out.operand.tensor == id for out in graph.outputs):
        return _UNBOUNDED
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _bounds(op: Op) -> tuple[float, float]:
    defaults = {"relu": (0, math.inf), "relu6": (0, 6), "hardtanh": (-1, 1)}.get(op.kind)
    if defaults is None and op.kind not in ("clamp", "clip", "clamp_min", "clamp_max"):
        return _UNBOUNDED
    low, high = (
        op.arguments.get(name, op.arguments.get(f"{name}_val", default))
        for name, default in zip(("min", "max"), defaults or _UNBOUNDED, strict=True)
    )
    return (
        low if isinstance(low, int | float) else -math.inf,
        high if isinstance(high, int | float) else math.inf,
    )


def maskable(graph: Graph) -> set[str]:
    """Tensors on their way into a softmax, where a huge negative value means "leave out"."""
    found: set[str] = set()
    for op in reversed(graph.ops):
        passes = op.kind in _BEFORE_SOFTMAX and not found.isdisjoint(op.results)
        if passes or "softmax" in op.kind:
            found.update(operand.tensor for operand in op.operands)
        found.update(operand.tensor for operand in op.operands if operand.name == "attn_mask")
    return found
