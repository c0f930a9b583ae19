"""`locate`: which ops a backend computes differently, or fails on.

pieces.py     cuts the program into ops that can be lowered alone
search.py     lowers and runs them as `verify` would, and shrinks the program to a reproducer
result.py     the `Localization`
overlay.py    how `draw_graph` shows it, with sheets.py
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

from torchgraphviz.argument_types import Batches, Program
from torchgraphviz.errors import OptionError
from torchgraphviz.run import require_torch

if TYPE_CHECKING:
    from torchgraphviz.jobs.locate.result import Localization


def locate(
    program: Program,
    lower: Callable[[Any], Any],
    inputs: Batches | None = None,
    *,
    method: str | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> "Localization":
    """Name the ops that a backend computes differently, or shrink a program that it fails on.

    Args:
        program: As for `measure`, from before lowering.
        lower: A function from an ExportedProgram to what `to_edge_transform_and_lower` or
            `to_executorch` gives. It is called with parts of the program too.
        inputs: As for `measure`. By default, the program's example inputs.
        method: Which of several methods to take.
        time_limit: Seconds after which the best so far is returned, as it is on Ctrl-C.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    if not callable(lower):
        raise OptionError("lower must be a function that takes an ExportedProgram and lowers it.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise OptionError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    require_torch()
    from torchgraphviz.jobs.locate.search import Locator
    from torchgraphviz.run.engine.isolation import plain_torch
    from torchgraphviz.run.engine.model import open_model

    with plain_torch():
        model = open_model(program, method)
        return Locator(model, lower, inputs, time_limit or math.inf, progress).run()
