"""Standard output and error that take any text, and outlive their reader; and a clean stop."""

import codecs
import contextlib
import errno
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import click

from torchgraphviz.ir import Finding
from torchgraphviz.ir.text import printable, shortened

_PLAIN = {"…": "...", "×": "x", "·": "-", "∞": "inf", "−": "-", "–": "-", "›": ">", "→": "->"}
_STANDARD_ERROR = 2
_QUIET_SECONDS = 0.5
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


class _Outlet(io.FileIO):
    """Lets a command finish, and give its own exit status, after `| head` has left."""

    _has_failed = False

    def write(self, data: Any, /) -> int:
        if not self._has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self._has_failed = True  # or the flush at exit would fail again
                has_left = error.errno in (errno.EPIPE, errno.EINVAL)  # the second is Windows's
                # A failure of standard error itself has nowhere to be reported.
                if not has_left and self.fileno() != _STANDARD_ERROR:
                    raise
        return len(data)


def prepare_streams() -> None:
    if threading.current_thread() is threading.main_thread():
        # Leaving by an exception removes unfinished files and stops Graphviz, as Ctrl-C does.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    codecs.register_error("torchgraphviz", _plainer)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        stream.reconfigure(errors="torchgraphviz")
        if stream is getattr(sys, f"__{name}__") and not stream.isatty():
            buffer = io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
            outlet = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, outlet)


def complain(level: str, message: str) -> None:
    """One line on standard error."""
    line = printable(" ".join(part.strip() for part in message.splitlines()))
    clear = "\r\x1b[K" if sys.stderr and sys.stderr.isatty() else ""  # a progress line may be there
    click.echo(f"{clear}{coloured(level)}: {line}", err=True)


def coloured(level: str) -> str:
    """A severity in its colour, which click leaves out unless it writes to a terminal."""
    return level if os.environ.get("NO_COLOR") else click.style(level, _COLOURS[level], bold=True)


def show_finding(finding: Finding) -> None:
    click.echo(coloured(finding.severity) + str(finding).removeprefix(finding.severity))


def _plainer(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end]
    return "".join(
        _PLAIN.get(character) or ascii(character)[1:-1] for character in characters
    ), error.end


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
