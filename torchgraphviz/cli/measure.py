"""`torchgraphviz measure`."""

from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.api import FORMATS, write_report
from torchgraphviz.cli.options import progress
from torchgraphviz.cli.running import (
    TRUST,
    Ranges,
    batches_for,
    input_options,
    json_text,
    load_model,
    metric_option,
    require_one_source,
)
from torchgraphviz.errors import OptionError
from torchgraphviz.run import measure
from torchgraphviz.write.files import output_paths


@click.command("measure", epilog=TRUST)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--batches", "count", type=click.IntRange(1), help="How many random batches; 4 by default."
)
@click.option("--reference", metavar="FLOAT", help="The float model, for accumulated error.")
@metric_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-o", "--output", metavar="STEM", help="Also write the shaded diagram and workbook.")
@click.option("-f", "--formats", metavar="svg,xlsx", help="For -o, as in the draw command.")
def command(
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
) -> None:
    """Give the error of every quantized tensor, worst first.

    Repeat --inputs for more batches, or stack them along an extra first axis.

    \b
    Examples:
      torchgraphviz measure model.pt2 --inputs x.npz --reference float.pt2
      torchgraphviz measure model.pt2 --inputs a.npz --inputs b.npz -o out/error
    """
    require_one_source(files, is_random, ranges)
    if count and not is_random:
        raise OptionError("--batches is for random inputs. Leave it out, or use --random.")
    if output is not None:
        output_paths(output, formats, FORMATS, ())
    elif formats:
        raise OptionError("--formats is for the files that -o writes. Give -o STEM as well.")
    model = load_model(path, method, sizes)
    batches = batches_for(model, files, count, seed, ranges)
    measurement = measure(model, batches, reference=reference, metric=metric)
    click.echo(json_text(measurement) if as_json else measurement.text())
    if output is not None:
        with progress("Drawing"):
            graph = bind_sizes(model.graph, sizes)
            report = write_report(graph, output, formats, measurement=measurement)
        click.echo(f"Wrote {', '.join(map(str, report.files.values()))}", err=True)
