"""The options of the commands that run a model, and the batches that they stand for."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.argument_types import DataFiles
from torchgraphviz.cli.options import size_options
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.run import open_runnable, require_torch
from torchgraphviz.run.inputs import BatchSource

if TYPE_CHECKING:
    from torchgraphviz.run.engine.model import LiveProgram
    from torchgraphviz.run.inputs.signature import Inputs
    from torchgraphviz.run.runtime.file_model import Runnable

TRUST = (
    "This command loads the model with torch, and running a model file trusts it: the file can "
    "run any code on this computer. draw and dump never do, nor check and diff without inputs."
)
Ranges = dict[str, tuple[float, float]]
RANDOM_BATCHES = 4
_LARGEST_END = 1e38
"""Beyond this, float32 cannot hold the width of a range."""


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = map(float, ends.split(".."))
    except ValueError:
        low = high = math.nan
    if not -_LARGEST_END <= low <= high <= _LARGEST_END:
        raise OptionError(f"--range takes an input and its ends, such as x=-1..1, not {text!r}.")
    return name, (low, high)


TRUST_WITH_INPUTS = (
    "With --inputs or --random, the models are loaded with torch and run, which trusts them: a "
    "model file can run any code on this computer."
)


class InputOptions(Struct, frozen=True):
    """What was given on the command line. `method` is the one to run."""

    files: Sequence[Path]
    is_random: bool
    seed: int
    ranges: Ranges
    method: str | None
    sizes: Sizes

    @property
    def are_given(self) -> bool:
        return bool(self.files or self.is_random or self.ranges)

    def require_one_source(self) -> None:
        if bool(self.files) == self.is_random:
            raise OptionError("Give either --inputs X.npz or --random.")
        if self.ranges and not self.is_random:
            raise OptionError("--range is for random inputs. Leave it out, or use --random.")
        for path in self.files:
            if not path.is_file():
                raise OptionError(f"There is no file {path}. Write the inputs with numpy.savez.")

    def open(self, path: str, weights: DataFiles = (), names: str | None = None) -> "Runnable":
        with progress(f"Loading {path}"):
            model = open_runnable(path, self.method, weights, names)
        model.signature.sizes = self.sizes
        return model

    def batches(self, model: "Runnable", random_count: int | None = None) -> Iterable["Inputs"]:
        """The batches in the files, read as they are needed, or else random ones."""
        from torchgraphviz.run.inputs.arrays import batches_in
        from torchgraphviz.run.inputs.random_batches import RandomBatches

        if not self.files:
            return RandomBatches(model, random_count or RANDOM_BATCHES, self.seed, self.ranges)
        return (batch for path in self.files for batch in batches_in(path, model.signature))

    def files_by_method(self) -> dict[str | None, list[Path]]:
        """`METHOD=FILE` names a method, unless a file is called just that."""
        by_method: dict[str | None, list[Path]] = {}
        for path in self.files:
            method, _, rest = str(path).partition("=")
            if rest and not path.is_file():
                by_method.setdefault(method, []).append(Path(rest))
            else:
                by_method.setdefault(None, []).append(path)
        if None in by_method and len(by_method) > 1:
            raise OptionError("Give every --inputs as METHOD=FILE, or none of them.")
        return by_method

    def files_of_all_methods(self) -> list[Path]:
        return [path for paths in self.files_by_method().values() for path in paths]

    def sources(self) -> Any:
        """The `inputs` for `verify` and `diff`, which open the model themselves."""
        replace(self, files=self.files_of_all_methods()).require_one_source()

        def make(files: Sequence[Path], model: "Runnable") -> object:
            model.signature.sizes = self.sizes
            return replace(self, files=files).batches(model)

        if self.is_random:
            return BatchSource(functools.partial(make, ()), suits_every_method=True)
        sources = {
            method: BatchSource(functools.partial(make, files))
            for method, files in self.files_by_method().items()
        }
        return sources.get(None, sources)


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes the command one `InputOptions` as `inputs`."""

    @click.option(
        "--inputs",
        "files",
        multiple=True,
        type=Path,
        metavar="X.npz",
        help="Arrays named after the inputs, or in order: .npz, .npy, .pt, .safetensors, "
        "or a .raw file or .txt list of them. verify and diff also take METHOD=FILE.",
    )
    @click.option("--random", "is_random", is_flag=True, help="Use seeded random inputs.")
    @click.option(
        "--seed", default=0, type=click.IntRange(0, 2**63 - 1), metavar="N", help="For --random."
    )
    @click.option(
        "--range",
        "ranges",
        multiple=True,
        metavar="INPUT=LO..HI",
        callback=lambda _context, _option, texts: dict(map(_range, texts)),
        help="Draw a random input from LO to HI, both included. Repeatable.",
    )
    @click.option("--method", help="Which one to run, if the file holds several.")
    @size_options
    @functools.wraps(command)
    def with_inputs(**options: Any) -> Any:
        given = {name: options.pop(name) for name in InputOptions.__struct_fields__}
        return command(inputs=InputOptions(**given), **options)

    return with_inputs


def load_program(path: str) -> "LiveProgram":
    require_torch()
    with progress(f"Loading {path}"):
        from torchgraphviz.run.engine.model import open_program

        return open_program(path)
