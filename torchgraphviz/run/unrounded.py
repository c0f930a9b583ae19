"""Computes the ops of a graph with torch, from what the graph says of them, and rounds nothing.

This needs no program, so it serves for the ops of a file too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgraphviz import ir
from torchgraphviz.compare.arguments import PLACEMENT, in_aten_terms
from torchgraphviz.compare.steps import grouped
from torchgraphviz.compare.views import CannotFollow, Views
from torchgraphviz.dialects.rows import ANY_VALUE
from torchgraphviz.ir import Op, Operand, Ref

CANNOT_COMPUTE = (AttributeError, CannotFollow, LookupError, RuntimeError, TypeError, ValueError)
"""An op is unknown to torch, takes other arguments there, or reads what has no value here."""
_MOST_VALUES = 1 << 24


def is_elementwise(op: Op) -> bool:
    # torch has forgotten to tag hardswish.
    return op.family == "hardswish" or has_tag(op, torch.Tag.pointwise)


def has_tag(op: Op, tag: torch.Tag) -> bool:
    packet = getattr(torch.ops.aten, op.family if op.spec.is_kernel else op.kind, None)
    return packet is not None and any(tag in getattr(packet, o).tags for o in packet.overloads())


def applied(op: Op, read: Callable[[Operand], Tensor]) -> Any:
    """What the op gives. `read` gives the value of each operand."""
    op = in_aten_terms(op)
    given: dict[str, Any] = {
        name: value
        for name, value in op.arguments.items()
        if value != ANY_VALUE and not PLACEMENT.fullmatch(name)
    }
    if op.spec.is_kernel:
        return _kernel(op, [read(operand) for operand in op.operands], given)
    if op.family == "cast":
        return read(op.operands[0])
    namespace, name = op.target.split(".")[:2]
    if namespace != "aten" or op.family == "random":
        raise CannotFollow
    operands = grouped((operand.name, operand) for operand in op.operands)

    def filled(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [filled(name, item) for item in value]
        return read(operands[name].pop(0)).clone() if isinstance(value, Ref) else value

    return getattr(torch.ops.aten, name)(**{name: filled(name, x) for name, x in given.items()})


def _kernel(op: Op, tensors: list[Tensor], given: dict[str, Any]) -> Any:
    bounds = given.pop("min", -torch.inf), given.pop("max", torch.inf)
    settings = {name: value for name, value in given.items() if not isinstance(value, Ref)}
    if op.family == "clamp":
        return tensors[0].clamp(*bounds)
    if op.family == "concat":
        return torch.cat(tensors, **settings)
    if is_elementwise(op) or op.family in ("matmul", "softmax"):
        return getattr(torch.ops.aten, op.family)(*tensors, **settings).clamp(*bounds)
    raise CannotFollow


class Computation:
    """Works back from an operand to the tensors for which `start` has a value."""

    def __init__(self, views: Views, start: Callable[[Operand], Tensor | None]) -> None:
        self._views, self._start = views, start
        self._values: dict[str, Tensor] = {}
        self.ops: list[Op] = []
        """Those that were computed."""

    def read(self, operand: Operand) -> Tensor:
        trail = self._views.trail(operand)
        source = trail.source
        if source.id in self._views.overwritten or source.role == "state":
            raise CannotFollow
        if source.id not in self._values:
            if np.prod(self._views.shape(source)) > _MOST_VALUES:
                raise CannotFollow
            if (value := self._start(operand)) is not None:
                self._values[source.id] = value
            elif source.is_stored and not source.encodings:
                self._values[source.id] = torch.tensor(source.load())
            else:
                self._compute(self._views.graph.op[source.op_id])
        viewed = self._views.followed(self._values[source.id].numpy(), trail)
        return torch.tensor(viewed.copy()).to(_dtype_of(trail.end))

    def _compute(self, op: Op) -> None:
        results = applied(op, self.read)
        results = results if isinstance(results, list | tuple) else [results]
        for id, value in zip(op.results, results, strict=True):
            self._values[id] = value.to(_dtype_of(self._views.graph.tensor[id]))
        self.ops.append(op)


def _dtype_of(tensor: ir.Tensor) -> torch.dtype:
    if tensor.dtype in ("float16", "bfloat16"):
        raise CannotFollow  # Each side rounds its constants in its own way.
    dtype: torch.dtype = torch.float32 if tensor.encodings else getattr(torch, str(tensor.dtype))
    return dtype
