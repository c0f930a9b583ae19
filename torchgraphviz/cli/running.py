"""What the commands that run a model share."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import progress, size_options
from torchgraphviz.errors import OptionError
from torchgraphviz.run import require_torch

if TYPE_CHECKING:
    from torchgraphviz.run.model import Model
    from torchgraphviz.run.sources import Opened

TRUST = (
    "This command loads the model with torch, and running a model file trusts it: the file can "
    "run any code on this computer. draw, dump, check and diff never do."
)
Ranges = dict[str, tuple[float, float]]


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes the command `files`, `is_random`, `seed`, `ranges`, `method` and `sizes`."""
    options: list[Callable[..., Any]] = [
        click.option(
            "--inputs",
            "files",
            multiple=True,
            type=Path,
            metavar="X.npz",
            help="Arrays named after the inputs, or unnamed and in order.",
        ),
        click.option("--random", "is_random", is_flag=True, help="Use seeded random inputs."),
        click.option(
            "--seed",
            default=0,
            type=click.IntRange(0, 2**63 - 1),
            metavar="N",
            help="For --random.",
        ),
        click.option(
            "--range",
            "ranges",
            multiple=True,
            metavar="INPUT=LO..HI",
            callback=lambda _context, _option, texts: dict(map(_range, texts)),
            help="Draw a random input from LO to HI, both included. Repeatable.",
        ),
        click.option("--method", help="Which one to run, if the file holds several."),
        size_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def require_one_source(files: Sequence[Path], is_random: bool, ranges: Ranges) -> None:
    if bool(files) == is_random:
        raise OptionError("Give either --inputs X.npz or --random.")
    if ranges and not is_random:
        raise OptionError("--range is for random inputs. Leave it out, or use --random.")
    for path in files:
        if not path.is_file():
            raise OptionError(f"There is no file {path}. Write the inputs with numpy.savez.")


def load(path: str) -> "Opened":
    require_torch()
    with progress(f"Loading {path}"):
        from torchgraphviz.run.sources import opened

        return opened(path)


def load_model(path: str, method: str | None, sizes: Sizes) -> "Model":
    source = load(path)
    from torchgraphviz.run.model import Model

    model = Model(source, method)
    model.signature.sizes = sizes
    return model


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = map(float, ends.split(".."))
    except ValueError:
        low = high = math.nan
    if not -1e38 <= low <= high <= 1e38:
        raise OptionError(f"--range takes an input and its ends, such as x=-1..1, not {text!r}.")
    return name, (low, high)
