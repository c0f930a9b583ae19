"""The scales of integer inputs and outputs that a compiled delegate keeps to itself.

An application needs them, so ExecuTorch's passes state them in methods that return a constant.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from torchgraphviz.ir import Encoding, Graph, Operand, Tensor, id_order
from torchgraphviz.ir.dtypes import full_range, is_short_integer
from torchgraphviz.ir.encoding import frozen_numbers
from torchgraphviz.ir.graph import Constants

_Constants = Mapping[str, Constants]
_Found = Iterator[tuple[Tensor, Encoding | None]]
_CACHE_METHOD = re.compile(r"get_kv_output_\d+_quant_attr")


def with_stated_port_scales(graph: Graph) -> Graph:
    constants = dict(graph.constant_methods or ())
    found = {}
    if constants:
        for method in graph.methods:
            for stated in (_quantized_io, _logits, _caches):
                for tensor, encoding in stated(graph, method, constants):
                    if encoding:
                        found[tensor.id] = encoding
    return with_missing_scales(graph, found)


def with_missing_scales(graph: Graph, encodings: Mapping[str, Encoding]) -> Graph:
    """Gives tensors these encodings, which are by id.

    A scale that the ops themselves state is the one that runs, and stays.
    """
    found = {
        id: encoding for id, encoding in encodings.items() if lacks_its_scale(graph.tensor[id])
    }
    if not found:
        return graph

    def read(operand: Operand) -> Operand:
        return replace(operand, encoding=found.get(operand.tensor, operand.encoding))

    return replace(
        graph,
        tensors=tuple(
            replace(tensor, encodings=(found[tensor.id],)) if tensor.id in found else tensor
            for tensor in graph.tensors
        ),
        ops=tuple(replace(op, operands=tuple(map(read, op.operands))) for op in graph.ops),
        outputs=tuple(
            replace(output, operand=read(output.operand)) if output.operand else output
            for output in graph.outputs
        ),
    )


def lacks_its_scale(tensor: Tensor) -> bool:
    is_open = all(encoding.scheme == "unreadable" for encoding in tensor.encodings)
    return is_open and is_short_integer(tensor.dtype) and not tensor.is_folded


def _quantized_io(graph: Graph, method: str, constants: _Constants) -> _Found:
    """The scales that `QuantizeInputs` and `QuantizeOutputs` state: `input0_scale`, `input0_zp`."""
    # Those passes leave the method's name out unless they are told it.
    prefixes = [f"{method}_", ""] if len(graph.methods) == 1 else [f"{method}_"]
    for role, tensors in (("input", graph.inputs_of(method)), ("output", _returned(graph, method))):
        for index, tensor in enumerate(tensors):
            for start in (f"{prefix}{role}{index}" for prefix in prefixes):
                names = [f"{start}_{key}" for key in ("scale", "zp", "quant_min", "quant_max")]
                if tensor and names[0] in constants:
                    numbers = [number for name in names for number in constants.get(name, [None])]
                    yield tensor, _encoding(tensor, numbers, f"stated by {names[0]}()")


def _logits(graph: Graph, method: str, constants: _Constants) -> _Found:
    """Qualcomm's language models state the scale of the one output that spans the vocabulary."""
    numbers = [*constants.get("get_logits_scale", ()), *constants.get("get_logits_zero_point", ())]
    vocabulary = tuple(constants.get("get_vocab_size", ()))
    logits = [
        tensor
        for tensor in _returned(graph, method)
        if tensor and (tensor.shape or ())[-1:] == vocabulary
    ]
    logits = [tensor for tensor in logits if len(tensor.shape or ()) == 3]
    if len(logits) == 1:
        yield logits[0], _encoding(logits[0], numbers, "stated by get_logits_scale()")


def _caches(graph: Graph, method: str, constants: _Constants) -> _Found:
    """Qualcomm's models number their keys and values in the order in which they compute them.

    That is not the order in which they return them. The application copies each into the cache
    input at the same position, byte for byte, so the two have one scale.
    """
    count = sum(bool(_CACHE_METHOD.fullmatch(name)) for name in constants)
    outputs = [tensor for tensor in _returned(graph, method) if tensor and _is_cache(tensor)]
    if not count or len(outputs) != count:
        return
    computed = sorted(outputs, key=lambda tensor: id_order(tensor.id))
    # The caches are the last inputs, after the tokens, the masks and the positions.
    inputs = graph.inputs_of(method)[-count:]
    are_fed_back = len(inputs) == count and all(map(_continues, inputs, outputs))
    for position, output in enumerate(outputs):
        name = f"get_kv_output_{computed.index(output)}_quant_attr"
        numbers = constants.get(name, ())
        yield output, _encoding(output, numbers, f"stated by {name}()")
        if are_fed_back:
            note = f"that of output {position + 1}, which is copied into it; stated by {name}()"
            yield inputs[position], _encoding(inputs[position], numbers, note)


def _is_cache(tensor: Tensor) -> bool:
    return len(tensor.shape or ()) == 4 and is_short_integer(tensor.dtype)


def _continues(cache: Tensor, new: Tensor) -> bool:
    """Whether the two can be joined along one axis."""
    sizes = zip(cache.shape or (), new.shape or (), strict=False)
    return _is_cache(cache) and cache.dtype == new.dtype and sum(a != b for a, b in sizes) <= 1


def _returned(graph: Graph, method: str) -> list[Tensor | None]:
    return [graph.tensor[out.tensor] if out.tensor else None for out in graph.outputs_of(method)]


def _encoding(tensor: Tensor, numbers: Sequence[object], note: str) -> Encoding | None:
    """The encoding of a scale, a zero point and perhaps the ends of the range.

    None if they are no numbers.
    """
    scale, zero_point, low, high, *_ = (*numbers, None, None, None, None)
    if not isinstance(scale, float) or not isinstance(zero_point, int):
        return None
    qmin, qmax = full_range(tensor.dtype) or (None, None)
    if isinstance(low, int) and isinstance(high, int):
        qmin, qmax = low, high
    scales, zero_points = frozen_numbers(np.array(scale), np.array(zero_point))
    return Encoding("per-tensor", tensor.dtype, qmin, qmax, scales, zero_points, note=note)
