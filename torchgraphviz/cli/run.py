"""`torchgraphviz run`."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from torchgraphviz.cli.inputs import TRUST, InputOptions, input_options
from torchgraphviz.cli.options import names_option, weights_option
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.text import (
    aligned,
    counted,
    listed,
    number_text,
    printable,
    shape_text,
)
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.write.files import refuse_overwriting

if TYPE_CHECKING:
    from torchgraphviz.jobs.run.expectations import Expectation
    from torchgraphviz.run.runtime.file_model import Runnable

_SHOWN_VALUES = 6
_SLOWEST_PRINTED = 20
_TOLERANCE = click.FloatRange(0)


@click.command("run", epilog=TRUST)
@click.argument("path", metavar="MODEL")
@input_options
@click.option(
    "--node", "keys", multiple=True, metavar="ID", help="Also this tensor, or 'all'. Repeatable."
)
@click.option(
    "-o", "--output", type=Path, metavar="OUT.npz", help="Save the values, as .npz or .npy."
)
@click.option(
    "--expect",
    type=Path,
    metavar="G.npz",
    help="Compare with arrays named by id, name or output; exit 1 if one departs.",
)
@click.option(
    "--rtol", default=1e-4, type=_TOLERANCE, help="Relative tolerance of --expect; 1e-4 by default."
)
@click.option(
    "--atol",
    type=_TOLERANCE,
    help="Absolute tolerance of --expect; by default one step of a quantized tensor, else 1e-5.",
)
@click.option("--profile", is_flag=True, help="Add the time per op and per module.")
@names_option
@weights_option
def run_command(
    path: str,
    inputs: InputOptions,
    keys: list[str],
    output: Path | None,
    expect: Path | None,
    rtol: float,
    atol: float | None,
    profile: bool,
    names: str | None,
    weights: tuple[str, ...],
) -> None:
    """Run the model, and print or save its outputs and any other tensors.

    \b
    Examples:
      torchgraphviz run model.pt2 --inputs x.npz --node %42 -o values.npz
      torchgraphviz run model.pt2 --inputs x.npz --expect device.npz
      torchgraphviz run model.pt2 --random --range image=0..1 --profile
      torchgraphviz run model.pte --inputs x.npz --profile --names model.pt2
    """
    inputs.require_one_source()
    refuse_overwriting(
        [output], [path, names, *weights, *with_listed_files([*inputs.files, expect])]
    )
    model = inputs.open(path, weights)
    from torchgraphviz.jobs.run.expectations import departure, expectations
    from torchgraphviz.jobs.run.values import named_ids, run_keeping
    from torchgraphviz.run.inputs import arrays

    if output:
        arrays.require_writable(output)
    batch, *more = islice(model.signature.batches(inputs.batches(model, 1)), 2)
    if more:
        raise OptionError("run takes one batch. Give --inputs once, with one batch in it.")
    named = named_ids(model, keys)
    expected = expectations(expect, model) if expect else []
    with progress("Running"):
        wanted = {*named.values(), *(golden.id for golden in expected if golden.id)}
        outputs, values = run_keeping(model, batch, wanted)
    if inputs.is_random:
        click.echo(
            f"On random inputs (seed {inputs.seed}), so the values say little about real data.\n"
        )
    rows = [
        [out.tensor or "", name, *_value_cells(value)]
        for out, (name, value) in zip(model.outputs, outputs.items(), strict=True)
    ]
    for id in named.values():
        cells = _value_cells(values[id]) if id in values else [*[""] * 5, "its branch did not run"]
        rows.append([id, model.graph.tensor[id].name, *cells])
    click.echo(aligned([["id", "name", "dtype", "shape", "min", "max", "mean", "values"], *rows]))
    if output:
        arrays.write_arrays(output, {key: values.get(id) for key, id in named.items()} | outputs)
    if profile:
        with progress("Timing"):
            text = _times_text(model, batch, names)
        click.echo(f"\n{text}")
    if expect:
        verdicts = []
        for golden in expected:
            value = outputs[golden.output] if golden.output else values.get(golden.id or "")
            verdicts.append(departure(golden, value, model, rtol, atol))
        click.echo("\n" + "\n".join(map(printable, _comparison(model, expected, verdicts))))
        if any(verdicts):
            raise click.exceptions.Exit(1)


def _times_text(model: "Runnable", batch: dict[str, Any], names: str | None) -> str:
    from torchgraphviz.jobs.profile import profile
    from torchgraphviz.jobs.run.times import profile_text
    from torchgraphviz.run.engine.model import Model

    if isinstance(model, Model):
        return profile_text(model, batch)
    timing = profile(model.graph, tuple(batch.values()), names=names, method=model.method)
    return timing.text(_SLOWEST_PRINTED)


def _value_cells(value: Any) -> list[str]:
    from torchgraphviz.run.inputs.arrays import as_array

    if not hasattr(value, "dtype"):
        return [type(value).__name__, "", "", "", "", str(value)]
    array = as_array(value)
    head = [str(value.dtype).removeprefix("torch."), shape_text(array.shape)]
    if not array.size or array.dtype.kind == "c":
        return [*head, "", "", "", ", ".join(map(str, array.flat[:_SHOWN_VALUES]))]
    with np.errstate(all="ignore"):
        figures = array.min(), array.max(), array.mean(dtype=np.float64)
    texts = [number_text(float(number)) for number in (*figures, *array.flat[: _SHOWN_VALUES + 1])]
    return [*head, *texts[:3], listed(texts[3:], _SHOWN_VALUES)]


def _comparison(
    model: "Runnable", expected: list["Expectation"], verdicts: list[str | None]
) -> list[str]:
    names = [model.tensor_text(golden.id) if golden.id else golden.key for golden in expected]
    departing = [place for place, verdict in enumerate(verdicts) if verdict]
    if not departing:
        return [f"As expected: {counted(len(expected), 'tensor')} compared."]
    first, *later = departing
    op = model.graph.producer(expected[first].id or "")
    lines = [f"First to depart: {names[first]}: {verdicts[first]}."]
    if op and op.source:
        lines.append(f"    {op.source}")
    if first:
        lines.append(f"The last to agree before it: {names[first - 1]}.")
    others = [expected[place].id or expected[place].key for place in later]
    rest = f"; after it {listed(others, 12)}" if others else ""
    return [*lines, f"{len(departing)} of {len(expected)} depart{rest}."]
