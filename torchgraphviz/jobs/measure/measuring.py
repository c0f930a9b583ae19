"""Streams batches through a program and its reference, and sums up each tensor's error.

A weight is compared with the original that `convert_pt2e` leaves behind, or else with the
reference's, into which a batch norm is folded first. A prepared or annotated graph is quantized as
its observers state.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchgraphviz.checks.context import opaque_results
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph, Tensor, id_order
from torchgraphviz.ir.measured import Metric, TensorError
from torchgraphviz.ir.sharing import maskable
from torchgraphviz.jobs.measure.accuracy import Accuracy
from torchgraphviz.jobs.measure.float16 import Float16Watcher, is_half
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.quant.block_scales import unapplied_rounding
from torchgraphviz.run.engine.editing import EditableModel, Rounded
from torchgraphviz.run.engine.execution import keeping
from torchgraphviz.run.engine.grids import as_tensor, grid_of
from torchgraphviz.run.engine.isolation import progress_bar
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.reference import match_reference, paired_inputs
from torchgraphviz.run.inputs.random_batches import RandomBatches
from torchgraphviz.run.inputs.signature import Inputs, batch_count
from torchgraphviz.run.runtime.file_model import FileModel, Runnable
from torchgraphviz.run.scoring.closeness import closeness_of
from torchgraphviz.run.scoring.metrics import OutputComparison
from torchgraphviz.run.scoring.tallies import ErrorSums, decibels, widen

_NEARLY_ALL = 0.999
"""A few integers may flip where floats differ only in their last bits."""
_Outputs = tuple[list[Any], list[Any] | None]
"""A run's outputs, and those with quantization off if it has them."""


class MeasuredSide(NamedTuple):
    """What the runs showed of one model. All but its measurement is there only for `diff`."""

    measurement: Measurement
    accuracy: Accuracy
    likeness_db: float | None
    """How close it is to its reference with quantization off, in the worst batch, if known."""
    borrowed_weights: Sequence[tuple[Tensor, torch.Tensor]]
    """The weights whose float values that run took from the reference, each with those."""


class Measured(NamedTuple):
    sides: list[MeasuredSide]
    sameness_db: float | None
    """How close two references are or, without any, two models with quantization off."""
    last_batch: Inputs


class _ReferenceRun:
    """A reference runs once on each batch, however many models are held against it."""

    def __init__(self, reference: Runnable, first: Runnable) -> None:
        self._reference = reference
        self._state = reference.fresh_state()
        self._renamed = paired_inputs(first, reference, "the reference")
        self.wanted: set[str] = set()
        self.outputs: list[Any] = []
        self.truths: dict[str, list[Any]] = {}

    def run(self, inputs: Inputs) -> None:
        self.truths = defaultdict(list)
        visit = keeping(self.wanted, self.truths)
        self.outputs = self._reference.run(self._renamed(inputs), state=self._state, visit=visit)


def measure_models(
    models: Sequence[Runnable],
    batches: object,
    references: Sequence[Runnable | None],
    metric: Metric | None,
    progress: bool | None,
    float16: bool = False,
    is_for_diff: bool = False,
) -> Measured:
    """Each model has its place in `references`. The batches are read once."""
    original = next(
        (candidate for candidate in (*references, *models) if isinstance(candidate, Model)), None
    )
    meters: list[_Meter | _FileMeter] = []
    for model, reference in zip(models, references, strict=True):
        if isinstance(model, Model):
            assert not isinstance(reference, FileModel)
            runs_unquantized = reference is None or is_for_diff
            meters.append(_Meter(model, reference, metric, float16, runs_unquantized))
        elif float16:
            raise OptionError("float16 needs every op's values. Check the program, not its .pte.")
        else:
            if original:
                model.take_names_from(reference if isinstance(reference, Model) else original)
            meters.append(_FileMeter(model, reference is not None, metric))
    runs = {
        reference: _ReferenceRun(reference, models[0])
        for reference in dict.fromkeys(references)
        if reference
    }
    for meter, reference in zip(meters, references, strict=True):
        if reference:
            runs[reference].wanted.update(meter.counterparts.values())
    renamers = [paired_inputs(models[0], model, "another model") for model in models]
    accuracies = [Accuracy(model) for model in models]
    likenesses: list[list[float]] = [[] for _ in models]
    samenesses = []
    with progress_bar("Measuring", batch_count(batches), "batch", progress) as bar:
        for inputs, labels in models[0].signature.labelled_batches(batches):
            for run in runs.values():
                run.run(inputs)
            # What each side computes without quantization: its reference, or else itself.
            functions = []
            for number, (meter, reference) in enumerate(zip(meters, references, strict=True)):
                truth = runs[reference] if reference else None
                outputs, unquantized = meter.add(renamers[number](inputs), truth)
                functions.append(truth.outputs if truth else unquantized)
                if is_for_diff:
                    accuracies[number].add(inputs, outputs, labels)
                    if truth and unquantized:
                        likenesses[number].append(_sameness_db(truth.outputs, unquantized))
            if is_for_diff and len(functions) == 2 and functions[0] and functions[1]:
                samenesses.append(_sameness_db(functions[0], functions[1]))
            bar.update()
    is_random = isinstance(batches, RandomBatches)
    sides = [
        MeasuredSide(meter.result(is_random), accuracy, min(likeness, default=None), meter.borrowed)
        for meter, accuracy, likeness in zip(meters, accuracies, likenesses, strict=True)
    ]
    return Measured(sides, min(samenesses, default=None), inputs)


