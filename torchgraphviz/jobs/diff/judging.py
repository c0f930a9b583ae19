"""Runs two programs on the same batches, so that `diff` can say which is better."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.argument_types import Program
from torchgraphviz.errors import OptionError, UnsupportedProgramError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import ACCURACY, LABELS, Metric, metric_name
from torchgraphviz.jobs.diff.changes import difference_between
from torchgraphviz.jobs.diff.deciding import RunResults, verdict_of
from torchgraphviz.jobs.diff.latency import Latency
from torchgraphviz.jobs.diff.likeness import doubt_about, is_near_its_reference
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.jobs.diff.verdict import FLOAT_ROUNDING_DB, MethodMetric
from torchgraphviz.jobs.measure.accuracy import accuracy_of
from torchgraphviz.jobs.measure.measuring import Measured, is_unquantized, measure_models
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.loading import read
from torchgraphviz.run import is_pte
from torchgraphviz.run.engine.isolation import plain_torch
from torchgraphviz.run.engine.model import LiveProgram, Model, open_program
from torchgraphviz.run.engine.reference import open_reference, paired_inputs
from torchgraphviz.run.inputs import BatchSource, batches_by_method, batches_of
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.runtime.file_model import FileModel, Runnable, enough_turns

_Opened = LiveProgram | Graph
"""A graph is that of a .pte."""


@plain_torch()
def judged_difference(
    old: Program,
    new: Program,
    inputs: object,
    tolerance: float,
    sizes: Sizes | None,
    reference: object,
    metric: Metric | None,
    method: str | None,
) -> Difference:
    programs = _open_both(old, new)
    before, after = (
        read(program or given, sizes=sizes)
        for given, program in zip((old, new), programs, strict=True)
    )
    by_method = batches_by_method(inputs, method, before, after)
    shared = [name for name in after.methods if name in before.methods]
    if isinstance(inputs, BatchSource) and inputs.suits_every_method and shared and not method:
        by_method = dict.fromkeys(shared, inputs)
    references = _reference_pair(reference)
    runs = []
    for name, batches in by_method.items():
        is_known = name in (*before.methods, *after.methods)
        models = {
            side: _model(program, name, is_known)
            for side, program in enumerate(programs)
            if program
        }
        runs.append(_run_method(name, models, batches, references, metric))
    results = _across_methods([results for results, _ in runs])
    if metric == ACCURACY and not _has_accuracy(results):
        raise OptionError(
            " ".join(results.remarks)
            or f"The metric {ACCURACY} needs labels. Add the array `{LABELS}` to the inputs."
        )
    # Held against another model than its own, a side would seem to have errors that it has not.
    trusted = None if results.doubts[0] else results.old, None if results.doubts[1] else results.new
    difference = difference_between(before, after, tolerance, trusted)
    asked = metric_name(metric) if callable(metric) else metric
    verdict = dataclasses.replace(
        verdict_of(difference, results, asked),
        methods=tuple(map(str, by_method)) if len(by_method) > 1 else (),
        latencies=tuple(latency for _, latency in runs if latency),
    )
    return dataclasses.replace(difference, verdict=verdict)


def _reference_pair(reference: object) -> Sequence[object]:
    """None, one for both sides, or one for each."""
    if not isinstance(reference, tuple | list):
        return () if reference is None else (reference,)
    if len(reference) not in (1, 2) or any(model is None for model in reference):
        raise OptionError(
            "Give one reference for both programs, or two: the old one's float model, and then "
            "the new one's."
        )
    return reference


def _run_method(
    name: str | None,
    by_side: Mapping[int, Runnable],
    batches: object,
    given: Sequence[object],
    metric: Metric | None,
) -> tuple[RunResults, Latency | None]:
    """`by_side` has the old model under 0 and the new under 1, if each can be run."""
    models = list(by_side.values())
    references: Sequence[Runnable | None]
    if len(given) == 2:
        references = [open_reference(given[side], model) for side, model in by_side.items()]
    else:
        shared = open_reference(given[0], models[0]) if given else _float_side(models)
        references = [shared] * len(models)
    measured = measure_models(
        models,
        batches_of(batches, models[0]),
        references,
        None if metric == ACCURACY else metric,
        progress=None,
        is_for_diff=True,
    )
    results = _results(name, list(by_side), models, references, measured, len(given))
    if len(files := [model for model in models if isinstance(model, FileModel)]) < 2:
        return results, None
    renamed = paired_inputs(files[0], files[1], "another model")(measured.last_batch)
    return results, latency_of(files[0], files[1], (measured.last_batch, renamed))


def _results(
    name: str | None,
    numbers: Sequence[int],
    models: Sequence[Runnable],
    references: Sequence[Runnable | None],
    measured: Measured,
    reference_count: int,
) -> RunResults:
    """`numbers` has 0 for the old model and 1 for the new, in the order of the other lists."""
    accuracies, may_be_chance = accuracy_of([side.accuracy for side in measured.sides])
    remarks = [side.accuracy.problem for side in measured.sides]
    has_labels = bool(accuracies) or any(remarks)
    remarks += dict.fromkeys(note for side in measured.sides for note in side.measurement.notes)
    if may_be_chance:
        remarks.append("With so few labels, that change in accuracy may be chance. Give more.")
    # GPTQ and training for quantization move weights on purpose. Naming one float model for each
    # side says that both are meant to match it, which is believed of a side that comes near it.
    is_named_twice = reference_count == 2 and (measured.sameness_db or 0) >= FLOAT_ROUNDING_DB
    measurements: dict[int, Measurement] = {}
    doubts = ["", ""]
    for index, (number, side) in enumerate(zip(numbers, measured.sides, strict=True)):
        own, reference = side.measurement, references[index]
        metrics = (*accuracies[index : index + 1], *own.metrics)
        measurements[number] = dataclasses.replace(own, method=name or own.method, metrics=metrics)
        doubt = ""
        if reference:
            doubt = doubt_about(models[index], reference, side, reference_count == 2)
        if doubt and is_named_twice and is_near_its_reference(side):
            remarks.append(
                f"The {('old', 'new')[number]} program is more than its reference, quantized: "
                f"{doubt}. It is held against it because both sides name that one model."
            )
        elif doubt:
            doubts[number] = doubt
    return RunResults(
        old=measurements.get(0),
        new=measurements.get(1),
        doubts=(doubts[0], doubts[1]),
        sameness_db=measured.sameness_db,
        reference_count=reference_count,
        labels_can_decide=len(accuracies) == 2 and not may_be_chance,
        has_labels=has_labels,
        remarks=tuple(filter(None, remarks)),
    )


def _across_methods(runs: Sequence[RunResults]) -> RunResults:
    """One method that is another function makes the whole program one."""
    olds, news = [run.old for run in runs if run.old], [run.new for run in runs if run.new]
    known = (run.sameness_db for run in runs if run.sameness_db is not None)
    return RunResults(
        old=across_methods(olds) if olds else None,
        new=across_methods(news) if news else None,
        doubts=(_first(run.doubts[0] for run in runs), _first(run.doubts[1] for run in runs)),
        sameness_db=min(known, default=None),
        reference_count=runs[0].reference_count,
        labels_can_decide=all(run.labels_can_decide for run in runs),
        has_labels=all(run.has_labels for run in runs),
        remarks=tuple(dict.fromkeys(remark for run in runs for remark in run.remarks)),
    )


def _first(sentences: Iterable[str]) -> str:
    return next(filter(None, sentences), "")


def _has_accuracy(results: RunResults) -> bool:
    sides = filter(None, (results.old, results.new))
    return all(any(metric.name == ACCURACY for metric in side.metrics) for side in sides)


def _model(program: _Opened, method: str | None, is_known: bool) -> Runnable:
    """A program with one method may stand for any of the other's."""
    method = None if is_known and len(program.methods) == 1 else method
    return FileModel(program, method) if isinstance(program, Graph) else Model(program, method)


