"""`blame`: which quantization decisions hurt the output, and why.

search.py                 takes the steps below in turn
estimates.py              ranks all decisions at once, from gradients
trials.py                 measures the likeliest, each in a run of its own
evidence.py, causes.py    suspect a cause from a tensor's values, and test it by a remedy
result.py                 the `Blame`
overlay.py                how `draw_graph` shows it, with sheets.py, markdown.py and page.py
"""

from typing import TYPE_CHECKING

from torchgraphviz.argument_types import Batches, FloatModel, Program
from torchgraphviz.ir.measured import Metric
from torchgraphviz.run import require_torch

if TYPE_CHECKING:
    from torchgraphviz.jobs.blame.result import Blame


def blame(
    program: Program,
    inputs: Batches,
    *,
    reference: FloatModel | None = None,
    metric: Metric | None = None,
    top: int = 10,
    method: str | None = None,
    progress: bool | None = None,
) -> "Blame":
    """Rank the quantized activations and weights by what each does to the output, and say why.

    Args:
        program: As for `measure`, but not a `.pte`.
        inputs: As for `measure`.
        reference: The float program or `nn.Module`. It supplies the float weights that the
            program has lost, and shows whether the two differ even without quantization.
        metric: What to rank by, as for `measure`. Use `kl` for a language model.
        top: How many entries to confirm and explain.
        method: Which of several methods to run.
        progress: Whether to show progress bars. By default, only on a terminal.
    """
    require_torch()
    from torchgraphviz.jobs.blame.search import BlameSearch
    from torchgraphviz.run.engine.isolation import plain_torch
    from torchgraphviz.run.engine.model import open_model
    from torchgraphviz.run.engine.reference import open_reference

    with plain_torch():
        model = open_model(program, method)
        search = BlameSearch(model, open_reference(reference, model), metric, top, progress)
        return search.run(inputs)
