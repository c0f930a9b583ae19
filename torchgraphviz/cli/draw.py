"""`torchgraphviz draw`."""

import dataclasses
from typing import Any

import click

from torchgraphviz.argument_types import Program
from torchgraphviz.cli.options import etdump_option, names_option, size_options, weights_option
from torchgraphviz.cli.streams import progress, show_finding
from torchgraphviz.ir.finding import alike, others_text
from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.draw import DEFAULT_FORMATS, VIEWS, draw_graph
from torchgraphviz.loading import read
from torchgraphviz.write.files import output_paths, refuse_overwriting
from torchgraphviz.write.formats import FORMATS

_MOST_FINDINGS = 8


@click.command("draw")
@click.argument("model")
@click.option(
    "-o",
    "--output",
    default="graph",
    show_default=True,
    metavar="STEM",
    help="Where to write. With an extension, such as out/model.png, that format alone.",
)
@click.option(
    "-f",
    "--formats",
    multiple=True,
    metavar="LIST",
    help=f"Any of {', '.join(FORMATS)}, with commas between.  [default: svg,xlsx]",
)
@click.option(
    "--view",
    type=click.Choice(VIEWS),
    default="auto",
    show_default=True,
    help="auto folds until the picture fits; full shows every op; raw every node, Q and DQ too.",
)
@click.option(
    "--focus", help="Only a module path or glob, a name, an id, an op type or source text."
)
@size_options
@names_option
@weights_option
@etdump_option
@click.option(
    "--channels",
    type=click.Choice(["auto", "all"]),
    default="auto",
    show_default=True,
    help="all lists every channel's scale, however many sheets that takes.",
)
@click.option("--ignore", multiple=True, metavar="RULE[:GLOB]", help="Skip a check. Repeatable.")
@click.option(
    "--timeout",
    type=float,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long one Graphviz layout may take.",
)
@click.option("--title", help="The heading of every file, in place of the model's name.")
def draw_command(
    model: str, output: str, formats: tuple[str, ...], etdump: str | None, **options: Any
) -> None:
    """Write a diagram and a workbook of scales.

    \b
    Examples:
      torchgraphviz draw model.pt2
      torchgraphviz draw model.pt2 -o out/attention.png --focus layers.3.self_attn
      torchgraphviz draw model.pt2 -o baseline.json
      torchgraphviz draw model.pt2 --shape x=4,3,224,224 --view full
    """
    with progress(f"Drawing {model}"):
        source: Program = model
        chosen = ",".join(formats) or None
        if etdump:
            from torchgraphviz.jobs.profile import profile

            paths = output_paths(output, chosen, FORMATS, DEFAULT_FORMATS).values()
            refuse_overwriting(paths, [model, etdump, options["names"], *options["weights"]])
            source = read(model, names=options.pop("names"), weights=options.pop("weights"))
            options["measurement"] = profile(source, etdump=etdump)
        report = draw_graph(source, output, formats=chosen, **options)
    click.echo(printable(f"{report.graph.name}: {report.headline}"))
    groups = alike(report.findings)
    for group in groups[:_MOST_FINDINGS]:
        show_finding(
            dataclasses.replace(
                group[0], message=f"{group[0].message} {others_text(group)}".strip()
            )
        )
    if rest := sum(map(len, groups[_MOST_FINDINGS:])):
        click.echo(f"... and {rest:,} more, which `torchgraphviz check` lists.")
    for path in report.files.values():
        click.echo(printable(f"Wrote {path}"))