def _sameness_db(first: Sequence[Any], second: Sequence[Any]) -> float:
    pairs = [
        (one, other.reshape(one.shape) if one.numel() == other.numel() else None)
        for one, other in zip(first, second, strict=False)
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and one.numel()
    ]
    scores = [] if len(first) == len(second) else [-math.inf]
    for one, other in pairs:
        if other is None:
            return -math.inf
        if one.is_floating_point() == other.is_floating_point():
            closeness = closeness_of(one, other)
            is_slight = (closeness.agreement or 0) > _NEARLY_ALL
            scores.append(math.inf if is_slight else closeness.score)
    return min(scores, default=math.inf)


class _FileMeter:
    """A .pte cannot be run with quantization off, so only a reference gives it an error."""

    def __init__(self, model: FileModel, has_reference: bool, metric: Metric | None) -> None:
        self._model = model
        self._has_reference = has_reference
        self._batches = 0
        self._state = model.fresh_state()
        self._outputs = OutputComparison(model, metric)
        self.counterparts: dict[str, str] = {}
        self.borrowed: list[tuple[Tensor, torch.Tensor]] = []

    def add(self, inputs: Inputs, truth: _ReferenceRun | None) -> _Outputs:
        outputs = self._model.run(inputs, state=self._state)
        if truth:
            self._outputs.add(outputs, truth.outputs)
        self._batches += 1
        return outputs, outputs if is_unquantized(self._model.graph) else None

    def result(self, is_random: bool) -> Measurement:
        return Measurement(
            tensors=(),
            batches=self._batches,
            is_random=is_random,
            outputs=self._outputs.errors(),
            metrics=self._outputs.metrics() if self._has_reference else (),
            has_reference=self._has_reference,
            method=self._model.method,
            is_of_a_file=True,
        )


def is_unquantized(graph: Graph) -> bool:
    return not any(tensor.encodings for tensor in graph.tensors) and not opaque_results(graph)


