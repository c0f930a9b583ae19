"""Builds an encoding from what a program says about it, or from what a torchao subclass holds."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from torchgraphviz.ir import Array, Encoding, Ref, Size, Tensor
from torchgraphviz.ir.dtypes import full_range
from torchgraphviz.ir.encoding import Scheme, frozen_numbers
from torchgraphviz.ir.families import REARRANGING
from torchgraphviz.ir.flow import same_axis
from torchgraphviz.ir.op import Parameters
from torchgraphviz.ir.tensor import Subclass
from torchgraphviz.quant.constants import value_of
from torchgraphviz.quant.evidence import (
    Conversion,
    Evidence,
    Fact,
    Unpacked,
    first_argument,
    part_name,
)

Shape = tuple[Size, ...] | None
_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16", "int32")
# Others pack or permute their data, so that the same field names would mislead.
_PLAIN_LAYOUTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_PLAIN_INNER_LAYOUTS = ("PlainAQTTensorImpl", "QDQTensorImpl")
_STORED_PARTS = ("qdata", "int_data")


def encoding_from(given: Parameters, shape: Shape, evidence: Evidence) -> Encoding:
    """`shape` is that of the quantized tensor."""
    scale, zero_point = given.scale, given.zero_point
    form = _form(given, shape, evidence)
    if given.is_dynamic or evidence.varies(scale) or evidence.varies(zero_point):
        per = {"per-tensor": "tensor", "per-channel": "token or channel"}.get(form.scheme, "block")
        if shape and form.block == (*[1] * (len(shape) - 1), shape[-1]):
            per = "token"
        return replace(form, scheme="dynamic", note=f"computed at run time, per {per}")
    if given.saw_no_data or given.unreadable:
        reason = "the observer saw no data" if given.saw_no_data else given.unreadable
        return replace(form, scheme="unreadable", note=reason, saw_no_data=given.saw_no_data)
    if type(scale) is float and type(zero_point) is int and form.scheme == "per-tensor":
        return _literal(form, form.note, scale, zero_point)
    scales = value_of(scale, evidence)
    zero_points = np.zeros(1, np.int8) if zero_point is None else value_of(zero_point, evidence)
    if scales is None or zero_points is None or not scales.size or not zero_points.size:
        reason = why_unread(scale if scales is None else zero_point, evidence)
        return replace(form, scheme="unreadable", note=reason)
    if form.scheme == "per-tensor" and scales.size > 1:
        reason = f"{scales.size} scales, and no axis that they follow"
        return replace(form, scheme="unreadable", note=reason)
    stored = evidence.tensor(scale)
    flat_scales, flat_zero_points = frozen_numbers(scales, zero_points)
    return replace(
        _simplest(form, shape, scales),
        scales=flat_scales,
        zero_points=flat_zero_points,
        scale_dtype=given.scale_dtype or (stored and stored.dtype) or "float32",
    )


def unreadable(dtype: str | None, reason: str) -> Encoding:
    return Encoding("unreadable", dtype, scale_dtype="", note=reason)


def why_unread(parameter: object, evidence: Evidence) -> str:
    op = evidence.producer(evidence.origin(parameter)) if isinstance(parameter, Ref) else None
    if op and op.family != "unpack":
        return f"its parameters are computed by {op.title}"
    return "its parameters have no data, as with meta or fake weights, or a bare graph_module"


def as_stored(encoding: Encoding, id: str, evidence: Evidence) -> Encoding:
    """An encoding that is stated for a view of a weight, in terms of the weight's own axes."""
    source, views = evidence.strip(Ref(id), REARRANGING)
    weight = evidence.tensor(source)
    if not (weight and weight.is_stored) or weight.id in evidence.mutated:
        return encoding
    if encoding.axis is not None or encoding.block:
        for op in reversed(views):
            before, after = (
                evidence.tensor(argument) for argument in (first_argument(op), Ref(op.results[0]))
            )
            if op.family in ("copy", "cast") or not (before and after):
                continue
            start, end = after.shape or (), before.shape or ()
            axis = None if encoding.axis is None else same_axis(encoding.axis, op, start, end, True)
            if axis is None:
                return unreadable(
                    encoding.dtype, f"its scales cannot be followed through {op.title}"
                )
            encoding = replace(encoding, axis=axis)
    return encoding


@lru_cache(maxsize=64)
def _literal(form: Encoding, note: str, scale: float, zero_point: int) -> Encoding:
    """Cached so that a Q and its DQ share one object, and one summary."""
    scales, zero_points = frozen_numbers(np.array([scale]), np.array([zero_point]))
    return replace(form, scales=scales, zero_points=zero_points, scale_dtype="float32", note=note)


