"""All that we hook, in one table, and how a function is wrapped without the script noticing."""

import atexit
import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchgraphviz.jobs.record import watchers as w
from torchgraphviz.jobs.record.journal import Failure, error_text, read_journal, script_line
from torchgraphviz.jobs.record.recorder import Recorder
from torchgraphviz.jobs.record.result import HookState, HookUse


class Hook(NamedTuple):
    name: str
    watcher: Callable[..., w.Watch]
    purpose: str
    backend: str = ""
    """The backend whose reasons for refusing an op it hears."""


_ORDER = "which stage follows which"

HOOKS: Mapping[str, Sequence[Hook]] = {
    "torch.export": [Hook("export", w.export, "the exported stage")],
    "torch.export.exported_program": [
        Hook("ExportedProgram.module", w.derive, _ORDER),
        Hook("ExportedProgram.run_decompositions", w.derive, _ORDER),
    ],
    "torch.fx.graph": [Hook("Graph.__deepcopy__", w.derive, _ORDER)],
    "torch.fx.interpreter": [Hook("Transformer.transform", w.run_transformer, _ORDER)],
    "torch.fx.passes.infra.pass_base": [Hook("PassBase.__call__", w.run_pass, _ORDER)],
    "torchao.quantization.quant_api": [Hook("quantize_", w.quantize, "the note on an export")],
    "torchao.quantization.pt2e.quantize_pt2e": [
        Hook("prepare_pt2e", w.prepare, "the prepared stage"),
        Hook("prepare_qat_pt2e", w.prepare_qat, "the prepared stage"),
        Hook("convert_pt2e", w.convert, "the converted stage"),
    ],
    "executorch.exir.program._program": [
        Hook("to_edge", w.to_edge, "the edge stage"),
        Hook("_gen_edge_manager_for_partitioners", w.edge_for_lowering, "the edge stage"),
        Hook("EdgeProgramManager.transform", w.transform, "the transformed stage"),
        Hook("EdgeProgramManager.to_backend", w.to_backend, "the partitioned stage"),
        Hook("EdgeProgramManager.to_executorch", w.to_executorch, "the final stage"),
        Hook("ExirExportedProgram.to_edge", w.to_edge, "the edge stage"),
        Hook("ExirExportedProgram.transform", w.transform, "the transformed stage"),
        Hook("ExirExportedProgram.to_executorch", w.to_executorch, "the final stage"),
        Hook("_transform", w.derive, _ORDER),
    ],
    "executorch.exir.backend.backend_api": [
        Hook("to_backend", w.to_backend, "the partitioned stage"),
    ],
    "executorch.exir.backend.backend_details": [
        Hook("BackendDetails.preprocess_multimethod", w.preprocess_methods, _ORDER),
    ],
    "executorch.exir.backend.partitioner": [
        Hook("Partitioner.__call__", w.partition, "the reasons of every backend"),
    ],
    "executorch.exir.backend.utils": [
        Hook("WhyNoPartition.__call__", w.refuse, "the reasons of XNNPACK", "XNNPACK"),
        Hook("WhyNoPartitionReporter.report_reject", w.refuse, "the reasons of Arm", "Arm"),
    ],
    "executorch.backends.vulkan.partitioner.vulkan_partitioner": [
        Hook("VulkanSupportedOperators.log_skip", w.refuse, "the reasons of Vulkan", "Vulkan"),
    ],
    "executorch.backends.arm._passes.arm_pass_manager": [
        Hook("ArmPassManager.transform_to_backend_pipeline", w.arm_passes, "the arm stage"),
    ],
    "executorch.backends.qualcomm.partition.qnn_partitioner": [
        Hook("QnnOperatorSupport.is_node_supported", w.qnn_support, "the reasons of QNN", "QNN"),
    ],
    "executorch.backends.qualcomm.qnn_preprocess": [
        Hook("QnnBackend._build_op_wrappers", w.qnn_wrappers, "the qnn stage"),
        Hook("QnnBackend.preprocess_multimethod", w.preprocess_methods, _ORDER),
    ],
}
"""Each is listed under the module that defines it, so that it is wrapped before any import."""


def install_hooks(
    journal: str, process: int, when_imported: Callable[[str, Callable[[Any], None]], None]
) -> None:
    recorder = Recorder(read_journal(journal), process)
    for module, hooks in HOOKS.items():
        for hook in hooks:
            _note_state(recorder, module, hook, _state_before_import(module))
            when_imported(module, functools.partial(_install, recorder, hook))
    recorder.save()
    atexit.register(_note_error, recorder)


def _state_before_import(module: str) -> HookState:
    """Looks for its file, since asking Python for a module would import the packages above it."""
    library, *parts = module.split(".")
    if not (spec := importlib.util.find_spec(library)):
        return "not installed"
    paths = [Path(folder, *parts) for folder in spec.submodule_search_locations or ()]
    is_there = any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)
    return "not imported" if is_there else "missing"


def _note_state(recorder: Recorder, module: str, hook: Hook, state: HookState) -> None:
    use = HookUse(module, hook.name, hook.purpose, state)
    recorder.journal.hooks[f"{module}.{hook.name}"] = use


def _install(recorder: Recorder, hook: Hook, module: Any) -> None:
    with recorder.guarded(hook.purpose):
        _note_state(recorder, module.__name__, hook, "missing")
        class_name, _, name = hook.name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and (original := inspect.getattr_static(owner, name, None)):
            if isinstance(original, staticmethod | classmethod):
                setattr(owner, name, type(original)(_wrapped(recorder, hook, original.__func__)))
            else:
                setattr(owner, name, _wrapped(recorder, hook, original))
            _note_state(recorder, module.__name__, hook, "hooked")
            recorder.heard_backends.add(hook.backend)
        recorder.save()


def _wrapped(recorder: Recorder, hook: Hook, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not recorder.is_recording:
            return original(*args, **kwargs)
        watch = None
        with recorder.guarded(hook.purpose):
            watch = hook.watcher(recorder, *args, **kwargs)
            next(watch)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if call := recorder.thread.call:
                recorder.journal.failure = Failure(error_text(error), call.line, call.name)
            if watch:
                watch.close()
            # Our frame is left out of the script's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if watch:
            with recorder.guarded(hook.purpose), contextlib.suppress(StopIteration):
                watch.send(result)
        return result

    return wrapper


def _note_error(recorder: Recorder) -> None:
    """Python keeps the exception that ended a script, so `sys.excepthook` can stay the script's."""
    error = getattr(sys, "last_value", None)
    if error is None or not recorder.is_recording:
        return
    with recorder.guarded("where the script stopped"):
        frames = list(traceback.walk_tb(error.__traceback__))
        last = recorder.journal.failure
        failure = Failure(error_text(error), script_line(reversed(frames)))
        if last and any(script_line([frame]) == last.line for frame in frames):
            failure = replace(failure, line=last.line, call=last.call)
        recorder.journal.failure = replace(failure, was_caught=False)
        recorder.save()
