"""Ways to tell that two ops are the same one, from the strictest to the loosest."""

import re
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from torchgraphviz.ir import kinds
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand, refs_in
from torchgraphviz.ir.tensor import Tensor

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


class Traits(NamedTuple):
    """What an op is known by."""

    family: str
    computes: bool
    call: tuple[str, int]
    """The module's path, and which call of it."""
    unnumbered: str
    """The path without indices, since a layer put into a Sequential renames all after it."""
    kind: str
    literals: tuple[tuple[str, str], ...]
    shape: Hashable
    code: str | None
    encodings: tuple[Encoding, ...]
    weight: Tensor | None


def traits_of(op: Op, graph: Graph) -> Traits:
    result = graph.tensor[op.results[0]] if op.results else None
    shape = result and result.shape
    operands = (graph.tensor[operand.tensor] for operand in slots(op))
    return Traits(
        family(op.kind),
        op.role == "compute",
        (op.module, op.modules[-1].call if op.modules else 0),
        _INDEX.sub("", op.module),
        op.kind,
        # A size given as an argument is left out with the tensors; it shows in the shape.
        tuple((k, repr(v)) for k, v in op.arguments.items() if not any(refs_in(v))),
        shape and tuple(size if isinstance(size, int) else None for size in shape),
        op.source.code if op.source else None,
        result.encodings if result else (),
        next((tensor for tensor in operands if tensor.is_stored), None),
    )


Label = Callable[[Traits], Hashable]
"""Equal for two ops that may be the same one, and None where it does not apply."""


def identical(op: Traits) -> Hashable:
    return same_line(op), op.encodings


def same_line(op: Traits) -> Hashable:
    return same_call(op), op.code


def same_call(op: Traits) -> Hashable:
    return op.call, op.kind, op.literals, op.shape


def renumbered(op: Traits) -> Hashable:
    return op.unnumbered, op.kind, op.literals, op.shape


def same_scales(op: Traits) -> Hashable:
    """A weight's scales are as good as a fingerprint, whatever its module is now called."""
    summary = op.weight.encodings[0].summary if op.weight and op.weight.encodings else None
    is_telling = summary and summary.scale_min != summary.scale_max
    return (op.family, summary.digest) if summary and is_telling else None


def same_weight(op: Traits) -> Hashable:
    is_named = op.weight and op.weight.role == "parameter"
    return (same_module(op), op.weight.name) if op.weight and is_named else None


def same_module_and_shape(op: Traits) -> Hashable:
    return same_module(op), op.shape


def same_module(op: Traits) -> Hashable:
    return op.call, op.family


def computes_in_module(op: Traits) -> Hashable:
    return same_module(op) if op.computes else None


def same_family(op: Traits) -> Hashable:
    return op.family if op.computes else (op.family, op.shape)


def computes_alike(op: Traits) -> Hashable:
    return op.family if op.computes else None
