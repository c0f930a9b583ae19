"""The picture of every op or every node, which is laid out in parts if it is long."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate

from msgspec.structs import replace

from torchgraphviz.ir import Graph
from torchgraphviz.view.compose import Composer, with_references
from torchgraphviz.view.picture import Card, Frame, Mark, Picture
from torchgraphviz.view.tree import build_tree
from torchgraphviz.view.units import Detail, units_of

_LARGEST_WHOLE = 450
_PART_SIZES = range(120, 260)


def whole_picture(
    graph: Graph, marks: Sequence[Mark], selected: Collection[str] | None, is_raw: bool
) -> Picture:
    units = units_of(graph, Detail.RAW if is_raw else Detail.EVERY_OP, selected)
    composer = Composer(graph, marks, is_raw)
    picture = composer.compose(build_tree(graph, units), lambda _: True, selected is not None)
    return _split_if_long(picture, graph)


def _split_if_long(picture: Picture, graph: Graph) -> Picture:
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
        framed |= {
            card.key: replace(card, frames=(part, *card.frames)) for card in cards[start:end]
        }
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
