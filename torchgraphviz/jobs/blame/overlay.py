"""What a ranking adds to the files of `draw_graph`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import require_quantized_tensor
from torchgraphviz.jobs.blame.result import Blame
from torchgraphviz.view.picture import BAD_DB, GOOD_DB, Mark, heat_of, label_on_card
from torchgraphviz.write.overlay import DecibelCell, MarkdownSections, Overlay

if TYPE_CHECKING:
    from torchgraphviz.write.sheets import Book


class BlameOverlay(Overlay):
    bar_meaning = f"harm to the output, from {GOOD_DB:g} to {BAD_DB:g} dB"

    def __init__(self, blame: Blame) -> None:
        self._blame = blame

    def require_result_of(self, graph: Graph) -> None:
        for entry in self._blame.tensors:
            require_quantized_tensor(graph, entry.id, entry.name, entry.encoding_index)

    def headline_parts(self) -> Iterator[str]:
        blame = self._blame
        if blame.whole:
            yield f"output {blame.against_reference or blame.whole}"
        if blame.departure:
            yield "differs from its reference unquantized"
        if blame.is_random:
            yield "blamed on random data"

    def marks(self, graph: Graph, finding_marks: list[Mark]) -> list[Mark]:
        """The shade follows the output's SQNR, but never against the order of the ranking."""
        marks = list(finding_marks)
        heat = 1.0
        for rank, entry in enumerate(self._blame.tensors, 1):
            if rank > 1 and entry.alone_sqnr_db is not None:
                heat = min(heat, heat_of(entry.alone_sqnr_db))
            label = label_on_card(entry.id, entry.name)
            cause = f", {entry.cause_kind}" if entry.cause_kind else ""
            text = f"{label} blame #{rank}{cause}: output {entry.alone_text}"
            marks.append(Mark(entry.id, "info", text, heat))
        return marks

    def add_sheets(self, book: "Book", graph: Graph) -> None:
        from torchgraphviz.jobs.blame.sheets import add_blame_sheets

        add_blame_sheets(book, self._blame)

    def summary_sentences(self) -> Iterator[str]:
        if self._blame.departure:
            yield str(self._blame.departure)
        yield from self._blame.opening()

    def standouts(self) -> Iterator[tuple[str, str]]:
        for entry in self._blame.tensors:
            yield entry.id, f"With only this quantized, the output has {entry.alone_text}."

    def decibel_cells(self, graph: Graph) -> Iterator[DecibelCell]:
        for entry in (*self._blame.tensors, *self._blame.others):
            encoding = graph.tensor[entry.id].encodings[entry.encoding_index]
            yield (entry.id, encoding), "local_sqnr_db", entry.local_sqnr_db
            for id in entry.ids:
                yield (id, encoding), "alone_sqnr_db", entry.alone_sqnr_db

    def markdown(self, graph: Graph) -> MarkdownSections:
        from torchgraphviz.jobs.blame.markdown import blame_blocks

        return MarkdownSections(below_headline=blame_blocks(self._blame))

    def page_records(self) -> Mapping[str, object]:
        from torchgraphviz.jobs.blame.page import blame_record

        return {"blame": blame_record(self._blame)}
