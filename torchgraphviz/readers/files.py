"""Says what a file is by what it holds, and picks its reader."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.limits import MAX_JSON_BYTES, blaming, check_json_size
from torchgraphviz.readers.pt2 import EXPORT_IT, read_archive
from torchgraphviz.readers.pt2.weights import CURE

ONLY_FOR_PTE = "Only a .pte keeps its weights in other files. Leave out weights, or pass the .pte."
_ACCEPTED = "Pass a .pt2 archive from torch.export.save, a .pte, an ETRecord or a .json snapshot."
_EXECUTORCH = re.compile(rb"....([EF])T\d\d", re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")
_FOREIGN = {
    rb"\Z": "is empty. Save or download it again.",
    rb"(\xef\xbb\xbf)?version https://git-lfs": (
        "is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it."
    ),
    rb"\x80[\x02-\x05]": f"is a pickle or an old checkpoint, which holds no graph. {EXPORT_IT}",
    rb'.{4}\0{4}\{"': f"is a safetensors file, which holds no graph. {EXPORT_IT}",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": (
        f"is an ONNX model, which we do not read. Open it in Netron. Or: {EXPORT_IT}"
    ),
    rb"....BP\d\d": "is a bundled program, with test cases around its .pte. Pass that .pte.",
    rb".{8}ED00": (
        "is an ETDump, which holds the times of a run. Pass the .pte that ran, and give this file "
        "as --etdump, or to profile as etdump=."
    ),
    rb"GGUF|....TFL3": f"is a GGUF or TensorFlow Lite model, which we do not read. {_ACCEPTED}",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first.",
    rb"(?i)\s*<(!doctype html|html)": "is a web page, not the model. Download the raw file.",
}


def read_file(location: str | os.PathLike[str], weights: Sequence[str] = ()) -> Assembly | bytes:
    """A graph whose quantization is yet to be recognised, or the text of a snapshot."""
    path = os.fsdecode(location)
    if os.path.isdir(path):
        raise ReadError(f"{path} is a folder. {_ACCEPTED}")
    if "\0" in path:
        raise ReadError(f"{path!r} is not a valid path. {_ACCEPTED}")
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
            shipped = _EXECUTORCH.match(head)
            is_archive = head.startswith(b"PK")
            if weights and not (shipped and shipped[1] == b"E"):
                raise OptionError(ONLY_FOR_PTE)
            if (shipped or is_archive) and not file.seekable():
                raise ReadError(f"{path} is a pipe. Save the archive to a file first.")
            if shipped:
                from torchgraphviz.readers.pte import read_ptd, read_pte

                return read_pte(path, weights) if shipped[1] == b"E" else read_ptd(path)
            if is_archive:
                with blaming(path, CURE):
                    return assemble(read_archive(path, file))
            for pattern, cause in _FOREIGN.items():
                if re.match(pattern, head, re.DOTALL):
                    raise ReadError(f"{path} {cause}")
            if not _JSON.match(head):
                raise ReadError(f"{path} is not a file that we can read. {_ACCEPTED}")
            check_json_size(os.fstat(file.fileno()).st_size, path)
            data = head + file.read(MAX_JSON_BYTES)
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}. {_ACCEPTED}") from error
    check_json_size(len(data), path)  # a pipe has no size until it is read
    return data


def is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def listed_files(path: Path) -> Iterator[dict[str, Path]]:
    """The files of each line, by name or else as `arr_0`, `arr_1` and so on."""
    every_line = enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1)
    # Lines that start so name the outputs that Qualcomm's runner should save.
    lines = [(n, line) for n, line in every_line if line.strip()[:1] not in ("", "#", "%")]
    if not lines:
        raise ReadError(f"The list {path} is empty. Name the files of one batch on each line.")
    for number, line in lines:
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
