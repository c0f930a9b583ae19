"""Reads an XNNPACK blob: a list of values, which carry the scales, and of nodes between them.

Shapes and layouts stay XNNPACK's own: NHWC, with filters as OHWI. The blob has no qmin and qmax,
so the range is the dtype's, at which the kernels saturate.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torchgraphviz.dialects.xnnpack import NARROW_SCALES, lacks_a_conversion
from torchgraphviz.ir import Array, Ref
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.op import Annotation, Miswiring, Parameters, refs_in
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.container import Blob, BlobGraph, split_blob
from torchgraphviz.readers.pte.flatbuffer import Budget, Table, item, root_table
from torchgraphviz.readers.pte.spans import Span, checked_shape, in_memory
from torchgraphviz.readers.raw import RawGraph, RawNode, RawValue

_VERSIONS = (b"XN00", b"XN01")
_DTYPES = {
    "float32": "fp32 pfp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "qint8 qcint8 qdint8 qpint8",
    "uint8": "quint8",
    "int32": "qint32 qcint32 int32",
    "int4": "qcint4 qbint4",
}
_DTYPE_OF = {f"xnn_datatype_{n}": dtype for dtype, names in _DTYPES.items() for n in names.split()}
_OPERANDS = {"input1": "input", "input2": "other", "filter": "weight"}
IS_INPUT, IS_OUTPUT = 1, 2
DYNAMIC = "PerTokenDynamicQuant"
_TRANSPOSES_WEIGHTS = 1
_NO_VALUE = 2**32 - 1
_NO_HANDLE = 65535
_Found = tuple[RawNode | None, Miswiring]
_UNREAD: list[_Found] = [(None, Miswiring("unread blob"))]


class XnnpackTables(NamedTuple):
    root: Table
    constants: Span
    values: dict[int, tuple[Table, Table | None]]
    """By id: the tensor, and how it is quantized."""
    steps: list[tuple[Table, Table]]
    """Each node, and the table of its kind."""


def read_xnnpack(blob: Blob) -> BlobGraph | None:
    tables = tables_of(blob.span, blob.container.budget)
    return _XnnpackReader(blob, tables).read() if tables else None


def tables_of(blob: Span, budget: Budget) -> XnnpackTables | None:
    """None for a blob of a version that we do not know."""
    graph, constants = split_blob(blob, b"XH00")
    if graph.head(8)[4:] not in _VERSIONS:
        return None
    root = root_table(graph, "xnnpack", "XNNGraph", budget)
    steps = [(node, node.required("xnode_union")) for node in root["xnodes"]]
    # Without the fields of a newer node, we could not tell what it reads and writes.
    if not steps or any(step.kind.startswith("unknown") for _, step in steps):
        return None
    values = {}
    for value in root["xvalues"]:
        tensor = value.required("xvalue_union")
        quantization = None
        if tensor.kind == "XNNQuantizedTensorValue":
            tensor, quantization = tensor.required("tensor_value"), tensor["quant_params"]
        elif tensor.kind != "XNNTensorValue":
            raise DamageError("an XNNPACK value is of a kind that we do not know")
        values[tensor["id_out"]] = tensor, quantization
    return XnnpackTables(root, constants, values, steps)


def dtype_of(tensor: Table) -> str | None:
    return _DTYPE_OF.get(tensor["datatype"])


def read_and_written(step: Table) -> tuple[dict[str, int], list[int]]:
    """The ids of the values that a node reads, by the operand's name, and of those it writes."""
    fields = [name for name in step.field_names if name.endswith("_id")]
    if step.kind.startswith("XNNConcatenate"):
        # The five kinds of concatenation share a table, and leave the inputs beyond theirs unset.
        fields = [f"input{number + 1}_id" for number in range(int(step.kind[-1]))] + ["output_id"]
    read, written = {}, []
    for field in fields:
        id = step[field]
        name = field.removesuffix("_id")
        if name.startswith("output"):
            written.append(id)
        elif id != _NO_VALUE:
            read[_OPERANDS.get(name, name)] = id
    return read, written


