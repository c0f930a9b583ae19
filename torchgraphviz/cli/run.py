"""The commands that give a model's values: `run` and `extract`."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from torchgraphviz import profiling
from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import (
    TRUST,
    Ranges,
    batches_for,
    input_options,
    load,
    load_model,
    names_option,
    require_one_source,
    size_options,
    weights_option,
)
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.graph import aligned
from torchgraphviz.ir.text import counted, listed, number_text, printable, shape_text, type_text
from torchgraphviz.loading import read
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.write.files import refuse_overwriting, replacing

if TYPE_CHECKING:
    from torchgraphviz.run.file_model import Runnable
    from torchgraphviz.run.inspecting import Expectation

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
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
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
    require_one_source(files, is_random, ranges)
    refuse_overwriting([output], [path, names, *weights, *with_listed_files([*files, expect])])
    model = load_model(path, method, sizes, weights)
    from torchgraphviz.run import arrays, inspecting
    from torchgraphviz.run.model import Model

    if output:
        arrays.require_writable(output)
    inputs, *more = islice(model.signature.batches(batches_for(model, files, 1, seed, ranges)), 2)
    if more:
        raise OptionError("run takes one batch. Give --inputs once, with one batch in it.")
    named = inspecting.named_ids(model, keys)
    expected = inspecting.expectations(expect, model) if expect else []
    with progress("Running"):
        wanted = {*named.values(), *(each.id for each in expected if each.id)}
        outputs, values = inspecting.run_keeping(model, inputs, wanted)
    if is_random:
        click.echo(f"On random inputs (seed {seed}), so the values say little about real data.\n")
    rows = [
        [out.tensor or "", name, *_described(value)]
        for out, (name, value) in zip(model.outputs, outputs.items(), strict=True)
    ]
    for id in named.values():
        cells = _described(values[id]) if id in values else [*[""] * 5, "its branch did not run"]
        rows.append([id, model.graph.tensor[id].name, *cells])
    click.echo(aligned([["id", "name", "dtype", "shape", "min", "max", "mean", "values"], *rows]))
    if output:
        arrays.write_arrays(output, {key: values.get(id) for key, id in named.items()} | outputs)
    if profile:
        with progress("Timing"):
            if isinstance(model, Model):
                text = inspecting.profile_text(model, inputs)
            else:
                values_in_order = tuple(inputs.values())
                timing = profiling.profile(
                    model.graph, values_in_order, names=names, method=model.method
                )
                text = timing.text(_SLOWEST_PRINTED)
        click.echo(f"\n{text}")
    if expect:
        found = (outputs[e.output] if e.output else values.get(e.id or "") for e in expected)
        verdicts = [
            inspecting.departure(each, value, model, rtol, atol)
            for each, value in zip(expected, found, strict=True)
        ]
        click.echo("\n" + "\n".join(map(printable, _comparison(model, expected, verdicts))))
        if any(verdicts):
            raise click.exceptions.Exit(1)


def _described(value: Any) -> list[str]:
    from torchgraphviz.run.arrays import as_array

    if not hasattr(value, "dtype"):
        return [type(value).__name__, "", "", "", "", str(value)]
    array = as_array(value)
    head = [str(value.dtype).removeprefix("torch."), shape_text(array.shape)]
    if not array.size or array.dtype.kind == "c":
        return [*head, "", "", "", ", ".join(map(str, array.flat[:_SHOWN_VALUES]))]
    with np.errstate(all="ignore"):
        figures = array.min(), array.max(), array.mean(dtype=np.float64)
    texts = [number_text(float(each)) for each in (*figures, *array.flat[: _SHOWN_VALUES + 1])]
    return [*head, *texts[:3], listed(texts[3:], _SHOWN_VALUES)]


def _comparison(
    model: "Runnable", expected: list["Expectation"], verdicts: list[str | None]
) -> list[str]:
    names = [model.described(each.id) if each.id else each.key for each in expected]
    departing = [place for place, verdict in enumerate(verdicts) if verdict]
    if not departing:
        return [f"As expected: {counted(len(expected), 'tensor')} compared."]
    first, *later = departing
    op = model.graph.producer(expected[first].id or "")
    lines = [f"First to depart: {names[first]}: {verdicts[first]}."]
    lines += [f"    {op.source}"] if op and op.source else []
    lines += [f"The last to agree before it: {names[first - 1]}."] if first else []
    others = [expected[place].id or expected[place].key for place in later]
    rest = f"; after it {listed(others, 12)}" if others else ""
    return [*lines, f"{len(departing)} of {len(expected)} depart{rest}."]


@click.command("extract", epilog=TRUST)
@click.argument("model")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("-o", "--output", required=True, type=Path, metavar="OUT.pt2", help="Where to save.")
@click.option(
    "--from",
    "cuts",
    multiple=True,
    metavar="ID",
    help="Cut at the top too, making this tensor an input. Repeatable.",
)
@size_options
def extract_command(
    model: str, ids: list[str], output: Path, cuts: list[str], sizes: Sizes
) -> None:
    """Cut out a runnable program that returns the given tensors.

    Dynamic sizes stay dynamic, unless --set or --shape binds them.

    \b
    Examples:
      torchgraphviz extract model.pt2 %42 -o head.pt2
      torchgraphviz extract model.pt2 %42 --from %37 -o reproducer.pt2
    """
    refuse_overwriting([output], [model])
    source = load(model)
    import torch

    from torchgraphviz.run.extraction import extract_part

    with progress("Extracting"):
        part = extract_part(source, ids, cuts, sizes)
        with replacing(output) as draft, draft.open("wb") as file:
            torch.export.save(part, file)
    graph = read(part)
    inputs = [f"{t.name}: {type_text(t)}" for t in graph.tensors if t.role == "input"]
    results = [type_text(graph.tensor[out.tensor]) for out in graph.outputs if out.tensor]
    click.echo(printable(f"{output}: ({'; '.join(inputs)}) -> ({'; '.join(results)})"))
