"""Runs a .pte on ExecuTorch's runtime, in another process, and says whose fault a failure is.

    with Runtime(graph, timeout) as runtime:
        runtime.load("forward")
        outputs = runtime.run(inputs)

This module does not import torch, since loading needs none here.
"""

import atexit
import contextlib
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchgraphviz.cleanup import not_outliving_us, temporary_folder
from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.errors import ReadError, TorchGraphvizError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import bytes_text, listed
from torchgraphviz.readers.pte.etdump import Trace, read_traces
from torchgraphviz.run.runtime.child import Receiver, Sender
from torchgraphviz.run.runtime.logs import LONGEST_LINE, complaints, lines_of, tidied

_NO_LIBRARY = re.compile(r"cannot open|dlopen|shared object|library", re.IGNORECASE)
"""The runtime lists a backend such as QNN whether or not the library that it calls is there."""
_BUILT_IN = ("aten", "dim_order_ops", "memory", "higher_order", "loop", "executorch_prim")
_LONGEST_LOG = 1 << 16
_KILLED = 9
_SIGNALLED = 128
"""As a shell does, the child adds this to the number of the signal that ended its worker."""


class FileFailure(Exception):
    """The file does not load or run. `cause` is the runtime's own part of the sentence."""

    def __init__(self, sentence: str, cause: str) -> None:
        super().__init__(sentence)
        self.cause = cause


class CannotRun(Exception):
    """Nothing is known against the file. The argument is the cause, and any cure."""


class NotAvailable(CannotRun):
    """This computer's runtime lacks something that the file needs."""


class _Child:
    def __init__(self) -> None:
        self.owner = os.getpid(), sys.executable
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # It stays in our folder, since an empty entry of PYTHONPATH imports from the current one.
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).resolve().with_name("child.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            # Without this, importing ExecuTorch may download Qualcomm's SDK.
            env={"QNN_SDK_ROOT": "", **os.environ},
            start_new_session=True,
        )
        self._watched = contextlib.ExitStack()
        self._watched.enter_context(not_outliving_us(-self.process.pid))

    def ask(self, request: tuple[Any, ...]) -> tuple[bool, Any] | None:
        """None if the process has ended."""
        assert self.process.stdin and self.process.stdout
        # The child writes where our own handle on the file points.
        self.log.seek(0)
        self.log.truncate()
        try:
            Sender(self.process.stdin, pickle.HIGHEST_PROTOCOL).dump(request)
            self.process.stdin.flush()
            reply: tuple[bool, Any] = Receiver(self.process.stdout).load()
        except (OSError, EOFError, pickle.UnpicklingError):
            self.process.wait()
            return None
        return reply

    def complaint(self) -> str:
        """An exception gives only a number. The runtime's first complaint gives the cause."""
        self.log.seek(0)
        log = self.log.read(_LONGEST_LOG)
        return tidied(next(iter(complaints(log) or lines_of(log)[-1:]), ""))[:LONGEST_LINE]

    def kill(self) -> None:
        if self.process.poll() is None and sys.platform != "win32":
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._watched, self.process, self.log:
            pass


_idle: list[_Child] = []
"""Children that have done a session well. Each ends by itself after a minute."""


@atexit.register
def _close_idle_children() -> None:
    for child in _idle:
        if child.owner[0] == os.getpid():
            child.close()


def _idle_child() -> _Child | None:
    for child in list(_idle):
        if child.owner == (os.getpid(), sys.executable):
            with contextlib.suppress(ValueError):  # Another thread has taken it.
                _idle.remove(child)
                return child
    return None


def is_installed() -> bool:
    return importlib.util.find_spec("executorch") is not None


def start_early() -> None:
    """Lets a child import while the caller imports or lowers."""
    if is_installed():
        with contextlib.suppress(OSError):  # `Runtime` tries again, and reports it.
            _idle.append(_idle_child() or _Child())


