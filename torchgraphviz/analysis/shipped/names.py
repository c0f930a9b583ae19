"""Gives a .pte, or QNN's op wrappers, the module paths, weight names and source lines it lost."""

from dataclasses import replace
from itertools import takewhile

from torchgraphviz.analysis.shipped.edges import edge_differences
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import ModuleCall, Op
from torchgraphviz.ir.sizes import element_count
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.match import Correspondence, Link, match_changes

_LEAST_SHARE_OF_OPS = 0.5
_LEAST_SHARE_OF_LAYERS = 0.9


def with_names(graph: Graph, source: Graph) -> Graph:
    found = match_changes(source, graph)
    _require_one_model(graph, source, _links(found))
    return named_after(found)


def named_after(found: Correspondence) -> Graph:
    """The new graph. An op with no counterpart still has no source line."""
    graph, links = found.new.graph, _links(found)
    ops = {op.id: _named_op(op, links[op.id].old.op) if op.id in links else op for op in graph.ops}
    # What a backend adds, such as a transpose, belongs with what it serves.
    for op in reversed(graph.ops):
        if op.is_shown and op.id not in links and not op.modules:
            readers = [ops[each.id] for id in op.results for each in graph.consumers(id)]
            makers = [
                ops[o.tensor.partition(".")[0]] for o in op.operands if graph.producer(o.tensor)
            ]
            ops[op.id] = replace(op, modules=_common(readers) or _common(makers))
    tensors = tuple(_named_tensor(tensor, found, ops) for tensor in graph.tensors)
    return replace(graph, ops=tuple(ops.values()), tensors=tensors, record=None)


def _links(found: Correspondence) -> dict[str, Link]:
    graphs = found.old.graph, found.new.graph
    return {id: link for id, link in found.new.link.items() if _has_one_size(link, *graphs)}


def _has_one_size(link: Link, source: Graph, graph: Graph) -> bool:
    """Two layers in one place are not the same layer if their weights differ in size."""
    old, new = link.old.op.operand("weight"), link.new.op.operand("weight")
    if not old or not new or "?" in (link.new.op.spec.weight_layout or ""):
        return True
    weights = source.tensor[old.tensor], graph.tensor[new.tensor]
    counts = {element_count(weight.shape) for weight in weights if weight.is_stored}
    return len(counts - {None}) < 2


def _require_one_model(graph: Graph, source: Graph, links: dict[str, Link]) -> None:
    ops = [op for op in graph.ops if op.role == "compute" and op.family != "delegate"]
    layers = [op for op in ops if op.family in LAYERS]
    cause = next(edge_differences(source, graph), "") if graph.parts else ""
    for noun, wanted, share in (
        ("layers", layers, _LEAST_SHARE_OF_LAYERS),
        ("ops", ops, _LEAST_SHARE_OF_OPS),
    ):
        if (paired := sum(op.id in links for op in wanted)) < share * len(wanted):
            cause = f"Only {paired:,} of its {len(wanted):,} {noun} are in them"
    if cause:
        raise OptionError(
            f"The names are from another model than {graph.name}. {cause}. Give the ETRecord or "
            "the program that it was lowered from."
        )


def _named_op(op: Op, original: Op) -> Op:
    return replace(
        op,
        modules=original.modules,
        source=original.source,
        fallback_reason=op.fallback_reason or original.fallback_reason,
    )


def _common(ops: list[Op]) -> tuple[ModuleCall, ...]:
    levels = zip(*(op.modules for op in ops if op.modules), strict=False)
    return tuple(calls[0] for calls in takewhile(lambda calls: len(set(calls)) == 1, levels))


def _named_tensor(tensor: Tensor, found: Correspondence, ops: dict[str, Op]) -> Tensor:
    if tensor.role == "activation":
        return replace(tensor, module=ops[tensor.op_id].module)
    original = found.old.graph.tensor.get(found.new.partner.get(tensor.id, ""))
    # QNN's tools know an input by the name in its wrapper.
    if original and (tensor.is_stored or found.new.graph.parts):
        return replace(tensor, name=original.name, module=original.module)
    # A backend makes a bias where it folds a batch norm.
    for op in found.new.graph.consumers(tensor.id) if tensor.is_stored else ():
        bias, module = op.operand("bias"), ops[op.id].module
        if bias and bias.tensor == tensor.id and module:
            return replace(tensor, name=f"{module}.bias (computed)", module=module)
    return tensor
