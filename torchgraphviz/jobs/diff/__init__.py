"""`diff` and `write_diff`: what changed between two programs, and whether the new one is better.

changes.py                          takes the changes from the ledger of `compare/`
groups.py, costs.py, modules.py     put them in sentences
judging.py                          runs both programs on the same batches
likeness.py, latency.py             say whether a side is its reference, and which is quicker
deciding.py                         turns those figures into a verdict
result.py, verdict.py               the `Difference`, and its `Verdict`
files.py                            writes marks.py's picture, workbook.py and markdown.py
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.argument_types import Batches, FloatModel, Program
from torchgraphviz.compare.change import DEFAULT_TOLERANCE
from torchgraphviz.errors import OptionError, require_inputs
from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import Metric
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.run import require_torch
from torchgraphviz.write.files import output_paths

DIFF_FORMATS = ("md", "svg", "xlsx", "png", "pdf", "dot")
DEFAULT_DIFF_FORMATS = DIFF_FORMATS[:3]


def diff(
    old: Program,
    new: Program,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    sizes: Sizes | None = None,
    inputs: Batches | None = None,
    reference: FloatModel | Sequence[FloatModel] | None = None,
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
    require_inputs(inputs, reference=reference, metric=metric, method=method)
    require_tolerance(tolerance)
    if inputs is None:
        from torchgraphviz.jobs.diff.changes import difference_between, shared_weights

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
        from torchgraphviz.jobs.diff.judging import judged_difference

        options = float(tolerance), sizes, reference, metric, method
        difference = judged_difference(old, new, inputs, *options)
    # Two files' names say more than a model's class does. Their folders may be private.
    names = [Path(path).name for path in (old, new) if isinstance(path, str | os.PathLike)]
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
    from torchgraphviz.jobs.diff.files import write_files

    if not isinstance(difference, Difference):
        given = type(difference).__name__
        raise OptionError(f"write_diff takes the result of diff(old, new), not a {given}.")
    if not isinstance(title, str | None):
        raise OptionError(f"title must be text, not {title!r}.")
    paths = output_paths(path, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    return write_files(
        dataclasses.replace(difference, title=title or difference.title), paths, focus
    )


def require_tolerance(tolerance: object) -> None:
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise OptionError(f"tolerance must be 0 or more, such as 0.05 for 5%, not {tolerance!r}.")
