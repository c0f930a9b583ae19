"""Compares the ops, connections and types of two matched graphs."""

from collections.abc import Iterator
from typing import Literal

from torchgraphviz.analysis.diff.labels import slots
from torchgraphviz.analysis.diff.matching import Matching, Side, is_used_weight
from torchgraphviz.ir.difference import NO_DELEGATE, Aspect, Change
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.sizes import SYMBOL
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import argument_text, encoding_text, shape_text, type_text

_Facts = Iterator[tuple[Aspect, str, str]]


def unpaired(side: Side, other: Side, aspect: Literal["added", "removed"]) -> Iterator[Change]:
    """An op's own weights and results come and go with it, and are not listed again."""

    def change(kind: Literal["op", "tensor"], item: Op | Tensor, name: str, text: str) -> Change:
        if aspect == "added":
            return Change(kind, aspect, name, item.module, "", item.id, "", text)
        near_id = near.get(item.id, "")
        return Change(kind, aspect, name, item.module, item.id, "", text, "", near_id=near_id)

    graph, near = side.graph, _neighbours(side)
    for op in side.unpaired.values():
        weights = [graph.tensor[o.tensor] for o in op.operands if graph.tensor[o.tensor].is_stored]
        parts = [" ".join([op.title, *(_described(graph.tensor[id]) for id in op.results[:1])])]
        parts += [f"{t.name} {_described(t)}" for t in weights if t.id not in side.partner]
        yield change("op", op, op.name, "; ".join(parts))
    for tensor in graph.tensors:
        if tensor.id not in side.partner and (tensor.role == "input" or is_used_weight(tensor)):
            readers = graph.consumers(tensor.id)
            if tensor.role == "input" or not readers or len(side.after([tensor.id])) < len(readers):
                yield change("tensor", tensor, tensor.name, f"{tensor.role} {_described(tensor)}")
    known = other.outputs()
    for (method, index), output in side.outputs().items():
        if (method, index) not in known and output.operand:
            tensor = graph.tensor[output.operand.tensor]
            name = f"{method} output {index}".strip()
            yield change("tensor", tensor, name, f"{tensor.name} {_described(tensor)}")


def _neighbours(side: Side) -> dict[str, str]:
    """For each id, the partner of the nearest paired tensor: before it, or failing that after."""
    graph, near = side.graph, dict(side.partner)
    for op in side.unpaired.values():
        sources = [o.tensor for o in op.operands if not graph.tensor[o.tensor].is_stored]
        if found := next((near[id] for id in sources if id in near), None):
            near |= dict.fromkeys((op.id, *op.results), found)
    for tensor in reversed(graph.tensors):
        if tensor.id not in near:
            results = (id for op in graph.consumers(tensor.id) for id in op.results)
            if found := next((near[id] for id in results if id in near), None):
                near[tensor.id] = near[tensor.op_id] = found
    return near


def _described(tensor: Tensor) -> str:
    if not tensor.encodings:
        return type_text(tensor)
    return f"{shape_text(tensor.shape)} {', '.join(map(encoding_text, tensor.encodings))}".strip()


def op_changes(matching: Matching) -> Iterator[Change]:
    for old, new in matching.ops:
        for aspect, before, after in _op_facts(old, new, matching):
            if before != after:
                yield Change("op", aspect, new.name, new.module, old.id, new.id, before, after)


def _op_facts(old: Op, new: Op, matching: Matching) -> _Facts:
    graphs = matching.old.graph, matching.new.graph
    literals = matching.old.traits[old.id].literals, matching.new.traits[new.id].literals
    if old.kind != new.kind:
        yield "op", old.title, new.title
    elif old.target == new.target and literals[0] != literals[1]:
        first, second = map(dict, literals)
        passed = {name for op in (old, new) for name, _ in op.references()}
        names = [n for n in first | second if first.get(n) != second.get(n) and n not in passed]
        yield "arguments", _arguments(old, names), _arguments(new, names)
    if len(old.operands) == len(new.operands):
        for pair in zip(slots(old), slots(new), strict=True):
            yield from _rewiring(*pair, matching, old.module == new.module)
    elif old.target == new.target:
        yield from _operand_count(old, new, matching)
    if "compute" in (old.role, new.role) and {old.precision, new.precision} == {
        "float",
        "quantized",
    }:
        yield "precision", old.precision or "", new.precision or ""
    backends = [graph.scope[op.scope].backend for graph, op in zip(graphs, (old, new), strict=True)]
    yield "backend", backends[0] or NO_DELEGATE, backends[1] or NO_DELEGATE


