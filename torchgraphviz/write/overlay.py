"""What a job's result adds to the files of `draw_graph`.

The writers know no job. At each place where one may have something to say, they ask the overlay.
A job overrides the methods for its places, in the `overlay.py` of its own folder.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torchgraphviz.ir import Encoding, Finding, Graph
from torchgraphviz.view.picture import Mark

if TYPE_CHECKING:
    from torchgraphviz.ir.measured import Figures
    from torchgraphviz.write.sheets import Book

SummaryTable = tuple[Sequence[str], list[Sequence[object]]]
"""The headings and the rows of a small table on the sheet `Summary`."""
DecibelCell = tuple[tuple[str, Encoding], str, float | None]
"""A tensor's id with one of its encodings, the name of a column, and the figure for that cell."""


class MarkdownSections(NamedTuple):
    above_headline: Sequence[str] = ()
    below_headline: Sequence[str] = ()
    below_picture: Sequence[str] = ()


class Overlay:
    """This one adds nothing. A subclass imports its sheets and sections only when they are used."""

    bar_meaning = ""
    """What the height of a marked card's bar stands for, for the picture's legend."""
    figures: "Figures | None" = None
    """The errors of outputs and tensors, which add checks and shade the grids of blocks."""
    ms_by_id: Mapping[str, float] = {}
    """The times of ops, which rank the fallbacks and fill the column `ms`."""

    def require_result_of(self, graph: Graph) -> None:
        """Results are placed by id, so those of another program would land on the wrong tensors."""

    def findings(self, graph: Graph) -> Sequence[Finding]:
        """They go before those of the checks."""
        return ()

    def headline_parts(self) -> Iterable[str]:
        return ()

    def marks(self, graph: Graph, finding_marks: list[Mark]) -> list[Mark]:
        """All the remarks for the cards, given those of the findings."""
        return finding_marks

    def add_sheets(self, book: "Book", graph: Graph) -> None:
        """They go after the model's own."""

    def summary_sentences(self) -> Iterable[str]:
        return ()

    def summary_tables(self) -> Iterable[SummaryTable]:
        return ()

    def standouts(self) -> Iterable[tuple[str, str]]:
        """The ids of the tensors to look at first, each with the reason in a sentence."""
        return ()

    def decibel_cells(self, graph: Graph) -> Iterable[DecibelCell]:
        return ()

    def markdown(self, graph: Graph) -> MarkdownSections:
        return MarkdownSections()

    def page_records(self) -> Mapping[str, object]:
        """Entries for the one record that the page's script reads."""
        return {}


class Drawable(abc.ABC):
    """A result that `draw_graph` takes as `measurement=`."""

    @abc.abstractmethod
    def overlay(self) -> Overlay: ...
