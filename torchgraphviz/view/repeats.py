"""Folds runs of blocks that have the same structure, and leaves open the one that matters."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

from torchgraphviz.ir import Encoding, Graph, Op, Tensor
from torchgraphviz.view.units import Group, Item, joined_titles, units_in

_FEWEST_FOLDED_UNITS = 6
_PERIODS_TRIED = 48
_WIDEST_GROUP = 48
_MOST_RUNS_IN_A_STACK = 10

_Outline = tuple[int, ...]


class Structure(NamedTuple):
    """Each field is a number that is equal for two items exactly when they agree in it."""

    outline: int
    """The ops, their backends, the shapes of their weights and the forms of their results."""
    weights: int
    """The dtypes and schemes of a module's weights."""
    ending: int
    """The form of a module's own result, which often depends on what reads it."""


class Structures:
    """An op among `unique_ids` is like no other."""

    def __init__(
        self, graph: Graph, unique_ids: Collection[str] = (), with_shapes: bool = True
    ) -> None:
        self._graph, self._unique, self._with_shapes = graph, unique_ids, with_shapes
        self._numbers: dict[Hashable, int] = {}
        self._of_item: dict[Item, Structure] = {}
        self._of_op: dict[str, Structure] = {}

    def __call__(self, item: Item) -> Structure:
        if item not in self._of_item:
            if isinstance(item, Group) and item.kind == "module":
                parts = self._of_module(item)
            elif isinstance(item, Group):
                parts = (item.kind, item.title, *sorted(map(self, item.children))), None, None
            else:
                port = item.output.role if item.output else self._of_port(item.tensor)
                parts = (port, *map(self._op_structure, item.ops)), None, None
            self._of_item[item] = Structure(*map(self._number, parts))
        return self._of_item[item]

    def _of_module(self, group: Group) -> tuple[Hashable, Hashable, Hashable]:
        """Lowering reorders a block's ops and moves its reshapes, so neither of those counts."""
        ops = [op for unit in group.units for op in unit.ops]
        last = self._last_ops(ops)
        outlines = [self._of_port(unit.tensor) for unit in group.units if unit.tensor]
        weights, endings = [], []
        for op in filter(self._matters, ops):
            structure = self._op_structure(op)
            weights.append(structure.weights)
            if op.id in last:
                endings.append(structure.ending)
            if op.id not in last or op.role != "layout" or op.id in self._unique:
                inner = None if op.id in last else structure.ending
                outlines.append(self._number((structure.outline, inner)))
        return (group.title, *sorted(outlines)), tuple(sorted(weights)), tuple(sorted(endings))

    def _matters(self, op: Op) -> bool:
        if (op.role != "layout" and op.precision != "integer") or op.id in self._unique:
            return True
        return any(self._graph.tensor[id].encodings for id in op.results)

    def _last_ops(self, ops: Sequence[Op]) -> set[str]:
        """The op that computes the module's result, and those that only move it afterwards."""
        op: Op | None = max(ops, key=lambda each: int(each.id[1:]), default=None)
        found = set()
        while op:
            found.add(op.id)
            is_moved = op.role == "layout" and op.operands
            op = self._graph.producer(op.operands[0].tensor) if is_moved else None
        return found

    def _op_structure(self, op: Op) -> Structure:
        if op.id not in self._of_op:
            graph = self._graph
            read = (graph.tensor[operand.tensor] for operand in op.operands)
            stored = [tensor for tensor in read if tensor.is_stored]
            outline = (
                op.id if op.id in self._unique else op.title,
                op.role,
                graph.scope[op.scope].backend,
                *((bool(t.encodings), self._with_shapes and t.shape) for t in stored),
            )
            # Precision is left out: in a first block it depends on what feeds the block.
            ending = tuple(_form(graph.tensor[id]) for id in op.results)
            parts = outline, (outline, *map(_form, stored)), ending
            self._of_op[op.id] = Structure(*map(self._number, parts))
        return self._of_op[op.id]

    def _of_port(self, tensor: Tensor | None) -> int:
        if tensor is None or tensor.id in self._unique:
            return self._number(tensor and tensor.id)
        return self._number((tensor.role, tensor.is_stored and tensor.shape, _form(tensor)))

    def _number(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))


def _form(tensor: Tensor) -> Hashable:
    return tensor.dtype, *map(_encoding_form, tensor.encodings)


def _encoding_form(encoding: Encoding) -> Hashable:
    block = encoding.block if encoding.is_static else None
    limits = encoding.qmin, encoding.qmax
    return encoding.scheme, encoding.dtype, limits, encoding.axis, block, encoding.is_off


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
