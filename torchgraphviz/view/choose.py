"""Offers pictures of a graph, from the most detailed to the coarsest."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.kinds import PRODUCTS
from torchgraphviz.ir.text import counted
from torchgraphviz.view.compose import Composer, pressing_first
from torchgraphviz.view.marks import Mark
from torchgraphviz.view.picture import Picture
from torchgraphviz.view.repeats import Structures, bundle_long_groups, fold_repeats, id_span
from torchgraphviz.view.split import split_if_long
from torchgraphviz.view.tree import Group, Item, build_tree, units_in
from torchgraphviz.view.units import Detail, Unit, units_of

_MOST_READABLE_CARDS = 200
_MOST_FRAMED_DELEGATES = 3
_SPOTLIGHTS = 10
_SMALL_MODULE = 24


def whole_picture(
    graph: Graph, marks: Sequence[Mark], selected: Collection[str] | None, is_raw: bool
) -> Picture:
    units = units_of(graph, Detail.RAW if is_raw else Detail.EVERY_OP, selected)
    composer = Composer(graph, marks, is_raw)
    picture = composer.compose(build_tree(graph, units), lambda _: True, selected is not None)
    return split_if_long(picture, graph)


def pictures(
    graph: Graph,
    marks: Sequence[Mark] = (),
    selected: Collection[str] | None = None,
    fold_unmarked: bool = False,
    most_cards: int = _MOST_READABLE_CARDS,
) -> Iterator[Picture]:
    """Each is coarser than the last. `fold_unmarked` opens only the way to the main marks."""
    composer, is_part = Composer(graph, marks), selected is not None
    spotlit: set[str] = set()
    if fold_unmarked:
        ranked = sorted(composer.marks, key=lambda id: min(map(pressing_first, composer.marks[id])))
        spotlit = set(ranked[:_SPOTLIGHTS])
    elif sum(op.is_shown for op in graph.ops) <= 2 * most_cards or is_part:
        units = units_of(graph, Detail.EVERY_OP, selected)
        if len(units) <= most_cards:
            yield composer.compose(build_tree(graph, units), lambda _: True, is_part)
    frame_delegates = sum(s.kind == "delegate" for s in graph.scopes) <= _MOST_FRAMED_DELEGATES
    for detail in (
        (Detail.EVERY_OP,) if fold_unmarked else (Detail.MERGE_LAYOUT, Detail.MERGE_UNSCALED)
    ):
        root = build_tree(
            graph, units_of(graph, detail, selected, frame_delegates), frame_delegates
        )
        fold_repeats(root, Structures(graph, spotlit))
        _bundle_side_work(root, graph)
        bundle_long_groups(root)
        budget = most_cards
        while True:
            opened, cards, is_all = _opened(root, budget, spotlit, fold_unmarked)
            if is_all or detail != Detail.MERGE_LAYOUT:
                picture = composer.compose(root, opened.__contains__, is_part)
                yield replace(picture, notes=() if fold_unmarked else _notes(picture))
            if detail == Detail.MERGE_LAYOUT or not opened:
                break
            budget = int(cards * 0.9)


def _bundle_side_work(root: Group, graph: Graph) -> None:
    """Masks and position tables are made beside the main path, and would double its width."""
    from_input = {tensor.id for tensor in graph.tensors if tensor.role in ("input", "state")}
    for op in graph.ops:
        if any(operand.tensor in from_input for operand in op.operands):
            from_input.update(op.results)

    def is_aside(item: Item) -> bool:
        ops = [op for unit in units_in(item) for op in unit.ops]
        is_apart = all(
            op.precision != "quantized" and from_input.isdisjoint(op.results) for op in ops
        )
        return bool(ops) and is_apart

    aside = list(filter(is_aside, root.children))
    if 1 < len(aside) < len(root.children) - 1:
        names = [item.title for item in aside if isinstance(item, Group) and item.kind == "module"]
        title = f"{names[0]} and more" if names else "ops that need no input"
        root.children[root.children.index(aside[0])] = Group("aside", title, id_span(aside), aside)
        root.children = [item for item in root.children if item not in aside]


def _opened(
    root: Group, budget: int, spotlit: Collection[str], only_spotlit: bool
) -> tuple[set[Group], int, bool]:
    """Opens groups while the cards fit: those with scales first, and outer before inner.

    Returns them, the number of cards, and whether nothing had to stay closed.
    """
    queue: list[tuple[bool, bool, int, int, Group]] = []
    arrival = count()

    def offer(items: Sequence[Item], depth: int) -> None:
        for item in items:
            if isinstance(item, Group) and item.kind != "repeat":
                is_lit = any(id in spotlit for unit in item.units for id in unit.ids)
                is_scaled = any(_is_substantial(unit) for unit in item.units)
                # Norms and the like say more as one named card than as their arithmetic.
                is_small = item.kind == "module" and len(item.units) < _SMALL_MODULE
                is_plain = item.kind == "aside" or (is_small and not is_scaled)
                if (
                    is_lit
                    or not (only_spotlit or is_plain)
                    or len(item.units) * 2 > len(root.units)
                ):
                    heapq.heappush(queue, (not is_lit, not is_scaled, depth, next(arrival), item))

    opened, cards, is_all = set(), len(root.children), True
    offer(root.children, 0)
    while queue:
        *_, depth, _, group = heapq.heappop(queue)
        if cards + len(group.children) - 1 > budget:
            is_all = False
            continue
        opened.add(group)
        cards += len(group.children) - 1
        offer(group.children, depth + 1)
    return opened, cards, is_all


def _is_substantial(unit: Unit) -> bool:
    return any(op.kind in PRODUCTS or op.precision == "quantized" for op in unit.ops)


def _notes(picture: Picture) -> tuple[str, ...]:
    folded = [card for card in picture.cards if card.is_folded]
    notes = []
    if folded:
        largest = max(folded, key=lambda card: len(card.ids))
        hidden = counted(sum(len(card.ids) for card in folded), "op")
        notes.append(f"{hidden} folded into {counted(len(folded), 'double-bordered card')}.")
        if example := largest.focus:
            notes[0] += f' Open one with focus="{example}".'
    if folded or any(len(card.ids) > 2 for card in picture.cards):
        notes.append('Runs of ops without scales may share a card. view="full" draws every op.')
    return tuple(notes)
