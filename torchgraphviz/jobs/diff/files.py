"""The picture, the workbook and the Markdown of a difference, which share one headline."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from torchgraphviz.jobs.diff.changes import focused
from torchgraphviz.jobs.diff.marks import diff_marks
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.view.focus import select
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.formats import write_formats
from torchgraphviz.write.overlay import Overlay


class _ChangeOverlay(Overlay):
    bar_meaning = "size of the change"


def write_files(
    difference: Difference, paths: Mapping[str, Path], focus: str | int | None
) -> dict[str, Path]:
    contents = picture_contents(difference)
    if focus is not None:
        selected = select(difference.new, focus)
        difference = focused(difference, selected)
        contents = replace(contents, marks=diff_marks(difference), focus=focus, selected=selected)

    def workbook(path: Path, contents: Contents) -> None:
        from torchgraphviz.jobs.diff.workbook import write_diff_workbook

        write_diff_workbook(path, difference, contents.focused_headline)

    def markdown(contents: Contents, picture: Path | None) -> str:
        from torchgraphviz.jobs.diff.markdown import diff_markdown

        return diff_markdown(difference, contents.focused_headline, picture)

    written, _ = write_formats(contents, paths, {"xlsx": workbook}, markdown)
    return written


def picture_contents(difference: Difference) -> Contents:
    """The picture is of the new program, with the changes marked on it."""
    return Contents(
        graph=replace(difference.new, name=difference.title),
        headline=difference.headline,
        marks=diff_marks(difference),
        overlay=_ChangeOverlay(),
    )
