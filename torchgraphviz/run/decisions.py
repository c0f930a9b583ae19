"""Which roundings can be switched off, and which share a scale and so go together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torchgraphviz.ir.dtypes import is_real
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import ACTIVATIONS, KEEPS_VALUES, PRODUCTS
from torchgraphviz.ir.flow import upstream
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.run.roundings import Rounding

_STAYS_ON_THE_GRID = KEEPS_VALUES | {"concat", "relu"}
_SHARES_AN_OBSERVER = _STAYS_ON_THE_GRID | ACTIVATIONS | {"average", "upsample"}
_TAKES_FRACTIONS = (
    KEEPS_VALUES | PRODUCTS | {"embedding", "add", "sub", "mul", "sum", "noise", "size"}
)
"""Given unrounded numbers in place of the stored ones, these compute the unrounded result."""
_Key = tuple[str, Encoding | None]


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
