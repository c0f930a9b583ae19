"""Tells the script's own code from that of the libraries which it calls."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from torchgraphviz.ir.op import Source

_LIBRARIES = (
    "torch.",
    "torchao.",
    "executorch.exir.",
    "executorch.backends.",
    "executorch.devtools.",
)
"""ExecuTorch's examples and its LLM export are not among them, since they act for the user."""
_PLUMBING = ("torchgraphviz.recording.", "sitecustomize.", "contextlib.", "functools.", "runpy.")

Frames = Iterable[tuple[FrameType, int]]
"""The innermost first, each with its line number."""


def callers() -> Frames:
    return ((f, n) for f, n in traceback.walk_stack(sys._getframe()) if not _is_in(f, _PLUMBING))


def is_called_by_library() -> bool:
    return _is_in(next(iter(callers()))[0], _LIBRARIES)


def is_importing_library() -> bool:
    """Some lower small patterns when they are imported."""
    return any(f.f_code.co_name == "<module>" and _is_in(f, _LIBRARIES) for f, _ in callers())


def script_line(frames: Frames) -> str:
    """The innermost line that is not a library's. Generated code has no file to look at."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not _is_in(frame, _LIBRARIES + _PLUMBING) and not file.startswith("<"):
            code = linecache.getline(file, number).strip()
            return str(Source(os.path.basename(file), number, code))
    return ""


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)
