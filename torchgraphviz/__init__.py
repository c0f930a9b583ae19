"""Draw a quantized PyTorch program, and list every scale in it."""

from torchgraphviz.api import draw_graph
from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.loading import read
from torchgraphviz.passes import DrawGraphPass
from torchgraphviz.report import Report
from torchgraphviz.run import extract, measure

__all__ = [
    "DrawGraphPass",
    "Finding",
    "Graph",
    "Report",
    "TorchGraphvizError",
    "TorchGraphvizWarning",
    "draw_graph",
    "extract",
    "measure",
    "read",
]
