"""Runs two programs on the same batches, so that `diff` can say which is better."""

import contextlib
from dataclasses import replace

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.compare.diff import difference_between, verdict_of
from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.ir import Graph
from torchgraphviz.loading import read
from torchgraphviz.results.difference import Difference
from torchgraphviz.results.measurement import Measurement, Metric, across_methods
from torchgraphviz.run import BatchSource, batches_by_method, batches_of, is_pte
from torchgraphviz.run.file_model import FileModel, Runnable, latency_of
from torchgraphviz.run.isolation import plain_torch
from torchgraphviz.run.measuring import is_unquantized, measure_models
from torchgraphviz.run.model import LiveProgram, Model, open_program
from torchgraphviz.run.reference import open_reference, paired_inputs

_Opened = LiveProgram | Graph
"""A graph is that of a .pte."""


@plain_torch()
def judged_difference(
    old: object,
    new: object,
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
    sides: tuple[list[Measurement], list[Measurement]] = [], []
    sameness, latencies = [], []
    for name, batches in by_method.items():
        is_known = name in (*before.methods, *after.methods)
        opened = {side: _model(each, name, is_known) for side, each in enumerate(programs) if each}
        models = list(opened.values())
        baseline = open_reference(reference, models[0]) or _float_side(models)
        measured = measure_models(models, batches_of(batches, models[0]), baseline, metric, None)
        for side, measurement in zip(opened, measured.measurements, strict=True):
            sides[side].append(replace(measurement, method=name or measurement.method))
        if reference is None and measured.sameness_db is not None:
            sameness.append(measured.sameness_db)
        if len(files := [each for each in models if isinstance(each, FileModel)]) == 2:
            renamed = paired_inputs(files[0], files[1], "another model")(measured.last_batch)
            latencies.append(latency_of(files[0], files[1], (measured.last_batch, renamed)))
    older, newer = (across_methods(side) if side else None for side in sides)
    difference = difference_between(before, after, tolerance, (older, newer))
    verdict = verdict_of(difference, older, newer, metric is not None, min(sameness, default=None))
    if len(by_method) > 1:
        verdict = replace(verdict, methods=tuple(map(str, by_method)))
    return replace(difference, verdict=replace(verdict, latencies=tuple(latencies)))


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


def _open_both(old: object, new: object) -> tuple[_Opened | None, _Opened | None]:
    """None for a side that cannot be run, such as a committed snapshot. The other still can."""

    def runnable(given: object) -> _Opened:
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
