"""`draw_graph`: from a program to its files."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.loading import DataFiles, collector_paused, data_paths, read
from torchgraphviz.results.measurement import Measurement, Metric
from torchgraphviz.results.report import Report
from torchgraphviz.view.focus import select
from torchgraphviz.view.picture import finding_marks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import output_paths, refuse_overwriting
from torchgraphviz.write.formats import FORMATS as FORMATS
from torchgraphviz.write.formats import write_formats

if TYPE_CHECKING:
    from torchgraphviz.results.blame import Blame
    from torchgraphviz.results.localization import Localization
    from torchgraphviz.results.timing import Timing

DEFAULT_FORMATS = ("svg", "xlsx")
VIEWS = ("auto", "full", "raw")


def draw_graph(
    program: object,
    path: str | os.PathLike[str] = "graph",
    *,
    formats: str | Iterable[str] | None = None,
    view: Literal["auto", "full", "raw"] = "auto",
    focus: str | int | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    channels: Literal["auto", "all"] = "auto",
    ignore: Sequence[str] = (),
    timeout: float = 60,
    inputs: object = None,
    reference: object = None,
    method: str | None = None,
    metric: Metric | None = None,
    measurement: "Measurement | Blame | Localization | Timing | None" = None,
    title: str | None = None,
    names: object = None,
    weights: DataFiles = (),
) -> Report:
    """Write a diagram of a program and a workbook of its scales. The program is not changed.

    Args:
        program: An ExportedProgram, an fx GraphModule, an ExecuTorch program manager, a list of
            QNN op wrappers, the path of a `.pt2`, a `.pte` or a snapshot, or a graph from `read`.
        path: The stem of the files. With an extension, such as `out/model.png`, that format alone.
        formats: Any of svg, png, pdf, dot, xlsx, html, md and json. By default svg and xlsx.
        view: `auto` folds until the picture fits a PR; `full` shows every op; `raw` every node.
        focus: Draw only a module (a path or glob), an op type, or around a name or id.
        sizes: Values for symbolic sizes by name, or shapes by input name.
        channels: `all` lists every channel's scale, however many sheets that takes.
        ignore: Checks to skip, each as `rule` or `rule:tensor-glob`.
        timeout: Seconds that one Graphviz layout may take.
        inputs: Batches to run the program on, to measure and show each tensor's error.
        reference: The float program to measure accumulated error against. Needs `inputs`.
        method: Which of a program manager's methods to run `inputs` through.
        metric: What to judge the output by, as in `measure`. Needs `inputs` or `measurement`.
        measurement: What `measure`, `blame`, `locate` or `profile` returned for it, to show that.
        title: The heading of every file, in place of the model's name.
        names: For a `.pte` or QNN's wrappers, the ETRecord or program that gives their modules.
        weights: For a `.pte`, the `.ptd` files that do not lie beside it.
    """
    paths = output_paths(path, formats := _reusable(formats), FORMATS, DEFAULT_FORMATS)
    weights = data_paths(weights)
    refuse_overwriting(paths.values(), [program, reference, inputs, names, *weights])
    _require_choice("view", view, VIEWS)
    _require_choice("channels", channels, ("auto", "all"))
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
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
        from torchgraphviz.run import measure, open_runnable

        program, weights = open_runnable(program, method, weights, names), ()
    # A run makes garbage that must be collected. Reading and drawing make none.
    with collector_paused() if inputs is None else contextlib.nullcontext():
        graph = read(program, sizes=sizes, names=names, weights=weights)
        shown: dict[str, Any] = {}
        if inputs is not None:
            shown = {"measurement": measure(program, inputs, reference=reference, metric=metric)}
        elif measurement is not None:
            from torchgraphviz.results.attaching import by_keyword, led_by, require_result_of

            require_result_of(graph, measurement)
            shown = by_keyword(measurement if metric is None else led_by(metric, measurement))
        return write_report(
            graph,
            path,
            formats,
            **shown,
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
    path: str | os.PathLike[str],
    formats: str | Iterable[str] | None = None,
    *,
    measurement: Measurement | None = None,
    blame: "Blame | None" = None,
    located: "Localization | None" = None,
    timing: "Timing | None" = None,
    view: str = "auto",
    focus: str | int | None = None,
    channels: str = "auto",
    ignore: Sequence[str] = (),
    timeout: float = 60,
    title: str | None = None,
    more_sheets: Sequence[Callable[[Any], object]] = (),
) -> Report:
    paths = output_paths(path, formats, FORMATS, DEFAULT_FORMATS)
    selected = None if focus is None else select(graph, focus)
    findings = run_checks(graph, ignore, measurement)
    if located:
        findings = (*located.findings(graph), *findings)
    summary, marks = headline(graph, findings), finding_marks(findings)
    if measurement:
        from torchgraphviz.view.marks import error_marks
        from torchgraphviz.write.measured_sheets import add_error_sheet

        marks += error_marks(measurement)
        more_sheets = [*more_sheets, partial(add_error_sheet, graph=graph, measurement=measurement)]
        summary += f" · output {measurement.score}" if measurement.score else ""
        summary += " · error measured on random data" if measurement.is_random else ""
    if blame:
        from torchgraphviz.view.marks import blame_marks
        from torchgraphviz.write.measured_sheets import add_blame_sheets

        marks += blame_marks(blame)
        more_sheets = [*more_sheets, partial(add_blame_sheets, blame=blame)]
        summary += f" · output {blame.against_reference or blame.whole}" if blame.whole else ""
        summary += " · differs from its reference unquantized" if blame.departure else ""
        summary += " · blamed on random data" if blame.is_random else ""
    if located:
        from torchgraphviz.write.measured_sheets import add_backend_sheet

        more_sheets = [*more_sheets, partial(add_backend_sheet, located=located)]
        summary += f" · {located.headline}"
    if timing:
        from torchgraphviz.view.marks import time_marks

        # Warnings elsewhere would draw the eye to ops that take no time.
        times = time_marks(timing, graph)
        slow = {mark.id for mark in times if mark.text}
        marks = [mark for mark in marks if mark.tone == "error" or mark.id in slow] + times
        summary += f" · {timing.headline}"
    contents = Contents(
        replace(graph, name=title) if title else graph,
        summary,
        marks=marks,
        findings=findings,
        blame=blame,
        measurement=measurement,
        located=located,
        timing=timing,
        view=view,
        focus=focus,
        selected=selected,
        all_channels=channels == "all",
        timeout=timeout,
        more_sheets=more_sheets,
    )
    paths, svg = write_formats(contents, paths)
    return Report(paths, graph, findings, summary, measurement, svg)


def _reusable(formats: str | Iterable[str] | None) -> str | list[str] | None:
    return formats if formats is None or isinstance(formats, str) else list(formats)


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
