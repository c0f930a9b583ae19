"""Keeps our child processes and temporary folders from outliving us, however we end.

No `finally` runs when Python is ended by SIGTERM or SIGKILL, and a library must leave the caller's
signal handlers alone. So a shell waits on a pipe that only closes if we die, and then cleans up.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LAST_WORDS = "stderr.txt"
"""Should we die, a file of this name in the folder is printed, as it may hold the cause."""
_WAIT_AND_CLEAN_UP = f"""
read line
test -z "$1" || kill -s KILL -- "$1" 2>/dev/null
test -z "$2" && exit
test -f "$2/{LAST_WORDS}" && cat "$2/{LAST_WORDS}" >&2
rm -rf "$2"
"""


@contextlib.contextmanager
def not_outliving_us(process: int | None = None, folder: str = "") -> Iterator[None]:
    """Should we die meanwhile, ends the process and removes the folder.

    A negative number stands for a whole group of processes, as it does for `kill`.
    """
    if sys.platform == "win32":
        yield
        return
    watcher = subprocess.Popen(
        ["/bin/sh", "-c", _WAIT_AND_CLEAN_UP, "torchgraphviz", str(process or ""), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={"PATH": "/usr/bin:/bin"},
        # A signal to our whole group, such as a terminal sends, must spare it.
        start_new_session=True,
    )
    with watcher:
        try:
            yield
        finally:
            watcher.kill()


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        not_outliving_us(folder=folder),
    ):
        yield Path(folder)
