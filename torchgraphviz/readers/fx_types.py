"""The dtype and shape of each fx node, repairing metadata that is missing or stale.

Repairs run on meta tensors of our own. The program's fake tensors are never computed with, and its
symbolic sizes never turned into numbers, since either could pin a size in the caller's program.
"""

import contextlib
import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from sympy import srepr
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import TensorMetadata

from torchgraphviz.ir import Array, Size, Values
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.sizes import symbols_in
from torchgraphviz.ir.tensor import Subclass
from torchgraphviz.readers.raw import RawValue, dim_order_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SCALAR_NAMES = {bool: "SymBool", int: "SymInt", float: "SymFloat"}
_Bounds = dict[str, tuple[int | None, int | None]]
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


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


def raw_value(key: str, value: Any) -> RawValue:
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


def symbol_facts(graph: Any, constraints: Mapping[Any, Any]) -> tuple[_Bounds, dict[str, str]]:
    ranges = {}
    names: dict[str, str] = {}
    if environment := _shape_environment(graph):
        ranges = dict(environment.var_to_range)
        given_names = getattr(environment, "source_name_to_debug_name", {})
        for symbol, sources in environment.var_to_sources.items():
            for source in sources:
                source_name = source.name() if callable(source.name) else source.name
                given = given_names.get(source_name, "")
                if given.isidentifier():
                    names.setdefault(str(symbol), given)
        for node in graph.find_nodes(op="placeholder"):
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if not isinstance(size, torch.SymInt):
                    continue
                # The root of a derived size such as `2*half` is named nowhere else.
                given = symbols_in(given_names.get(f"L['{node.name}'].size()[{axis}]", 0))
                if len(given) == 1:
                    for symbol in size.node.expr.free_symbols:
                        names.setdefault(str(symbol), given[0])
    bounds = {
        str(symbol): (_finite(extent.lower), _finite(extent.upper))
        for symbol, extent in {**ranges, **constraints}.items()
    }
    return bounds, names


def _shape_environment(graph: Any) -> Any:
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if mode := getattr(value, "fake_mode", None):
            return mode.shape_env
    return None


def _finite(bound: Any) -> int | None:
    return int(bound) if getattr(bound, "is_Integer", False) and abs(bound) < 2**62 else None


def torch_name(value: object) -> str:
    """A dtype, layout or memory format without the prefix."""
    return str(value).removeprefix("torch.")


def values_of(tensor: torch.Tensor) -> Values:
    if isinstance(tensor, FakeTensor) or not hasattr(tensor, "__tensor_flatten__"):
        return Values(lambda: array_of(tensor))
    parts = {name: values_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]}
    return Values(subclass=Subclass(type(tensor).__name__, parts, _attributes(tensor)))


def array_of(tensor: torch.Tensor) -> Array | None:
    """A read-only view of the tensor's memory, or None if it has no plain data."""
    dtype = numpy_dtype(torch_name(tensor.dtype))
    has_no_data = tensor.is_meta or isinstance(tensor, FakeTensor)
    if dtype is None or has_no_data or tensor.layout != torch.strided:
        return None
    # A pass may call us under a fake or tracing mode, which must not see these calls.
    with _without_modes():
        plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        if plain.is_floating_point() and dtype.itemsize in _SAME_WIDTH:
            plain = plain.view(_SAME_WIDTH[dtype.itemsize])
        try:
            # `numpy()` would pin the caller's storage, which an observer still has to resize.
            array: Array = np.from_dlpack(plain).view(dtype)
        except (RuntimeError, BufferError):  # a subclass that keeps its data to itself
            return None
    array.flags.writeable = False
    return array


def _without_modes() -> contextlib.AbstractContextManager[object]:
    """Suspending them takes longer than all else in `array_of`, and there seldom are any."""
    if torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return torch.utils._python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def _attributes(tensor: Any) -> Mapping[str, object]:
    found: dict[str, object] = {}
    if isinstance(block := getattr(tensor, "block_size", None), list | tuple):
        found["block_size"] = tuple(block)
    if isinstance(scale := getattr(tensor, "scale", None), torch.Tensor):
        found["scale_dtype"] = torch_name(scale.dtype)
    found["reduce_range"] = getattr(tensor, "reduce_range", False)
    if hasattr(tensor, "target_dtype"):
        found["target_dtype"] = torch_name(tensor.target_dtype)
    for name in ("qdata", "int_data"):
        if hasattr(tensor, name):
            found["dtype"] = torch_name(getattr(tensor, name).dtype)
    for name in ("quant_min", "quant_max"):
        if isinstance(limit := getattr(tensor, name, None), int):
            found[name] = limit
    found["float_offset"] = str(getattr(tensor, "zero_point_domain", "")).endswith("FLOAT")
    return found
