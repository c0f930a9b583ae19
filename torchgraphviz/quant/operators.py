"""Ops that take scales as arguments: Q, DQ, fake quantize, and kernels with these built in."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np

from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.sizes import element_count, substitute
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.values import Values
from torchgraphviz.quant.parameters import encoding_from, scale_and_zero_point
from torchgraphviz.quant.program import Conversion, Fact, Holding, Program, first_argument, ids_in

_LIBRARY = r"(quantized_decomposed|torchao|cortex_m|cadence|pt2e_quant)\."
_QUANTIZE = re.compile(_LIBRARY + r"_?(de)?quantize_(per_(tensor|channel|token)|affine)")
_FAKE = re.compile(rf"fake_quantize_|fused_moving_avg_obs_f|{_LIBRARY}fake_quant_per_channel")
_EMBEDDING_BITS = {"embedding_byte": 8, "embedding_4bit": 4, "embedding_2bit": 2}


@cache
def _direction(kind: str) -> Literal["quantize", "dequantize", "fake"] | None:
    if found := _QUANTIZE.match(kind):
        return "dequantize" if found[2] else "quantize"
    return "fake" if _FAKE.match(kind) else None


def conversion(op: Op, program: Program) -> Iterator[Fact]:
    direction = _direction(op.kind)
    source = program.tensor(first_argument(op)) if direction else None
    if not (direction and source and op.results):
        return
    given: dict[str, Any] = dict(op.arguments)
    if direction == "dequantize":
        given["dtype"] = given.get("dtype") or given.get("input_dtype") or source.dtype
    elif "float8_dtype" in given:
        given["dtype"] = given["float8_dtype"]
    scale = program.tensor(scale_and_zero_point(given)[0])
    if "per_token" in op.kind:
        given["block_size"] = (-1,)
    elif "per_channel_group" in op.kind or (
        "float8" in op.kind and scale and element_count(scale.shape) != 1
    ):
        given["block_size"] = _block_from_counts(source, scale)
    elif "running_min" in given:
        given["axis"] = given.get("ch_axis") if given.get("per_row_fake_quant") else None
        # The op updates these as it trains; their present values are what conversion would take.
        stored = {name: program.value(given.get(name)) for name in ("scale", "zero_point")}
        given |= {name: value for name, value in stored.items() if value is not None}
        lowest = program.value(given["running_min"])
        given["saw_no_data"] = lowest is not None and bool((lowest == np.inf).all())
    if given.get("zero_point_domain") == "FLOAT" or "tinygemm" in op.kind:
        given["unreadable"] = "its zero points are added after scaling, which is not read"
    encoding = encoding_from(given, source.shape, program)
    parameters = map(program.origin, scale_and_zero_point(given))
    unread = () if encoding.is_static else ids_in(*parameters)
    yield Conversion(direction, source.id, op.results[0], encoding, unread)


def fused_kernel(op: Op, program: Program) -> Iterator[Fact]:
    """ExecuTorch's quantized embeddings, additions and mixed-precision products."""
    namespace, _, name = op.kind.partition(".")
    if namespace != "quantized_decomposed":
        return
    if name in _EMBEDDING_BITS or name.startswith("mixed_"):
        yield from _kernel_weight(op, name, program)
    elif name in ("add", "add_relu"):
        tensors = {"a": first_argument(op), "b": op.arguments.get("b", op.arguments.get("qb"))}
        ids = {prefix: ids_in(value) for prefix, value in tensors.items()} | {"out": op.results}
        for prefix, found in ids.items():
            for tensor in (program.tensors[id] for id in found):
                encoding = encoding_from(_prefixed(op, prefix, tensor), tensor.shape, program)
                yield Holding(tensor.id, encoding, None if prefix == "out" else op.name)


def _kernel_weight(op: Op, name: str, program: Program) -> Iterator[Fact]:
    weight = program.tensor(op.arguments.get("weight"))
    scale = program.tensor(op.arguments.get("weight_scales"))
    if weight is None or scale is None:
        return
    if (bits := _EMBEDDING_BITS.get(name, 8)) < 8:
        weight = program.tensors[weight.id] = _unpacked(program.graph.tensor[weight.id], bits)
    program.aliases[weight.id] = scale.name
    given = _prefixed(op, "weight", weight)
    if name == "mixed_mm" or len(scale.shape or ()) < 2:
        given["axis"] = 0
    else:
        given["block_size"] = _block_from_counts(weight, scale)
    encoding = encoding_from(given, weight.shape, program)
    yield Holding(weight.id, encoding, op.name, ("weight_scales", "weight_zero_points"))


def _prefixed(op: Op, prefix: str, tensor: Tensor) -> dict[str, Any]:
    names = {name: name.removeprefix(f"{prefix}_") for name in op.arguments}
    given = {short: op.arguments[name] for name, short in names.items() if short != name}
    return {"dtype": tensor.dtype, **given}


def _block_from_counts(tensor: Tensor, scale: Tensor | None) -> tuple[int | str, ...]:
    """The block that gives the tensor as many scales along each axis as there are."""
    sizes, counts = tensor.shape or (), (scale.shape if scale else None) or ()
    if len(sizes) == 2 and len(counts) == 1 and isinstance(sizes[0], int) and sizes[0]:
        counts = (sizes[0], substitute(f"({counts[0]})//{sizes[0]}", {}))
    if len(sizes) != len(counts) or 0 in counts:
        return ("unknown",) * max(len(sizes), 1)
    return tuple(
        1 if size == count else size if count == 1 else substitute(f"CeilDiv({size}, {count})", {})
        for size, count in zip(sizes, counts, strict=True)
    )


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The logical tensor. A byte fills from the top with four bits, from the bottom with two."""
    shifts = np.array([4, 0] if bits == 4 else [0, 2, 4, 6], np.uint8)

    def load() -> Array | None:
        stored = packed.values.load() if packed.values else None
        if stored is None:
            return None
        unsigned = (stored.view(np.uint8)[..., None] >> shifts) & (2**bits - 1)
        signed: Array = unsigned.view(np.int8) - 2 ** (bits - 1)
        return signed.reshape(*stored.shape[:-1], -1)

    columns = packed.shape[-1] if packed.shape else None
    shape = packed.shape and (*packed.shape[:-1], substitute(f"{len(shifts)}*({columns})", {}))
    return replace(packed, dtype=f"int{bits}", shape=shape, values=Values(load))
