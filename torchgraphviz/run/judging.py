"""Runs two programs on the same batches, so that `diff` can say which is better."""

import contextlib
from dataclasses import replace

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.compare.diff import difference_between, verdict_of
from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.loading import read
from torchgraphviz.results.difference import Difference
from torchgraphviz.results.measurement import Measurement, Metric, across_methods
from torchgraphviz.run import BatchSource, batches_by_method, batches_of
from torchgraphviz.run.isolation import plain_torch
from torchgraphviz.run.measuring import measure_models
from torchgraphviz.run.model import LiveProgram, Model, open_program
from torchgraphviz.run.reference import open_reference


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
        read(program.graph if program else given, sizes=sizes)
        for given, program in zip((old, new), programs, strict=True)
    )
    by_method = batches_by_method(inputs, method, before, after)
    shared = [name for name in after.methods if name in before.methods]
    if isinstance(inputs, BatchSource) and inputs.suits_every_method and shared and not method:
        by_method = dict.fromkeys(shared, inputs)
    is_float = [not any(tensor.encodings for tensor in graph.tensors) for graph in (before, after)]
    sides: tuple[list[Measurement], list[Measurement]] = [], []
    sameness = []
    for name, batches in by_method.items():
        # A program with one method may stand for any of the other's.
        is_known = name in (*before.methods, *after.methods)
        models = {
            side: Model(program, None if is_known and len(program.methods) == 1 else name)
            for side, program in enumerate(programs)
            if program
        }
        first = next(iter(models.values()))
        floats = (model for side, model in models.items() if is_float[side])
        baseline = next(floats, None) if reference is None else open_reference(reference, first)
        measured = measure_models(
            [*models.values()], batches_of(batches, first), baseline, metric, None
        )
        for side, measurement in zip(models, measured.measurements, strict=True):
            sides[side].append(replace(measurement, method=name or measurement.method))
        if reference is None and measured.sameness_db is not None:
            sameness.append(measured.sameness_db)
    older, newer = (across_methods(side) if side else None for side in sides)
    difference = difference_between(before, after, tolerance, (older, newer))
    verdict = verdict_of(difference, older, newer, metric is not None, min(sameness, default=None))
    if len(by_method) > 1:
        verdict = replace(verdict, methods=tuple(map(str, by_method)))
    return replace(difference, verdict=verdict)


def _open_both(old: object, new: object) -> tuple[LiveProgram | None, LiveProgram | None]:
    """None for a side that cannot be run, such as a committed snapshot. The other still can."""

    def runnable(given: object) -> LiveProgram:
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
