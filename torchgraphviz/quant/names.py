"""Gives frozen and unwrapped weights their real names back."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from torchgraphviz.ir import Graph, Op, Operand, Tensor
from torchgraphviz.ir.tensor import COMPUTED
from torchgraphviz.ir.weights import FloatOriginals, is_quantized_from

_GENERATED = re.compile(r"_frozen_param\d+|_prop_tensor_constant\d+|aten_\w+_weight_[a-z]+")
_UNWRAPPED = re.compile(r"(^|\.)parametrizations\.(\w+)\.original\d*$")
_STANDARD_LAYER = re.compile(r"Linear|Conv(Transpose)?\dd|Embedding|(Layer|Group|RMS)Norm|PReLU")


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name) is not None


def restore_names(graph: Graph, spare: Sequence[Tensor]) -> Graph:
    unused = defaultdict(list)
    for tensor in (*graph.tensors, *spare):
        if not tensor.encodings and (tensor.is_unused or not tensor.id):
            unused[graph.method_of(tensor)].append(tensor)
    originals = {
        scope.method: FloatOriginals(unused[scope.method])
        for scope in graph.scopes
        if not scope.parent
    }
    renamed, unsure = {}, {}
    for tensor in graph.tensors:
        if not tensor.encodings or not tensor.is_weight:
            continue
        by_use, is_certain = _name_by_use(tensor, graph)
        if _UNWRAPPED.search(tensor.name):
            renamed[tensor.id] = _named(tensor, _UNWRAPPED.sub(r"\1\2", tensor.name))
        elif not tensor.is_stored and by_use:
            renamed[tensor.id] = _named(tensor, f"{by_use}{COMPUTED}")
        elif is_generated(tensor.name):
            original = _original(tensor, by_use, originals[graph.method_of(tensor)])
            name = by_use if is_certain or original is None else original.name
            if name and original is None and not is_certain:
                unsure[tensor.id] = name
            elif name:
                renamed[tensor.id] = replace(
                    _named(tensor, name),
                    original=original.id if original and original.id else None,
                    float_values=original.values if original else None,
                )
    # A name that two weights would share is wrong for at least one of them.
    claims = Counter((graph.tensor[id].scope, name) for id, name in unsure.items())
    for id, name in unsure.items():
        if claims[graph.tensor[id].scope, name] == 1:
            renamed[id] = _named(graph.tensor[id], name)
    for id in [tensor.original for tensor in renamed.values() if tensor.original]:
        renamed[id] = replace(graph.tensor[id], name=f"{graph.tensor[id].name} (float original)")
    return replace(graph, tensors=tuple(renamed.get(tensor.id, tensor) for tensor in graph.tensors))


def _named(tensor: Tensor, name: str) -> Tensor:
    role = "parameter" if tensor.role in ("buffer", "constant") else tensor.role
    return replace(tensor, name=name, module=name.rpartition(".")[0], role=role)


def _name_by_use(tensor: Tensor, graph: Graph) -> tuple[str, bool]:
    """The name it would have in its consumer's module, and whether that is a standard layer."""
    for op in graph.consumers(tensor.id):
        slot = _slot(
            next(operand for operand in op.operands if operand.tensor == tensor.id), op, graph
        )
        if slot in ("weight", "bias") and (op.modules or _STANDARD_LAYER.fullmatch(graph.name)):
            layer = op.modules[-1].type if op.modules else graph.name
            return f"{op.module}.{slot}".lstrip("."), bool(_STANDARD_LAYER.fullmatch(layer))
    return "", False


def _slot(operand: Operand, op: Op, graph: Graph) -> str:
    if op.family == "add" and op.modules and op.modules[-1].type == "Linear":
        return "bias"
    if op.family == "matmul" and operand == op.operand("input"):
        # It is the weight of `w @ x`, unless the other factor is a constant too.
        return (
            ""
            if all(graph.tensor[operand.tensor].is_static for operand in op.factors)
            else "weight"
        )
    for role in ("weight", "bias"):
        if operand == op.operand(role):
            return role
    return ""


def _original(tensor: Tensor, likely_name: str, originals: FloatOriginals) -> Tensor | None:
    """The float tensor that this one was quantized from, going by values where there are any."""
    for likely in originals.candidates(tensor):
        if likely.name == likely_name and is_quantized_from(tensor, likely) is not False:
            return likely
    return originals.by_values(tensor)
