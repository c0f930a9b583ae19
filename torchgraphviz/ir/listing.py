"""The graph as aligned lines of text."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torchgraphviz.ir.op import Op, id_order
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import encoding_text, printable, shape_text

if TYPE_CHECKING:
    from torchgraphviz.ir.graph import Graph, Scope

COLUMNS = ("id", "op", "inputs", "dtype", "shape", "encoding", "module")
_WIDEST_ALIGNED = 44


def listing(graph: "Graph", ids: Container[str] | None = None) -> list[list[str]]:
    """A header, and the rows of `ids` or of everything. With delegates, it names each op's."""
    ops = [op for op in graph.ops if ids is None or op.id in ids]
    tensors = (tensor for tensor in graph.tensors if ids is None or tensor.id in ids)
    rows = [list(COLUMNS), *listing_rows(ops, tensors)]
    if any(scope.kind == "delegate" for scope in graph.scopes):
        backends = {op.id: backend_of(op, graph) or "(none)" for op in ops if op.is_shown}
        backends["id"] = "backend"
        for row in rows:
            row.insert(-1, backends.get(row[0], ""))
    return rows


def listing_rows(ops: Iterable[Op], tensors: Iterable[Tensor]) -> list[list[str]]:
    """A row of COLUMNS for each op, input and constant, and each further result of an op."""
    listed: Mapping[str, Tensor] = {
        tensor.id: tensor for tensor in tensors if not (tensor.is_folded or tensor.is_unused)
    }
    rows = [
        [tensor.id, tensor.role, tensor.name, *_described(tensor), tensor.module]
        for tensor in listed.values()
        if tensor.role != "activation"
    ]
    for op in ops:
        if not op.is_shown and op.role != "call":
            continue
        inputs = " ".join(operand.tensor for operand in op.operands)
        if op.role == "call":
            inputs = " ".join(str(value) for value in op.arguments.values())
        own = _described(listed[op.id]) if op.id in listed else ["", "", ""]
        rows.append([op.id, op.title, inputs, *own, op.module])
        parts = (listed[id] for id in op.results if id != op.id and id in listed)
        rows += [[part.id, "", "", *_described(part), ""] for part in parts]
    return sorted(rows, key=lambda row: id_order(row[0]))


def backend_of(op: Op, graph: "Graph") -> str | None:
    return (opaque_delegate(op, graph) or graph.scope[op.scope]).backend


def opaque_delegate(op: Op, graph: "Graph") -> "Scope | None":
    """A delegate that cannot be looked into is one op, which stands for this empty scope."""
    if op.family != "delegate":
        return None
    return next((scope for scope in graph.scopes if scope.caller == op.id), None)


def dim_order_text(tensor: Tensor) -> str:
    """Such as `dim order [0, 2, 3, 1]`, or nothing for a contiguous tensor."""
    order = tensor.dim_order or ()
    return "" if list(order) == sorted(order) else f"dim order {shape_text(order)}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Columns padded to a common width, which one very long cell does not get to set."""
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_ALIGNED), default=0)
        for column in zip(*rows, strict=True)
    ]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows)


def _described(tensor: Tensor) -> list[str]:
    shape = shape_text(tensor.shape) if tensor.size is None else str(tensor.size)
    shape = f"{shape} {dim_order_text(tensor)}".strip()
    return [tensor.dtype or "", shape, "; ".join(map(encoding_text, tensor.encodings))]
