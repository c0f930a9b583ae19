"""The levels as the page's script reads them: each has its own words and shares a layout.

Graphviz places plain boxes, and sees none of the program's text.
"""

import json
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import Struct

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import counted, printable
from torchgraphviz.view.cards import relative_path
from torchgraphviz.view.levels import Level, levels_of
from torchgraphviz.view.picture import Card, Frame, Picture
from torchgraphviz.view.tree import Group
from torchgraphviz.write.layout import LayoutError, LayoutTimeoutError, render
from torchgraphviz.write.page.records import Record

_BOXES_IN_A_RUN = 1500
_MOST_FAILED_RUNS = 12
_POINTS_PER_INCH = 72
_FRAME_TITLE_HEIGHT, _STACK_GAP = 14, 16
# In pixels, as graph.css sets a card. Its font is monospaced so that text can be measured here.
_CHARACTER, _TITLE_CHARACTER = 6.7, 7.9
_SIDES, _GAP, _HEAD, _ROW, _ROW_MARGINS = 22, 14, 28, 16, 8


class Topology(NamedTuple):
    """Levels of one shape share a layout."""

    frames: tuple[tuple[int, ...], ...]
    """The groups around each card, outermost first."""
    edges: tuple[tuple[int, int, bool], ...]
    """Source, target, and whether it is a short one."""
    above: tuple[tuple[int, int], ...]
    row_counts: tuple[int, ...]


class Boxes(Struct, frozen=True, eq=False):
    shape: Topology
    widths: Sequence[int]
    heights: Sequence[int]
    frame_widths: Sequence[int]


