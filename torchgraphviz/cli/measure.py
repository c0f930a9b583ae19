"""`torchgraphviz measure`."""

from collections.abc import Sequence

import click

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.cli.inputs import TRUST, InputOptions, input_options
from torchgraphviz.cli.options import names_option
from torchgraphviz.cli.reports import (
    json_fields,
    json_text,
    report_options,
    require_report_options,
    write_files,
)
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.printing import Section, plain_text
from torchgraphviz.ir.text import bytes_text, counted
from torchgraphviz.jobs.measure import measure_each
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.run import is_pte


@click.command("measure", epilog=TRUST)
@click.argument("paths", nargs=-1, required=True, metavar="MODEL...")
@names_option
@input_options
@report_options
def measure_command(
    paths: list[str],
    names: str | None,
    inputs: InputOptions,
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
    inputs.require_one_source()
    require_report_options(count, inputs, output, formats, [*paths, reference, names])
    if len(paths) > 1 and output is not None:
        raise OptionError("-o draws one model. Give one, or redirect the table to a file.")
    if len(paths) > 1 and reference is None:
        raise OptionError("Several models need one thing to be compared with. Give --reference.")
    if names and (len(paths) > 1 or not is_pte(paths[0])):
        raise OptionError("--names is for one .pte, which has lost them. Leave it out.")
    models = [inputs.open(path, names=names) for path in paths]
    batches = inputs.batches(models[0], count)
    found = measure_each(models, batches, reference=reference, metric=metric)
    if len(paths) > 1:
        rows = list(zip(paths, (packed_size(model.graph) for model in models), found, strict=True))
        click.echo(_json(rows) if as_json else _table(rows))
        return
    click.echo(json_text(json_fields(found[0])) if as_json else found[0].text())
    if output is not None:
        write_files(models[0], output, formats, found[0], title)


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
