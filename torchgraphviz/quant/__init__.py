"""Recognises each convention of quantization, and folds it onto tensors.

In: a graph with every node, such as `x → quantize → dequantize → linear`. Out: the same graph, in
which `x` has an encoding, `linear` reads `x` under it, and the two ops between have the role
`folded`. Recognisers only report facts; `fold` applies them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Annotation, id_order
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.annotations import annotations
from torchgraphviz.quant.arithmetic.dequantize import dequantizes
from torchgraphviz.quant.arithmetic.quantize import quantizes
from torchgraphviz.quant.evidence import Evidence
from torchgraphviz.quant.facts import Conversion, Fact
from torchgraphviz.quant.fold import fold
from torchgraphviz.quant.integers import with_integers_marked
from torchgraphviz.quant.names import restore_names
from torchgraphviz.quant.operators import operators
from torchgraphviz.quant.precision import with_precision
from torchgraphviz.quant.subclasses import subclasses


class Recognition(NamedTuple):
    graph: Graph
    facts: tuple[Fact, ...]
    """What was stated outright, and then the conversions in graph order."""


def recognition(
    graph: Graph, annotated: Mapping[str, Sequence[Annotation]], spare_weights: Sequence[Tensor]
) -> Recognition:
    evidence = Evidence(graph, annotated)
    facts = [f for find in (annotations, operators, subclasses, quantizes) for f in find(evidence)]
    facts += list(dequantizes(evidence, facts))
    facts.sort(key=lambda fact: id_order(fact.result) if isinstance(fact, Conversion) else ())
    folded = with_integers_marked(fold(evidence, facts))
    return Recognition(with_precision(restore_names(folded, spare_weights)), tuple(facts))


def recognise(
    graph: Graph, annotated: Mapping[str, Sequence[Annotation]], spare_weights: Sequence[Tensor]
) -> Graph:
    return recognition(graph, annotated, spare_weights).graph
