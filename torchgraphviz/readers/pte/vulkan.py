"""Reads a Vulkan blob: edge ops by name, each with all its arguments and then its result.

Scales are among the arguments, where the table in `dialects/` finds them.
"""

from typing import Any

from torchgraphviz.dialects import spec_of
from torchgraphviz.ir import Ref
from torchgraphviz.ir.families import UNKNOWN
from torchgraphviz.ir.op import Miswiring
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.container import Blob, BlobGraph, split_blob
from torchgraphviz.readers.pte.flatbuffer import Budget, Table, item, root_table
from torchgraphviz.readers.pte.spans import Span, checked_shape
from torchgraphviz.readers.pte.values import argument_names, check_arguments
from torchgraphviz.readers.raw import RawNode, RawValue


def read_vulkan(blob: Blob) -> BlobGraph | None:
    graph, constants = split_blob(blob.span, b"VH00")
    if graph.head(8)[4:] != b"VK00":
        return None
    root = root_table(graph, "vulkan", "VkGraph", blob.container.budget)
    return _VulkanReader(blob, root, constants).read(root) if root["chain"] else None


def output_count(blob: Span) -> int:
    """0 for a blob that cannot be read."""
    try:
        graph, _ = split_blob(blob, b"VH00")
        return len(root_table(graph, "vulkan", "VkGraph", Budget(blob.length))["output_ids"])
    except DamageError:
        return 0


class _VulkanReader:
    def __init__(self, blob: Blob, root: Table, constants: Span) -> None:
        self._blob = blob
        self._constants = constants
        self._data = root["constants"]
        self._values = [value["value"] for value in root["values"]]
        self._nodes: list[RawNode] = []
        self._known: dict[int, RawValue] = {}

    def read(self, root: Table) -> BlobGraph:
        inputs = [(place, self._raw_value(id)) for place, id in enumerate(root["input_ids"])]
        for call in root["chain"]:
            self._add_op(call)
        ids = [member for id in root["output_ids"] for member in self._members(id)]
        if (surplus := len(inputs) + len(ids) - self._blob.argument_count) > len(ids):
            raise DamageError("a Vulkan delegate has more inputs than arguments")
        if surplus > 0:
            # The new values of state come first, and the call has no place for them.
            ids = ids[surplus:]
            self._nodes[-1].miswiring = Miswiring("surplus")
        outputs = [self._tensor(id, "output") for id in ids]
        return BlobGraph(inputs, self._nodes, outputs, converts=True)

    def _add_op(self, call: Table) -> None:
        target, given = call["name"], call["args"]
        if target.count(".") == 1:  # The blob leaves out the namespace of some ops.
            is_llamas = spec_of(f"llama.{target}") is not UNKNOWN
            target = f"{'llama' if is_llamas else 'aten'}.{target}"
        elif "." not in target:
            target = f"operator.{target}"
        written = self._members(item(given, len(given) - 1, "argument"))
        names = argument_names(target, len(given) - 1)
        arguments = {name: self._read(id, name) for name, id in zip(names, given, strict=False)}
        results = [self._raw_value(id) for id in written]
        # A dtype is stored as nothing, but is that of the quantized side.
        if "quant_min" in arguments and results:
            quantized = self._known.get(given[0]) if "dequantize" in target else results[0]
            name = next((n for n in ("dtype", "input_dtype", "output_dtype") if n in names), None)
            if name and quantized:
                arguments[name] = quantized.dtype
        check_arguments(arguments)
        self._nodes.append(self._blob.name.op(target, arguments, results))

    def _value(self, id: int) -> tuple[str, Any]:
        table = item(self._values, id, "Vulkan value")
        if table and table.kind.startswith("unknown"):
            raise DamageError("a Vulkan value is of a kind that we do not know")
        return table.kind if table else "Null", table

    def _members(self, id: int) -> tuple[int, ...]:
        kind, table = self._value(id)
        members = table["items"] if kind == "ValueList" else (id,)
        if any(self._value(member)[0] == "ValueList" for member in members):
            raise DamageError("a Vulkan list holds a list")
        return members

    def _read(self, id: int, use: str) -> Any:
        kind, table = self._value(id)
        if kind == "ValueList":
            return tuple([self._read(member, use) for member in self._members(id)])
        if kind == "VkTensor" or id in self._known:
            return Ref(self._tensor(id, use).key)
        return next(iter(table.fields().values()), None) if table else None

    def _tensor(self, id: int, use: str) -> RawValue:
        if id in self._known:
            return self._known[id]
        (kind, table), value = self._value(id), self._raw_value(id)
        if kind != "VkTensor" or table["constant_id"] < 0:
            self._nodes.append(self._blob.name.op("memory.alloc", {}, [value]))
            return value
        entry = item(self._data, table["constant_id"], "constant")
        container = self._blob.container
        if key := entry["named_key"]:
            span = container.by_key(key, entry["length"])
        else:
            span = self._constants.part(entry["offset"], entry["length"], "a Vulkan constant")
        node = self._blob.name.stored("weight" if use == "weights" else use, value)
        node.values = container.weights(span, value.key, value.dtype, checked_shape(table["dims"]))
        self._nodes.append(node)
        return value

    def _raw_value(self, id: int) -> RawValue:
        (kind, table), key = self._value(id), self._blob.container.new_key()
        if kind == "VkTensor":
            dtype = table["datatype"].lower()
            dtype = None if dtype.startswith("un") else dtype
            self._known[id] = RawValue(key, dtype, checked_shape(table["dims"]))
        else:
            self._known[id] = RawValue(key, "SymInt")
        return self._known[id]
