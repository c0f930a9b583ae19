"""`extract`: cuts a runnable part out of a program. `part.py` does the cutting."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchgraphviz.argument_types import Program
from torchgraphviz.run import require_torch

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def extract(
    program: Program, *ids: str | int, inputs: str | int | Iterable[str | int] = ()
) -> "ExportedProgram":
    """A program that takes the original inputs and returns the tensors with these ids.

    With `inputs`, it takes those tensors instead, followed by any original input that it still
    needs. It shares constant weights with `program`. Loading a `.pt2` path trusts the file.
    """
    require_torch()
    from torchgraphviz.jobs.extract.part import extract_part
    from torchgraphviz.run.engine.isolation import plain_torch
    from torchgraphviz.run.engine.model import open_program

    cuts = [inputs] if isinstance(inputs, str | int) else list(inputs)
    with plain_torch():
        return extract_part(open_program(program), ids, cuts)
