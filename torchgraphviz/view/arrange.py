"""Gives each card of the default picture its row, and picks the spine. Graphviz does the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from torchgraphviz.view.picture import Card, Edge, Frame, Picture

# In points, near enough to what `write/dot.py` makes of a card.
_CHARACTER, _TITLE_CHARACTER, _MARGINS = 4.7, 6.2, 26
_LINE, _GAP = 12, 22
_NEAR_ROWS = 4
LONGEST_HEAD, NOTE_COLUMNS = 190, 42
"""A longer head takes two lines, and remarks wrap after that many characters."""


def arranged(cards: Sequence[Card], links: Sequence[tuple[str, str]], widest: float) -> Picture:
    """`cards` come each after those that it reads. A row wider than `widest` is made two."""
    widths = {card.key: width_of(card) for card in cards}
    sources, targets = defaultdict(list), defaultdict(list)
    for source, target in links:
        sources[target].append(source)
        targets[source].append(target)
    methods = [
        list(_rows(_ranks(list(own), sources, targets), widths, widest))
        for _, own in groupby(cards, _method_of)
    ]
    # Methods stand side by side, and go on below when they are too many for that.
    width = max((sum(map(widths.__getitem__, row)) for rows in methods for row in rows), default=0)
    abreast = max(int(widest / (width + 2 * _MARGINS)), 1)
    spine = [pair for rows in methods for pair in _spine(rows, sources)]
    spine += [
        (_middle(a[-1]), _middle(b[0])) for a, b in zip(methods, methods[abreast:], strict=False)
    ]
    on_spine = {key for pair in spine for key in pair}
    row_of: dict[str, int] = {}
    column_of: dict[str, int] = {}
    for number, rows in enumerate(methods):
        top = row_of[methods[number - abreast][-1][0]] + 1 if number >= abreast else 0
        for index, row in enumerate(rows):
            # Graphviz starts from the order of the edges, and so keeps the spine in the middle.
            aside = [key for key in row if key not in on_spine]
            half = len(aside) // 2
            ordered = [*aside[:half], *filter(on_spine.__contains__, row), *aside[half:]]
            column_of |= {key: column for column, key in enumerate(ordered)}
            row_of |= dict.fromkeys(row, top + index)
    edges = tuple(
        Edge(a, b, row_of[b] - row_of[a], is_on_spine=(a, b) in spine)
        for a, b in sorted(links, key=lambda link: (row_of[link[1]], column_of[link[1]]))
    )
    above = [pair for pair in spine if pair not in links]
    # A heading that no arrow leaves still belongs above its frame's cards.
    for heading, first in pairwise(cards):
        if heading.shape == "heading" and not targets[heading.key] and heading.key not in on_spine:
            above.append((heading.key, first.key))
    placed = tuple(replace(card, row=row_of[card.key]) for card in cards)
    return Picture(placed, edges, above=tuple(above), has_rows=True)


def _rows(ranks: dict[str, int], widths: dict[str, float], widest: float) -> Iterator[list[str]]:
    for _, keys in groupby(sorted(ranks, key=ranks.__getitem__), ranks.__getitem__):
        row: list[str] = []
        for key in keys:
            if row and sum(widths[member] for member in (*row, key)) > widest:
                yield row
                row = []
            row.append(key)
        yield row


def _middle(keys: Sequence[str]) -> str:
    return keys[len(keys) // 2]


def _method_of(card: Card) -> str:
    return card.frames[0].key if card.frames and card.frames[0].kind == "method" else ""


def _ranks(
    cards: Sequence[Card], sources: dict[str, list[str]], targets: dict[str, list[str]]
) -> dict[str, int]:
    """Nothing stands beside a stack, which would double the picture's width."""
    ranks: dict[str, int] = {}
    for _, grouped in groupby(
        cards, lambda card: [frame for frame in card.frames if frame.kind == "blocks"]
    ):
        band = list(grouped)
        top = max(ranks.values(), default=-1) + 1
        floors: dict[Frame, int] = {}
        for card in band:
            floor = max((floors.get(frame, top) for frame in card.frames), default=top)
            ranks[card.key] = max([floor, *(ranks[source] + 1 for source in sources[card.key])])
            if card.shape == "heading":
                floors[card.frames[-1]] = ranks[card.key] + 1
        # What reads nothing near, such as an input, stands just above its first reader.
        bottom = max(ranks.values())
        keys = {card.key for card in band}
        for card in reversed(band):
            is_loose = not sources[card.key] or (card.frames and keys.isdisjoint(sources[card.key]))
            if is_loose and targets[card.key] and card.shape != "heading":
                highest = ranks.pop(card.key)
                rank = min(ranks.get(key, bottom + 1) for key in targets[card.key]) - 1
                # A third card in a row would push the spine off centre.
                if rank > highest and list(ranks.values()).count(rank) >= 2:
                    rank -= 1
                ranks[card.key] = rank
    return {card.key: ranks[card.key] for card in cards}


def _spine(rows: Sequence[list[str]], sources: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    """Pairs of cards to keep in one line, found from the last row of a method upwards.

    Where the path starts at a second input, as a decoder's does, the line goes on above that.
    """
    row_of = {key: number for number, row in enumerate(rows) for key in row}
    lengths: dict[str, int] = {}
    for key, number in row_of.items():
        near = [source for source in sources[key] if number - row_of[source] <= _NEAR_ROWS]
        lengths[key] = max((lengths[source] + 1 for source in near), default=0)
    options, below = rows[-1], None
    while options:
        best = max((lengths[key], row_of[key]) for key in options)
        key = _middle([key for key in options if (lengths[key], row_of[key]) == best])
        if below:
            yield key, below
        near = [source for source in sources[key] if row_of[key] - row_of[source] <= _NEAR_ROWS]
        options = near or sources[key]
        below = key
        if not options and row_of[key]:
            options = rows[row_of[key] - 1]


def head_width(card: Card) -> float:
    return len(card.title) * _TITLE_CHARACTER + len(card.subtitle) * _CHARACTER


def bar_width(count: int) -> int:
    return min(max(150 // count, 2), 9)


def width_of(card: Card) -> float:
    head = head_width(card)
    if head > LONGEST_HEAD and card.shape != "pill":
        head = max(len(card.title) * _TITLE_CHARACTER, len(card.subtitle) * _CHARACTER)
    lengths = [len(label) + len(text) + 1 for label, text in card.rows]
    lengths += [min(len(text), NOTE_COLUMNS) for text in _remarks(card)]
    bars = len(card.bars) * bar_width(len(card.bars)) if card.bars else 0
    return max(head, bars, max(lengths, default=0) * _CHARACTER) + _MARGINS


def least_height(picture: Picture) -> float:
    """So that a picture which cannot fit is never laid out."""
    heights: dict[int, float] = defaultdict(float)
    for card in picture.cards:
        lines = 1 + len(card.rows) + len(_remarks(card)) + (1 if card.bars else 0)
        heights[card.row] = max(heights[card.row], lines * _LINE + _GAP)
    return sum(heights.values())


def _remarks(card: Card) -> list[str]:
    texts = [card.fallback, *(text for _, text in card.notes), *(mark.text for mark in card.marks)]
    return list(filter(None, texts))
