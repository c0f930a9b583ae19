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
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchgraphviz.cleanup import not_outliving_us
from torchgraphviz.errors import OptionError, first_line
from torchgraphviz.run.runtime.logs import STANDARD_ERROR, complaints, overheard, without_folders

Lower = Callable[[Any], Any]
_FILES_NAMED = 3


class BackendFailure(NamedTuple):
    """The backend's own words on why it does not lower, load or run a program."""

    sentence: str
    printed: Sequence[str] = ()
    """What its compiler complained of on the way."""

    @property
    def text(self) -> str:
        if not self.printed:
            return self.sentence
        return f"{self.sentence} The compiler printed: {'; '.join(self.printed)}."

    @property
    def kind(self) -> str:
        """Equal for the same failure in a smaller program, whose nodes have other numbers."""
        return re.sub(r"_?\d+|That was on .*", "", self.sentence)


class NotLoweredError(OptionError):
    """`lower` gave something that is neither a program manager nor the bytes of a file."""


_Outcome = BackendFailure | Exception | None


def lower_apart(program: Any, lower: Lower, path: Path, seconds: float) -> BackendFailure | None:
    """Writes the .pte. It raises `TimeoutError` if the time runs out."""
    if sys.platform == "linux":
        return _unless_raised(_in_a_fork(program, lower, path, seconds))
    with _interrupted_after(seconds):
        return lower_here(program, lower, path)


def lower_here(program: Any, lower: Lower, path: Path) -> BackendFailure | None:
    """Writes the .pte, from this very process."""
    with overheard() as printed:
        # Some backends rewrite the program that they are given.
        outcome = _outcome(copy.deepcopy(program), lower, path)
    failure = _unless_raised(outcome)
    return failure._replace(printed=printed) if failure else None


def _unless_raised(outcome: _Outcome) -> BackendFailure | None:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _outcome(program: Any, lower: Lower, path: Path) -> _Outcome:
    try:
        lowered = lower(program)
        lowered = lowered.to_executorch() if hasattr(lowered, "to_executorch") else lowered
        if hasattr(lowered, "write_tensor_data_to_file"):
            lowered.write_tensor_data_to_file(str(path.parent))
        data = getattr(lowered, "buffer", lowered)
        if not isinstance(data, bytes):
            return NotLoweredError(
                "lower must return what to_edge_transform_and_lower or to_executorch does."
            )
        path.write_bytes(data)
    except Exception as error:  # The caller's own code runs here.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return error
        # ExecuTorch wraps what a pass raises, in words that are the same for any failure.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = without_folders(first_line(cause))
        return BackendFailure(f"Lowering raises {type(cause).__name__}{_place(cause)}: {said}.")
    return None


def _place(error: BaseException) -> str:
    """Where an error came up that nobody meant to raise, since its words then say little."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AssertionError) or (frames[-1].line or "raise").startswith("raise"):
        return ""
    lines: dict[str, int | None] = {}
    for frame in reversed(frames[1:]):
        lines.setdefault(os.path.basename(frame.filename), frame.lineno)
    places = [f"{file}:{line}" for file, line in lines.items()][:_FILES_NAMED]
    return f" in {', called from '.join(places)}" if places else ""


def _in_a_fork(program: Any, lower: Lower, path: Path, seconds: float) -> _Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    log = path.with_suffix(".log")
    log.touch()
    if not (child := os.fork()):
        try:
            _set_up_fork(log)
            sender.send(_outcome(program, lower, path))
        finally:
            os._exit(0)
    sender.close()
    outcome: _Outcome = None
    has_ended_early = False
    try:
        # Whatever `lower` starts, such as a compiler, is in this group and ends with it.
        os.setpgid(child, child)
        with not_outliving_us(-child):
            if not receiver.poll(None if seconds == math.inf else max(seconds, 0)):
                raise TimeoutError
            outcome = receiver.recv()
    except EOFError:
        has_ended_early = True
    finally:
        receiver.close()
        os.killpg(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if has_ended_early:
        if status == -signal.SIGKILL:
            return MemoryError()
        how = signal.strsignal(-status) if status < 0 else "it ends the process"
        outcome = BackendFailure(f"Lowering crashes ({how}).")
    if isinstance(outcome, BackendFailure):
        return outcome._replace(printed=complaints(log.read_bytes()))
    return outcome


def _set_up_fork(log: Path) -> None:
    # Both processes make the group, since either may come first.
    os.setpgid(0, 0)
    faulthandler.disable()
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    # A compiler that is stopped leaves its own temporary files, which then go with ours.
    os.environ["TMPDIR"] = tempfile.tempdir = str(log.parent)
    # A compiler may print thousands of lines, and is called many times.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), STANDARD_ERROR)


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Stops the work as Ctrl-C would, which only reaches the main thread."""
    if seconds == math.inf or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_late = threading.Event()

    def interrupt() -> None:
        is_late.set()
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)

    timer = threading.Timer(max(seconds, 0), interrupt)
    callers_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        yield
    except KeyboardInterrupt:
        if is_late.is_set():
            raise TimeoutError from None
        raise
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, callers_handler)
