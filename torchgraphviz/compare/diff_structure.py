"""What only one of two matched graphs has, and how their tensors' types differ."""

from collections.abc import Iterator
from typing import Literal

from torchgraphviz.compare.correspondence import Correspondence, Side
from torchgraphviz.compare.diff_arguments import is_number
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.compare.diff_ops import Facts, rewiring
from torchgraphviz.compare.pairing import is_used_weight, paired_outputs
from torchgraphviz.compare.steps import is_conversion
from torchgraphviz.ir import Graph, Op, Tensor, element_count
from torchgraphviz.ir.sizes import SYMBOL
from torchgraphviz.ir.text import encoding_text, shape_text, type_text
from torchgraphviz.results.difference import Change


def unpaired(found: Correspondence, aspect: Literal["added", "removed"]) -> Iterator[Change]:
    """An op's own weights and results come and go with it, and are not listed again."""

    def change(item: Op | Tensor, name: str, text: str, gist: str) -> Change:
        kind: Literal["op", "tensor"] = "op" if isinstance(item, Op) else "tensor"
        if aspect == "added":
            return Change(kind, aspect, name, item.module, "", item.id, "", text, gist=gist)
        near_id = near.get(item.id, "")
        return Change(
            kind, aspect, name, item.module, item.id, "", text, "", near_id=near_id, gist=gist
        )

    side = found.new if aspect == "added" else found.old
    graph, near = side.graph, _neighbours(side) if aspect == "removed" else {}
    for op in side.unpaired.values():
        if found.crosses_backend and is_conversion(op):
            continue  # Its encoding is compared with that of the program's Q or DQ.
        weights = [graph.tensor[o.tensor] for o in op.operands if graph.tensor[o.tensor].is_stored]
        parts = [" ".join([op.title, *(_described(graph.tensor[id]) for id in op.results[:1])])]
        parts += [f"{t.name} {_described(t)}" for t in weights if t.id not in side.partner]
        yield change(op, op.name, "; ".join(parts), op.title)
    for tensor in graph.tensors:
        if tensor.id not in side.partner and (tensor.role == "input" or is_used_weight(tensor)):
            readers = graph.consumers(tensor.id)
            is_read_anew = any(op.id in side.link for op in readers) and not is_number(tensor)
            if tensor.role == "input" or not readers or is_read_anew:
                yield change(
                    tensor, tensor.name, f"{tensor.role} {_described(tensor)}", tensor.role
                )
    for name, (old, new) in paired_outputs(found.old.graph, found.new.graph).items():
        output, other = (new, old) if aspect == "added" else (old, new)
        if output and output.operand and not (other and other.operand):
            tensor = graph.tensor[output.operand.tensor]
            yield change(tensor, name, f"{tensor.name} {_described(tensor)}", "output")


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


def tensor_changes(found: Correspondence, gaps: Gaps) -> Iterator[Change]:
    old_graph, new_graph = found.old.graph, found.new.graph
    for old_id, new_id in found.tensors:
        old, new = old_graph.tensor[old_id], new_graph.tensor[new_id]
        for aspect, before, after in _tensor_facts(old, new, found, gaps):
            if before != after:
                yield Change("tensor", aspect, new.name, new.module, old_id, new_id, before, after)
    for name, (first, second) in paired_outputs(old_graph, new_graph).items():
        if first and second and first.operand and second.operand:
            ids = first.operand.tensor, second.operand.tensor
            for aspect, before, after in rewiring(first.operand, second.operand, found):
                yield Change("tensor", aspect, name, "", *ids, before, after)


def _tensor_facts(old: Tensor, new: Tensor, found: Correspondence, gaps: Gaps) -> Facts:
    old_graph, new_graph = found.old.graph, found.new.graph
    if old.dtype and new.dtype and not old.encodings and not new.encodings:
        yield "dtype", old.dtype, new.dtype
    if old.shape is None or new.shape is None:
        return
    if old.dim_order and new.dim_order and len(old.shape) == len(new.shape):
        yield "layout", _layout_text(old.dim_order), _layout_text(new.dim_order)
    elif (
        (old.dim_order is None) != (new.dim_order is None)
        and old.role == "input"
        and len(old.shape) > 1
    ):
        gaps.add("layout", new.id)
    first, second = old_graph.producer(old.id), new_graph.producer(new.id)
    before, after = shape_text(old.shape), shape_text(new.shape)
    if found.crosses_backend or (first and second and first.kind != second.kind):
        # Another form of the op may order or merge the axes in its own way.
        counts = element_count(old.shape), element_count(new.shape)
        if None not in counts and counts[0] != counts[1]:
            yield "shape", before, after
    elif old.role == "input":
        yield "shape", _with_ranges(old, old_graph), _with_ranges(new, new_graph)
    elif SYMBOL.sub("n", before) != SYMBOL.sub("n", after):
        yield "shape", before, after


def _layout_text(order: tuple[int, ...]) -> str:
    if list(order) == sorted(order):
        return "contiguous"
    return "channels-last" if order == (0, *range(2, len(order)), 1) else f"dim order {list(order)}"


def _with_ranges(tensor: Tensor, graph: Graph) -> str:
    """A symbol's name differs between a program and its file, but its range does not."""
    ranges = {symbol.name: symbol.range_text for symbol in graph.symbols}
    return SYMBOL.sub(lambda name: ranges.get(name[0], "n"), shape_text(tensor.shape))
