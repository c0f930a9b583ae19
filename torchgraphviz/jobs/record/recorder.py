"""Writes the stages in the script's process, with which came from which and what was refused."""

import contextlib
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace
from torch import fx
from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from torchgraphviz.checks import record_checks
from torchgraphviz.ir import Graph
from torchgraphviz.jobs.record.journal import Journal, callers, is_importing_library, script_line
from torchgraphviz.jobs.record.result import Place, Stage, StageKind
from torchgraphviz.loading import collector_paused, recognised
from torchgraphviz.readers.fx import lineage_of
from torchgraphviz.readers.live import methods_of, read_live
from torchgraphviz.run.runtime.logs import tidied
from torchgraphviz.snapshot.writing import snapshot_text
from torchgraphviz.write.files import replacing, write_file

_BACKENDS = {"xnnpack": "XNNPACK", "arm": "Arm", "vulkan": "Vulkan", "qualcomm": "QNN"}
"""The backends whose way of giving reasons is in the table of hooks, by package."""


def backend_in(module: str) -> str | None:
    return _BACKENDS.get(module.removeprefix("executorch.backends.").partition(".")[0])


class Refusals(Struct):
    """What backends said of one method. It holds no node, which would keep its program alive."""

    asked: dict[str, bool] = field(default_factory=dict)
    """The backends that partitioned it, and for each whether we would have heard a reason."""
    reasons: list[tuple[Hashable, str, str]] = field(default_factory=list)
    """The key of a node, a backend and its words."""

    def add(self, node: Any, backend: str, reason: str) -> None:
        self.reasons.append((_node_key(node), backend, tidied(str(reason))))

    def add_before_decomposing(self, node: Any, backend: str, reason: str) -> None:
        """An op that no backend wants whole is split up, and its pieces share only their origin."""
        if call := _call_key(node):
            self.reasons.append(
                (call, backend, f"{node.target} was split up: {tidied(str(reason))}")
            )

    def __or__(self, later: "Refusals") -> "Refusals":
        return Refusals(self.asked | later.asked, self.reasons + later.reasons)


def with_reasons(
    graph: Graph, nodes: Mapping[str, object], refusals: Mapping[str, Refusals]
) -> Graph:
    """`nodes` has the fx node of each id, and `refusals` is by method."""
    said: dict[Hashable, dict[str, None]] = {}
    for method, refused in refusals.items():
        for key, backend, reason in refused.reasons:
            said.setdefault((method, key, backend), {})[reason] = None
    ops = []
    for op in graph.ops:
        scope, sentences = graph.scope[op.scope], []
        if op.is_shown and not scope.backend and op.family != "delegate":
            keys = _node_key(nodes[op.id]), _call_key(nodes[op.id])
            for backend, is_heard in refusals[scope.method].asked.items():
                found = (said.get((scope.method, key, backend)) for key in keys)
                if reasons := next(filter(None, found), None):
                    sentences.append(f"{backend}: {'; '.join(reasons)}")
                elif is_heard:
                    sentences.append(f"{backend} gave no reason")
                else:
                    sentences.append(f"the reasons of {backend} could not be recorded")
        ops.append(replace(op, fallback_reason=". ".join(sentences)) if sentences else op)
    return replace(graph, ops=tuple(ops))


def _node_key(node: Any) -> Hashable:
    """Names repeat in the branches of a `cond`, and the handle tells those apart."""
    return node.name, node.meta.get("debug_handle")


def _call_key(node: Any) -> Hashable:
    """One call, such as that of an attention, may be many ops. Their lineage tells those apart."""
    call = node.meta.get("torch_fn")
    first_name = (node.name, *lineage_of(node))[-1]
    return (*call, first_name, node.meta.get("stack_trace")) if call else None


class StageCall(Struct):
    """A call of the script's that makes a stage."""

    name: str
    line: str
    sources: dict[str, Place] = field(default_factory=dict)
    number: int | None = None
    """That of its stage, if it was reserved so that the stage comes before its delegates."""
    refusals: dict[Place, Refusals] = field(default_factory=lambda: defaultdict(Refusals))
    """What the backends refused of each source."""
    partitioning: tuple[Place, str] | None = None
    """The source that a partitioner is looking at, and the partitioner's backend."""

    def __str__(self) -> str:
        return f"{self.name}, called at {self.line}" if self.line else self.name


class _Thread(threading.local):
    call: StageCall | None = None
    depth = 0
    """How many watched calls are under way. What happens inside one is the library's business."""


