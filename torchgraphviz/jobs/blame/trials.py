"""Real runs: with some decisions changed, and unquantized against the reference."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, Literal

import torch

from torchgraphviz.ir import id_order
from torchgraphviz.ir.measured import Metric, OutputMetric
from torchgraphviz.jobs.blame.result import Departure
from torchgraphviz.run.engine.editing import Edit, EditableModel
from torchgraphviz.run.engine.execution import keeping
from torchgraphviz.run.engine.isolation import frozen_copy, progress_bar
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.reference import paired_inputs
from torchgraphviz.run.engine.roundings import Decision
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.scoring.metrics import OutputComparison
from torchgraphviz.run.scoring.tallies import Ratio

_SAME_DB, _SAME_IN_HALF_PRECISION_DB = 60.0, 30.0
"""Folding and reordering float arithmetic stay well above these."""


class Trial:
    """One set of edits, with its own state and its sums over the batches so far."""

    def __init__(
        self,
        editable: EditableModel,
        metric: Metric | None,
        edits: Mapping[Decision, Edit],
        default: Literal["on", "off"] = "off",
    ) -> None:
        self.changes = editable.changes(edits, default)
        self.state = editable.fresh_state()
        self.comparison = OutputComparison(editable.model, metric, is_brief=True)
        self.metrics: tuple[OutputMetric, ...] = ()
        """Replaced whole after each batch, so that an interruption leaves no half-made figure."""

    def add(self, outputs: Sequence[Any], expected: Sequence[Any]) -> None:
        self.comparison.add(outputs, expected)
        self.metrics = self.comparison.metrics()

    @property
    def score(self) -> OutputMetric | None:
        return self.metrics[0] if self.metrics else None

    def worst(self, name: str) -> OutputMetric | None:
        return next((metric for metric in self.metrics if metric.name == name), None)

    @property
    def guide(self) -> OutputMetric:
        """KL or SQNR, which change smoothly where a count or a caller's function may not."""
        return self.worst("kl") or self.worst("sqnr") or self.metrics[0]

    @property
    def loss(self) -> float:
        return loss_of(self.guide)


def loss_of(metric: OutputMetric, best: float = 1.0) -> float:
    """Zero for no damage, and about additive over causes. `best` is a function's for no damage."""
    if metric.name == "sqnr":
        return 10 ** (-max(metric.value, -1000) / 10) if metric.value > -math.inf else math.inf
    return (0 if metric.name == "kl" else best) - metric.goodness


