"""Folds runs of blocks that have the same structure, whatever their names and scales."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.view.tree import Group, Item, units_in
from torchgraphviz.view.units import Unit

_FEWEST_FOLDED_UNITS = 6
_PERIODS_TRIED = 48
_WIDEST_GROUP = 48


class Structures:
    """Numbers items so that those with equal ops, weight shapes, dtypes and schemes are equal."""

    def __init__(self, graph: Graph, unique_ids: Collection[str] = ()) -> None:
        self._graph, self._unique = graph, unique_ids
        self._numbers: dict[Hashable, int] = {}
        self._of_item: dict[Item, int] = {}

    def __call__(self, item: Item) -> int:
        if item not in self._of_item:
            if isinstance(item, Group):
                # Sorted, since lowering may order a block's independent ops in any way.
                structure: Hashable = item.kind, item.title, *sorted(map(self, item.children))
            else:
                structure = self._of_unit(item)
            self._of_item[item] = self._numbers.setdefault(structure, len(self._numbers))
        return self._of_item[item]

    def _of_unit(self, unit: Unit) -> Hashable:
        graph = self._graph
        if any(id in self._unique for id in unit.ids):
            return unit.key
        ids = [id for op in unit.ops for id in op.results] or unit.ids
        ids += [
            o.tensor for op in unit.ops for o in op.operands if graph.tensor[o.tensor].is_stored
        ]
        tensors = [graph.tensor[id] for id in ids if id in graph.tensor]
        return (
            unit.output and unit.output.role,
            *((op.kind, op.role, op.precision, graph.scope[op.scope].backend) for op in unit.ops),
            *(
                (t.role, t.dtype, t.is_stored and t.shape, *map(_form, t.encodings))
                for t in tensors
            ),
        )


def _form(encoding: Encoding) -> Hashable:
    block = encoding.block if encoding.is_static else None
    return encoding.scheme, encoding.dtype, encoding.qmin, encoding.qmax, encoding.axis, block


def fold_repeats(group: Group, structures: Structures, shown: set[Hashable] | None = None) -> None:
    """Leaves the first of each run, unless its like is already shown, and groups the rest."""
    shown = set() if shown is None else shown
    items, numbers = group.children, [structures(child) for child in group.children]
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number].append(place)
    children: list[Item] = []
    start = 0
    while start < len(items):
        period, count = _longest_run(numbers, start, places[numbers[start]])
        pattern = tuple(numbers[start : start + period])
        kept = 0 if pattern in shown else period
        folded = items[start + kept : start + period * count]
        # A lone copy is worth a card only if a module's name says what it is.
        is_told = len(folded) > period or all(isinstance(item, Group) for item in folded)
        size = sum(len(units_in(item)) for item in folded)
        if count < 2 or not is_told or size < _FEWEST_FOLDED_UNITS:
            children.append(items[start])
            start += 1
            continue
        shown.add(pattern)
        children += [*items[start : start + kept], _repeat(folded, period)]
        start += period * count
    group.children = children
    for child in children:
        if isinstance(child, Group) and child.kind != "repeat":
            fold_repeats(child, structures, shown)


def bundle_long_groups(group: Group) -> None:
    """Gives a flat graph something to collapse: runs of neighbouring items."""
    for child in group.children:
        if isinstance(child, Group) and child.kind != "repeat":
            bundle_long_groups(child)
    while len(group.children) > _WIDEST_GROUP:
        step = min(_WIDEST_GROUP // 2, max(4, -(-len(group.children) // (_WIDEST_GROUP // 2))))
        runs = (group.children[i : i + step] for i in range(0, len(group.children), step))
        group.children = [Group("run", "ops", id_span(r), r) if len(r) > 1 else r[0] for r in runs]


def id_span(items: Sequence[Item]) -> str:
    """The ids of the items as `focus` takes them."""
    numbers = [int(id[1:]) for item in items for unit in units_in(item) for id in unit.ids]
    return f"%{min(numbers)}..%{max(numbers)}" if numbers else ""


def _longest_run(numbers: list[int], start: int, places: list[int]) -> tuple[int, int]:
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
        return Group("repeat", f"{title} × {count}", place, items, count, focus=first.place)
    units = [unit for item in items[:period] for unit in units_in(item)]
    titles = [op.title for unit in units for op in unit.ops]
    title = " → ".join(titles) if len(titles) <= 3 else f"block of {len(titles)} ops"
    port = units[0].tensor or units[0].output
    return Group(
        "repeat", f"{title or (port and port.role)} × {count}", id_span(items), items, count
    )


def _path_span(first: str, last: str) -> str:
    parent, _, name = last.rpartition(".")
    return first if first == last else f"{first} … {name if first.startswith(parent) else last}"
