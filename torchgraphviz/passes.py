"""A pass that draws the program it is given, for the pass lists of a lowering."""

import itertools
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.jobs.draw import DEFAULT_FORMATS, draw_graph
from torchgraphviz.jobs.draw.result import Report
from torchgraphviz.write.files import output_paths
from torchgraphviz.write.formats import FORMATS


class DrawGraphPass:
    """Draws to `path`_000, `path`_001 and so on, one for each call. Changes nothing.

    Fits ExecuTorch's `transform_passes` and an fx PassManager. `options` are those of
    `draw_graph`. A failure while drawing is a warning, so that lowering goes on.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "graph",
        *,
        formats: str | Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        self._paths = output_paths(path, formats, FORMATS, DEFAULT_FORMATS)
        self._options = options
        self._calls = itertools.count()
        self.reports: list[Report] = []
        self.__name__ = type(self).__name__
        _claim_whole_programs()

    def __call__(self, program: Any) -> Any:
        number = next(self._calls)
        try:
            first = next(iter(self._paths.values()))
            path = Path(first.parent, f"{first.stem}_{number:03}{first.suffix}")
            self.reports.append(draw_graph(program, path, formats=self._paths, **self._options))
        except Exception as error:
            message = (
                f"DrawGraphPass drew nothing on call {number}: {type(error).__name__}: {error}"
            )
            warnings.warn(message, TorchGraphvizWarning, stacklevel=2)
        base = sys.modules.get("executorch.exir.pass_base")
        if hasattr(program, "graph_signature") and base:
            return base.ExportedProgramPassResult(program, False)
        from torch.fx.passes.infra.pass_base import PassResult

        return PassResult(program, False)


def _claim_whole_programs() -> None:
    """ExecuTorch hands over the weights only to instances of its base class."""
    try:
        from executorch.exir.pass_base import ExportedProgramPassBase
    except ImportError:
        return
    ExportedProgramPassBase.register(DrawGraphPass)
