"""Picks the picture that fits, has it laid out, and writes its files."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir.graph import Graph
from torchgraphviz.view.choose import pictures, whole_picture
from torchgraphviz.view.marks import Mark
from torchgraphviz.view.picture import Picture
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.dot import dot_source
from torchgraphviz.write.files import write_file
from torchgraphviz.write.layout import LayoutError, LayoutTimeoutError, render, svg_size

MAX_WIDTH, MAX_HEIGHT = 1400, 8000
_LARGEST_FOCUS_IN_FULL = 600
_LARGEST_BITMAP_SIDE = 32767 * 72 / 96
_LEAST_ROW_HEIGHT = 50


@dataclass(frozen=True)
class Drawing:
    source: str
    images: dict[str, bytes] = field(default_factory=dict)

    @property
    def excess(self) -> float:
        """Above 1 if it is too large for a PR."""
        width, height = svg_size(self.images["svg"])
        return max(width / MAX_WIDTH, height / MAX_HEIGHT)


def write_pictures(
    contents: Contents, paths: Mapping[str, Path]
) -> tuple[dict[str, Path], str | None]:
    focus = "" if contents.focus is None else f"focus: {contents.focus} · whole model: "
    return write_diagram(
        contents.graph,
        paths,
        headline=focus + contents.headline,
        marks=contents.marks,
        view=contents.view,
        selected=contents.selected,
        fold_unmarked=contents.difference is not None,
        timeout=contents.timeout,
    )


def write_diagram(
    graph: Graph,
    paths: Mapping[str, Path],
    *,
    headline: str,
    marks: Sequence[Mark] = (),
    view: str = "auto",
    selected: Collection[str] | None = None,
    fold_unmarked: bool = False,
    timeout: float = 60,
) -> tuple[dict[str, Path], str | None]:
    """The files written, and the SVG. If layout fails, the DOT is written with a warning."""
    drafter = _Drafter(graph.name, headline, timeout)
    coarser: Iterable[Picture] = pictures(graph, marks, selected, fold_unmarked)
    is_small_focus = selected is not None and len(selected) <= _LARGEST_FOCUS_IN_FULL
    bitmaps = [name for name in ("png", "pdf") if name in paths]
    try:
        drawing = None
        if view != "auto" or is_small_focus:
            whole = whole_picture(graph, marks, selected, is_raw=view == "raw")
            try:
                drawing = (
                    drafter.draw(whole, bitmaps) if set(paths) != {"dot"} else drafter.draft(whole)
                )
            except LayoutTimeoutError as error:
                note = f"{error} on view={view!r}, so this is a folded view."
                coarser = (replace(each, notes=(*each.notes, note)) for each in coarser)
                drawing = drafter.best_fitting(coarser, bitmaps)
                _warn(f"{note} Raise the timeout, or draw a part with focus.")
        drawing = drawing or drafter.best_fitting(coarser, bitmaps)
    except LayoutError as error:
        drawing = Drawing(drafter.first_source)
        paths = {"dot": paths.get("dot") or next(iter(paths.values())).with_suffix(".dot")}
        _warn(f"{error}. No picture was drawn; its source is in {paths['dot']}.")
    if "png" in paths and (side := max(svg_size(drawing.images["svg"]))) > _LARGEST_BITMAP_SIDE:
        _warn(
            f"{paths['png']} was shrunk to {_LARGEST_BITMAP_SIDE / side:.0%} to fit a bitmap "
            "and may be unreadable. Use SVG, view='auto' or focus."
        )
    for name, path in paths.items():
        write_file(path, drawing.source if name == "dot" else drawing.images[name])
    return dict(paths), drawing.images["svg"].decode() if drawing.images else None


class _Drafter:
    def __init__(self, title: str, headline: str, timeout: float) -> None:
        self._heading, self._timeout = (title, headline), timeout
        self.first_source = ""

    def draft(self, picture: Picture) -> Drawing:
        source = dot_source(picture, *self._heading)
        self.first_source = self.first_source or source
        return Drawing(source)

    def draw(self, picture: Picture, bitmaps: Sequence[str] = ()) -> Drawing:
        """Clusters can defeat Graphviz's ranking, so a failure is tried again in other ways."""
        source = self.draft(picture).source
        for keeps_clusters in (True, False):
            try:
                return Drawing(source, render(source, ["svg", *bitmaps], self._timeout))
            except LayoutTimeoutError:
                raise
            except LayoutError:
                source = dot_source(picture, *self._heading, clusters=keeps_clusters, newrank=True)
        return Drawing(source, render(source, ["svg", *bitmaps], self._timeout))

    def best_fitting(self, candidates: Iterable[Picture], bitmaps: Sequence[str]) -> Drawing:
        """The first that fits a PR, or else the one that comes nearest."""
        drawings, timeouts = [], []
        for picture in candidates:
            if _longest_path(picture) * _LEAST_ROW_HEIGHT > MAX_HEIGHT:
                continue
            try:
                drawings.append(self.draw(picture))
            except LayoutTimeoutError as error:
                timeouts.append(error)
            if len(timeouts) > 1 or (drawings and drawings[-1].excess <= 1):
                break
        if not drawings:
            raise timeouts[0]
        if timeouts:
            _warn(f"{timeouts[0]}, so a coarser view was drawn. Raise the timeout for more detail.")
        best = min(drawings, key=lambda drawing: drawing.excess)
        more = render(best.source, bitmaps, self._timeout) if bitmaps else {}
        return Drawing(best.source, best.images | more)


def _longest_path(picture: Picture) -> int:
    depth: dict[str, int] = {}
    for edge in picture.edges:
        depth[edge.target] = max(depth.get(edge.target, 0), depth.get(edge.source, 0) + 1)
    return max(depth.values(), default=0)


def _warn(message: str) -> None:
    warnings.warn(message, TorchGraphvizWarning, stacklevel=2)
