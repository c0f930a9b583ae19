"""A picture of the inside of every module, repeat, delegate and branch, for a reader to walk."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from torchgraphviz.ir import Graph
from torchgraphviz.view.compose import Composer, with_references
from torchgraphviz.view.picture import Picture
from torchgraphviz.view.repeats import Structures, bundle_long_groups, fold_repeats, id_span
from torchgraphviz.view.units import Detail, Group, Item, Unit, build_tree, groups_in, units_of

_CARDS_ON_A_SCREEN = 16
_DOMINANT_SHARE = 0.9
_MOST_FRAMED_DELEGATES = 8
_LONGEST_REPEAT = 160
_MOST_EDGES_FROM_OUTSIDE = 6
_FEWEST_IN_PREAMBLE = 5
_FEWEST_UNITS_WITH_PREAMBLE = 100


@dataclass(frozen=True)
class Level:
    group: Group
    parent: Group | None
    picture: Picture
    items: Mapping[str, Item]
    """What the cards and frames stand for, by their keys."""


def levels_of(graph: Graph) -> list[Level]:
    """The overview first, and every level before those inside it."""
    units, composer = units_of(graph, Detail.MERGE_LAYOUT), Composer(graph)
    is_framed = sum(scope.kind == "delegate" for scope in graph.scopes) <= _MOST_FRAMED_DELEGATES
    root = build_tree(graph, units, is_framed)
    tops = [root]
    if not is_framed:
        # Many delegates would cut the modules to pieces, so they get levels on the side.
        tops += [group for group in groups_in(build_tree(graph, units)) if group.kind == "delegate"]

    def walk(group: Group, parent: Group | None) -> Iterator[Level]:
        opened = _opened(group)
        picture = composer.compose(group, opened.__contains__, parent is not None)
        items = {item.key: item for each in (group, *opened) for item in each.children}
        yield Level(group, parent, _without_fans(picture, graph), items)
        for child in group.children:
            if isinstance(child, Group):
                yield from walk(child, group)

    structures = Structures(graph)
    for top in tops:
        _fold(top, structures, graph)
    return [level for top in tops for level in walk(top, None if top is root else root)]


def _fold(group: Group, structures: Structures, graph: Graph) -> None:
    """Unlike in a still picture, the blocks inside a repeat are folded too."""
    fold_repeats(group, structures)
    _unfold_pairs(group)
    _bundle_preambles(group, graph)
    bundle_long_groups(group)
    for repeat in list(_outermost_repeats(group)):
        for block in repeat.children:
            if isinstance(block, Group):
                _fold(block, structures, graph)
        if len(repeat.children) > _LONGEST_REPEAT:
            bundle_long_groups(repeat)


def _unfold_pairs(group: Group) -> None:
    """Folding the second of two blocks costs a click and saves nothing."""
    children: list[Item] = []
    for child in group.children:
        is_one = isinstance(child, Group) and child.kind == "repeat" and child.count == 1
        children += child.children if isinstance(child, Group) and is_one else [child]
    group.children = children
    for child in children:
        if isinstance(child, Group) and child.kind != "repeat":
            _unfold_pairs(child)


def _outermost_repeats(group: Group) -> Iterator[Group]:
    for child in group.children:
        if isinstance(child, Group):
            yield from [child] if child.kind == "repeat" else _outermost_repeats(child)


def _bundle_preambles(group: Group, graph: Graph) -> None:
    """The ops that build masks and positions would push a model's layers off the first screen."""
    if group.kind == "repeat" or len(group.units) < _FEWEST_UNITS_WITH_PREAMBLE:
        return
    children: list[Item] = []
    for is_loose, neighbours in groupby(group.children, lambda item: _is_plumbing(item, graph)):
        run = list(neighbours)
        if is_loose and _FEWEST_IN_PREAMBLE <= len(run) < len(group.units) / 4:
            children.append(Group("run", "ops", id_span(run), run))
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
        if len(shown) + sum(len(each.children) - 1 for each in closed) > _CARDS_ON_A_SCREEN:
            closed = [c for c in closed if len(c.units) >= _DOMINANT_SHARE * len(group.units)]
        if not closed:
            return opened
        opened.update(closed)
        shown = [item for item in shown if item not in opened]
        shown += [child for each in closed for child in each.children]


def _without_fans(picture: Picture, graph: Graph) -> Picture:
    """A mask that every block of a repeat reads is named on their cards instead of drawn."""
    cards = {card.key: card for card in picture.cards}
    fans = Counter(edge.source for edge in picture.edges if cards[edge.source].kind == "outside")
    edges, by_name = [], defaultdict(list)
    for edge in picture.edges:
        if fans[edge.source] > _MOST_EDGES_FROM_OUTSIDE and edge.span > 1:
            by_name[edge.target].append((edge.source, cards[edge.source].about))
        else:
            edges.append(edge)
    return replace(picture, cards=with_references(cards, by_name, graph), edges=tuple(edges))
