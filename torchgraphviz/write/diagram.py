"""Picks the picture that fits, has it laid out, and writes its files."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.view.arrange import arranged, least_height
from torchgraphviz.view.overview import MAX_HEIGHT, MAX_WIDTH, Form, Overview
from torchgraphviz.view.picture import Picture
from torchgraphviz.view.whole import whole_picture
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.dot import Heading, dot_source
from torchgraphviz.write.files import write_file
from torchgraphviz.write.layout import LayoutError, LayoutTimeoutError, Meanwhile, render, svg_size

_ROW_WIDTHS = (650, 480, 300)
_MOST_EDGES = 160
_LARGEST_FOCUS_IN_FULL = 600
_LARGEST_BITMAP_SIDE = 32767 * 72 / 96
_LAST_RESORT_SECONDS = 20


class Drawing(Struct, frozen=True):
    source: str
    images: dict[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> tuple[float, float]:
        return svg_size(self.images["svg"])

    def excess(self, tallest: float) -> float:
        """Above 1 if it is too large for a PR."""
        return max(self.size[0] / MAX_WIDTH, self.size[1] / tallest)


def write_pictures(
    contents: Contents, paths: Mapping[str, Path], meanwhile: Meanwhile
) -> tuple[dict[str, Path], str | None]:
    """The files written, and the SVG. If layout fails, the DOT is written with a warning.

    The work for `meanwhile` gets done in any case, and no picture is written if it fails.
    """
    drafter = _Drafter(contents, [name for name in ("png", "pdf") if name in paths], meanwhile)
    try:
        drawing = drafter.drawing(needs_layout=set(paths) != {"dot"})
    except LayoutError as error:
        meanwhile.finish()
        drawing = Drawing(drafter.first_source)
        paths = {"dot": paths.get("dot") or next(iter(paths.values())).with_suffix(".dot")}
        _warn(f"{error}. No picture was drawn; its source is in {paths['dot']}.")
    meanwhile.finish()
    if "png" in paths and (side := max(drawing.size)) > _LARGEST_BITMAP_SIDE:
        _warn(
            f"{paths['png']} was shrunk to {_LARGEST_BITMAP_SIDE / side:.0%} to fit a bitmap "
            "and may be unreadable. Use SVG, view='auto' or focus."
        )
    for name, path in paths.items():
        write_file(path, drawing.source if name == "dot" else drawing.images[name])
    return dict(paths), drawing.images["svg"].decode() if drawing.images else None


def picture_svg(contents: Contents) -> str | None:
    """The picture, with no file written. If layout fails, it is None, with a warning."""
    try:
        return _Drafter(contents, [], Meanwhile(lambda: None)).drawing().images["svg"].decode()
    except LayoutError as error:
        _warn(f"{error}. No picture was drawn.")
        return None


class _Drafter:
    def __init__(self, contents: Contents, bitmaps: Sequence[str], meanwhile: Meanwhile) -> None:
        self._contents, self._formats = contents, ["svg", *bitmaps]
        self._heading = Heading(
            contents.graph.name, contents.focused_headline, contents.overlay.bar_meaning
        )
        self._meanwhile = meanwhile
        self.first_source = ""

    def drawing(self, needs_layout: bool = True) -> Drawing:
        selected = self._contents.selected
        is_small_focus = selected and len(selected) <= _LARGEST_FOCUS_IN_FULL
        if self._contents.view != "auto" or is_small_focus:
            return self.whole(needs_layout)
        return self.best_fitting()

    def whole(self, needs_layout: bool) -> Drawing:
        """Every op or, if that takes too long, the best folded view."""
        contents = self._contents
        picture = whole_picture(
            contents.graph, contents.marks, contents.selected, is_raw=contents.view == "raw"
        )
        if not needs_layout:
            return Drawing(dot_source(picture, self._heading))
        try:
            return self._draw(picture, self._formats)
        except LayoutTimeoutError as error:
            note = f"{error} on view={contents.view!r}, so this is a folded view."
            _warn(f"{note} Raise the timeout, or draw a part with focus.")
            return self.best_fitting([note])

    def best_fitting(self, notes: Sequence[str] = ()) -> Drawing:
        """The first form that fits a PR, or else the one that comes nearest."""
        contents = self._contents
        overview = Overview(
            contents.graph,
            contents.marks,
            contents.selected,
            None if contents.selected else contents.structure,
        )
        drawings: list[Drawing] = []
        try:
            for form in overview.forms():
                if drawing := self._fitted(form, notes):
                    drawings.append(drawing)
                    if drawing.excess(form.tallest) <= 1:
                        drawings = [drawing]
                        break
            if not drawings:
                drawings = [self._draw(_noted(overview.coarsest(), notes), ["svg"])]
            best = min(drawings, key=lambda drawing: drawing.excess(MAX_HEIGHT))
            if bitmaps := self._formats[1:]:
                return Drawing(
                    best.source, best.images | render(best.source, bitmaps, contents.timeout)
                )
            return best
        except LayoutTimeoutError as error:
            note = f"{error}, so this is the coarsest view."
            drawing = self._last_resort(_noted(overview.coarsest(), [*notes, note]))
            _warn(f"{note} Raise the timeout for more detail.")
            return drawing

    def _fitted(self, form: Form, notes: Sequence[str]) -> Drawing | None:
        """Lays the form out with rows as wide as fit.

        None if the form is too long to be worth a layout.
        """
        drawing, previous = None, None
        for widest in _ROW_WIDTHS:
            picture = _noted(form, notes, widest)
            if least_height(picture) > form.tallest or len(form.links) > _MOST_EDGES:
                break
            if picture != previous:
                drawing = self._draw(picture, ["svg"])
                previous = picture
                if drawing.size[0] <= MAX_WIDTH:
                    break
        return drawing

    def _draw(self, picture: Picture, formats: Sequence[str]) -> Drawing:
        """Clusters can defeat Graphviz's ranking, so a failure is tried again in other ways."""
        source_of = partial(dot_source, picture, self._heading)
        source = source_of()
        timeout = self._contents.timeout
        self.first_source = self.first_source or source
        for keeps_clusters in (True, False):
            try:
                return Drawing(source, render(source, formats, timeout, meanwhile=self._meanwhile))
            except LayoutTimeoutError:
                raise
            except LayoutError:
                source = source_of(clusters=keeps_clusters, newrank=True)
        return Drawing(source, render(source, formats, timeout))

    def _last_resort(self, picture: Picture) -> Drawing:
        """It has time of its own and spares `dot`, in case one of those two was the trouble."""
        source = dot_source(picture, self._heading)
        seconds = max(self._contents.timeout, _LAST_RESORT_SECONDS)
        return Drawing(source, render(source, self._formats, seconds, prefer_library=True))


def _noted(form: Form, notes: Sequence[str], widest: float = _ROW_WIDTHS[0]) -> Picture:
    picture = arranged(form.cards, form.links, widest)
    return replace(picture, notes=(*form.notes, *notes), legend=form.legend)


def _warn(message: str) -> None:
    warnings.warn(message, TorchGraphvizWarning, stacklevel=2)
