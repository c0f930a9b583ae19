"""Reads a zip file of exported programs: checks its layout and versions, and finds its programs.

There are three layouts: the `.pt2` archive of `torch.export.save`, the flat zip of ExecuTorch's
`exir.save`, and an ETRecord. Each holds a program as JSON, with its weights beside it.
"""

import json
import re
import warnings
from functools import partial
from typing import BinaryIO, NamedTuple

from torchgraphviz.errors import ReadError, TorchGraphvizWarning
from torchgraphviz.ir import Values
from torchgraphviz.readers.limits import DamageError, blaming, check_json_size, parsed_json
from torchgraphviz.readers.pt2 import schema
from torchgraphviz.readers.pt2.graph import ValuesOf, read_program
from torchgraphviz.readers.pt2.weights import CURE, MAX_EXPANSION, Weights, Zip
from torchgraphviz.readers.raw import RawGraph

ARCHIVE_VERSION = "0"
TORCH_SCHEMA, EXECUTORCH_SCHEMA = 8, 5

EXPORT_IT = "Export the model with torch.export.export and save it with torch.export.save."
_RESAVE = "Load it with the torch that wrote it, and export it again with torch 2.9 or later."
_UPGRADE = "Upgrade torchgraphviz, or pass the loaded ExportedProgram to it from Python."
_ALWAYS_INFLATED = 16 << 20
_FLAT_PROGRAM = "serialized_exported_program.json"
_RECORD_MARK = "ETRECORD_V0"
_RECORDED_PROGRAM = re.compile(r"(edge_dialect_exported_program(?:/(.+))?)_state_dict")
_LONGEST_LABEL = 64


class _Parsed(NamedTuple):
    text: bytes
    program: schema.Program
    version: str
    """The start of a sentence that names it."""


def read_archive(path: str, file: BinaryIO) -> dict[str, RawGraph]:
    """Each program of the archive, by the name of the method that it stands for."""
    archive = Zip(path, file)
    weights = Weights(archive)
    if _RECORD_MARK in archive.members:
        return _recorded_programs(archive, weights)
    if _FLAT_PROGRAM in archive.members:
        pickles = "serialized_state_dict.pt", "serialized_constants.pt"
        return {"forward": _flat_program(archive, weights, _FLAT_PROGRAM, *pickles)}
    root = _root(archive)
    names = _model_names(archive, root)
    return {
        "forward" if names == ["model"] else name: _packaged_program(archive, weights, root, name)
        for name in names
    }


def is_etrecord(path: str, file: BinaryIO) -> bool:
    return _RECORD_MARK in Zip(path, file).members


def weights_without_data(path: str) -> list[str]:
    """The fake or meta tensors of a `.pt2` archive, which `torch.export.load` turns into zeros."""
    with open(path, "rb") as file, blaming(path, CURE):
        archive = Zip(path, file)
        sizes = {name: info.file_size for name, info in archive.members.items()}
        return [
            key
            for index in archive.members
            if re.search(r"data/(weights|constants)/[^/]+_config\.json$", index)
            for key, (folder, entry) in _payloads(archive, index).items()
            if entry.tensor_meta and sizes.get(folder + entry.path_name) == 0
            if all(size.as_int for size in entry.tensor_meta.sizes)
        ]


def _root(archive: Zip) -> str:
    """The folder that all members are in, which torch names after the file."""
    markers = [name for name in archive.members if name.rpartition("/")[2] == "archive_format"]
    if markers and _label(archive, marker := min(markers, key=len)) == "pt2":
        return marker.removesuffix("archive_format")
    names = {name.rpartition("/")[2] for name in archive.members}
    if "constants.pkl" in names:
        cause = f"is a TorchScript module, not an exported program. {EXPORT_IT}"
    elif "data.pkl" in names:
        cause = f"is a checkpoint from torch.save, which holds no graph. {EXPORT_IT}"
    else:
        cause = "is a zip file but not a .pt2 archive. Pass the file that torch.export.save wrote."
    raise ReadError(f"{archive.path} {cause}")


def _model_names(archive: Zip, root: str) -> list[str]:
    path = archive.path
    pattern = re.compile(re.escape(root) + r"models/(.+)\.json")
    names = sorted(found[1] for found in map(pattern.fullmatch, archive.members) if found)
    if not names and any("data/aotinductor/" in name for name in archive.members):
        raise ReadError(f"{path} is an AOTInductor package, which holds no graph. {EXPORT_IT}")
    version, order = (_label(archive, root + name) for name in ("archive_version", "byteorder"))
    if version != ARCHIVE_VERSION:
        raise ReadError(
            f"{path} has archive version {version!r}, and we read {ARCHIVE_VERSION!r}. {_UPGRADE}"
        )
    if order not in ("", "little"):
        raise ReadError(f"{path} has byte order {order!r}. Save it on a little-endian machine.")
    if not names:
        raise ReadError(f"{path} holds no graph. {EXPORT_IT}")
    return names


def _packaged_program(archive: Zip, weights: Weights, root: str, name: str) -> RawGraph:
    text = _json_bytes(archive, f"{root}models/{name}.json")
    parsed = _parsed(archive, text, (TORCH_SCHEMA,))
    pickles = [f"{root}data/{kind}/{name}.pt" for kind in ("weights", "constants")]
    if pickles[0] in archive.members:  # as torch 2.8 wrote them
        values_of = _unpickled(weights, *map(archive.read, pickles))
        return _program(archive, weights, parsed, values_of)
    payloads: dict[str, tuple[str, schema.Payload]] = {}
    for kind in ("constants", "weights"):
        index = f"{root}data/{kind}/{name}_{kind}_config.json"
        if index not in archive.members:
            raise ReadError(f"{parsed.version}, with no index of its {kind}. {_RESAVE}")
        payloads |= _payloads(archive, index)

    def indexed_values(key: str) -> Values | None:
        if key not in payloads:
            raise DamageError(f"its index of weights lacks {key[:80]!r}")
        return weights.values(key, *payloads[key])

    return _program(archive, weights, parsed, indexed_values)


