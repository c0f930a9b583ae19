"""How much of a file we are willing to parse, and how damage in it is reported."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from torchgraphviz.errors import ReadError, TorchGraphvizError

MAX_JSON_BYTES = 512 << 20
MAX_ARGUMENT_DEPTH = 16
MAX_RANK = 64

_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    StopIteration,
    TypeError,
    ValueError,
)


def check_json_size(size: int, what: str) -> None:
    if size > MAX_JSON_BYTES:
        raise ReadError(
            f"{what} is over the limit of {MAX_JSON_BYTES >> 20} MB of JSON, far more than a real "
            "graph needs. Check that it is the right file."
        )


def parsed_json(data: bytes, what: str, cure: str) -> Any:
    try:
        return json.loads(data)  # takes a byte-order mark, and UTF-16 as PowerShell writes it
    except RecursionError:
        raise ReadError(f"{what} is nested too deeply to be a real graph. {cure}") from None
    except ValueError as error:
        raise ReadError(f"{what} is cut short or is not valid JSON ({error}). {cure}") from None


@contextlib.contextmanager
def blaming(what: str, cure: str) -> Iterator[None]:
    """Valid JSON can hold anything in any place, and fails wherever that is first used."""
    try:
        yield
    except TorchGraphvizError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        detail = f"{type(error).__name__}: {str(error)[:120]}"
        raise ReadError(f"{what} is damaged ({detail}). {cure}") from error
