"""What a measurement adds to the files of `draw_graph`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import TensorError, decibels_text, require_quantized_tensor
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.view.picture import BAD_DB, GOOD_DB, Mark, heat_of, label_on_card
from torchgraphviz.write.overlay import DecibelCell, MarkdownSections, Overlay, SummaryTable

if TYPE_CHECKING:
    from torchgraphviz.write.sheets import Book

_NOTABLE_CLIPPING = 0.001
_MOST_METRICS = 40


class ErrorOverlay(Overlay):
    bar_meaning = f"local error, from {GOOD_DB:g} to {BAD_DB:g} dB"

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = self.figures = measurement

    def require_result_of(self, graph: Graph) -> None:
        for error in self._measurement.tensors:
            require_quantized_tensor(graph, error.id, error.name, error.encoding_index)

    def headline_parts(self) -> Iterator[str]:
        if self._measurement.score:
            yield f"output {self._measurement.score}"
        if self._measurement.is_random:
            yield "error measured on random data"

    def marks(self, graph: Graph, finding_marks: list[Mark]) -> list[Mark]:
        """The shade follows local error: accumulated error would stain all that follows a fault."""
        worst: dict[str, TensorError] = {}
        for error in self._measurement.tensors:
            worst.setdefault(error.id, error)
        marks = list(finding_marks)
        for error in worst.values():
            if (sqnr := error.local_sqnr_db) is not None:
                marks.append(Mark(error.id, "info", _error_text(error, sqnr), heat_of(sqnr)))
        return marks

    def add_sheets(self, book: "Book", graph: Graph) -> None:
        from torchgraphviz.jobs.measure.sheets import add_error_sheet

        add_error_sheet(book, graph, self._measurement)

    def summary_sentences(self) -> tuple[str, ...]:
        return self._measurement.notes

    def summary_tables(self) -> Iterator[SummaryTable]:
        measurement = self._measurement
        rows: list[Sequence[object]] = [
            (f"{metric.label} of {metric.output or 'the outputs'}", metric.value_text)
            for metric in measurement.metrics[:_MOST_METRICS]
        ]
        if rows:
            rows.append((f"Against {measurement.baseline_text}, on {measurement.data_text}.",))
        yield ("Output", "value"), rows

    def standouts(self) -> Iterator[tuple[str, str]]:
        for error in self._measurement.tensors:
            if error.local_sqnr_db is not None and error.local_sqnr_db < math.inf:
                sqnr = decibels_text(error.local_sqnr_db)
                yield error.id, f"Its own rounding leaves an SQNR of {sqnr}, among the lowest."

    def decibel_cells(self, graph: Graph) -> Iterator[DecibelCell]:
        for error in self._measurement.tensors:
            row = error.id, graph.tensor[error.id].encodings[error.encoding_index]
            yield row, "local_sqnr_db", error.local_sqnr_db
            yield row, "total_sqnr_db", error.total_sqnr_db

    def markdown(self, graph: Graph) -> MarkdownSections:
        from torchgraphviz.jobs.measure.markdown import quality_blocks, worst_tensor_blocks

        return MarkdownSections(
            above_headline=quality_blocks(graph, self._measurement),
            below_picture=worst_tensor_blocks(self._measurement),
        )

    def page_records(self) -> Mapping[str, object]:
        from torchgraphviz.jobs.measure.page import measurement_record

        return {"measured": measurement_record(self._measurement)}


def _error_text(error: TensorError, sqnr: float) -> str:
    local = decibels_text(sqnr)
    parts = [f"{label_on_card(error.id, error.name)} SQNR {local}"]
    if error.total_sqnr_db is not None and (total := decibels_text(error.total_sqnr_db)) != local:
        parts.append(f"total {total}")
    if (share := error.clipped_share or 0) >= _NOTABLE_CLIPPING:
        parts.append(f"{share:.1%} clipped")
    return ", ".join(parts)
