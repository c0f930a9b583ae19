"""The levels as the page's script reads them: each has its own words and shares a layout."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.text import printable
from torchgraphviz.view.cards import relative_path
from torchgraphviz.view.levels import Level, levels_of
from torchgraphviz.view.picture import Card, Frame, Picture
from torchgraphviz.view.tree import Group
from torchgraphviz.write.page.geometry import Plan, Shape, lay_out
from torchgraphviz.write.page.records import Record

# In pixels, as graph.css sets a card. Its font is monospaced so that text can be measured here.
_CHARACTER, _TITLE_CHARACTER = 6.7, 7.9
_SIDES, _GAP, _HEAD, _ROW, _ROW_MARGINS = 22, 14, 28, 16, 8


def drawing_records(graph: Graph, timeout: float) -> Record:
    levels = levels_of(graph)
    numbers = {level.group: number for number, level in enumerate(levels)}
    alike: dict[Shape, list[Picture]] = defaultdict(list)
    shapes = [_shape(level.picture) for level in levels]
    for shape, level in zip(shapes, levels, strict=True):
        alike[shape].append(level.picture)
    layout_numbers = {shape: number for number, shape in enumerate(alike)}
    records = []
    seen: Counter[str] = Counter()
    for level, shape in zip(levels, shapes, strict=True):
        group = level.group
        place = printable(group.place) if level.parent else ""
        key = (place or printable(group.title)).replace(" … ", "..")
        seen[key] += 1
        records.append(
            {
                "key": key if seen[key] == 1 else f"{key}~{seen[key]}",
                "kind": group.kind,
                "title": printable(group.title),
                "place": place,
                "crumb": printable(_crumb(level, levels, numbers)),
                "parent": level.parent and numbers[level.parent],
                "layout": layout_numbers[shape],
                "cards": [_card_record(card, level, numbers) for card in level.picture.cards],
                "labels": _edge_labels(level.picture),
                "frames": [_frame_record(each, level, numbers) for each in _frames(level.picture)],
            }
        )
    plans = [_plan(shape, pictures) for shape, pictures in alike.items()]
    return {"levels": records, "layouts": lay_out(plans, timeout)}


def _crumb(level: Level, levels: Sequence[Level], numbers: Mapping[Group, int]) -> str:
    group, outer = level.group, level.parent
    if outer is None or group.kind in ("repeat", "method"):
        return group.title
    if group.kind != "module" or not group.place:
        return f"{group.title} {group.place}".strip()
    while outer.kind != "module" and (further := levels[numbers[outer]].parent):
        outer = further
    return relative_path(group.place, outer.place)


def _card_record(card: Card, level: Level, numbers: Mapping[Group, int]) -> Record:
    record: Record = {
        "kind": card.kind,
        "title": printable(card.title),
        "subtitle": printable(card.subtitle),
        "rows": [(printable(label), printable(text)) for label, text in _rows(card)],
    }
    item = level.items.get(card.key)
    if item is None:
        return record | {"about": card.about, "is_entry": card.is_entry}
    if isinstance(item, Group):
        return record | {"opens": numbers[item]}
    return record | ({"ids": card.ids} if card.ids else {"about": next(iter(item.reads), None)})


def _frame_record(frame: Frame, level: Level, numbers: Mapping[Group, int]) -> Record:
    group = level.items[frame.key]
    assert isinstance(group, Group)
    return {"kind": frame.kind, "title": printable(frame.title), "opens": numbers[group]}


def _edge_labels(picture: Picture) -> dict[int, str]:
    return {index: printable(edge.label) for index, edge in enumerate(picture.edges) if edge.label}


def _rows(card: Card) -> tuple[tuple[str, str], ...]:
    return (*card.rows, ("on", card.backend)) if card.backend else card.rows


def _frames(picture: Picture) -> list[Frame]:
    return list(dict.fromkeys(frame for card in picture.cards for frame in card.frames))


def _shape(picture: Picture) -> Shape:
    frames = {frame: number for number, frame in enumerate(_frames(picture))}
    cards = {card.key: number for number, card in enumerate(picture.cards)}
    return Shape(
        tuple(tuple(frames[frame] for frame in card.frames) for card in picture.cards),
        tuple((cards[edge.source], cards[edge.target], edge.span == 1) for edge in picture.edges),
        tuple((cards[upper], cards[lower]) for upper, lower in picture.above),
        tuple(len(card.rows) + bool(card.backend) for card in picture.cards),
    )


def _plan(shape: Shape, pictures: list[Picture]) -> Plan:
    """Each box has room for the longest words that any instance puts in it."""
    cards = zip(*(picture.cards for picture in pictures), strict=True)
    frames = zip(*map(_frames, pictures), strict=True)
    return Plan(
        shape,
        [round(max(map(_width, instances))) for instances in cards],
        [_HEAD + (rows and rows * _ROW + _ROW_MARGINS) for rows in shape.row_counts],
        [round(max(_columns(f.title) for f in each) * _CHARACTER) + _SIDES for each in frames],
    )


def _width(card: Card) -> float:
    head = _columns(card.title) * _TITLE_CHARACTER + _columns(card.subtitle) * _CHARACTER
    body = sum(max(map(_columns, column)) for column in zip(*_rows(card), strict=True))
    return max(head, body * _CHARACTER) + _GAP + _SIDES


def _columns(text: str) -> int:
    if text.isascii() and text.isprintable():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in printable(text))
