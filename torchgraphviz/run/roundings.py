"""The places where a run rounds a tensor, which can be switched off, and which go together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchgraphviz.ir import Encoding, Graph, Op, Operand, is_real
from torchgraphviz.ir.families import ACTIVATIONS, KEEPS_VALUES, LAYOUT, PRODUCTS
from torchgraphviz.ir.flow import result_bounds, upstream
from torchgraphviz.quant.evidence import Conversion, Stated
from torchgraphviz.run.model import Model

UNBOUNDED = (-math.inf, math.inf)
_BEFORE_SOFTMAX = LAYOUT | {"concat", "add", "mul", "div", "where", "masked_fill", "maximum"}
_STAYS_ON_THE_GRID = KEEPS_VALUES | {"concat", "relu"}
_SHARES_AN_OBSERVER = _STAYS_ON_THE_GRID | ACTIVATIONS | {"average", "upsample"}
_TAKES_FRACTIONS = (
    KEEPS_VALUES | PRODUCTS | {"embedding", "add", "sub", "mul", "sum", "noise", "size"}
)
"""Given unrounded numbers in place of the stored ones, these compute the unrounded result."""
_Key = tuple[str, Encoding | None]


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


@dataclass(frozen=True, eq=False)
class Decision:
    """One choice of a quantizer: a weight's encoding, or the one that some activations share."""

    roundings: tuple[Rounding, ...]
    repeats: frozenset[Rounding]
    """Those that add no error, as they only move values that another has rounded."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.tensor for each in self.roundings))


def grouped(roundings: Sequence[Rounding], graph: Graph) -> list[Decision]:
    """Equal scales alone do not make one decision: every sigmoid may have the same."""
    leaders: dict[_Key, _Key] = {(r.tensor, r.written): (r.tensor, r.written) for r in roundings}

    def leader(key: _Key) -> _Key:
        while leaders[key] != key:
            key = leaders[key]
        return key

    def join(first: _Key, second: _Key) -> bool:
        is_shared = first in leaders and second in leaders and first[1] == second[1]
        if is_shared and first[1] and first[1].is_static:
            leaders[leader(first)] = leader(second)
            return True
        return False

    repeats = set()
    for op in graph.ops:
        inputs = [_rounded_last(operand, graph) for operand in op.operands]
        if op.family in _SHARES_AN_OBSERVER:
            inputs = inputs if op.family == "concat" else inputs[:1]
            for result in ((id, e) for id in op.results for e in graph.tensor[id].encodings):
                joined = [join(each, result) for each in inputs]
                if joined and all(joined) and op.family in _STAYS_ON_THE_GRID:
                    repeats.add(result)
        elif op.family not in PRODUCTS and len(inputs) > 1:
            # Some backends need one scale for both sides of an addition or comparison.
            join(inputs[-2], inputs[-1])
    groups = defaultdict(list)
    for rounding in roundings:
        groups[leader((rounding.tensor, rounding.written))].append(rounding)
    return [
        Decision(
            tuple(group),
            frozenset(r for r in group if (r.tensor, r.read) in repeats and r.read == r.written),
        )
        for group in groups.values()
    ]


def _rounded_last(operand: Operand, graph: Graph) -> _Key:
    found = (each for each in upstream(operand, graph, KEEPS_VALUES) if each.encoding)
    rounded = next(found, operand)
    return rounded.tensor, rounded.encoding


def carrying_stored_numbers(roundings: Sequence[Rounding], graph: Graph) -> set[str]:
    """Integer tensors that only reshape or shift these stored numbers, and so switch with them."""
    sources = {each.tensor for each in roundings if not each.restored}
    found: set[str] = set()
    for op in graph.ops:
        first = op.operands[0].tensor if op.operands else None
        if op.family in KEEPS_VALUES | {"add", "sub"} and (first in sources or first in found):
            found.update(id for id in op.results if not is_real(graph.tensor[id].dtype))
    return found


def switchable(roundings: Sequence[Rounding], graph: Graph) -> Iterator[Rounding]:
    """Those for which no op will miss the stored numbers.

    Either all of them are dequantized again, or plain arithmetic reads them, which takes unrounded
    numbers as well. A packed kernel, an integer cache or an integer output does neither.
    """
    users: dict[str, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for _, id in op.references():
            users[id].append(op)
    returned = {output.tensor for output in graph.outputs}
    restored = {id for each in roundings for id in each.restored}

    def reached(ids: Iterable[str], ends: set[str] | None) -> Iterator[Op | None]:
        """The ops up to `ends`, or else up to real values. None stands for an output."""
        for id in ids:
            yield from [None] * (id in returned)
            for op in users[id]:
                yield op
                if ends is None:
                    later = [each for each in op.results if not is_real(graph.tensor[each].dtype)]
                else:
                    later = [each for each in op.results if each not in ends]
                if op.family not in ("size", "noise"):
                    yield from reached(later, ends)

    def takes_fractions(op: Op | None) -> bool:
        return bool(
            op and op.family in _TAKES_FRACTIONS and not (op.spec.scales or op.spec.is_kernel)
        )

    for rounding in roundings:
        if rounding.restored:
            ops = reached(rounding.stored, restored)
            if all(op and op.role in ("folded", "mismatch", "noise", "size") for op in ops):
                yield rounding
        elif rounding.stored and all(map(takes_fractions, reached(rounding.stored, None))):
            yield rounding
