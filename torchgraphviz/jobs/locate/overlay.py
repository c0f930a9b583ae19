"""What the verdict on a backend adds to the files of `draw_graph`."""

from typing import TYPE_CHECKING

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.jobs.locate.result import MOST_NAMED, JudgedOp, Localization
from torchgraphviz.write.markdown_parts import prose, text
from torchgraphviz.write.overlay import MarkdownSections, Overlay

if TYPE_CHECKING:
    from torchgraphviz.write.sheets import Book


class BackendOverlay(Overlay):
    def __init__(self, located: Localization) -> None:
        self._located = located

    def require_result_of(self, graph: Graph) -> None:
        for op in (*self._located.ops, *self._located.reproducer_ops):
            if op.id not in graph.op or graph.op[op.id].name != op.name:
                raise OptionError(
                    "That result is of another program. Pass the one given to locate."
                )

    def findings(self, graph: Graph) -> list[Finding]:
        """One for each op that differs or, without any, for each op of a small reproducer."""
        located = self._located
        if wrong := [op for op in located.ops if op.differs]:
            return [
                self._finding(op, f"On exact inputs, the backend gives {op.figures}", graph)
                for op in wrong
            ]
        if len(located.reproducer_ops) >= MOST_NAMED:
            return []
        seen = f"The smallest program found that still {located.outcome} has this op"
        return [self._finding(op, seen, graph) for op in located.reproducer_ops]

    def _finding(self, op: JudgedOp, seen: str, graph: Graph) -> Finding:
        advice = (
            self._located.error or "Keep it off the backend, and report it with the reproducer."
        )
        return Finding(
            rule=f"backend-{self._located.outcome}",
            severity="error",
            id=graph.op[op.id].results[0],
            name=op.name,
            module=op.module,
            message=f"{seen}. {advice}",
            source=op.source,
            summary=seen,
        )

    def headline_parts(self) -> list[str]:
        return [self._located.headline]

    def add_sheets(self, book: "Book", graph: Graph) -> None:
        from torchgraphviz.jobs.locate.sheets import add_backend_sheet

        add_backend_sheet(book, self._located)

    def summary_sentences(self) -> list[str]:
        return [self._located.headline]

    def markdown(self, graph: Graph) -> MarkdownSections:
        headline = f"**{text(self._located.headline, 400)}**"
        return MarkdownSections(below_headline=[headline, *map(prose, self._located.notes)])
