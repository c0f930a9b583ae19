"""The options that several commands share, and what they load."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.api import DEFAULT_FORMATS, write_report
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.loading import DataFiles
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.results.measurement import METRICS
from torchgraphviz.run import BatchSource, open_runnable, require_torch
from torchgraphviz.write.files import output_paths, refuse_overwriting
from torchgraphviz.write.formats import FORMATS

if TYPE_CHECKING:
    from torchgraphviz.run.file_model import Runnable
    from torchgraphviz.run.model import LiveProgram
    from torchgraphviz.run.signature import Inputs

_NUMBER = "[0-9]{1,19}"

weights_option = click.option(
    "--weights",
    multiple=True,
    metavar="FILE.ptd",
    help="Data of a .pte that does not lie beside it. Repeatable.",
)
names_option = click.option(
    "--names",
    metavar="FILE",
    help="Give a .pte its module paths, source lines and the scales of integer inputs and "
    "outputs, from an ETRecord, a .pt2 or a snapshot.",
)
TRUST = (
    "This command loads the model with torch, and running a model file trusts it: the file can "
    "run any code on this computer. draw and dump never do, nor check and diff without inputs."
)
Ranges = dict[str, tuple[float, float]]
JSON_INFINITY = 999.0
"""Stands for an infinite SQNR, which JSON cannot hold, and sorts and compares as that would."""
_RANDOM_BATCHES = 4

ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="RULE[:GLOB]",
    help="Skip a rule, everywhere or for matching tensors and modules. Repeatable.",
)
metric_option = click.option(
    "--metric", type=click.Choice(METRICS), help="What to judge the output by; sqnr by default."
)


def size_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --set and --shape, and passes the command one `sizes` dict for both."""

    @click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=N",
        help="Bind a symbolic size, such as batch=4. Repeatable.",
    )
    @click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="INPUT=N,N",
        help="Bind the sizes of an input, such as x=1,3,224,224. Repeatable.",
    )
    @functools.wraps(command)
    def with_sizes(*args: Any, settings: list[str], shapes: list[str], **kwargs: Any) -> Any:
        sizes: dict[str, int | tuple[int, ...]] = {}
        given: list[tuple[str, Any]] = [*map(_setting, settings), *map(_shape, shapes)]
        for name, value in given:
            if sizes.setdefault(name, value) != value:
                raise OptionError(f"{name} is given as {sizes[name]} and as {value}. Keep one.")
        return command(*args, sizes=sizes, **kwargs)

    return with_sizes


