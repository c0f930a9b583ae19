"""Feeds batches to one method of a file as an application would, and sums up how the calls went."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.errors import TorchGraphvizError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import decibels_text
from torchgraphviz.ir.text import layout_text
from torchgraphviz.jobs.verify.coverage import RunCoverage
from torchgraphviz.jobs.verify.piecewise import Observation, Piecewise
from torchgraphviz.jobs.verify.result import OutputDistance
from torchgraphviz.readers.pte.etdump import Trace
from torchgraphviz.run.engine.isolation import frozen_copy
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.inputs.signature import Inputs, as_fed, in_a_layout_of_the_runtime
from torchgraphviz.run.runtime.process import CannotRun, FileFailure, Runtime

_SMALL_TRACE = 1 << 24
"""The calls of a method without state are traced together up to this many bytes."""
_LARGEST_TRACE = 1 << 32
_PADDING = 128
"""The runtime aligns each value that it traces."""


class Call(NamedTuple):
    name: str
    """Such as `batch 2`."""
    inputs: Inputs


class Occurrence(NamedTuple):
    """An observation, and the call that it was made in."""

    call: str
    observation: Observation
    remark: str = ""
    """A sentence on an input that does not lie in memory as the file expects."""


class MethodRun:
    """`method` is the file's, and `model` the program's that it stands for.

    Without `traces`, only the outputs are compared.
    """

    def __init__(
        self, runtime: Runtime, model: Model, ledger: Ledger, method: str, traces: bool = True
    ) -> None:
        self._runtime, self._model, self._method = runtime, model, method
        self._shipped = ledger.pairs.new.graph
        self._planned = self._shipped.inputs_of(method)
        self._states = [
            tensor
            for tensor in self._shipped.tensors
            if tensor.role == "state" and tensor.scope == method
        ]
        in_method = (
            tensor
            for tensor in model.graph.tensors
            if model.graph.method_of(tensor) == model.method
        )
        self.has_state = bool(self._states) or any(tensor.role == "state" for tensor in in_method)
        """A compiled delegate may keep it inside, where the file does not show it."""
        self.piecewise = Piecewise(model, ledger, method)
        self.coverage = RunCoverage(ledger.pairs, (model.method, method), self.piecewise)
        self._traces = traces
        self.calls: list[str] = []
        self.departures: dict[str, Occurrence] = {}
        """The first call in which each place departs, by the program's id, the earliest first."""
        self.too_noisy: dict[str, Occurrence] = {}
        """Likewise, the worst call of each place that could not be judged."""
        self.outputs: dict[str, OutputDistance] = {}
        """The worst piece on the way to each output, in any call."""
        self.worst: list[Observation | None] = [None] * len(model.outputs)
        """The worst call of each output itself."""
        self._worst_pieces: dict[str, Observation] = {}
        self.notes: list[str] = []
        self.doubts: list[str] = []

    def run(self, batches: object) -> None:
        checked = self._model.signature.batches(batches)
        # A loader may fill the same tensors again for its next batch.
        copies = ({name: frozen_copy(x) for name, x in inputs.items()} for inputs in checked)
        self.run_calls(Call(f"batch {index}", inputs) for index, inputs in enumerate(copies))

    def run_calls(self, calls: Iterable[Call]) -> None:
        """Runs them in turn, from the first state.

        The very first call is run at another size too.
        """
        remaining = iter(calls)
        earlier = len(self.calls)
        if (first := next(remaining, None)) is None:
            return
        self._require_runnable(first.inputs)
        self._run_calls(chain([first], remaining))
        self.coverage.shows_state |= self.has_state and len(self.calls) > earlier + 1
        if not earlier and (resized := self._at_another_size(first)):
            self._run_calls(iter([resized]))

    def _require_runnable(self, inputs: Inputs) -> None:
        if texts := [name for name, value in inputs.items() if isinstance(value, str)]:
            raise CannotRun(f"ExecuTorch's Python runtime takes no text, such as {texts[0]}")
        planned = (
            {slot.tensor for slot in self._shipped.memory.slots} if self._shipped.memory else ()
        )
        if any(state.id not in planned and state.nbytes for state in self._states):
            raise CannotRun("the application is to give its state memory, which Python cannot")

    def _run_calls(self, calls: Iterator[Call]) -> None:
        """A trace ends the loaded method and its state, so calls with state are traced as one."""
        self.piecewise.reset()
        while group := self._next_group(calls):
            with self._traced(group) as results:
                for call, (outputs, trace) in zip(group, results, strict=True):
                    self._add(call, outputs, trace)
            if self.has_state and (later := next(calls, None)):
                self._runtime.load(self._method)
                for call in group:
                    self._execute(call)
                for call in chain([later], calls):
                    self._add(call, self._execute(call), None)

    def _next_group(self, calls: Iterator[Call]) -> list[Call]:
        group = list(islice(calls, 1))
        room = _LARGEST_TRACE // 4 if self.has_state else _SMALL_TRACE
        used = sum(self._trace_bytes(call.inputs) for call in group)
        while group and used < room and (call := next(calls, None)):
            group.append(call)
            used += self._trace_bytes(call.inputs)
        return group

    @contextlib.contextmanager
    def _traced(self, group: list[Call]) -> Iterator[Iterable[tuple[list[Any], Trace | None]]]:
        """A trace that outgrows its buffer aborts, so only an untraced call counts as failing."""
        likely = sum(self._trace_bytes(call.inputs) for call in group)
        for size in dict.fromkeys([likely, len(group) * self._trace_bytes(None)]):
            if size > _LARGEST_TRACE or not self._traces:
                break
            try:
                self._runtime.load(self._method, size)
                outputs = [self._execute(call) for call in group]
            except FileFailure:
                continue
            with self._runtime.traces(size) as traces:
                is_whole = len(traces) == len(group)
                yield zip(outputs, traces if is_whole else [None] * len(group), strict=True)
            return
        self._runtime.load(self._method)
        yield ((self._execute(call), None) for call in group)

    def _trace_bytes(self, inputs: Inputs | None) -> int:
        """Without inputs, it is for the largest sizes."""
        shares = []
        for value, planned in zip((inputs or {}).values(), self._planned, strict=False):
            if planned.is_bounded and isinstance(value, torch.Tensor):
                for size, bound in zip(value.shape, planned.shape or (), strict=False):
                    if isinstance(bound, int) and size < bound:
                        shares.append(size / bound)
        share = min(1.0, 2 * max(shares, default=1.0))
        total = sum(
            instruction.fixed_bytes
            + share * instruction.bounded_bytes
            + _PADDING * instruction.tensor_count
            for instruction in self._shipped.instructions
            if instruction.method == self._method
        )
        returned = (
            self._shipped.tensor[output.tensor] for output in self._shipped.outputs if output.tensor
        )
        return (
            math.ceil(total)
            + sum((tensor.nbytes or 0) + _PADDING for tensor in returned)
            + _PADDING
        )

    def _execute(self, call: Call) -> list[Any]:
        values = list(call.inputs.values())
        for index, (tensor, planned) in enumerate(
            zip(self._model.signature.inputs.values(), self._planned, strict=False)
        ):
            if isinstance(values[index], torch.Tensor):
                values[index] = as_fed(values[index], tensor, planned)
        try:
            return self._runtime.run(values)
        except FileFailure as failure:
            sentence = f"{failure} That was on {call.name}.{self._remark(call)}"
            raise FileFailure(sentence, failure.cause) from None

    def _remark(self, call: Call) -> str:
        for (name, value), planned in zip(call.inputs.items(), self._planned, strict=False):
            order = planned.dim_order or ()
            if isinstance(value, torch.Tensor) and value.ndim == len(order):
                fed = in_a_layout_of_the_runtime(value, planned)
                if not fed.permute(order).is_contiguous():
                    return (
                        f" Input {name} is {layout_text(fed.dim_order())} in memory, and the file "
                        f"reads it as {layout_text(order)}. Convert it, in the application too."
                    )
        return ""

    def _add(self, call: Call, outputs: Sequence[Any], trace: Trace | None) -> None:
        observations = self.piecewise.compare(call.inputs, outputs, trace)
        self.calls.append(call.name)
        if trace is None and self._traces and self.piecewise.starts:
            self.piecewise.start_at_inputs()
            self.notes.append(
                f"Starting with {call.name}, only the outputs were compared. There is no trace of "
                "half precision, of a method that returns None, of gigabytes of values, or from a "
                "runtime that was built without its event tracer, as ExecuTorch 1.0's wheel was."
            )
        tensors = {name: x for name, x in call.inputs.items() if isinstance(x, torch.Tensor)}
        if any(seen.outcome == "departs" for seen in observations):
            for name in (name for name, value in tensors.items() if value.isnan().any()):
                self.doubts.append(
                    f"The runtime departs from the program on {call.name}, but input {name} holds "
                    "NaN there, which kernels treat in their own ways. Give inputs without NaN."
                )
                return
        self.coverage.add(list(tensors.values()), observations)
        for seen in observations:
            if seen.outcome == "departs" and seen.id not in self.departures:
                self.departures[seen.id] = Occurrence(call.name, seen, self._remark(call))
            elif seen.outcome == "too noisy":
                known = self.too_noisy.get(seen.id)
                if known is None or seen.score < known.observation.score:
                    self.too_noisy[seen.id] = Occurrence(call.name, seen)
        self._add_outputs(observations)

    def _add_outputs(self, observations: list[Observation]) -> None:
        """The program has taken over each traced value, so an output itself shows little."""
        places = [seen for seen in observations if not seen.output and seen.closeness]
        worst_before = {
            are_integers: _worst_before(
                self._model.graph, [seen for seen in places if seen.is_integer == are_integers]
            )
            for are_integers in (True, False)
        }
        positions = {output.name: index for index, output in enumerate(self._model.outputs)}
        prefix = f"{self._method} " if len(self._shipped.methods) > 1 else ""
        for seen in (seen for seen in observations if seen.output):
            index = positions[seen.output]
            name = prefix + seen.output
            self.worst[index] = min(self.worst[index] or seen, seen, key=_rank)
            pieces = worst_before[seen.is_integer].get(seen.id), seen, self._worst_pieces.get(name)
            if measured := [piece for piece in pieces if piece and piece.closeness]:
                self._worst_pieces[name] = min(measured, key=_rank)
                self.outputs[name] = _distance(name, self._worst_pieces[name])

    def _at_another_size(self, call: Call) -> Call | None:
        """The batch, repeated along each axis that varies. If it is the largest, one shorter."""
        signature = self._model.signature
        axes = []
        for (name, tensor), planned in zip(signature.inputs.items(), self._planned, strict=False):
            if planned.is_bounded and call.inputs[name].numel():
                sizes = enumerate(zip(tensor.shape or (), planned.shape or (), strict=False))
                axes += [(name, axis, int(top)) for axis, (n, top) in sizes if isinstance(n, str)]
        if not axes:
            return None
        is_largest = all(call.inputs[name].shape[axis] >= bound for name, axis, bound in axes)
        inputs = dict(call.inputs)
        for name, axis, bound in axes:
            positions = torch.arange(bound - 1 if is_largest else bound)
            inputs[name] = inputs[name].index_select(axis, positions % inputs[name].shape[axis])
        size = "a smaller size" if is_largest else "the largest size"
        try:
            if self._trace_bytes(None) > _LARGEST_TRACE and not is_largest:
                raise TorchGraphvizError("its values would take over 4 GB")
            inputs = signature.checked(inputs)
            self._model.run(copy.deepcopy(inputs))
        except TorchGraphvizError as error:
            cause = str(error).partition(". ")[0]
            self.notes.append(f"It was not run at {size}: {cause}. Give a batch of such a size.")
            return None
        return Call(f"{call.name} {'cut' if is_largest else 'repeated'} to {size}", inputs)