def _arguments(op: Op, names: list[str]) -> str:
    values = {name: argument_text(op.arguments[name], {}) for name in names if name in op.arguments}
    return ", ".join(f"{name}={values.get(name, 'default')}" for name in names)


def _operand_count(old: Op, new: Op, matching: Matching) -> _Facts:
    """An operand that is itself new or gone has been reported already."""
    sides = (old, matching.old), (new, matching.new)
    if all(operand.tensor in side.partner for op, side in sides for operand in op.operands):
        before, after = (
            ", ".join(side.graph.tensor[o.tensor].name for o in op.operands) for op, side in sides
        )
        yield "inputs", before, after


def _rewiring(old: Operand, new: Operand, matching: Matching, same_module: bool = True) -> _Facts:
    """Reading the result of an added op, or no longer that of a removed one, is no rewiring."""
    before, after = matching.old.graph.tensor[old.tensor], matching.new.graph.tensor[new.tensor]
    if (old.tensor, new.tensor) in matching.tensors:
        if old.encoding != new.encoding and set(before.encodings) == set(after.encodings):
            first, second = (
                encoding_text(o.encoding) if o.encoding else "float" for o in (old, new)
            )
            yield "encoding", f"reads {first}", f"reads {second}"
        elif same_module and before.name != after.name and _is_swap(before, after, matching):
            yield "inputs", before.name, after.name
    elif old.tensor in matching.old.partner and new.tensor in matching.new.partner:
        yield "inputs", f"old {before.id} {before.name}", f"{after.id} {after.name}"


def _is_swap(before: Tensor, after: Tensor, matching: Matching) -> bool:
    """Whether an op took up another of the model's parameters, as opposed to a renamed one."""
    is_named = before.role == after.role == "parameter"
    return is_named and after.name in matching.old.parameter_names


def tensor_changes(matching: Matching) -> Iterator[Change]:
    old_graph, new_graph = matching.old.graph, matching.new.graph
    for old_id, new_id in matching.tensors:
        old, new = old_graph.tensor[old_id], new_graph.tensor[new_id]
        for aspect, before, after in _tensor_facts(old, new, old_graph, new_graph):
            if before != after:
                yield Change("tensor", aspect, new.name, new.module, old_id, new_id, before, after)
    outputs = matching.new.outputs()
    for (method, index), output in matching.old.outputs().items():
        if output.operand and (method, index) in outputs:
            if (other := outputs[method, index].operand) is None:
                continue
            name, ids = f"{method} output {index}".strip(), (output.operand.tensor, other.tensor)
            for aspect, before, after in _rewiring(output.operand, other, matching):
                yield Change("tensor", aspect, name, "", *ids, before, after)


def _tensor_facts(old: Tensor, new: Tensor, old_graph: Graph, new_graph: Graph) -> _Facts:
    if old.dtype and new.dtype and not old.encodings and not new.encodings:
        yield "dtype", old.dtype, new.dtype
    first, second = old_graph.producer(old.id), new_graph.producer(new.id)
    is_same_op = first is None or second is None or first.kind == second.kind
    if old.shape is None or new.shape is None or not is_same_op:
        return
    if old.role == "input":
        yield "shape", _with_ranges(old, old_graph), _with_ranges(new, new_graph)
    elif old.shape != new.shape:
        before, after = shape_text(old.shape), shape_text(new.shape)
        if SYMBOL.sub("n", before) != SYMBOL.sub("n", after):
            yield "shape", before, after


def _with_ranges(tensor: Tensor, graph: Graph) -> str:
    """A symbol's name differs between a program and its file, but its range does not."""
    ranges = {symbol.name: symbol.range_text for symbol in graph.symbols}
    return SYMBOL.sub(lambda name: ranges.get(name[0], "n"), shape_text(tensor.shape))