def _setting(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(f"([^=]+)=({_NUMBER})", text.replace(" ", ""))):
        raise OptionError(f"--set takes a name and a whole number, such as batch=4, not {text!r}.")
    return found[1], int(found[2])


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    pattern = rf"([^=]+)=[\[(]?((?:{_NUMBER}[,x])*(?:{_NUMBER})?)[\])]?"
    if not (found := re.fullmatch(pattern, text.replace(" ", ""))):
        raise OptionError(f"--shape takes an input and its sizes, such as x=1,3,8,8, not {text!r}.")
    return found[1], tuple(map(int, re.findall(_NUMBER, found[2])))


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes the command `files`, `is_random`, `seed`, `ranges`, `method` and `sizes`."""
    options: list[Callable[..., Any]] = [
        click.option(
            "--inputs",
            "files",
            multiple=True,
            type=Path,
            metavar="X.npz",
            help="Arrays named after the inputs, or in order: .npz, .npy, .pt, .safetensors, "
            "or a .raw file or .txt list of them. verify and diff also take METHOD=FILE.",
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


def report_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes `count`, `reference`, `metric`, `as_json`, `output`, `formats` and `title`."""
    options: list[Callable[..., Any]] = [
        click.option(
            "--batches",
            "count",
            type=click.IntRange(1),
            help=f"How many random batches; {_RANDOM_BATCHES} by default.",
        ),
        click.option("--reference", metavar="FLOAT", help="The float model, to compare with."),
        metric_option,
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option(
            "-o", "--output", metavar="STEM", help="Also write the shaded diagram and workbook."
        ),
        click.option("-f", "--formats", metavar="svg,xlsx", help="For -o, as in the draw command."),
        click.option("--title", help="For -o: the heading, in place of the model's name."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def require_report_options(
    count: int | None,
    is_random: bool,
    output: str | None,
    formats: str | None,
    models: Sequence[str | None],
    files: Sequence[Path],
) -> None:
    """Mistakes are found before the long work starts."""
    if count and not is_random:
        raise OptionError("--batches is for random inputs. Leave it out, or use --random.")
    if output is not None:
        read = [*models, *with_listed_files(files)]
        refuse_overwriting(output_paths(output, formats, FORMATS, DEFAULT_FORMATS).values(), read)
    elif formats:
        raise OptionError("--formats is for the files that -o writes. Give -o STEM as well.")


def write_files(model: "Runnable", output: str, formats: str | None, **shown: Any) -> None:
    with progress("Drawing"):
        report = write_report(
            bind_sizes(model.graph, model.signature.sizes), output, formats, **shown
        )
    click.echo(f"Wrote {', '.join(map(str, report.files.values()))}", err=True)


def require_one_source(files: Sequence[Path], is_random: bool, ranges: Ranges) -> None:
    if bool(files) == is_random:
        raise OptionError("Give either --inputs X.npz or --random.")
    if ranges and not is_random:
        raise OptionError("--range is for random inputs. Leave it out, or use --random.")
    for path in files:
        if not path.is_file():
            raise OptionError(f"There is no file {path}. Write the inputs with numpy.savez.")


def load(path: str) -> "LiveProgram":
    require_torch()
    with progress(f"Loading {path}"):
        from torchgraphviz.run.model import open_program

        return open_program(path)


def load_model(
    path: str, method: str | None, sizes: Sizes, weights: DataFiles = (), names: str | None = None
) -> "Runnable":
    with progress(f"Loading {path}"):
        model = open_runnable(path, method, weights, names)
    model.signature.sizes = sizes
    return model


def batches_for(
    model: "Runnable", files: Sequence[Path], count: int | None, seed: int, ranges: Ranges
) -> Iterable["Inputs"]:
    """The batches in the files, read as they are needed, or else random ones."""
    from torchgraphviz.run.arrays import batches_in
    from torchgraphviz.run.random_inputs import RandomBatches

    if not files:
        return RandomBatches(model, count or _RANDOM_BATCHES, seed, ranges)
    return (batch for path in files for batch in batches_in(path, model.signature))


def split_by_method(files: Sequence[Path]) -> dict[str | None, list[Path]]:
    """`METHOD=FILE` names a method, unless a file is called just that."""
    by_method: dict[str | None, list[Path]] = {}
    for path in files:
        method, _, rest = str(path).partition("=")
        if rest and not path.is_file():
            by_method.setdefault(method, []).append(Path(rest))
        else:
            by_method.setdefault(None, []).append(path)
    if None in by_method and len(by_method) > 1:
        raise OptionError("Give every --inputs as METHOD=FILE, or none of them.")
    return by_method


def batch_sources(
    by_method: dict[str | None, list[Path]],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    sizes: Sizes,
) -> object:
    """What `verify` and `diff` take as inputs. They open the model themselves."""
    require_one_source([path for paths in by_method.values() for path in paths], is_random, ranges)

    def make(files: Sequence[Path], model: "Runnable") -> object:
        model.signature.sizes = sizes
        return batches_for(model, files, None, seed, ranges)

    if is_random:
        return BatchSource(functools.partial(make, ()), suits_every_method=True)
    sources = {
        name: BatchSource(functools.partial(make, files)) for name, files in by_method.items()
    }
    return sources.get(None, sources)


def json_fields(result: Any) -> dict[str, Any]:
    """The fields of a dataclass, with stand-ins for the numbers that JSON cannot hold."""

    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(fields)
        for name, value in fields:
            if isinstance(value, float) and not math.isfinite(value):
                is_sqnr = name.endswith("_db") or (name == "value" and found["name"] == "sqnr")
                found[name] = math.copysign(JSON_INFINITY, value) if is_sqnr else str(value)
        found.pop("float16_faults", None)  # `check` reports them, as findings.
        found.pop("is_of_a_file", None)
        return found

    return asdict(result, dict_factory=finite)


def json_text(fields: object) -> str:
    return json.dumps(fields, indent=1, allow_nan=False)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = map(float, ends.split(".."))
    except ValueError:
        low = high = math.nan
    if not -1e38 <= low <= high <= 1e38:
        raise OptionError(f"--range takes an input and its ends, such as x=-1..1, not {text!r}.")
    return name, (low, high)
