"""`torchgraphviz diff`"""

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import progress, size_options
from torchgraphviz.ir.difference import DEFAULT_TOLERANCE
from torchgraphviz.ir.text import printable
from torchgraphviz.review import DEFAULT_DIFF_FORMATS, DIFF_FORMATS, diff, write_diff
from torchgraphviz.write.diff_json import diff_json
from torchgraphviz.write.files import output_paths

_MOST_UNDER_A_HEADING = 20


@click.command("diff", short_help="Show what changed between two models.")
@click.argument("old")
@click.argument("new")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
@click.option("-o", "--output", metavar="STEM", help="Also write STEM.md, STEM.svg and STEM.xlsx.")
@click.option(
    "-f", "--formats", "lists", multiple=True, metavar="LIST", help=f"Of {', '.join(DIFF_FORMATS)}."
)
@click.option(
    "--tolerance",
    type=float,
    default=DEFAULT_TOLERANCE,
    show_default=True,
    help="The relative change of a scale that counts as none: 0.05 is 5%.",
)
@size_options
def command(
    old: str,
    new: str,
    as_json: bool,
    output: str | None,
    lists: tuple[str, ...],
    tolerance: float,
    sizes: Sizes,
) -> None:
    """Compare the structure, encodings and findings of OLD and NEW. Exits 1 if they differ.

    \b
    Examples:
      torchgraphviz diff baseline.json model.pt2
      torchgraphviz diff old.pt2 new.pt2 --tolerance 0.05 -o out/diff
    """
    stem, formats = output or "diff", ",".join(lists) or None
    output_paths(stem, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)  # fails before the slow part
    with progress(f"Comparing {new}"):
        difference = diff(old, new, tolerance=tolerance, sizes=sizes)
        files = write_diff(difference, stem, formats=formats) if output or formats else {}
    click.echo(diff_json(difference) if as_json else difference.text(_MOST_UNDER_A_HEADING))
    for path in files.values():
        click.echo(f"Wrote {printable(str(path))}", err=True)
    if difference:
        raise click.exceptions.Exit(1)
