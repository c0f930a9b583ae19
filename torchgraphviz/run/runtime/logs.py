"""What ExecuTorch's runtime and its compilers print, which often alone holds a failure's cause.

Their native code writes straight to the standard error of the process.
"""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

from torchgraphviz.cleanup import LAST_WORDS, temporary_folder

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
_URL_OR_ROOT = re.compile(r"https?://\S+|(?<![\w.])(?P<root>(?:~|[A-Za-z]:)?[\\/]+)")
_FOLDER = re.compile(r'[^\\/:"]+[\\/]+')
_MOST_LINES, LONGEST_LINE = 4, 300
_LISTENING = threading.RLock()


def without_folders(text: str) -> str:
    """Absolute paths become file names, since reports get published."""
    position = 0
    while found := _URL_OR_ROOT.search(text, position):
        start, position = found.span()
        if found["root"] and (end := _end_of_folders(text, start, position)) > position:
            text = text[:start] + text[end:]
            position = start
    return text


def _end_of_folders(text: str, start: int, end: int) -> int:
    while folder := _FOLDER.match(text, end):
        # Only the disk can tell a folder with a space in its name from the words after a path.
        if " " in folder[0] and not os.path.isdir(os.path.expanduser(text[start : folder.end()])):
            break
        end = folder.end()
    return end


def lines_of(log: bytes) -> list[str]:
    lines = log.decode(errors="replace").strip().splitlines()
    return [line for line in lines if not _HARMLESS.search(line)]


def complaints(log: bytes) -> list[str]:
    """The first few messages that give a cause, each once."""
    messages = _LOGGED.findall("\n".join(lines_of(log)))
    telling = (tidied(message) for message in messages if not _SAYS_NOTHING.search(message))
    return [text[:LONGEST_LINE] for text in dict.fromkeys(telling)][:_MOST_LINES]


def tidied(message: str) -> str:
    """The message on one line, and with no full stop."""
    return without_folders(" ".join(message.split())).rstrip(".")


@contextlib.contextmanager
def overheard() -> Iterator[list[str]]:
    """Afterwards the list holds the complaints that were printed. All output still gets through."""
    heard: list[str] = []
    if sys.__stderr__ is None:  # The process has no standard error, as under pythonw.
        yield heard
        return
    with (
        _LISTENING,  # Threads share one standard error.
        open(os.dup(STANDARD_ERROR), "wb") as original,
        temporary_folder() as folder,
        open(folder / LAST_WORDS, "w+b") as log,
    ):
        os.dup2(log.fileno(), STANDARD_ERROR)
        try:
            yield heard
        finally:
            os.dup2(original.fileno(), STANDARD_ERROR)
            log.seek(0)
            printed = log.read()
            heard += complaints(printed)
            original.write(printed)
