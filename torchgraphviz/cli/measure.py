"""The commands that find a model's error: `measure` and `blame`."""

from collections.abc import Sequence
from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.cli.options import (
    TRUST,
    Ranges,
    batches_for,
    input_options,
    json_fields,
    json_text,
    load,
    load_model,
    names_option,
    report_options,
    require_one_source,
    require_report_options,
    write_files,
)
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.text import bytes_text, counted
from torchgraphviz.results import Section, plain_text
from torchgraphviz.results.measurement import Measurement
from torchgraphviz.run import is_pte, measure_each


@click.command("measure", epilog=TRUST)
@click.argument("paths", nargs=-1, required=True, metavar="MODEL...")
@names_option
@input_options
@report_options
def measure_command(
    paths: list[str],
    names: str | None,
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
    count: int | None,
    reference: str | None,
    metric: str | None,
    as_json: bool,
    output: str | None,
    formats: str | None,
    title: str | None,
) -> None:
    """Give the error of the output and of every quantized tensor.

    Several models get a row each, with their packed size and output metrics. Repeat --inputs for
    more batches, or stack them along an extra first axis.

    \b
    Examples:
      torchgraphviz measure model.pt2 --inputs x.npz --reference float.pt2
      torchgraphviz measure model.pt2 --inputs a.npz --inputs b.npz -o out/error
      torchgraphviz measure int4.pt2 int8.pt2 --inputs x.npz --reference float.pt2 --metric kl
    """
    require_one_source(files, is_random, ranges)
    require_report_options(count, is_random, output, formats, [*paths, reference, names], files)
    if len(paths) > 1 and output is not None:
        raise OptionError("-o draws one model. Give one, or redirect the table to a file.")
    if len(paths) > 1 and reference is None:
        raise OptionError("Several models need one thing to be compared with. Give --reference.")
    if names and (len(paths) > 1 or not is_pte(paths[0])):
        raise OptionError("--names is for one .pte, which has lost them. Leave it out.")
    models = [load_model(path, method, sizes, names=names) for path in paths]
    batches = batches_for(models[0], files, count, seed, ranges)
    found = measure_each(models, batches, reference=reference, metric=metric)
    if len(paths) > 1:
        rows = list(zip(paths, (packed_size(model.graph) for model in models), found, strict=True))
        click.echo(_json(rows) if as_json else _table(rows))
        return
    click.echo(json_text(json_fields(found[0])) if as_json else found[0].text())
    if output is not None:
        write_files(models[0], output, formats, measurement=found[0], title=title)


_Row = tuple[str, int | None, Measurement]


def _json(rows: Sequence[_Row]) -> str:
    models = [
        {"model": path, "packed_bytes": size, **json_fields(found)} for path, size, found in rows
    ]
    return json_text({"models": models})


def _table(rows: Sequence[_Row]) -> str:
    """Each metric is that of the model's worst output."""
    labels = list(dict.fromkeys(metric.label for *_, found in rows for metric in found.metrics))
    table = [["model", "packed size", *labels]]
    for path, size, found in rows:
        worst = {metric.label: metric.value_text for metric in reversed(found.metrics)}
        table.append(
            [
                path,
                "unknown" if size is None else bytes_text(size),
                *(worst.get(label, "") for label in labels),
            ]
        )
    heading = f"{counted(len(rows), 'model')} against the reference, on {rows[0][2].data_text}."
    return plain_text([Section([heading]), Section(table=table)])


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
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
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
    require_one_source(files, is_random, ranges)
    require_report_options(count, is_random, output, formats, [path, reference], files)
    source = load(path)
    from torchgraphviz.run.blaming import BlameSearch
    from torchgraphviz.run.model import Model
    from torchgraphviz.run.reference import open_reference

    with progress("Preparing"):
        model = Model(source, method)
        model.signature.sizes = sizes
        search = BlameSearch(model, open_reference(reference, model), metric, top, progress=None)
    try:
        search.run(batches_for(model, files, count, seed, ranges))
    except KeyboardInterrupt:
        click.echo(_text(search.result(), as_json))
        raise
    click.echo(_text(found := search.result(), as_json))
    if output is not None:
        write_files(model, output, formats, blame=found, title=title)


def _text(found: object, as_json: bool) -> str:
    return json_text(json_fields(found)) if as_json else repr(found)
