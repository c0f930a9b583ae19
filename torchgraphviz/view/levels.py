"""A picture of the inside of every module, repeat, delegate and branch, for a reader to walk."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Graph
from torchgraphviz.ir.families import FILLS
from torchgraphviz.view.compose import Composer, with_references
from torchgraphviz.view.paths import distinct_parts
from torchgraphviz.view.picture import Picture
from torchgraphviz.view.structure import Structure
from torchgraphviz.view.tree import Group, Item, build_tree, groups_in, units_in
from torchgraphviz.view.units import Detail, Unit, units_of

_CARDS_ON_A_SCREEN = 16
_DOMINANT_SHARE = 0.9
_MOST_FRAMED_DELEGATES = 8
_FEWEST_IN_A_REPEAT = 3
_WIDEST_GROUP, _LONGEST_REPEAT = 48, 160
_MOST_EDGES_FROM_OUTSIDE = 6
_FEWEST_IN_PREAMBLE = 5
_FEWEST_UNITS_WITH_PREAMBLE = 100
_BlockKey = tuple[int, int]
"""The number of a stack, and that of a block in it."""


class Level(Struct, frozen=True):
    group: Group
    parent: Group | None
    picture: Picture
    items: Mapping[str, Item]
    """What the cards and frames stand for, by their keys."""


def levels_of(graph: Graph) -> list[Level]:
    """The overview first, and every level before those inside it."""
    units = units_of(graph, Detail.MERGE_LAYOUT)
    composer = Composer(graph)
    is_framed = sum(scope.kind == "delegate" for scope in graph.scopes) <= _MOST_FRAMED_DELEGATES
    root = build_tree(graph, units, is_framed)
    tops = [root]
    if not is_framed:
        # Many delegates would cut the modules to pieces, so they get levels on the side.
        tops += [group for group in groups_in(build_tree(graph, units)) if group.kind == "delegate"]
    stacks = _stacks_of(graph)
    sizes = _block_sizes(units, stacks)
    for top in tops:
        _fold_repeats(top, stacks, sizes)
        _bundle_preambles(top, graph)
        _bundle_long_groups(top)
    return [
        level
        for top in tops
        for level in _levels_from(top, None if top is root else root, composer, graph)
    ]


def _levels_from(
    group: Group, parent: Group | None, composer: Composer, graph: Graph
) -> Iterator[Level]:
    opened = _opened(group)
    picture = composer.compose(group, opened.__contains__, parent is not None)
    items = {item.key: item for parent in (group, *opened) for item in parent.children}
    yield Level(group, parent, _without_fans(picture, graph), items)
    for child in group.children:
        if isinstance(child, Group):
            yield from _levels_from(child, group, composer, graph)


def _stacks_of(graph: Graph) -> dict[str, _BlockKey]:
    """Each op's block, as in the default picture, by its id."""
    blocks = {}
    for stack_number, stack in enumerate(Structure(graph).stacks):
        for block_number, block in enumerate(stack):
            for unit in block.units:
                for op in (*unit.ops, *unit.views, *unit.inner_views):
                    blocks[op.id] = stack_number, block_number
    # An op such as `zeros_like` has no unit there, and belongs with the op that it takes after.
    for op in graph.ops:
        if op.family in FILLS and op.operands:
            maker = graph.tensor[op.operands[0].tensor].op_id
            if maker in blocks:
                blocks[op.id] = blocks[maker]
    return blocks


def _block_sizes(units: Sequence[Unit], stacks: Mapping[str, _BlockKey]) -> dict[_BlockKey, float]:
    """How many ops each block has, but no more than is usual in its stack.

    The first block of a stage also holds all that lies between it and the stage before.
    """
    counts = Counter(stacks[op.id] for unit in units for op in unit.ops if op.id in stacks)
    by_stack = defaultdict(list)
    for (stack, _), count in counts.items():
        by_stack[stack].append(count)
    usual = {stack: statistics.median(sizes) for stack, sizes in by_stack.items()}
    return {(stack, block): min(count, usual[stack]) for (stack, block), count in counts.items()}


def _fold_repeats(
    group: Group, stacks: Mapping[str, _BlockKey], sizes: Mapping[_BlockKey, float]
) -> None:
    """The blocks of a stack become one card, whose level has a card for each."""
    parts: dict[_BlockKey, list[Item]] = defaultdict(list)
    for item in group.children:
        ops = [op for unit in units_in(item) for op in unit.ops]
        # A view at a block's start belongs to the block before, and so is not asked.
        ops = [op for op in ops if op.role != "layout"] or ops
        blocks = {stacks[op.id] for op in ops if op.id in stacks}
        if len(blocks) == 1:
            parts[blocks.pop()].append(item)
        elif isinstance(item, Group):
            _fold_repeats(item, stacks, sizes)
    found: dict[int, dict[int, list[Item]]] = defaultdict(dict)
    for (stack, block), items in parts.items():
        # A stage's downsampling belongs to the next stage's first block, but is no block itself.
        count = sum(len(unit.ops) for item in items for unit in units_in(item))
        if count > sizes[stack, block] / 2:
            found[stack][block] = items
    for blocks_of_stack in found.values():
        for row in _unbroken_rows(blocks_of_stack):
            if len(row) >= _FEWEST_IN_A_REPEAT:
                folded = {item for items in row.values() for item in items}
                first = next(item for item in group.children if item in folded)
                repeat = _repeat(row)
                kept = (item for item in group.children if item is first or item not in folded)
                group.children = [repeat if item is first else item for item in kept]


