"""Turns a tree, with some of its groups closed, into cards and edges."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise

from msgspec.structs import replace

from torchgraphviz.ir import Graph, id_order
from torchgraphviz.ir.text import counted, shortened
from torchgraphviz.view.cards import (
    entry_card,
    exit_card,
    group_card,
    is_lowered,
    relative_path,
    unit_card,
    with_backends,
)
from torchgraphviz.view.picture import (
    Card,
    Edge,
    Frame,
    Mark,
    Picture,
    marks_by_holder,
    pressing_first,
)
from torchgraphviz.view.tree import Group, units_in
from torchgraphviz.view.units import Unit, readers_of

_MANY_LAYERS = 4
_OPS_APART = 15
_NEAR_ROWS = 4
_MOST_LIFTED = 8
_LONGEST_EDGE = 120
_MANY_EDGES = 3
_MOST_TANGLED = 12

_Links = dict[tuple[str, str], list[str]]
"""The ids of the tensors that go from one card to another, by the keys of the two."""
_LONGEST_NAMES = 60


class Composer:
    """Holds what all pictures of one graph share."""

    def __init__(self, graph: Graph, marks: Iterable[Mark] = (), is_raw: bool = False) -> None:
        self._graph, self._is_raw = graph, is_raw
        self._shared = _widely_shared(graph)
        self._readers = readers_of(graph)
        self._is_lowered = is_lowered(graph)
        self._marks = marks_by_holder(marks, graph, is_raw)

    def compose(
        self, root: Group, is_open: Callable[[Group], bool], with_outside: bool = False
    ) -> Picture:
        """`with_outside` adds stand-ins for what enters and leaves a part of the graph."""
        placed = list(self._placed(root, is_open, (), root.place))
        cards = {card.key: card for card, _ in placed}
        home = {id: card.key for card, _ in placed for id in card.ids}
        links: _Links = defaultdict(list)
        for card, units in placed:
            for id in dict.fromkeys(id for unit in units for id in unit.reads):
                source = home.get(id.partition(".")[0])
                if source is None and with_outside and not self._graph.tensor[id].is_stored:
                    entry = entry_card(id, self._graph)
                    source = cards.setdefault(entry.key, entry).key
                if source is not None and source != card.key:
                    links[source, card.key].append(id)
        if with_outside:
            self._add_exits(cards, home, links)
        ranks = _ranks(cards, links)
        tangled, labels = _tangled(links, ranks), _labels(links, cards)
        edges = []
        by_name: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for link, ids in links.items():
            source, target = link
            span = ranks[target] - ranks[source]
            is_shared = all(id in self._shared for id in ids) and cards[source].kind != "outside"
            is_near = span <= 1 and cards[source].frames == cards[target].frames
            if span > _LONGEST_EDGE or (is_shared and not is_near) or link in tangled:
                by_name[target] += [(source, id) for id in ids]
            else:
                edges.append(Edge(source, target, span, tuple(ids), labels.get(link, "")))
        above = _above_first_reader(cards, by_name, ranks)
        named = with_references(cards, by_name, self._graph)
        return Picture(named, tuple(edges), above=above, has_named_edges=bool(by_name))

    def _placed(
        self, group: Group, is_open: Callable[[Group], bool], frames: tuple[Frame, ...], inside: str
    ) -> Iterable[tuple[Card, list[Unit]]]:
        for item in group.children:
            if isinstance(item, Group) and is_open(item):
                inner = frames
                if item.kind not in ("run", "repeat"):
                    place = shortened(relative_path(item.place, inside), 40)
                    words = (place, item.title) if item.kind == "module" else (item.title, place)
                    inner += (Frame(item.key, item.kind, "  ".join(words).strip()),)
                path = item.place if item.kind == "module" else inside
                yield from self._placed(item, is_open, inner, path)
                continue
            units = units_in(item)
            ops = [op for unit in units for op in unit.ops]
            if isinstance(item, Group):
                card = group_card(item, self._graph, inside, self._leaving(units))
            else:
                card = unit_card(item, self._graph, self._is_raw, inside)
            marks = dict.fromkeys(
                mark for id in card.ids for mark in self._marks.get(id, ()) if mark.text
            )
            if not card.is_folded:
                # A weight and its bias may have the same finding, which one line can say.
                marks = dict.fromkeys({mark.text: mark for mark in marks}.values())
            card = replace(card, frames=frames, marks=tuple(sorted(marks, key=pressing_first)))
            if self._is_lowered and not any(frame.kind == "delegate" for frame in frames):
                card = with_backends(card, [op for op in ops if op.is_shown], self._graph)
            yield card, units

    def _leaving(self, units: Sequence[Unit]) -> list[str]:
        """The results of the units that something else reads, in graph order."""
        inside = {key for unit in units for key in (unit.key, *unit.ids)}
        results = (id for unit in units for op in unit.ops for id in op.results)
        leaving = (id for id in results if not inside.issuperset(self._readers.get(id, ())))
        return sorted(leaving, key=id_order)

    def _add_exits(self, cards: dict[str, Card], home: dict[str, str], links: _Links) -> None:
        graph = self._graph
        for op_id, source in home.items():
            if op_id not in graph.op:
                continue
            for id in graph.op[op_id].results:
                outside = (key for key in self._readers.get(id, ()) if key not in home)
                if readers := [graph.op[key] for key in outside if key in graph.op]:
                    card = exit_card(id, readers)
                    cards[card.key] = card
                    links[source, card.key].append(id)


def _tangled(links: _Links, ranks: dict[str, int]) -> set[tuple[str, str]]:
    """Edges from cards with many readers to cards with many sources, as in a DenseNet.

    Their number grows with the square of the cards', and so do the picture's width and the time
    that its layout takes. Every card keeps its shortest edge in and its shortest edge out.
    """
    outgoing, incoming = defaultdict(list), defaultdict(list)
    for source, target in sorted(links, key=lambda link: ranks[link[1]] - ranks[link[0]]):
        outgoing[source].append((source, target))
        incoming[target].append((source, target))

    def spare(edges: Iterable[list[tuple[str, str]]]) -> set[tuple[str, str]]:
        return {link for bundle in edges if len(bundle) >= _MANY_EDGES for link in bundle[1:]}

    found = spare(outgoing.values()) & spare(incoming.values())
    return found if len(found) > _MOST_TANGLED else set()


def _labels(links: _Links, cards: dict[str, Card]) -> dict[tuple[str, str], str]:
    """Unlabelled, each edge from a folded card would seem to carry the card's last result."""
    sent = defaultdict(set)
    for (source, _), ids in links.items():
        sent[source].update(ids)
    return {
        (source, target): " ".join(ids) if len(ids) <= 2 else counted(len(ids), "tensor")
        for (source, target), ids in links.items()
        if cards[source].is_folded and len(sent[source]) > 1
    }


