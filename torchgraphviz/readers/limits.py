"""How much of a file we are willing to parse, and how damage in it is reported."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from torchgraphviz.errors import ReadError

MAX_JSON_BYTES = 512 << 20
MAX_ARGUMENT_DEPTH = 16
MAX_RANK = 64


class DamageError(Exception):
    """A file holds what no writer would have written. `blaming` adds its name and the cure."""


def check_json_size(size: int, what: str) -> None:
    if size > MAX_JSON_BYTES:
        raise ReadError(
            f"{what} is over the limit of {MAX_JSON_BYTES >> 20} MB of JSON, far more than a real "
            "graph needs. Check that it is the right file."
        )


def parsed_json(data: bytes | str, what: str, cure: str, **options: Any) -> Any:
    """Takes a byte-order mark, and UTF-16 as PowerShell writes it."""
    try:
        return json.loads(data, **options)
    except RecursionError:
        raise ReadError(f"{what} is nested too deeply to be a real graph. {cure}") from None
    except ValueError as error:
        raise ReadError(f"{what} is cut short or is not valid JSON ({error}). {cure}") from None


@contextlib.contextmanager
def blaming(what: str, cure: str) -> Iterator[None]:
    """Only damage that a reader has found is blamed on the file. Any other failure is our bug."""
    try:
        yield
    except DamageError as error:
        raise ReadError(f"{what} is damaged: {error}. {cure}") from None
