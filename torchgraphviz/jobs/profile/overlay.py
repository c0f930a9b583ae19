"""What the times of a run add to the files of `draw_graph`."""

from collections.abc import Iterator, Mapping, Sequence

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.printing import BRIEF
from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.jobs.profile.result import TimedOp, Timing
from torchgraphviz.view.picture import Mark
from torchgraphviz.write.markdown_parts import place, table, text
from torchgraphviz.write.overlay import MarkdownSections, Overlay, SummaryTable

_NOTABLE_SHARE = 0.02
_SLOWEST_IN_MARKDOWN = 3


class TimeOverlay(Overlay):
    bar_meaning = "time of the slowest op or delegate"

    def __init__(self, timing: Timing) -> None:
        self._timing, self.ms_by_id = timing, timing.ms_by_id

    def require_result_of(self, graph: Graph) -> None:
        called = {instruction.op for instruction in graph.instructions}
        for op in self._timing.ops:
            if op.id not in called or not (op.backend or graph.op[op.id].title == op.name):
                raise OptionError("Those times are of another file. Pass the one given to profile.")

    def headline_parts(self) -> list[str]:
        return [self._timing.headline]

    def marks(self, graph: Graph, finding_marks: list[Mark]) -> list[Mark]:
        times = [self._mark(op, graph) for op in self._timing.ops]
        # Warnings elsewhere would draw the eye to ops that take no time.
        slow = {mark.id for mark in times if mark.text}
        return [mark for mark in finding_marks if mark.tone == "error" or mark.id in slow] + times

    def _mark(self, timed: TimedOp, graph: Graph) -> Mark:
        """A delegate's time goes on its first op, and that of a Q or DQ on its tensor."""
        id = timed.id
        op = graph.op[timed.id]
        subject = ""
        if timed.inner:
            id = timed.inner[0]
            if len(timed.inner) > 1:
                subject = f"the {timed.name} that starts here: "
        elif op.role == "folded" and op.results:
            id = graph.shown_source(op.results[0])
            subject = f"its {op.title}: "
        remark = subject + timed.figures if timed.share >= _NOTABLE_SHARE else ""
        return Mark(id, "info", remark, timed.ms / (self._timing.ops[0].ms or 1))

    def summary_tables(self) -> Iterator[SummaryTable]:
        rows: list[Sequence[object]] = [
            (shortened(place_text(op.id, op.name, op.module), 44), op.ms, f"{op.share:.1%}")
            for op in self._timing.ops[:BRIEF]
        ]
        rows.append((f"{self._timing.headline}.",))
        yield ("Slowest ops and delegates", "ms", "share"), rows

    def markdown(self, graph: Graph) -> MarkdownSections:
        rows = [
            [place(op.id, op.name, op.module), text(op.backend or "portable"), text(op.figures)]
            for op in self._timing.ops[:_SLOWEST_IN_MARKDOWN]
        ]
        body = table(("Slowest", "Runs on", "Time"), rows, len(rows), 1_500)
        return MarkdownSections(below_headline=[f"**{text(self._timing.headline)}**", body])

    def page_records(self) -> Mapping[str, object]:
        timing = self._timing
        return {"timed": {"total_ms": timing.total_ms, "place": printable(timing.place)}}
