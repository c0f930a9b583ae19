"""`check`, `diff` and `verify`: what a reviewer asks of a program. Each is imported when used."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from msgspec.structs import replace

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.loading import DataFiles, collector_paused, read
from torchgraphviz.results.difference import DEFAULT_TOLERANCE, Difference
from torchgraphviz.results.measurement import Metric
from torchgraphviz.results.verification import Verification
from torchgraphviz.run import measure_each, open_runnable, require_torch
from torchgraphviz.view.focus import select
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import output_paths
from torchgraphviz.write.formats import write_formats

DIFF_FORMATS = ("md", "svg", "xlsx", "png", "pdf", "dot")
DEFAULT_DIFF_FORMATS = DIFF_FORMATS[:3]
DEFAULT_TIMEOUT = 600.0


def check(
    program: object,
    *,
    ignore: Sequence[str] = (),
    sizes: Sizes | None = None,
    inputs: object = None,
    reference: object = None,
    method: str | None = None,
    names: object = None,
    weights: DataFiles = (),
    float16: bool = False,
) -> tuple[Finding, ...]:
    """Look for faults in a program's quantization. Errors come first.

    Args:
        program: Anything that `read` takes.
        ignore: Rules to skip, each as `rule` or `rule:glob`. A glob matches a tensor's name, its
            id, or a module that it is in.
        sizes: Values for symbolic sizes by name, or shapes by input name.
        inputs: Batches to run the program on, as for `measure`. They add the rules that need data.
        reference: The float program or `nn.Module` to compare the outputs with. Needs `inputs`.
        method: Which of several methods to run `inputs` through.
        names: For a `.pte`, where to take module paths and source lines from, as for `read`.
        weights: For a `.pte`, the `.ptd` files that do not lie beside it.
        float16: Look at a float32 program as a backend that computes in float16 would. Needs
            `inputs`. A half program is always looked at so.
    """
    _require_inputs(inputs, reference=reference, method=method, float16=float16 or None)
    measurement = None
    if inputs is not None:
        program, weights = open_runnable(program, method, weights, names), ()
        (measurement,) = measure_each([program], inputs, reference=reference, float16=float16)
    with collector_paused():
        graph = read(program, sizes=sizes, names=names, weights=weights)
        return run_checks(graph, ignore, measurement)


def diff(
    old: object,
    new: object,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    sizes: Sizes | None = None,
    inputs: object = None,
    reference: object = None,
    metric: Metric | None = None,
    method: str | None = None,
) -> Difference:
    """Compare two programs' structure, encodings and findings and, given inputs, their quality.

    Args:
        old: Anything that `read` takes.
        new: Likewise; it need not be of the same kind.
        tolerance: The relative change of a scale that still counts as none: 0.05 is 5%.
        sizes: Values for symbolic sizes by name, or shapes by input name, for both programs.
        inputs: Batches to run both on, as for `measure`, to say which is better. For several
            methods, a dict from each method's name to its batches.
        reference: The float program or `nn.Module` that both were quantized from, or a pair of
            them for `old` and `new`. Needs `inputs`.
        metric: The one that decides: `accuracy`, or any of `measure`. By default `accuracy` does,
            where the batches are dicts that hold `labels`.
        method: Which of several methods to run `inputs` through.
    """
    _require_inputs(inputs, reference=reference, metric=metric, method=method)
    require_tolerance(tolerance)
    if inputs is None:
        from torchgraphviz.compare.diff import difference_between, shared_weights

        with collector_paused():
            graphs = read(old, sizes=sizes), read(new, sizes=sizes)
            difference = difference_between(*graphs, float(tolerance))
        if isinstance(old, Graph) and old is not new:
            unseen = shared_weights(old, difference.new)
            difference = dataclasses.replace(
                difference, not_compared=(*difference.not_compared, *unseen)
            )
    else:
        require_torch()
        from torchgraphviz.run.judging import judged_difference

        options = float(tolerance), sizes, reference, metric, method
        difference = judged_difference(old, new, inputs, *options)
    # Two files' names say more than a model's class does. Their folders may be private.
    names = [Path(each).name for each in (old, new) if isinstance(each, str | os.PathLike)]
    return (
        dataclasses.replace(difference, title=" → ".join(names))
        if len(set(names)) == 2
        else difference
    )


@collector_paused()
def write_diff(
    difference: Difference,
    path: str | os.PathLike[str] = "diff",
    *,
    formats: str | Iterable[str] | None = None,
    focus: str | int | None = None,
    title: str | None = None,
) -> dict[str, Path]:
    """Write the result of `diff`, and return the files by format.

    Args:
        difference: What `diff` returned.
        path: The stem of the files. With an extension, such as `out/diff.md`, that format alone.
        formats: Any of md, svg, xlsx, png, pdf and dot. By default the first three.
        focus: Show only the changes in this part of the new program, as for `draw_graph`.
        title: The heading of each file.
    """
    from torchgraphviz.compare.diff import focused
    from torchgraphviz.view.marks import diff_marks

    if not isinstance(difference, Difference):
        given = type(difference).__name__
        raise OptionError(f"write_diff takes the result of diff(old, new), not a {given}.")
    if not isinstance(title, str | None):
        raise OptionError(f"title must be text, not {title!r}.")
    paths = output_paths(path, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    difference = dataclasses.replace(difference, title=title or difference.title)
    headline, selected = difference.headline, None
    if focus is not None:
        selected = select(difference.new, focus)
        difference = focused(difference, selected)
        headline = f"focus: {focus} · whole model: {headline}"
    contents = Contents(
        graph=replace(difference.new, name=difference.title),
        headline=headline,
        marks=diff_marks(difference),
        difference=difference,
        focus=focus,
        selected=selected,
    )
    return write_formats(contents, paths)[0]


def require_tolerance(tolerance: object) -> None:
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise OptionError(f"tolerance must be 0 or more, such as 0.05 for 5%, not {tolerance!r}.")


def _require_inputs(inputs: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None and inputs is None:
            raise OptionError(f"{name}= is for running the program. Pass inputs= as well.")


def verify(
    path: str | os.PathLike[str],
    program: object,
    batches: object = None,
    *,
    run: bool = True,
    weights: DataFiles = (),
    method: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    ignore: Sequence[str] = (),
) -> Verification:
    """Say whether a `.pte` is the program that it was lowered from: passed, failed or inconclusive.

    It reads both, and then runs the file on ExecuTorch's runtime, in another process, against the
    program. Only a run passes a file. Running loads a `.pt2` with torch, which trusts it.

    Args:
        path: The `.pte` file.
        program: Anything that `measure` takes. Whatever else `read` takes can only fail the file.
        batches: A tuple of arguments, a dict of them, or an iterable of either. For several
            methods, a dict from each method's name to its batches. By default, the program's
            example inputs, and seeded random ones where those cannot tell.
        run: If False, it only reads, and the outcome is failed or inconclusive.
        weights: `.ptd` files that do not lie beside the `.pte`.
        method: Which of the file's methods to run, and which a program with only one stands for.
        timeout: Seconds that the runtime may take in all.
        ignore: Findings to leave out, as for `check`.
    """
    from torchgraphviz.verifying import verify_file

    return verify_file(path, program, batches, run, weights, method, timeout, ignore)
