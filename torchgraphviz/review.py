"""`check` and `diff`: what a reviewer asks of a program. Writers are imported when used."""

import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.checks import run_checks
from torchgraphviz.analysis.diff import compare
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.difference import DEFAULT_TOLERANCE, Difference
from torchgraphviz.ir.finding import Finding
from torchgraphviz.loading import read
from torchgraphviz.write.files import output_paths, write_file

DIFF_FORMATS = ("md", "svg", "xlsx", "png", "pdf", "dot")
DEFAULT_DIFF_FORMATS = DIFF_FORMATS[:3]


def check(
    program: object, *, ignore: Sequence[str] = (), sizes: Sizes | None = None
) -> tuple[Finding, ...]:
    """Look for faults in a program's quantization. Errors come first.

    Args:
        program: Anything that `read` takes.
        ignore: Rules to skip, each as `rule` or `rule:glob`. A glob matches a tensor's name, its
            id, or a module that it is in.
        sizes: Values for symbolic sizes by name, or shapes by input name.
    """
    return run_checks(read(program, sizes=sizes), ignore)


def diff(
    old: object, new: object, *, tolerance: float = DEFAULT_TOLERANCE, sizes: Sizes | None = None
) -> Difference:
    """Compare the structure, encodings and findings of two programs. Weights are not compared.

    Args:
        old: Anything that `read` takes.
        new: Likewise; it need not be of the same kind.
        tolerance: The relative change of a scale that still counts as none: 0.05 is 5%.
        sizes: Values for symbolic sizes by name, or shapes by input name, for both programs.
    """
    if not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
        raise OptionError(f"tolerance must be 0 or more, such as 0.05 for 5%, not {tolerance!r}.")
    return compare(read(old, sizes=sizes), read(new, sizes=sizes), float(tolerance))


def write_diff(
    difference: Difference,
    path: str | os.PathLike[str] = "diff",
    *,
    formats: str | Iterable[str] | None = None,
) -> dict[str, Path]:
    """Write the result of `diff`, and return the files by format.

    Args:
        difference: What `diff` returned.
        path: The stem of the files. With an extension, such as `out/diff.md`, that format alone.
        formats: Any of md, svg, xlsx, png, pdf and dot. By default the first three.
    """
    if not isinstance(difference, Difference):
        given = type(difference).__name__
        raise OptionError(f"write_diff takes the result of diff(old, new), not a {given}.")
    paths = output_paths(path, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    images = {name: file for name, file in paths.items() if name not in ("md", "xlsx")}
    if "md" in paths:
        from torchgraphviz.write.diff_markdown import diff_markdown

        write_file(paths["md"], diff_markdown(difference))
    if "xlsx" in paths:
        from torchgraphviz.write.diff_workbook import write_diff_workbook

        write_diff_workbook(paths["xlsx"], difference)
    if images:
        from torchgraphviz.view.diff_marks import diff_marks
        from torchgraphviz.write.diagram import write_diagram

        headline, marks = f"Diff: {difference.headline}", diff_marks(difference)
        drawn, _ = write_diagram(
            difference.new, images, headline=headline, marks=marks, fold_unmarked=True
        )
        paths = {name: file for name, file in paths.items() if name not in images} | drawn
    return paths
