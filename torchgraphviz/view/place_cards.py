"""The card of each place in the default picture, and the heading and edges of each stack."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import shortened
from torchgraphviz.view.bars import UNUSUAL, Member, Series
from torchgraphviz.view.blocks import Stack, is_in_series
from torchgraphviz.view.brief import brief_card, earns_a_card
from torchgraphviz.view.cards import is_lowered, with_backends
from torchgraphviz.view.paths import common_path, distinct_ends, distinct_parts, is_within
from torchgraphviz.view.picture import Card, Frame, Mark, pressing_first
from torchgraphviz.view.places import CardPlace
from torchgraphviz.view.tree import scope_chain
from torchgraphviz.view.units import Unit

Link = tuple[Unit | str, Unit]
"""An edge that starts at a unit, or at the key of a heading."""


class CardMaker:
    """`marks` goes by the id of the op that holds them."""

    def __init__(self, graph: Graph, marks: Mapping[str, Sequence[Mark]]) -> None:
        self.graph, self._marks = graph, marks
        self._shows_heat = any(mark.heat is not None for found in marks.values() for mark in found)
        self._is_lowered = is_lowered(graph)
        backends = {scope.backend for scope in graph.scopes if scope.kind == "delegate"}
        self.backend = (backends.pop() or "") if len(backends) == 1 else ""
        """The only one. The legend names it, so a card speaks only of what it did not take."""

    def frames(self, units: Sequence[Unit]) -> tuple[Frame, ...]:
        """Those of the methods, branches and loops that hold all these units."""
        graph = self.graph
        chains = [scope_chain(graph.scope[name], graph) for name in {unit.scope for unit in units}]
        frames = []
        for scope in (scope for scope in chains[0] if all(scope in chain for chain in chains)):
            if scope.kind == "method" and len(graph.methods) > 1:
                frames.append(Frame(scope.name, "method", scope.label))
            elif scope.kind in ("branch", "loop"):
                frames.append(Frame(scope.name, "subgraph", f"{scope.label}  {scope.caller}"))
        return tuple(frames)

    def loose_card(self, place: CardPlace, name: str, shows_inputs: bool) -> Card:
        """The card of a place outside every stack."""
        units = place.units
        is_pill = not any(earns_a_card(unit, self.graph) for unit in units)
        card = brief_card(units, name, self.graph, is_pill, shows_inputs)
        members = [Member("", units)]
        if card.is_folded:
            # Each layer has a bar, which also stands for the ops between it and the next.
            starts = [index for index, unit in enumerate(units) if unit.is_layer]
            names = distinct_ends([units[at].path or units[at].ops[0].id for at in starts])
            runs = (units[a:b] for a, b in zip([0, *starts[1:]], [*starts[1:], None], strict=True))
            members = list(map(Member, names, runs))
        card = self.filled(card, self.series(members))
        return replace(self._with_backends(card, units), key=place.key, frames=self.frames(units))

    def stack_cards(
        self, stack: Stack, places: Sequence[CardPlace], shows_inputs: bool
    ) -> tuple[list[Card], list[Link], Unit | None]:
        """The heading and the cards, their edges, and the unit that the first block reads."""
        block_names = _block_names(stack)
        series = [self.series(list(map(Member, block_names, place.by_block))) for place in places]
        shown = _most_telling(series)
        around = self.frames([unit for block in stack for unit in block.units])
        frames = (*around, Frame(f"blocks {places[0].key}", "blocks", ""))
        rows = (("", f"the numbers are those of {block_names[shown]}"),)
        title, kind = _stack_title(stack)
        cards = [Card(frames[-1].key, "outside", title, kind, rows, frames=frames, shape="heading")]
        drawn = {place: _drawn_block(place, shown) for place in places}
        entry = _entry_of(stack)
        far_readers = _far_readers(stack, self.graph)
        links = list(_stack_links(stack, drawn, entry, cards[0].key))
        with_arrows = {source for source, _ in links}
        read = {source for block in stack for unit in block.units for source in unit.sources}
        for place, figures, name in zip(places, series, place_names(places), strict=True):
            present = [number for number, units in enumerate(place.by_block) if units]
            number = drawn[place]
            units = place.by_block[number]
            is_pill = not any(earns_a_card(unit, self.graph) for unit in place.units)
            if not (name or stack[0].path) and len(units) == 1 and units[0].is_layer:
                name = units[0].path
            card = brief_card(units, name, self.graph, is_pill, shows_inputs)
            card = self._with_backends(self.filled(card, figures, number), units)
            card = self._with_other_fallbacks(card, figures, number)
            if len(units) == 1:
                card = replace(card, notes=(*card.notes, *figures.other_ops(number)))
            if not far_readers.isdisjoint(place.units):
                card = replace(card, notes=(*card.notes, ("float", "also reads earlier blocks")))
            if len(present) < len(stack):
                is_inside = not stack[number].path or is_within(units[0].path, stack[number].path)
                text = f"{'in' if is_inside else 'before'} {len(present)} of {len(stack)}"
                if number != shown and not is_pill:
                    text += f"; numbers of {block_names[number]}"
                card = replace(card, notes=(("float", text), *card.notes))
            # The arrow out of the frame is the last block's, which may lack this op.
            is_dead_end = with_arrows.isdisjoint(place.units) and not place.by_block[-1]
            if is_dead_end and not read.isdisjoint(place.units):
                card = replace(card, notes=(*card.notes, ("float", "feeds the next block")))
            inner = self.frames(units)[len(around) :]
            cards.append(replace(card, key=place.key, frames=frames + inner))
        return cards, links, entry

    def series(self, members: Sequence[Member]) -> Series:
        return Series(members, self.graph, self._marks)

    def filled(self, card: Card, series: Series, shown: int | None = None) -> Card:
        """The card with the ids, bars and marks of all that it stands for."""
        is_card = card.shape == "card"
        return replace(
            card,
            ids=tuple(id for member in series.members for id in member.ids),
            bars=series.bars(shown, self._shows_heat) if is_card or self._shows_heat else (),
            notes=tuple(series.notes(shown, self._shows_heat)) if is_card else (),
            marks=tuple(sorted(series.remarks(shown), key=pressing_first)),
        )

    def _with_backends(self, card: Card, units: Sequence[Unit]) -> Card:
        if not self._is_lowered:
            return card
        card = with_backends(card, [op for unit in units for op in unit.ops], self.graph)
        return replace(card, backend="") if self.backend else card

    def _with_other_fallbacks(self, card: Card, series: Series, shown: int) -> Card:
        """Where a delegate took the op in some blocks only, the card says in which it did not."""
        if not self._is_lowered:
            return card
        members = ((n, member.units) for n, member in enumerate(series.members) if member.units)
        judged = {number: self._with_backends(card, units) for number, units in members}
        is_costly = any(card.is_costly for card in judged.values())
        left = [n for n, card in judged.items() if card.fallback and card.is_costly == is_costly]
        if len(left) in (0, len(judged)):
            return card
        text = judged[shown if shown in left else left[0]].fallback
        return replace(card, fallback=f"{series.named(left)}: {text}", is_costly=is_costly)


def place_names(places: Sequence[CardPlace]) -> list[str]:
    """The shortest that tell them apart. A closed run of layers goes by its first and last."""
    paths = [place.path for place in places]
    # Alone, BERT's `attention.self` would read as a word.
    names = distinct_ends(paths, taken=["self"])
    outermost = common_path(filter(None, paths))
    for index, place in enumerate(places):
        # The module around everything, which is often called `model`, tells nothing of one op.
        if place.path == outermost and len(set(paths)) > 1 and not place.has_layer:
            names[index] = ""
        units = max(place.by_block, key=len)
        block = place.by_block.index(units)
        layers = [unit.path for unit in units if unit.is_layer]
        if len(units) > 1 and any(layers):
            others = (path for number, path in enumerate(paths) if number != index)
            is_shared = any(is_within(path, place.path) for path in others)
            if is_shared or not place.path:
                around = [
                    unit.path for place in places for unit in place.by_block[block] if unit.is_layer
                ]
                ends = distinct_ends([*layers, *around])[: len(layers)]
                names[index] = " … ".join(dict.fromkeys([ends[0], ends[-1]]))
    return names


def _most_telling(series: Sequence[Series]) -> int:
    """The block with an error, else the worst or most changed, most unusual, or with a warning."""

    def claim(number: int) -> tuple[bool, float, float, bool, int]:
        marks = [mark for line in series for mark in line.marks[number]]
        ratio = max(line.ratios[number] for line in series)
        return (
            any(mark.tone == "error" for mark in marks),
            max((mark.heat for mark in marks if mark.heat is not None), default=-1),
            ratio if ratio >= UNUSUAL else 0,
            any(mark.tone == "warning" for mark in marks),
            # With the most places, the fewest cards need the numbers of another block.
            sum(bool(line.members[number].units) for line in series),
        )

    return max(range(len(series[0].members)), key=claim)


def _drawn_block(place: CardPlace, shown: int) -> int:
    """The block that the stack shows, or else the first that has the place."""
    if place.by_block[shown]:
        return shown
    return next(number for number, units in enumerate(place.by_block) if units)


def _far_readers(stack: Stack, graph: Graph) -> set[Unit]:
    """The units that read a block before the last, for which one block has no arrow."""
    blocks = {unit: number for number, block in enumerate(stack) for unit in block.units}
    return {
        unit
        for unit, number in blocks.items()
        for source in unit.sources
        if blocks.get(source, number) < number - 1 and not source.is_static(graph)
    }


def _entry_of(stack: Stack) -> Unit | None:
    """What the first block reads in place of a block before it. No other block reads that."""
    if not is_in_series(stack):
        return None
    inside = {unit for block in stack for unit in block.units}
    shared = {source for block in stack[1:] for unit in block.units for source in unit.sources}
    sources = (source for unit in stack[0].units for source in unit.sources)
    own = [source for source in sources if source not in inside and source not in shared]
    # A port beside a computed input is the block's own cache or mask.
    computed = [source for source in own if source.ops]
    if computed:
        return computed[0]
    inputs = {port for port in own if port.tensor and port.tensor.role != "state"}
    return inputs.pop() if len(inputs) == 1 else None


def _stack_links(
    stack: Stack, drawn: Mapping[CardPlace, int], entry: Unit | None, heading: str
) -> Iterator[Link]:
    """The edges of the block that each card shows. The heading stands for that block's input."""
    blocks = {unit: number for number, block in enumerate(stack) for unit in block.units}
    places = {unit: place for place in drawn for unit in place.units}
    pairs = [(source, unit) for unit in blocks for source in unit.sources]
    inner = {
        (places[source], places[unit])
        for source, unit in pairs
        if blocks.get(source) == blocks[unit]
    }
    for source, unit in pairs:
        block, shown = blocks[unit], drawn[places[unit]]
        if source is not entry and source not in blocks:
            yield source, unit
        elif blocks.get(source) == block:
            # A card that the shown block lacks has its edges from the block that it does show.
            is_extra = not places[source].by_block[shown] and drawn[places[source]] == block
            if block == shown or is_extra:
                yield source, unit
        elif block == shown:
            # A block may read what an earlier one made for itself, as T5's read the first's bias.
            is_own = source in places and (places[source], places[unit]) in inner
            is_shared = is_own and not places[source].by_block[block]
            yield source if is_shared else heading, unit


