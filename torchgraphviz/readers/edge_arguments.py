"""The names of edge ops' arguments, which both a saved edge program and a .pte leave out."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path


@cache
def edge_arguments() -> Mapping[str, tuple[str, ...]]:
    """By target, such as `aten.add.Tensor`."""
    lines = Path(__file__).with_suffix(".txt").read_text("ascii").splitlines()
    pairs = (line.split(":") for line in lines if not line.startswith("#"))
    return {op: tuple(names.split()) for ops, names in pairs for op in ops.split()}
