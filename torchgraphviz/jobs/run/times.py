"""The time of each op of a program, with PyTorch's own kernels."""

import statistics
from collections import defaultdict

from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.text import aligned
from torchgraphviz.run.engine.execution import CONTROL_FLOW
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.inputs.signature import Inputs

RUNS = 5
_CONVERSIONS = "(quantize, dequantize and their scales)"


def profile_text(model: Model, inputs: Inputs) -> str:
    """Medians over several runs, each from the program's own state."""
    runs = []
    for _ in range(RUNS):
        run = model.start(inputs)
        run.finish()
        runs.append(run.seconds)
    # The time of a branch or loop is that of the ops inside it.
    ops = [op for op in model.graph.ops if op.id in runs[0] and op.kind not in CONTROL_FLOW]
    seconds = {op.id: statistics.median(run[op.id] for run in runs) for op in ops}
    total = sum(seconds.values())
    modules: dict[str, float] = defaultdict(float)
    for op in ops:
        # Containers such as ModuleList are never called, so they are in no stack.
        paths = {path for call in op.modules for path in enclosing_paths(call.path)}
        for path in paths or [_CONVERSIONS if op.role == "folded" else "(top level)"]:
            modules[path] += seconds[op.id]

    def timed(time: float) -> list[str]:
        return [f"{time * 1e3:9.3f}", f"{time / (total or 1):6.1%}"]

    header = [f"{'ms':>9}", f"{'share':>6}"]
    ops.sort(key=lambda op: -seconds[op.id])
    by_op = [[*timed(seconds[op.id]), op.id, op.title, op.module] for op in ops]
    by_module = [[*timed(modules[p]), p] for p in sorted(modules, key=lambda p: (-modules[p], p))]
    return "\n\n".join(
        [
            f"{total * 1e3:.3f} ms in all, by the median of {RUNS} runs of each op. These are "
            "PyTorch's kernels on this computer, not a device's.",
            aligned([[*header, "id", "op", "module"], *by_op]),
            aligned([[*header, "module"], *by_module]),
        ]
    )