def _block_names(stack: Stack) -> list[str]:
    """Such as `layer 11`. Without modules, the blocks are counted from 0 as a list's are."""
    if not stack[0].path:
        return [f"block {number}" for number in range(len(stack))]
    paths = [block.path for block in stack]
    container = common_path(paths).rpartition(".")[2]
    parts = distinct_parts(paths)
    if all(part.isdigit() for part in parts):
        return [f"{'layer' if container.startswith('layer') else 'block'} {part}" for part in parts]
    return [f"{container}.{part}" if part[0].isdigit() and container else part for part in parts]


def _stack_title(stack: Stack) -> tuple[str, str]:
    """The span of the blocks' paths, and their class and number."""
    if not stack[0].path:
        is_single = all(len(block.units) == 1 and block.units[0].is_layer for block in stack)
        return f"{len(stack)} like {'layers' if is_single else 'blocks'}", ""
    classes = {
        call.type for block in stack for call in block.units[-1].modules if call.path == block.path
    }
    first, last = stack[0].path, stack[-1].path
    *outer, container = common_path([first, last]).split(".")
    # The module above the list tells an encoder's blocks from a decoder's.
    shared = [part for part in (*outer[-1:], container) if part not in ("", "model")]
    start, end = distinct_parts([first, last])
    title = f"{shortened('.'.join([*shared, start]), 40)} … {shortened(end, 24)}"
    return (
        title,
        f"{shortened(classes.pop(), 34) if len(classes) == 1 else 'blocks'} × {len(stack)}",
    )
