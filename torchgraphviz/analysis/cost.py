"""Multiply-accumulates and parameter bytes, from shapes alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from torchgraphviz.ir import kinds
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, enclosing_paths
from torchgraphviz.ir.sizes import Size, product, total

Shape = tuple[Size, ...]

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_WITH_ADDEND = frozenset({"addmm", "baddbmm", "addmv"})
_MATMULS = kinds.MATMULS | kinds.LINEARS | _WITH_ADDEND | {"mv", "dot", "linalg_matmul"}
_MULTIPLIES = re.compile(
    r"attention|transformer|conv(?!ert)|linear$|matmul|mm$|dot$|rnn|lstm|gru|call_delegate"
)
_CUSTOM = re.compile(r"(?!(quantized_decomposed|torchao|observer)\.).*\.")


@dataclass(frozen=True)
class Cost:
    """`macs` is an expression when sizes are symbolic, and None when there are none to count."""

    macs: Size | None = None
    parameter_bytes: Mapping[str, int] = field(default_factory=dict)
    """By dtype, as stored and without scales. A shared weight counts for its first reader."""
    uncounted: int = 0
    """How many ops may multiply matrices, though their shapes or their work are unknown."""


def op_costs(graph: Graph, only: Container[str] | None = None) -> dict[str, Cost]:
    """The cost of running each shown op once, by id. `only` narrows it to some of the ids."""
    costs, counted = {}, set()
    for op in graph.ops:
        if not op.is_shown or (only is not None and op.id not in only):
            continue
        stored: Counter[str] = Counter()
        for tensor in (graph.tensor[operand.tensor] for operand in op.operands):
            is_parameter = tensor.is_stored and tensor.role != "state"
            if is_parameter and tensor.id not in counted and tensor.dtype and tensor.nbytes:
                counted.add(tensor.id)
                stored[tensor.dtype] += tensor.nbytes
        macs = _macs(op, graph)
        may_multiply = (
            op.kind in kinds.PRODUCTS or _MULTIPLIES.search(op.kind) or _CUSTOM.match(op.kind)
        )
        costs[op.id] = Cost(
            macs, dict(sorted(stored.items())), int(macs is None and bool(may_multiply))
        )
    return costs


def module_costs(graph: Graph, costs: Mapping[str, Cost]) -> dict[str, Cost]:
    """The sum for each module with all that it contains, in order of first use."""
    inside = defaultdict(list)
    for id, cost in costs.items():
        if module := graph.op[id].module:
            for path in enclosing_paths(module):
                inside[path].append(cost)
    return {path: total_cost(each) for path, each in inside.items()}


def total_cost(costs: Iterable[Cost]) -> Cost:
    macs, uncounted = [], 0
    stored: Counter[str] = Counter()
    for cost in costs:
        macs += [] if cost.macs is None else [cost.macs]
        stored.update(cost.parameter_bytes)
        uncounted += cost.uncounted
    return Cost(total(macs) if macs else None, dict(sorted(stored.items())), uncounted)


def _macs(op: Op, graph: Graph) -> Size | None:
    # The arguments have the shapes that the op computes with; operands skip transposes.
    tensors = [graph.tensor[id] for _, id in op.references()]
    inputs = [tensor.shape for tensor in tensors if tensor.size is None]
    result = graph.tensor[op.results[0]].shape if op.results else None
    shapes = [shape for shape in inputs if shape is not None]
    if result is None or len(shapes) < max(len(inputs), 2) or op.target.startswith("tosa."):
        return None
    try:
        factors = _factors(op, shapes, result)
    except LookupError:  # an op that shares a name with one of ours, and not its ranks
        return None
    return None if factors is None else product(factors)


def _factors(op: Op, inputs: list[Shape], result: Shape) -> Shape | None:
    first, second = inputs[:2]
    is_qnn = op.target.startswith("qnn.")  # its filters are HWIO, where torch's are OIHW
    if op.kind in kinds.TRANSPOSED_CONVOLUTIONS or op.arguments.get("transposed") is True:
        return (*first[:-1], *second) if is_qnn else (*first, *second[1:])
    if op.kind in kinds.CONVOLUTIONS:
        return (*result, *(second[:-1] if is_qnn else second[1:]))
    if op.kind in _MATMULS:
        reads_second = op.kind in _WITH_ADDEND or op.kind == "fullyconnected"
        return (*result, (second if reads_second else first)[-1])
    if op.kind.startswith("scaled_dot_product"):
        return (*result[:-1], second[-2], total([first[-1], result[-1]]))
    if op.kind in _RECURRENT and len(first) == 3:
        return (*first[:2], total(product(shape) for shape in inputs if len(shape) == 2))
    if op.kind == "einsum" and len(inputs) == 2:
        return _einsum_factors(str(op.arguments.get("equation")), inputs, result)
    return None


def _einsum_factors(equation: str, inputs: list[Shape], result: Shape) -> Shape | None:
    terms, arrow, kept = equation.replace(" ", "").partition("->")
    if terms.count(",") != 1 or (arrow and "..." in terms and "..." not in kept):
        return None
    left, right = terms.split(",")
    head, _, tail = left.partition("...")
    sizes = dict(zip(head, inputs[0], strict=False))
    sizes.update(zip(reversed(tail), reversed(inputs[0]), strict=False))
    return (*result, *(size for axis, size in sizes.items() if axis in right and axis not in kept))
