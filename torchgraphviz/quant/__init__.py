"""Graph to graph: recognises each convention of quantization and folds it onto tensors."""

from collections.abc import Mapping, Sequence

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Annotation
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant import annotations, arithmetic, operators, subclasses
from torchgraphviz.quant.fold import fold
from torchgraphviz.quant.leftovers import mark_leftovers
from torchgraphviz.quant.names import restore_names
from torchgraphviz.quant.precision import with_precision
from torchgraphviz.quant.program import Program, Recogniser

RECOGNISERS: tuple[Recogniser, ...] = (
    annotations.annotated,
    operators.conversion,
    operators.fused_kernel,
    subclasses.unpacking,
    arithmetic.quantize,
    arithmetic.dequantize,
    arithmetic.scaled_product,
)


def recognise(
    graph: Graph, annotated: Mapping[str, Sequence[Annotation]], spare_weights: Sequence[Tensor]
) -> Graph:
    program = Program(graph, annotated)
    for tensor in graph.tensors:
        if tensor.role != "activation":
            program.facts += annotations.annotated_source(tensor, program)
    for op in graph.ops:
        for recogniser in RECOGNISERS:
            program.facts += recogniser(op, program)
    folded = mark_leftovers(fold(program))
    return with_precision(restore_names(folded, program.aliases, spare_weights))
