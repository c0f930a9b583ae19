"""A .pte as a model that can be run, on ExecuTorch's runtime. It shows only its outputs."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from torchgraphviz.errors import OptionError, TorchGraphvizError
from torchgraphviz.ir import Graph, Tensor
from torchgraphviz.ir.dtypes import is_short_integer
from torchgraphviz.run.engine.execution import tensor_text
from torchgraphviz.run.engine.model import Model, chosen_method
from torchgraphviz.run.inputs.signature import Inputs, Signature, as_fed
from torchgraphviz.run.runtime.process import CannotRun, FileFailure, Runtime

_LONGEST_WAIT = 3600.0
_FEWEST_CALLS, _MOST_CALLS, _TIMING_SECONDS = 5, 50, 3.0


class _Loaded:
    """A method in a runtime of its own, which keeps its state from call to call."""

    def __init__(self, graph: Graph) -> None:
        self.runtime = Runtime(graph, _LONGEST_WAIT).__enter__()
        self.is_loaded = False
        weakref.finalize(self, self.runtime.__exit__, None)


class FileModel:
    """It has what `Model` has for the code that only calls a model and looks at its outputs."""

    def __init__(self, graph: Graph, method: str | None = None) -> None:
        self.graph = graph
        self.method = chosen_method(method, list(graph.methods))
        self.outputs, self._planned = graph.outputs_of(self.method), graph.inputs_of(self.method)
        examples = {tensor.name: _example(tensor) for tensor in self._planned}
        self.program = None
        self.signature = Signature(None, graph, self.method, examples)
        self._original: Model | None = None

    @property
    def input_graph(self) -> Graph:
        """The graph that `signature` is of."""
        return self._original.input_graph if self._original else self.graph

    def take_names_from(self, original: Model) -> None:
        """A file keeps neither the names nor the nesting of its inputs and outputs."""
        if len(original.signature.inputs) == len(self._planned):
            original.signature.sizes = original.signature.sizes or self.signature.sizes
            self._original, self.signature = original, original.signature

    def fresh_state(self) -> Any:
        return _Loaded(self.graph)

    def run(self, inputs: Mapping[str, Any], state: Any = None, **_: object) -> list[Any]:
        state = state or self.fresh_state()
        with self._runtime_of(state) as runtime:
            outputs = runtime.run(self._fed(inputs))
        # An input that the method writes to is returned too, before the real outputs.
        return outputs[max(len(outputs) - len(self.outputs), 0) :]

    def seconds_for(self, inputs: Inputs, state: _Loaded) -> float:
        with self._runtime_of(state) as runtime:
            return runtime.seconds_for(self._fed(inputs))

    def write_times(self, batches: object, path: str) -> None:
        """Every batch runs, and the last one again until there are enough calls for a median."""
        state = self.fresh_state()
        with self._runtime_of(state, trace_bytes=0) as runtime:
            for calls, inputs in enumerate(self.signature.batches(batches), 1):  # noqa: B007
                runtime.seconds_for(self._fed(inputs))
            for _ in enough_turns(calls):
                runtime.seconds_for(self._fed(inputs))
            runtime.write_times(path)

    def returned(self, outputs: list[Any]) -> Any:
        if self._original:
            return self._original.returned(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tensor_text(self, id: str) -> str:
        return tensor_text(id, self.graph)

    def _fed(self, inputs: Mapping[str, Any]) -> list[Any]:
        named = zip(self.signature.inputs.values(), self._planned, strict=True)
        fed = []
        for value, (tensor, planned) in zip(inputs.values(), named, strict=True):
            if isinstance(value, torch.Tensor):
                value = as_fed(value, tensor, planned)
                if value.is_floating_point() and is_short_integer(planned.dtype):
                    raise unknown_scale(f"Its input {tensor.name}", str(planned.dtype))
            fed.append(value)
        return fed

    @contextlib.contextmanager
    def _runtime_of(self, state: _Loaded, trace_bytes: int | None = None) -> Iterator[Runtime]:
        try:
            if not state.is_loaded:
                state.runtime.load(self.method, trace_bytes)
                state.is_loaded = True
            yield state.runtime
        except BaseException as error:
            state.runtime.__exit__(type(error))  # Its process may be in the middle of a request.
            if isinstance(error, CannotRun):
                raise TorchGraphvizError(f"{self.graph.name} was not run: {error}.") from None
            if isinstance(error, FileFailure):
                raise TorchGraphvizError(f"{self.graph.name}: {error}") from None
            raise


Runnable: TypeAlias = Model | FileModel


def unknown_scale(port: str, dtype: str) -> OptionError:
    return OptionError(
        f"The model cannot be held against floats. {port} is {dtype}, and it does not state the "
        "scale. Take that from the quantized program: pass tgv.read(path, names=program) as the "
        "model, or --names PROGRAM."
    )


def enough_turns(done: int) -> Iterator[int]:
    deadline = time.monotonic() + _TIMING_SECONDS
    for turn in range(done, _MOST_CALLS):
        if turn >= _FEWEST_CALLS and time.monotonic() > deadline:
            return
        yield turn


def _example(tensor: Tensor) -> object:
    """Only its dtype is looked at. Any value will do for an input that is no tensor."""
    dtype = getattr(torch, tensor.dtype or "", None)
    is_tensor = tensor.shape is not None and isinstance(dtype, torch.dtype)
    return torch.empty(0, dtype=dtype) if is_tensor else ...
