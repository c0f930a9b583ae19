"""Ways to tell that two ops are the same one, from the strictest to the loosest."""

import re
from collections.abc import Callable, Hashable
from functools import cache

from torchgraphviz.ir import kinds
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand, refs_in

Label = Callable[[Op, Graph], Hashable]
"""None for an op that this label says nothing about."""

_FAMILIES = (
    kinds.CONVOLUTIONS,
    kinds.LINEARS | kinds.MATMULS,
    kinds.RESHAPES,
    kinds.TRANSPOSES,
    kinds.COPIES | kinds.CASTS | {"dropout"},
    kinds.BATCH_NORMS,
    kinds.SOFTMAXES,
    kinds.CONCATS,
    {"relu6", "hardtanh", "clamp", "reluminmax"},
    {"mean", "reducemean", "adaptive_avg_pool2d", "avg_pool2d", "poolavg2d"},
    {"max_pool2d", "max_pool2d_with_indices", "poolmax2d"},
    {"split", "split_with_sizes", "chunk"},
    {"pad", "constant_pad_nd"},
    {"slice", "narrow", "stridedslice"},
    {"mul", "multiply"},
    {"sub", "subtract"},
    {"div", "divide", "truediv"},
)
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@cache
def family(kind: str) -> str:
    """One name for the forms that an op takes through lowering."""
    kind = kind.removeprefix("elementwise")
    for members in _FAMILIES:
        if kind in members:
            return min(members)
    return "embedding" if "embedding" in kind else kind.removeprefix("native_").replace("_", "")


def slots(op: Op) -> tuple[Operand, ...]:
    """The operands, with those of addmm in the order of linear's."""
    return op.operands[1:] + op.operands[:1] if op.kind == "addmm" else op.operands


def literals(op: Op) -> dict[str, str]:
    """Sizes given as arguments are left out with the tensors; they show in the result's shape."""
    return {name: repr(value) for name, value in op.arguments.items() if not any(refs_in(value))}


def _shapes(op: Op, graph: Graph) -> Hashable:
    shape = graph.tensor[op.results[0]].shape if op.results else None
    return shape and tuple(size if isinstance(size, int) else None for size in shape)


def identical(op: Op, graph: Graph) -> Hashable:
    return same_line(op, graph), tuple(graph.tensor[id].encodings for id in op.results)


def same_line(op: Op, graph: Graph) -> Hashable:
    return same_call(op, graph), op.source and op.source.code


def same_call(op: Op, graph: Graph) -> Hashable:
    return op.modules[-1:], renumbered(op, graph)


def renumbered(op: Op, graph: Graph) -> Hashable:
    """Inserting a layer into a Sequential renames all the layers after it."""
    return _INDEX.sub("", op.module), op.kind, tuple(literals(op).items()), _shapes(op, graph)


def same_scales(op: Op, graph: Graph) -> Hashable:
    """A weight's scales are as good as a fingerprint, whatever its module is now called."""
    weights = [o.encoding for o in slots(op) if graph.tensor[o.tensor].is_stored]
    summary = weights[0].summary if weights and weights[0] else None
    is_telling = summary and summary.scale_min != summary.scale_max
    return (family(op.kind), summary.digest) if summary and is_telling else None


def same_weight(op: Op, graph: Graph) -> Hashable:
    tensors = (graph.tensor[operand.tensor] for operand in slots(op))
    name = next((tensor.name for tensor in tensors if tensor.role == "parameter"), None)
    return name and (same_module(op, graph), name)


def same_module_and_shape(op: Op, graph: Graph) -> Hashable:
    return same_module(op, graph), _shapes(op, graph)


def same_module(op: Op, graph: Graph) -> Hashable:
    return op.module, op.modules[-1].call if op.modules else 0, family(op.kind)


def computes_in_module(op: Op, graph: Graph) -> Hashable:
    return same_module(op, graph) if op.role == "compute" else None


def same_family(op: Op, graph: Graph) -> Hashable:
    return family(op.kind) if op.role == "compute" else (family(op.kind), _shapes(op, graph))


def computes_alike(op: Op, graph: Graph) -> Hashable:
    return family(op.kind) if op.role == "compute" else None
