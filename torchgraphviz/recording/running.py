"""Runs the script in a Python of its own, with our streams, environment and signals."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchgraphviz.recording.journal import Journal

_STARTUP = Path(__file__).absolute().with_name("startup")
_SECONDS_TO_END = 0.5


def run_python(arguments: Sequence[str], journal: Journal) -> int:
    """Its exit status, or minus the number of the signal that ended it."""
    # startup/sitecustomize.py undoes both, so the script sees the environment that we were given.
    own_path = [os.environ["PYTHONPATH"]] if "PYTHONPATH" in os.environ else []
    added = {
        "PYTHONPATH": os.pathsep.join([str(_STARTUP), *own_path]),
        "TORCHGRAPHVIZ_JOURNAL": str(journal.path),
    }
    command = [sys.executable, *arguments]
    # Descriptors stay open for arguments such as the shell's <(…).
    script = subprocess.Popen(command, env=os.environ | added, close_fds=False)
    with _signals_left_to(script):
        return script.wait()


@contextlib.contextmanager
def _signals_left_to(script: subprocess.Popen[bytes]) -> Iterator[None]:
    """The script gets each signal once and decides what it means. We live on to write the report.

    A terminal signals the whole process group, script included, and `kill` signals us alone. An
    idle process in the group tells the two apart: it ends only in the first case.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    idlers = [_start_idler()]

    def pass_on(number: int, _: object) -> None:
        try:
            idlers[-1].wait(_SECONDS_TO_END)
            idlers.append(_start_idler())
        except subprocess.TimeoutExpired:
            script.send_signal(number)

    wanted = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # What the caller ignores, as nohup does, stays ignored.
    heeded = [number for number in wanted if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for idler in idlers:
            idler.communicate()


def _start_idler() -> subprocess.Popen[bytes]:
    """It waits for its input to close, and so never outlives us."""
    command = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


def ending(status: int, journal: Journal) -> str:
    """How the script ended and where, with a sentence on each line."""
    how = f"ended with exit status {status}" if status else "finished"
    if status < 0:
        how = f"was stopped by signal {-status} ({signal.strsignal(-status)})"
    if status:
        last = journal.stages[max(journal.stages)].name if journal.stages else None
        how += f" after {last}" if last else " before its first stage"
    lines = [f"The script {how}."]
    if journal.running:
        lines.append(f"It stopped in {journal.running}")
    elif failure := journal.failure:
        where = f"in {failure.call}, called at" if failure.call else "at"
        verb = "Its last step failed" if failure.was_caught else "It stopped"
        lines += [f"{verb} {where} {failure.line}", f"The error was {failure.error}"]
    return "\n".join(lines)
