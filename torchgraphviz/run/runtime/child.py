"""The process in which a .pte runs on ExecuTorch's runtime, since a broken file can crash that.

It is started as a script. Each request on its standard input is a pickled method name of `Session`
with its arguments, and gets a pickled pair in reply: whether it worked, and its result or error.
"""

import contextlib
import importlib
import inspect
import os
import pickle
import select
import sys
import time
from typing import IO, Any

_OPTIONAL_KERNELS = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}
_IDLE_SECONDS = 60


class Sender(pickle.Pickler):
    """Sends a tensor's memory as it is. torch's own way takes ten times as long."""

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor:
            return None
        if not value.is_cpu or value.is_quantized or value.layout != torch.strided:
            return None
        import numpy as np

        plain = value.resolve_conj().resolve_neg()
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(plain.untyped_storage())
        place = plain.storage_offset(), plain.shape, plain.stride()
        return np.from_dlpack(memory), plain.dtype, *place


class Receiver(pickle.Unpickler):
    def persistent_load(self, sent: tuple[Any, ...]) -> Any:
        import torch

        memory, dtype, *place = sent
        storage = torch.tensor(memory, device="cpu").untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


class Session:
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._program: Any = None
        self._method: Any = None

    def begin(self, namespaces: list[str]) -> tuple[list[str], list[str], list[str]]:
        """Returns the runtime's backends, its kernels, and the options of loading."""
        for namespace in _OPTIONAL_KERNELS.keys() & namespaces:
            with contextlib.suppress(Exception):  # Its kernels are then reported as missing.
                importlib.import_module(_OPTIONAL_KERNELS[namespace])
        return (
            list(self._runtime.backend_registry.registered_backend_names),
            list(self._runtime.operator_registry.operator_names),
            list(inspect.signature(self._runtime.load_program).parameters),
        )

    def load(self, path: str, method: str, options: dict[str, Any]) -> None:
        """Each method gets a program of its own, as those of one would share their memory."""
        self._method = self._program = None
        # The method does not keep the program alive, and gives wrong results once that is freed.
        self._program = self._runtime.load_program(path, **options)
        self._method = self._program.load_method(method)

    def run(self, inputs: list[Any]) -> list[Any]:
        return list(self._method.execute(inputs))

    def time(self, inputs: list[Any]) -> float:
        """The seconds that one call takes.

        Taken here, it leaves out the way between the two processes.
        """
        started = time.perf_counter()
        self._method.execute(inputs)
        return time.perf_counter() - started

    def write_trace(self, events_path: str, values_path: str | None) -> None:
        """The runtime aborts if the method runs again after this, so it is unloaded."""
        self._program.write_etdump_result_to_file(events_path, values_path)
        self._method = self._program = None


def serve(session: Session, requests: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        name, *arguments = Receiver(requests).load()
        try:
            reply = True, None if name == "end" else getattr(session, name)(*arguments)
        except Exception as error:  # The runtime raises all kinds.
            reply = False, str(error)
        Sender(replies, pickle.HIGHEST_PROTOCOL).dump(reply)
        replies.flush()
        if name == "end":
            return


def main() -> None:
    # Our own modules must not shadow those that torch imports.
    sys.path = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    # Whatever a kernel prints goes to the log, and not among the replies.
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from executorch.runtime import Runtime

    session = Session(Runtime.get())
    if sys.platform != "linux":  # Only there is it safe to fork with torch loaded.
        serve(session, requests, replies)
        return
    # Importing takes seconds, so this process stays for the next session. Each session gets a
    # copy of it, since a broken file may damage memory without crashing.
    while select.select([requests], [], [], _IDLE_SECONDS)[0]:
        if not (worker := os.fork()):
            serve(session, requests, replies)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
            os._exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
