"""What to do around each call that is hooked.

A watcher is a generator. It is given the recorder, then the call's arguments under the library's
own names. It yields once, while the call runs, and is sent the result. If the call raises, it is
closed instead.
"""

import dataclasses
import logging
import tempfile
from collections.abc import Generator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace

from torchgraphviz.compare import correspond
from torchgraphviz.compare.names import with_block_scales
from torchgraphviz.ir import Graph, Scope
from torchgraphviz.jobs.record.journal import callers, is_called_by_library, script_line
from torchgraphviz.jobs.record.recorder import Recorder, StageCall, backend_in, write_snapshot
from torchgraphviz.jobs.record.result import Place, Stage, StageKind
from torchgraphviz.loading import read, recognised
from torchgraphviz.readers.assemble import assemble
from torchgraphviz.readers.fx import read_exported
from torchgraphviz.readers.live import methods_of
from torchgraphviz.run.runtime.logs import overheard

Watch = Generator[None, Any, None]


def export(recorder: Recorder, /, mod: Any, *_: Any, **__: Any) -> Watch:
    modules = list(mod.modules()) if isinstance(mod, torch.nn.Module) else []
    # A wrapper around one known graph continues it. Around several, it is a new model.
    places = set(filter(None, map(recorder.place_of, modules)))
    source = places.pop() if len(places) == 1 else None
    recorder.journal.awaiting_export = ""
    if is_called_by_library():
        with recorder.inside():
            recorder.set_place((yield), source)
        return
    with recorder.call("export") as call:
        program = yield
        if not call:
            return
        call.sources = {"forward": source} if source else {}
        lines = [recorder.quantized[module] for module in modules if module in recorder.quantized]
        note = f"After quantize_ at {lines[0]}" if lines else ""
        recorder.add_result(call, "exported", program, note=note)


def quantize(recorder: Recorder, /, model: Any, *_: Any, **__: Any) -> Watch:
    """A module has no graph, so its quantization first shows in its export."""
    with recorder.call("quantize_") as call:
        yield
        if call:
            recorder.quantized[model] = recorder.journal.awaiting_export = call.line


def prepare(recorder: Recorder, /, model: Any, *_: Any, **__: Any) -> Watch:
    return _prepare(recorder, "prepare_pt2e", model)


def prepare_qat(recorder: Recorder, /, model: Any, *_: Any, **__: Any) -> Watch:
    return _prepare(recorder, "prepare_qat_pt2e", model)


def _prepare(recorder: Recorder, name: str, model: Any) -> Watch:
    with recorder.call(name) as call:
        if call:
            recorder.take_sources(call, model, "exported")
        prepared = yield
        if call:
            note = "Read before calibration"
            recorder.add_result(call, "prepared", prepared, note=note, is_calibrated=False)


def convert(recorder: Recorder, /, model: Any, *_: Any, **__: Any) -> Watch:
    with recorder.call("convert_pt2e") as call:
        if call:
            _read_calibrated(recorder, model)
            recorder.take_sources(call, model, "prepared")
        converted = yield
        if call:
            recorder.add_result(call, "converted", converted)


def _read_calibrated(recorder: Recorder, model: Any) -> None:
    """The prepared stage is written again, now that its observers have seen the data."""
    stages = recorder.journal.stages
    place = recorder.place_of(model)
    if place and (stage := stages[place.stage]).kind == "prepared":
        # Copies of one prepared model may each be calibrated on other data.
        is_taken = any(place in stage.sources.values() for stage in stages.values())
        number = recorder.next_number() if is_taken else stage.number
        recorder.add(dataclasses.replace(stage, number=number, note="", is_calibrated=True), model)


def _step(recorder: Recorder, name: str, given: Any, before: StageKind, after: StageKind) -> Watch:
    with recorder.call(name) as call:
        if call:
            recorder.take_sources(call, given, before)
            if before == "exported" and recorder.journal.saves_programs:
                recorder.save_program(call, given)
            call.number = recorder.next_number() if after == "partitioned" else None
        result = yield
        if call:
            recorder.add_result(call, after, result)


def to_edge(recorder: Recorder, /, programs: Any, *_: Any, **__: Any) -> Watch:
    return _step(recorder, "to_edge", programs, "exported", "edge")


