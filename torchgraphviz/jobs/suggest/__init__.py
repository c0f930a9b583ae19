"""Finds and applies fixes: a float model, its quantizer and batches come in, and a `Plan` goes out.

`changes.py` and `plan.py` are the plan and its file. `quantizer.py` applies one to a PT2E quantizer
and `configs.py` to a config of `quantize_`. `search.py` tries plans for real, and `cures.py` and
`allotting.py` propose them. Importing this package does not import torch.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torchgraphviz.argument_types import Batches, FloatModel, Program
from torchgraphviz.ir.measured import Metric
from torchgraphviz.jobs.suggest.goal import chosen_goal
from torchgraphviz.jobs.suggest.plan import Plan
from torchgraphviz.run import require_torch

__all__ = ["Plan", "Program", "suggest"]


def suggest(
    model: FloatModel,
    quantizer: object,
    inputs: Batches,
    *,
    target_db: float | None = None,
    metric: Metric | None = None,
    target: float | None = None,
    max_bytes: int | None = None,
    allow: Iterable[str] | None = None,
    lower: Callable[[Any], object] | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Plan:
    """Search for the changes to a quantizer that bring the model's output up to a goal.

    Args:
        model: The float program or `nn.Module`. It is not changed.
        quantizer: A PT2E quantizer, or a config for torchao's `quantize_`. It is not changed.
        inputs: As for `measure`. Every third is kept from the search, to give the plan's figures.
        target_db: The goal, as the output's SQNR against the float model.
        metric: As for `measure`.
        target: The goal, by `metric`.
        max_bytes: The most that all parameters may take when packed. Without a target, the goal
            is the best output within that size.
        allow: The actions to choose from. By default, those that the backend is known to run.
        lower: A function that lowers the quantized ExportedProgram, to prove the plan. If it
            returns an ExecuTorch program manager, the `.pte` is verified too.
        time_limit: Seconds after which no new step starts. Like Ctrl-C, it gives the best plan
            so far.
        progress: Whether to show progress bars. By default, only on a terminal.
    """
    goal = chosen_goal(target_db, metric, target, max_bytes, time_limit)
    require_torch()
    import torch

    from torchgraphviz.jobs.suggest.allotting import WeightSearch
    from torchgraphviz.jobs.suggest.configs import is_config
    from torchgraphviz.jobs.suggest.cures import QuantizerSearch
    from torchgraphviz.run.engine.isolation import plain_torch

    # Quantizers draw random inputs for the patterns that they look for.
    with plain_torch(), torch.random.fork_rng(devices=[]):
        search = WeightSearch if is_config(quantizer) else QuantizerSearch
        return search(model, quantizer, inputs, goal, allow, progress).run(lower)
