"""`torchgraphviz diff`."""

import click

from torchgraphviz.cli.inputs import TRUST_WITH_INPUTS, InputOptions, input_options
from torchgraphviz.cli.streams import progress
from torchgraphviz.compare.change import DEFAULT_TOLERANCE
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measured import ACCURACY, LABELS, METRICS
from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.diff import (
    DEFAULT_DIFF_FORMATS,
    DIFF_FORMATS,
    diff,
    require_tolerance,
    write_diff,
)
from torchgraphviz.jobs.diff.json import diff_json
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.write.files import output_paths, refuse_overwriting

_MOST_UNDER_A_HEADING = 20


@click.command("diff", short_help="Show what changed between two models.", epilog=TRUST_WITH_INPUTS)
@click.argument("old")
@click.argument("new")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
@click.option("-o", "--output", metavar="STEM", help="Also write STEM.md, STEM.svg and STEM.xlsx.")
@click.option(
    "-f", "--formats", "lists", multiple=True, metavar="LIST", help=f"Of {', '.join(DIFF_FORMATS)}."
)
@click.option("--focus", help="Limit the files to a module, an op type, or around an id of NEW.")
@click.option("--title", help="The heading of the files.")
@click.option(
    "--tolerance",
    type=float,
    default=DEFAULT_TOLERANCE,
    show_default=True,
    help="The relative change of a scale that counts as none: 0.05 is 5%.",
)
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="FLOAT_MODEL",
    help="The float model that both were quantized from. Or give it twice: OLD's, then NEW's.",
)
@click.option(
    "--metric",
    type=click.Choice([*METRICS, ACCURACY]),
    help=f"The one that decides. By default {ACCURACY} does, where the inputs hold {LABELS}.",
)
@click.option(
    "--fail-on",
    type=click.Choice(["different", "worse"]),
    default="different",
    show_default=True,
    help="With worse, the status is 1 for a worse verdict or a new error, and 2 for no verdict.",
)
@input_options
def diff_command(
    old: str,
    new: str,
    as_json: bool,
    output: str | None,
    lists: tuple[str, ...],
    focus: str | None,
    title: str | None,
    tolerance: float,
    references: tuple[str, ...],
    metric: str | None,
    fail_on: str,
    inputs: InputOptions,
) -> None:
    """Compare the structure, encodings and findings of OLD and NEW. Exits 1 if they differ.

    With inputs, it first says whether NEW is better or worse.

    \b
    Examples:
      torchgraphviz diff baseline.json model.pt2
      torchgraphviz diff old.pt2 new.pt2 --inputs x.npz --reference float.pt2 -o out/diff
      torchgraphviz diff old.pt2 new.pt2 --inputs labelled.npz --fail-on worse
    """
    stem = output or "diff"
    formats = ",".join(lists) or None
    # Bad options fail before the slow part.
    paths = output_paths(stem, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    require_tolerance(tolerance)
    if output or formats:
        read_files = with_listed_files(inputs.files_of_all_methods())
        refuse_overwriting(paths.values(), [old, new, *references, *read_files])
    elif focus or title:
        raise OptionError("--focus and --title are for the files that -o writes. Give -o STEM too.")
    is_run = inputs.are_given or inputs.method or references or metric
    batches = inputs.sources() if is_run else None
    with progress(f"Comparing {new}"):
        difference = diff(
            old,
            new,
            tolerance=tolerance,
            sizes=inputs.sizes,
            inputs=batches,
            reference=references or None,
            metric=metric,
            method=inputs.method,
        )
    click.echo(diff_json(difference) if as_json else difference.text(_MOST_UNDER_A_HEADING))
    if output or formats:
        with progress("Writing"):
            written = write_diff(difference, stem, formats=formats, focus=focus, title=title)
        for path in written.values():
            click.echo(f"Wrote {printable(str(path))}", err=True)
    if status := _status_if_worse(difference) if fail_on == "worse" else int(bool(difference)):
        raise click.exceptions.Exit(status)


def _status_if_worse(difference: Difference) -> int:
    outcome = difference.verdict.outcome if difference.verdict else None
    if outcome == "worse" or any(
        finding.severity == "error" for finding in difference.new_findings
    ):
        return 1
    if outcome in ("better", "same"):
        return 0
    cures = {None: "Give --inputs.", "mixed": "The measures disagree; choose one with --metric."}
    cure = cures.get(outcome, "The note under the headline says why.")
    click.echo(f"--fail-on worse cannot tell whether it is worse. {cure}", err=True)
    return 2
