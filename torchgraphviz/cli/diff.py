"""`torchgraphviz diff`"""

from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import progress
from torchgraphviz.cli.running import (
    Ranges,
    batches_for,
    input_options,
    metric_option,
    require_one_source,
)
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.difference import DEFAULT_TOLERANCE
from torchgraphviz.ir.text import printable
from torchgraphviz.review import (
    DEFAULT_DIFF_FORMATS,
    DIFF_FORMATS,
    compared,
    opened_pair,
    require_tolerance,
    write_diff,
)
from torchgraphviz.run.input_lists import with_listed_files
from torchgraphviz.write.diff_json import diff_json
from torchgraphviz.write.files import output_paths, refuse_overwriting

_MOST_UNDER_A_HEADING = 20
TRUST_WITH_INPUTS = (
    "With --inputs or --random, the models are loaded with torch and run, which trusts them: a "
    "model file can run any code on this computer."
)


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
@click.option("--reference", metavar="FLOAT", help="The float model that both should be close to.")
@metric_option
@input_options
def command(
    old: str,
    new: str,
    as_json: bool,
    output: str | None,
    lists: tuple[str, ...],
    focus: str | None,
    title: str | None,
    tolerance: float,
    reference: str | None,
    metric: str | None,
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
) -> None:
    """Compare the structure, encodings and findings of OLD and NEW. Exits 1 if they differ.

    With inputs, it first says whether NEW is better or worse.

    \b
    Examples:
      torchgraphviz diff baseline.json model.pt2
      torchgraphviz diff old.pt2 new.pt2 --inputs x.npz --reference float.pt2 -o out/diff
    """
    stem, formats = output or "diff", ",".join(lists) or None
    # Bad options fail before the slow part.
    paths = output_paths(stem, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    require_tolerance(tolerance)
    if output or formats:
        refuse_overwriting(paths.values(), [old, new, reference, *with_listed_files(files)])
    elif focus or title:
        raise OptionError("--focus and --title are for the files that -o writes. Give -o STEM too.")
    if files or is_random or reference or metric or method or ranges:
        require_one_source(files, is_random, ranges)
        with progress("Loading the models"):
            models = opened_pair(old, new, method)
        first = next(filter(None, models))
        first.signature.sizes = sizes
        batches = batches_for(first, files, None, seed, ranges)
        difference = compared(
            old, new, tolerance, sizes, models, batches, reference=reference, metric=metric
        )
    else:
        with progress(f"Comparing {new}"):
            difference = compared(old, new, tolerance, sizes)
    click.echo(diff_json(difference) if as_json else difference.text(_MOST_UNDER_A_HEADING))
    if output or formats:
        with progress("Writing"):
            written = write_diff(difference, stem, formats=formats, focus=focus, title=title)
        for path in written.values():
            click.echo(f"Wrote {printable(str(path))}", err=True)
    if difference:
        raise click.exceptions.Exit(1)
