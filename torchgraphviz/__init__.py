"""Draw a quantized PyTorch program, and list every scale in it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchgraphviz.argument_types import Program
    from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
    from torchgraphviz.ir import Encoding, Finding, Graph, Op, Tensor
    from torchgraphviz.jobs.blame import blame
    from torchgraphviz.jobs.blame.result import Blame
    from torchgraphviz.jobs.check import check
    from torchgraphviz.jobs.diff import diff, write_diff
    from torchgraphviz.jobs.diff.result import Difference
    from torchgraphviz.jobs.draw import draw_graph
    from torchgraphviz.jobs.draw.result import Report
    from torchgraphviz.jobs.extract import extract
    from torchgraphviz.jobs.locate import locate
    from torchgraphviz.jobs.locate.result import Localization
    from torchgraphviz.jobs.measure import measure
    from torchgraphviz.jobs.measure.result import Measurement
    from torchgraphviz.jobs.profile import profile
    from torchgraphviz.jobs.profile.result import Timing
    from torchgraphviz.jobs.suggest import Plan, suggest
    from torchgraphviz.jobs.verify import verify
    from torchgraphviz.jobs.verify.result import Verification
    from torchgraphviz.loading import read
    from torchgraphviz.passes import DrawGraphPass

__all__ = [
    "Blame",
    "Difference",
    "DrawGraphPass",
    "Encoding",
    "Finding",
    "Graph",
    "Localization",
    "Measurement",
    "Op",
    "Plan",
    "Program",
    "Report",
    "Tensor",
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
    "Program": "argument_types",
    "TorchGraphvizError": "errors",
    "TorchGraphvizWarning": "errors",
    "Encoding": "ir",
    "Finding": "ir",
    "Graph": "ir",
    "Op": "ir",
    "Tensor": "ir",
    "blame": "jobs.blame",
    "Blame": "jobs.blame.result",
    "check": "jobs.check",
    "diff": "jobs.diff",
    "write_diff": "jobs.diff",
    "Difference": "jobs.diff.result",
    "draw_graph": "jobs.draw",
    "Report": "jobs.draw.result",
    "extract": "jobs.extract",
    "locate": "jobs.locate",
    "Localization": "jobs.locate.result",
    "measure": "jobs.measure",
    "Measurement": "jobs.measure.result",
    "profile": "jobs.profile",
    "Timing": "jobs.profile.result",
    "Plan": "jobs.suggest",
    "suggest": "jobs.suggest",
    "verify": "jobs.verify",
    "Verification": "jobs.verify.result",
    "read": "loading",
    "DrawGraphPass": "passes",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each name is imported when first used, so that drawing loads nothing else."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
