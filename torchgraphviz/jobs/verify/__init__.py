"""`verify`: whether a .pte is the program that it was lowered from. Only a run passes it.

verifier.py     takes the steps below in turn, and gives the verdict
audit.py        reads both, and finds what differs without running anything
trial.py        chooses the inputs for one method, and says what its runs showed
method_run.py   feeds batches to the runtime, as an application would
traced.py       finds the places where the runtime's trace can be held against the program
piecewise.py    compares one call at those places
coverage.py     says at which ops a difference would have shown
probing.py      tries the ops that reading could not match alone, with unrounded.py
suspects.py     ranks those ops, for the message
result.py       the `Verification`
"""

import os
from collections.abc import Sequence

from torchgraphviz.argument_types import Batches, DataFiles, Program
from torchgraphviz.jobs.verify.result import Verification

DEFAULT_TIMEOUT = 600.0


def verify(
    path: str | os.PathLike[str],
    program: Program,
    inputs: Batches | None = None,
    *,
    run: bool = True,
    weights: DataFiles = (),
    method: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    ignore: Sequence[str] = (),
) -> Verification:
    """Say whether a `.pte` is the program that it was lowered from: passed, failed or inconclusive.

    It reads both, and then runs the file on ExecuTorch's runtime, in another process, against the
    program. Only a run passes a file. Running loads a `.pt2` with torch, which trusts it.

    Args:
        path: The `.pte` file.
        program: Anything that `measure` takes. Whatever else `read` takes can only fail the file.
        inputs: A tuple of arguments, a dict of them, or an iterable of either. For several
            methods, a dict from each method's name to its batches. By default, the program's
            example inputs, and seeded random ones where those cannot tell.
        run: If False, it only reads, and the outcome is failed or inconclusive.
        weights: `.ptd` files that do not lie beside the `.pte`.
        method: Which of the file's methods to run, and which a program with only one stands for.
        timeout: Seconds that the runtime may take in all.
        ignore: Findings to leave out, as for `check`.
    """
    from torchgraphviz.jobs.verify.verifier import verify_file

    return verify_file(path, program, inputs, run, weights, method, timeout, ignore)
