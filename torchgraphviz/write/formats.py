"""Which writer makes which format. Each is imported when it is used, to start quickly."""

from collections.abc import Mapping
from pathlib import Path

from torchgraphviz.checks import record_checks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import write_file


def _workbook(path: Path, contents: Contents) -> None:
    if contents.difference is None:
        from torchgraphviz.write.workbook import write_workbook

        write_workbook(path, contents)
    else:
        from torchgraphviz.write.diff_workbook import write_diff_workbook

        write_diff_workbook(path, contents.difference, contents.headline)


def _page(path: Path, contents: Contents) -> None:
    from torchgraphviz.write.page import page_text

    write_file(path, page_text(contents))


def _markdown(path: Path, contents: Contents, picture: Path | None) -> None:
    if contents.difference is None:
        from torchgraphviz.write.markdown import model_markdown

        write_file(path, model_markdown(contents, picture))
    else:
        from torchgraphviz.write.diff_text import diff_markdown

        write_file(path, diff_markdown(contents.difference, contents.headline, picture))


def _snapshot(path: Path, contents: Contents) -> None:
    from torchgraphviz.snapshot.writing import snapshot_text

    write_file(path, snapshot_text(contents.graph, record_checks(contents.graph)))


_WRITERS = {"xlsx": _workbook, "html": _page, "json": _snapshot}
_PICTURES = ("svg", "png", "pdf", "dot")
FORMATS = (*_PICTURES, "xlsx", "html", "md", "json")


def write_formats(
    contents: Contents, paths: Mapping[str, Path]
) -> tuple[dict[str, Path], str | None]:
    """The files written, by format, and the SVG if a picture was laid out."""

    def write_others() -> None:
        for name, path in paths.items():
            if name in _WRITERS:
                _WRITERS[name](path, contents)

    drawn: dict[str, Path] = {}
    svg = None
    # The pictures share one layout, so one call writes them all.
    if pictures := {name: path for name, path in paths.items() if name in _PICTURES}:
        from torchgraphviz.write.diagram import write_pictures
        from torchgraphviz.write.layout import Meanwhile

        drawn, svg = write_pictures(contents, pictures, Meanwhile(write_others))
    else:
        write_others()
    # The Markdown comes last, since it may show only a picture that was really drawn.
    if "md" in paths:
        _markdown(paths["md"], contents, drawn.get("svg") or drawn.get("png"))
    return {n: p for n, p in paths.items() if n in drawn or n not in pictures} | drawn, svg
