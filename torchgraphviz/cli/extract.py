"""`torchgraphviz extract`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.inputs import TRUST, load_program
from torchgraphviz.cli.options import size_options
from torchgraphviz.cli.streams import progress
from torchgraphviz.ir.text import printable, type_text
from torchgraphviz.loading import read
from torchgraphviz.write.files import refuse_overwriting, replacing

if TYPE_CHECKING:
    pass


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
    source = load_program(model)
    import torch

    from torchgraphviz.jobs.extract.part import extract_part

    with progress("Extracting"):
        part = extract_part(source, ids, cuts, sizes)
        with replacing(output) as draft, draft.open("wb") as file:
            torch.export.save(part, file)
    graph = read(part)
    inputs = [
        f"{tensor.name}: {type_text(tensor)}" for tensor in graph.tensors if tensor.role == "input"
    ]
    results = [type_text(graph.tensor[out.tensor]) for out in graph.outputs if out.tensor]
    click.echo(printable(f"{output}: ({'; '.join(inputs)}) -> ({'; '.join(results)})"))
