"""How to run a program or a file, and nothing about why. The jobs are built on it.

    engine/     runs a program op by op, with any of its quantization decisions off or changed
    inputs/     what a method takes, and batches from files or at random
    runtime/    lowers a program and runs a .pte, each in another process
    scoring/    how close two sets of values are

Importing this package does not import torch; calling into it does.
"""

import contextlib
import importlib.util
import os
from typing import TYPE_CHECKING

from torchgraphviz.argument_types import DataFiles, Program
from torchgraphviz.errors import OptionError, TorchGraphvizError
from torchgraphviz.ir import Graph
from torchgraphviz.loading import data_paths, read
from torchgraphviz.readers.files import ONLY_FOR_PTE

if TYPE_CHECKING:
    from torchgraphviz.run.runtime.file_model import Runnable


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise TorchGraphvizError(
            "Running a model needs PyTorch. Install it: pip install 'torchgraphviz[torch]'."
        )


def open_runnable(
    program: Program, method: str | None, weights: DataFiles = (), names: Program | None = None
) -> "Runnable":
    """`read` and `measure` both take the result, so that the program is read only once.

    `names` gives a .pte the scales of its integer inputs and outputs.
    """
    require_torch()
    if is_pte(program):
        from torchgraphviz.run.runtime.process import start_early

        start_early()
    from torchgraphviz.run.engine.isolation import plain_torch
    from torchgraphviz.run.engine.model import open_model
    from torchgraphviz.run.runtime.file_model import FileModel

    if isinstance(program, FileModel):
        return program
    if is_pte(program):
        return FileModel(read(program, weights=weights, names=names), method)
    if data_paths(weights):
        raise OptionError(ONLY_FOR_PTE)
    with plain_torch():
        return open_model(program, method)


def is_pte(program: object) -> bool:
    """Whether it is the path of a .pte, or a graph that was read from one."""
    if isinstance(program, str | os.PathLike):
        with contextlib.suppress(OSError), open(program, "rb") as file:
            return file.read(8)[4:6] == b"ET"
    return isinstance(program, Graph) and bool(program.files)
