"""The default picture: the whole model, with one block that stands for all that repeat.

`Overview.forms` offers it from the finest form to the coarsest. All the work between the layers
gives up its room before any layer does.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby
from math import ceil
from operator import or_

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import listed
from torchgraphviz.view.blocks import Stack
from torchgraphviz.view.picture import CHANGES, NOTABLE_HEAT, Card, Frame, Mark, marks_by_holder
from torchgraphviz.view.place_cards import CardMaker, place_names
from torchgraphviz.view.places import CardPlace, closed_between_layers, closed_to
from torchgraphviz.view.ports import with_ports
from torchgraphviz.view.structure import Structure, by_method
from torchgraphviz.view.units import Unit

MAX_WIDTH, GOOD_HEIGHT, MAX_HEIGHT = 700, 1600, 2600
"""They are in points.

GitHub shrinks a wider picture, and a taller one is more than a screen or two.
"""
_MOST_UNITS_SHOWN_WHOLE = 14
_PLACES_IN_A_CLOSED_CARD = (5, 9)
_CARDS_OF_A_FLAT_METHOD = (16, 8, 4)


class Form(Struct, frozen=True):
    """One way to draw the model, before its cards have rows."""

    cards: Sequence[Card]
    """Each after those that it reads."""
    links: Sequence[tuple[str, str]]
    legend: tuple[str, ...]
    notes: tuple[str, ...]
    tallest: float = MAX_HEIGHT
    """Past this height the next form is the better one."""


class _Section(Struct, frozen=True):
    """A stack, or the places between two stacks."""

    places: list[CardPlace]
    stack: Stack | None = None


class Overview:
    """`whole` is the structure of the whole graph, if the caller has it anyway."""

    def __init__(
        self,
        graph: Graph,
        marks: Sequence[Mark] = (),
        selected: Collection[str] | None = None,
        whole: Structure | None = None,
    ) -> None:
        self._graph = graph
        self._marks = marks_by_holder(marks, graph)
        self._maker = CardMaker(graph, self._marks)
        kept = {
            id for id, found in self._marks.items() if any(mark.tone != "info" for mark in found)
        }
        if whole and selected is None and not whole.outline.leaves_out_any(kept):
            self._structure = whole
        else:
            self._structure = Structure(graph, selected, kept)

    def forms(self) -> Iterator[Form]:
        graph, outline = self._graph, self._structure.outline
        # A unit has at most a layer, its bias, a batch norm and an activation.
        if outline.compute_count <= 4 * _MOST_UNITS_SHOWN_WHOLE * len(graph.methods):
            whole = outline.every_op()
            counts = Counter(graph.scope[unit.scope].method for unit in whole if unit.ops)
            if max(counts.values(), default=0) <= _MOST_UNITS_SHOWN_WHOLE:
                yield self._form(whole, self._sections(whole, finds_stacks=False))
        units = self._structure.units
        sections = self._sections(units, finds_stacks=True)
        yield replace(self._form(units, sections), tallest=GOOD_HEIGHT)
        for keeps_modules in (True, False):
            close = partial(closed_between_layers, keeps_modules=keeps_modules)
            yield self._form(units, self._closed(sections, close))
        yield _layers_alone(self._form(units, sections, shows_inputs=True), units)
        for most in _PLACES_IN_A_CLOSED_CARD:
            yield self._form(units, self._closed(sections, partial(closed_to, most=most)))
        yield from map(self._flat_form, _CARDS_OF_A_FLAT_METHOD)

    def coarsest(self) -> Form:
        """A few cards for each method, whatever the graph, so that its layout takes no time."""
        return self._flat_form(_CARDS_OF_A_FLAT_METHOD[-1])

    def _flat_form(self, count: int) -> Form:
        sections = [
            _Section(closed_to(section.places, ceil(len(section.places) / count)))
            for section in self._sections(self._structure.units, finds_stacks=False)
        ]
        return self._form(self._structure.units, sections)

    def _sections(self, units: Sequence[Unit], finds_stacks: bool) -> list[_Section]:
        stacks = self._structure.stacks if finds_stacks else []
        numbers = {
            unit: n for n, stack in enumerate(stacks) for block in stack for unit in block.units
        }
        sections = []
        for own in by_method(units, self._graph):
            for number, run in groupby(own, numbers.get):
                if number is None:
                    sections.append(_Section([CardPlace([[unit]], unit.path) for unit in run]))
                else:
                    sections.append(_Section(self._structure.places[number], stacks[number]))
        return sections

    def _closed(
        self, sections: Sequence[_Section], close: Callable[[list[CardPlace]], list[CardPlace]]
    ) -> list[_Section]:
        """Places in different branches are never closed into one."""
        closed = []
        for section in sections:
            runs = groupby(section.places, lambda place: self._maker.frames(place.units[:1]))
            closed.append(replace(section, places=[p for _, run in runs for p in close(list(run))]))
        return closed

    def _form(
        self, units: Sequence[Unit], sections: Sequence[_Section], shows_inputs: bool = False
    ) -> Form:
        maker = self._maker
        cards: list[Card] = []
        links: list[tuple[Unit | str, Unit | str]] = []
        loose = [place for section in sections if not section.stack for place in section.places]
        names = dict(zip(loose, place_names(loose), strict=True))
        entries = set()
        for section in sections:
            if section.stack:
                own, inner, entry = maker.stack_cards(section.stack, section.places, shows_inputs)
                cards += own
                links += inner
                if entry:
                    entries.add(entry)
                    links.append((entry, own[0].key))
            else:
                cards += [maker.loose_card(p, names[p], shows_inputs) for p in section.places]
                links += [(unit, u) for p in section.places for u in p.units for unit in u.sources]
        links += [(source, unit) for unit in units if not unit.ops for source in unit.sources]
        homes = {unit: p.key for section in sections for p in section.places for unit in p.units}
        cards, port_homes = with_ports(cards, units, homes, entries, maker)
        homes |= port_homes

        def key(end: Unit | str) -> str:
            return homes[end] if isinstance(end, Unit) else end

        distinct = dict.fromkeys((key(a), key(b)) for a, b in links if key(a) != key(b))
        is_repeated = maker.backend and any(
            unit.ops and unit.ops[0].family != "delegate" for unit in units
        )
        legend = (f"on {maker.backend} unless marked",) if is_repeated else ()
        cards = _with_warnings_once(cards)
        return Form(_with_branch_headings(cards), list(distinct), legend, self._unplaced(cards))

    def _unplaced(self, cards: Sequence[Card]) -> tuple[str, ...]:
        """Changes to what no op uses have no card, and must not go unsaid."""
        drawn = {id for card in cards for id in card.ids}
        marks = (mark for id, found in self._marks.items() if id not in drawn for mark in found)
        texts = [f"{mark.id} {mark.text}".strip() for mark in marks if mark.tone in CHANGES]
        return (f"On no card: {listed(texts, 3)}",) if texts else ()


def _layers_alone(form: Form, units: Sequence[Unit]) -> Form:
    """The form without skip connections, or any unmarked cards between the layers."""
    layers = {unit.ops[0].id for unit in units if unit.is_layer}
    leads_to = _reachability(units)
    sources = defaultdict(list)
    for source, target in form.links:
        sources[target].append(source)
    kept: dict[str, Card] = {}
    nearest: dict[str, list[str]] = {}
    """The kept cards that each card comes straight after, by its key."""
    ancestors: dict[str, set[str]] = {}
    links = []
    for card in form.cards:
        offered = (key for s in sources[card.key] for key in ([s] if s in kept else nearest[s]))
        # A path through a stack's cards may start in one block and end in another.
        before = [key for key in dict.fromkeys(offered) if leads_to(kept[key], card)]
        indirect = set().union(*(ancestors[key] for key in before))
        nearest[card.key] = [key for key in before if key not in indirect]
        ancestors[card.key] = indirect | set(before)
        is_marked = any(mark.tone != "info" for mark in card.marks)
        is_marked |= (card.heat or 0) >= NOTABLE_HEAT
        is_between = card.kind in ("quantized", "float", "mixed", "integer")
        if is_marked or not (is_between and layers.isdisjoint(card.ids)):
            kept[card.key] = card
            links += [(key, card.key) for key in nearest[card.key]]
    legend = (*form.legend, "only layers are drawn")
    return replace(form, cards=list(kept.values()), links=links, legend=legend)


def _reachability(units: Sequence[Unit]) -> Callable[[Card, Card], bool]:
    """Tells whether some op of one card feeds some op of another. Sets of units are bits."""
    own = {unit: 1 << number for number, unit in enumerate(units)}
    upstream: dict[Unit, int] = {}
    for unit in units:
        upstream[unit] = reduce(or_, (upstream[source] | own[source] for source in unit.sources), 0)
    by_id = {unit.ids[0]: unit for unit in units if unit.ids}

    def leads_to(source: Card, target: Card) -> bool:
        made = reduce(or_, (own[by_id[id]] for id in source.ids if id in by_id), 0)
        needed = [upstream[by_id[id]] for id in target.ids if id in by_id]
        # A heading or an output has no ops, and is taken at its edge's word.
        return not (made and needed) or any(made & bits for bits in needed)

    return leads_to


def _with_warnings_once(cards: Sequence[Card]) -> list[Card]:
    """A warning that an earlier card gave, but for its numbers, names its rule alone."""
    given: set[tuple[str, str]] = set()
    shortened = []
    for card in cards:
        marks = []
        for mark in card.marks:
            kind = mark.rule, re.sub(r"\(.*\)|[\d.,]", "", mark.seen)
            is_repeated = mark.tone == "warning" and kind in given
            marks.append(
                replace(mark, text=mark.text.replace(mark.seen, "")) if is_repeated else mark
            )
            given.add(kind)
        shortened.append(replace(card, marks=tuple(marks)))
    return shortened


def _with_branch_headings(cards: Sequence[Card]) -> list[Card]:
    """Edges go around a card but through a frame's title, so a branch's title becomes a card."""
    titled: list[Card] = []
    seen: set[Frame] = set()
    for card in cards:
        frames = tuple(
            replace(frame, title="") if frame.kind == "subgraph" else frame for frame in card.frames
        )
        for depth, frame in enumerate(card.frames, 1):
            if frame.kind == "subgraph" and frame not in seen:
                seen.add(frame)
                heading = Card(frame.key, "outside", frame.title, "", (), shape="heading")
                titled.append(replace(heading, frames=frames[:depth]))
        titled.append(replace(card, frames=frames))
    return titled
