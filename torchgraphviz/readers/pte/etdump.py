"""Reads the values that ExecuTorch's runtime has traced.

An ETDump has a block of events for each call of a method. A debug event gives an instruction's
number, and says where one of its values lies in a second file.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from torchgraphviz.ir import Array
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.readers.limits import blaming
from torchgraphviz.readers.pte.flatbuffer import Budget, Table, root_table
from torchgraphviz.readers.pte.spans import Span, byte_count, whole_file
from torchgraphviz.readers.pte.values import dtype_named

_LENGTH_PREFIX = 4


class Trace:
    """The values of one call."""

    def __init__(self, logged: Mapping[int, Sequence[tuple[Span, Table] | None]]) -> None:
        self._logged = logged

    def result(self, instruction: int, position: int) -> Array | None:
        """`position` counts back from the last, as a delegate logs its inputs first."""
        logged = self._logged.get(instruction, ())
        if len(logged) < -position or (entry := logged[position]) is None:
            return None
        span, tensor = entry
        if (dtype := numpy_dtype(dtype_named(tensor["scalar_type"]) or "")) is None:
            return None
        strides = [stride * dtype.itemsize for stride in tensor["strides"]]
        return np.ndarray(tensor["sizes"], dtype, span.view(), strides=strides)


def read_traces(events_path: str, values_path: str) -> list[Trace]:
    events, values = whole_file(events_path), whole_file(values_path)
    traces = []
    with blaming(events_path, "Trace the run again."):
        body = events.part(_LENGTH_PREFIX, events.length - _LENGTH_PREFIX, "the dump")
        for block in root_table(body, "etdump", "ETDump", Budget(events.length))["run_data"]:
            logged: dict[int, list[tuple[Span, Table] | None]] = defaultdict(list)
            for event in (each["debug_event"] for each in block["events"]):
                if event and event["instruction_id"] >= 0:
                    logged[event["instruction_id"]] += _tensors(event["debug_entry"], values)
            if block["name"] == "Execute":
                traces.append(Trace(logged))
    return traces


def _tensors(value: Table, data: Span) -> list[tuple[Span, Table] | None]:
    """None stands for what is no tensor."""
    if value["output"] and value["output"]["bool_val"]:
        return []  # The method's outputs are logged once more, under its last instruction.
    tensors = value["tensor_list"]["tensors"] if value["tensor_list"] else [value["tensor"]]
    placed: list[tuple[Span, Table] | None] = []
    for tensor in tensors:
        length = byte_count(dtype_named(tensor["scalar_type"]), tensor["sizes"]) if tensor else 0
        placed.append((data.part(tensor["offset"], length, "a value"), tensor) if length else None)
    return placed