def _unbroken_rows(blocks: Mapping[int, list[Item]]) -> list[dict[int, list[Item]]]:
    """Splits the blocks where a number is missing.

    A card for the blocks on both sides of the gap would feed what lies in it, and also read it.
    """
    rows: list[dict[int, list[Item]]] = []
    for number in sorted(blocks):
        if number - 1 not in blocks:
            rows.append({})
        rows[-1][number] = blocks[number]
    return rows


def _repeat(blocks: Mapping[int, list[Item]]) -> Group:
    children = [
        items[0] if len(items) == 1 else Group("run", f"block {number}", _id_span(items), items)
        for number, items in sorted(blocks.items())
    ]
    modules = [child for child in children if isinstance(child, Group) and child.kind == "module"]
    if len(modules) < len(children):
        return Group("repeat", f"block × {len(children)}", _id_span(children), children)
    title = modules[0].title if len({module.title for module in modules}) == 1 else "block"
    first, last = modules[0].place, modules[-1].place
    place = f"{first} … {distinct_parts([first, last])[1]}" if first != last else first
    return Group("repeat", f"{title} × {len(children)}", place, children)


def _bundle_long_groups(group: Group) -> None:
    """Gives a flat graph something to collapse: runs of neighbouring items."""
    for child in group.children:
        if isinstance(child, Group):
            _bundle_long_groups(child)
    widest = _LONGEST_REPEAT if group.kind == "repeat" else _WIDEST_GROUP
    while len(group.children) > widest:
        half = _WIDEST_GROUP // 2
        step = min(half, max(4, math.ceil(len(group.children) / half)))
        runs = (group.children[i : i + step] for i in range(0, len(group.children), step))
        group.children = [Group("run", "ops", _id_span(r), r) if len(r) > 1 else r[0] for r in runs]


def _id_span(items: Sequence[Item]) -> str:
    """The ids of the items as `focus` takes them."""
    numbers = [int(id[1:]) for item in items for unit in units_in(item) for id in unit.ids]
    return f"%{min(numbers)}..%{max(numbers)}" if numbers else ""


def _bundle_preambles(group: Group, graph: Graph) -> None:
    """The ops that build masks and positions would push a model's layers off the first screen."""
    if group.kind == "repeat" or len(group.units) < _FEWEST_UNITS_WITH_PREAMBLE:
        return
    children: list[Item] = []
    for is_loose, neighbours in groupby(group.children, lambda item: _is_plumbing(item, graph)):
        run = list(neighbours)
        if is_loose and _FEWEST_IN_PREAMBLE <= len(run) < len(group.units) / 4:
            children.append(Group("run", "ops", _id_span(run), run))
        else:
            children += run
    group.children = children
    for child in children:
        if isinstance(child, Group) and child.kind != "run":
            _bundle_preambles(child, graph)


def _is_plumbing(item: Item, graph: Graph) -> bool:
    ops = item.ops if isinstance(item, Unit) else []
    read = (graph.tensor[operand.tensor] for op in ops for operand in op.operands)
    return bool(ops) and not any(tensor.encodings or tensor.role == "parameter" for tensor in read)


def _opened(group: Group) -> set[Group]:
    """Opens a whole depth at a time, so that like blocks look alike; wrappers always open."""
    opened: set[Group] = set()
    shown = group.children
    while True:
        closed = [i for i in shown if isinstance(i, Group) and i.kind not in ("repeat", "run")]
        if len(shown) + sum(len(parent.children) - 1 for parent in closed) > _CARDS_ON_A_SCREEN:
            closed = [c for c in closed if len(c.units) >= _DOMINANT_SHARE * len(group.units)]
        if not closed:
            return opened
        opened.update(closed)
        shown = [item for item in shown if item not in opened]
        shown += [child for parent in closed for child in parent.children]


def _without_fans(picture: Picture, graph: Graph) -> Picture:
    """A mask that every block of a repeat reads is named on their cards instead of drawn."""
    cards = {card.key: card for card in picture.cards}
    fans = Counter(edge.source for edge in picture.edges if cards[edge.source].kind == "outside")
    edges = []
    by_name = defaultdict(list)
    for edge in picture.edges:
        if fans[edge.source] > _MOST_EDGES_FROM_OUTSIDE and edge.span > 1:
            by_name[edge.target].append((edge.source, cards[edge.source].about))
        else:
            edges.append(edge)
    return replace(picture, cards=with_references(cards, by_name, graph), edges=tuple(edges))
