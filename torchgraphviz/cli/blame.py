"""`torchgraphviz blame`."""

from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli import running
from torchgraphviz.cli.options import progress


@click.command(
    "blame", epilog=running.TRUST, short_help="Name the tensors that hurt the output, and why."
)
@click.argument("path", metavar="MODEL")
@running.input_options
@running.report_options
@click.option(
    "--top",
    default=10,
    type=click.IntRange(1),
    metavar="N",
    help="How many to explain; 10 by default.",
)
def command(
    path: str,
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: running.Ranges,
    method: str | None,
    sizes: Sizes,
    count: int | None,
    reference: str | None,
    metric: str | None,
    as_json: bool,
    output: str | None,
    formats: str | None,
    title: str | None,
    top: int,
) -> None:
    """Rank the quantized activations and weights by what each does to the output, and say why.

    Ctrl-C prints what is known so far.

    \b
    Examples:
      torchgraphviz blame model.pt2 --inputs x.npz -o out/blame
      torchgraphviz blame llm.pt2 --inputs tokens.npz --reference float.pt2 --metric kl
    """
    running.require_one_source(files, is_random, ranges)
    running.require_report_options(count, is_random, output, formats, [path, reference], files)
    model = running.load_model(path, method, sizes)
    from torchgraphviz.run.blaming.search import Search
    from torchgraphviz.run.reference import opened_reference

    with progress("Preparing"):
        search = Search(model, opened_reference(reference, model), metric, top, progress=None)
    try:
        search.run(running.batches_for(model, files, count, seed, ranges))
    except KeyboardInterrupt:
        click.echo(_text(search.result(), as_json))
        raise
    click.echo(_text(found := search.result(), as_json))
    if output is not None:
        running.write_files(model, output, formats, blame=found, title=title)


def _text(found: object, as_json: bool) -> str:
    return running.json_text(running.json_fields(found)) if as_json else repr(found)
