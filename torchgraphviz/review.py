"""`check`, `diff` and `verify`: what a reviewer asks of a program. Each is imported when used."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import OptionError, UnsupportedProgramError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.loading import DataFiles, data_paths, read
from torchgraphviz.results.difference import DEFAULT_TOLERANCE, Difference
from torchgraphviz.results.measurement import Metric
from torchgraphviz.results.verification import Tally, Verification
from torchgraphviz.run import measure, measure_each, require_torch
from torchgraphviz.view.focus import select
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import output_paths
from torchgraphviz.write.formats import write_formats

if TYPE_CHECKING:
    from torchgraphviz.run.model import Model

DIFF_FORMATS = ("md", "svg", "xlsx", "png", "pdf", "dot")
DEFAULT_DIFF_FORMATS = DIFF_FORMATS[:3]
DEFAULT_TIMEOUT = 600.0
_NOT_RUN = "Only a run compares what the ops compute: their kinds, their arguments, their wiring."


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
    """
    _require_inputs(inputs, reference=reference, method=method)
    graph, measurement = read(program, sizes=sizes, names=names, weights=weights), None
    if inputs is not None:
        measurement = measure(program, inputs, reference=reference, method=method)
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
        inputs: Batches to run both on, as for `measure`, to say which is better.
        reference: The float program or `nn.Module` that both should be close to. Needs `inputs`.
        metric: The one that decides: `sqnr`, `kl`, `top1` or a function, as for `measure`.
        method: Which of several methods to run `inputs` through.
    """
    _require_inputs(inputs, reference=reference, metric=metric, method=method)
    require_tolerance(tolerance)
    models = [None, None] if inputs is None else open_pair(old, new, method)
    return diff_models(
        old, new, tolerance, sizes, models, inputs, reference=reference, metric=metric
    )


def open_pair(old: object, new: object, method: str | None) -> list["Model | None"]:
    """None for a side that cannot be run, such as a committed snapshot. The other still can."""
    require_torch()
    from torchgraphviz.run.model import open_model

    try:
        first = open_model(old, method)
    except UnsupportedProgramError:
        return [None, open_model(new, method)]
    try:
        return [first, open_model(new, method)]
    except UnsupportedProgramError:
        return [first, None]


def diff_models(
    old: object,
    new: object,
    tolerance: float,
    sizes: Sizes | None,
    models: Sequence["Model | None"] = (None, None),
    inputs: object = None,
    *,
    reference: object = None,
    metric: Metric | None = None,
) -> Difference:
    """`models` is what `open_pair` gave. The command opens them first, to read their inputs."""
    from torchgraphviz.compare.diff import difference_between, verdict_of

    pairs = zip((old, new), models, strict=True)
    before, after = (read(model.graph if model else given, sizes=sizes) for given, model in pairs)
    first = second = None
    if runnable := [model for model in models if model]:
        if reference is None and models[0] and not any(each.encodings for each in before.tensors):
            reference = old
        found = measure_each(runnable, inputs, reference=reference, metric=metric)
        first, second = found[0] if models[0] else None, found[-1] if models[1] else None
    difference = difference_between(before, after, float(tolerance), (first, second))
    if runnable:
        verdict = verdict_of(difference, first, second, is_chosen=metric is not None)
        difference = replace(difference, verdict=verdict)
    # Two files' names say more than a model's class does. Their folders may be private.
    names = [Path(each).name for each in (old, new) if isinstance(each, str | os.PathLike)]
    return replace(difference, title=" → ".join(names)) if len(set(names)) == 2 else difference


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
    difference = replace(difference, title=title or difference.title)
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
    weights: DataFiles = (),
    method: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Verification:
    """Compare a `.pte` with the program that it was lowered from.

    Every scale, zero point and stored value is compared. With `batches`, the file also runs on
    ExecuTorch's runtime, in another process, and its outputs are compared with the program's.

    Args:
        path: The `.pte` file.
        program: Anything that `read` takes. To run it, anything that `measure` takes.
        batches: A tuple of arguments, a dict of them, or an iterable of either.
        weights: `.ptd` files that do not lie beside the `.pte`.
        method: Which of several methods to run.
        timeout: Seconds that the runtime may take in all.
    """
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if method is not None and batches is None:
        raise OptionError("method is for running the file. Give inputs as well.")
    shipped = read(path, weights=weights) if isinstance(path, str | os.PathLike) else None
    if shipped is None or shipped.memory is None or not _is_pte(path):
        raise OptionError(
            "verify takes the path of a .pte first, and then the program that it came from. "
            "To compare two programs, use diff."
        )
    if batches is None:
        tally = _compared(shipped, read(program))
        tally.not_checked.append("It was not run, since no inputs were given.")
    else:
        from torchgraphviz.run import require_torch

        require_torch()
        from torchgraphviz.run.model import open_model
        from torchgraphviz.run.runtime import compare_on_runtime

        model = open_model(program, method)
        tally = _compared(shipped, model.graph)
        data = _data_files(os.fspath(path), data_paths(weights), shipped)
        compare_on_runtime(os.fspath(path), data, shipped, model, batches, timeout, tally)
    if not tally.outputs:
        tally.not_checked.append(_NOT_RUN)
    return Verification(
        findings=tuple(sorted(tally.findings, key=lambda each: SEVERITIES.index(each.severity))),
        outputs=tuple(tally.outputs),
        not_checked=tuple(tally.not_checked),
        encodings_compared=tally.encodings_compared,
        weights_compared=tally.weights_compared,
    )


def _compared(shipped: Graph, program: Graph) -> Tally:
    from torchgraphviz.compare.pairing import paired_methods
    from torchgraphviz.compare.verify import Audit

    audit = Audit(program, shipped, paired_methods(program, shipped))
    hidden = audit.ledger.sentences(audit.hidden())
    return Tally(audit.findings(), [], hidden, audit.count("encoding"), audit.count("value"))


def _is_pte(path: Any) -> bool:
    """A snapshot of one has its memory plan too."""
    with open(path, "rb") as file:
        return file.read(8)[4:6] == b"ET"


def _data_files(path: str, given: Sequence[str], shipped: Graph) -> list[str]:
    """The paths of the .ptd files that reading it has used."""
    named = {os.path.basename(each): each for each in given}
    used = list(dict.fromkeys(part.file for part in shipped.parts))[1:]
    return [named.get(name, os.path.join(os.path.dirname(path), name)) for name in used]
