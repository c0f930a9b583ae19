"""Finds blocks from the order of the units alone, where no module names tell them.

Some op occurs once in each block. Its occurrences are the anchors, and the gaps between them are
alike. Each gap holds the tail of one block and the head of the next:

    | head  anchor  tail | head  anchor  tail |
            └────── gap ─────────┘

A gap is cut where the fewest tensors cross, which for a residual block is after its addition. Of
all such ways to cut, the one that saves the most cards wins, and the search goes on before and
after it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, pairwise

from torchgraphviz.ir import Graph
from torchgraphviz.view.units import Unit

_LEAST_LIKENESS = 0.68
"""Two blocks are alike if more than two thirds of their units pair up."""
_NOT_WORTH_A_STACK = 2
"""A stack must save more cards than this."""
_COST_OF_A_DIFFERENCE = 0.2
"""It is counted in cards. Without it, unlike parts of one block would pass for two blocks."""
_MOST_STACKS = 8
_LONGEST_BLOCK = 200
"""These two bound the time that the search takes."""
_MOST_READERS_IN_A_BLOCK = 2
"""A residual block's input has two readers: its first layer and its addition."""
_SLACK = 3
"""How many more units than usual the first or last block may have."""
_Run = tuple[int, ...]
"""Units in a row, as the numbers of their signatures."""
_Span = tuple[int, int]
"""The position of a first unit, and that after the last."""


def repeats_in(
    units: Sequence[Unit], signatures: Sequence[tuple[Hashable, Hashable]], graph: Graph
) -> list[list[int]]:
    """The positions where each stack's blocks start, and where its last one ends.

    A signature is a unit's kind of work, and its details: its kernel and whether it widens.
    """
    finder = _Finder(units, signatures, graph)
    found: list[list[int]] = []
    stretches = [(0, len(units))]
    while stretches and len(found) < _MOST_STACKS:
        start, stop = stretches.pop(0)
        if cuts := finder.best_cuts(start, stop):
            found.append(cuts)
            stretches += [(start, cuts[0]), (cuts[-1], stop)]
    return found


