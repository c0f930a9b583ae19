"""Where an op came from: its module calls and its line of source."""

import re
from collections.abc import Iterable
from functools import lru_cache

from torchgraphviz.ir.op import ModuleCall, Source

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9})[^\n]*\n?(?!\s*File ")([^\n]*)')
_LIBRARY_FILE = re.compile(
    r"^<eval_with_key>|-packages/(torch|torchao|executorch/exir)/|/torch/(nn|fx|export|_\w+)/"
)
_FORWARDING = "(*args, **kwargs)"
_TRACING_WRAPPER = re.compile(
    r"^torch\.(export|fx|_)|^torchao.*\.WrapperModule$|_empty_nn_module_stack"
)


def module_calls(stack: Iterable[tuple[str, str, str]]) -> tuple[ModuleCall, ...]:
    """From the key, path and class of each `nn_module_stack` entry. The root has an empty path."""
    calls = []
    for key, path, class_name in stack:
        if not _TRACING_WRAPPER.search(class_name):
            repeat = re.search(r"@(\d{1,9})$", key)
            call = int(repeat[1]) if repeat else 0
            calls.append(ModuleCall(_plain_path(path), class_name.rpartition(".")[2], call))
    return tuple(calls)


@lru_cache(maxsize=4096)
def source_line(stack_trace: str | None) -> Source | None:
    """The innermost frame that is the model's own code, and not a decorator passing a call on."""
    for file, line, code in reversed(_FRAME.findall(stack_trace or "")):
        path = file.replace("\\", "/")
        if not _LIBRARY_FILE.search(path) and _FORWARDING not in code:
            return Source(path.rpartition("/")[2], int(line), code.strip())
    return None


def _plain_path(path: str) -> str:
    """Undo Dynamo's spelling, and the slice that iterating over `layers[:n]` leaves."""
    path = re.sub(r"^L\['self'\]\.?", "", path)
    return re.sub(r"\.slice\(None, \w+, None\)(\._modules)?", "", path)
