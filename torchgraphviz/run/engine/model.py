"""From what the user passed to an opened model: one method, read once, to run many times."""

import contextlib
import copy
import importlib
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import IO, Any

import torch
from msgspec import Struct
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule

from torchgraphviz.errors import OptionError, ReadError, UnsupportedProgramError, first_line
from torchgraphviz.ir import Graph
from torchgraphviz.loading import collector_paused
from torchgraphviz.quant import recognition
from torchgraphviz.quant.evidence import Fact
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.files import read_file
from torchgraphviz.readers.fx import read_exported
from torchgraphviz.readers.live import methods_of, read_live
from torchgraphviz.readers.pt2 import is_etrecord, weights_without_data
from torchgraphviz.run.engine.execution import Attributes, Changes, Run, Visitor, tensor_text
from torchgraphviz.run.engine.flattening import Flattened
from torchgraphviz.run.engine.schedule import Schedule
from torchgraphviz.run.inputs.signature import Signature

_CURE = "Pass the ExportedProgram, GraphModule, program manager or .pt2 file that it came from."
_LIBRARIES = {
    "quantized_decomposed": ("torch.ao.quantization.fx._decomposed", "executorch.exir"),
    "torchao": ("torchao",),
    "pt2e_quant": ("torchao.quantization.pt2e._affine_quantization",),
    "dim_order_ops": ("executorch.exir",),
    "executorch_prim": ("executorch.exir",),
    "llama": ("executorch.extension.llm.custom_ops.custom_ops",),
    # The module that defines these ops survives its import only if the passes come first.
    "cortex_m": ("executorch.backends.cortex_m.passes.cortex_m_pass_manager",),
    "cadence": ("executorch.backends.cadence.aot.ops_registrations",),
    "torchvision": ("torchvision",),
    "torchaudio": ("torchaudio",),
}
"""The modules that register the ops of each namespace, the quickest to import first."""


class LiveProgram(Struct, frozen=True):
    """`methods` holds an ExportedProgram or a GraphModule for each name."""

    methods: dict[str, Any]
    assembly: Assembly
    graph: Graph
    facts: tuple[Fact, ...]


@collector_paused()
def open_program(program: object) -> LiveProgram:
    if isinstance(program, LiveProgram):
        return program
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


def _recognised(methods: dict[str, Any], assembly: Assembly) -> LiveProgram:
    graph, facts = recognition(assembly.graph, assembly.annotations, assembly.spare_weights)
    return LiveProgram(methods, assembly, graph, facts)


def without_data(name: str) -> UnsupportedProgramError:
    return UnsupportedProgramError(
        f"The program cannot run, because {name} has no data. Pass an ExportedProgram whose "
        "weights are neither meta nor fake tensors."
    )


def _loaded(path: Path) -> LiveProgram:
    from torch.export.pt2_archive._package import load_pt2

    # Reading it without torch first turns away a damaged file before any of its code can run.
    opened = read_file(path)
    with path.open("rb") as file:
        if (start := file.read(8))[:2] != b"PK" or isinstance(opened, bytes):
            what = "a snapshot, which has no weights"
            if start[4:6] == b"ET":
                what = "compiled for ExecuTorch's runtime, whose ops cannot be run one by one"
            raise UnsupportedProgramError(f"{path} is {what}. {_CURE}")
        if is_etrecord(str(path), file):
            raise UnsupportedProgramError(f"{path} is an ETRecord, which cannot run. {_CURE}")
        stored = opened.graph
        # torch would load fake weights as zeros.
        if empty := weights_without_data(str(path)):
            raise without_data(next(iter(empty)))
        _import_libraries(path, {op.target for op in stored.ops})
        try:
            # `torch.export.load` would hide the cause of a failure, and all models but one.
            with _without_folders(file) as archive, warnings.catch_warnings():
                # torch 2.9 warns of its own way to read weights.
                warnings.filterwarnings("ignore", "The given buffer is not writable")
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
    assembly = assemble({name: read_exported(program) for name, program in methods.items()})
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
                with contextlib.suppress(Exception):  # Its ops are then reported as missing.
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