def edge_for_lowering(
    recorder: Recorder, /, partitioner: Any, aten_programs: Any, *_: Any, **__: Any
) -> Watch:
    return _step(recorder, "to_edge_transform_and_lower", aten_programs, "exported", "edge")


def transform(recorder: Recorder, manager: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if args[0] if args else kwargs.get("passes"):
        yield from _step(recorder, "transform", manager, "edge", "transformed")
        return
    # Without passes it is a copy, and not worth a stage.
    places = {
        name: recorder.place_of(method_program)
        for name, method_program in methods_of(manager).items()
    }
    for name, program in methods_of((yield)).items():
        recorder.set_place(program, places[name])


def to_backend(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Watch:
    """The program comes first, unless the name of a backend does."""
    given = args[0]
    if isinstance(given, str):
        given = args[1] if len(args) > 1 else kwargs["edge_program"]
    if methods_of(given):
        yield from _step(recorder, "to_backend", given, "edge", "partitioned")
    else:
        yield  # Several methods at once are how a manager's own `to_backend` goes on.


def to_executorch(recorder: Recorder, manager: Any, /, *_: Any, **__: Any) -> Watch:
    """The final stage is read from the bytes, which hold each backend's compiled form."""
    with recorder.call("to_executorch") as call:
        if call:
            recorder.take_sources(call, manager, "edge")
        final = yield
        if not call:
            return
        stage = Stage(recorder.next_number(), "final", call.name, call.line, call.sources)
        with tempfile.TemporaryDirectory(
            dir=recorder.journal.scratch, ignore_cleanup_errors=True
        ) as folder:
            # Asking for `buffer` would leave a copy of the whole file in the script's memory.
            path = Path(folder, "model.pte")
            with open(path, "wb") as file:
                final.write_to_file(file)
            # `write_tensor_data_to_file` would write to the script's log.
            for number, data in enumerate((final._tensor_data or {}).values()):
                with open(Path(folder, f"data{number}.ptd"), "wb") as file:
                    data.write_to_file(file)
            graph = read(path)
            if any(op.family == "delegate" and op.is_shown for op in graph.ops):
                graph = _with_what_was_compiled(graph, read(final))
                stage = dataclasses.replace(
                    stage, note="Each delegate shows the graph that its compiler was given"
                )
            recorder.write(stage, graph)


def _with_what_was_compiled(shipped: Graph, final: Graph) -> Graph:
    """The final program, whose delegates keep their graphs, with what the file says of each."""
    stated = {}
    for method in final.methods:
        scopes = zip(_delegates_of(final, method), _delegates_of(shipped, method), strict=False)
        for scope, compiled in scopes:
            stated[scope.name] = replace(
                scope,
                label=f"{scope.label}, as given to its compiler",
                size=compiled.size,
                compile_specs=compiled.compile_specs,
                scratch=compiled.scratch,
            )
    return replace(final, scopes=tuple(stated.get(scope.name, scope) for scope in final.scopes))


def derive(recorder: Recorder, program: Any, /, *_: Any, **__: Any) -> Watch:
    """The result is no stage, but whatever is made from it follows the same one."""
    place = recorder.place_of(program)
    with recorder.inside():
        recorder.set_place((yield), place)


def run_pass(recorder: Recorder, _: Any, /, graph_module: Any) -> Watch:
    place = recorder.place_of(graph_module)
    with recorder.inside():
        recorder.set_place(getattr((yield), "graph_module", None), place)


def run_transformer(recorder: Recorder, transformer: Any, /) -> Watch:
    return derive(recorder, transformer.graph)


def preprocess_methods(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Watch:
    """Only here is it still known which method each delegate was cut from."""
    programs = kwargs.get("edge_programs") or next(a for a in args if isinstance(a, dict))
    for method, delegates in programs.items():
        recorder.delegate_methods.update({delegate.graph: method for delegate in delegates})
    yield


def qnn_wrappers(recorder: Recorder, /, edge_program: Any, *_: Any, **__: Any) -> Watch:
    stage, given = _delegate_stage(recorder, "qnn", "_build_op_wrappers", edge_program)
    with recorder.inside():
        wrappers = yield
    # A context binary that was compiled earlier passes through as bytes.
    if isinstance(wrappers, bytes):
        return
    graph = read(wrappers)
    # This cannot wait for the report, since a snapshot only sums up so many scales.
    if any(encoding.block for tensor in given.tensors for encoding in tensor.encodings):
        graph = with_block_scales(graph, correspond(given, graph))
    recorder.write(stage, graph)


def arm_passes(recorder: Recorder, _: Any, /, exported_program: Any, graph_module: Any) -> Watch:
    """The last form with float scales, since TOSA keeps only multipliers and shifts."""
    if graph_module is not exported_program.graph_module:
        yield  # This is a branch or a loop body of the delegate.
        return
    stage, _ = _delegate_stage(recorder, "arm", "transform_to_backend_pipeline", exported_program)
    with recorder.inside():
        module = yield
    # The passes return a new module, and leave the weights that they made in the program.
    shared = (
        "graph_signature",
        "constants",
        "state_dict",
        "module_call_graph",
        "range_constraints",
    )
    parts = {name: getattr(exported_program, name) for name in shared}
    program = SimpleNamespace(graph_module=module, graph=module.graph, **parts)
    recorder.write(stage, recognised(assemble({"forward": read_exported(program)})))


def _delegate_stage(
    recorder: Recorder, kind: StageKind, name: str, program: Any
) -> tuple[Stage, Graph]:
    """Also keeps the program as it was given, since the backend rewrites it."""
    call = recorder.thread.call
    if call is None:
        call = StageCall(name, script_line(callers()))
        recorder.take_sources(call, program, "edge")
    source = call.sources.get(recorder.delegate_methods.get(program.graph, "forward"))
    sources = {"forward": source} if source else {}
    stage = Stage(recorder.next_number(), kind, name, call.line, sources, part_of=call.number)
    given = read(program)
    write_snapshot(recorder.journal.given_path(stage), given)
    return stage, given


def partition(recorder: Recorder, partitioner: Any, /, exported_program: Any) -> Watch:
    call = recorder.thread.call
    source = _source_of(recorder, call, exported_program) if call else None
    if not call or not source or call.partitioning:
        yield
        return
    known = next(filter(None, (backend_in(c.__module__) for c in type(partitioner).__mro__)), None)
    backend = known or type(partitioner).__name__
    call.refusals[source].asked[backend] = backend in recorder.heard_backends
    call.partitioning = source, backend
    try:
        yield
    finally:
        call.partitioning = None


def _source_of(recorder: Recorder, call: StageCall, program: Any) -> Place | None:
    """Backends are shown a copy of the program."""
    sources = list(call.sources.values())
    return sources[0] if len(sources) == 1 else recorder.place_of(program)


def refuse(recorder: Recorder, speaker: Any, /, node: Any, reason: Any) -> Watch:
    _note_refusal(recorder, speaker, node, reason)
    yield


def _note_refusal(recorder: Recorder, speaker: Any, node: Any, reason: Any) -> None:
    if not (call := recorder.thread.call):
        return
    if call.partitioning:
        source, backend = call.partitioning
        call.refusals[source].add(node, backend, reason)
    elif logger := getattr(speaker, "logger", None):
        place = _source_of(recorder, call, node.graph)
        named = backend_in(logger.name)
        if place and named:
            call.refusals[place].add_before_decomposing(node, named, reason)


def qnn_support(recorder: Recorder, support: Any, _: Any, /, node: Any) -> Watch:
    """QNN only logs its reasons, as `[QnnPartitioner] aten.add.Tensor | Skipped`.

    Where its compiler has refused the op, that is a bare False, and the compiler prints why.
    """
    logger = logging.getLogger("executorch.backends.qualcomm.partition.qnn_partitioner")
    messages: list[str] = []

    def overhear(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage().partition(" | ")[2])
        return True

    logger.addFilter(overhear)
    try:
        with overheard() as printed:
            is_supported = yield
    finally:
        logger.removeFilter(overhear)
    if is_supported:
        return
    if not logger.isEnabledFor(logging.INFO):
        messages.append("its reason was lost, since the script has turned its log off")
    for message in printed or messages:
        reason = (
            "its compiler refused the op, and printed no cause" if message == "False" else message
        )
        _note_refusal(recorder, support, node, reason)


def _delegates_of(graph: Graph, method: str) -> list[Scope]:
    return [scope for scope in graph.scopes if scope.kind == "delegate" and scope.method == method]
