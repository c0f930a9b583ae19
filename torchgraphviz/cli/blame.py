"""`torchgraphviz blame`."""

import click

from torchgraphviz.cli.inputs import TRUST, InputOptions, input_options, load_program
from torchgraphviz.cli.reports import (
    json_fields,
    json_text,
    report_options,
    require_report_options,
    write_files,
)
from torchgraphviz.cli.streams import progress


@click.command("blame", epilog=TRUST, short_help="Name the tensors that hurt the output, and why.")
@click.argument("path", metavar="MODEL")
@input_options
@report_options
@click.option(
    "--top",
    default=10,
    type=click.IntRange(1),
    metavar="N",
    help="How many to explain; 10 by default.",
)
def blame_command(
    path: str,
    inputs: InputOptions,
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
    inputs.require_one_source()
    require_report_options(count, inputs, output, formats, [path, reference])
    source = load_program(path)
    from torchgraphviz.jobs.blame.search import BlameSearch
    from torchgraphviz.run.engine.model import Model
    from torchgraphviz.run.engine.reference import open_reference

    with progress("Preparing"):
        model = Model(source, inputs.method)
        model.signature.sizes = inputs.sizes
        search = BlameSearch(model, open_reference(reference, model), metric, top, progress=None)
    try:
        search.run(inputs.batches(model, count))
    except KeyboardInterrupt:
        click.echo(_text(search.result(), as_json))
        raise
    found = search.result()
    click.echo(_text(found, as_json))
    if output is not None:
        write_files(model, output, formats, found, title)


def _text(found: object, as_json: bool) -> str:
    return json_text(json_fields(found)) if as_json else repr(found)
