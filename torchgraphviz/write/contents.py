"""What the writers are handed."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from torchgraphviz.ir import Finding, Graph
from torchgraphviz.results.measurement import Measurement
from torchgraphviz.view.picture import Mark
from torchgraphviz.view.structure import Structure

if TYPE_CHECKING:
    from torchgraphviz.results.blame import Blame
    from torchgraphviz.results.difference import Difference
    from torchgraphviz.results.localization import Localization
    from torchgraphviz.results.timing import Timing


class Contents(Struct, frozen=True, dict=True):
    """One model or, with `difference`, what changed on the way to it."""

    graph: Graph
    headline: str
    marks: Sequence[Mark] = ()
    findings: Sequence[Finding] = ()
    measurement: Measurement | None = None
    blame: "Blame | None" = None
    located: "Localization | None" = None
    timing: "Timing | None" = None
    difference: "Difference | None" = None
    view: str = "auto"
    focus: str | int | None = None
    selected: Collection[str] | None = None
    """The ids that `focus` stands for."""
    all_channels: bool = False
    timeout: float = 60
    more_sheets: Sequence[Callable[[Any], object]] = ()

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.graph)
