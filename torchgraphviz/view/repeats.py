"""Folds runs of blocks that have the same structure, and leaves open the one that matters."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from torchgraphviz.view.structures import Structure, Structures
from torchgraphviz.view.tree import Group, Item, units_in
from torchgraphviz.view.units import joined_titles

_FEWEST_FOLDED_UNITS = 6
_PERIODS_TRIED = 48
_WIDEST_GROUP = 48
_MOST_RUNS_IN_A_STACK = 10

_Outline = tuple[int, ...]


@dataclass(frozen=True)
class _Run:
    """Neighbouring blocks of one structure. A block is one item, or a few in a flat graph."""

    blocks: list[list[Item]]
    outline: _Outline


def fold_repeats(
    group: Group,
    structures: Structures,
    ranks: Mapping[str, int] | None = None,
    shown: set[_Outline] | None = None,
) -> None:
    """Leaves one block of each outline as it is, and groups the others run by run.

    That block is the first, unless another holds an op that `ranks` puts before all of its own.
    """
    ranks, shown = ranks or {}, set() if shown is None else shown

    def rank(block: list[Item]) -> float:
        ids = (id for item in block for unit in units_in(item) for id in unit.ids)
        return (
            min((ranks[id] for id in ids if id in ranks), default=math.inf) if ranks else math.inf
        )

    runs = list(_runs(group.children, structures))
    alike: dict[_Outline, list[list[Item]]] = defaultdict(list)
    for run in runs:
        alike[run.outline] += run.blocks
    kept = {}
    for outline, blocks in alike.items():
        best = min(blocks, key=rank)
        if outline not in shown or rank(best) == 0:
            kept[outline] = best
    shown.update(outline for outline, blocks in alike.items() if len(blocks) > 1)
    group.children = []
    for run in runs:
        place = next(
            (i for i, block in enumerate(run.blocks) if block is kept.get(run.outline)), None
        )
        if place is None:
            group.children += _folded(run.blocks)
        else:
            before, after = run.blocks[:place], run.blocks[place + 1 :]
            group.children += [*_folded(before), *run.blocks[place], *_folded(after)]
    for child in group.children:
        if isinstance(child, Group) and child.kind != "repeat":
            fold_repeats(child, structures, ranks, shown)


def bundle_long_groups(group: Group, widest: int = _WIDEST_GROUP) -> None:
    """Gives a flat graph something to collapse: runs of neighbouring items."""
    for child in group.children:
        if isinstance(child, Group) and child.kind != "repeat":
            bundle_long_groups(child)
    while len(group.children) > widest:
        step = min(_WIDEST_GROUP // 2, max(4, math.ceil(len(group.children) / (widest // 2))))
        runs = (group.children[i : i + step] for i in range(0, len(group.children), step))
        group.children = [Group("run", "ops", id_span(r), r) if len(r) > 1 else r[0] for r in runs]


def id_span(items: Sequence[Item]) -> str:
    """The ids of the items as `focus` takes them."""
    numbers = [int(id[1:]) for item in items for unit in units_in(item) for id in unit.ids]
    return f"%{min(numbers)}..%{max(numbers)}" if numbers else ""


def _runs(items: Sequence[Item], structures: Structures) -> Iterator[_Run]:
    """Covers the items in order. One that is part of no repetition is a run of its own."""
    stacks = groupby(map(structures, items), key=lambda structure: structure.outline)
    numbers = [number for _, stack in stacks for number in _evened(list(stack))]
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number].append(place)
    start = 0
    while start < len(items):
        period, count = _longest_run(numbers, start, places[numbers[start]])
        outline = tuple(number.outline for number in numbers[start : start + period])
        blocks = [list(items[start + n * period : start + (n + 1) * period]) for n in range(count)]
        # Like blocks whose widths happen to repeat are still blocks of one module each.
        if period > 1 and (len(set(outline)) == 1 or not _is_worth_a_card(blocks[1:])):
            count = len(list(takewhile(numbers[start].__eq__, numbers[start : start + period])))
            period, blocks = 1, [[item] for item in items[start : start + count]]
        yield _Run(blocks, outline[:period])
        start += period * count


def _evened(stack: list[Structure]) -> list[Structure]:
    """Neighbours of one outline, without the differences that do not earn a card."""
    # The last block hands its result to something else, often in another encoding.
    if len(stack) > 1 and stack[-1].weights == stack[-2].weights:
        stack[-1] = stack[-2]
    is_scattered = len(list(groupby(stack))) > _MOST_RUNS_IN_A_STACK
    return [stack[0]] * len(stack) if is_scattered else stack


def _is_worth_a_card(blocks: list[list[Item]]) -> bool:
    """A lone copy is, only if a module's name says what it is."""
    items = [item for block in blocks for item in block]
    is_told = len(blocks) > 1 or all(isinstance(item, Group) for item in items)
    return is_told and sum(len(units_in(item)) for item in items) >= _FEWEST_FOLDED_UNITS


def _folded(blocks: list[list[Item]]) -> list[Item]:
    items = [item for block in blocks for item in block]
    return [_repeat(items, len(blocks[0]))] if _is_worth_a_card(blocks) else items


def _longest_run(numbers: list[Structure], start: int, places: list[int]) -> tuple[int, int]:
    """The period and count of the repetition from `start` that covers the most items."""
    best = (1, 1)
    first = bisect_right(places, start)
    for place in places[first : first + _PERIODS_TRIED]:
        period, count = place - start, 1
        if best[1] > 1 and period % best[0] == 0 and period < best[0] * best[1]:
            continue
        end = place + period
        if end > len(numbers) or numbers[place - 1] != numbers[end - 1]:
            continue
        pattern = numbers[start:place]
        while numbers[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        if count > 1 and period * count > best[0] * best[1]:
            best = (period, count)
    return best


def _repeat(items: list[Item], period: int) -> Group:
    first, last, count = items[0], items[-1], len(items) // period
    if isinstance(first, Group) and isinstance(last, Group) and first.kind == last.kind == "module":
        titles = [item.title if isinstance(item, Group) else "op" for item in items[:period]]
        title = " + ".join(titles) if period <= 3 else f"{period} modules"
        place = _path_span(first.place, last.place)
        title += f" × {count}" if count > 1 else ""
        return Group("repeat", title, place, items, count, focus=first.place)
    units = [unit for item in items[:period] for unit in units_in(item)]
    ops = [op for unit in units for op in unit.ops]
    title = joined_titles(ops) if len(ops) <= 3 else f"block of {len(ops)} ops"
    port = units[0].tensor or units[0].output
    return Group(
        "repeat", f"{title or (port and port.role)} × {count}", id_span(items), items, count
    )


def _path_span(first: str, last: str) -> str:
    parent, _, name = last.rpartition(".")
    return first if first == last else f"{first} … {name if first.startswith(parent) else last}"
