"""Calls the user's own lowering function, in a copy of this process where that is possible."""

import contextlib
import copy
import errno
import faulthandler
import math
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchgraphviz.errors import OptionError
from torchgraphviz.run.isolation import first_line

Lower = Callable[[Any], Any]


class BackendFailure(NamedTuple):
    """The backend's own words on why it does not lower, load or run a program."""

    text: str

    @property
    def kind(self) -> str:
        """Equal for the same failure in a smaller program, whose nodes have other numbers."""
        return re.sub(r"_?\d+|That was on .*", "", self.text)


def write_lowered(program: Any, lower: Lower, path: Path) -> bool:
    """False if `lower` gives something that is neither a program manager nor a file's bytes."""
    lowered = lower(program)
    lowered = lowered.to_executorch() if hasattr(lowered, "to_executorch") else lowered
    if hasattr(lowered, "write_tensor_data_to_file"):
        lowered.write_tensor_data_to_file(str(path.parent))
    data = getattr(lowered, "buffer", lowered)
    if isinstance(data, bytes):
        path.write_bytes(data)
    return isinstance(data, bytes)


def lower_apart(program: Any, lower: Lower, path: Path, seconds: float) -> BackendFailure | None:
    """Writes the .pte. It raises `TimeoutError` if the time runs out."""
    if sys.platform == "linux":
        outcome = _in_a_fork(lambda: _outcome(program, lower, path), seconds)
    else:
        # Some backends rewrite the program that they are given.
        outcome = _outcome(copy.deepcopy(program), lower, path)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _outcome(program: Any, lower: Lower, path: Path) -> BackendFailure | Exception | None:
    try:
        if not write_lowered(program, lower, path):
            return OptionError(
                "lower must return what to_edge_transform_and_lower or to_executorch does."
            )
    except Exception as error:  # The caller's own code runs here.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return error
        # ExecuTorch wraps what a pass raises, in words that are the same for any failure.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return BackendFailure(f"Lowering raises {type(cause).__name__}: {first_line(cause)}.")
    return None


def _in_a_fork(
    job: Callable[[], BackendFailure | Exception | None], seconds: float
) -> BackendFailure | Exception | None:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            torch.set_num_threads(1)  # A pool of threads does not survive a fork.
            # A compiler may print thousands of lines, and is called many times.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            sender.send(job())
        finally:
            os._exit(0)
    sender.close()
    try:
        if not receiver.poll(None if seconds == math.inf else max(seconds, 0)):
            raise TimeoutError
        with contextlib.suppress(EOFError):
            outcome: BackendFailure | Exception | None = receiver.recv()
            return outcome
    finally:
        receiver.close()
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGKILL:
        return MemoryError()
    how = signal.strsignal(-status) if status < 0 else "it ends the process"
    return BackendFailure(f"Lowering crashes ({how}).")
