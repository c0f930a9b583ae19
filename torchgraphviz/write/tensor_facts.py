"""What the sheets say of a quantized tensor beside its scales: median, error and plan entry."""

from functools import cached_property

from torchgraphviz.analysis.plan_entries import PlanEntries
from torchgraphviz.ir import Encoding
from torchgraphviz.view.medians import scale_ratios
from torchgraphviz.write.columns import Column, decibel_column
from torchgraphviz.write.contents import Contents

VS_MEDIAN = Column("vs_median", digits=3, colour_scale=True)
PLAN_ENTRY = Column("plan_entry", 110)
DECIBEL_COLUMNS = (
    decibel_column("local_sqnr_db", is_shaded=True),
    decibel_column("total_sqnr_db"),
    decibel_column("alone_sqnr_db", is_shaded=True),
)
_Key = tuple[str, Encoding]


class TensorFacts:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.entries = PlanEntries(contents.graph)
        self.ratios = scale_ratios(contents.structure)

    def cells(self, id: str, encoding: Encoding | None) -> dict[str, float | None]:
        """The cells for `VS_MEDIAN` and `DECIBEL_COLUMNS`, by their names."""
        if encoding is None:
            return {}
        return {
            "vs_median": self.ratios.get((id, encoding)),
            **self._errors.get((id, encoding), {}),
        }

    @cached_property
    def _errors(self) -> dict[_Key, dict[str, float | None]]:
        found: dict[_Key, dict[str, float | None]] = {}
        for key, column, value in self._contents.overlay.decibel_cells(self._contents.graph):
            found.setdefault(key, {})[column] = value
        return found
