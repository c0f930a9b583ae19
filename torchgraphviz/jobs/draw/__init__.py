"""`draw_graph`: from a program to its files.

It reads the program, runs the checks, and hands both to the writers in `write/`. What another job
has found joins them as an overlay.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from msgspec.structs import replace

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.argument_types import Batches, DataFiles, FloatModel, Program
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.finding import Findings
from torchgraphviz.ir.measured import Metric
from torchgraphviz.jobs.draw.result import Report
from torchgraphviz.loading import collector_paused, data_paths, read
from torchgraphviz.view.focus import select
from torchgraphviz.view.picture import finding_marks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import output_paths, refuse_overwriting
from torchgraphviz.write.formats import FORMATS, write_formats
from torchgraphviz.write.overlay import Drawable, Overlay

if TYPE_CHECKING:
    from torchgraphviz.jobs.measure.result import Measurement

DEFAULT_FORMATS = ("svg", "xlsx")
VIEWS = ("auto", "full", "raw")
_LONGEST_TIMEOUT = 1e6


def draw_graph(
    program: Program,
    path: str | os.PathLike[str] | None = "graph",
    *,
    formats: str | Iterable[str] | None = None,
    view: Literal["auto", "full", "raw"] = "auto",
    focus: str | int | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    channels: Literal["auto", "all"] = "auto",
    ignore: Sequence[str] = (),
    timeout: float = 60,
    inputs: Batches | None = None,
    reference: FloatModel | None = None,
    method: str | None = None,
    metric: Metric | None = None,
    measurement: Drawable | None = None,
    title: str | None = None,
    names: Program | None = None,
    weights: DataFiles = (),
) -> Report:
    """Write a diagram of a program and a workbook of its scales. The program is not changed.

    Args:
        program: An ExportedProgram, a dict of them by method name, an fx GraphModule, an
            ExecuTorch program manager, a list of QNN op wrappers, the path of a `.pt2`, a `.pte`
            or a snapshot, or a graph from `read`.
        path: The stem of the files. With an extension, such as `out/model.png`, that format alone.
            With None no file is written, and the report shows the picture in a notebook.
        formats: Any of svg, png, pdf, dot, xlsx, html, md and json. By default svg and xlsx.
        view: `auto` folds until the picture fits a PR; `full` shows every op; `raw` every node.
        focus: Draw only a module (a path or glob), an op type, or around a name or id.
        sizes: Values for symbolic sizes by name, or shapes by input name.
        channels: `all` lists every channel's scale, however many sheets that takes.
        ignore: Checks to skip, each as `rule` or `rule:tensor-glob`.
        timeout: Seconds that one Graphviz layout may take.
        inputs: Batches to run the program on, to measure and show each tensor's error.
        reference: The float program to measure accumulated error against. Needs `inputs`.
        method: Which of several methods to run `inputs` through.
        metric: What to judge the output by, as in `measure`. Needs `inputs` or `measurement`.
        measurement: What `measure`, `blame`, `locate` or `profile` returned for it, to show that.
        title: The heading of every file, in place of the model's name.
        names: For a `.pte` or QNN's wrappers, the ETRecord or program that gives their modules.
        weights: For a `.pte`, the `.ptd` files that do not lie beside it.
    """
    if formats is not None and not isinstance(formats, str):
        formats = list(formats)  # It is read twice, which an iterator cannot be.
    paths = _paths(path, formats)
    weights = data_paths(weights)
    refuse_overwriting(paths.values(), [program, reference, inputs, names, *weights])
    _require_choice("view", view, VIEWS)
    _require_choice("channels", channels, ("auto", "all"))
    if not isinstance(timeout, int | float) or not 0 < timeout < _LONGEST_TIMEOUT:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if title is not None and not isinstance(title, str):
        raise OptionError(f"title must be a string, not {title!r}.")
    if (reference is not None or method is not None) and inputs is None:
        raise OptionError(
            "reference= and method= are for running the program. Pass inputs= as well."
        )
    if inputs is not None and measurement is not None:
        raise OptionError("Pass inputs= to measure the program, or measurement=, but not both.")
    if metric is not None and inputs is None and measurement is None:
        raise OptionError("metric= is for a measured program. Pass inputs= as well.")
    if inputs is not None:
        from torchgraphviz.run import open_runnable

        program = open_runnable(program, method, weights, names)
        weights = ()
    # A run makes garbage that must be collected. Reading and drawing make none.
    with collector_paused() if inputs is None else contextlib.nullcontext():
        graph = read(program, sizes=sizes, names=names, weights=weights)
        overlay = None
        if inputs is not None:
            from torchgraphviz.jobs.measure import measure

            overlay = measure(program, inputs, reference=reference, metric=metric).overlay()
        elif measurement is not None:
            overlay = _overlay_of(measurement, metric, graph)
        return write_report(
            graph,
            path,
            formats,
            overlay,
            view=view,
            focus=focus,
            channels=channels,
            ignore=ignore,
            timeout=timeout,
            title=title,
        )


@collector_paused()
def write_report(
    graph: Graph,
    path: str | os.PathLike[str] | None,
    formats: str | Iterable[str] | None = None,
    overlay: Overlay | None = None,
    *,
    view: str = "auto",
    focus: str | int | None = None,
    channels: str = "auto",
    ignore: Sequence[str] = (),
    timeout: float = 60,
    title: str | None = None,
) -> Report:
    """`draw_graph`, for a graph that is read and options that are checked."""
    paths = _paths(path, formats)
    overlay = overlay or Overlay()
    selected = None if focus is None else select(graph, focus)
    findings = Findings([*overlay.findings(graph), *run_checks(graph, ignore, overlay.figures)])
    summary = " · ".join([headline(graph, findings), *overlay.headline_parts()])
    contents = Contents(
        replace(graph, name=title) if title else graph,
        summary,
        marks=overlay.marks(graph, finding_marks(findings)),
        findings=findings,
        overlay=overlay,
        view=view,
        focus=focus,
        selected=selected,
        all_channels=channels == "all",
        timeout=timeout,
    )
    if path is None:
        from torchgraphviz.write.diagram import picture_svg

        svg = picture_svg(contents)
    else:
        paths, svg = write_formats(contents, paths)
    measurement = cast("Measurement | None", overlay.figures)
    return Report(paths, graph, findings, summary, measurement, svg)


def _paths(
    path: str | os.PathLike[str] | None, formats: str | Iterable[str] | None
) -> dict[str, Path]:
    if path is not None:
        return output_paths(path, formats, FORMATS, DEFAULT_FORMATS)
    if formats is not None:
        raise OptionError("formats= is for files, and path=None writes none. Give a path.")
    return {}


def _overlay_of(result: object, metric: Metric | None, graph: Graph) -> Overlay:
    if not isinstance(result, Drawable):
        given = type(result).__name__
        raise OptionError(
            f"measurement= takes the result of measure, blame, locate or profile, not a {given}."
        )
    overlay = result.overlay()
    overlay.require_result_of(graph)
    if metric is None:
        return overlay
    from torchgraphviz.jobs.measure.result import Measurement

    if not isinstance(result, Measurement):
        raise OptionError("The ranking has its metric already. Pass metric= to blame() instead.")
    return result.led_by(metric).overlay()


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