class _XnnpackReader:
    def __init__(self, blob: Blob, tables: XnnpackTables) -> None:
        self._blob = blob
        self._container = blob.container
        self._constants = tables.constants
        self._data, self._inline = tables.root["constant_data"], tables.root["constant_buffer"]
        self._tables, self._steps = tables.values, tables.steps
        self._nodes: list[RawNode] = []
        self._known: dict[int, RawValue] = {}
        self._inputs: dict[int, list[Parameters]] = {}

    def read(self) -> BlobGraph:
        inputs = []
        outputs: dict[int, list[int]] = {}
        for id, (tensor, _) in self._tables.items():
            if tensor["flags"] & IS_INPUT:
                value = self._raw_value(id)
                inputs.append((tensor["external_id"], value))
                self._inputs[id] = self._parameters(id, value)
            elif tensor["flags"] & IS_OUTPUT:
                outputs.setdefault(tensor["external_id"], []).append(id)
        for node, step in self._steps:
            self._add_op(node, step)
        count = self._blob.argument_count
        if max(outputs, default=0) >= count:
            raise DamageError("an XNNPACK delegate has more outputs than arguments")
        places = range(min(outputs, default=count), count)
        results = [self._output(outputs.get(place, [])) for place in places]
        return BlobGraph(inputs, self._nodes, results)

    def _output(self, ids: list[int]) -> RawValue:
        """Lowering can declare an output twice and write one of the two, or forget it."""
        if ids:
            return self._read(max(ids, key=self._known.__contains__), "output")
        value = RawValue(self._container.new_key())
        self._nodes.append(self._blob.name.op("memory.undefined", {}, [value]))
        return value

    def _add_op(self, node: Table, step: Table) -> None:
        read, written = read_and_written(step)
        operands: dict[str, Any] = {}
        notes = []
        for name, id in read.items():
            operands[name] = Ref(self._read(id, name).key)
            # An input stands for a tensor outside, which other delegates may read otherwise.
            notes += [
                Annotation(parameters, argument=name) for parameters in self._inputs.get(id, ())
            ]
        names = (n for n in step.field_names if n != "num_dims" and not n.endswith("_id"))
        settings = {name: step[name] for name in names}
        if clamp := node["output_min_max"]:
            settings |= {"min": clamp["output_min"], "max": clamp["output_max"]}
        if "perm" in settings:
            settings["dims"] = settings.pop("perm")
        results = [self._raw_value(id) for id in written]
        target = f"xnnpack.{step.kind.removeprefix('XNN')}"
        if not (flags := settings["flags"]):
            del settings["flags"]
        if step.kind == "XNNFullyConnected" and flags & _TRANSPOSES_WEIGHTS:
            target += "Transposed"
        raw = self._blob.name.op(target, operands | settings, results)
        for index, (id, result) in enumerate(zip(written, results, strict=True)):
            notes += [Annotation(parameters, index) for parameters in self._parameters(id, result)]
        raw.annotations = notes
        raw.debug_handle = None if node["debug_handle"] == _NO_HANDLE else node["debug_handle"]
        self._nodes.append(raw)

    def _read(self, id: int, use: str) -> RawValue:
        if id in self._known:
            return self._known[id]
        value = self._raw_value(id)
        if index := self._tables[id][0]["constant_buffer_idx"]:
            node = self._blob.name.stored(use, value)
            shape = _shape(self._tables[id][0])
            node.values = self._container.weights(self._span(index), value.key, value.dtype, shape)
        else:
            node = self._blob.name.op("memory.undefined", {}, [value])
        node.annotations = [Annotation(parameters) for parameters in self._parameters(id, value)]
        self._nodes.append(node)
        return value

    def _raw_value(self, id: int) -> RawValue:
        if id not in self._tables:
            raise DamageError(f"an XNNPACK node uses value {id}, which is not defined")
        tensor = self._tables[id][0]
        self._known[id] = RawValue(self._container.new_key(), dtype_of(tensor), _shape(tensor))
        return self._known[id]

    def _span(self, index: int) -> Span:
        if not self._data:
            storage: Span = item(self._inline, index, "XNNPACK constant")["storage"]
            return storage
        entry = item(self._data, index, "XNNPACK constant")
        if key := entry["named_key"]:
            return self._container.by_key(key, entry["size"])
        return self._constants.part(entry["offset"], entry["size"], "an XNNPACK constant")

    def _parameters(self, id: int, value: RawValue) -> list[Parameters]:
        """The parameters of the value, if it is quantized."""
        (tensor, given), dtype = self._tables[id], value.dtype
        shape = _shape(tensor)
        kind = given.kind if given else ""
        if given is None or kind.startswith("unknown"):
            is_quantized = given is not None or tensor["datatype"].startswith("xnn_datatype_q")
            reason = "the blob states no scale for it that we can read"
            return [Parameters(dtype=dtype, unreadable=reason)] if is_quantized else []
        if kind == "PerTensorQuant":
            return [Parameters(scale=given["scale"], zero_point=given["zero_point"], dtype=dtype)]
        if kind == DYNAMIC:
            outer = max(len(shape) - max(given["num_nonbatch_dims"], 0), 0)
            block = (1,) * outer + shape[outer:]
            return [Parameters(dtype=dtype, block_size=block, is_dynamic=True)]
        axis = given["channel_dim"]
        channels = item(shape, axis, "axis")
        if kind == "PerChannelQuant":
            if (index := given["scale_buffer_idx"]) and self._span(index).length == 2 * channels:
                return [Parameters(dtype=dtype, unreadable=NARROW_SCALES)]
            scales = self._scales(given, value, channels, "float32")
            return [Parameters(scale=scales, dtype=dtype, axis=axis)]
        if (group := given["group_size"]) <= 0 or len(shape) != 2 or math.prod(shape) % group:
            raise DamageError("an XNNPACK weight's blocks do not fit its shape")
        scales = self._scales(given, value, math.prod(shape) // group, "bfloat16")
        block = (group, 1) if axis else (1, group)
        return [Parameters(scale=scales, dtype=dtype, block_size=block, scale_dtype="bfloat16")]

    def _scales(self, given: Table, value: RawValue, count: int, dtype: str) -> Array:
        if index := given["scale_buffer_idx"]:
            return self._container.scales(self._span(index), value.key, dtype, count)
        # Older blobs have the scales in the flatbuffer. The runtime rounds them on loading.
        scales = np.array(given["scale"], np.float32).astype(numpy_dtype(dtype))
        if dtype == "bfloat16" and not len(scales):
            scales = np.array(given["scale_bf16"], np.uint16).view(numpy_dtype(dtype))
        if len(scales) < count:
            raise DamageError("an XNNPACK weight has fewer scales than channels")
        return scales[:count]


def _shape(tensor: Table) -> tuple[int, ...]:
    return checked_shape(tensor["dims"])


def mark_miswirings(graph: RawGraph, blob: bytes) -> None:
    """Notes on a live delegate's ops the conversions that its blob shows to be lost.

    The backend's own passes come after the graph that it was given, and what they do differs from
    one version to the next. Only dtypes are read: the program has the scales, with their names.
    """
    ops = [node for node in graph.nodes if node.role == "activation" and node.results]
    if not ops:
        return
    try:
        tables = tables_of(in_memory(blob), Budget(len(blob)))
        found = list(_miswirings(tables, graph, ops)) if tables else _UNREAD
    except DamageError:
        found = _UNREAD
    # Of two on one op, the earlier is the cause of the other, so it is written last.
    for op, miswiring in reversed(found):
        (op or ops[-1]).miswiring = miswiring


def _miswirings(tables: XnnpackTables, graph: RawGraph, ops: list[RawNode]) -> Iterator[_Found]:
    tensors = {id: tensor for id, (tensor, _) in tables.values.items()}
    dtypes = {id: dtype_of(tensor) for id, tensor in tensors.items()}
    flags = {id: tensor["flags"] for id, tensor in tensors.items()}
    constants = {id for id, tensor in tensors.items() if tensor["constant_buffer_idx"]}
    dynamic = {id for id, (_, how) in tables.values.items() if how and how.kind == DYNAMIC}
    filled = constants | {id for id in tensors if flags[id] & IS_INPUT}
    by_handle = {op.debug_handle: op for op in reversed(ops)}
    for node, step in tables.steps:
        read, written = read_and_written(step)
        op = by_handle.get(node["debug_handle"])
        first = next(iter(read.values()), None)
        if not filled.issuperset(read.values()):
            yield op, Miswiring("unwritten")
        elif step.kind != "XNNConvert" and written and first is not None and first not in constants:
            given = dtypes.get(first)
            taken = dtypes.get(written[0])
            if lacks_a_conversion(given, taken, is_dynamic=first in dynamic):
                yield op, Miswiring("node", given, taken)
        filled.update(written)

    # The blob numbers the call's inputs, and then its outputs.
    crossing = (id for id in tensors if flags[id] & (IS_INPUT | IS_OUTPUT) and id in filled)
    inside = {tensors[id]["external_id"]: dtypes[id] for id in crossing}
    inputs = [node.results[0] for node in graph.nodes if node.role == "input"]
    for place, value in enumerate(inputs):
        if _differ(value.dtype, inside.get(place)):
            yield _first_reader(value, ops), Miswiring("edge", value.dtype, inside[place])
    made = {Ref(value.key): (op, value) for op in ops for value in op.results}
    for place, output in enumerate(graph.outputs, len(inputs)):
        if isinstance(output.value, Ref) and output.value in made:
            op, value = made[output.value]
            if place not in inside:
                yield op, Miswiring("unwritten")
            elif _differ(inside[place], value.dtype):
                yield op, Miswiring("edge", inside[place], value.dtype)


def _differ(given: str | None, taken: str | None) -> bool:
    return None not in (given, taken) and given != taken


def _first_reader(value: RawValue, ops: list[RawNode]) -> RawNode | None:
    return next((op for op in ops if Ref(value.key) in refs_in(tuple(op.arguments.values()))), None)
