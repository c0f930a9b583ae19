"""Draw a quantized PyTorch program, and list every scale in it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchgraphviz.api import draw_graph
    from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
    from torchgraphviz.ir import Finding, Graph
    from torchgraphviz.loading import read
    from torchgraphviz.passes import DrawGraphPass
    from torchgraphviz.plans import Plan, suggest
    from torchgraphviz.profiling import profile
    from torchgraphviz.results.blame import Blame
    from torchgraphviz.results.difference import Difference
    from torchgraphviz.results.localization import Localization
    from torchgraphviz.results.measurement import Measurement
    from torchgraphviz.results.report import Report
    from torchgraphviz.results.timing import Timing
    from torchgraphviz.results.verification import Verification
    from torchgraphviz.review import check, diff, verify, write_diff
    from torchgraphviz.run import blame, extract, locate, measure

__all__ = [
    "Blame",
    "Difference",
    "DrawGraphPass",
    "Finding",
    "Graph",
    "Localization",
    "Measurement",
    "Plan",
    "Report",
    "Timing",
    "TorchGraphvizError",
    "TorchGraphvizWarning",
    "Verification",
    "blame",
    "check",
    "diff",
    "draw_graph",
    "extract",
    "locate",
    "measure",
    "profile",
    "read",
    "suggest",
    "verify",
    "write_diff",
]
_HOMES = {
    "api": "draw_graph",
    "errors": "TorchGraphvizError TorchGraphvizWarning",
    "ir": "Finding Graph",
    "loading": "read",
    "passes": "DrawGraphPass",
    "plans": "Plan suggest",
    "profiling": "profile",
    "results.blame": "Blame",
    "results.difference": "Difference",
    "results.localization": "Localization",
    "results.measurement": "Measurement",
    "results.report": "Report",
    "results.timing": "Timing",
    "results.verification": "Verification",
    "review": "check diff verify write_diff",
    "run": "blame extract locate measure",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each name is imported when first used, so that drawing loads nothing else."""
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
