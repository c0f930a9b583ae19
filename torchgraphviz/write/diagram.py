"""Picks the picture that fits, has it laid out, and writes its files."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.view.choose import coarsest_picture, pictures, whole_picture
from torchgraphviz.view.grid import block_grids
from torchgraphviz.view.picture import Picture
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.dot import Heading, dot_source
from torchgraphviz.write.files import write_file
from torchgraphviz.write.layout import LayoutError, LayoutTimeoutError, render, svg_size

MAX_WIDTH, MAX_HEIGHT = 1400, 8000
_TALLEST_POINTED, _TALLEST_OF_A_FILE = 2500, 3200
_LARGEST_FOCUS_IN_FULL = 600
_LARGEST_BITMAP_SIDE = 32767 * 72 / 96
_LEAST_CARD_HEIGHT, _LEAST_ROW_HEIGHT = 38, 15
_LAST_RESORT_SECONDS = 20
_MOST_GRID_LAYERS, _MOST_GRID_ROWS = 14, 40


@dataclass(frozen=True)
class Drawing:
    source: str
    images: dict[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> tuple[float, float]:
        return svg_size(self.images["svg"])

    def excess(self, tallest: float) -> float:
        """Above 1 if it is too large for a PR."""
        return max(self.size[0] / MAX_WIDTH, self.size[1] / tallest)


def write_pictures(
    contents: Contents, paths: Mapping[str, Path]
) -> tuple[dict[str, Path], str | None]:
    """The files written, and the SVG. If layout fails, the DOT is written with a warning."""
    drafter = _Drafter(contents, [name for name in ("png", "pdf") if name in paths])
    selected = contents.selected
    try:
        if contents.view != "auto" or (selected and len(selected) <= _LARGEST_FOCUS_IN_FULL):
            drawing = drafter.whole(needs_layout=set(paths) != {"dot"})
        else:
            drawing = drafter.best_fitting()
    except LayoutError as error:
        drawing = Drawing(drafter.first_source)
        paths = {"dot": paths.get("dot") or next(iter(paths.values())).with_suffix(".dot")}
        _warn(f"{error}. No picture was drawn; its source is in {paths['dot']}.")
    if "png" in paths and (side := max(drawing.size)) > _LARGEST_BITMAP_SIDE:
        _warn(
            f"{paths['png']} was shrunk to {_LARGEST_BITMAP_SIDE / side:.0%} to fit a bitmap "
            "and may be unreadable. Use SVG, view='auto' or focus."
        )
    for name, path in paths.items():
        write_file(path, drawing.source if name == "dot" else drawing.images[name])
    return dict(paths), drawing.images["svg"].decode() if drawing.images else None


class _Drafter:
    def __init__(self, contents: Contents, bitmaps: Sequence[str]) -> None:
        self._contents, self._formats = contents, ["svg", *bitmaps]
        self._heading = _heading(contents)
        if contents.timing:
            self._heading = replace(self._heading, shading="time, red for the slowest")
        self.first_source = ""

    def whole(self, needs_layout: bool) -> Drawing:
        """Every op or, if that takes too long, the best folded view."""
        c = self._contents
        picture = whole_picture(c.graph, c.marks, c.selected, is_raw=c.view == "raw")
        if not needs_layout:
            return Drawing(dot_source(picture, self._heading))
        try:
            return self._draw(picture, self._formats)
        except LayoutTimeoutError as error:
            note = f"{error} on view={c.view!r}, so this is a folded view."
            _warn(f"{note} Raise the timeout, or draw a part with focus.")
            return self.best_fitting([note])

    def best_fitting(self, notes: Sequence[str] = ()) -> Drawing:
        """The first that fits a PR, or else the one that comes nearest."""
        c = self._contents
        drawings: list[Drawing] = []
        previous = None
        # A picture of changes or of times opens only what it points at.
        is_pointed = c.difference is not None or c.timing is not None
        # A file has few repeats to fold, and many ops that only move data.
        limit = _TALLEST_OF_A_FILE if c.graph.stage == "file" else MAX_HEIGHT
        tallest = _TALLEST_POINTED if is_pointed else limit
        try:
            for picture in pictures(c.graph, c.marks, c.selected, is_pointed):
                if picture == previous or _least_height(picture) > limit:
                    continue
                previous = picture
                drawings.append(self._fitted(replace(picture, notes=(*picture.notes, *notes))))
                if drawings[-1].excess(tallest) <= 1:
                    break
            best = min(drawings, key=lambda drawing: drawing.excess(tallest))
            if bitmaps := self._formats[1:]:
                return Drawing(best.source, best.images | render(best.source, bitmaps, c.timeout))
            return best
        except LayoutTimeoutError as error:
            note = f"{error}, so this is the coarsest view."
            drawing = self._last_resort([*notes, note])
            _warn(f"{note} Raise the timeout for more detail.")
            return drawing

    def _fitted(self, picture: Picture) -> Drawing:
        """Methods stand side by side, and go on below when they are too many for that."""
        drawing = self._draw(picture, ["svg"])
        columns = len(self._contents.graph.methods)
        while drawing.size[0] > MAX_WIDTH and columns > 1:
            columns = max(1, int(columns * MAX_WIDTH / drawing.size[0]))
            drawing = self._draw(picture, ["svg"], columns)
        return drawing

    def _draw(
        self, picture: Picture, formats: Sequence[str], columns: int | None = None
    ) -> Drawing:
        """Clusters can defeat Graphviz's ranking, so a failure is tried again in other ways."""
        source_of = partial(dot_source, picture, self._heading, columns=columns)
        source, timeout = source_of(), self._contents.timeout
        self.first_source = self.first_source or source
        for keeps_clusters in (True, False):
            try:
                return Drawing(source, render(source, formats, timeout))
            except LayoutTimeoutError:
                raise
            except LayoutError:
                source = source_of(clusters=keeps_clusters, newrank=True)
        return Drawing(source, render(source, formats, timeout))

    def _last_resort(self, notes: Sequence[str]) -> Drawing:
        """It has time of its own and spares `dot`, in case one of those two was the trouble."""
        c = self._contents
        picture = coarsest_picture(c.graph, c.marks, c.selected)
        source = dot_source(replace(picture, notes=(*picture.notes, *notes)), self._heading)
        seconds = max(c.timeout, _LAST_RESORT_SECONDS)
        return Drawing(source, render(source, self._formats, seconds, prefer_library=True))


def _heading(contents: Contents) -> Heading:
    """A grid earns its room only where blocks differ, which the one open block cannot show."""
    name, headline = contents.graph.name, contents.headline
    if contents.focus is not None:
        return Heading(name, f"focus: {contents.focus} · whole model: {headline}")
    grids = [
        grid
        for grid in block_grids(contents.graph)[:2]
        if grid.is_mixed
        and len(grid.layers) <= _MOST_GRID_LAYERS
        and len(grid.runs()) <= _MOST_GRID_ROWS
    ]
    return Heading(name, headline, grids)


def _least_height(picture: Picture) -> int:
    """Along the longest path, so that a picture which cannot fit is never laid out."""
    heights = {c.key: _LEAST_CARD_HEIGHT + _LEAST_ROW_HEIGHT * len(c.rows) for c in picture.cards}
    bottoms = dict(heights)
    for edge in picture.edges:
        below = bottoms[edge.source] + heights[edge.target]
        bottoms[edge.target] = max(bottoms[edge.target], below)
    return max(bottoms.values(), default=0)


def _warn(message: str) -> None:
    warnings.warn(message, TorchGraphvizWarning, stacklevel=2)
