"""Recognises each convention of quantization, and folds it onto tensors.

In: a graph with every node, such as `x → quantize → dequantize → linear`. Out: the same graph, in
which `x` has an encoding, `linear` reads `x` under it, and the two ops between have the role
`folded`. Recognisers only report facts; `fold` applies them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchgraphviz.ir import Graph, Tensor, id_order
from torchgraphviz.ir.op import Annotation
from torchgraphviz.quant.arithmetic import dequantizes, quantizes
from torchgraphviz.quant.block_scales import as_compiled
from torchgraphviz.quant.evidence import Conversion, Evidence, Fact
from torchgraphviz.quant.fold import fold
from torchgraphviz.quant.integers import with_integers_marked
from torchgraphviz.quant.names import restore_names
from torchgraphviz.quant.parameters import subclasses
from torchgraphviz.quant.precision import with_precision
from torchgraphviz.quant.stated import annotations, operators
from torchgraphviz.quant.training import folded_norms


class Recognition(NamedTuple):
    graph: Graph
    facts: tuple[Fact, ...]
    """What was stated outright, and then the conversions in graph order."""


def recognition(
    graph: Graph, annotated: Mapping[str, Sequence[Annotation]], spare_weights: Sequence[Tensor]
) -> Recognition:
    evidence = Evidence(graph, annotated)
    recognisers = (annotations, operators, subclasses, quantizes, folded_norms)
    facts = [fact for find in recognisers for fact in find(evidence)]
    facts += list(dequantizes(evidence, facts))
    facts = [as_compiled(fact, evidence) for fact in facts]
    facts.sort(key=lambda fact: id_order(fact.result) if isinstance(fact, Conversion) else ())
    folded = with_integers_marked(fold(evidence, facts))
    return Recognition(with_precision(restore_names(folded, spare_weights)), tuple(facts))


def recognise(
    graph: Graph, annotated: Mapping[str, Sequence[Annotation]], spare_weights: Sequence[Tensor]
) -> Graph:
    return recognition(graph, annotated, spare_weights).graph