class _Meter:
    def __init__(
        self,
        model: Model,
        reference: Model | None,
        metric: Metric | None,
        float16: bool,
        runs_unquantized: bool,
    ) -> None:
        self._model = model
        self._has_reference = reference is not None
        graph = model.graph
        partners, self._floats = match_reference(model, reference, runs_unquantized)
        self.borrowed = self._floats.borrowed
        editable = EditableModel(model, self._floats)
        self._tensors = [
            tensor
            for tensor in graph.tensors
            if tensor.encodings and graph.method_of(tensor) == model.method
        ]
        self.counterparts = {
            tensor.id: partners[tensor.id]
            for tensor in self._tensors
            if tensor.id in partners and not tensor.is_stored
        }
        self._maskable = maskable(graph)
        self._sums: dict[tuple[str, int], ErrorSums] = {}
        # A tensor may be quantized for each of its readers in the same way; the first counts.
        firsts = {
            (rounding.tensor, rounding.read): rounding
            for rounding in reversed(editable.roundings)
            if rounding.source or rounding.restored
        }
        self._changes = editable.watching(dict.fromkeys(firsts.values(), self._count))
        self._state = editable.fresh_state()
        self._unquantized = None
        if editable.decisions and runs_unquantized:
            self._unquantized = {
                "changes": editable.changes({}, "off"),
                "state": editable.fresh_state(),
            }
        self._outputs = OutputComparison(model, metric)
        self._half = Float16Watcher(graph) if float16 or is_half(graph) else None
        self._batches = 0
        self._truths: Mapping[str, list[Any]] = {}
        self._turns: Counter[tuple[str, int]] = Counter()

    def add(self, inputs: Inputs, truth: _ReferenceRun | None) -> _Outputs:
        expected = truth.outputs if truth else None
        self._truths, self._turns = truth.truths if truth else {}, Counter()
        visit = self._half.visit if self._half else None
        outputs = self._model.run(inputs, state=self._state, changes=self._changes, visit=visit)
        unquantized = None if self._tensors else outputs
        if self._unquantized:
            unquantized = self._model.run(inputs, **self._unquantized)
            expected = expected if self._has_reference else unquantized
        if expected is not None:
            self._outputs.add(outputs, expected)
        self._truths = {}
        self._batches += 1
        return outputs, unquantized

    def result(self, is_random: bool) -> Measurement:
        rows = [
            _row(tensor, index, self._sums_of(tensor, index))
            for tensor in self._tensors
            for index in range(len(tensor.encodings))
        ]
        rows.sort(key=_worst_first)
        with_total = {row.id for row in rows if row.total_sqnr_db is not None}
        blank = {row.id for row in rows if row.local_sqnr_db is None}
        return Measurement(
            tensors=tuple(rows),
            batches=self._batches,
            unmatched=tuple(
                tensor.id
                for tensor in self._tensors
                if self._has_reference and tensor.id not in with_total
            ),
            is_random=is_random,
            outputs=self._outputs.errors() if self._has_reference else (),
            metrics=self._outputs.metrics() if self._has_reference or self._unquantized else (),
            has_reference=self._has_reference,
            method=self._model.method,
            float16_faults=self._half.faults() if self._half else (),
            weights_not_measured=sum(
                tensor.id in blank for tensor in self._tensors if tensor.is_weight
            ),
            notes=tuple(unapplied_rounding(self._model.graph)),
        )

    def _count(self, rounded: Rounded) -> None:
        tensor = self._model.graph.tensor[rounded.rounding.tensor]
        key = tensor.id, tensor.encodings.index(rounded.rounding.read)
        if not rounded.is_first or (tensor.is_static and key in self._sums):
            return
        maker = self._model.graph.producer(rounded.rounding.source or "")
        if tensor.is_stored and maker and maker.family == "zeros":
            truth = None  # Training rounds zeros in place of a bias, which it adds in float.
        elif tensor.is_stored and tensor.role != "state":
            truth = self._floats.in_reference(tensor)
        else:
            # In a loop, each turn has its own.
            turns = self._truths.get(self.counterparts.get(tensor.id, ""), [])
            truth = turns[self._turns[key]] if self._turns[key] < len(turns) else None
            self._turns[key] += 1
        if not (isinstance(truth, torch.Tensor) and truth.numel() == rounded.values.numel()):
            truth = None
        written, read = rounded.written, rounded.read
        has_grids = written and read and written.blocks == read.blocks
        if not has_grids or rounded.rounding.written.is_off:
            written = read = None
        is_known = has_grids or (rounded.rounding.restored and not rounded.rounding.is_simulated)
        if key not in self._sums:
            self._sums[key] = ErrorSums(tensor.id, self._model.graph, tensor.id in self._maskable)
        if is_known:
            self._sums[key].add(rounded.values, rounded.restored, written, read, truth)
        else:
            self._sums[key].extremes.add(rounded.values)

    def _sums_of(self, tensor: Tensor, index: int) -> ErrorSums:
        """A weight that no op was seen to dequantize is dequantized as its encoding says."""
        if (tensor.id, index) in self._sums:
            return self._sums[tensor.id, index]
        sums = ErrorSums(tensor.id, self._model.graph, tensor.id in self._maskable)
        array = tensor.load() if tensor.is_stored and tensor.role != "state" else None
        if array is None or not array.size:
            return sums
        stored = as_tensor(array)
        if (grid := grid_of(tensor.encodings[index], stored)) is None:
            return sums
        restored = grid.real(grid.split(stored).to(grid.scale.dtype))
        if (values := self._floats.of(tensor)) is None:
            sums.extremes.add(restored)
            sums.add_levels(grid, restored)
        else:
            sums.add(widen(values), restored, grid, grid, self._floats.in_reference(tensor))
        return sums


def _row(tensor: Tensor, index: int, sums: ErrorSums) -> TensorError:
    count, steps = sums.local.count, sums.squared_steps
    return TensorError(
        id=tensor.id,
        name=tensor.name,
        module=tensor.module,
        local_sqnr_db=sums.local.decibels,
        total_sqnr_db=sums.total.decibels,
        rmse_over_scale=None if steps is None else math.sqrt(steps / count),
        clipped_share=None if sums.clipped is None else sums.clipped / count,
        levels_used=None if sums.levels is None else int(sums.levels.count_nonzero()),
        observed_min=sums.extremes.low,
        observed_max=sums.extremes.high,
        encoding_index=index,
        clipping_sqnr_db=None
        if sums.clipped is None
        else decibels(sums.local.signal, sums.clipping_noise),
        range_cut_by=sums.extremes.cut_by(sums.grid) if sums.clipped and sums.grid else None,
    )


def _worst_first(row: TensorError) -> tuple[object, ...]:
    return row.local_sqnr_db is None, row.local_sqnr_db or 0, id_order(row.id)
