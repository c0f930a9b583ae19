"""Picks the reader for an object in memory."""

import copy
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.ir import Values
from torchgraphviz.ir.graph import Constants
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.qnn import read_wrappers

_ACCEPTED = (
    "Pass an ExportedProgram, a dict of them by method name, an fx GraphModule, an ExecuTorch "
    "program manager, a list of QNN op wrappers, or the path of a .pt2 archive, a .pte or a .json "
    "snapshot."
)
_HOLDERS = (
    "original_module",  # a LoweredBackendModule
    "edge_dialect_program",  # an ETRecord
    "exported_program",
    # An LLMEdgeManager has one for each stage that it has reached, and these are the latest first.
    "export_program",
    "edge_manager",
    "pre_autograd_graph_module",
)


def read_live(program: Any) -> Assembly:
    is_list = isinstance(program, list | tuple) and len(program) > 0
    if is_list and all(hasattr(item, "GetOpWrapper") for item in program):
        return assemble({"forward": read_wrappers(program)}, "wrappers")
    # Without torch loaded, the object cannot be one of torch's.
    methods = methods_of(program) if "torch" in sys.modules else {}
    if not methods:
        raise UnsupportedProgramError(_why_unreadable(program))
    from torch.fx import GraphModule

    from torchgraphviz.readers.fx import read_exported, read_module

    raw = {
        name: read_module(method) if isinstance(method, GraphModule) else read_exported(method)
        for name, method in methods.items()
    }
    if backend := getattr(program, "backend_id", None):
        raw = {name: replace(graph, backend=backend) for name, graph in raw.items()}
    assembly = assemble(raw)
    assembly.graph = replace(assembly.graph, constant_methods=_constant_methods(program))
    return assembly


def _why_unreadable(program: Any) -> str:
    kind = type(program).__name__
    torch = sys.modules.get("torch")
    if torch and isinstance(program, torch.nn.Module):
        return (
            f"{kind} is an nn.Module, which has no graph yet. "
            "Pass the ExportedProgram from torch.export.export(model, example_inputs)."
        )
    if hasattr(program, "pre_autograd_graph_module"):
        return f"The {kind} has no graph yet. Call its export() first."
    if isinstance(program, list | Mapping) and not program:
        return f"Cannot read an empty {kind} as a program. {_ACCEPTED}"
    for name, entry in _entries(program).items():
        if not isinstance(name, str):
            return f"The keys of the {kind} must be the names of methods, and {name!r} is no text."
        count = len(methods_of(entry)) if torch else 0
        if count != 1:
            problem = f"has {count} methods" if count else f"is of type {type(entry).__name__}"
            return (
                f"Cannot read the {kind} as a program, because its entry {name!r} {problem}. "
                "Each entry must be the ExportedProgram of one method."
            )
    return f"Cannot read {kind} as a program. {_ACCEPTED}"


def _constant_methods(program: Any) -> tuple[tuple[str, Constants], ...] | None:
    """Those of a program manager, as its file will have them."""
    program = _only_component(program)
    manager = getattr(program, "export_program", None) or getattr(program, "edge_manager", program)
    if not hasattr(manager, "_config_methods"):
        return None
    import torch
    from executorch.exir.tensor import layout_enum, scalar_type_enum
    from torch.utils._pytree import tree_leaves

    from torchgraphviz.readers.fx_types import array_of

    def constant(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Values(partial(array_of, value))
        if isinstance(value, torch.dtype):
            return int(scalar_type_enum(value))
        if isinstance(value, torch.layout):
            return layout_enum(value)
        # A subclass, such as an enum or numpy's float, is stored as the plain type.
        return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)

    return tuple(
        (name, tuple(map(constant, tree_leaves(results))))
        for name, results in (manager._config_methods or {}).items()
    )


def methods_of(program: Any) -> dict[str, Any]:
    """The exported programs or fx modules that the object is or holds, by method name."""
    from torch.export import ExportedProgram
    from torch.fx import Graph, GraphModule

    program = _only_component(program)
    if isinstance(program, ExportedProgram | GraphModule):
        return {"forward": program}
    if isinstance(program, Graph):
        return {"forward": program.owning_module or GraphModule({}, copy.deepcopy(program))}
    if callable(held := getattr(program, "exported_program", None)) and hasattr(program, "methods"):
        return {name: held(name) for name in sorted(program.methods)}
    if entries := _entries(program):
        methods = {}
        for name, entry in entries.items():
            inner = list(methods_of(entry).values())
            if not isinstance(name, str) or len(inner) != 1:
                return {}
            methods[name] = inner[0]
        # ExecuTorch sorts them too, so the ids are the same as in its program manager.
        return dict(sorted(methods.items()))
    for name in _HOLDERS:
        held = getattr(program, name, None)
        if held is not None and (methods := methods_of(held)):
            return methods
    return {}


def _entries(program: Any) -> Mapping[Any, Any]:
    """The programs in a dict of methods, or in the `ExportedModel` of transformers, by name."""
    if isinstance(program, Mapping):
        return program
    components = getattr(program, "components", None)
    if isinstance(components, Mapping):
        return {name: getattr(part, "program", part) for name, part in components.items()}
    return {}


def _only_component(program: Any) -> Any:
    """An `ExportedModel` of one graph is that program, whose method is `forward` once lowered."""
    entries = list(_entries(program).values())
    if len(entries) == 1 and not isinstance(program, Mapping) and methods_of(entries[0]):
        return entries[0]
    return program
