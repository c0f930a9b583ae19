"""The options for reading a model, which several commands share."""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from torchgraphviz.errors import OptionError

if TYPE_CHECKING:
    pass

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
etdump_option = click.option(
    "--etdump", metavar="FILE", help="For a .pte, show the times that a runner has traced."
)
ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="RULE[:GLOB]",
    help="Skip a rule, everywhere or for matching tensors and modules. Repeatable.",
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
