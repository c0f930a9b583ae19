"""The options of the commands that print figures, and their JSON and files."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.analysis.bind import bind_sizes
from torchgraphviz.cli.inputs import RANDOM_BATCHES, InputOptions
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measured import METRICS
from torchgraphviz.jobs.draw import DEFAULT_FORMATS, write_report
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.write.files import output_paths, refuse_overwriting
from torchgraphviz.write.formats import FORMATS
from torchgraphviz.write.overlay import Drawable

if TYPE_CHECKING:
    from torchgraphviz.run.runtime.file_model import Runnable

JSON_INFINITY = 999.0
"""Stands for an infinite SQNR, which JSON cannot hold, and sorts and compares as that would."""
metric_option = click.option(
    "--metric", type=click.Choice(METRICS), help="What to judge the output by; sqnr by default."
)


def report_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes `count`, `reference`, `metric`, `as_json`, `output`, `formats` and `title`."""
    options: list[Callable[..., Any]] = [
        click.option(
            "--batches",
            "count",
            type=click.IntRange(1),
            help=f"How many random batches; {RANDOM_BATCHES} by default.",
        ),
        click.option(
            "--reference", metavar="FLOAT_MODEL", help="The float model, to compare with."
        ),
        metric_option,
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option(
            "-o", "--output", metavar="STEM", help="Also write the shaded diagram and workbook."
        ),
        click.option("-f", "--formats", metavar="svg,xlsx", help="For -o, as in the draw command."),
        click.option("--title", help="For -o: the heading, in place of the model's name."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def require_report_options(
    count: int | None,
    inputs: InputOptions,
    output: str | None,
    formats: str | None,
    models: Sequence[str | None],
) -> None:
    """Mistakes are found before the long work starts."""
    if count and not inputs.is_random:
        raise OptionError("--batches is for random inputs. Leave it out, or use --random.")
    if output is not None:
        read = [*models, *with_listed_files(inputs.files)]
        refuse_overwriting(output_paths(output, formats, FORMATS, DEFAULT_FORMATS).values(), read)
    elif formats:
        raise OptionError("--formats is for the files that -o writes. Give -o STEM as well.")


def write_files(
    model: "Runnable", output: str, formats: str | None, result: Drawable, title: str | None
) -> None:
    with progress("Drawing"):
        graph = bind_sizes(model.graph, model.signature.sizes)
        report = write_report(graph, output, formats, result.overlay(), title=title)
    click.echo(f"Wrote {', '.join(map(str, report.files.values()))}", err=True)


def json_fields(result: Any) -> dict[str, Any]:
    """The fields of a dataclass, with stand-ins for the numbers that JSON cannot hold."""

    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(fields)
        for name, value in fields:
            if isinstance(value, float) and not math.isfinite(value):
                is_sqnr = name.endswith("_db") or (name == "value" and found["name"] == "sqnr")
                found[name] = math.copysign(JSON_INFINITY, value) if is_sqnr else str(value)
        found.pop("float16_faults", None)  # `check` reports them, as findings.
        found.pop("is_of_a_file", None)
        return found

    return asdict(result, dict_factory=finite)


def json_text(fields: object) -> str:
    return json.dumps(fields, indent=1, allow_nan=False)
