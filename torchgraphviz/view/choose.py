"""Offers pictures of a graph, from the most detailed to the coarsest."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, count

from torchgraphviz.ir import Graph
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.text import counted
from torchgraphviz.view.compose import Composer, with_references
from torchgraphviz.view.picture import Card, Frame, Mark, Picture, pressing_first
from torchgraphviz.view.repeats import Structures, bundle_long_groups, fold_repeats, id_span
from torchgraphviz.view.units import Detail, Group, Item, Unit, build_tree, units_in, units_of

_MOST_READABLE_CARDS = 200
_MOST_EDGES_A_CARD = 2
_MOST_FRAMED_DELEGATES = 3
_MOST_CHANGES_OPENED = 10
_SMALL_MODULE = 24
_COARSEST_CARDS = 12
_LARGEST_WHOLE = 450
_PART_SIZES = range(120, 260)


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
    for picture in _within_card_budget(graph, marks, selected, fold_unmarked, most_cards):
        if len(picture.edges) <= _MOST_EDGES_A_CARD * most_cards:
            yield picture
    yield coarsest_picture(graph, marks, selected)


def coarsest_picture(
    graph: Graph, marks: Sequence[Mark] = (), selected: Collection[str] | None = None
) -> Picture:
    """A dozen cards at most and no frames, whatever the graph, so its layout takes no time."""
    units = units_of(graph, Detail.MERGE_UNSCALED, selected, frame_delegates=False)
    root = build_tree(graph, units, frame_delegates=False)
    fold_repeats(root, Structures(graph, with_shapes=False))
    bundle_long_groups(root, _COARSEST_CARDS)
    picture = Composer(graph, marks).compose(root, lambda _: False, selected is not None)
    return replace(picture, notes=_notes(picture))


def _within_card_budget(
    graph: Graph,
    marks: Sequence[Mark],
    selected: Collection[str] | None,
    fold_unmarked: bool,
    most_cards: int,
) -> Iterator[Picture]:
    composer, is_part = Composer(graph, marks), selected is not None
    ranked = _ranked(composer.marks)
    ranks = {id: rank for rank, id in enumerate(ranked)}
    wanted = set(ranked[: _MOST_CHANGES_OPENED if fold_unmarked else 1])
    if not fold_unmarked and (sum(op.is_shown for op in graph.ops) <= 2 * most_cards or is_part):
        units = units_of(graph, Detail.EVERY_OP, selected)
        if len(units) <= most_cards:
            yield composer.compose(build_tree(graph, units), lambda _: True, is_part)
    frame_delegates = sum(s.kind == "delegate" for s in graph.scopes) <= _MOST_FRAMED_DELEGATES
    # Each step is a detail, and whether blocks must agree in their weights' shapes to be alike.
    steps = [
        (Detail.MERGE_LAYOUT, True),
        (Detail.MERGE_UNSCALED, True),
        (Detail.MERGE_UNSCALED, False),
    ]
    steps = [(Detail.EVERY_OP, True)] if fold_unmarked else steps
    units_at = cache(lambda detail: units_of(graph, detail, selected, frame_delegates))
    for detail, with_shapes in steps:
        root = build_tree(graph, units_at(detail), frame_delegates)
        # In a diff the block with the main change stands apart, so that a second one can open.
        apart = ranked[:1] if fold_unmarked else ()
        fold_repeats(root, Structures(graph, apart, with_shapes), ranks)
        _bundle_side_work(root, graph)
        bundle_long_groups(root)
        is_last, budget = (detail, with_shapes) == steps[-1], most_cards
        while True:
            opened, cards, is_all = _opened(root, budget, wanted, fold_unmarked)
            if is_all or is_last:
                picture = composer.compose(root, opened.__contains__, is_part)
                yield replace(picture, notes=() if fold_unmarked else _notes(picture))
            if not is_last or not opened:
                break
            budget = int(cards * 0.9)


def _ranked(marks: Mapping[str, Sequence[Mark]]) -> list[str]:
    """The ids that a reader wants to see, best first. Mere information is no reason.

    The worst measured tensor comes before warnings, which many blocks tend to share.
    """
    keys = {
        id: min(map(pressing_first, telling))
        for id, found in marks.items()
        if (telling := [mark for mark in found if mark.tone != "info" or mark.heat is not None])
    }
    ranked = sorted(keys, key=keys.__getitem__)
    heats = {
        mark: id
        for id, found in marks.items()
        for mark in found
        if mark.tone == "info" and mark.heat is not None
    }
    errors = [id for id in ranked if any(mark.tone == "error" for mark in marks[id])]
    worst = [heats[max(heats, key=lambda mark: mark.heat or 0)]] if heats else []
    return list(dict.fromkeys([*errors, *worst, *ranked]))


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
        title = f"{names[0]} and more" if names else "ops on constants"
        root.children[root.children.index(aside[0])] = Group("aside", title, id_span(aside), aside)
        root.children = [item for item in root.children if item not in aside]


def _opened(
    root: Group, budget: int, wanted: Collection[str], only_wanted: bool
) -> tuple[set[Group], int, bool]:
    """Opens groups while the cards fit: those with scales first, and outer before inner.

    Returns them, the number of cards, and whether nothing had to stay closed.
    """
    queue: list[tuple[bool, bool, int, int, Group]] = []
    arrival = count()

    def offer(items: Sequence[Item], depth: int) -> None:
        for item in items:
            if isinstance(item, Group) and item.kind != "repeat":
                is_wanted = any(id in wanted for unit in item.units for id in unit.ids)
                is_scaled = any(_is_substantial(unit) for unit in item.units)
                # Norms and the like say more as one named card than as their arithmetic.
                is_small = item.kind == "module" and len(item.units) < _SMALL_MODULE
                is_plain = item.kind == "aside" or (is_small and not is_scaled)
                if (
                    is_wanted
                    or not (only_wanted or is_plain)
                    or len(item.units) * 2 > len(root.units)
                ):
                    heapq.heappush(
                        queue, (not is_wanted, not is_scaled, depth, next(arrival), item)
                    )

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
    return any(op.family in PRODUCTS or op.precision == "quantized" for op in unit.ops)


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


def split_if_long(picture: Picture, graph: Graph) -> Picture:
    if len(picture.cards) <= _LARGEST_WHOLE:
        return picture
    cards = picture.cards
    place = {card.key: index for index, card in enumerate(cards)}
    change = [0] * (len(cards) + 1)
    for edge in picture.edges:
        first, last = sorted((place[edge.source], place[edge.target]))
        change[first + 1] += 1
        change[last + 1] -= 1
    crossing = list(accumulate(change))
    cuts = [0]
    while len(cards) - cuts[-1] > _PART_SIZES.stop + _PART_SIZES.start // 2:
        options = (cuts[-1] + size for size in _PART_SIZES)
        cuts.append(min(options, key=lambda cut: (crossing[cut], _shared_frames(picture, cut))))
    framed: dict[str, Card] = {}
    for number, (start, end) in enumerate(zip(cuts, [*cuts[1:], len(cards)], strict=True), 1):
        part = Frame(f"part {number}", "part", f"part {number} of {len(cuts)}")
        framed |= {c.key: replace(c, frames=(part, *c.frames)) for c in cards[start:end]}
    edges = []
    by_name: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for edge in picture.edges:
        if framed[edge.source].frames[0] == framed[edge.target].frames[0]:
            edges.append(edge)
        else:
            by_name[edge.target] += [(edge.source, id) for id in edge.ids]
    note = f"Laid out in {len(cuts)} parts, left to right; the rows 'also reads' join them."
    return Picture(with_references(framed, by_name, graph), tuple(edges), (*picture.notes, note))


def _shared_frames(picture: Picture, cut: int) -> int:
    return len(set(picture.cards[cut - 1].frames) & set(picture.cards[cut].frames))
