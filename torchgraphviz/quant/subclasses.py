"""torchao's tensor subclasses, which report float32 and hold their scales inside."""

from collections.abc import Iterator
from dataclasses import replace

from torchgraphviz.ir.dtypes import full_range
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.parameters import encoding_from, unreadable
from torchgraphviz.quant.program import UNPACK, Conversion, Fact, Program, first_argument

# Others pack or permute their data, so that the same field names would mislead.
_PLAIN_LAYOUTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")


def unpacking(op: Op, program: Program) -> Iterator[Fact]:
    """The `qdata` of a parameter stands for the parameter."""
    if op.kind != UNPACK or "qdata" not in op.arguments.values() or not op.results:
        return
    whole, data = program.tensor(first_argument(op)), program.tensors[op.results[0]]
    if whole and whole.shape == data.shape:
        program.tensors[whole.id] = replace(whole, dtype=data.dtype)
        yield Conversion("same", whole.id, data.id)


def whole_of(part: Tensor, program: Program) -> Tensor:
    """The parameter that a tensor was unpacked from, or the tensor itself."""
    op = program.graph.producer(part.id)
    return (op and op.kind == UNPACK and program.tensor(first_argument(op))) or part


def stated_range(tensor: Tensor) -> tuple[int, int] | None:
    subclass = tensor.values.subclass if tensor.values else None
    if subclass is None or subclass.name not in _PLAIN_LAYOUTS:
        return None
    return full_range(
        str(subclass.attributes.get("target_dtype") or subclass.attributes.get("dtype"))
    )


def stated_encoding(tensor: Tensor, program: Program) -> Encoding | None:
    """The encoding that a subclass holds, for one whose use in the graph did not reveal it."""
    subclass = tensor.values.subclass if tensor.values else None
    if subclass is None:
        return None
    extent = stated_range(tensor)
    fields = {
        name: subclass.parts[name].load()
        for name in ("scale", "zero_point")
        if name in subclass.parts
    }
    if extent is None or "scale" not in fields or any(part is None for part in fields.values()):
        return unreadable(None, f"the scales inside this {subclass.name} cannot be read")
    given = {**subclass.attributes, **fields, "quant_min": extent[0], "quant_max": extent[1]}
    return encoding_from(given, tensor.shape, program)


def as_stored(tensor: Tensor) -> Tensor:
    """The tensor with the dtype and values of its `qdata`."""
    subclass = tensor.values.subclass if tensor.values else None
    if subclass is None or stated_range(tensor) is None:
        return tensor
    return replace(tensor, dtype=str(subclass.attributes["dtype"]), values=subclass.parts["qdata"])
