"""What the commands share."""

import contextlib
import functools
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.text import printable, shortened

_NUMBER = "[0-9]{1,19}"
_QUIET_SECONDS = 0.5

weights_option = click.option(
    "--weights",
    multiple=True,
    metavar="FILE.ptd",
    help="Data of a .pte that does not lie beside it. Repeatable.",
)
names_option = click.option(
    "--names",
    metavar="FILE",
    help="Give a .pte its module paths and source lines, from an ETRecord, a .pt2 or a snapshot.",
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


@contextlib.contextmanager
def progress(text: str) -> Iterator[None]:
    """Shows the text and the seconds so far on a terminal's standard error, if the work is long."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        line = ""
        while not done.wait(_QUIET_SECONDS):
            line = f"{shortened(printable(text), 60)}... {time.monotonic() - start:.0f} s"
            click.echo(f"\r{line}", nl=False, err=True)
        if line:
            click.echo(f"\r{' ' * len(line)}\r", nl=False, err=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _setting(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(f"([^=]+)=({_NUMBER})", text.replace(" ", ""))):
        raise OptionError(f"--set takes a name and a whole number, such as batch=4, not {text!r}.")
    return found[1], int(found[2])


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    pattern = rf"([^=]+)=[\[(]?((?:{_NUMBER}[,x])*(?:{_NUMBER})?)[\])]?"
    if not (found := re.fullmatch(pattern, text.replace(" ", ""))):
        raise OptionError(f"--shape takes an input and its sizes, such as x=1,3,8,8, not {text!r}.")
    return found[1], tuple(map(int, re.findall(_NUMBER, found[2])))
