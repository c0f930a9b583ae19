"""A place is what one card of the default picture stands for.

In a stack, that is the units that do the same work in each block. Where a picture is still too
long, neighbouring places are closed into one.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from msgspec import Struct

from torchgraphviz.ir import Graph
from torchgraphviz.ir.op import unnumbered
from torchgraphviz.view.blocks import Block, Stack, signature
from torchgraphviz.view.ordering import depth_first
from torchgraphviz.view.paths import common_path, is_within
from torchgraphviz.view.units import Unit, called_function


class CardPlace(Struct, eq=False):
    by_block: list[list[Unit]]
    """Its units in each block of its stack. Outside a stack there is one list."""
    path: str
    """Its module, from that of its block."""

    @property
    def units(self) -> list[Unit]:
        return [unit for units in self.by_block for unit in units]

    @property
    def key(self) -> str:
        return self.units[0].key

    @property
    def has_layer(self) -> bool:
        return any(unit.is_layer for unit in self.units)


def stacked_places(stack: Stack, graph: Graph) -> list[CardPlace]:
    """Lines the blocks up as lines of text are in a diff, which keeps every block's own order."""
    labels = {unit: _label(unit, block, graph) for block in stack for unit in block.units}
    runs = [tuple(labels[unit] for unit in block.units) for block in stack]
    counts = Counter(runs)
    usual = counts.most_common(1)[0][0]
    places: list[tuple[_Label, CardPlace]] = []
    # The most usual block comes first, so that the others are lined up with it.
    for number in sorted(range(len(stack)), key=lambda index: -counts[runs[index]]):
        units = stack[number].units
        if stack[number].path and runs[number] != usual:
            units = _in_usual_order(units, labels, usual)
        partners = dict(_paired([label for label, _ in places], [labels[unit] for unit in units]))
        merged, done = [], 0
        for index, unit in enumerate(units):
            label = labels[unit]
            if index in partners:
                merged += places[done : partners[index] + 1]
                done = partners[index] + 1
            else:
                merged.append((label, CardPlace([[] for _ in stack], label[0])))
            merged[-1][1].by_block[number].append(unit)
        places = merged + places[done:]
    if not stack[0].path:
        # The blocks are no modules, but their ops may have some, as when one is called again.
        for _, place in places:
            paths = {_without_numbers(unit.path) for unit in place.units}
            place.path = paths.pop() if len(paths) == 1 else ""
    return [place for _, place in places]


_Label = tuple[str, Hashable, Hashable]


def _label(unit: Unit, block: Block, graph: Graph) -> _Label:
    """A unit between two blocks goes by its path without numbers, since those differ."""
    work, shape = signature(unit, graph)
    if not block.path:
        return "", work, shape
    if is_within(unit.path, block.path):
        path = unit.path[len(block.path) + 1 :]
    else:
        path = _without_numbers(unit.path.removeprefix(common_path([unit.path, block.path])))
    # A layer of one name is one place, whichever op it was exported or lowered as.
    return (path, "layer", None) if unit.is_layer and path else (path, work, shape)


def _in_usual_order(
    units: Sequence[Unit], labels: Mapping[Unit, _Label], usual: Sequence[_Label]
) -> list[Unit]:
    """Puts the units in the usual order, as far as their edges allow.

    Out of order, one layer would get two places that each lack it.
    """
    positions = {label: usual.index(label) for label in usual if usual.count(label) == 1}
    ranks, rank = {}, -1
    for unit in units:
        # A unit that the usual block has not, or has twice, stays behind the one before it.
        ranks[unit] = rank = positions.get(labels[unit], rank)

    def sources_of(unit: Unit) -> list[Unit]:
        return sorted(filter(ranks.__contains__, unit.sources), key=ranks.__getitem__)

    return depth_first(sorted(units, key=ranks.__getitem__), sources_of)


def _without_numbers(path: str) -> str:
    return ".".join(filter(None, unnumbered(path).split(".")))


def _paired(known: Sequence[_Label], new: Sequence[_Label]) -> Iterator[tuple[int, int]]:
    """Positions in `new` and in `known`. What is left over pairs up if only its widths differ."""
    if known == new:
        yield from enumerate(range(len(new)))
        return
    for tag, i, i_end, j, j_end in SequenceMatcher(None, known, new, False).get_opcodes():
        if tag in ("equal", "replace"):
            rough = [label[:2] for label in known[i:i_end]], [label[:2] for label in new[j:j_end]]
            for a, b, size in SequenceMatcher(None, *rough, False).get_matching_blocks():
                yield from ((j + b + step, i + a + step) for step in range(size))


def closed_between_layers(places: Sequence[CardPlace], keeps_modules: bool) -> list[CardPlace]:
    """Each run of places without a layer becomes one, or one for each of its modules."""

    def run_of(place: CardPlace) -> Hashable:
        unit = place.units[0]
        if place.has_layer or unit.ops[0].precision == "unknown" or unit.ops[0].role == "mismatch":
            return place
        return (place.path, called_function(unit.ops[0])) if keeps_modules else None

    closed = []
    for _, grouped in groupby(places, run_of):
        run = list(grouped)
        others = (unit for place in places if place not in run for unit in place.units)
        read_outside = {source for unit in others for source in unit.sources}
        start = 0
        for stop, place in enumerate(run, 1):
            # A residual that left a card before its end would seem to carry the card's result.
            if stop == len(run) or not read_outside.isdisjoint(place.units):
                closed.append(_closed(run[start:stop]))
                start = stop
    return closed


def closed_to(places: Sequence[CardPlace], most: int) -> list[CardPlace]:
    """Runs of at most that many places become one. They part between modules where they can."""
    positions = {unit: index for index, place in enumerate(places) for unit in place.units}
    crossing = [0] * len(places)
    for index, place in enumerate(places):
        sources = {positions.get(source, index) for unit in place.units for source in unit.sources}
        for cut in range(min(sources, default=index) + 1, index + 1):
            crossing[cut] += 1
    depths = [0] + [_depth(common_path([a.path, b.path])) for a, b in pairwise(places)]
    closed = []
    pending = [(0, len(places))]
    while pending:
        start, stop = pending.pop()
        if stop - start <= most:
            closed.append(_closed(places[start:stop]))
            continue
        # A cut near an end would leave a sliver, and as many cards as before.
        margin = (stop - start) // 5
        cut = min(
            range(start + 1 + margin, stop - margin),
            key=lambda at: (depths[at], crossing[at], abs(start + stop - 2 * at)),
        )
        pending += [(cut, stop), (start, cut)]
    return closed


def _depth(path: str) -> int:
    return len(path.split(".")) if path else 0


def _closed(run: Sequence[CardPlace]) -> CardPlace:
    if len(run) == 1:
        return run[0]
    columns = zip(*(place.by_block for place in run), strict=True)
    by_block = [[unit for units in column for unit in units] for column in columns]
    return CardPlace(by_block, common_path(place.path for place in run))