def with_references(
    cards: dict[str, Card], by_name: dict[str, list[tuple[str, str]]], graph: Graph
) -> tuple[Card, ...]:
    """Rows that take the place of edges. `by_name` gives each card's source cards and ids."""
    cards = dict(cards)
    sent: dict[str, list[str]] = defaultdict(list)
    for target, sources in by_name.items():
        ids = list(dict.fromkeys(id for _, id in sources))
        names = ", ".join(_reference_name(id, graph) for id in ids)
        is_short = len(names) <= _LONGEST_NAMES
        row = ("also reads", names if is_short else shortened(" ".join(ids), _LONGEST_NAMES))
        cards[target] = replace(cards[target], rows=(row, *cards[target].rows))
        for source, id in sources:
            sent[source].append(id)
    for source, ids in sent.items():
        row = ("read later", f"as {shortened(' '.join(dict.fromkeys(ids)), 50)}")
        cards[source] = replace(cards[source], rows=(*cards[source].rows, row))
    return tuple(cards.values())


def _above_first_reader(
    cards: dict[str, Card], by_name: dict[str, list[tuple[str, str]]], ranks: dict[str, int]
) -> tuple[tuple[str, str], ...]:
    """Without its edges, a shared tensor would sit beside the frame that reads it and widen it."""
    readers = {source: target for target in reversed(by_name) for source, _ in by_name[target]}
    pairs = []
    for source, target in islice(readers.items(), _MOST_LIFTED):
        frame = next(
            (frame for frame in cards[target].frames if frame not in cards[source].frames), None
        )
        inside = (key for key, card in cards.items() if frame in card.frames)
        top = next(inside, target)
        if ranks[top] - ranks[source] < _NEAR_ROWS:
            pairs.append((source, top))
    return tuple(pairs)


def _reference_name(id: str, graph: Graph) -> str:
    """The id with the op that makes it, or with its module where the readers lie outside that."""
    tensor = graph.tensor[id]
    op = graph.producer(id)
    is_own_module = not any(op.module.startswith(tensor.module) for op in graph.consumers(id))
    if is_own_module:
        name = tensor.module.rpartition(".")[2]
    elif op:
        name = op.title
    else:
        name = tensor.name
    return f"{id} {shortened(name, 20)}"


def _widely_shared(graph: Graph) -> set[str]:
    """Tensors such as masks and rotary tables, which layer after layer reads."""
    place = {op.id: index for index, op in enumerate(op for op in graph.ops if op.is_shown)}
    shared = set()
    for tensor in graph.tensors:
        if len(readers := graph.consumers(tensor.id)) >= _MANY_LAYERS:
            gaps = sum(place[b.id] - place[a.id] > _OPS_APART for a, b in pairwise(readers))
            # Lowering may move the readers together, but they keep their modules.
            names = Counter(path.rpartition(".")[2] for path in {op.module for op in readers})
            if max(gaps + 1, *names.values()) >= _MANY_LAYERS:
                shared.add(tensor.id)
    return shared


def _ranks(cards: dict[str, Card], links: Iterable[tuple[str, str]]) -> dict[str, int]:
    """The row of each card by the longest path, with sources just above their first reader."""
    sources, targets = defaultdict(list), defaultdict(list)
    for source, target in links:
        sources[target].append(source)
        targets[source].append(target)

    def position(card: Card) -> float:
        if card.ids:
            return max(int(id[1:]) for id in card.ids)
        return -1 if card.key in targets else float("inf")

    ranks: dict[str, int] = {}
    order = [card.key for card in sorted(cards.values(), key=position)]
    for key in order:
        ranks[key] = max((ranks.get(source, -1) + 1 for source in sources[key]), default=0)
    for key in reversed(order):
        if targets[key] and len(sources[key]) <= len(targets[key]) <= 1:
            ranks[key] = max(ranks[key], min(ranks[target] for target in targets[key]) - 1)
    return ranks
