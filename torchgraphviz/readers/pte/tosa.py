"""Reads a TOSA blob: operators between named tensors.

Float scales are gone from it. Only their ratios remain, as each RESCALE's multiplier and shift.
"""

from typing import Any

from torchgraphviz.ir import Ref, widened
from torchgraphviz.ir.op import Annotation, Parameters
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.container import Blob, BlobGraph, Claim
from torchgraphviz.readers.pte.flatbuffer import Table, item, root_table
from torchgraphviz.readers.pte.spans import Span, checked_shape, stored_values
from torchgraphviz.readers.raw import RawNode, RawValue

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16", "FP8E4M3": "float8_e4m3fn"}
_DTYPES |= {"FP8E5M2": "float8_e5m2", "BOOL": "bool"}
_DTYPES |= {f"INT{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 48, 64)}
_CONVOLUTION = "input weight bias input_zp weight_zp"
_INPUTS = {
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), _CONVOLUTION),
    "RESCALE": "input multiplier shift input_zp output_zp",
    "MATMUL": "A B A_zp B_zp",
    "AVG_POOL2D": "input input_zp output_zp",
    "NEGATE": "input input_zp output_zp",
    "MUL": "input other shift",
    "TABLE": "input table",
    "PAD": "input padding pad_const",
    "RESHAPE": "input shape",
}
_NO_SCALE = "TOSA keeps only the ratios of scales, as multipliers and shifts"


def read_tosa(blob: Blob) -> BlobGraph | None:
    if blob.span.head(8)[4:] != b"TOSA":
        return None
    regions = root_table(blob.span, "tosa", "TosaGraph", blob.container.budget)["regions"]
    blocks = item(regions, 0, "TOSA region")["blocks"]
    # The blocks of COND_IF and WHILE_LOOP are not read, and half a graph would mislead.
    if len(regions) > 1 or len(blocks) != 1:
        return None
    opened = _TosaReader(blob, blocks[0]).read(blocks[0])
    return opened if opened.nodes else None


class _TosaReader:
    def __init__(self, blob: Blob, block: Table) -> None:
        self._blob = blob
        self._tensors = {tensor["name"]: tensor for tensor in block["tensors"]}
        self._shapes = {shape["name"]: shape for shape in block["shapes"]}
        self._nodes: list[RawNode] = []
        self._known: dict[str, RawValue] = {}

    def read(self, block: Table) -> BlobGraph:
        inputs = [(place, self._raw_value(name)) for place, name in enumerate(block["inputs"])]
        for operator in block["operators"]:
            if operator["op"] not in ("CONST", "CONST_SHAPE"):
                self._add_op(operator)
        outputs = [self._tensor(name, "output") for name in block["outputs"]]
        if len(inputs) + len(outputs) > self._blob.argument_count:
            raise DamageError("a TOSA delegate has more inputs and outputs than arguments")
        return BlobGraph(inputs, self._nodes, outputs, converts=True)

    def _add_op(self, operator: Table) -> None:
        kind, arguments = operator["op"], {}
        names = _INPUTS.get(kind, "input").split()
        for place, tensor in enumerate(operator["inputs"]):
            name = names[place] if place < len(names) else f"input{place + 1}"
            arguments[name] = self._read(tensor, name)
        if attribute := operator["attribute"]:
            for name, value in attribute.fields().items():
                arguments[name] = value.head(8).hex() if isinstance(value, Span) else value
        outputs = operator["outputs"]
        results = [self._raw_value(name) for name in outputs]
        if kind == "CLAMP" and attribute and attribute.kind == "ClampAttribute" and results:
            for end in ("min", "max"):
                del arguments[f"{end}_val"]
                arguments[end] = self._numbers(attribute[f"{end}_val"], results[0].dtype, ())
        node = self._blob.name.op(f"tosa.{kind}", arguments, results)
        node.name = self._blob.name(outputs[0]) if outputs else node.name
        if kind == "RESCALE" and results and results[0].dtype in ("int8", "int16"):
            note = f"{_NO_SCALE}; its zero point is {arguments.get('output_zp')}"
            node.annotations = [Annotation(Parameters(dtype=results[0].dtype, unreadable=note))]
        self._nodes.append(node)

    def _read(self, name: str, use: str) -> Any:
        """Shapes, zero points, multipliers and shifts are tensors here, but numbers to a reader."""
        if name in self._known:
            return Ref(self._known[name].key)
        if shape := self._shapes.get(name):
            return self._numbers(shape["data"], "int64", (shape["rank"],))
        if use.endswith("_zp") or use in ("multiplier", "shift", "pad_const"):
            tensor = self._table(name)
            dtype = _DTYPES.get(tensor["type"])
            sizes = checked_shape(tensor["shape"])
            return self._numbers(self._data(tensor), dtype, () if sizes == (1,) else sizes)
        return Ref(self._tensor(name, use).key)

    def _numbers(self, span: Span, dtype: str | None, shape: tuple[int, ...]) -> Any:
        if dtype == "int48":
            return int.from_bytes(span.head(6), "little", signed=True)
        span = span.holding(dtype, shape)
        self._blob.container.budget.spend(span.length)
        array = stored_values(span, dtype, shape).load()
        if array is None:
            return None
        return tuple(widened(array).ravel().tolist()) if shape else widened(array).item()

    def _tensor(self, name: str, use: str) -> RawValue:
        if name in self._known:
            return self._known[name]
        value, tensor = self._raw_value(name), self._table(name)
        span = self._data(tensor)
        container = self._blob.container
        node = self._blob.name.stored(use, value, name.replace(".", "_"))
        if value.dtype in ("int4", "int48", "bool"):  # packed in ways of TOSA's own
            container.claims.append(Claim(span, "weights", key=value.key))
        elif span.length:
            shape = checked_shape(tensor["shape"])
            node.values = container.weights(span, value.key, value.dtype, shape)
        if use == "weight" and value.dtype in ("int4", "int8"):
            node.annotations = [Annotation(Parameters(dtype=value.dtype, unreadable=_NO_SCALE))]
        self._nodes.append(node)
        return value

    def _data(self, tensor: Table) -> Span:
        if tensor["size"]:  # a large tensor lies after the flatbuffer
            return self._blob.span.part(tensor["offset"], tensor["size"], "a TOSA constant")
        data: Span = tensor["data"]
        return data

    def _table(self, name: str) -> Table:
        if name not in self._tensors:
            raise DamageError("a TOSA operator uses a tensor that is not defined")
        table: Table = self._tensors[name]
        return table

    def _raw_value(self, name: str) -> RawValue:
        key = self._blob.container.new_key()
        if name in self._shapes:
            self._known[name] = RawValue(key, "SymInt")
            return self._known[name]
        tensor = self._table(name)
        is_dynamic = min(sizes := tensor["shape"], default=0) < 0
        shape = None if is_dynamic else checked_shape(sizes)
        self._known[name] = RawValue(key, _DTYPES.get(tensor["type"]), shape)
        return self._known[name]
