"""The folder of a recording, which may hold the user's own files too.

A recording is made in a draft folder, and takes the earlier one's place only once it is whole. A
file is replaced or removed only if it is still as we wrote it, which a list of checksums tells.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import msgspec

from torchgraphviz.errors import WriteError

REPORTS = ("lowering.md", "lowering.xlsx")
_DRAFT = ".torchgraphviz-recording"
_LOCK = "lock"
_CHECKSUMS = ".torchgraphviz-checksums"


@contextlib.contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to record into. It raises if the recording could not be put in place."""
    draft = folder / _DRAFT
    lock = filelock.FileLock(draft / _LOCK, timeout=0)
    try:
        if draft.is_symlink():
            raise OSError(0, f"{_DRAFT} in it is a link")
        draft.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise WriteError(
            f"Another recording is being made in {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise WriteError(
            f"Cannot write in {folder}: {error.strerror}. Choose a folder that is writable."
        ) from error
    try:
        if foreign := _in_the_way(REPORTS, folder):
            raise WriteError(
                f"{folder / foreign[0]} is not as record wrote it, and would be overwritten. "
                "Move it away, or choose another folder."
            )
        for left_by_a_crash in _files_of(draft):
            left_by_a_crash.unlink()
        yield draft
    finally:
        lock.release()
        shutil.rmtree(draft, ignore_errors=True)


def has_stages(folder: Path) -> bool:
    return bool(_our_files(folder) - set(REPORTS))


def put_in_place(draft: Path, folder: Path) -> Path:
    """Returns where the recording is: in a new folder inside, if other files are in its way."""
    checksums = {path.name: _checksum(path) for path in _files_of(draft)}
    (draft / _CHECKSUMS).write_text(json.dumps(checksums, indent=0), "ascii")
    if _in_the_way(checksums, folder):
        folder = Path(tempfile.mkdtemp(prefix="recording-", dir=folder))
    outdated = _our_files(folder) - set(checksums)
    for name in (*checksums, _CHECKSUMS):
        os.replace(draft / name, folder / name)
    for name in outdated:
        (folder / name).unlink()
    return folder


def _files_of(draft: Path) -> list[Path]:
    return [path for path in sorted(draft.iterdir()) if path.name != _LOCK and path.is_file()]


def _in_the_way(names: Iterable[str], folder: Path) -> list[str]:
    written = _our_files(folder)
    return [name for name in names if os.path.lexists(folder / name) and name not in written]


def _our_files(folder: Path) -> set[str]:
    try:
        checksums = msgspec.json.decode((folder / _CHECKSUMS).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        # Without the list, no file is known to be ours.
        return set()
    listed = (path for path in folder.iterdir() if path.name in checksums)
    files = (path for path in listed if path.is_file() and not path.is_symlink())
    return {path.name for path in files if _checksum(path) == checksums[path.name]}


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:  # A saved program may be too large to hold.
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:32]