def _form(given: Parameters, shape: Shape, evidence: Evidence) -> Encoding:
    """All of the encoding but its numbers."""
    lowest, highest = (None if given.range_unknown else full_range(given.dtype)) or (None, None)
    qmin = lowest if given.quant_min is None else _whole(given.quant_min, evidence)
    qmax = highest if given.quant_max is None else _whole(given.quant_max, evidence)
    dtype = given.dtype
    axis = given.axis
    block = None
    if dtype is None and qmin is not None and qmax is not None:
        ranges = ((name, full_range(name) or (0, 0)) for name in _INTEGER_DTYPES)
        dtype = next((name for name, (low, high) in ranges if low <= qmin <= qmax <= high), "int64")
    if given.block_size:
        axis = None
        block = tuple(_block_side(size, evidence) for size in given.block_size)
        if shape and len(block) <= len(shape):
            block = (1,) * (len(shape) - len(block)) + block
            block = tuple(n if b == -1 else b for b, n in zip(block, shape, strict=True))
    elif axis is not None and axis < 0 and shape:
        axis += len(shape)
    scheme: Scheme = "per-tensor"
    if block:
        scheme = "per-block"
    elif axis is not None:
        scheme = "per-channel"
    return Encoding(
        scheme=scheme,
        dtype=dtype,
        qmin=qmin,
        qmax=qmax,
        axis=axis,
        block=block,
        scale_dtype="",
        note=given.note,
        is_off=given.is_off,
    )


def _whole(argument: object, evidence: Evidence) -> int | None:
    if type(argument) is int:
        return argument
    known = value_of(argument, evidence)
    is_number = known is not None and known.size == 1 and np.isfinite(known).all()
    return int(known.flat[0]) if known is not None and is_number else None


def _block_side(size: object, evidence: Evidence) -> Size:
    symbolic = evidence.tensor(size)
    found = symbolic.size if symbolic else size
    return found if isinstance(found, int | str) else "unknown"


def _simplest(form: Encoding, shape: Shape, scales: Array) -> Encoding:
    """A block that is the whole tensor, or one whole channel, goes by the simpler name."""
    if form.block is not None and shape is not None and len(shape) == len(form.block):
        split = [axis for axis, size in enumerate(shape) if form.block[axis] != size]
        if not split and scales.size == 1:
            return replace(form, scheme="per-tensor", block=None)
        if len(split) == 1 and form.block[split[0]] == 1:
            return replace(form, scheme="per-channel", axis=split[0], block=None)
    return form


def subclasses(evidence: Evidence) -> Iterator[Fact]:
    """The stored numbers inside a parameter stand for the parameter."""
    for op in evidence.graph.ops:
        if op.family == "unpack" and part_name(op) in _STORED_PARTS and op.results:
            data = evidence.graph.tensor[op.results[0]]
            whole = whole_of(data, evidence)
            if whole is not data and whole.shape == data.shape:
                yield Unpacked(replace(whole, dtype=data.dtype))
                yield Conversion("same", whole.id, data.id)


def whole_of(part: Tensor, evidence: Evidence) -> Tensor:
    """The parameter that a tensor was unpacked from, or the tensor itself."""
    op = evidence.graph.producer(part.id)
    outer = evidence.tensor(first_argument(op)) if op and op.family == "unpack" else None
    return whole_of(outer, evidence) if outer else part


def _plain(tensor: Tensor) -> Subclass | None:
    """The subclass, if we know its layout. Older torchao nests up to three, which become one."""
    subclass = tensor.values.subclass if tensor.values else None
    if subclass and subclass.name == "LinearActivationQuantizedTensor":
        subclass = subclass.parts["original_weight_tensor"].subclass
    if subclass is None or subclass.name != "AffineQuantizedTensor":
        return subclass if subclass and subclass.name in _PLAIN_LAYOUTS else None
    inner = subclass.parts["tensor_impl"].subclass
    if not inner or inner.name not in _PLAIN_INNER_LAYOUTS or subclass.attributes["float_offset"]:
        return None
    parts = {**inner.parts, "qdata": inner.parts["int_data"]}
    return Subclass(subclass.name, parts, {**inner.attributes, **subclass.attributes})


def stated_range(tensor: Tensor) -> tuple[int, int] | None:
    if (subclass := _plain(tensor)) is None:
        return None
    stated = dict[str, Any](subclass.attributes)
    if "quant_min" in stated and "quant_max" in stated:
        return stated["quant_min"], stated["quant_max"]
    extent = full_range(str(stated.get("target_dtype") or stated.get("dtype")))
    return (extent[0] // 2, extent[1] // 2) if extent and stated.get("reduce_range") else extent


def stated_encoding(tensor: Tensor, evidence: Evidence) -> Encoding | None:
    """The encoding that a subclass holds, for one whose use in the graph did not reveal it."""
    subclass = _plain(tensor) or (tensor.values.subclass if tensor.values else None)
    if subclass is None:
        return None
    extent = stated_range(tensor)
    stated = dict[str, Any](subclass.attributes)
    parts = {n: part.load() for n, part in subclass.parts.items() if n in ("scale", "zero_point")}
    if extent is None or "scale" not in parts or any(part is None for part in parts.values()):
        return unreadable(None, f"the scales inside this {subclass.name} cannot be read")
    given = Parameters(
        scale=parts["scale"],
        zero_point=parts.get("zero_point"),
        dtype=stated["dtype"],
        quant_min=extent[0],
        quant_max=extent[1],
        block_size=stated.get("block_size"),
        scale_dtype=stated.get("scale_dtype"),
    )
    return encoding_from(given, tensor.shape, evidence)


def with_stored_values(tensor: Tensor) -> Tensor:
    """The tensor with the dtype and values of its `qdata`."""
    subclass = _plain(tensor)
    if subclass is None or stated_range(tensor) is None:
        return tensor
    return replace(tensor, dtype=str(subclass.attributes["dtype"]), values=subclass.parts["qdata"])
