"""`verify`: whether the file that ships is the program that it came from."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.verification import Tally, Verification
from torchgraphviz.loading import DataFiles, data_paths, read

DEFAULT_TIMEOUT = 600.0
_NOT_RUN = "Only a run compares what the ops compute: their kinds, their arguments, their wiring."


def verify(
    path: str | os.PathLike[str],
    program: object,
    batches: object = None,
    *,
    weights: DataFiles = (),
    method: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Verification:
    """Compare a `.pte` with the program that it was lowered from.

    Every scale, zero point and stored value is compared. With `batches`, the file also runs on
    ExecuTorch's runtime, in another process, and its outputs are compared with the program's.

    Args:
        path: The `.pte` file.
        program: Anything that `read` takes. To run it, anything that `measure` takes.
        batches: A tuple of arguments, a dict of them, or an iterable of either.
        weights: `.ptd` files that do not lie beside the `.pte`.
        method: Which of several methods to run.
        timeout: Seconds that the runtime may take in all.
    """
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if method is not None and batches is None:
        raise OptionError("method is for running the file. Give inputs as well.")
    shipped = read(path, weights=weights) if isinstance(path, str | os.PathLike) else None
    if shipped is None or shipped.memory is None or not _is_pte(path):
        raise OptionError(
            "verify takes the path of a .pte first, and then the program that it came from. "
            "To compare two programs, use diff."
        )
    if batches is None:
        tally = _compared(shipped, read(program))
        tally.not_checked.append("It was not run, since no inputs were given.")
    else:
        from torchgraphviz.run import require_torch

        require_torch()
        from torchgraphviz.run.model import opened_model
        from torchgraphviz.run.runtime import compare_on_runtime

        model = opened_model(program, method)
        tally = _compared(shipped, model.graph)
        data = _data_files(os.fspath(path), data_paths(weights), shipped)
        compare_on_runtime(os.fspath(path), data, shipped, model, batches, timeout, tally)
    if not tally.outputs:
        tally.not_checked.append(_NOT_RUN)
    return Verification(
        findings=tuple(sorted(tally.findings, key=lambda each: SEVERITIES.index(each.severity))),
        outputs=tuple(tally.outputs),
        not_checked=tuple(tally.not_checked),
        encodings_compared=tally.encodings_compared,
        weights_compared=tally.weights_compared,
    )


def _compared(shipped: Graph, program: Graph) -> Tally:
    from torchgraphviz.analysis.shipped.comparison import compare_shipped

    return compare_shipped(shipped, program)


def _is_pte(path: Any) -> bool:
    """A snapshot of one has its memory plan too."""
    with open(path, "rb") as file:
        return file.read(8)[4:6] == b"ET"


def _data_files(path: str, given: Sequence[str], shipped: Graph) -> list[str]:
    """The paths of the .ptd files that reading it has used."""
    named = {os.path.basename(each): each for each in given}
    used = list(dict.fromkeys(part.file for part in shipped.parts))[1:]
    return [named.get(name, os.path.join(os.path.dirname(path), name)) for name in used]
