"""Finds blocks from the order of the units alone, where no module names tell them.

Some op occurs once in each block, so the stretches between its occurrences are alike. Each stretch
holds the end of one block and the start of the next. It is cut where the fewest tensors cross,
which for a residual block is after its addition. Of all such ways to cut, the one that saves the
most cards wins, and the search goes on before and after it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, pairwise

from torchgraphviz.ir import Graph
from torchgraphviz.view.units import Unit

_LEAST_LIKENESS = 0.68
_FEWEST_SAVED = 2
_COST_OF_A_DIFFERENCE = 0.2
"""It is counted in cards. Without it, unlike parts of one block would pass for two blocks."""
_MOST_STACKS = 8
_LONGEST_BLOCK = 200
_SLACK = 3
"""How many more units than usual the first or last block may have."""
_Run = tuple[int, ...]
"""Units in a row, as the numbers of their signatures."""


def repeats_in(
    units: Sequence[Unit], signatures: Sequence[tuple[Hashable, Hashable]], graph: Graph
) -> list[list[int]]:
    """The positions where each stack's blocks start, and where its last one ends."""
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
                # A table of positions may go to every block, and says nothing of where they end.
                if not source.is_static(graph):
                    readers[positions[source]].append(index)
        self._readers = [readers[index] for index in range(len(units))]
        """The positions of the units that read each unit, in order."""

    def best_cuts(self, start: int, stop: int) -> list[int]:
        best: list[int] = []
        most_saved: float = _FEWEST_SAVED
        for marks in sorted(self._recurrences(start, stop), key=lambda run: run[0] - run[-1]):
            # No way to cut saves more cards than lie between the first mark and the last.
            if marks[-1] - marks[0] <= most_saved:
                break
            for cuts in self._ways_to_cut(marks, start, stop):
                if (saved := self._saved(cuts)) > most_saved:
                    best, most_saved = cuts, saved
        return best

    def _saved(self, cuts: Sequence[int]) -> float:
        saved = 0.0
        for first, second in pairwise(pairwise(cuts)):
            alike = self._alike(first, second)
            differing = second[1] - first[0] - 2 * alike
            saved += alike - _COST_OF_A_DIFFERENCE * differing
        return saved

    def _alike(self, first: tuple[int, int], second: tuple[int, int]) -> float:
        """How many units of two stretches pair up. A pair that differs in its shapes is half."""
        a, b = slice(*first), slice(*second)
        return (
            _matches(self._exact[a], self._exact[b]) + _matches(self._rough[a], self._rough[b])
        ) / 2

    def _are_alike(self, first: tuple[int, int], second: tuple[int, int]) -> bool:
        lengths = first[1] - first[0] + second[1] - second[0]
        return 2 * self._alike(first, second) >= _LEAST_LIKENESS * lengths

    def _recurrences(self, start: int, stop: int) -> Iterator[list[int]]:
        """Positions of one signature, with like stretches between them."""
        occurrences = defaultdict(list)
        for position in range(start, stop):
            occurrences[self._exact[position]].append(position)
        for positions in occurrences.values():
            marks = positions[:1]
            for last, position in pairwise(positions):
                if position - last > _LONGEST_BLOCK or self._far_read(
                    last, position, position - last
                ):
                    yield marks
                    marks = []
                elif len(marks) > 1 and not self._are_alike((marks[-2], last), (last, position)):
                    yield marks
                    marks = [last]
                marks.append(position)
            yield marks

    def _far_read(self, start: int, stop: int, period: int) -> list[int]:
        """The units that many later blocks read. Such as an encoder's last, they end a stack."""
        beyond = stop + period + _SLACK
        far = (at for at in range(start, stop) if len(self._readers[at]) > 2)
        return [at for at in far if self._readers[at][-1] > beyond]

    def _crossing(self, marks: Sequence[int]) -> list[int]:
        """How many tensors cross each position, to the same block or the next."""
        changes = [0] * (len(self._units) + 1)
        period = max(b - a for a, b in pairwise(marks))
        for index, readers in enumerate(self._readers):
            if readers and readers[-1] - index <= period + _SLACK:
                changes[index + 1] += 1
                changes[readers[-1] + 1] -= 1
        return list(accumulate(changes))

    def _ways_to_cut(self, marks: Sequence[int], start: int, stop: int) -> Iterator[list[int]]:
        """One for each place where the most usual stretch can be cut, the latest first."""
        rough = self._rough
        crossing = self._crossing(marks)
        gaps = list(pairwise(marks))
        usual = Counter(rough[a:b] for a, b in gaps).most_common(1)[0][0]
        first, last = next((a, b) for a, b in reversed(gaps) if rough[a:b] == usual)
        for middle in reversed(_narrowest(crossing, first, last)):
            tail, head = rough[first:middle], rough[middle:last]
            earliest = max(marks[0] - len(head) - _SLACK, start)
            latest = min(marks[-1] + len(tail) + _SLACK, stop)
            latest = min(
                [latest, *(at + 1 for at in self._far_read(marks[-1], latest, len(usual)))]
            )
            begins = {
                at: (_fit(rough[at : marks[0]], head), -crossing[at])
                for at in range(marks[0], earliest - 1, -1)
            }
            ends = {
                at: (_fit(rough[marks[-1] : at], tail), -crossing[at])
                for at in range(marks[-1] + 1, latest + 1)
            }
            cuts = [max(begins, key=begins.__getitem__)]
            for a, b in gaps:
                fits = {
                    at: _fit(rough[a:at], tail) + _fit(rough[at:b], head)
                    for at in _narrowest(crossing, a, b)
                }
                cuts.append(max(fits, key=fits.__getitem__))
            cuts.append(max(ends, key=ends.__getitem__))
            if not self._is_whole(cuts[-2], cuts[-1], cuts, head + tail):
                del cuts[-1]
            if not self._is_whole(cuts[0], cuts[1], cuts, head + tail):
                del cuts[0]
            yield cuts

    def _is_whole(self, start: int, stop: int, cuts: Sequence[int], usual: _Run) -> bool:
        """What comes before or after the blocks may be much like one, but lacks some layer."""
        run = self._rough[start:stop]
        own = self._layers(start, stop)
        has_all = any(self._layers(a, b) <= own for a, b in pairwise(cuts) if a != start)
        return has_all and 2 * _matches(run, usual) >= _LEAST_LIKENESS * (len(run) + len(usual))

    def _layers(self, start: int, stop: int) -> Counter[int]:
        return Counter(self._rough[at] for at in range(start, stop) if self._units[at].is_layer)


def _narrowest(crossing: Sequence[int], after: int, until: int) -> list[int]:
    least = min(crossing[after + 1 : until + 1])
    return [cut for cut in range(after + 1, until + 1) if crossing[cut] == least]


def _fit(run: _Run, wanted: _Run) -> int:
    return 2 * _matches(run, wanted) - len(run)


def _numbered(values: Sequence[Hashable]) -> _Run:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(value, len(numbers)) for value in values)


@lru_cache(maxsize=4096)
def _matches(first: _Run, second: _Run) -> int:
    if first == second:
        return len(first)
    matcher = SequenceMatcher(None, first, second, autojunk=False)
    return sum(match.size for match in matcher.get_matching_blocks())