class Model:
    """A run leaves no trace in it. State carries over only where the caller passes it on."""

    def __init__(self, source: LiveProgram, method: str | None = None) -> None:
        self.method = chosen_method(method, list(source.methods))
        self.graph, self.assembly, self.facts = source.graph, source.assembly, source.facts
        self.program, self.input_graph = source.methods[self.method], source.assembly.graph
        self.flat = Flattened(self.program, source.assembly)
        self._require_weights()
        self.signature = Signature(self.program, self.graph, self.method, self.flat.examples)
        self.schedule = Schedule(self.flat, self.graph)
        self.outputs = [
            out for out in self.graph.outputs if out.role == "output" and out.scope == self.method
        ]

    def fresh_state(self) -> Attributes:
        """The attributes, with a copy of each that running could change."""
        return self.copy_of(self.flat.attributes)

    def copy_of(self, attributes: Mapping[str, Any]) -> Attributes:
        state = dict(attributes)
        copies = dict[int, Any]()
        for target in self.schedule.written_attributes:
            value = state[target]
            is_computed = isinstance(value, torch.Tensor) and not value.is_leaf
            state[target] = value.detach().clone() if is_computed else copy.deepcopy(value, copies)
        return state

    def start(
        self,
        inputs: Mapping[str, Any],
        *,
        state: Attributes | None = None,
        changes: Changes | None = None,
        visit: Visitor | None = None,
    ) -> Run:
        """A run that has yet to take its first step, on inputs that `signature` has checked."""
        state = self.fresh_state() if state is None else state
        return Run(self.schedule, inputs, state, changes or Changes(self.schedule, {}), visit)

    def run(self, inputs: Mapping[str, Any], **options: Any) -> list[Any]:
        """The outputs. The options are those of `start`."""
        return self.start(inputs, **options).finish()

    def returned(self, outputs: list[Any]) -> Any:
        """The outputs of `run`, nested as the program returns them."""
        if isinstance(self.program, GraphModule):
            info = getattr(self.program.graph._codegen, "pytree_info", None)
            tree = info.out_spec if info else None
        else:
            tree = self.program.call_spec.out_spec
        if tree is not None and tree.num_leaves == len(outputs):
            return tree.unflatten(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tensor_ids(self, key: str | int) -> list[str]:
        """The tensors that an id or name stands for: several, for an op with several results."""
        id = self.graph.find_id(key)
        op = self.graph.op.get(id)
        ids = self.flat.calls.get(id, list(op.results) if op else [id])
        if (method := self.graph.method_of(op or self.graph.tensor[id])) != self.method:
            raise OptionError(
                f"{id} is in the method {method}, not in {self.method}. Take one method at a time."
            )
        if not ids:
            raise OptionError(f"{self.tensor_text(id)} has no result. Choose an op that has one.")
        if any(tensor_id not in self.flat.nodes for tensor_id in ids):
            raise OptionError(
                f"{self.tensor_text(id)} has no node to compute it, as with the weights inside a "
                "module. Pass the ExportedProgram from torch.export.export."
            )
        return ids

    def enclosing(self, id: str, kinds: Sequence[str]) -> list[str]:
        """The scopes of these kinds around a tensor, from the inside out."""
        scope, found = self.graph.scope[self.graph.tensor[id].scope], []
        while scope.parent:
            if scope.kind in kinds:
                found.append(scope.name)
            scope = self.graph.scope[scope.parent]
        return found

    def tensor_text(self, id: str) -> str:
        return tensor_text(id, self.graph)

    def _require_weights(self) -> None:
        empty = [
            name
            for name, value in self.flat.attributes.items()
            if isinstance(value, torch.Tensor) and (value.is_meta or is_fake(value))
        ]
        held = (self.graph.tensor[id] for id, n in self.flat.nodes.items() if n.op == "placeholder")
        empty += [tensor.name for tensor in held if tensor.is_stored]
        if empty:
            raise without_data(empty[0])


@collector_paused()
def open_model(program: object, method: str | None = None) -> Model:
    """The commands open their models first, to learn what inputs to read or draw."""
    return program if isinstance(program, Model) else Model(open_program(program), method)


def chosen_method(method: str | None, names: list[str]) -> str:
    if method is None and (len(names) == 1 or "forward" in names):
        return names[0] if len(names) == 1 else "forward"
    if method is None or method not in names:
        problem = f"no method {method!r}" if method else "several methods"
        raise OptionError(f"The program has {problem}. Set method to one of {', '.join(names)}.")
    return method
