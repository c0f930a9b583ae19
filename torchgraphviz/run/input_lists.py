"""Qualcomm's input lists: a line for each batch, with `file` or `name:=file` for each tensor."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torchgraphviz.errors import ReadError


def is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def listed_files(path: Path) -> Iterator[dict[str, Path]]:
    """For each line, its files by name, or else as `arr_0`, `arr_1` and so on."""
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        # Lines that start so name the outputs that Qualcomm's runner should save.
        if not line.strip() or line.lstrip().startswith(("#", "%")):
            continue
        files = {}
        for place, entry in enumerate(line.split()):
            name, _, file = entry.rpartition(":=")
            if name in files:
                raise ReadError(f"Line {number} of {path} names {name!r} twice. Give it one file.")
            if not (path.parent / file).is_file():
                raise ReadError(
                    f"Line {number} of {path} names {file!r}, but there is no such file. Write "
                    "the list in UTF-8, with spaces between paths that start from its own folder."
                )
            files[name or f"arr_{place}"] = path.parent / file
        yield files


def with_listed_files(paths: Iterable[Path | None]) -> list[Path]:
    """All that a job will read, and so must not write over."""
    given = [path for path in paths if path and path.is_file()]
    lines = (files for path in filter(is_list, given) for files in listed_files(path))
    return given + [file for files in lines for file in files.values()]
