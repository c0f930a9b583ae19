"""From what the user passed to live objects that can run."""

import contextlib
import importlib
import os
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO, Any

import torch

from torchgraphviz.errors import ReadError, UnsupportedProgramError
from torchgraphviz.ir.graph import Graph
from torchgraphviz.loading import read
from torchgraphviz.quant import recognition
from torchgraphviz.quant.facts import Fact
from torchgraphviz.readers.archive import weights_without_data
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.fx import read_exported
from torchgraphviz.readers.live import methods_of, read_live
from torchgraphviz.run.isolation import first_line

_CURE = "Pass the ExportedProgram, GraphModule, program manager or .pt2 file that it came from."
_LIBRARIES = {
    "quantized_decomposed": ("torch.ao.quantization.fx._decomposed", "executorch.exir"),
    "torchao": ("torchao",),
    "pt2e_quant": ("torchao.quantization.pt2e._affine_quantization",),
    "dim_order_ops": ("executorch.exir",),
    "executorch_prim": ("executorch.exir",),
    "llama": ("executorch.extension.llm.custom_ops.custom_ops",),
    "cortex_m": ("executorch.backends.cortex_m.ops.operators",),
    "cadence": ("executorch.backends.cadence.aot.ops_registrations",),
    "torchvision": ("torchvision",),
    "torchaudio": ("torchaudio",),
}
"""The modules that register the ops of each namespace, the quickest to import first."""


@dataclass(frozen=True)
class Opened:
    """`methods` holds an ExportedProgram or a GraphModule for each name."""

    methods: dict[str, Any]
    assembly: Assembly
    graph: Graph
    facts: tuple[Fact, ...]


def opened(program: object) -> Opened:
    if isinstance(program, Graph):
        raise UnsupportedProgramError(f"A Graph describes a program and cannot run. {_CURE}")
    if isinstance(program, str | os.PathLike):
        return _loaded(Path(program))
    methods = methods_of(program)
    # Unwrapping copies a bare graph, and the ids belong to the nodes of one copy.
    assembly = read_live(methods["forward"] if isinstance(program, torch.fx.Graph) else program)
    if isinstance(program, list | tuple):
        raise UnsupportedProgramError(f"QNN op wrappers run only in Qualcomm's SDK. {_CURE}")
    return _recognised(methods, assembly)


def _recognised(methods: dict[str, Any], assembly: Assembly) -> Opened:
    graph, facts = recognition(assembly.graph, assembly.annotations, assembly.spare_weights)
    return Opened(methods, assembly, graph, facts)


def without_data(name: str) -> UnsupportedProgramError:
    return UnsupportedProgramError(
        f"The program cannot run, because {name} has no data. Pass an ExportedProgram whose "
        "weights are neither meta nor fake tensors."
    )


def _loaded(path: Path) -> Opened:
    from torch.export.pt2_archive._package import load_pt2

    # Reading it without torch first turns away a damaged file before any of its code can run.
    stored = read(path)
    with path.open("rb") as file:
        if (start := file.read(8))[:2] != b"PK":
            what = "a snapshot, which has no weights"
            if start[4:6] == b"ET":
                what = "compiled for ExecuTorch's runtime, which only `verify` runs"
            raise UnsupportedProgramError(f"{path} is {what}. {_CURE}")
        # torch would load fake weights as zeros.
        if empty := weights_without_data(str(path)):
            raise without_data(next(iter(empty)))
        _import_libraries(path, {op.target for op in stored.ops})
        try:
            # `torch.export.load` would hide the cause of a failure, and all models but one.
            with _without_folders(file) as archive:
                programs = load_pt2(archive).exported_programs
        except Exception as error:  # unpickling can raise anything
            cause = first_line(error.__cause__ or error)
            raise ReadError(
                f"torch {torch.__version__} cannot load {path}: {cause}. Use the torch that saved "
                "it, or import the libraries that it needs and pass the file from Python."
            ) from error
    names = [scope.name for scope in stored.scopes if scope.kind == "method"]
    methods = {name: programs.get(name) or programs["model"] for name in names if len(names) > 1}
    methods = methods or dict(zip(names, programs.values(), strict=False))
    assembly = assemble({name: read_exported(each) for name, each in methods.items()})
    if [(op.id, op.kind) for op in assembly.graph.ops] != [(op.id, op.kind) for op in stored.ops]:
        raise ReadError(
            f"torch changed the graph of {path} on loading it, so its ids would mislead. "
            "Load it with torch.export.load and save it again."
        )
    return _recognised(methods, assembly)


@contextlib.contextmanager
def _without_folders(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """`zip -r` adds an entry for each folder, which torch takes for a model with no name."""
    with zipfile.ZipFile(file) as archive, contextlib.ExitStack() as scratch:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        if len(entries) < len(archive.infolist()):
            file = scratch.enter_context(tempfile.TemporaryFile())
            with zipfile.ZipFile(file, "w") as copy:
                for entry in entries:
                    copy.writestr(entry.filename, archive.read(entry))
        file.seek(0)
        yield file


def _import_libraries(path: Path, targets: set[str]) -> None:
    missing = []
    for target in sorted(targets):
        namespace = target.partition(".")[0]
        if namespace in ("operator", "math", "torch", "builtins", "loop", "higher_order"):
            continue
        libraries = _LIBRARIES.get(namespace, ())
        for library in libraries:
            if not _is_registered(target):
                with contextlib.suppress(ImportError, OSError):
                    importlib.import_module(library)
        if not _is_registered(target):
            package = f" (install {libraries[-1].partition('.')[0]})" if libraries else ""
            missing.append(target + package)
    if missing:
        raise ReadError(
            f"{path} uses ops that no loaded library defines: {', '.join(missing[:8])}. For ops "
            "of your own, import their module and pass the file from Python."
        )


def _is_registered(target: str) -> bool:
    try:
        reduce(getattr, target.split("."), torch.ops)
    except AttributeError:
        return False
    return True
