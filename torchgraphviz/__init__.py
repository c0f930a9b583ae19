"""Draw a quantized PyTorch program, and list every scale in it."""

from torchgraphviz.api import draw_graph
from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.loading import read
from torchgraphviz.passes import DrawGraphPass
from torchgraphviz.plans import Plan, suggest
from torchgraphviz.results.blame import Blame
from torchgraphviz.results.difference import Difference
from torchgraphviz.results.measurement import Measurement
from torchgraphviz.results.report import Report
from torchgraphviz.results.verification import Verification
from torchgraphviz.review import check, diff, verify, write_diff
from torchgraphviz.run import blame, extract, measure

__all__ = [
    "Blame",
    "Difference",
    "DrawGraphPass",
    "Finding",
    "Graph",
    "Measurement",
    "Plan",
    "Report",
    "TorchGraphvizError",
    "TorchGraphvizWarning",
    "Verification",
    "blame",
    "check",
    "diff",
    "draw_graph",
    "extract",
    "measure",
    "read",
    "suggest",
    "verify",
    "write_diff",
]
