"""Streams batches through a program and its reference, and sums up each tensor's error."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.measurement import Measurement, Metric, TensorError
from torchgraphviz.ir.op import id_order
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.run.matching import Matches
from torchgraphviz.run.metrics import OutputComparison
from torchgraphviz.run.model import Model, snapshot
from torchgraphviz.run.probes import Probe
from torchgraphviz.run.progress import progress_bar
from torchgraphviz.run.random_inputs import RandomBatches
from torchgraphviz.run.reference import matches_with, opened_reference, paired_inputs
from torchgraphviz.run.signature import Inputs, batch_count
from torchgraphviz.run.sites import activation_bounds, maskable, sites
from torchgraphviz.run.tallies import Tally
from torchgraphviz.run.weights import FloatWeights, weight_tally


def measured(
    models: Sequence[Model],
    batches: object,
    reference: object,
    metric: Metric | None,
    progress: bool | None,
) -> list[Measurement]:
    """The batches are read once, and the reference runs once on each."""
    original = None if reference is None else opened_reference(reference, models[0])
    meters = [_Meter(model, original, metric) for model in models]
    wanted = {id for meter in meters for id in meter.wanted}
    names = [paired_inputs(models[0], model, "another model") for model in models]
    truths: dict[str, list[Any]] = defaultdict(list)

    def keep(id: str, value: Any) -> Any:
        if id in wanted:
            truths[id].append(snapshot(value))
        return value

    to_reference = paired_inputs(models[0], original, "the reference") if original else None
    with progress_bar("Measuring", batch_count(batches), "batch", progress) as bar:
        for inputs in models[0].signature.batches(batches):
            truths.clear()
            expected = original.run(to_reference(inputs), keep) if original and to_reference else []
            for meter, renamed in zip(meters, names, strict=True):
                meter.add(renamed(inputs), expected, truths)
            bar.update()
    return [meter.result(is_random=isinstance(batches, RandomBatches)) for meter in meters]


class _Meter:
    def __init__(self, model: Model, reference: Model | None, metric: Metric | None) -> None:
        self._model, self._reference, graph = model, reference, model.graph
        self.batches = 0
        self._matches = matches_with(model, reference) if reference else Matches()
        self._floats = FloatWeights(model, reference, self._matches)
        self._tensors = [
            t for t in graph.tensors if t.encodings and t.scope.partition("/")[0] == model.method
        ]
        weights = (self._floats.in_reference(t) for t in self._tensors if t.is_stored)
        if reference and not self._matches.ops and all(each is None for each in weights):
            raise OptionError(
                "No op or weight of the program has a counterpart in the reference. Pass the "
                "float program that this one was quantized from, exported with the same inputs."
            )
        self._tallies: dict[tuple[str, int], Tally] = {}
        self._probes: list[Probe] = []
        self._listeners: dict[str, list[Probe]] = defaultdict(list)
        masked = maskable(graph)
        for site in sites(model.assembly, graph):
            key = site.tensor, graph.tensor[site.tensor].encodings.index(site.read)
            tally = None if key in self._tallies else self._tallies.setdefault(key, Tally())
            probe = Probe(site, tally, activation_bounds(graph, site.tensor), site.tensor in masked)
            self._probes.append(probe)
            for id in probe.needs:
                self._listeners[id].append(probe)
        self.wanted = {self._matches.tensors.get(probe.site.tensor) for probe in self._probes}
        self._truths: dict[str | None, list[Any]] = {}
        self._turns: dict[int, int] = {}
        self._outputs = OutputComparison(model, metric)

    def add(self, inputs: Inputs, expected: list[Any], truths: dict[Any, list[Any]]) -> None:
        self._truths, self._turns = truths, defaultdict(int)
        outputs = self._model.run(inputs, self._visit)
        if self._reference:
            self._outputs.add(outputs, expected)
        for probe in self._probes:
            probe.seen.clear()
            if self._model.graph.tensor[probe.site.tensor].is_static and probe.tally:
                probe.tally = None if probe.tally.low is not None else probe.tally
        self.batches += 1

    def _visit(self, id: str, value: Any) -> Any:
        for probe in self._listeners.get(id, ()):
            probe.seen[id] = value
            if id == probe.site.trigger:
                value = probe.fire(value, self._truth(probe))
                if not self._model.enclosing(id, ("loop",)):
                    probe.seen.clear()
        return value

    def _truth(self, probe: Probe) -> torch.Tensor | None:
        tensor, source = (
            self._model.graph.tensor[probe.site.tensor],
            probe.seen.get(probe.site.source),
        )
        if tensor.is_stored and tensor.role != "state":
            truths = [self._floats.in_reference(tensor) if probe.tally else None]
        else:
            # In a loop, each turn has its own.
            turn = self._turns[id(probe)] = self._turns[id(probe)] + 1
            truths = self._truths.get(self._matches.tensors.get(tensor.id), [])[turn - 1 :]
        truth = truths[0] if truths else None
        if isinstance(truth, torch.Tensor) and isinstance(source, torch.Tensor):
            return truth.to(source.device) if truth.numel() == source.numel() else None
        return None

    def result(self, is_random: bool) -> Measurement:
        rows = [
            _row(tensor, index, self._tally(tensor, index))
            for tensor in self._tensors
            for index in range(len(tensor.encodings))
        ]
        rows.sort(key=_worst_first)
        compared = {row.id for row in rows if row.total_sqnr_db is not None}
        unmatched = [t.id for t in self._tensors if t.id not in compared and self._reference]
        outputs = [
            TensorError(out.operand.tensor, out.name, "", None, ratio.decibels)
            for out, ratio in zip(self._model.outputs, self._outputs.ratios, strict=True)
            if out.operand and ratio.count
        ]
        blank = {row.id for row in rows if row.local_sqnr_db is None}
        return Measurement(
            tensors=tuple(rows),
            batches=self.batches,
            unmatched=tuple(unmatched),
            is_random=is_random,
            outputs=tuple(outputs),
            metrics=self._outputs.metrics() if self._reference else (),
            has_reference=self._reference is not None,
            weights_not_measured=sum(t.id in blank for t in self._tensors if t.is_weight),
        )

    def _tally(self, tensor: Tensor, index: int) -> Tally:
        if (tensor.id, index) in self._tallies or not tensor.is_stored or tensor.role == "state":
            return self._tallies.get((tensor.id, index), Tally())
        return weight_tally(tensor, tensor.encodings[index], self._floats)


def _row(tensor: Tensor, index: int, tally: Tally) -> TensorError:
    count = tally.local.count
    # A float's step grows with its value, so the scale says little about the error.
    has_step = count and not is_float(tensor.encodings[index].dtype)
    return TensorError(
        tensor.id,
        tensor.name,
        tensor.module,
        tally.local.decibels,
        tally.total.decibels,
        math.sqrt(tally.squared_steps / count) if has_step else None,
        tally.clipped / count if count and tensor.encodings[index].qmax is not None else None,
        None if tally.levels is None else int(tally.levels.count_nonzero()),
        tally.low,
        tally.high,
        index,
    )


def _worst_first(row: TensorError) -> tuple[object, ...]:
    return row.local_sqnr_db is None, row.local_sqnr_db or 0, id_order(row.id)
