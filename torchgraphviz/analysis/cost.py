"""What a graph costs: multiply-accumulates and parameter bytes, a file's size and its memory."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate

from msgspec import Struct, field
from msgspec.structs import replace

from torchgraphviz.ir import Graph, Op, Size
from torchgraphviz.ir.families import CONVOLUTIONS, MAY_MULTIPLY, axes_of
from torchgraphviz.ir.graph import MemoryPlan, Part, Slot
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.sizes import product, total

Shape = tuple[Size, ...]

NOT_PLANNED = "A delegate's own memory is not in the plan"


class Cost(Struct, frozen=True):
    """`macs` is an expression when sizes are symbolic, and None when there are none to count."""

    macs: Size | None = None
    parameter_bytes: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each dtype, as stored and without scales.

    A shared weight counts for its first reader.
    """
    uncounted: int = 0
    """How many ops may multiply matrices, though their shapes or their work are unknown."""


def op_costs(graph: Graph, only: Container[str] | None = None) -> dict[str, Cost]:
    """The cost of running each shown op once, by id. `only` narrows it to some of the ids."""
    costs = {}
    counted = set()
    for op in graph.ops:
        if not op.is_shown or (only is not None and op.id not in only):
            continue
        stored: Counter[str] = Counter()
        for tensor in (graph.tensor[operand.tensor] for operand in op.operands):
            is_parameter = tensor.is_stored and tensor.role != "state"
            weight_id = graph.first_copy(tensor.id)
            if is_parameter and weight_id not in counted and tensor.dtype and tensor.nbytes:
                counted.add(weight_id)
                stored[tensor.dtype] += tensor.nbytes
        macs = macs_of(op, graph)
        uncounted = int(macs is None and may_multiply(op))
        costs[op.id] = Cost(macs, dict(sorted(stored.items())), uncounted)
    return costs


def module_costs(graph: Graph, costs: Mapping[str, Cost]) -> dict[str, Cost]:
    """The sum for each module with all that it contains, in order of first use."""
    inside = defaultdict(list)
    for id, cost in costs.items():
        if module := graph.op[id].module:
            for path in enclosing_paths(module):
                inside[path].append(cost)
    return {path: total_cost(own_costs) for path, own_costs in inside.items()}


def total_cost(costs: Iterable[Cost]) -> Cost:
    macs, uncounted = [], 0
    stored: Counter[str] = Counter()
    for cost in costs:
        if cost.macs is not None:
            macs.append(cost.macs)
        stored.update(cost.parameter_bytes)
        uncounted += cost.uncounted
    return Cost(total(macs) if macs else None, dict(sorted(stored.items())), uncounted)


def may_multiply(op: Op) -> bool:
    return op.family in MAY_MULTIPLY


def macs_of(op: Op, graph: Graph) -> Size | None:
    if not may_multiply(op) or not op.results:
        return None
    # The arguments have the shapes that the op computes with; operands skip transposes.
    tensors = [(name, graph.tensor[id]) for name, id in op.references()]
    shapes = [
        (name, tensor.shape)
        for name, tensor in tensors
        if tensor.size is None and tensor.shape is not None
    ]
    result = graph.tensor[op.results[0]].shape
    if result is None or len(shapes) < max(sum(tensor.size is None for _, tensor in tensors), 2):
        return None
    try:
        factors = _factors(op, shapes, result)
    except LookupError:  # an op that shares a name with one of ours, and not its ranks
        return None
    return None if factors is None else product(factors)


