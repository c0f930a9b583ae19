"""Hands a snapshot's bytes on to the package that reads them."""

from typing import Any


def read_snapshot(path: str, data: bytes) -> Any:
    return data
