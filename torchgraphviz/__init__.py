"""Draw a quantized PyTorch program, and list every scale in it."""

from torchgraphviz.api import draw_graph
from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
from torchgraphviz.ir.blame import Blame
from torchgraphviz.ir.difference import Difference
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.verification import Verification
from torchgraphviz.loading import read
from torchgraphviz.passes import DrawGraphPass
from torchgraphviz.plans import Plan, suggest
from torchgraphviz.report import Report
from torchgraphviz.review import check, diff, write_diff
from torchgraphviz.run import blame, extract, measure
from torchgraphviz.verifying import verify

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
