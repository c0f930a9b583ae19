"""Gives a .pte, or QNN's op wrappers, the module paths, weight names and source lines it lost."""

from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from torchgraphviz.compare.correspondence import Correspondence, Link
from torchgraphviz.compare.pairing import match_changes
from torchgraphviz.compare.shipped_edges import edge_differences
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph, Op, Tensor, element_count
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.flow import own_encoding
from torchgraphviz.ir.op import ModuleCall

_Modules = tuple[ModuleCall, ...]
_LEAST_SHARE_OF_OPS = 0.3
_LEAST_SHARE_OF_LAYERS = 0.9


def with_names(graph: Graph, source: Graph) -> Graph:
    found = match_changes(source, graph)
    _require_one_model(found)
    return named_after(found)


def named_after(found: Correspondence) -> Graph:
    """The new graph. An op with no counterpart still has no source line."""
    graph, links = found.new.graph, _links(found)
    ops = {op.id: _named_op(op, links[op.id].old.op) if op.id in links else op for op in graph.ops}
    ops |= _placed_between(ops, links.keys(), graph)
    tensors = tuple(_named_tensor(tensor, found, ops, links.keys()) for tensor in graph.tensors)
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


def _require_one_model(found: Correspondence) -> None:
    """Layers with weights decide. Other ops may have been split up or fused on the way."""
    source, graph, links = found.old.graph, found.new.graph, _links(found)
    ops = [op for op in graph.ops if op.role == "compute" and op.family != "delegate"]
    weights = ((op, op.operand("weight")) for op in ops if op.family in LAYERS)
    layers = [op for op, weight in weights if weight and graph.tensor[weight.tensor].is_stored]
    noun, share = ("layers", _LEAST_SHARE_OF_LAYERS) if layers else ("ops", _LEAST_SHARE_OF_OPS)
    cause = next(edge_differences(source, graph), "") if graph.parts else ""
    if (paired := sum(op.id in links for op in layers or ops)) < share * len(layers or ops):
        cause = f"Only {paired:,} of its {len(layers or ops):,} {noun} are in them"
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


def _placed_between(ops: dict[str, Op], paired: Collection[str], graph: Graph) -> dict[str, Op]:
    """What lowering added or split off goes into the innermost module that encloses its place."""
    loose = [op for op in graph.ops if op.is_shown and op.id not in paired and not op.modules]
    modules = {id: op.modules for id, op in ops.items() if id in paired or op.modules}

    def after(op: Op) -> _Modules | None:
        readers = (each.id for id in op.results for each in graph.consumers(id))
        return _common([modules[id] for id in readers if id in modules])

    for op in reversed(loose):
        if (later := after(op)) is not None:
            modules[op.id] = later
    starts = set()
    for op in loose:
        makers = (graph.tensor[operand.tensor].op_id for operand in op.operands)
        earlier = [modules[id] for id in makers if id in modules and id not in starts]
        shared = [_common([each, modules.get(op.id, each)]) or () for each in earlier]
        if op.family == "requantize" and op.id in modules and own_encoding(op, graph):
            continue  # A quantize serves the ops that read it.
        if shared:
            modules[op.id] = max(shared, key=len)
        else:
            starts.add(op.id)
    for op in reversed(loose):
        if op.id in starts:
            modules[op.id] = after(op) or ()
    return {op.id: replace(op, modules=modules[op.id]) for op in loose}


def _common(stacks: list[_Modules]) -> _Modules | None:
    shared = takewhile(lambda calls: len(set(calls)) == 1, zip(*stacks, strict=False))
    return tuple(calls[0] for calls in shared) if stacks else None


def _named_tensor(
    tensor: Tensor, found: Correspondence, ops: dict[str, Op], paired: Collection[str]
) -> Tensor:
    if tensor.role == "activation":
        return replace(tensor, module=ops[tensor.op_id].module)
    original = found.old.graph.tensor.get(found.new.partner.get(tensor.id, ""))
    # QNN's tools know an input by the name in its wrapper.
    if original and (tensor.is_stored or found.new.graph.parts):
        return replace(tensor, name=original.name, module=original.module)
    # A backend makes a bias where it folds a batch norm.
    for op in found.new.graph.consumers(tensor.id) if tensor.is_stored else ():
        bias, module = op.operand("bias"), ops[op.id].module
        if bias and bias.tensor == tensor.id and module and op.id in paired:
            return replace(tensor, name=f"{module}.bias (computed)", module=module)
    return tensor
