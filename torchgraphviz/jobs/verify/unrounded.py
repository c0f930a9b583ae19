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

_MOST_VALUES = 1 << 24


def is_elementwise(op: Op) -> bool:
    # torch has forgotten to tag hardswish.
    return op.family == "hardswish" or has_tag(op, torch.Tag.pointwise)


def has_tag(op: Op, tag: torch.Tag) -> bool:
    packet = getattr(torch.ops.aten, op.family if op.spec.is_kernel else op.kind, None)
    return packet is not None and any(tag in getattr(packet, o).tags for o in packet.overloads())


def applied(op: Op, read: Callable[[Operand], Tensor]) -> Any:
    """What the op gives. `read` gives the value of each operand. Raises `CannotFollow`."""
    op = in_aten_terms(op)
    if op.family == "cast" and not op.spec.is_kernel:
        return read(op.operands[0])
    if op.family == "random" or not (op.spec.is_kernel or op.target.startswith("aten.")):
        raise CannotFollow
    given: dict[str, Any] = {
        name: value
        for name, value in op.arguments.items()
        if value != ANY_VALUE and not PLACEMENT.fullmatch(name)
    }
    tensors = [read(operand) for operand in op.operands]
    try:
        return _kernel(op, tensors, given) if op.spec.is_kernel else _aten(op, tensors, given)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        # The op is unknown to torch, takes other arguments there, or refuses these values.
        raise CannotFollow from error


def _aten(op: Op, tensors: list[Tensor], given: dict[str, Any]) -> Any:
    by_name = grouped(zip((operand.name for operand in op.operands), tensors, strict=True))

    def filled(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [filled(name, item) for item in value]
        return by_name[name].pop(0).clone() if isinstance(value, Ref) else value

    function = getattr(torch.ops.aten, op.target.split(".")[1])
    return function(**{name: filled(name, value) for name, value in given.items()})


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
            elif maker := self._views.graph.producer(source.id):
                self._compute(maker)
            else:
                self._values[source.id] = _stored(source)
        viewed = self._views.followed(self._values[source.id].numpy(), trail)
        return torch.tensor(viewed.copy()).to(_dtype_of(trail.end))

    def _compute(self, op: Op) -> None:
        results = applied(op, self.read)
        results = results if isinstance(results, list | tuple) else [results]
        if len(results) != len(op.results) or not all(isinstance(x, Tensor) for x in results):
            raise CannotFollow
        for id, value in zip(op.results, results, strict=True):
            self._values[id] = value.to(_dtype_of(self._views.graph.tensor[id]))
        self.ops.append(op)


def _stored(tensor: ir.Tensor) -> Tensor:
    dtype = _dtype_of(tensor)
    values = tensor.load()
    if values is None or tensor.encodings:
        raise CannotFollow
    return torch.tensor(values, dtype=dtype)


def _dtype_of(tensor: ir.Tensor) -> torch.dtype:
    if tensor.dtype in ("float16", "bfloat16"):
        raise CannotFollow  # Each side rounds its constants in its own way.
    dtype = torch.float32 if tensor.encodings else getattr(torch, str(tensor.dtype), None)
    if not isinstance(dtype, torch.dtype):
        raise CannotFollow
    return dtype
