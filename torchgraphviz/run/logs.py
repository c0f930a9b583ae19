"""What ExecuTorch's runtime and its compilers print, which often alone holds a failure's cause.

Their native code writes straight to the standard error of the process.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

STANDARD_ERROR = 2
_LOGGED = re.compile(
    r"(?:\b\w+\.(?:cpp|cc|c|h|mm|m):\d+\]|\[ERROR\] \[Qnn ExecuTorch\]:) +(?:<E> +)?"
    # QNN lists an op's dtypes on lines of their own.
    r"(.+(?:\s+(?:in|out)\[\d+\]:\w+)*)"
)
_HARMLESS = re.compile("cpuinfo|verification requested but not available|GraphHtpSettings option")
_SAYS_NOTHING = re.compile(
    r"Op specific validation failed|validateNativeOps|validateOpConfig failed|"
    r"Failed to validate op|Supported I/O datatype sets|Please refer to"
)
"""QNN follows each refusal with these lines, which are the same whatever its cause."""
_FOLDERS = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[\\/](?! )(?:[^\\/:'"]+[\\/])+""")
_MOST_LINES, LONGEST_LINE = 4, 300


def without_folders(text: str) -> str:
    """Absolute paths become file names, since reports get published."""
    return _FOLDERS.sub("", text)


def lines_of(log: bytes) -> list[str]:
    lines = log.decode(errors="replace").strip().splitlines()
    return [line for line in lines if not _HARMLESS.search(line)]


def complaints(log: bytes) -> list[str]:
    """The first few messages that give a cause, each once."""
    messages = _LOGGED.findall("\n".join(lines_of(log)))
    telling = (tidied(message) for message in messages if not _SAYS_NOTHING.search(message))
    return [text[:LONGEST_LINE] for text in dict.fromkeys(telling)][:_MOST_LINES]


def tidied(message: str) -> str:
    """On one line, and with no full stop."""
    return without_folders(" ".join(message.split())).rstrip(".")


@contextlib.contextmanager
def overheard() -> Iterator[list[str]]:
    """Afterwards the list holds the complaints that were printed. All output still gets through."""
    heard: list[str] = []
    if sys.__stderr__ is None:  # The process has no standard error, as under pythonw.
        yield heard
        return
    with open(os.dup(STANDARD_ERROR), "wb") as original, tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), STANDARD_ERROR)
        try:
            yield heard
        finally:
            os.dup2(original.fileno(), STANDARD_ERROR)
            log.seek(0)
            printed = log.read()
            heard += complaints(printed)
            original.write(printed)
