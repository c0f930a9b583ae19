"""What the writers are handed."""

from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec import Struct, field

from torchgraphviz.ir import Finding, Graph
from torchgraphviz.view.picture import Mark
from torchgraphviz.view.structure import Structure
from torchgraphviz.write.overlay import Overlay


class Contents(Struct, frozen=True, dict=True):
    graph: Graph
    headline: str
    marks: Sequence[Mark] = ()
    findings: Sequence[Finding] = ()
    overlay: Overlay = field(default_factory=Overlay)
    view: str = "auto"
    focus: str | int | None = None
    selected: Collection[str] | None = None
    """The ids that `focus` stands for."""
    all_channels: bool = False
    timeout: float = 60

    @property
    def focused_headline(self) -> str:
        """The headline of a file that shows only the focus, while the figures are of the whole."""
        if self.focus is None:
            return self.headline
        return f"focus: {self.focus} · whole model: {self.headline}"

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.graph)
