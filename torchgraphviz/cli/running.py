"""What the commands that run a model share."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import progress, size_options
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measurement import METRICS
from torchgraphviz.run import require_torch

if TYPE_CHECKING:
    from torchgraphviz.run.model import Model
    from torchgraphviz.run.signature import Inputs
    from torchgraphviz.run.sources import Opened

TRUST = (
    "This command loads the model with torch, and running a model file trusts it: the file can "
    "run any code on this computer. draw, dump, check and diff never do."
)
Ranges = dict[str, tuple[float, float]]
JSON_INFINITY = 999.0
"""Stands for an infinite SQNR, which JSON cannot hold, and sorts and compares as that would."""
_RANDOM_BATCHES = 4

metric_option = click.option(
    "--metric", type=click.Choice(METRICS), help="What to judge the output by; sqnr by default."
)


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


def batches_for(
    model: "Model", files: Sequence[Path], count: int | None, seed: int, ranges: Ranges
) -> Iterable["Inputs"]:
    """The batches in the files, read as they are needed, or else random ones."""
    from torchgraphviz.run.arrays import batches_in
    from torchgraphviz.run.random_inputs import RandomBatches

    if not files:
        return RandomBatches(model, count or _RANDOM_BATCHES, seed, ranges)
    return (batch for path in files for batch in batches_in(path, model.signature))


def json_fields(result: Any) -> dict[str, Any]:
    """The fields of a dataclass, with stand-ins for the numbers that JSON cannot hold."""

    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(fields)
        for name, value in fields:
            if isinstance(value, float) and not math.isfinite(value):
                is_sqnr = name.endswith("_db") or (name == "value" and found["name"] == "sqnr")
                found[name] = math.copysign(JSON_INFINITY, value) if is_sqnr else str(value)
        return found

    return asdict(result, dict_factory=finite)


def json_text(result: Any) -> str:
    return json.dumps(json_fields(result), indent=1, allow_nan=False)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = map(float, ends.split(".."))
    except ValueError:
        low = high = math.nan
    if not -1e38 <= low <= high <= 1e38:
        raise OptionError(f"--range takes an input and its ends, such as x=-1..1, not {text!r}.")
    return name, (low, high)
