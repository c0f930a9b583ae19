"""Picks the reader for an object in memory."""

import copy
import sys
from functools import partial
from typing import Any

from msgspec.structs import replace

from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.ir import Values
from torchgraphviz.ir.graph import Constants
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.qnn import read_wrappers

_ACCEPTED = (
    "Pass an ExportedProgram, an fx GraphModule, an ExecuTorch program manager, "
    "a list of QNN op wrappers, or the path of a .pt2 archive, a .pte or a .json snapshot."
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
    if torch := sys.modules.get("torch"):
        from torchgraphviz.readers.fx import read_exported, read_module

        if methods := methods_of(program):
            is_module = {
                name: isinstance(each, torch.fx.GraphModule) for name, each in methods.items()
            }
            raw = {
                n: (read_module if is_module[n] else read_exported)(m) for n, m in methods.items()
            }
            if backend := getattr(program, "backend_id", None):
                raw = {name: replace(graph, backend=backend) for name, graph in raw.items()}
            assembly = assemble(raw)
            assembly.graph = replace(assembly.graph, constant_methods=_constant_methods(program))
            return assembly
        if isinstance(program, torch.nn.Module):
            raise UnsupportedProgramError(
                f"{type(program).__name__} is an nn.Module, which has no graph yet. "
                "Pass the ExportedProgram from torch.export.export(model, example_inputs)."
            )
        if hasattr(program, "pre_autograd_graph_module"):
            raise UnsupportedProgramError(
                f"The {type(program).__name__} has no graph yet. Call its export() first."
            )
    what = "an empty list" if isinstance(program, list) and not program else type(program).__name__
    raise UnsupportedProgramError(f"Cannot read {what} as a program. {_ACCEPTED}")


def _constant_methods(program: Any) -> tuple[tuple[str, Constants], ...] | None:
    """Those of a program manager, as its file will have them."""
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

    if isinstance(program, ExportedProgram | GraphModule):
        return {"forward": program}
    if isinstance(program, Graph):
        return {"forward": program.owning_module or GraphModule({}, copy.deepcopy(program))}
    if callable(held := getattr(program, "exported_program", None)) and hasattr(program, "methods"):
        return {name: held(name) for name in sorted(program.methods)}
    for name in _HOLDERS:
        held = getattr(program, name, None)
        if isinstance(held, dict) and held:
            return dict(sorted(held.items()))
        if held is not None and (methods := methods_of(held)):
            return methods
    return {}
