"""Frozen data that knows no file format and no torch. Every other folder speaks in these terms.

A `Graph` holds `Op`s and `Tensor`s, and a tensor has its `Encoding`s. `flow.py` and `weights.py`
answer questions about a graph, and `text.py` spells its values.
"""

from torchgraphviz.ir.dtypes import Array, is_float, is_real, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.finding import Finding, Severity
from torchgraphviz.ir.graph import Graph, Output, Scope
from torchgraphviz.ir.op import Argument, Op, Operand, Ref, id_order
from torchgraphviz.ir.sizes import Size, element_count
from torchgraphviz.ir.tensor import Tensor, Values

__all__ = [
    "Argument",
    "Array",
    "Encoding",
    "Finding",
    "Graph",
    "Op",
    "Operand",
    "Output",
    "Ref",
    "Scope",
    "Severity",
    "Size",
    "Tensor",
    "Values",
    "element_count",
    "id_order",
    "is_float",
    "is_real",
    "widened",
]
