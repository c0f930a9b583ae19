"""Puts units in an order in which each block is one stretch, and like blocks read alike.

The graph's own order will not do, since lowering schedules like blocks differently. This one
follows the operands back from the output.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar

from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.view.units import Unit

_Node = TypeVar("_Node", bound=Hashable)


def in_flow_order(units: Sequence[Unit]) -> list[Unit]:
    """The units come, and are returned, each after its sources."""
    depths: dict[Unit, int] = {}
    carrying = {unit for unit in units if unit.tensor and unit.tensor.role != "state"}
    for unit in units:
        depths[unit] = max((depths[source] + 1 for source in unit.sources), default=0)
        if unit.is_layer or not carrying.isdisjoint(unit.sources):
            carrying.add(unit)

    def sources_of(unit: Unit) -> list[Unit]:
        # A head that gathers every stage of a backbone would otherwise come between the stages.
        if any(op.family == "concat" for op in unit.ops):
            return sorted(unit.sources, key=lambda source: -depths[source])
        # What carries none of the model's values, such as a loop's counter, would otherwise come
        # before all earlier blocks.
        return sorted(unit.sources, key=lambda source: source not in carrying)

    results = [unit for unit in units if unit.output and unit.output.role == "output"]
    roots = [*results[:1], *(unit for unit in units if unit.is_layer)]
    ordered = depth_first(roots, sources_of)
    if hubs := _read_far_apart(ordered):
        ordered = depth_first([*hubs, *roots], sources_of)
    return ordered if len(ordered) == len(units) else _with_the_rest(ordered, units)


def _read_far_apart(ordered: Sequence[Unit]) -> list[Unit]:
    """The units that layers read with other layers between them, the farthest first.

    An encoder's result is one. Unless it is finished first, the whole encoder lands in the middle
    of the decoder's first block.
    """
    counts = dict(zip(ordered, accumulate(unit.is_layer for unit in ordered), strict=True))
    between = {}
    for unit, readers in unit_readers(ordered).items():
        layers = [counts[reader] for reader in readers if reader.is_layer]
        if layers and (others := layers[-1] - layers[0] + 1 - len(layers)):
            between[unit] = others
    return sorted(between, key=lambda unit: -between[unit])


def _with_the_rest(ordered: Sequence[Unit], units: Sequence[Unit]) -> list[Unit]:
    """All else, such as a write to a cache, comes right after the last unit that it reads."""
    positions = {unit: (index, 0) for index, unit in enumerate(ordered)}
    module_ends: dict[str, int] = {}
    for index, unit in enumerate(ordered):
        module_ends |= dict.fromkeys(enclosing_paths(unit.path) if unit.path else (), index)
    for number, unit in enumerate(units, 1):
        if unit not in positions:
            after = max((positions[source][0] for source in unit.sources), default=-1)
            if after < 0:
                # What reads only state, as a batch norm's counter does, stays with its module.
                paths = reversed(enclosing_paths(unit.path))
                after = next((module_ends[path] for path in paths if path in module_ends), -1)
            positions[unit] = after, number
    return sorted(units, key=positions.__getitem__)


def unit_readers(units: Sequence[Unit]) -> dict[Unit, list[Unit]]:
    readers: dict[Unit, list[Unit]] = defaultdict(list)
    for unit in units:
        for source in unit.sources:
            readers[source].append(unit)
    return readers


def depth_first(
    roots: Iterable[_Node], sources_of: Callable[[_Node], Sequence[_Node]]
) -> list[_Node]:
    """All that the roots depend on, each after its sources. Graphs are too deep to recurse."""
    ordered = []
    seen = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        path = [(root, iter(sources_of(root)))]
        while path:
            for source in path[-1][1]:
                if source not in seen:
                    seen.add(source)
                    path.append((source, iter(sources_of(source))))
                    break
            else:
                ordered.append(path.pop()[0])
    return ordered
