"""What `draw_graph` returns."""

import base64
import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchgraphviz.ir import Finding, Graph
from torchgraphviz.results.measurement import Measurement


@dataclass(frozen=True, repr=False)
class Report:
    files: Mapping[str, Path]
    """The files written, by format."""
    graph: Graph
    findings: tuple[Finding, ...]
    headline: str
    measurement: Measurement | None = None
    _svg: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        files = "".join(f"\n  {path}" for path in self.files.values())
        return f"{self.graph.name}: {self.headline}{files}"

    def _repr_html_(self) -> str:
        """As an image, which a notebook scales to its width instead of cropping."""
        heading = f"<p><b>{html.escape(self.graph.name)}</b> {html.escape(self.headline)}</p>"
        if self._svg is None:
            return heading
        data = base64.b64encode(self._svg.encode()).decode()
        style = "max-width:100%;height:auto"
        return (
            f'{heading}<img alt="The graph" style="{style}" src="data:image/svg+xml;base64,{data}">'
        )
