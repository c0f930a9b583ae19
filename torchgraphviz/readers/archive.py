"""Reads a `.pt2` archive: checks its layout and versions, and finds its programs."""

import re
import warnings
from typing import Any, BinaryIO

from torchgraphviz.errors import ReadError, TorchGraphvizWarning
from torchgraphviz.readers.archive_graph import read_program
from torchgraphviz.readers.archive_schema import UnknownSchemaError
from torchgraphviz.readers.archive_weights import Weights
from torchgraphviz.readers.archive_zip import CURE, MAX_EXPANSION, Zip
from torchgraphviz.readers.limits import check_json_size, parsed_json
from torchgraphviz.readers.raw import RawGraph

ARCHIVE_VERSION = "0"
SCHEMA_MAJOR = 8

EXPORT_IT = "Export the model with torch.export.export and save it with torch.export.save."
_RESAVE = "Load it with the torch that wrote it, and export it again with torch 2.13 or later."
_UPGRADE = "Upgrade torchgraphviz, or pass the loaded ExportedProgram to it from Python."
_ALWAYS_INFLATED = 16 << 20


def read_archive(path: str, file: BinaryIO) -> dict[str, RawGraph]:
    """Each program of the archive, by the name of the method that it stands for."""
    archive = Zip(path, file)
    root = _root(archive)
    version, order = (_label(archive, root + name) for name in ("archive_version", "byteorder"))
    if version != ARCHIVE_VERSION:
        raise ReadError(
            f"{path} has archive version {version!r}, and we read {ARCHIVE_VERSION!r}. {_UPGRADE}"
        )
    if order not in ("", "little"):
        raise ReadError(f"{path} has byte order {order!r}. Save it on a little-endian machine.")
    pattern = re.compile(re.escape(root) + r"models/(.+)\.json")
    names = sorted(found[1] for found in map(pattern.fullmatch, archive.members) if found)
    if not names:
        raise ReadError(f"{path} holds no graph, as with an AOTInductor package. {EXPORT_IT}")
    weights = Weights(archive)
    return {
        "forward" if names == ["model"] else name: _program(archive, root, name, weights)
        for name in names
    }


def _root(archive: Zip) -> str:
    """The folder that all members are in, which torch names after the file."""
    markers = [name for name in archive.members if name.rpartition("/")[2] == "archive_format"]
    if markers and _label(archive, marker := min(markers, key=len)) == "pt2":
        return marker.removesuffix("archive_format")
    names = {name.rpartition("/")[2] for name in archive.members}
    if "serialized_exported_program.json" in names:
        version = _label(archive, "version") or "unknown"
        cause = f"has the layout of torch 2.7 or older (version {version!r}). {_RESAVE}"
    elif "constants.pkl" in names:
        cause = f"is a TorchScript module, not an exported program. {EXPORT_IT}"
    elif "data.pkl" in names:
        cause = f"is a checkpoint from torch.save, which holds no graph. {EXPORT_IT}"
    else:
        cause = "is a zip file but not a .pt2 archive. Pass the file that torch.export.save wrote."
    raise ReadError(f"{archive.path} {cause}")


def _program(archive: Zip, root: str, name: str, weights: Weights) -> RawGraph:
    program = _json(archive, f"{root}models/{name}.json")
    major, minor = (program["schema_version"][part] for part in ("major", "minor"))
    writer = program.get("torch_version", "unknown")
    version = f"{archive.path} has schema version {major}.{minor}, from torch {writer}"
    if major != SCHEMA_MAJOR:
        cure = _UPGRADE if major > SCHEMA_MAJOR else _RESAVE
        raise ReadError(f"{version}, and we read version {SCHEMA_MAJOR}. {cure}")
    payloads = {}
    for kind in ("constants", "weights"):
        folder = f"{root}data/{kind}/"
        index = f"{folder}{name}_{kind}_config.json"
        if index not in archive.members:
            raise ReadError(f"{version}, with no index of its {kind}. {_RESAVE}")
        for key, entry in _json(archive, index)["config"].items():
            payloads[key] = folder, entry
    if _may_have_lost_scales(program):
        warnings.warn(
            f"{archive.path} is an ExecuTorch edge program with no quantized activations. If a "
            "backend had moved their scales into node.meta, as Qualcomm's and Arm's do, saving "
            "lost them: draw the live program, or save it before lowering.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
    try:
        return read_program(program, lambda key: weights.values(key, *payloads[key]))
    except UnknownSchemaError as error:
        raise ReadError(f"{version}, and uses {error}, which we do not know. {_UPGRADE}") from None


def _may_have_lost_scales(program: Any) -> bool:
    targets = {node["target"] for node in program["graph_module"]["graph"]["nodes"]}
    edge = " ".join(target for target in targets if target.startswith("executorch."))
    return ".dequantize_" in edge and ".quantize_" not in edge


def _label(archive: Zip, name: str) -> str:
    if name not in archive.members or archive.members[name].file_size > 64:
        return ""
    return archive.read(name).decode(errors="replace").strip()


def _json(archive: Zip, name: str) -> Any:
    info, what = archive.members[name], f"{name} in {archive.path}"
    check_json_size(info.file_size, what)
    if info.file_size > max(_ALWAYS_INFLATED, MAX_EXPANSION * info.compress_size):
        raise ReadError(
            f"{what} expands to over {MAX_EXPANSION} times its size, which is the limit. "
            "Use the uncompressed archive that torch.export.save writes."
        )
    return parsed_json(archive.read(name), what, CURE)
