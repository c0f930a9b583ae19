"""Reads the op wrappers that ExecuTorch's Qualcomm backend hands to the QNN SDK."""

import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from torchgraphviz.dialects import spec_of
from torchgraphviz.errors import ReadError
from torchgraphviz.ir import Ref
from torchgraphviz.ir.dtypes import full_range
from torchgraphviz.ir.families import CONVOLUTIONS
from torchgraphviz.ir.op import UNREAD, Annotation, Parameters
from torchgraphviz.readers.raw import RawGraph, RawNode, RawOutput, RawValue

_TENSOR_VERSION = 2
# The backend marks the ends of a graph in their names, which is how its runtime knows them too.
_STATE_READ = re.compile(r"input_\d+_mutbuf_(\d+)_")
_STATE_WRITTEN = re.compile(r"output_mutbuf_(\d+)_")
_OUTPUT_PREFIX = "output_"
_DTYPES = {
    "SFIXED_POINT": "int",
    "UFIXED_POINT": "uint",
    "INT": "int",
    "UINT": "uint",
    "FLOAT": "float",
}


def read_wrappers(wrappers: Sequence[Any]) -> RawGraph:
    """The wrappers may come in any order; the result does not depend on it."""
    ops = []
    sources = {}
    readable = set()
    for wrapper in wrappers:
        op = wrapper.GetOpWrapper()
        config = op.GetOpConfig()
        node = RawNode(op.GetName(), f"qnn.{op.GetOpType()}", [], keys_are_names=True)
        has_weight = spec_of(node.target).family in {"linear", *CONVOLUTIONS}
        names = ["input", "weight", "bias"] if has_weight else []
        node.returns_many = len(config["outputTensors"]) > 1
        pairs = zip(config["inputTensors"], op.GetInputTensors(), strict=True)
        for index, (versioned, tensor_wrapper) in enumerate(pairs):
            tensor = _unversioned(versioned, node.name)
            node.arguments[names[index] if index < len(names) else str(index)] = Ref(tensor.name)
            source = RawNode(tensor.name, tensor.name, [_raw_value(tensor)], "input")
            if tensor.type.name.endswith("STATIC"):
                source.role = "constant"
            elif _STATE_READ.match(tensor.name):
                source.role = "buffer"
            source.annotations = _annotations(tensor, tensor_wrapper, 0)
            sources[tensor.name] = source
        # The binding gives the names of an op's parameters, and none of their values.
        node.arguments |= {parameter.name: UNREAD for parameter in config["params"]}
        pairs = zip(config["outputTensors"], op.GetOutputTensors(), strict=True)
        for index, (versioned, tensor_wrapper) in enumerate(pairs):
            tensor = _unversioned(versioned, node.name)
            node.results.append(_raw_value(tensor))
            node.annotations += _annotations(tensor, tensor_wrapper, index)
            if "APP_READ" in tensor.type.name:
                readable.add(tensor.name)
        ops.append(node)
    outputs = _outputs(sorted(readable), list(sources))
    return RawGraph(_in_order(ops, sources), outputs)


def listed_tensors(wrappers: Sequence[Any]) -> dict[str, bool]:
    """Whether each tensor is static, by name, in the order in which the list first has them."""
    configs = [wrapper.GetOpWrapper().GetOpConfig() for wrapper in wrappers]
    tensors = [
        t.v2 for config in configs for t in (*config["inputTensors"], *config["outputTensors"])
    ]
    return {tensor.name: tensor.type.name.endswith("STATIC") for tensor in tensors}


def _outputs(readable: list[str], sources: list[str]) -> list[RawOutput]:
    """With tensor dumps on, every result is readable, and only the names tell the real outputs."""
    buffers = {found[1]: found.string for found in map(_STATE_READ.match, sources) if found}
    outputs = []
    for name in [name for name in readable if name.startswith(_OUTPUT_PREFIX)] or readable:
        if written := _STATE_WRITTEN.match(name):
            outputs.append(RawOutput(Ref(name), "state", buffers.get(written[1], name)))
        else:
            outputs.append(RawOutput(Ref(name), name=name))
    return outputs


def _unversioned(tensor: Any, op_name: str) -> Any:
    if int(tensor.version) != _TENSOR_VERSION:
        raise ReadError(
            f"Unsupported tensor version {int(tensor.version)} on QNN op {op_name}: only version "
            f"{_TENSOR_VERSION} is read. Draw the exported program instead."
        )
    return tensor.v2


def _raw_value(tensor: Any) -> RawValue:
    family, _, bits = tensor.dataType.name.removeprefix("QNN_DATATYPE_").rpartition("_")
    dtype = "bool" if family == "BOOL" else None
    if family in _DTYPES:
        dtype = _DTYPES[family] + bits
    return RawValue(tensor.name, dtype, tuple(tensor.dimensions))


def _annotations(tensor: Any, wrapper: Any, index: int) -> list[Annotation]:
    kind = tensor.quantizeParams.quantizationEncoding.name.removeprefix(
        "QNN_QUANTIZATION_ENCODING_"
    )
    if kind == "UNDEFINED" and "FIXED_POINT" not in tensor.dataType.name:
        return []
    dtype = _raw_value(tensor).dtype
    found = Parameters(dtype=dtype, range_unknown=True)
    if not kind.endswith("SCALE_OFFSET"):
        reason = f"QNN's Python binding does not expose {kind} encodings"
        return [Annotation(replace(found, unreadable=reason), index)]
    adaptor: Any = sys.modules[type(wrapper).__module__]
    encodings = adaptor.PyQnnTensorWrapper(wrapper).GetEncodings()
    found = replace(
        found,
        scale=encodings.data["scale"],
        zero_point=-encodings.data["offset"].astype(int),
        axis=encodings.axis if "AXIS" in kind else None,
    )
    if kind.startswith("BW_"):
        note = "4 bits or fewer; QNN's Python binding does not expose the width"
        return [Annotation(replace(found, note=note), index)]
    low, high = full_range(dtype) or (None, None)
    return [Annotation(replace(found, quant_min=low, quant_max=high), index)]


def _in_order(ops: list[RawNode], sources: dict[str, RawNode]) -> list[RawNode]:
    """Topological, with ties broken by name, and each input or constant before its first use."""
    ops = sorted(ops, key=lambda op: (len(op.name), op.name, [value.key for value in op.results]))
    produced = {result.key for op in ops for result in op.results}
    missing = [set(_keys_read(op)) & produced for op in ops]
    waiting = defaultdict(list)
    for position, keys in enumerate(missing):
        for key in keys:
            waiting[key].append(position)
    ready = [position for position, keys in enumerate(missing) if not keys]
    ordered = []
    while ready:
        op = ops[heapq.heappop(ready)]
        for key in _keys_read(op):
            if key in sources and key not in produced:
                ordered.append(sources.pop(key))
        ordered.append(op)
        for result in op.results:
            for position in waiting.pop(result.key, ()):
                missing[position].discard(result.key)
                if not missing[position]:
                    heapq.heappush(ready, position)
    if waiting:
        raise ReadError(f"The QNN ops form a cycle through {min(waiting)}. Pass a single graph.")
    return ordered


def _keys_read(op: RawNode) -> list[str]:
    return [value.id for value in op.arguments.values() if isinstance(value, Ref)]
