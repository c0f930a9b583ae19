"""Draw a quantized PyTorch program, and list every scale in it."""

from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning
from torchgraphviz.ir.graph import Graph
from torchgraphviz.loading import read

__all__ = ["Graph", "TorchGraphvizError", "TorchGraphvizWarning", "read"]