class Runtime:
    """`graph` is the file's. `timeout` is for all the waiting together, in seconds."""

    def __init__(self, graph: Graph, timeout: float) -> None:
        self._graph = graph
        self._path = graph.files[0]
        self._data_paths = graph.files[1:]
        self._timeout = self._seconds_left = timeout
        self._child: _Child | None = None
        self._abilities: tuple[list[str], list[str], list[str]] | None = None

    def __enter__(self) -> "Runtime":
        """The child starts at once, so that it imports while the caller does other work."""
        if is_installed():
            with contextlib.suppress(OSError):  # `_begin` tries again, and reports it.
                self._child = _idle_child() or _Child()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        is_reusable = error_type is None and sys.platform == "linux"
        if is_reusable and (self._abilities is None or child.ask(("end",))):
            _idle.append(child)
        else:
            child.close()

    def load(self, method: str, trace_bytes: int | None = None) -> None:
        """State starts afresh. With `trace_bytes`, even 0, every instruction is traced."""
        backends, kernels, known_options = self._begin()
        options: dict[str, Any] = {}
        if trace_bytes is not None:
            options |= {"enable_etdump": True, "debug_buffer_size": trace_bytes}
        if self._data_paths:
            options["data_path"] = self._data_paths[0]
        # The runtime takes one data file, or none in its older versions.
        most_data_files = 1 if "data_path" in known_options else 0
        if len(self._data_paths) > most_data_files:
            raise NotAvailable("ExecuTorch's Python runtime cannot take that many .ptd files")
        try:
            self._ask("load", self._path, method, options)
        except FileFailure as failure:
            if _NO_LIBRARY.search(str(failure)):
                backends = [name for name in backends if name == XNNPACK.name]
            if lack := _lack(self._graph, method, backends, kernels):
                raise NotAvailable(lack) from None
            raise

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        outputs: list[Any] = self._ask("run", list(inputs))
        return outputs

    def seconds_for(self, inputs: Sequence[Any]) -> float:
        return float(self._ask("time", list(inputs)))

    def write_times(self, path: str) -> None:
        """Writes the times as an ETDump. The method must then be loaded again."""
        with contextlib.suppress(FileFailure):
            self._ask("write_trace", path, None)
        if not os.path.exists(path):
            raise CannotRun(
                "this build of ExecuTorch's runtime cannot time its ops. Upgrade ExecuTorch, or "
                "give an ETDump from a device"
            )

    @contextlib.contextmanager
    def traces(self, trace_bytes: int) -> Iterator[list[Trace]]:
        """One for each run since loading, or none. The method must then be loaded again."""
        with temporary_folder() as folder:
            paths = os.path.join(folder, "events"), os.path.join(folder, "values")
            traces: list[Trace] = []
            try:
                self._ask("write_trace", *paths)
                traces = read_traces(*paths)
            except (FileFailure, ReadError, OSError):
                # Unless the disk is full, this runtime has no tracer, or none for such a dtype.
                _require_space(trace_bytes)
            yield traces

    def _begin(self) -> tuple[list[str], list[str], list[str]]:
        if not is_installed():
            raise NotAvailable("ExecuTorch is not installed")
        namespaces = sorted({op.target.partition(".")[0] for op in self._graph.ops})
        # An idle child may have ended just now, so a new one gets a second try.
        for is_last_try in (False, True):
            try:
                if self._abilities is None:
                    self._child = self._child or _Child()
                    self._abilities = self._ask("begin", namespaces)
            except (FileFailure, OSError) as error:
                if is_last_try:
                    cause = error.cause if isinstance(error, FileFailure) else error
                    raise CannotRun(f"ExecuTorch's runtime did not start ({cause})") from None
        assert self._abilities is not None
        return self._abilities

    def _ask(self, *request: Any) -> Any:
        child = self._child
        started = time.monotonic()
        assert child is not None
        timer = threading.Timer(max(self._seconds_left, 0), child.kill)
        timer.start()
        try:
            reply = child.ask(request)
        finally:
            timer.cancel()
        self._seconds_left -= time.monotonic() - started
        if reply and reply[0]:
            return reply[1]
        cause = child.complaint() or (reply[1].strip().rstrip(".") if reply else "")
        if reply is None:
            self._child = self._abilities = None
            child.close()
            status = child.process.returncode
            number = -status if status < 0 else status - _SIGNALLED
            if self._seconds_left <= 0:
                raise CannotRun(
                    f"the runtime did not finish in {self._timeout:g} s. If it is only slow, "
                    "raise timeout"
                )
            if number == _KILLED:
                raise CannotRun("the runtime was killed, as happens when memory runs out")
            if number > 0:
                # Windows has no signals, and gives a code such as 0xC0000005.
                is_signal = number in signal.valid_signals()
                how = signal.strsignal(number) if is_signal else f"exit status 0x{status:X}"
                cause = "; ".join(filter(None, [f"it crashed ({how})", cause]))
        _require_space(_LONGEST_LOG)  # The runtime aborts if it cannot write its log.
        verb = "load" if request[0] == "load" else "run"
        raise FileFailure(f"ExecuTorch's runtime cannot {verb} the file: {cause}.", cause)


def _lack(graph: Graph, method: str, backends: Sequence[str], kernels: Sequence[str]) -> str:
    """What the method needs that this computer does not have, if anything."""
    needed = {scope.backend for scope in graph.scopes if scope.backend and scope.method == method}
    if others := sorted(needed - set(backends)):
        return f"{listed(others)} cannot run on this computer"
    known = {name.replace("::", ".").removesuffix(".default") for name in kernels}
    missing = {
        op.target
        for op in graph.ops
        if graph.method_of(op) == method and not graph.scope[op.scope].backend
        if not op.target.startswith(_BUILT_IN)
        if op.target.removesuffix(".default") not in known
    }
    return f"this computer has no kernel for {listed(sorted(missing), 3)}" if missing else ""


def _require_space(length: int) -> None:
    try:
        with tempfile.TemporaryFile() as file:
            for start in range(0, length, _LONGEST_LOG):
                file.write(bytes(min(_LONGEST_LOG, length - start)))
    except OSError as error:
        raise TorchGraphvizError(
            f"The runtime needs {bytes_text(length)} in the temporary folder: {error.strerror}. "
            "Free some space there, or set TMPDIR to another."
        ) from None
