"""What the script's process leaves for ours: its stages, where it is and why it stopped.

The journal is saved at each event, as any may be the last. It never repeats an argument or a path.
"""

import json
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from types import FrameType

import msgspec
from msgspec import Struct, field

from torchgraphviz.ir.op import Source, bare_code
from torchgraphviz.jobs.record.result import HookUse, Stage
from torchgraphviz.write.files import write_file

_LIBRARIES = (
    "torch.",
    "torchao.",
    "executorch.exir.",
    "executorch.backends.",
    "executorch.devtools.",
)
"""ExecuTorch's examples and its LLM export are not among them, since they act for the user."""
_PLUMBING = ("torchgraphviz.jobs.record.", "sitecustomize.", "contextlib.", "functools.", "runpy.")
_LONGEST_RAISE = 12

Frames = Iterable[tuple[FrameType, int]]
"""The innermost first, each with its line number."""


class Failure(Struct, frozen=True):
    error: str
    line: str
    call: str = ""
    """The watched function that raised it, if one did."""
    was_caught: bool = True


class Journal(Struct):
    folder: str
    """Where the snapshots go."""
    scratch: str
    """A temporary folder, which holds this journal too."""
    saves_programs: bool = False
    programs: dict[str, str] = field(default_factory=dict)
    """The call that each saved program was given to, by the name of its file."""
    stages: dict[int, Stage] = field(default_factory=dict)
    hooks: dict[str, HookUse] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    running: str = ""
    """The call that has begun and not ended, with its line."""
    awaiting_export: str = ""
    """The line of a call of `quantize_` that no export has followed yet."""
    failure: Failure | None = None
    """The exception that ended the script or, if it caught that, its last call."""

    @property
    def path(self) -> Path:
        return Path(self.scratch, "journal.json")

    def snapshot_path(self, stage: Stage) -> Path:
        return Path(self.folder, f"{stage.name}.json")

    def given_path(self, stage: Stage) -> Path:
        """The snapshot of the part of a program that a backend was given."""
        return Path(self.scratch, f"{stage.name}.json")

    def save(self) -> None:
        write_file(self.path, json.dumps(msgspec.to_builtins(self)))


def read_journal(path: str | Path) -> Journal:
    # msgspec's own JSON refuses the surrogates that stand for a file name's undecodable bytes.
    return msgspec.convert(json.loads(Path(path).read_bytes()), Journal, str_keys=True)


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
            code = bare_code(linecache.getline(file, number))
            return str(Source(os.path.basename(file), number, code))
    return ""


def error_text(error: BaseException) -> str:
    """Its type, and those words of its message that stand in a library's `raise` statement.

    The other words are the user's, or were filled in at run time, and may be secrets. The
    traceback has them all.
    """
    statement = ""
    for frame, first in list(traceback.walk_tb(error.__traceback__))[-1:]:
        if not _is_in(frame, _LIBRARIES):
            return type(error).__name__
        for number in range(first, first + _LONGEST_RAISE):
            statement += linecache.getline(frame.f_code.co_filename, number)
            if statement.count("(") <= statement.count(")"):
                break
    spelled_out = (
        set(re.findall(r"\w+", statement)) if statement.split()[:1] == ["raise"] else set()
    )
    # `traceback` copes with an exception that cannot be printed.
    message = str(traceback.TracebackException(type(error), error, None, compact=True))
    words = message.strip().partition("\n")[0].split()
    kept = [word if spelled_out.issuperset(re.findall(r"\w+", word)) else "…" for word in words]
    if not any(re.search(r"\w", word) for word in kept):
        return type(error).__name__
    return f"{type(error).__name__}: {' '.join(word for word, _ in groupby(kept))}"


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)
