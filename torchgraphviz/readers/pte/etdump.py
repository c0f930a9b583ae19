"""Reads the values and the times that ExecuTorch's runtime has traced.

An ETDump has a block of events for each call of a method. A debug event gives an instruction's
number, and says where one of its values lies in a second file. A profile event gives its time.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct, field

from torchgraphviz.errors import ReadError
from torchgraphviz.ir import Array
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.readers.limits import DamageError, blaming
from torchgraphviz.readers.pte.flatbuffer import Budget, Table, root_table
from torchgraphviz.readers.pte.spans import Span, byte_count, whole_file
from torchgraphviz.readers.pte.values import dtype_named

_LENGTH_PREFIX = 4
_CURE = "Trace the run again."
_KERNEL = "native_call_"
UNNAMED = "?"
"""A portable kernel that does not give its name."""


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


class TimedCall(Struct):
    """One call of a method. Times are in the ticks of the runner's clock, by instruction."""

    total: int = 0
    ticks: Counter[int] = field(default_factory=Counter)
    kernels: dict[int, str] = field(default_factory=dict)
    """Such as `add.out`, or nothing for a delegate."""
    steps: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """The ticks of a delegate's own steps, in their order and by its names, if it times them."""


def _calls(path: str) -> list[Table]:
    file = whole_file(path)
    if file.head(12)[8:] != b"ED00":
        raise ReadError(f"{path} is not an ETDump. Give the file that the runner's tracer wrote.")
    body = file.part(_LENGTH_PREFIX, int.from_bytes(file.head(4), "little"), "the dump")
    blocks = root_table(body, "etdump", "ETDump", Budget(file.length))["run_data"]
    return [block for block in blocks if block["name"] == "Execute"]


def read_times(path: str) -> list[TimedCall]:
    calls = []
    with blaming(path, _CURE):
        for block in _calls(path):
            call = TimedCall()
            for event in filter(None, (event["profile_event"] for event in block["events"])):
                name = event["name"] or ""
                index = event["instruction_id"]
                if (ticks := event["end_time"] - event["start_time"]) < 0:
                    raise DamageError("an event ends before it starts")
                if name == "Method::execute":
                    call.total = ticks
                elif name in ("OPERATOR_CALL", "DELEGATE_CALL"):
                    call.ticks[index] += ticks  # An instruction in a loop runs many times.
                    call.kernels.setdefault(index, "" if name == "DELEGATE_CALL" else UNNAMED)
                elif name.startswith(_KERNEL):
                    call.kernels[index] = name.removeprefix(_KERNEL)
                elif inner := event["delegate_debug_id_str"]:
                    call.steps[index][inner] += ticks
            calls.append(call)
    return [call for call in calls if call.ticks]


def read_traces(events_path: str, values_path: str) -> list[Trace]:
    values = whole_file(values_path)
    traces = []
    with blaming(events_path, _CURE):
        for block in _calls(events_path):
            logged: dict[int, list[tuple[Span, Table] | None]] = defaultdict(list)
            for event in (event["debug_event"] for event in block["events"]):
                if event and event["instruction_id"] >= 0:
                    logged[event["instruction_id"]] += _tensors(event["debug_entry"], values)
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
