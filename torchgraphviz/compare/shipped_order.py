"""Finds layers that a .pte has in another place than its program does.

Layers are paired by their scales wherever they stand, so two that changed places would each be
equal to their partner. What feeds them tells that apart, however the ops between were lowered.
"""

from collections.abc import Iterable, Mapping

from torchgraphviz.compare.correspondence import Correspondence
from torchgraphviz.compare.pairing import paired_outputs
from torchgraphviz.compare.shipped_notes import Notes
from torchgraphviz.compare.steps import Step
from torchgraphviz.ir import Graph, Operand
from torchgraphviz.ir.families import LAYERS

_Feeders = Mapping[str, frozenset[int]]
"""By tensor id, the numbers of the nearest layers and inputs that it is computed from."""


def compare_order(found: Correspondence, notes: Notes) -> None:
    program, shipped = found.old.graph, found.new.graph
    layers = [
        link
        for link in found.links
        if _is_layer(link.old, program) and _is_layer(link.new, shipped)
    ]
    inputs = [([old], [new]) for old, new in found.tensors if program.tensor[old].role == "input"]
    starts = [*((link.old.results, link.new.results) for link in layers), *inputs]
    wanted = _feeders(program, (old for old, _ in starts))
    given = _feeders(shipped, (new for _, new in starts))

    def is_moved(old: Iterable[Operand], new: Iterable[Operand]) -> bool:
        # Lowering may drop a use of a mere shape, and a compiled delegate mixes all it reads.
        first, second = _joined(old, wanted), _joined(new, given)
        return not (first <= second or second <= first)

    for old, new in layers:
        if is_moved(old.operands, new.operands):
            seen = f"{new.op.title} is fed by other layers or inputs than in the program"
            notes.error("other-program", new.results[0], seen)
    for name, (first, second) in paired_outputs(program, shipped).items():
        theirs, ours = first and first.operand, second and second.operand
        if theirs and ours and is_moved([theirs], [ours]):
            seen = f"The file's {name} comes from other layers or inputs than the program's"
            notes.error("other-program", ours.tensor, seen)


def _is_layer(step: Step, graph: Graph) -> bool:
    has_weight = any(graph.tensor[operand.tensor].is_stored for operand in step.operands)
    return step.op.family in LAYERS and has_weight and bool(step.results)


def _feeders(graph: Graph, starts: Iterable[Iterable[str]]) -> _Feeders:
    found = {id: frozenset([number]) for number, ids in enumerate(starts) for id in ids}
    for op in graph.ops:
        joined = _joined(op.operands, found)
        for id in op.results:
            found.setdefault(id, joined)
    return found


def _joined(operands: Iterable[Operand], feeders: _Feeders) -> frozenset[int]:
    return frozenset().union(*(feeders.get(operand.tensor, ()) for operand in operands))