def lay_out(plans: Sequence[Boxes], timeout: float) -> list[Record]:
    """Many plans share a run, since Graphviz is slow to start. Those that fail are stacked."""
    placed: dict[Boxes, Record] = {}
    failures: list[LayoutError] = []
    pending = [(batch, True) for batch in _batches(plans)]
    while pending and len(failures) < _MOST_FAILED_RUNS:
        batch, with_frames = pending.pop(0)
        try:
            placed |= _run(batch, with_frames, timeout)
        except LayoutTimeoutError as error:
            failures.append(error)
            break
        except LayoutError as error:
            failures.append(error)
            # Clusters can defeat Graphviz's ranking: find the plan at fault and do without them.
            if half := len(batch) // 2:
                pending += [(batch[:half], True), (batch[half:], True)]
            elif with_frames:
                pending.append((batch, False))
    if missing := sum(plan not in placed for plan in plans if plan.widths):
        warnings.warn(
            f"{failures[-1]}. The page lists the cards of {counted(missing, 'layout')} without "
            "arrows; its numbers, table and findings are complete.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
    return [placed.get(plan) or _stacked(plan) for plan in plans]


def _batches(plans: Sequence[Boxes]) -> Iterator[list[Boxes]]:
    batch: list[Boxes] = []
    for plan in (plan for plan in plans if plan.widths):
        if sum(len(boxes.widths) for boxes in batch) > _BOXES_IN_A_RUN:
            yield batch
            batch = []
        batch.append(plan)
    if batch:
        yield batch


def _run(plans: Sequence[Boxes], with_frames: bool, timeout: float) -> dict[Boxes, Record]:
    # With `pack`, each plan's cluster is laid out as if it were alone.
    lines = ["digraph {", "pack=8; packmode=array; nodesep=0.35; ranksep=0.4"]
    lines += ['node [shape=box, fixedsize=true, label=""]', "edge [arrowsize=0.7]"]
    for number, plan in enumerate(plans):
        lines += _statements(plan, f"p{number}", with_frames)
    output = render("\n".join([*lines, "}"]), ["json0"], timeout)["json0"]
    try:
        laid_out = json.loads(output)
        objects = {item["name"]: item for item in laid_out["objects"]}
        objects |= {edge["id"]: edge for edge in laid_out.get("edges", ())}
        return {
            plan: _geometry(plan, f"p{n}", objects, with_frames) for n, plan in enumerate(plans)
        }
    except (KeyError, ValueError) as error:
        raise LayoutError("Graphviz left part of a layout out") from error


def _statements(plan: Boxes, name: str, with_frames: bool) -> Iterator[str]:
    yield f"subgraph cluster_{name} {{ labeljust=l; margin=10"
    for card, frames in enumerate(plan.shape.frames):
        around = frames if with_frames else ()
        for frame in around:
            size = f'WIDTH="{plan.frame_widths[frame]}" HEIGHT="{_FRAME_TITLE_HEIGHT}"'
            label = f'<<TABLE BORDER="0" CELLSPACING="0"><TR><TD {size}></TD></TR></TABLE>>'
            yield f"subgraph cluster_{name}f{frame} {{ label={label}"
        width, height = (side[card] / _POINTS_PER_INCH for side in (plan.widths, plan.heights))
        yield f"{name}c{card} [width={width:.4f}, height={height:.4f}]" + "}" * len(around)
    for number, (source, target, is_short) in enumerate(plan.shape.edges):
        weight = 8 if is_short else 1
        yield f"{name}c{source} -> {name}c{target} [id={name}e{number}, weight={weight}]"
    for upper, lower in plan.shape.above:
        yield f"{name}c{upper} -> {name}c{lower} [id=unseen, style=invis]"
    yield "}"


def _geometry(plan: Boxes, name: str, objects: dict[str, Any], with_frames: bool) -> Record:
    """Boxes are left, top, width and height; an edge is a Bézier curve and then its tip."""
    left, bottom, right, top = map(float, objects[f"cluster_{name}"]["bb"].split(","))

    def points(text: str) -> list[float]:
        numbers = [float(number) for number in text.replace(" ", ",").split(",")]
        return [round(top - n if index % 2 else n - left, 1) for index, n in enumerate(numbers)]

    cards, frames, edges = [], [], []
    for card, (width, height) in enumerate(zip(plan.widths, plan.heights, strict=True)):
        x, y = points(objects[f"{name}c{card}"]["pos"])
        cards.append([round(x - width / 2), round(y - height / 2), width, height])
    for frame in range(len(plan.frame_widths) if with_frames else 0):
        x, y_end, x_end, y = points(objects[f"cluster_{name}f{frame}"]["bb"])
        frames.append([round(side) for side in (x, y, x_end - x, y_end - y)])
    for number, (source, target, _) in enumerate(plan.shape.edges):
        tip, _space, curve = objects[f"{name}e{number}"]["pos"].removeprefix("e,").partition(" ")
        edges.append([source, target, points(curve), points(tip)])
    size = [round(right - left), round(top - bottom)]
    return {"size": size, "cards": cards, "frames": frames, "edges": edges}


def _stacked(plan: Boxes) -> Record:
    *tops, bottom = accumulate((height + _STACK_GAP for height in plan.heights), initial=0)
    cards = [[0, *box] for box in zip(tops, plan.widths, plan.heights, strict=True)]
    size = [max(plan.widths, default=0), bottom]
    return {"size": size, "cards": cards, "frames": [], "edges": [], "is_stacked": bool(cards)}


def drawing_records(graph: Graph, timeout: float) -> Record:
    levels = levels_of(graph)
    numbers = {level.group: number for number, level in enumerate(levels)}
    alike: dict[Topology, list[Picture]] = defaultdict(list)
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
                "parent": numbers[level.parent] if level.parent else None,
                "layout": layout_numbers[shape],
                "cards": [_card_record(card, level, numbers) for card in level.picture.cards],
                "labels": _edge_labels(level.picture),
                "frames": [
                    _frame_record(frame, level, numbers) for frame in _frames(level.picture)
                ],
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


def _shape(picture: Picture) -> Topology:
    frames = {frame: number for number, frame in enumerate(_frames(picture))}
    cards = {card.key: number for number, card in enumerate(picture.cards)}
    row_counts = [len(card.rows) + (1 if card.backend else 0) for card in picture.cards]
    return Topology(
        tuple(tuple(frames[frame] for frame in card.frames) for card in picture.cards),
        tuple((cards[edge.source], cards[edge.target], edge.span == 1) for edge in picture.edges),
        tuple((cards[upper], cards[lower]) for upper, lower in picture.above),
        tuple(row_counts),
    )


def _plan(shape: Topology, pictures: list[Picture]) -> Boxes:
    """Each box has room for the longest words that any instance puts in it."""
    cards = zip(*(picture.cards for picture in pictures), strict=True)
    frames = zip(*map(_frames, pictures), strict=True)
    widths = [round(max(map(_width, instances))) for instances in cards]
    heights = [_HEAD + rows * _ROW + _ROW_MARGINS if rows else _HEAD for rows in shape.row_counts]
    titles = [max(_columns(frame.title) for frame in instances) for instances in frames]
    title_widths = [round(columns * _CHARACTER) + _SIDES for columns in titles]
    return Boxes(shape, widths, heights, title_widths)


def _width(card: Card) -> float:
    head = _columns(card.title) * _TITLE_CHARACTER + _columns(card.subtitle) * _CHARACTER
    body = sum(max(map(_columns, column)) for column in zip(*_rows(card), strict=True))
    return max(head, body * _CHARACTER) + _GAP + _SIDES


def _columns(text: str) -> int:
    if text.isascii() and text.isprintable():
        return len(text)
    kinds = map(unicodedata.east_asian_width, printable(text))
    return sum(2 if kind in "WF" else 1 for kind in kinds)
