"""Live tensors as lazily read values, without copying them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from torchgraphviz.ir.dtypes import Array, numpy_dtype
from torchgraphviz.ir.values import Subclass, Values

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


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
    with torch.utils._python_dispatch._disable_current_modes():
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
