"""Gives frozen and unwrapped weights their real names back."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchgraphviz.ir import kinds
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.weights import is_quantized_from

_GENERATED = re.compile(r"_frozen_param\d+|_prop_tensor_constant\d+")
_UNWRAPPED = re.compile(r"(^|\.)parametrizations\.(\w+)\.original\d*$")
_STANDARD_LAYER = re.compile(r"Linear|Conv(Transpose)?\dd|Embedding|(Layer|Group|RMS)Norm|PReLU")


def restore_names(graph: Graph, aliases: Mapping[str, str], spare: Sequence[Tensor]) -> Graph:
    originals = defaultdict(list)
    for tensor in (*graph.tensors, *spare):
        if not tensor.encodings and (tensor.is_unused or not tensor.id):
            originals[tensor.scope.partition("/")[0], tensor.shape].append(tensor)
    renamed, unsure = {}, {}
    for tensor in graph.tensors:
        if not tensor.encodings or not tensor.is_weight:
            continue
        stored_name = aliases.get(tensor.id, "") if _GENERATED.fullmatch(tensor.name) else ""
        stored_name = stored_name if _UNWRAPPED.search(stored_name) else tensor.name
        by_use, is_certain = _name_by_use(tensor, graph)
        if _UNWRAPPED.search(stored_name):
            renamed[tensor.id] = _named(tensor, _UNWRAPPED.sub(r"\1\2", stored_name))
        elif not tensor.is_stored and by_use:
            renamed[tensor.id] = _named(tensor, f"{by_use} (computed)")
        elif _GENERATED.fullmatch(tensor.name):
            candidates = originals[tensor.scope.partition("/")[0], tensor.shape]
            original = _original(tensor, by_use, candidates)
            name = by_use if is_certain or original is None else original.name
            if name and original is None and not is_certain:
                unsure[tensor.id] = name
            elif name:
                renamed[tensor.id] = replace(
                    _named(tensor, name), original=(original and original.id) or None
                )
    # A name that two weights would share is wrong for at least one of them.
    claims = Counter((graph.tensor[id].scope, name) for id, name in unsure.items())
    for id, name in unsure.items():
        if claims[graph.tensor[id].scope, name] == 1:
            renamed[id] = _named(graph.tensor[id], name)
    for id in [tensor.original for tensor in renamed.values() if tensor.original]:
        renamed[id] = replace(graph.tensor[id], name=f"{graph.tensor[id].name} (float original)")
    return replace(graph, tensors=tuple(renamed.get(t.id, t) for t in graph.tensors))


def _named(tensor: Tensor, name: str) -> Tensor:
    role = "parameter" if tensor.role in ("buffer", "constant") else tensor.role
    return replace(tensor, name=name, module=name.rpartition(".")[0], role=role)


def _name_by_use(tensor: Tensor, graph: Graph) -> tuple[str, bool]:
    """The name it would have in its consumer's module, and whether that is a standard layer."""
    for op in graph.consumers(tensor.id):
        slot = next(operand.name for operand in op.operands if operand.tensor == tensor.id)
        if op.kind in kinds.MATMULS:
            slot = "bias" if len(tensor.shape or ()) == 1 else "weight"
        elif op.kind == "add" and op.modules and op.modules[-1].type == "Linear":
            slot = "bias"
        if slot in ("weight", "bias") and (op.modules or _STANDARD_LAYER.fullmatch(graph.name)):
            layer = op.modules[-1].type if op.modules else graph.name
            return f"{op.module}.{slot}".lstrip("."), bool(_STANDARD_LAYER.fullmatch(layer))
    return "", False


def _original(tensor: Tensor, likely_name: str, candidates: list[Tensor]) -> Tensor | None:
    """The float tensor that this one was quantized from, going by values where there are any."""
    likely = [c for c in candidates if c.name == likely_name]
    if likely and is_quantized_from(tensor, likely[0]) is not False:
        return likely[0]
    matches = [c for c in candidates if is_quantized_from(tensor, c)]
    return matches[0] if len(matches) == 1 else None
