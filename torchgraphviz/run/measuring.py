"""Streams batches through a program and its reference, and sums up each tensor's error."""

import math
from collections import defaultdict
from collections.abc import Sized
from typing import Any

import torch
from tqdm import tqdm

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.measurement import Measurement, TensorError
from torchgraphviz.ir.op import id_order
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.run.matching import Matches, matched
from torchgraphviz.run.model import Model, snapshot
from torchgraphviz.run.probes import Probe, add_difference
from torchgraphviz.run.random_inputs import RandomBatches
from torchgraphviz.run.signature import Inputs, is_one_batch
from torchgraphviz.run.sites import activation_bounds, maskable, sites
from torchgraphviz.run.sources import Opened
from torchgraphviz.run.tallies import Ratio, Tally
from torchgraphviz.run.weights import FloatWeights, weight_tally


def measured(
    model: Model, batches: object, reference: Opened | None, progress: bool | None
) -> Measurement:
    method = model.method if reference and model.method in reference.methods else None
    meter = _Meter(model, Model(reference, method) if reference else None)
    total = 1 if is_one_batch(batches) else _length(batches)
    is_hidden = None if progress is None else not progress
    checked = model.signature.batches(batches)
    with tqdm(checked, "Measuring", total, leave=False, disable=is_hidden, unit="batch") as bar:
        for inputs in bar:
            meter.add(inputs)
    if not meter.batches:
        raise OptionError("There are no batches to measure on. An iterator can be used only once.")
    return meter.result(is_random=isinstance(batches, RandomBatches))


def _length(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


class _Meter:
    def __init__(self, model: Model, reference: Model | None) -> None:
        self._model, self._reference, graph = model, reference, model.graph
        self.batches = 0
        self._input_names = _paired_inputs(model, reference) if reference else {}
        self._matches = self._matched(reference) if reference else Matches()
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
        self._wanted = {self._matches.tensors.get(probe.site.tensor) for probe in self._probes}
        self._truths: dict[str | None, list[Any]] = {}
        self._turns: dict[int, int] = {}
        self._outputs = [Ratio() for _ in model.outputs]

    def add(self, inputs: Inputs) -> None:
        self._truths, self._turns = defaultdict(list), defaultdict(int)
        expected = []
        if self._reference:
            renamed = {theirs: inputs[ours] for ours, theirs in self._input_names.items()}
            try:
                renamed = self._reference.signature.checked(renamed)
            except OptionError as error:
                raise OptionError(f"The reference takes other inputs. {error}") from None
            expected = self._reference.run(renamed, self._keep)
        outputs = self._model.run(inputs, self._visit)
        if len(outputs) == len(expected):
            for ratio, output, truth in zip(self._outputs, outputs, expected, strict=True):
                add_difference(ratio, output, truth)
        for probe in self._probes:
            probe.seen.clear()
            if self._model.graph.tensor[probe.site.tensor].is_static and probe.tally:
                probe.tally = None if probe.tally.low is not None else probe.tally
        self.batches += 1

    def _keep(self, id: str, value: Any) -> Any:
        if id in self._wanted:
            self._truths[id].append(snapshot(value))
        return value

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
            for out, ratio in zip(self._model.outputs, self._outputs, strict=True)
            if out.operand and ratio.count
        ]
        return Measurement(tuple(rows), self.batches, tuple(unmatched), is_random, tuple(outputs))

    def _tally(self, tensor: Tensor, index: int) -> Tally:
        if (tensor.id, index) in self._tallies or not tensor.is_stored or tensor.role == "state":
            return self._tallies.get((tensor.id, index), Tally())
        return weight_tally(tensor, tensor.encodings[index], self._floats)

    def _matched(self, reference: Model) -> Matches:
        ours, theirs = self._model.signature.inputs, reference.signature.inputs
        inputs = {ours[name].id: theirs[other].id for name, other in self._input_names.items()}
        model = self._model
        return matched(model.graph, model.method, reference.graph, reference.method, inputs)


def _paired_inputs(model: Model, reference: Model) -> dict[str, str]:
    ours, theirs = model.signature, reference.signature
    if ours.inputs.keys() == theirs.inputs.keys():
        return {name: name for name in ours.inputs}
    free = [[name for name in each.inputs if name not in each.fixed] for each in (ours, theirs)]
    if len(free[0]) != len(free[1]):
        raise OptionError(
            f"The program takes {ours}, but the reference takes {theirs}. Pass the float "
            "program that this one was quantized from."
        )
    return dict(zip(*free, strict=True))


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