def _factors(op: Op, named: list[tuple[str, Shape]], result: Shape) -> Shape | None:
    shapes = [shape for _, shape in named]
    if op.family == "attention":
        query, key = shapes[:2]
        # Others lay out their heads and caches in ways of their own.
        is_torch = op.target.startswith(("aten.", "torch."))
        return (*result[:-1], key[-2], total([query[-1], result[-1]])) if is_torch else None
    if op.family == "recurrent" and len(shapes[0]) == 3:
        return (*shapes[0][:2], total(product(shape) for shape in shapes if len(shape) == 2))
    if op.family == "einsum" and len(shapes) == 2:
        return _einsum_factors(str(op.arguments.get("equation")), shapes, result)
    input = dict(named)[op.argument_name("input") or ""]
    layout = op.spec.weight_layout or "?"
    if op.family == "matmul" or (op.family == "linear" and "?" in layout):
        return (*result, input[-1])
    weight = dict(named)[op.argument_name("weight") or ""]
    if "?" in layout or op.family not in CONVOLUTIONS | {"linear"}:
        return None
    if op.family == "transposed_convolution":
        # torch's weight has all input channels. The others go with channels last, and all outputs.
        return (*input, *weight[1:]) if layout.startswith("I") else (*input[:-1], *weight)
    outputs = axes_of("O", layout, len(weight))
    return (
        (*result, *(n for axis, n in enumerate(weight) if axis not in outputs)) if outputs else None
    )


def _einsum_factors(equation: str, inputs: list[Shape], result: Shape) -> Shape | None:
    terms, arrow, kept = equation.replace(" ", "").partition("->")
    if terms.count(",") != 1 or (arrow and "..." in terms and "..." not in kept):
        return None
    left, right = terms.split(",")
    head, _, tail = left.partition("...")
    sizes = dict(zip(head, inputs[0], strict=False))
    sizes.update(zip(reversed(tail), reversed(inputs[0]), strict=False))
    return (*result, *(size for axis, size in sizes.items() if axis in right and axis not in kept))


def has_delegate(graph: Graph) -> bool:
    return any(scope.kind == "delegate" for scope in graph.scopes)


def bytes_by_kind(parts: Iterable[Part]) -> list[tuple[str, int]]:
    """The largest first."""
    totals: Counter[str] = Counter()
    for part in parts:
        totals[part.kind] += part.bytes
    return totals.most_common()


def arena_bytes(plan: MemoryPlan) -> Counter[str]:
    """What the application must provide, by method."""
    totals: Counter[str] = Counter()
    for arena in plan.arenas:
        totals[arena.method] += arena.bytes
    return totals


def scratch_bytes(graph: Graph) -> Counter[str]:
    """What delegates state that they need, by method. They run in turn, and so share it."""
    most: Counter[str] = Counter()
    for scope in graph.scopes:
        most[scope.method] = max(most[scope.method], scope.scratch or 0)
    return +most


def with_live_bytes(plan: MemoryPlan) -> list[tuple[Slot, int]]:
    """Slots in the order they are first written, each with all the bytes that are then alive.

    The peak is among these, since only writing a tensor can raise the total.
    """
    by_method = defaultdict(list)
    for slot in plan.slots:
        by_method[slot.method].append(slot)
    found = []
    for slots in by_method.values():
        changes: Counter[int] = Counter()
        for slot in slots:
            changes[slot.first] += slot.bytes
            changes[slot.last + 1] -= slot.bytes
        times = sorted(changes)
        alive = dict(zip(times, accumulate(changes[time] for time in times), strict=True))
        found += [(slot, alive[slot.first]) for slot in sorted(slots, key=lambda slot: slot.first)]
    return found


def with_scale_parts(graph: Graph) -> Graph:
    """A constant turns out to be a weight's scales only once quantization is recognised."""
    if not graph.parts:
        return graph
    weights: dict[str, str] = {}
    for op in graph.ops:
        stored = [graph.tensor[id] for _, id in op.references() if graph.tensor[id].is_stored]
        if weight := next((tensor for tensor in stored if tensor.encodings), None):
            weights |= {tensor.id: weight.id for tensor in stored if tensor.is_folded}

    def settled(part: Part) -> Part:
        if part.kind != "weights" or not part.tensors or not weights.keys() >= set(part.tensors):
            return part
        owners = tuple(dict.fromkeys(weights[id] for id in part.tensors))
        return replace(part, kind="scales", tensors=owners)

    return replace(graph, parts=tuple(map(settled, graph.parts)))
