"""The one place that runs Graphviz: always in a child process, with a time limit."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torchgraphviz.cleanup import not_outliving_us
from torchgraphviz.errors import TorchGraphvizError

# Given a name and not an open file, PyGraphviz meets a bug in Python 3.11.2, which Debian 12 has.
_WITH_PYGRAPHVIZ = """
import sys, pygraphviz
graph = pygraphviz.AGraph(filename="graph.dot")
for extension in sys.argv[1:]:
    with open("graph." + extension, "wb") as file:
        graph.draw(file, format=extension, prog="dot")
"""


class LayoutError(TorchGraphvizError):
    """Graphviz failed, or is missing."""


class LayoutTimeoutError(LayoutError):
    """Graphviz was stopped at the time limit."""


class Meanwhile:
    """Other work, to be done once. It is best done while Graphviz runs on another core."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._error: Exception | None = None

    def attempt(self) -> None:
        """An error is kept for `finish`, so that it is not taken for one of Graphviz's."""
        work, self._work = self._work, None
        try:
            if work:
                work()
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        self.attempt()
        if self._error:
            raise self._error


def render(
    source: str,
    formats: Sequence[str],
    timeout: float,
    prefer_library: bool = False,
    meanwhile: Meanwhile | None = None,
) -> dict[str, bytes]:
    """Uses `dot` if it is on PATH and works, and otherwise the library in PyGraphviz's wheel."""
    has_library = importlib.util.find_spec("pygraphviz") is not None
    commands = [[sys.executable, "-c", _WITH_PYGRAPHVIZ, *formats]] if has_library else []
    if dot := shutil.which("dot"):
        flags = [flag for name in formats for flag in (f"-T{name}", f"-ograph.{name}")]
        commands.insert(int(prefer_library), [str(Path(dot).absolute()), *flags, "graph.dot"])
    if not commands:
        raise LayoutError("Graphviz is missing. Install it, so that `dot` is on PATH")
    failures = []
    for command in commands:
        try:
            return _run(command, source, formats, timeout, meanwhile)
        except LayoutTimeoutError:
            raise
        except LayoutError as error:
            failures.append(error)
    raise failures[0]


def _run(
    command: list[str],
    source: str,
    formats: Sequence[str],
    timeout: float,
    meanwhile: Meanwhile | None,
) -> dict[str, bytes]:
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "graph.dot").write_bytes(source.encode())
            status, said = _wait_for(command, folder, timeout, meanwhile)
            # A failed run may still leave a picture, with parts missing.
            if status:
                last_words = said.decode(errors="replace").strip().splitlines()[-2:]
                reason = " ".join(last_words)[:300] or f"exit status {status}"
                raise LayoutError(f"Graphviz failed: {reason}")
            return {name: Path(folder, f"graph.{name}").read_bytes() for name in formats}
    except subprocess.TimeoutExpired:
        raise LayoutTimeoutError(f"Graphviz took longer than {timeout:g} s") from None
    except OSError as error:
        raise LayoutError(f"Graphviz could not be run: {error.strerror}") from error


def _wait_for(
    command: list[str], folder: str, timeout: float, meanwhile: Meanwhile | None
) -> tuple[int, bytes]:
    """Its exit status, and what it wrote to standard error."""
    nothing = subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=folder, stdin=nothing, stdout=nothing, stderr=subprocess.PIPE
    ) as graphviz:
        try:
            with not_outliving_us(graphviz.pid, folder):
                if meanwhile:
                    meanwhile.attempt()
                _, said = graphviz.communicate(timeout=timeout)
        finally:
            graphviz.kill()
    return graphviz.returncode, said


def svg_size(svg: bytes) -> tuple[float, float]:
    """Width and height in points."""
    found = re.search(rb'<svg width="([\d.]+)pt" height="([\d.]+)pt"', svg)
    if not found:
        raise LayoutError("Graphviz wrote something that is not an SVG")
    return float(found[1]), float(found[2])