class Recorder:
    """It holds programs only weakly, and writes nothing into them."""

    def __init__(self, journal: Journal, process: int) -> None:
        self.journal = journal
        self.thread = _Thread()
        self._process = process
        self._saving = threading.Lock()
        self.quantized = WeakIdKeyDictionary()
        """The modules that `quantize_` changed, each with the line of the call."""
        self.delegate_methods: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """The method that each delegate was cut from, by the delegate's fx graph."""
        self.heard_backends: set[str] = set()
        """The backends whose hook for giving reasons is in place."""
        self._places: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self._refusals: dict[Place, Refusals] = defaultdict(Refusals)
        self._numbers = itertools.count(1)

    @property
    def is_recording(self) -> bool:
        """A fork of the script's process would write over its stages."""
        return os.getpid() == self._process

    def save(self) -> None:
        if self.is_recording:
            with self._saving:
                self.journal.save()

    def next_number(self) -> int:
        return next(self._numbers)

    def warn(self, message: str) -> None:
        if message not in self.journal.warnings:
            self.journal.warnings.append(message)
            with contextlib.suppress(OSError):
                self.save()

    @contextlib.contextmanager
    def guarded(self, what: str) -> Iterator[None]:
        """A failure of ours is a warning, and the script goes on."""
        try:
            yield
        except Exception as error:
            self.warn(f"Could not record {what}: {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        self.thread.depth += 1
        try:
            yield
        finally:
            self.thread.depth -= 1

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[StageCall | None]:
        """Gives None for a call that a library makes for its own purposes."""
        if self.thread.depth or is_importing_library():
            with self.inside():
                yield None
            return
        call = self.thread.call = StageCall(name, script_line(callers()))
        self.journal.failure = None
        try:
            with self.inside():
                self._note_running(str(call))
                yield call
        finally:
            self.thread.call = None
            self._note_running("")

    def _note_running(self, text: str) -> None:
        self.journal.running = text
        with self.guarded("the script's progress"):
            self.save()

    def place_of(self, program: Any) -> Place | None:
        """The last stage that a program or fx graph is, or was copied or derived from."""
        graph = fx_graph(program)
        return None if graph is None else self._places.get(graph)

    def set_place(self, program: Any, place: Place | None) -> None:
        if place and (graph := fx_graph(program)) is not None:
            self._places[graph] = place

    def take_sources(self, call: StageCall, programs: Any, kind: StageKind) -> None:
        """One that we have not seen, as from `torch.export.load`, first becomes a stage itself."""
        for method, program in methods_of(programs).items():
            if not self.place_of(program):
                note = f"As it was given to {call.name}"
                self.add(Stage(self.next_number(), kind, "", call.line, note=note), program)
            if place := self.place_of(program):
                call.sources[method] = place

    def save_program(self, call: StageCall, programs: Any) -> None:
        """It must be saved before the call, since lowering writes into what it is given."""
        from torch.export.pt2_archive._package import package_pt2

        saved = self.journal.programs
        name = f"program-{len(saved) + 1}.pt2" if saved else "program.pt2"
        methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
        if list(methods) == ["forward"]:
            methods = {"model": methods["forward"]}  # This is what `torch.export.load` looks for.
        with self.guarded(f"the program given to {call.name}"):
            with replacing(Path(self.journal.folder, name)) as draft, draft.open("wb") as file:
                package_pt2(file, exported_programs=methods)
            saved[name] = str(call)

    def add_result(self, call: StageCall, kind: StageKind, program: Any, **details: Any) -> None:
        number = call.number or self.next_number()
        for method, source in call.sources.items():
            self._refusals[Place(number, method)] = self._refusals[source] | call.refusals[source]
        self.add(Stage(number, kind, call.name, call.line, call.sources, **details), program)

    def add(self, stage: Stage, program: Any) -> None:
        """If this fails, the next stage follows on from the one before."""
        methods = methods_of(program)
        for method, method_program in methods.items():
            self.set_place(method_program, stage.sources.get(method))
        with self.guarded(stage.name), collector_paused():
            assembly = read_live(program)
            refusals = {name: self._refusals[Place(stage.number, name)] for name in methods}
            self.write(stage, with_reasons(recognised(assembly), assembly.handles, refusals))
            # A lone delegate holds the very program that it was made from, which keeps its place.
            if not hasattr(program, "backend_id"):
                for method, method_program in methods.items():
                    self.set_place(method_program, Place(stage.number, method))

    def write(self, stage: Stage, graph: Graph) -> None:
        write_snapshot(self.journal.snapshot_path(stage), graph)
        self.journal.stages[stage.number] = stage
        self.save()


@collector_paused()
def write_snapshot(path: Path, graph: Graph) -> None:
    write_file(path, snapshot_text(graph, record_checks(graph)))


def fx_graph(program: Any) -> Any:
    """Programs are known by their fx graph, which outlives the modules that are built around it."""
    if isinstance(program, fx.Graph):
        return program
    return program.graph if isinstance(program, ExportedProgram | fx.GraphModule) else None