class _Finder:
    def __init__(
        self, units: Sequence[Unit], signatures: Sequence[tuple[Hashable, Hashable]], graph: Graph
    ) -> None:
        self._units = units
        self._exact = _numbered(signatures)
        self._rough = _numbered([work for work, _ in signatures])
        positions = {unit: index for index, unit in enumerate(units)}
        readers = defaultdict(list)
        for index, unit in enumerate(units):
            for source in filter(positions.__contains__, unit.sources):
                # A positional embedding may go to every block, and says nothing of where they end.
                if not source.is_static(graph):
                    readers[positions[source]].append(index)
        self._readers = [readers[index] for index in range(len(units))]
        """The positions of the units that read each unit, in order."""

    def best_cuts(self, start: int, stop: int) -> list[int]:
        best: list[int] = []
        most_saved: float = _NOT_WORTH_A_STACK
        candidates = list(self._recurrences(start, stop))
        candidates.sort(key=lambda found: found[-1] - found[0], reverse=True)
        for anchors in candidates:
            # No way to cut saves more cards than lie between the first anchor and the last.
            if anchors[-1] - anchors[0] <= most_saved:
                break
            for cuts in self._ways_to_cut(anchors, start, stop):
                if (saved := self._saved(cuts)) > most_saved:
                    best, most_saved = cuts, saved
        return best

    def _saved(self, cuts: Sequence[int]) -> float:
        saved = 0.0
        for first, second in pairwise(pairwise(cuts)):
            alike = self._alike(first, second)
            differing = _length(first) + _length(second) - 2 * alike
            saved += alike - _COST_OF_A_DIFFERENCE * differing
        return saved

    def _alike(self, first: _Span, second: _Span) -> float:
        """How many units of two stretches pair up. A pair that differs in its details is half."""
        a, b = slice(*first), slice(*second)
        return (
            _matches(self._exact[a], self._exact[b]) + _matches(self._rough[a], self._rough[b])
        ) / 2

    def _are_alike(self, first: _Span, second: _Span) -> bool:
        lengths = _length(first) + _length(second)
        return 2 * self._alike(first, second) >= _LEAST_LIKENESS * lengths

    def _recurrences(self, start: int, stop: int) -> Iterator[list[int]]:
        """Yields each list of anchors: the positions of one signature, with like gaps between."""
        occurrences = defaultdict(list)
        for position in range(start, stop):
            occurrences[self._exact[position]].append(position)
        for positions in occurrences.values():
            anchors = positions[:1]
            for last, position in pairwise(positions):
                gap = position - last
                if gap > _LONGEST_BLOCK or self._read_far_ahead(last, position, gap):
                    # This gap cannot be part of any block.
                    yield anchors
                    anchors = []
                elif len(anchors) > 1 and not self._are_alike(
                    (anchors[-2], last), (last, position)
                ):
                    # This gap is unlike the one before, but may be the first of another stack.
                    yield anchors
                    anchors = [last]
                anchors.append(position)
            yield anchors

    def _read_far_ahead(self, start: int, stop: int, period: int) -> list[int]:
        """The positions of the units that many later blocks read.

        Such a unit ends a stack, as the last of an encoder does, which every decoder block reads.
        """
        beyond = stop + period + _SLACK
        return [
            at
            for at in range(start, stop)
            if len(self._readers[at]) > _MOST_READERS_IN_A_BLOCK and self._readers[at][-1] > beyond
        ]

    def _crossing(self, anchors: Sequence[int]) -> list[int]:
        """How many tensors cross each position, to the same block or the next."""
        changes = [0] * (len(self._units) + 1)
        period = max(b - a for a, b in pairwise(anchors))
        for index, readers in enumerate(self._readers):
            if readers and readers[-1] - index <= period + _SLACK:
                changes[index + 1] += 1
                changes[readers[-1] + 1] -= 1
        return list(accumulate(changes))

    def _ways_to_cut(self, anchors: Sequence[int], start: int, stop: int) -> Iterator[list[int]]:
        """Yields the cuts of all blocks for each way to cut the usual gap, the latest first."""
        rough = self._rough
        crossing = self._crossing(anchors)
        gaps = list(pairwise(anchors))
        usual = Counter(rough[a:b] for a, b in gaps).most_common(1)[0][0]
        first, last = next((a, b) for a, b in reversed(gaps) if rough[a:b] == usual)
        for middle in reversed(_narrowest(crossing, first, last)):
            tail, head = rough[first:middle], rough[middle:last]
            cuts = [self._first_cut(anchors[0], head, start, crossing)]
            cuts += [self._inner_cut(gap, tail, head, crossing) for gap in gaps]
            cuts.append(self._last_cut(anchors[-1], tail, len(usual), stop, crossing))
            if not self._is_whole(cuts[-2], cuts[-1], cuts, head + tail):
                del cuts[-1]
            if not self._is_whole(cuts[0], cuts[1], cuts, head + tail):
                del cuts[0]
            yield cuts

    def _first_cut(self, anchor: int, head: _Run, start: int, crossing: Sequence[int]) -> int:
        """Where the first block starts: by the fit of its head, then by the fewest crossings."""
        earliest = max(anchor - len(head) - _SLACK, start)
        return max(
            range(anchor, earliest - 1, -1),
            key=lambda cut: (_fit(self._rough[cut:anchor], head), -crossing[cut]),
        )

    def _inner_cut(self, gap: _Span, tail: _Run, head: _Run, crossing: Sequence[int]) -> int:
        """Of the places that the fewest tensors cross, the one that best parts tail from head."""
        first, last = gap
        rough = self._rough
        return max(
            _narrowest(crossing, first, last),
            key=lambda cut: _fit(rough[first:cut], tail) + _fit(rough[cut:last], head),
        )

    def _last_cut(
        self, anchor: int, tail: _Run, period: int, stop: int, crossing: Sequence[int]
    ) -> int:
        """Where the last block ends: by the fit of its tail, then by the fewest crossings."""
        latest = min(anchor + len(tail) + _SLACK, stop)
        if stack_ends := self._read_far_ahead(anchor, latest, period):
            latest = stack_ends[0] + 1
        return max(
            range(anchor + 1, latest + 1),
            key=lambda cut: (_fit(self._rough[anchor:cut], tail), -crossing[cut]),
        )

    def _is_whole(self, start: int, stop: int, cuts: Sequence[int], usual: _Run) -> bool:
        """Whether it resembles the usual block, and has every layer of some other block.

        What comes before or after the blocks may be much like one, but lacks some layer.
        """
        run = self._rough[start:stop]
        own = self._layers(start, stop)
        has_every_layer = any(self._layers(a, b) <= own for a, b in pairwise(cuts) if a != start)
        is_alike = 2 * _matches(run, usual) >= _LEAST_LIKENESS * (len(run) + len(usual))
        return has_every_layer and is_alike

    def _layers(self, start: int, stop: int) -> Counter[int]:
        return Counter(self._rough[at] for at in range(start, stop) if self._units[at].is_layer)


def _length(span: _Span) -> int:
    return span[1] - span[0]


def _narrowest(crossing: Sequence[int], after: int, until: int) -> list[int]:
    """The cuts between two positions that the fewest tensors cross."""
    least = min(crossing[after + 1 : until + 1])
    return [cut for cut in range(after + 1, until + 1) if crossing[cut] == least]


def _fit(run: _Run, wanted: _Run) -> int:
    """The units of the run that pair up, less those that do not."""
    paired = _matches(run, wanted)
    return paired - (len(run) - paired)


def _numbered(values: Sequence[Hashable]) -> _Run:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(value, len(numbers)) for value in values)


@lru_cache(maxsize=4096)
def _matches(first: _Run, second: _Run) -> int:
    if first == second:
        return len(first)
    matcher = SequenceMatcher(None, first, second, autojunk=False)
    return sum(match.size for match in matcher.get_matching_blocks())
