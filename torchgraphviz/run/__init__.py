"""Runs a model. Importing this package does not import torch; calling into it does."""

import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchgraphviz.errors import TorchGraphvizError
from torchgraphviz.ir.measurement import Measurement

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["extract", "measure"]


def extract(
    program: object, *ids: str | int, inputs: str | int | Iterable[str | int] = ()
) -> "ExportedProgram":
    """A program that takes the original inputs and returns the tensors with these ids.

    With `inputs`, it takes those tensors instead, followed by any original input that it still
    needs. It shares constant weights with `program`. Loading a `.pt2` path trusts the file.
    """
    require_torch()
    from torchgraphviz.run.extraction import extracted
    from torchgraphviz.run.sources import opened

    cuts = [inputs] if isinstance(inputs, str | int) else list(inputs)
    return extracted(opened(program), ids, cuts)


def measure(
    program: object,
    batches: object,
    *,
    reference: object = None,
    method: str | None = None,
    progress: bool | None = None,
) -> Measurement:
    """Run `batches` through the program, and give the error of every quantized tensor.

    `batches` is a tuple of arguments, a dict of them, or an iterable of either. The float program
    `reference` adds accumulated errors. `method` picks one of several. The progress bar shows on
    a terminal unless `progress` says otherwise. Loading a `.pt2` path trusts the file.
    """
    require_torch()
    from torchgraphviz.run.measuring import measured
    from torchgraphviz.run.model import Model
    from torchgraphviz.run.sources import opened

    model = Model(opened(program), method)
    return measured(model, batches, None if reference is None else opened(reference), progress)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise TorchGraphvizError(
            "Running a model needs PyTorch. Install it: pip install 'torchgraphviz[torch]'."
        )
