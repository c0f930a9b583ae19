"""Builds an encoding from parameters named as the quantize ops name them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from torchgraphviz.ir.dtypes import Array, full_range
from torchgraphviz.ir.encoding import Encoding, Scheme, frozen_numbers
from torchgraphviz.ir.op import Ref
from torchgraphviz.ir.sizes import Size
from torchgraphviz.quant.program import Program

Shape = tuple[Size, ...] | None
_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16", "int32")


def scale_and_zero_point(given: Mapping[str, Any]) -> tuple[Any, Any]:
    return given.get("scale", given.get("scales")), given.get(
        "zero_point", given.get("zero_points")
    )


def encoding_from(given: Mapping[str, Any], shape: Shape, program: Program) -> Encoding:
    """`shape` is that of the quantized tensor. The keys beyond the ops' own are `is_dynamic`,
    `saw_no_data`, `range_unknown`, `note`, and `unreadable` with the reason."""
    scale, zero_point = scale_and_zero_point(given)
    dtype, qmin, qmax = _range(given, program)
    scheme, axis, block = _granularity(given, shape, program)
    note = given.get("note", "")

    def without_values(scheme: Scheme, note: str) -> Encoding:
        no_data = bool(given.get("saw_no_data"))
        return Encoding(scheme, dtype, qmin, qmax, None, None, axis, block, "", note, no_data)

    if given.get("is_dynamic") or program.varies(scale) or program.varies(zero_point):
        per = {"per-tensor": "tensor", "per-channel": "token or channel"}.get(scheme, "block")
        per = "token" if block and shape and block == (*[1] * (len(shape) - 1), shape[-1]) else per
        return without_values("dynamic", f"computed at run time, per {per}")
    if given.get("saw_no_data"):
        return without_values("unreadable", "the observer saw no data")
    if reason := given.get("unreadable"):
        return without_values("unreadable", reason)
    if type(scale) is float and type(zero_point) is int and scheme == "per-tensor":
        return _literal(dtype, qmin, qmax, scale, zero_point, note)
    scales = program.value(scale)
    zero_points = np.zeros(1, np.int8) if zero_point is None else program.value(zero_point)
    if scales is None or zero_points is None or not scales.size or not zero_points.size:
        return without_values(
            "unreadable", _why_unread(scale if scales is None else zero_point, program)
        )
    if scheme == "per-tensor" and scales.size > 1:
        return without_values("unreadable", f"{scales.size} scales, and no axis that they follow")
    if block is not None:
        scheme, axis, block = _simplest(block, shape, scales)
    stored = program.tensor(scale)
    scale_dtype = (stored and stored.dtype) or "float32"
    numbers = frozen_numbers(scales, zero_points)
    return Encoding(scheme, dtype, qmin, qmax, *numbers, axis, block, scale_dtype, note)


def unreadable(dtype: str | None, reason: str) -> Encoding:
    return Encoding("unreadable", dtype, scale_dtype="", note=reason)


@lru_cache(maxsize=64)
def _literal(
    dtype: str | None, qmin: int | None, qmax: int | None, scale: float, zero_point: int, note: str
) -> Encoding:
    """Cached so that a Q and its DQ share one object, and one summary."""
    numbers = frozen_numbers(np.array([scale]), np.array([zero_point]))
    return Encoding("per-tensor", dtype, qmin, qmax, *numbers, note=note)


def _why_unread(parameter: Any, program: Program) -> str:
    op = program.producer(program.origin(parameter)) if isinstance(parameter, Ref) else None
    if op and "subclass" not in op.kind:
        return f"its parameters are computed by {op.title}"
    return "its parameters have no data, as with meta or fake weights"


def _range(given: Mapping[str, Any], program: Program) -> tuple[str | None, int | None, int | None]:
    # An affine DQ has both dtypes, and its output is the float one.
    dtype = given.get("dtype") or given.get("input_dtype") or given.get("output_dtype")
    defaults = None if given.get("range_unknown") else full_range(dtype)
    ends: list[int | None] = []
    for name, default in zip(("quant_min", "quant_max"), defaults or (None, None), strict=True):
        end = given.get(name)
        if end is not None and type(end) is not int:
            known = program.value(end)
            is_number = known is not None and known.size == 1 and np.isfinite(known).all()
            end, default = int(known.flat[0]) if known is not None and is_number else None, None
        ends.append(default if end is None else end)
    qmin, qmax = ends
    if dtype is None and qmin is not None and qmax is not None:
        fits = (
            d for d in _INTEGER_DTYPES if (r := full_range(d)) and r[0] <= qmin and qmax <= r[1]
        )
        dtype = next(fits, "int64")
    return dtype, qmin, qmax


def _block_side(size: Any, program: Program) -> Size:
    symbolic = program.tensor(size)
    found = symbolic.size if symbolic else size
    return found if isinstance(found, int | str) else "unknown"


def _granularity(
    given: Mapping[str, Any], shape: Shape, program: Program
) -> tuple[Scheme, int | None, Shape]:
    if given.get("block_size"):
        block = tuple(_block_side(size, program) for size in given["block_size"])
        if shape and len(block) <= len(shape):
            block = (1,) * (len(shape) - len(block)) + block
            block = tuple(n if b == -1 else b for b, n in zip(block, shape, strict=True))
        return "per-block", None, block
    if isinstance(axis := given.get("axis"), int):
        return "per-channel", axis + len(shape) if shape and axis < 0 else axis, None
    return "per-tensor", None, None


def _simplest(
    block: tuple[Size, ...], shape: Shape, scales: Array
) -> tuple[Scheme, int | None, Shape]:
    """A block that is the whole tensor, or one whole channel, goes by the simpler name."""
    if shape is not None and len(shape) == len(block):
        split = [axis for axis, size in enumerate(shape) if block[axis] != size]
        if not split and scales.size == 1:
            return "per-tensor", None, None
        if len(split) == 1 and block[split[0]] == 1:
            return "per-channel", split[0], None
    return "per-block", None, block
