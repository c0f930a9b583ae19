"""`torchgraphviz measure`."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.api import FORMATS, write_report
from torchgraphviz.cli.options import progress
from torchgraphviz.cli.running import (
    TRUST,
    Ranges,
    input_options,
    load,
    load_model,
    require_one_source,
)
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.listing import aligned
from torchgraphviz.ir.measurement import Measurement, TensorError
from torchgraphviz.ir.text import counted, printable, range_text
from torchgraphviz.write.files import output_paths

if TYPE_CHECKING:
    from torchgraphviz.run.signature import Inputs, Signature

JSON_INFINITY = 999.0
"""Stands for an infinite SQNR, which JSON cannot hold, and sorts and compares as that would."""
_HEADER = (
    "id",
    "name",
    "local dB",
    "total dB",
    "rmse/scale",
    "clipped",
    "levels",
    "range",
    "module",
)


@click.command("measure", epilog=TRUST)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--batches", "count", type=click.IntRange(1), help="How many random batches; 4 by default."
)
@click.option("--reference", metavar="FLOAT", help="The float model, for accumulated error.")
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
    from torchgraphviz.run.measuring import measured
    from torchgraphviz.run.random_inputs import RandomBatches

    random = RandomBatches(model, count or 4, seed, ranges)
    batches = random if is_random else _batches(files, model.signature)
    measurement = measured(model, batches, load(reference) if reference else None, None)
    click.echo(_json(measurement) if as_json else _table(measurement))
    if output is not None:
        with progress("Drawing"):
            graph = bind_sizes(model.graph, sizes)
            report = write_report(graph, output, formats, measurement=measurement)
        click.echo(f"Wrote {', '.join(map(str, report.files.values()))}", err=True)


def _batches(files: list[Path], signature: "Signature") -> Iterator["Inputs"]:
    from torchgraphviz.run.arrays import batches_in

    return (batch for path in files for batch in batches_in(path, signature))


def _json(measurement: Measurement) -> str:
    def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: _finite(name, value) for name, value in fields}

    return json.dumps(asdict(measurement, dict_factory=plain), indent=1, allow_nan=False)


def _finite(name: str, value: object) -> object:
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return math.copysign(JSON_INFINITY, value) if name.endswith("_db") else str(value)


def _table(measurement: Measurement) -> str:
    head = f"{counted(len(measurement.tensors), 'quantized tensor')}, on {measurement.data_text}."
    if measurement.is_random:
        head += " Real data may give very different figures."
    lines = [head]
    if measurement.tensors:
        lines += ["", aligned([_HEADER, *map(_cells, measurement.tensors)]), ""]
    for each in measurement.outputs:
        lines.append(printable(f"{each.name}: {each.total_sqnr_db:.1f} dB against the reference"))
    if measurement.unmatched:
        lines.append(f"Not in the reference: {' '.join(measurement.unmatched)}")
    if blank := sum(each.local_sqnr_db is None for each in measurement.tensors):
        lines.append(
            f"Not measured: {counted(blank, 'tensor')} whose float values or scales are not at "
            "hand. For weights, --reference supplies the float values."
        )
    return "\n".join(lines).rstrip()


def _cells(error: TensorError) -> list[str]:
    def text(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    low, high = error.observed_min, error.observed_max
    return [
        error.id,
        error.name,
        text(error.local_sqnr_db, "8.1f"),
        text(error.total_sqnr_db, "8.1f"),
        text(error.rmse_over_scale, "10.3f"),
        text(error.clipped_share, "7.2%"),
        text(error.levels_used, "6"),
        "" if low is None or high is None else range_text(low, high),
        error.module,
    ]
