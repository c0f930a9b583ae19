"""Feeds batches to one method of a file as an application would, and sums up how the calls went."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.traced import piece_before
from torchgraphviz.errors import TorchGraphvizError
from torchgraphviz.ir.flow import writes_in_place
from torchgraphviz.ir.text import layout_text
from torchgraphviz.readers.pte.etdump import Trace
from torchgraphviz.results.verification import OutputDistance
from torchgraphviz.run.closeness import varies
from torchgraphviz.run.isolation import snapshot
from torchgraphviz.run.model import Model
from torchgraphviz.run.piecewise import Observation, Piecewise
from torchgraphviz.run.runtime import CannotRun, FileFailure, Runtime
from torchgraphviz.run.signature import Inputs, as_fed, in_a_layout_of_the_runtime

_SMALL_TRACE = 1 << 24
"""The calls of a method without state are traced together up to this many bytes."""
_LARGEST_TRACE = 1 << 32
_PADDING = 128
"""The runtime aligns each value that it traces."""


class Call(NamedTuple):
    name: str
    """Such as `batch 2`."""
    inputs: Inputs


class Sighting(NamedTuple):
    call: str
    observation: Observation
    remark: str
    """A sentence on an input that does not lie in memory as the file expects, or nothing."""


class MethodRun:
    """`method` is the file's, and `model` the program's that it stands for.

    Without `traces`, only the outputs are compared.
    """

    def __init__(
        self, runtime: Runtime, model: Model, ledger: Ledger, method: str, traces: bool = True
    ) -> None:
        self._runtime, self._model, self._method = runtime, model, method
        self._shipped, self._views = ledger.pairs.new.graph, ledger.pairs.old.views
        self._planned = self._shipped.inputs_of(method)
        self._states = [t for t in self._shipped.tensors if t.role == "state" and t.scope == method]
        self._piecewise = Piecewise(model, ledger, method)
        self._ops_before = {
            out.name: {
                op.id for op in piece_before(out.operand.tensor if out.operand else "", model.graph)
            }
            for out in model.outputs
        }
        self._evidence: dict[str, float] = defaultdict(float)
        self._traces, self._is_untraced = traces, not traces
        self.calls, self.shows_state = 0, False
        self.departures: dict[str, Sighting] = {}
        """By the program's id, the first call in which each place departs, the earliest first."""
        self.blurred: dict[str, Sighting] = {}
        """Likewise, the worst call of each place that could not be judged."""
        self.outputs: dict[str, OutputDistance] = {}
        """For each output, the worst piece on the way to it, in any call."""
        self.worst: list[Observation | None] = [None] * len(model.outputs)
        """For each output itself, its worst call."""
        self.notes: list[str] = []

    def run(self, batches: object) -> None:
        checked = self._model.signature.batches(batches)
        # A loader may fill the same tensors again for its next batch.
        copies = ({name: snapshot(x) for name, x in inputs.items()} for inputs in checked)
        calls = (Call(f"batch {index}", inputs) for index, inputs in enumerate(copies))
        first = next(calls)
        self._require_runnable(first.inputs)
        self._run_calls(chain([first], calls))
        self.shows_state = bool(self._states) and self.calls > 1
        if largest := self._at_largest_size(first.inputs):
            self._piecewise.reset()
            self._run_calls(iter([Call("batch 0 repeated to the largest size", largest)]))

    def told(self) -> set[str]:
        """The ids of the program's ops at which a difference would have shown."""
        graph, ran = self._model.graph, self._piecewise.ran
        told: set[str] = set()
        telling = {id for id, evidence in self._evidence.items() if evidence >= 1}
        for id in telling:
            told.update(op.id for op in piece_before(id, graph, telling))
        read = {self._views.source(o.tensor) for id in told for o in graph.op[id].operands}
        for op in graph.ops:
            # No edge leads from an op that writes through a view to those that read the tensor.
            target = op.operands[0].tensor if op.operands and writes_in_place(op) else ""
            if op.results and self._views.source(target) in read | telling:
                told.update(each.id for each in piece_before(op.results[0], graph, telling))
        if self.shows_state and told:
            told = set(ran)  # What one call leaves in the state shows in the next.
        for id in self.blurred:
            told.difference_update(op.id for op in piece_before(id, graph, self._piecewise.starts))
        return told & ran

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
        while group := self._next_group(calls):
            with self._traced(group) as results:
                for call, (outputs, trace) in zip(group, results, strict=True):
                    self._add(call, outputs, trace)
            if self._states and (later := next(calls, None)):
                self._runtime.load(self._method)
                for call in group:
                    self._execute(call)
                for call in chain([later], calls):
                    self._add(call, self._execute(call), None)

    def _next_group(self, calls: Iterator[Call]) -> list[Call]:
        group = list(islice(calls, 1))
        room = _LARGEST_TRACE // 4 if self._states else _SMALL_TRACE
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
        shares = [
            size / bound
            for value, planned in zip((inputs or {}).values(), self._planned, strict=False)
            if planned.is_bounded and isinstance(value, torch.Tensor)
            for size, bound in zip(value.shape, planned.shape or (), strict=False)
            if isinstance(bound, int) and size < bound
        ]
        share = min(1.0, 2 * max(shares, default=1.0))
        total = sum(
            each.fixed_bytes + share * each.bounded_bytes + _PADDING * each.tensor_count
            for each in self._shipped.instructions
            if each.method == self._method
        )
        returned = (self._shipped.tensor[o.tensor] for o in self._shipped.outputs if o.tensor)
        return math.ceil(total) + sum((t.nbytes or 0) + _PADDING for t in returned) + _PADDING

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
            raise FileFailure(f"{failure} That was on {call.name}.{self._remark(call)}") from None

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
        self.calls += 1
        if trace is None and self._piecewise.starts and not self._is_untraced:
            self._is_untraced = True
            self.notes.append(
                f"From {call.name} on, only the outputs were compared. There is no trace of "
                "half precision, of a method that returns None, of gigabytes of values, or with "
                "ExecuTorch 1.0."
            )
        tensors = (x for x in call.inputs.values() if isinstance(x, torch.Tensor))
        is_blank = not any(varies(x.abs() if x.is_complex() else x.double()) for x in tensors)
        observations = self._piecewise.compare(call.inputs, outputs, trace)
        for seen in observations:
            if seen.outcome == "departs":
                self.departures.setdefault(seen.id, Sighting(call.name, seen, self._remark(call)))
            elif seen.outcome == "blurred":
                sightings = [
                    Sighting(call.name, seen, ""),
                    *filter(None, [self.blurred.get(seen.id)]),
                ]
                self.blurred[seen.id] = min(sightings, key=lambda each: each.observation.score)
            elif seen.closeness and not is_blank:
                self._evidence[seen.id] += seen.closeness.evidence
        for output in (each for each in observations if each.output):
            before = self._ops_before[output.output]
            places = (p for p in observations if not p.output and p.id.partition(".")[0] in before)
            self._add_output(output, [output, *places])
            index = list(self._ops_before).index(output.output)
            known = self.worst[index] or output
            self.worst[index] = min(known, output, key=lambda o: (o.outcome != "departs", o.score))

    def _add_output(self, output: Observation, pieces: list[Observation]) -> None:
        """The program has taken over each traced value, so the output itself shows little."""
        name = (
            f"{self._method} {output.output}" if len(self._shipped.methods) > 1 else output.output
        )
        is_integer = output.closeness and output.closeness.agreement is not None
        distances = [self.outputs[name]] if name in self.outputs else []
        for seen in pieces:
            if seen.closeness and is_integer == (seen.closeness.agreement is not None):
                sqnr, largest, agreement, *_ = seen.closeness
                distances.append(OutputDistance(name, sqnr, largest, seen.needed_db, agreement))
        if distances:
            self.outputs[name] = min(
                distances, key=lambda d: (d.agreement or 0, d.sqnr_db - d.needed_db)
            )

    def _at_largest_size(self, inputs: Inputs) -> Inputs | None:
        """The batch, repeated along each axis that varies. None if it is the largest already."""
        largest = dict(inputs)
        for (name, value), planned in zip(inputs.items(), self._planned, strict=False):
            if planned.is_bounded and isinstance(value, torch.Tensor) and value.numel():
                for axis, (size, bound) in enumerate(
                    zip(value.shape, planned.shape or (), strict=False)
                ):
                    if isinstance(bound, int) and size < bound:
                        largest[name] = largest[name].index_select(axis, torch.arange(bound) % size)
        if all(largest[name] is inputs[name] for name in inputs):
            return None
        try:
            if self._trace_bytes(None) > _LARGEST_TRACE:
                raise TorchGraphvizError("its values would take over 4 GB")
            self._model.run(largest := self._model.signature.checked(largest))
        except TorchGraphvizError as error:
            cause = str(error).partition(". ")[0]
            self.notes.append(
                f"It was not run at its largest size: {cause}. Give a batch of that size."
            )
            return None
        return largest