def _payloads(archive: Zip, index: str) -> dict[str, tuple[str, schema.Payload]]:
    """The folder and the entry of each tensor that an index lists."""
    entries = schema.decoded(_json_bytes(archive, index), schema.PayloadIndex).config
    return {key: (index.rpartition("/")[0] + "/", entry) for key, entry in entries.items()}


def _recorded_programs(archive: Zip, weights: Weights) -> dict[str, RawGraph]:
    """An ETRecord's edge programs, whose debug handles are those of its `.pte`."""
    matches = filter(None, map(_RECORDED_PROGRAM.fullmatch, archive.members))
    members = {found[2] or "forward": found[1] for found in matches}
    if not members:
        raise DamageError("it is an ETRecord without an edge program")
    return {
        method: _flat_program(archive, weights, name, f"{name}_state_dict", f"{name}_constants")
        for method, name in sorted(members.items())
    }


def _flat_program(archive: Zip, weights: Weights, member: str, *pickles: str) -> RawGraph:
    text = _strict(_json_bytes(archive, member), f"{member} in {archive.path}")
    parsed = _parsed(archive, text, (EXECUTORCH_SCHEMA, TORCH_SCHEMA))
    values_of = _unpickled(weights, *map(archive.read, pickles))
    return _program(archive, weights, parsed, values_of)


def _strict(text: bytes | str, what: str) -> bytes:
    """ExecuTorch writes a bare `Infinity`, which JSON lacks. torch writes it as text."""
    return json.dumps(parsed_json(text, what, CURE, parse_constant=str)).encode()


def _unpickled(weights: Weights, state_dict: bytes, constants: bytes) -> ValuesOf:
    in_state, in_constants = map(weights.pickled_together, (state_dict, constants))
    return lambda key: in_state(key) or in_constants(key)


def _parsed(archive: Zip, text: bytes, majors: tuple[int, ...]) -> _Parsed:
    try:
        program = schema.decoded(text, schema.SavedProgram)
    except DamageError:
        # It is no damage if the program is of another version.
        _checked_version(archive, schema.decoded(text, schema.Header), majors)
        raise
    return _Parsed(text, program, _checked_version(archive, program, majors))


def _checked_version(
    archive: Zip, header: schema.Header | schema.SavedProgram, majors: tuple[int, ...]
) -> str:
    """The start of a sentence that names the program's version, provided that we read it."""
    stated = header.schema_version
    major, minor = (stated, 0) if isinstance(stated, int) else (stated.major, stated.minor)
    writer = f", from torch {header.torch_version}" if header.torch_version else ""
    version = f"{archive.path} has schema version {major}.{minor}{writer}"
    if major not in majors:
        cure = _UPGRADE if major > TORCH_SCHEMA else _RESAVE
        raise ReadError(f"{version}, and we read version {' or '.join(map(str, majors))}. {cure}")
    return version


def _program(archive: Zip, weights: Weights, parsed: _Parsed, values_of: ValuesOf) -> RawGraph:
    text, program, version = parsed
    if _may_have_lost_scales(program):
        warnings.warn(
            f"{archive.path} is an ExecuTorch edge program with no quantized activations. If a "
            "backend had moved their scales into node.meta, as Qualcomm's and Arm's do, saving "
            "lost them: draw the live program, or save it before lowering.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
    try:
        return read_program(program, values_of, partial(_delegate, archive, weights, 1))
    except schema.UnknownSchemaError as error:
        kinds = {kind.decode() for kind in re.findall(rb'"(as_\w{1,40})":', text)}
        novel = sorted(kinds - {"as_expr", *schema.Argument.__annotations__})
        what = f"{error} ({novel[0]})" if novel else error
        raise ReadError(f"{version}, and uses {what}, which we do not know. {_UPGRADE}") from None


def _delegate(archive: Zip, weights: Weights, depth: int, text: str) -> RawGraph:
    lowered = schema.decoded(_strict(text, f"A delegate in {archive.path}"), schema.LoweredModule)
    values_of = _unpickled(weights, lowered.original_state_dict, lowered.original_constants)
    open_inner = partial(_delegate, archive, weights, depth + 1)
    raw = read_program(lowered.original_module, values_of, open_inner, depth)
    # Most programs have no delegate, and need not wait for this import.
    from torchgraphviz.readers.pte import as_delegate

    return as_delegate(raw, lowered.backend_id, lowered.processed_bytes)


def _may_have_lost_scales(program: schema.Program) -> bool:
    targets = {node.target for node in program.graph_module.graph.nodes}
    edge = " ".join(target for target in targets if target.startswith("executorch."))
    return ".dequantize_" in edge and ".quantize_" not in edge


def _label(archive: Zip, name: str) -> str:
    if name not in archive.members or archive.members[name].file_size > _LONGEST_LABEL:
        return ""
    return archive.read(name).decode(errors="replace").strip()


def _json_bytes(archive: Zip, name: str) -> bytes:
    info = archive.member(name)
    what = f"{name} in {archive.path}"
    check_json_size(info.file_size, what)
    if info.file_size > max(_ALWAYS_INFLATED, MAX_EXPANSION * info.compress_size):
        raise ReadError(
            f"{what} expands to over {MAX_EXPANSION} times its size, which is the limit. "
            "Use the uncompressed archive that torch.export.save writes."
        )
    return archive.read(name)
