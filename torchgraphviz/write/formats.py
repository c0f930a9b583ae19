"""Which writer makes which format. Each is imported when it is used, to start quickly."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torchgraphviz.checks import record_checks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import write_file


def _workbook(path: Path, contents: Contents) -> None:
    from torchgraphviz.write.workbook import write_workbook

    write_workbook(path, contents)


def _page(path: Path, contents: Contents) -> None:
    from torchgraphviz.write.page import page_text

    write_file(path, page_text(contents))


def _markdown(contents: Contents, picture: Path | None) -> str:
    from torchgraphviz.write.markdown import model_markdown

    return model_markdown(contents, picture)


def _snapshot(path: Path, contents: Contents) -> None:
    from torchgraphviz.snapshot.writing import snapshot_text

    write_file(path, snapshot_text(contents.graph, record_checks(contents.graph)))


_WRITERS = {"xlsx": _workbook, "html": _page, "json": _snapshot}
_PICTURES = ("svg", "png", "pdf", "dot")
FORMATS = (*_PICTURES, "xlsx", "html", "md", "json")


def write_formats(
    contents: Contents,
    paths: Mapping[str, Path],
    writers: Mapping[str, Callable[[Path, Contents], None]] = _WRITERS,
    markdown: Callable[[Contents, Path | None], str] = _markdown,
) -> tuple[dict[str, Path], str | None]:
    """Returns the files written, by format, and the SVG if a picture was laid out.

    A job with a workbook and a Markdown of its own gives its `writers` and `markdown`.
    """

    def write_others() -> None:
        for name, path in paths.items():
            if name in writers:
                writers[name](path, contents)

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
        write_file(paths["md"], markdown(contents, drawn.get("svg") or drawn.get("png")))
    written = {name: path for name, path in paths.items() if name in drawn or name not in pictures}
    return written | drawn, svg
