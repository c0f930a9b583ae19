"""`check`: runs the rules of `checks/` on a program, and on its measurement if there are inputs."""

from collections.abc import Sequence

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.argument_types import Batches, DataFiles, FloatModel, Program
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import require_inputs
from torchgraphviz.ir.finding import Findings
from torchgraphviz.jobs.measure import measure_each
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.run import open_runnable


def check(
    program: Program,
    *,
    ignore: Sequence[str] = (),
    sizes: Sizes | None = None,
    inputs: Batches | None = None,
    reference: FloatModel | None = None,
    method: str | None = None,
    names: Program | None = None,
    weights: DataFiles = (),
    float16: bool = False,
) -> Findings:
    """Look for faults in a program's quantization. Errors come first.

    Args:
        program: Anything that `read` takes.
        ignore: Rules to skip, each as `rule` or `rule:glob`. A glob matches a tensor's name, its
            id, or a module that it is in.
        sizes: Values for symbolic sizes by name, or shapes by input name.
        inputs: Batches to run the program on, as for `measure`. They add the rules that need data.
        reference: The float program or `nn.Module` to compare the outputs with. Needs `inputs`.
        method: Which of several methods to run `inputs` through.
        names: For a `.pte`, where to take module paths and source lines from, as for `read`.
        weights: For a `.pte`, the `.ptd` files that do not lie beside it.
        float16: Look at a float32 program as a backend that computes in float16 would. Needs
            `inputs`. A half program is always looked at so.
    """
    require_inputs(inputs, reference=reference, method=method, float16=float16 or None)
    measurement = None
    if inputs is not None:
        program = open_runnable(program, method, weights, names)
        weights = ()
        (measurement,) = measure_each([program], inputs, reference=reference, float16=float16)
    with collector_paused():
        graph = read(program, sizes=sizes, names=names, weights=weights)
        return Findings(run_checks(graph, ignore, measurement))