def _float_side(models: list[Runnable]) -> Runnable | None:
    """It stands in for a reference, if the other side can be shown to be the same function."""
    floats = [model for model in models if is_unquantized(model.graph)]
    if any(isinstance(model, FileModel) and model not in floats for model in models):
        return None
    if len(floats) == len(models):
        return next((model for model in floats if isinstance(model, Model)), floats[0])
    return next((model for model in floats if isinstance(model, Model)), None)


def _open_both(old: Program, new: Program) -> tuple[_Opened | None, _Opened | None]:
    """None for a side that cannot be run, such as a committed snapshot. The other still can."""

    def runnable(given: Program) -> _Opened:
        if is_pte(given):
            return read(given)
        program = open_program(given)
        Model(program, next(iter(program.methods)))  # This refuses one without weights.
        return program

    try:
        first = runnable(old)
    except UnsupportedProgramError:
        return None, runnable(new)
    with contextlib.suppress(UnsupportedProgramError):
        return first, runnable(new)
    return first, None


def across_methods(measurements: Sequence[Measurement]) -> Measurement:
    """One measurement of several methods, whose outputs then go by their method too."""
    if len(measurements) == 1:
        return measurements[0]
    metrics = (
        MethodMetric(
            metric.name,
            f"{measurement.method} {metric.output}".strip(),
            metric.value,
            metric.count,
            measurement.method,
        )
        for measurement in measurements
        for metric in measurement.metrics
    )
    return replace(
        measurements[0],
        tensors=tuple(tensor for measurement in measurements for tensor in measurement.tensors),
        batches=sum(measurement.batches for measurement in measurements),
        unmatched=tuple(id for measurement in measurements for id in measurement.unmatched),
        outputs=tuple(output for measurement in measurements for output in measurement.outputs),
        metrics=tuple(metrics),
        float16_faults=tuple(
            fault for measurement in measurements for fault in measurement.float16_faults
        ),
        weights_not_measured=sum(measurement.weights_not_measured for measurement in measurements),
    )


def latency_of(old: FileModel, new: FileModel, inputs: tuple[Inputs, Inputs]) -> Latency:
    """Times the two in turns, so that whatever else the computer does slows both alike."""
    sides = [
        (model, given, model.fresh_state()) for model, given in zip((old, new), inputs, strict=True)
    ]

    def turn() -> list[float]:
        return [1000 * model.seconds_for(given, state) for model, given, state in sides]

    turn()  # The first call loads the method and fills caches.
    before, after = zip(*(turn() for _ in enough_turns(0)), strict=True)
    return Latency(before, after)
