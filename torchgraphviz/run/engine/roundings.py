"""The places where a run rounds a tensor, which can be switched off, and which go together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from torchgraphviz.ir import Graph, Op, is_real
from torchgraphviz.ir.families import ACTIVATIONS, KEEPS_VALUES, PRODUCTS
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.sharing import SharedScales
from torchgraphviz.quant.chains import Rounding, roundings_in
from torchgraphviz.run.engine.model import Model

UNBOUNDED = (-math.inf, math.inf)
_TAKES_FRACTIONS = (
    KEEPS_VALUES | PRODUCTS | {"embedding", "add", "sub", "mul", "sum", "noise", "size"}
)
"""Given unrounded numbers in place of the stored ones, these compute the unrounded result."""


def roundings(model: Model) -> list[Rounding]:
    """The roundings of the model's method that a run can see, in graph order."""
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

    seen = [rounding for rounding in roundings_in(graph, model.facts) if is_seen(rounding)]
    for rounding in seen:
        rounding.is_simulated |= not model.flat.observers.isdisjoint(rounding.restored)
    position, nodes = model.schedule.position, model.flat.nodes
    return sorted(seen, key=lambda rounding: position[nodes[rounding.source or rounding.tensor]])


def activation_bounds(graph: Graph, id: str) -> tuple[float, float]:
    """What survives, if only clamping activations read the tensor."""
    readers = graph.consumers(id)
    if not readers or id in graph.returned or any(op.family not in ACTIVATIONS for op in readers):
        return UNBOUNDED
    lows, highs = zip(*map(result_bounds, readers), strict=True)
    return min(lows), max(highs)


class Decision(Struct, frozen=True, eq=False):
    """One choice of a quantizer: a weight's encoding, or the one that some activations share."""

    roundings: tuple[Rounding, ...]
    repeats: frozenset[Rounding]
    """The roundings that add no error, as they only move values that another has rounded."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rounding.tensor for rounding in self.roundings))


def decisions_of(roundings: Sequence[Rounding], graph: Graph) -> list[Decision]:
    shared, groups = SharedScales(graph), defaultdict(list)
    for rounding in roundings:
        groups[shared.first(rounding.tensor, rounding.written)].append(rounding)
    decisions = []
    for group in groups.values():
        # The first always counts, since the tensor that it repeats may be out of a run's reach.
        repeats = (
            rounding
            for rounding in group[1:]
            if (rounding.tensor, rounding.read) in shared.repeats
            and rounding.read == rounding.written
        )
        decisions.append(Decision(tuple(group), frozenset(repeats)))
    return decisions


def carrying_stored_numbers(roundings: Sequence[Rounding], graph: Graph) -> set[str]:
    """Integer tensors that only reshape or shift these stored numbers, and so switch with them."""
    sources = {rounding.tensor for rounding in roundings if not rounding.restored}
    found: set[str] = set()
    for op in graph.ops:
        first = op.operands[0].tensor if op.operands else None
        if op.family in KEEPS_VALUES | {"add", "sub"} and (first in sources or first in found):
            found.update(id for id in op.results if not is_real(graph.tensor[id].dtype))
    return found


def switchable(roundings: Sequence[Rounding], graph: Graph) -> Iterator[Rounding]:
    """The roundings for which no op will miss the stored numbers.

    Either all of them are dequantized again, or plain arithmetic reads them, which takes unrounded
    numbers as well. A packed kernel, an integer cache or an integer output does neither.
    """
    users: dict[str, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for _, id in op.references():
            users[id].append(op)
    returned = {output.tensor for output in graph.outputs}
    restored = {id for rounding in roundings for id in rounding.restored}

    def reached(ids: Iterable[str], ends: set[str] | None) -> Iterator[Op | None]:
        """The ops up to `ends`, or else up to real values. None stands for an output."""
        for id in ids:
            if id in returned:
                yield None
            for op in users[id]:
                yield op
                if ends is None:
                    later = [
                        result for result in op.results if not is_real(graph.tensor[result].dtype)
                    ]
                else:
                    later = [result for result in op.results if result not in ends]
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
