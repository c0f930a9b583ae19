"""torchao's tensor subclasses, which report float32 and hold their scales inside."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchgraphviz.ir.dtypes import full_range
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Parameters
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.values import Subclass
from torchgraphviz.quant.evidence import Evidence, first_argument, part_name
from torchgraphviz.quant.facts import Conversion, Fact, Unpacked
from torchgraphviz.quant.parameters import encoding_from, unreadable

# Others pack or permute their data, so that the same field names would mislead.
_PLAIN_LAYOUTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_PLAIN_INNER_LAYOUTS = ("PlainAQTTensorImpl", "QDQTensorImpl")
_STORED_PARTS = ("qdata", "int_data")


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
    extent, stated = stated_range(tensor), dict[str, Any](subclass.attributes)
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
