"""To be deleted once run/ reads the kept facts."""

from collections import defaultdict
from typing import Any

from torchgraphviz.quant import recognition
from torchgraphviz.quant.evidence import first_argument
from torchgraphviz.quant.facts import Conversion
from torchgraphviz.quant.facts import Stated as Holding

__all__ = ["RECOGNISERS", "Conversion", "Holding", "Program", "annotated_source", "first_argument"]


class Program:
    def __init__(self, graph: Any, annotations: Any) -> None:
        self.by_op: Any = defaultdict(list)
        for fact in recognition(graph, annotations, ()).facts:
            if isinstance(fact, Conversion | Holding):
                id = fact.result if isinstance(fact, Conversion) else fact.tensor
                self.by_op[id.partition(".")[0]].append(fact)


def annotated_source(item: Any, program: Program) -> Any:
    return program.by_op[item.id]


RECOGNISERS = (annotated_source,)
