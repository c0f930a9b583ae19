"""Takes a plan beyond simulation: through the caller's lowering, and onto the real runtime."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from torchgraphviz.errors import TorchGraphvizError
from torchgraphviz.plans.plan import Level
from torchgraphviz.run.isolation import first_line
from torchgraphviz.verifying import verify


def proved(
    program: ExportedProgram, lower: Callable[[Any], Any], batches: object
) -> tuple[Level, str]:
    """How far the program got, and what stopped it. A failure must not cost the caller the plan."""
    try:
        # Some backends rewrite the program that they are given.
        lowered = lower(copy.deepcopy(program))
        lowered = lowered.to_executorch() if hasattr(lowered, "to_executorch") else lowered
    except Exception as error:  # the caller's own code runs here
        return "simulation", f"Lowering FAILED: {type(error).__name__}: {first_line(error)}."
    if not hasattr(lowered, "write_tensor_data_to_file"):
        return "lowering", ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.pte")
        path.write_bytes(lowered.buffer)
        lowered.write_tensor_data_to_file(folder)
        try:
            found = verify(path, program, batches)
        except TorchGraphvizError as error:
            return "lowering", f"Its .pte could not be verified: {first_line(error)}."
    if found.failed:
        return "simulation", f"It lowers, but its .pte FAILS verify: {found.findings[0].message}"
    return "runtime" if found.outputs else "lowering", " ".join(found.not_checked)
