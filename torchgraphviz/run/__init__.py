"""Runs a model: a live program or a `.pt2` file and batches come in, and plain results go out.

`model.py` opens a method, `execution.py` runs it op by op, and `editing.py` switches its
quantization decisions off or changes them. Measuring and blaming are built on those three.
Importing this package does not import torch; calling into it does.
"""

import contextlib
import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from torchgraphviz.errors import OptionError, TorchGraphvizError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import listed
from torchgraphviz.loading import DataFiles, data_paths, read
from torchgraphviz.readers.files import ONLY_FOR_PTE
from torchgraphviz.results.measurement import Measurement, Metric

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from torchgraphviz.results.blame import Blame
    from torchgraphviz.results.localization import Localization
    from torchgraphviz.run.file_model import Runnable

__all__ = ["blame", "extract", "locate", "measure", "measure_each"]


def extract(
    program: object, *ids: str | int, inputs: str | int | Iterable[str | int] = ()
) -> "ExportedProgram":
    """A program that takes the original inputs and returns the tensors with these ids.

    With `inputs`, it takes those tensors instead, followed by any original input that it still
    needs. It shares constant weights with `program`. Loading a `.pt2` path trusts the file.
    """
    require_torch()
    from torchgraphviz.run.extraction import extract_part
    from torchgraphviz.run.isolation import plain_torch
    from torchgraphviz.run.model import open_program

    cuts = [inputs] if isinstance(inputs, str | int) else list(inputs)
    with plain_torch():
        return extract_part(open_program(program), ids, cuts)


def measure(
    program: object,
    batches: object,
    *,
    reference: object = None,
    method: str | None = None,
    progress: bool | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Run `batches` through the program, and give the error of its outputs and of every tensor.

    Args:
        program: An ExportedProgram, a GraphModule, a program manager or the path of a `.pt2`
            or a `.pte`, of which only the outputs are measured. Loading a file trusts it.
        batches: A tuple of arguments, a dict of them, or an iterable of either.
        reference: The float program or `nn.Module`. It adds accumulated errors.
        metric: `sqnr` (the default), `kl`, `top1`, or a function
            `metric(outputs, reference_outputs)` whose result is higher when better.
        method: Which of several methods to run.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    (found,) = measure_each(
        [program], batches, reference=reference, metric=metric, method=method, progress=progress
    )
    return found


def measure_each(
    programs: Sequence[object],
    batches: object,
    *,
    reference: object = None,
    metric: Metric | None = None,
    method: str | None = None,
    progress: bool | None = None,
    float16: bool = False,
) -> list[Measurement]:
    """As `measure`, for programs that take the same inputs, in one pass over the batches."""
    require_torch()
    from torchgraphviz.run.isolation import plain_torch
    from torchgraphviz.run.measuring import measure_models
    from torchgraphviz.run.reference import open_reference

    with plain_torch():
        models = [open_runnable(program, method) for program in programs]
        references = [open_reference(reference, models[0])] * len(models)
        measured = measure_models(models, batches, references, metric, progress, float16)
        return [side.measurement for side in measured.sides]


def blame(
    program: object,
    batches: object,
    *,
    reference: object = None,
    metric: Metric | None = None,
    top: int = 10,
    method: str | None = None,
    progress: bool | None = None,
) -> "Blame":
    """Rank the quantized activations and weights by what each does to the output, and say why.

    Args:
        program: As for `measure`, but not a `.pte`.
        batches: As for `measure`.
        reference: The float program or `nn.Module`. It supplies the float weights that the
            program has lost, and shows whether the two differ even without quantization.
        metric: What to rank by, as for `measure`. Use `kl` for a language model.
        top: How many entries to confirm and explain.
        method: Which of several methods to run.
        progress: Whether to show progress bars. By default, only on a terminal.
    """
    require_torch()
    from torchgraphviz.run.blaming import BlameSearch
    from torchgraphviz.run.isolation import plain_torch
    from torchgraphviz.run.model import open_model
    from torchgraphviz.run.reference import open_reference

    with plain_torch():
        model = open_model(program, method)
        search = BlameSearch(model, open_reference(reference, model), metric, top, progress)
        return search.run(batches)


def locate(
    program: object,
    lower: Callable[[Any], Any],
    batches: object = None,
    *,
    method: str | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> "Localization":
    """Name the ops that a backend computes differently, or shrink a program that it fails on.

    Args:
        program: As for `measure`, from before lowering.
        lower: A function from an ExportedProgram to what `to_edge_transform_and_lower` or
            `to_executorch` gives. It is called with parts of the program too.
        batches: As for `measure`. By default, the program's example inputs.
        method: Which of several methods to take.
        time_limit: Seconds after which the best so far is returned, as it is on Ctrl-C.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    if not callable(lower):
        raise OptionError("lower must be a function that takes an ExportedProgram and lowers it.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise OptionError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    require_torch()
    from torchgraphviz.run.isolation import plain_torch
    from torchgraphviz.run.locating import Locator
    from torchgraphviz.run.model import open_model

    with plain_torch():
        model = open_model(program, method)
        return Locator(model, lower, batches, time_limit or math.inf, progress).run()


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise TorchGraphvizError(
            "Running a model needs PyTorch. Install it: pip install 'torchgraphviz[torch]'."
        )


class BatchSource(Struct, frozen=True):
    """Batches that can only be read or drawn once the model is open, as a command's are."""

    make: Callable[["Runnable"], object]
    suits_every_method: bool = False


def batches_of(given: object, model: "Runnable") -> object:
    return given.make(model) if isinstance(given, BatchSource) else given


def batches_by_method(
    batches: object, method: str | None, *graphs: Graph
) -> dict[str | None, object]:
    """A dict holds either one batch by input name, or batches by method. None is for no name."""
    methods = {name for graph in graphs for name in graph.methods}
    inputs = {t.name for graph in graphs for t in graph.tensors if t.role == "input"}
    if not isinstance(batches, Mapping):
        return {method: batches}
    has_sources = any(isinstance(each, BatchSource) for each in batches.values())
    if not has_sources and (methods - inputs).isdisjoint(batches):
        return {method: batches}
    if method is not None:
        raise OptionError("The inputs name their methods already. Leave method out.")
    if unknown := [name for name in batches if name not in methods]:
        raise OptionError(
            f"There is no method {unknown[0]!r}. There are {listed(sorted(methods), 12)}."
        )
    return dict(batches)


def open_runnable(
    program: object, method: str | None, weights: DataFiles = (), names: object = None
) -> "Runnable":
    """`read` and `measure` both take the result, so that the program is read only once.

    `names` gives a .pte the scales of its integer inputs and outputs.
    """
    require_torch()
    if is_pte(program):
        from torchgraphviz.run.runtime import start_early

        start_early()
    from torchgraphviz.run.file_model import FileModel
    from torchgraphviz.run.isolation import plain_torch
    from torchgraphviz.run.model import open_model

    if isinstance(program, FileModel):
        return program
    if is_pte(program):
        return FileModel(read(program, weights=weights, names=names), method)
    if data_paths(weights):
        raise OptionError(ONLY_FOR_PTE)
    with plain_torch():
        return open_model(program, method)


def is_pte(program: object) -> bool:
    """Whether it is the path of a .pte, or a graph that was read from one."""
    if isinstance(program, str | os.PathLike):
        with contextlib.suppress(OSError), open(program, "rb") as file:
            return file.read(8)[4:6] == b"ET"
    return isinstance(program, Graph) and bool(program.files)
