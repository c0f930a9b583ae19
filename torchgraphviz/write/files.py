"""Puts finished files in place, so that a failure never leaves half of one.

A file keeps its mode, and a symbolic link is followed. A hard link, a pipe or a device cannot be
replaced at once, so it gets a copy, which a failure can cut short.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeGuard

from torchgraphviz.errors import OptionError, WriteError


def output_paths(
    target: str | os.PathLike[str],
    formats: str | Iterable[str] | None,
    known: Collection[str],
    default: Iterable[str],
) -> dict[str, Path]:
    """A path for each format. A target that ends in a known format asks for that one alone."""
    if not isinstance(target, str | os.PathLike):
        raise OptionError(f"The output must be a path such as 'out/model', not {target!r}.")
    stem = Path(target)
    if os.fspath(target).endswith(("/", os.sep)) or stem.name in ("", ".."):
        stem /= "graph"
    if (suffix := stem.suffix[1:].lower()) in known:
        if formats is None:
            return {suffix: stem}
        stem = stem.with_suffix("")
    given = formats.split(",") if isinstance(formats, str) else formats
    names = [str(name).strip(" .").lower() for name in (default if given is None else given)]
    if unknown := [name for name in names if name not in known]:
        raise OptionError(f"Unknown format {unknown[0]!r}. Choose from {', '.join(known)}.")
    return {name: stem.with_name(f"{stem.name}.{name}") for name in names}


def refuse_overwriting(outputs: Iterable[object], inputs: Iterable[object]) -> None:
    """Raises if an output is one of the job's inputs, by any name. What is no path is ignored."""
    read = [path for path in inputs if _is_file(path)]
    for output in filter(_is_file, outputs):
        if any(os.path.samefile(output, path) for path in read):
            raise OptionError(
                f"{os.fsdecode(output)} is an input of this job, and would be overwritten. "
                "Choose another output path."
            )


def _is_file(path: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(path, str | os.PathLike) and os.path.isfile(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose contents become those of `path` if all goes well."""
    try:
        yield from _replacing(path)
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror or error}. Close it if it is open in Excel or "
            "a viewer, check that the folder is writable and has room, or choose another path."
        ) from error


def _replacing(path: Path) -> Iterator[Path]:
    is_file = os.path.isfile(path)
    is_special = os.path.exists(path) and not is_file and not os.path.isdir(path)
    real = Path(os.path.realpath(path))
    folder = Path(tempfile.gettempdir()) if is_special else real.parent
    folder.mkdir(parents=True, exist_ok=True)
    if is_file and not os.access(real, os.W_OK):
        raise PermissionError(0, "it is read-only")
    draft = folder / f".{secrets.token_hex(6)}.part{path.suffix}"
    try:
        if is_file:
            draft.touch()
            shutil.copymode(real, draft)
        yield draft
        # Renaming would put a plain file in place of a pipe or device, or part a file's links.
        if is_special or (is_file and real.stat().st_nlink > 1):
            with open(draft, "rb") as source, open(path, "wb") as target:
                shutil.copyfileobj(source, target)
        else:
            os.replace(draft, real)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
