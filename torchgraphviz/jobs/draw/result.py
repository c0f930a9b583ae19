"""What `draw_graph` returns."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torchgraphviz.ir import Graph
from torchgraphviz.ir.finding import Findings
from torchgraphviz.ir.printing import image_html

if TYPE_CHECKING:
    from torchgraphviz.jobs.measure.result import Measurement


@dataclass(frozen=True, repr=False)
class Report:
    files: Mapping[str, Path]
    """The files written, by format."""
    graph: Graph
    findings: Findings
    headline: str
    measurement: "Measurement | None" = None
    _svg: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        files = "".join(f"\n  {path}" for path in self.files.values())
        return f"{self.graph.name}: {self.headline}{files}"

    def _repr_html_(self) -> str:
        heading = f"<p><b>{html.escape(self.graph.name)}</b> {html.escape(self.headline)}</p>"
        return heading + image_html(self._svg, "The graph")
