"""Why a shipped file is as large as it is, and how much memory it needs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.storage import MemoryPlan, Part, Slot

NOT_PLANNED = "A delegate's own memory is not in the plan"


def has_delegate(graph: Graph) -> bool:
    return any(scope.kind == "delegate" for scope in graph.scopes)


def bytes_by_kind(parts: Iterable[Part]) -> list[tuple[str, int]]:
    """The largest first."""
    totals: Counter[str] = Counter()
    for part in parts:
        totals[part.kind] += part.bytes
    return totals.most_common()


def arena_bytes(plan: MemoryPlan) -> Counter[str]:
    """What the application must provide, by method."""
    totals: Counter[str] = Counter()
    for arena in plan.arenas:
        totals[arena.method] += arena.bytes
    return totals


def with_live_bytes(plan: MemoryPlan) -> list[tuple[Slot, int]]:
    """Slots in the order they are first written, each with all the bytes that are then alive.

    The peak is among these, since only writing a tensor can raise the total.
    """
    by_method = defaultdict(list)
    for slot in plan.slots:
        by_method[slot.method].append(slot)
    found = []
    for slots in by_method.values():
        changes: Counter[int] = Counter()
        for slot in slots:
            changes[slot.first] += slot.bytes
            changes[slot.last + 1] -= slot.bytes
        times = sorted(changes)
        alive = dict(zip(times, accumulate(changes[time] for time in times), strict=True))
        found += [(slot, alive[slot.first]) for slot in sorted(slots, key=lambda s: s.first)]
    return found


def with_scale_parts(graph: Graph) -> Graph:
    """A constant turns out to be a weight's scales only once quantization is recognised."""
    if not graph.parts:
        return graph
    weights: dict[str, str] = {}
    for op in graph.ops:
        stored = [graph.tensor[id] for _, id in op.references() if graph.tensor[id].is_stored]
        if weight := next((tensor for tensor in stored if tensor.encodings), None):
            weights |= {tensor.id: weight.id for tensor in stored if tensor.is_folded}

    def settled(part: Part) -> Part:
        if part.kind != "weights" or not part.tensors or not weights.keys() >= set(part.tensors):
            return part
        owners = tuple(dict.fromkeys(weights[id] for id in part.tensors))
        return replace(part, kind="scales", tensors=owners)

    return replace(graph, parts=tuple(map(settled, graph.parts)))
