"""Encodings that are stated outright: in the arguments of a Q, DQ or kernel, or in a note."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from torchgraphviz.ir import Array, Op, Size, Tensor, Values, element_count, is_real
from torchgraphviz.ir.dtypes import storage_bits
from torchgraphviz.ir.families import CONVERSIONS, RESULT, Packing, ScaleArguments, axes_of
from torchgraphviz.ir.op import Annotation, Parameters
from torchgraphviz.ir.sizes import substitute
from torchgraphviz.quant.constants import value_of
from torchgraphviz.quant.evidence import (
    Conversion,
    Evidence,
    Fact,
    Stated,
    Unpacked,
    first_argument,
    ids_in,
)
from torchgraphviz.quant.names import is_generated
from torchgraphviz.quant.parameters import as_stored, encoding_from, unreadable


def operators(evidence: Evidence) -> Iterator[Fact]:
    for op in evidence.graph.ops:
        if not op.results:
            continue
        for place in op.spec.scales:
            if op.family in CONVERSIONS:
                yield from _conversion(op, place, evidence)
            else:
                yield from _kernel(op, place, evidence)


def _conversion(op: Op, place: ScaleArguments, evidence: Evidence) -> Iterator[Fact]:
    if (source := evidence.tensor(first_argument(op))) is None:
        return
    arguments: Any = op.arguments
    stored = {"dequantize": source, "quantize": evidence.graph.tensor[op.results[0]]}.get(op.family)
    named = "input_dtype" if op.family == "dequantize" else "output_dtype"
    dtype = arguments.get("dtype") or arguments.get(named) or (stored.dtype if stored else None)
    given = replace(_parameters(op, place, source, evidence), dtype=dtype)
    if "running_min" in arguments:
        given = _while_training(given, op, evidence)
    switch = arguments.get("fake_quant_on", arguments.get("fake_quant_enabled"))
    if (is_on := value_of(switch, evidence)) is not None and not is_on.any():
        given = replace(given, is_off=True)
    if arguments.get("zero_point_domain") == "FLOAT":
        given = replace(given, unreadable="its zero points are added after scaling")
    encoding = encoding_from(given, source.shape, evidence)
    parameters = (evidence.origin(arguments.get(name)) for name in (place.scale, place.zero_point))
    unread = () if encoding.is_static else ids_in(*parameters)
    direction: Any = op.family
    yield Conversion(direction, source.id, op.results[0], encoding, unread)


def _while_training(given: Parameters, op: Op, evidence: Evidence) -> Parameters:
    """The op updates its scales as it trains. Conversion would take their present values."""
    arguments: Any = op.arguments
    scale, zero_point = (
        value_of(argument, evidence) for argument in (given.scale, given.zero_point)
    )
    lowest = value_of(arguments["running_min"], evidence)
    return replace(
        given,
        scale=given.scale if scale is None else scale,
        zero_point=given.zero_point if zero_point is None else zero_point,
        axis=arguments.get("ch_axis") if arguments.get("per_row_fake_quant") else None,
        saw_no_data=lowest is not None and bool((lowest == np.inf).all()),
    )


def _kernel(op: Op, place: ScaleArguments, evidence: Evidence) -> Iterator[Fact]:
    is_result = place.tensor == RESULT
    ids = op.results[:1] if is_result else ids_in(op.arguments.get(place.tensor))
    if not ids or op.arguments.get(place.scale) is None:
        return
    tensor = evidence.graph.tensor[ids[0]]
    scale = evidence.tensor(op.arguments[place.scale])
    if is_real(tensor.dtype) and place.per != "token":
        return  # The kernel was given floats here, and ignores the scale.
    if tensor.is_stored:
        tensor = _unpacked(tensor, place.packing, op, evidence) if place.packing else tensor
        # Constant folding renames a packed weight, but not the scales beside it.
        if scale and is_generated(tensor.name) and ".parametrizations." in f".{scale.name}":
            tensor = replace(tensor, name=scale.name)
        yield Unpacked(tensor)
    given = _parameters(op, place, tensor, evidence)
    dtype = "int8" if place.per == "token" else tensor.dtype
    encoding = encoding_from(replace(given, dtype=dtype), tensor.shape, evidence)
    if place.packing and not tensor.is_stored:
        encoding = unreadable(place.packing.dtype, "it is packed while the program runs")
    yield Stated(
        tensor.id, as_stored(encoding, tensor.id, evidence), None if is_result else op.name
    )


def _parameters(op: Op, place: ScaleArguments, tensor: Tensor, evidence: Evidence) -> Parameters:
    arguments: Any = op.arguments
    given = Parameters(
        scale=arguments.get(place.scale),
        zero_point=arguments.get(place.zero_point),
        quant_min=arguments.get(place.quant_min),
        quant_max=arguments.get(place.quant_max),
    )
    if place.per == "tensor":
        return given
    if place.per == "token":
        return replace(given, block_size=(-1,))
    if place.per == "channel" and "axis" in arguments:
        return replace(given, axis=arguments["axis"])
    if "block_size" in arguments:
        return replace(given, block_size=arguments["block_size"])
    shape = tensor.shape or ()
    scale = evidence.tensor(given.scale)
    counts = (scale.shape if scale else None) or ()
    layout = "O" if place.tensor == "bias" else op.spec.weight_layout or ""
    axis = next(iter(axes_of("O", layout, len(shape))), None)
    numbers = value_of(given.scale, evidence) if place.arrange else None
    if scale and place.arrange and numbers is not None and axis is not None:
        scales, zero_points = place.arrange(numbers, int(shape[axis]))
        given = replace(given, scale=scales, zero_point=zero_points, scale_dtype=scale.dtype)
        counts = scales.shape
    if isinstance(group := arguments.get("group_size", arguments.get("qGroupSize")), int):
        return replace(given, block_size=(group,)) if len(shape) > 1 else replace(given, axis=0)
    if element_count(counts) == 1:
        return given
    if place.per == "channel":
        return replace(given, axis=axis)
    if block := _block_from_counts(shape, counts):
        return replace(given, block_size=block)
    return replace(given, unreadable="the shape of its scales does not say which values share one")


def _block_from_counts(shape: tuple[Size, ...], counts: tuple[Size, ...]) -> tuple[Size, ...]:
    """The block that gives a tensor as many scales along each axis as there are."""
    if len(shape) == 2 and counts == shape[:1]:
        counts = (*counts, 1)
    if len(shape) != len(counts) or 0 in counts:
        return ()
    block: list[Size] = []
    for size, count in zip(shape, counts, strict=True):
        if size == count:
            block.append(1)
        elif count == 1:
            block.append(size)
        else:
            block.append(substitute(f"CeilDiv({size}, {count})", {}))
    return tuple(block)


def _unpacked(packed: Tensor, packing: Packing, op: Op, evidence: Evidence) -> Tensor:
    """The logical tensor, with a value for each part of a byte."""
    bits = storage_bits(packing.dtype) or 8
    if not packed.shape or storage_bits(packed.dtype) != 8:
        return packed
    columns = substitute(f"{8 // bits}*({packed.shape[-1]})", {})
    input = evidence.tensor(op.argument("input"))
    if op.family == "linear" and input and input.shape and isinstance(input.shape[-1], int):
        columns = input.shape[-1]  # The rest is padding.

    def load() -> Array | None:
        stored = packed.load()
        if stored is None or packing.shifts is None:
            return None
        shifts = np.array(packing.shifts, np.uint8)
        unsigned = (stored.view(np.uint8)[..., None] >> shifts) & (2**bits - 1)
        signed: Array = unsigned.view(np.int8) - 2 ** (bits - 1)
        return signed.reshape(*stored.shape[:-1], -1)[..., : int(columns)]

    shape = (*packed.shape[:-1], columns)
    return replace(packed, dtype=packing.dtype, shape=shape, values=Values(load))


def annotations(evidence: Evidence) -> Iterator[Fact]:
    graph = evidence.graph
    for id, found in evidence.annotations.items():
        if id in graph.op:
            continue
        for annotation in found:
            encoding = encoding_from(annotation.parameters, graph.tensor[id].shape, evidence)
            yield Stated(id, encoding, annotation.consumer)
    for op in graph.ops:
        if op.target.startswith("observer."):
            yield from _observed(op, evidence)
            continue
        if op.family == "size":  # Arm copies a reshape's notes to the op that makes its shape.
            continue
        for annotation in evidence.annotations.get(op.id, ()):
            if annotation.argument is None:
                yield from _on_result(op, annotation, evidence)
            else:
                yield from _on_argument(op, annotation, evidence)


def _observed(op: Op, evidence: Evidence) -> Iterator[Fact]:
    if not (source := evidence.tensor(first_argument(op))) or not op.results:
        return
    if found := evidence.annotations.get(op.id):
        encoding = encoding_from(found[0].parameters, source.shape, evidence)
        yield Conversion("fake_quantize", source.id, op.results[0], encoding)
    else:
        yield Conversion("same", source.id, op.results[0])


def _on_result(op: Op, annotation: Annotation, evidence: Evidence) -> Iterator[Fact]:
    given = annotation.parameters
    for id in op.results[annotation.index : annotation.index + 1]:
        tensor = evidence.graph.tensor[id]
        reader = evidence.only_reader(id)
        # Arm leaves a layer's note on the op that now gives its accumulator.
        if not _fits(given, tensor) and reader and reader.family == "requantize":
            tensor = evidence.graph.tensor[reader.results[0]]
        if _fits(given, tensor):
            yield Stated(
                tensor.id, encoding_from(given, tensor.shape, evidence), annotation.consumer
            )


def _on_argument(op: Op, annotation: Annotation, evidence: Evidence) -> Iterator[Fact]:
    for id in ids_in(op.arguments.get(annotation.argument or "")):
        given, tensor = annotation.parameters, evidence.graph.tensor[id]
        shape = tensor.shape or ()
        is_weight = annotation.argument == op.argument_name("weight")
        outputs = axes_of("O", op.spec.weight_layout or "", len(shape))
        if op.spec.is_kernel and is_weight and outputs and given.axis is not None:
            # The backend has permuted the weight, and the note still has the axis from before.
            block = tuple(1 if axis in outputs else size for axis, size in enumerate(shape))
            given = replace(given, block_size=block)
        if _fits(given, tensor) and annotation.argument not in op.spec.helpers:
            encoding = encoding_from(given, tensor.shape, evidence)
            yield Stated(id, as_stored(encoding, id, evidence), op.name)


def _fits(given: Parameters, tensor: Tensor) -> bool:
    """A note about eight bits is stale on a tensor that a later pass has widened."""
    stated, stored = storage_bits(given.dtype), storage_bits(tensor.dtype)
    return is_real(tensor.dtype) or not stated or not stored or stored <= max(stated, 8)
