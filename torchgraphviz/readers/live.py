"""Picks the reader for an object in memory."""

import sys
from typing import Any

from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.qnn import read_wrappers

_ACCEPTED = (
    "Pass an ExportedProgram, an fx GraphModule, an ExecuTorch program manager, "
    "a list of QNN op wrappers, or the path of a .pt2 archive or a .json snapshot."
)


def read_live(program: Any) -> Assembly:
    is_list = isinstance(program, list | tuple) and len(program) > 0
    if is_list and all(hasattr(item, "GetOpWrapper") for item in program):
        return assemble({"forward": read_wrappers(program)})
    # Without torch loaded, the object cannot be one of torch's.
    if torch := sys.modules.get("torch"):
        from torchgraphviz.readers.fx import read_exported, read_module

        if programs := exported_methods(program):
            return assemble({name: read_exported(each) for name, each in programs.items()})
        if isinstance(program, torch.fx.GraphModule):
            return assemble({"forward": read_module(program)})
        if isinstance(program, torch.nn.Module):
            raise UnsupportedProgramError(
                f"{type(program).__name__} is an nn.Module, which has no graph yet. "
                "Pass the ExportedProgram from torch.export.export(model, example_inputs)."
            )
    what = "an empty list" if isinstance(program, list) and not program else type(program).__name__
    raise UnsupportedProgramError(f"Cannot read {what} as a program. {_ACCEPTED}")


def exported_methods(program: Any) -> dict[str, Any]:
    """The exported programs that the object is or holds, by method name."""
    from torch.export import ExportedProgram

    if isinstance(program, ExportedProgram):
        return {"forward": program}
    held = getattr(program, "exported_program", None)
    if isinstance(held, ExportedProgram):
        return {"forward": held}
    if callable(held) and hasattr(program, "methods"):
        return {name: held(name) for name in sorted(program.methods)}
    return {}
