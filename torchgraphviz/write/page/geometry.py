"""Has Graphviz place plain boxes. It sees none of the program's text."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir.text import counted
from torchgraphviz.write.layout import LayoutError, LayoutTimeoutError, render
from torchgraphviz.write.page.records import Record

_BOXES_IN_A_RUN = 1500
_MOST_FAILED_RUNS = 12
_POINTS_PER_INCH = 72
_FRAME_TITLE_HEIGHT, _STACK_GAP = 14, 16


class Shape(NamedTuple):
    """Levels of one shape share a layout."""

    frames: tuple[tuple[int, ...], ...]
    """Those around each card, outermost first."""
    edges: tuple[tuple[int, int, bool], ...]
    """Source, target, and whether it is a short one."""
    above: tuple[tuple[int, int], ...]
    row_counts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    shape: Shape
    widths: Sequence[int]
    heights: Sequence[int]
    frame_widths: Sequence[int]


def lay_out(plans: Sequence[Plan], timeout: float) -> list[Record]:
    """Many plans share a run, since Graphviz is slow to start. Those that fail are stacked."""
    placed: dict[Plan, Record] = {}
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


def _batches(plans: Sequence[Plan]) -> Iterator[list[Plan]]:
    batch: list[Plan] = []
    for plan in (plan for plan in plans if plan.widths):
        if sum(len(each.widths) for each in batch) > _BOXES_IN_A_RUN:
            yield batch
            batch = []
        batch.append(plan)
    if batch:
        yield batch


def _run(plans: Sequence[Plan], with_frames: bool, timeout: float) -> dict[Plan, Record]:
    # With `pack`, each plan's cluster is laid out as if it were alone.
    lines = ["digraph {", "pack=8; packmode=array; nodesep=0.35; ranksep=0.4"]
    lines += ['node [shape=box, fixedsize=true, label=""]', "edge [arrowsize=0.7]"]
    for number, plan in enumerate(plans):
        lines += _statements(plan, f"p{number}", with_frames)
    output = render("\n".join([*lines, "}"]), ["json0"], timeout)["json0"]
    try:
        laid_out = json.loads(output)
        objects = {each["name"]: each for each in laid_out["objects"]}
        objects |= {edge["id"]: edge for edge in laid_out.get("edges", ())}
        return {
            plan: _geometry(plan, f"p{n}", objects, with_frames) for n, plan in enumerate(plans)
        }
    except (KeyError, ValueError) as error:
        raise LayoutError("Graphviz left part of a layout out") from error


def _statements(plan: Plan, name: str, with_frames: bool) -> Iterator[str]:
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


def _geometry(plan: Plan, name: str, objects: dict[str, Any], with_frames: bool) -> Record:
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


def _stacked(plan: Plan) -> Record:
    *tops, bottom = accumulate((height + _STACK_GAP for height in plan.heights), initial=0)
    cards = [[0, *box] for box in zip(tops, plan.widths, plan.heights, strict=True)]
    size = [max(plan.widths, default=0), bottom]
    return {"size": size, "cards": cards, "frames": [], "edges": [], "is_stacked": bool(cards)}
