"""`measure`: the error of a program's outputs, and of each quantized tensor.

measuring.py               streams the batches through the program and its reference
accuracy.py, float16.py    watch that run for top-1 accuracy, and for what float16 cannot hold
result.py                  the `Measurement`
overlay.py                 how `draw_graph` shows it, with sheets.py, markdown.py and page.py
"""

from collections.abc import Sequence

from torchgraphviz.argument_types import Batches, FloatModel, Program
from torchgraphviz.ir.measured import Metric
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.run import open_runnable, require_torch


def measure(
    program: Program,
    inputs: Batches,
    *,
    reference: FloatModel | None = None,
    method: str | None = None,
    progress: bool | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Run `inputs` through the program, and give the error of its outputs and of every tensor.

    Args:
        program: An ExportedProgram, a dict of them by method name, a GraphModule, a program
            manager, or the path of a `.pt2` or a `.pte`. Of a `.pte`, only the outputs are
            measured. Loading a file trusts it.
        inputs: A tuple of arguments, a dict of them, or an iterable of either.
        reference: The float program or `nn.Module`. It adds accumulated errors.
        metric: `sqnr` (the default), `kl`, `top1`, or a function
            `metric(outputs, reference_outputs)` whose result is higher when better.
        method: Which of several methods to run.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    (found,) = measure_each(
        [program], inputs, reference=reference, metric=metric, method=method, progress=progress
    )
    return found


def measure_each(
    programs: Sequence[Program],
    inputs: Batches,
    *,
    reference: FloatModel | None = None,
    metric: Metric | None = None,
    method: str | None = None,
    progress: bool | None = None,
    float16: bool = False,
) -> list[Measurement]:
    """Measures programs that take the same inputs, in one pass over the batches."""
    require_torch()
    from torchgraphviz.jobs.measure.measuring import measure_models
    from torchgraphviz.run.engine.isolation import plain_torch
    from torchgraphviz.run.engine.reference import open_reference

    with plain_torch():
        models = [open_runnable(program, method) for program in programs]
        references = [open_reference(reference, models[0])] * len(models)
        measured = measure_models(models, inputs, references, metric, progress, float16)
        return [side.measurement for side in measured.sides]
