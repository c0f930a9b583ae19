"""The places where a run rounds a tensor, found from what the recognisers reported."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torchgraphviz.ir.dtypes import is_real
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import ACTIVATIONS, LAYOUT
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.graph import Graph
from torchgraphviz.quant.facts import Conversion, Stated
from torchgraphviz.run.model import Model

UNBOUNDED = (-math.inf, math.inf)
_BEFORE_SOFTMAX = LAYOUT | {"concat", "add", "mul", "div", "where", "masked_fill", "maximum"}


@dataclass(eq=False)
class Rounding:
    """One tensor under one encoding. All ids but `tensor` may be those of folded nodes."""

    tensor: str
    written: Encoding
    read: Encoding
    """Differs from `written` where a DQ disagrees with its Q."""
    source: str | None
    """The float values. None for a weight that is stored quantized."""
    stored: list[str] = field(default_factory=list)
    """Where the stored numbers are, in the source's order."""
    restored: list[str] = field(default_factory=list)
    """Where they are dequantized, in the source's order."""
    parameters: tuple[str, ...] = ()
    """The scale and zero point, if a run computes them."""
    is_simulated: bool = False
    """The graph only observes or marks the tensor, so we round it as converting would."""


def roundings(model: Model) -> list[Rounding]:
    """Those of the model's method that a run can see, in graph order."""
    graph, raw = model.graph, model.assembly.graph

    def is_seen(rounding: Rounding) -> bool:
        source = raw.tensor.get(rounding.source or "")
        # A quantized subclass reports float32, but holds no float values.
        is_subclass = source and source.values and source.values.subclass
        is_float = source is None or source.dtype is None or is_real(source.dtype)
        is_shown = rounding.read in graph.tensor[rounding.tensor].encodings
        needed = (rounding.source or rounding.tensor, *rounding.parameters)
        return (
            is_shown
            and is_float
            and not is_subclass
            and all(id in model.flat.nodes for id in needed)
        )

    found = [each for each in _found(model) if is_seen(each)]
    position, nodes = model.schedule.position, model.flat.nodes
    return sorted(found, key=lambda each: position[nodes[each.source or each.tensor]])


def _found(model: Model) -> Iterator[Rounding]:
    graph = model.graph
    roots: dict[str, str] = {}
    unpacked: dict[str, list[str]] = defaultdict(list)
    writers: dict[str, Rounding] = {}
    found: dict[object, Rounding] = {}

    def known(rounding: Rounding) -> Rounding:
        key = rounding.tensor, rounding.written, rounding.read, rounding.source, rounding.parameters
        return found.setdefault(key, rounding)

    for fact in model.facts:
        if isinstance(fact, Stated):
            stated = Rounding(fact.tensor, fact.encoding, fact.encoding, source=fact.tensor)
            if fact.consumer is None:
                yield replace(stated, restored=[fact.tensor], is_simulated=True)
            else:
                known(stated)
        if not isinstance(fact, Conversion):
            continue
        root = roots[fact.result] = roots.get(fact.source, fact.source)
        op, encoding = graph.producer(fact.result), fact.encoding
        is_in_order = all(graph.op[id].family != "transpose" for id in fact.through)
        result = [fact.result] if is_in_order else []
        if encoding is None:
            if op and op.family == "unpack":
                unpacked[root].append(fact.result)
        elif fact.direction == "quantize":
            writer = known(Rounding(root, encoding, encoding, fact.source, parameters=fact.unread))
            writer.stored += result
            writers[fact.result] = writer
        elif fact.direction == "fake_quantize":
            fake = known(Rounding(root, encoding, encoding, fact.source, parameters=fact.unread))
            fake.restored += result
            fake.is_simulated = fact.result in model.flat.observers
        elif fact.source in writers:
            writer = writers[fact.source]
            read = encoding if encoding.is_static else writer.read
            reader = known(replace(writer, read=read, restored=[]))
            reader.restored += result if fact.source in writer.stored else []
        elif _is_stored_quantized(root, graph):
            known(Rounding(root, encoding, encoding, source=None)).restored.extend(result)
    for tensor in graph.tensors:
        if _is_stored_quantized(tensor.id, graph):
            for encoding in tensor.encodings:
                weight = known(Rounding(tensor.id, encoding, encoding, source=None))
                weight.stored = unpacked.get(tensor.id, [tensor.id])
    yield from found.values()


def _is_stored_quantized(id: str, graph: Graph) -> bool:
    tensor = graph.tensor[id]
    is_fixed = tensor.is_stored and tensor.role != "state"
    is_subclass = tensor.values is not None and tensor.values.subclass is not None
    return is_fixed and (is_subclass or not is_real(tensor.dtype))


def activation_bounds(graph: Graph, id: str) -> tuple[float, float]:
    """What survives, if only clamping activations read the tensor."""
    readers = graph.consumers(id)
    if not readers or id in graph.returned or any(op.family not in ACTIVATIONS for op in readers):
        return UNBOUNDED
    lows, highs = zip(*map(result_bounds, readers), strict=True)
    return min(lows), max(highs)


def maskable(graph: Graph) -> set[str]:
    """Tensors on their way into a softmax, where a huge negative value means "leave out"."""
    found: set[str] = set()
    for op in reversed(graph.ops):
        passes = op.family in _BEFORE_SOFTMAX and not found.isdisjoint(op.results)
        if passes or op.family in ("softmax", "log_softmax"):
            found.update(operand.tensor for operand in op.operands)
        found.update(operand.tensor for operand in op.operands if operand.name == "attn_mask")
    return found