def _rank(seen: Observation) -> tuple[bool, float, float]:
    """The worst is the lowest."""
    if seen.closeness is None:
        return False, -math.inf, -math.inf
    margin = seen.closeness.sqnr_db - seen.needed_db
    return seen.outcome != "departs", seen.closeness.agreement or 0, margin


def _worst_before(graph: Graph, places: list[Observation]) -> dict[str, Observation]:
    """The worst of the places that each tensor is or follows from, by its id."""
    worst = {seen.id: seen for seen in places}
    for op in graph.ops:
        earlier = [worst[operand.tensor] for operand in op.operands if operand.tensor in worst]
        for id in op.results:
            if candidates := ([worst[id], *earlier] if id in worst else earlier):
                worst[id] = min(candidates, key=_rank)
    return worst


def _distance(name: str, seen: Observation) -> OutputDistance:
    closeness, reason = seen.closeness, ""
    assert closeness is not None
    if seen.outcome == "too noisy":
        reason = "not judged: the program's own rounding moves it as far"
    elif seen.outcome == "departs" and (channel := closeness.channel):
        reason = f"{channel} is at {decibels_text(channel.sqnr_db)}"
    elif seen.score_with_biases is not None:
        reason = f"{decibels_text(seen.score_with_biases)} with biases rounded as in the file"
    elif seen.outcome == "agrees" and not seen.is_integer and closeness.sqnr_db < seen.needed_db:
        reason = f"{decibels_text(seen.score)} beyond half a step of its last rounding"
    figures = closeness.sqnr_db, closeness.largest_error, seen.needed_db, closeness.agreement
    return OutputDistance(name, *figures, reason)
