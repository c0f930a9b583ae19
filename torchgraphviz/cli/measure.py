"""`torchgraphviz measure`."""

from collections.abc import Sequence
from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.cli import running
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measurement import Measurement, plain_text
from torchgraphviz.ir.text import bytes_text, counted
from torchgraphviz.run import measure_each


@click.command("measure", epilog=running.TRUST)
@click.argument("paths", nargs=-1, required=True, metavar="MODEL...")
@running.input_options
@running.report_options
def command(
    paths: list[str],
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
    running.require_one_source(files, is_random, ranges)
    running.require_report_options(count, is_random, output, formats, [*paths, reference], files)
    if len(paths) > 1 and output is not None:
        raise OptionError("-o draws one model. Give one, or redirect the table to a file.")
    if len(paths) > 1 and reference is None:
        raise OptionError("Several models need one thing to be compared with. Give --reference.")
    models = [running.load_model(path, method, sizes) for path in paths]
    batches = running.batches_for(models[0], files, count, seed, ranges)
    found = measure_each(models, batches, reference=reference, metric=metric)
    if len(paths) > 1:
        rows = list(zip(paths, (packed_size(model.graph) for model in models), found, strict=True))
        click.echo(_json(rows) if as_json else _table(rows))
        return
    click.echo(running.json_text(running.json_fields(found[0])) if as_json else found[0].text())
    if output is not None:
        running.write_files(models[0], output, formats, measurement=found[0], title=title)


_Row = tuple[str, int | None, Measurement]


def _json(rows: Sequence[_Row]) -> str:
    models = [
        {"model": path, "packed_bytes": size, **running.json_fields(found)}
        for path, size, found in rows
    ]
    return running.json_text({"models": models})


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
    return plain_text([heading], table, [])
