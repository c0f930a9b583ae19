"""The cards of inputs, outputs and state in the default picture, and where they stand."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set

from msgspec.structs import replace

from torchgraphviz.ir import Graph
from torchgraphviz.ir.graph import dim_order_text
from torchgraphviz.ir.text import shortened, type_text
from torchgraphviz.view.bars import Member
from torchgraphviz.view.brief import scale_rows
from torchgraphviz.view.cards import capped, entry_card, exit_card, output_card
from torchgraphviz.view.picture import Card
from torchgraphviz.view.place_cards import CardMaker
from torchgraphviz.view.units import Unit

_MOST_APART, _MOST_STATES_APART = 3, 1
_MOST_SHAPES = 6
_LONGEST_LINE = 44


def with_ports(
    cards: Sequence[Card],
    units: Sequence[Unit],
    homes: Mapping[Unit, str],
    entries: Set[Unit],
    maker: CardMaker,
) -> tuple[list[Card], dict[Unit, str]]:
    """All cards in order, and the key of each port's card. `homes` has those of the other units.

    Ports that have the same neighbours share a card, and so does all state. That card
    stands inside their stack, unless it is one of the `entries` that lead to a stack's heading.
    """
    graph = maker.graph
    methods = {name: number for number, name in enumerate(graph.methods)}
    positions = {card.key: index for index, card in enumerate(cards)}
    placed: list[tuple[int, float, Card]] = [
        (methods[card.frames[0].key] if len(methods) > 1 else 0, index, card)
        for index, card in enumerate(cards)
    ]
    # A port that an output reads directly must come before that, wherever the output stands.
    passed_on = {source for unit in units if not unit.ops for source in unit.sources}
    port_homes: dict[Unit, str] = {}
    for ports, neighbours in _alike_ports(units, homes, graph):
        near = sorted(positions[key] for key in neighbours)
        stacks = {_stack_key(cards[index]) for index in near}
        is_per_block = len(ports) > 1 and len(stacks) == 1 and "" not in stacks
        is_per_block &= entries.isdisjoint(ports)
        is_many = len(ports) > (_MOST_STATES_APART if _is_state(ports[0]) else _MOST_APART)
        groups = [ports] if is_per_block or is_many else [[port] for port in ports]
        for group in groups:
            is_source = group[0].tensor is not None
            around = tuple(frame for frame in maker.frames(group) if frame.kind == "method")
            if not passed_on.isdisjoint(group):
                position: float = -1
            elif is_per_block:
                position = near[0] - 0.5 if is_source else near[-1] + 0.5
                around = cards[positions[_stack_key(cards[near[0]])]].frames
            elif is_source and near:
                position = positions.get(_stack_key(cards[near[0]]), near[0]) - 0.5
            else:
                position = -1 if is_source else len(cards)
            series = maker.series([Member(_name(port).replace(" ", "_"), [port]) for port in group])
            card = replace(maker.filled(_port_card(group, graph), series), frames=around)
            port_homes |= dict.fromkeys(group, card.key)
            placed.append((methods[graph.scope[group[0].scope].method], position, card))
    return [card for *_, card in sorted(placed, key=lambda entry: entry[:2])], port_homes


def _alike_ports(
    units: Sequence[Unit], homes: Mapping[Unit, str], graph: Graph
) -> Iterator[tuple[list[Unit], set[str]]]:
    """Ports of one role and method, each group with the keys of the cards that it touches."""
    neighbours: dict[Unit, set[str]] = defaultdict(set)
    for unit in units:
        for source in unit.sources:
            if unit.ops and not source.ops:
                neighbours[source].add(homes[unit])
            elif source.ops and not unit.ops:
                neighbours[unit].add(homes[source])
    alike: dict[Hashable, list[Unit]] = defaultdict(list)
    for port in (unit for unit in units if not unit.ops):
        role = _role(port)
        # Each tensor of a cache has its own ops, and apart they would fill the picture.
        place = None if _is_state(port) else frozenset(neighbours[port])
        alike[graph.scope[port.scope].method, role, place].append(port)
    for ports in alike.values():
        # The outputs keep their own order, whichever is computed first.
        ports.sort(key=lambda port: (len(port.key), port.key))
        yield ports, {key for port in ports for key in neighbours[port]}


def _role(port: Unit) -> str:
    if port.tensor:
        return port.tensor.role
    return f"new {port.output.role}" if port.output else "exit"


def _is_state(port: Unit) -> bool:
    named = port.tensor or port.output
    return named is not None and named.role == "state"


def _stack_key(card: Card) -> str:
    """That of the stack's frame, which its heading has too."""
    return next((frame.key for frame in card.frames if frame.kind == "blocks"), "")


def _name(port: Unit) -> str:
    named = port.tensor or port.output
    return shortened(named.name, 30) if named else ""


def _port_card(ports: Sequence[Unit], graph: Graph) -> Card:
    first = ports[0]
    if _role(first) in ("activation", "exit"):
        return _stand_in(ports, graph)
    if first.tensor:
        role = first.tensor.role
        card = Card(first.key, "port" if role == "input" else "state", role, "", ())
        tensors = [port.tensor for port in ports if port.tensor]
        types = [f"{type_text(tensor)} {dim_order_text(tensor)}".strip() for tensor in tensors]
    else:
        cards = [output_card(port.key, port.output, graph) for port in ports if port.output]
        card, types = cards[0], [card.rows[0][1] for card in cards]
    rows = scale_rows("as", ports, graph)
    if len(ports) == 1:
        name = "" if _name(first) == card.title else _name(first).removeprefix(f"{card.title} ")
        if len(name) + len(types[0]) < _LONGEST_LINE:
            return replace(card, subtitle=f"{name}  {types[0]}".strip(), rows=capped(rows))
        return replace(card, subtitle=name, rows=capped([("", types[0]), *rows]))
    counts = Counter(zip((_kind_of_name(port, card.title) for port in ports), types, strict=True))
    shapes = [(name, f"{text} × {n}" if n > 1 else text) for (name, text), n in counts.items()]
    if len(shapes) > _MOST_SHAPES:
        shapes[_MOST_SHAPES - 1 :] = [("", f"and {len(shapes) - _MOST_SHAPES + 1} more kinds")]
    return replace(
        card, title=f"{card.title} × {len(ports)}", subtitle="", rows=capped([*shapes, *rows])
    )


def _stand_in(ports: Sequence[Unit], graph: Graph) -> Card:
    """A card for what lies beyond the part that is drawn. Of several, it describes the first."""
    first = ports[0]
    card = exit_card(*first.exit) if first.exit else entry_card(first.key, graph)
    if len(ports) == 1:
        return card
    title = f"to {first.exit[1][0].title}" if first.exit else card.title
    return replace(
        card, title=f"{title} × {len(ports)}", subtitle=f"the first: {card.subtitle}".strip()
    )


def _kind_of_name(port: Unit, role: str) -> str:
    """`k_cache` for `layers.3.k_cache` or `k_cache_3`. Nothing for a mere `input_3`."""
    named = port.tensor or port.output
    word = re.sub(r"[_ ]?\d+", "", named.name.rpartition(".")[2]) if named else ""
    return "" if word in role else shortened(word, 20)
