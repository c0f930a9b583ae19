"""The dtype and shape of each fx node, repairing metadata that is missing or stale.

Repairs run on meta tensors of our own. The program's fake tensors are never computed with, and its
symbolic sizes never turned into numbers, since either could pin a size in the caller's program.
"""

import contextlib
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from sympy import srepr
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import TensorMetadata

from torchgraphviz.ir.sizes import Size
from torchgraphviz.readers.raw import RawValue, dim_order_of
from torchgraphviz.readers.torch_values import torch_name

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SCALAR_NAMES = {bool: "SymBool", int: "SymInt", float: "SymFloat"}


class _Example(NamedTuple):
    """A tensor's type at the sizes that the program was traced with."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class _UnknownError(Exception):
    """An input of the node has no example."""


class TypeFinder:
    def __init__(self, distrust_metadata: bool) -> None:
        self._distrust = distrust_metadata
        self._found: dict[Node, Any] = {}
        self._computed: dict[str, Any] = {}

    def note(self, node: Node, value: object) -> None:
        """Take a real constant as the node's value."""
        self._found[node] = value

    def copy(self, node: Node, source: Node) -> None:
        self._found[node] = self._found.get(source)

    def value(self, node: Node) -> Any:
        """Something with a dtype and a shape, a scalar, a sequence of these, or None."""
        if node not in self._found:
            recorded = node.meta.get("val", node.meta.get("tensor_meta"))
            if node.op == "call_function" and (self._distrust or recorded is None):
                # Whatever stops a kernel from running on meta tensors, the record stands.
                with contextlib.suppress(Exception):
                    recorded = self._repaired(node, recorded)
            self._found[node] = recorded
        return self._found[node]

    def _repaired(self, node: Node, recorded: Any) -> Any:
        if node.target is operator.getitem:
            whole: Any = self._found[node.all_input_nodes[0]]
            return whole[node.args[1]] if is_sequence(whole) else recorded
        if not isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return recorded
        computed = self._compute(node)
        if computed is None or (recorded is not None and _shapes(recorded) == _shapes(computed)):
            return recorded
        inputs = [self._found[source] for source in node.all_input_nodes]
        if is_sequence(computed) or not any(map(_is_symbolic, inputs)):
            return computed
        # Numbers from the example would pass for fixed sizes.
        keeps_shape = _example(inputs[0]).shape == computed.shape
        return _Example(computed.dtype, inputs[0].shape if keeps_shape else None)  # type: ignore[arg-type]

    def _compute(self, node: Node) -> Any:
        def example(item: Any) -> Any:
            return _example(self._found[item]) if isinstance(item, Node) else item

        def literal(item: Any) -> Any:
            return 0.5 if type(item) is float else example(item)

        def on_meta(item: Any) -> Any:
            item = example(item)
            if isinstance(item, _Example):
                return torch.empty(item.shape, dtype=item.dtype, device="meta")
            return torch.device("meta") if isinstance(item, torch.device) else item

        # Scales differ on every Q and DQ without changing a shape; elsewhere a float may.
        is_conversion = "quantize" in str(node.target)
        given: Any = (node.args, node.kwargs)
        key = f"{node.target}{map_aggregate(given, literal if is_conversion else example)}"
        if key not in self._computed:
            self._computed[key] = None
            with torch.utils._python_dispatch._disable_current_modes(), torch.device("meta"):
                args, kwargs = map_aggregate(given, on_meta)
                self._computed[key] = _example(node.target(*args, **kwargs))  # type: ignore[operator]
        return self._computed[key]


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, _Example | TensorMetadata)


def described(key: str, value: Any) -> RawValue:
    if isinstance(value, torch.Tensor | TensorMetadata | _Example):
        shape = None if value.shape is None else tuple(map(_size, value.shape))
        return RawValue(key, torch_name(value.dtype), shape)
    if isinstance(value, _SYMBOLIC):
        size = _size(value) if isinstance(value, torch.SymInt) else None
        return RawValue(key, type(value).__name__, size=size)
    name = _SCALAR_NAMES.get(type(value))
    return RawValue(key, name, size=value if name == "SymInt" else None)


def dim_order(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    with contextlib.suppress(_UnknownError):
        return dim_order_of(_example(tuple(value.shape)), _example(value.stride()))
    return None


def _size(size: int | torch.SymInt) -> Size:
    return size if isinstance(size, int) else _spelled(size.node.expr)


@lru_cache(maxsize=1024)
def _spelled(expression: Any) -> Size:
    return int(expression) if expression.is_Integer else str(srepr(expression))


def _is_symbolic(value: Any) -> bool:
    return any(isinstance(size, _SYMBOLIC) for size in getattr(value, "shape", (value,)))


def _example(value: Any) -> Any:
    if is_sequence(value):
        return [_example(item) for item in value]
    if isinstance(value, torch.Tensor | TensorMetadata | _Example):
        return _Example(value.dtype, tuple(map(_example, value.shape)))
    value = value.node.hint if isinstance(value, _SYMBOLIC) else value
    if value is None:
        raise _UnknownError
    return value


def _shapes(value: Any) -> object:
    if is_sequence(value):
        return [_shapes(item) for item in value]
    return getattr(_example(value), "shape", None)