class KeptBatches:
    """Inputs and unquantized outputs, on disk, so that memory does not grow with their number.

    This also lets an iterator, or a loader that shuffles, give every trial the same data.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def add(self, inputs: Inputs, outputs: list[Any]) -> None:
        # A view would be saved with all of the tensor that it is a view of.
        pickle.dump(
            ({name: frozen_copy(value) for name, value in inputs.items()}, outputs), self._file
        )
        self.count += 1

    def __iter__(self) -> Iterator[tuple[Inputs, list[Any]]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))


def run_trials(
    trials: Sequence[Trial],
    editable: EditableModel,
    batches: KeptBatches,
    text: str,
    progress: bool | None,
) -> None:
    """Trials branch off one unquantized run where they first differ, which halves their cost.

    With state, such as a KV cache, they differ from the first op of the second batch on.
    """
    model = editable.model
    unquantized = editable.changes({}, "off")
    with progress_bar(text, len(trials) * batches.count, "run", progress) as bar:
        for inputs, expected in batches:
            shared_run = (
                None
                if model.schedule.written_attributes
                else model.start(inputs, changes=unquantized)
            )
            for trial in sorted(
                trials, key=lambda t: shared_run.branching_point(t.changes) if shared_run else 0
            ):
                run = (
                    shared_run.branch(trial.changes)
                    if shared_run
                    else model.start(inputs, state=trial.state, changes=trial.changes)
                )
                trial.add(run.finish(), expected)
                bar.update()


class ReferenceComparison:
    def __init__(
        self,
        editable: EditableModel,
        reference: Model,
        partners: Mapping[str, str],
        metric: Metric | None,
    ) -> None:
        self._editable, self._reference, self._partners = editable, reference, partners
        model = editable.model
        self._renamed = paired_inputs(model, reference, "the reference")
        self._state = reference.fresh_state()
        self._quantized = OutputComparison(model, metric, is_brief=True)
        self._unquantized = OutputComparison(model, None, is_brief=True)
        dtypes = {
            tensor.dtype
            for side in (model, reference)
            for tensor in side.graph.tensors
            if not tensor.is_folded
        }
        self._same = _SAME_IN_HALF_PRECISION_DB if dtypes & {"float16", "bfloat16"} else _SAME_DB
        self._departing: Inputs | None = None
        self.score: OutputMetric | None = None
        """Of the program as it is, against the reference."""

    def add(self, inputs: Inputs, quantized: list[Any], unquantized: list[Any]) -> None:
        expected = self._reference.run(self._renamed(inputs), state=self._state)
        self._quantized.add(quantized, expected)
        self._unquantized.add(unquantized, expected)
        self.score = next(iter(self._quantized.metrics()), None)
        if self._departing is None and self._departs():
            self._departing = inputs

    def departure(self) -> Departure | None:
        if self._departing is None or not (output := self._departs()):
            return None
        graph = self._editable.model.graph
        sqnrs = self._sqnrs(self._departing)
        # Going back from the output passes over a pair that differs harmlessly, as when a
        # quantizer rescales a tensor and the next layer undoes that.
        pending = [out.operand.tensor for out in self._editable.model.outputs if out.operand]
        seen = set(pending)
        departing = []
        while pending:
            id = pending.pop()
            if sqnrs.get(id, 0) < self._same and (op := graph.producer(id)):
                if id in sqnrs:
                    departing.append(id)
                earlier = {operand.tensor for operand in op.operands} - seen
                seen |= earlier
                pending += earlier
        if not departing:
            return Departure(output)
        tensor = graph.tensor[min(departing, key=id_order)]
        op = graph.op[tensor.op_id]
        return Departure(
            output=output,
            id=tensor.id,
            name=tensor.name,
            module=tensor.module,
            sqnr_db=sqnrs[tensor.id],
            source=str(op.source or ""),
            is_still_quantized=any(
                operand.tensor in self._editable.not_switched for operand in op.operands
            ),
        )

    def _departs(self) -> OutputMetric | None:
        worst = next(iter(self._unquantized.metrics()), None)
        if worst is None:
            return None
        # Any other metric here is a share of equal values.
        needed = self._same if worst.name == "sqnr" else 1
        return worst if worst.value < needed else None

    def _sqnrs(self, inputs: Inputs) -> dict[str, float]:
        """The SQNR of each tensor that has a counterpart, with no quantization applied."""
        editable = self._editable
        truths = dict[str, list[Any]]()
        found = dict[str, float]()
        wanted = {
            id for id in self._partners.values() if not self._reference.graph.tensor[id].is_stored
        }
        self._reference.run(self._renamed(inputs), visit=keeping(wanted, truths))

        def compare(id: str, value: Any) -> None:
            truth = truths.get(self._partners.get(id, ""), [None])[0]
            if id in found or not (
                isinstance(truth, torch.Tensor) and isinstance(value, torch.Tensor)
            ):
                return
            if (
                truth.numel() == value.numel() > 0
                and value.is_floating_point() == truth.is_floating_point()
            ):
                ratio = Ratio()
                ratio.compare(truth, value)
                found[id] = ratio.decibels or 0.0

        changes = editable.changes({}, "off")
        editable.model.run(inputs, state=editable.fresh_state(), changes=changes, visit=compare)
        return found
