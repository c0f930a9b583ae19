"""How values pass from op to op: through views, clamps and ops that run as one."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.families import ACTIVATIONS, KEEPS_VALUES, REARRANGING
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.sizes import Size
from torchgraphviz.ir.tensor import Tensor

_FUSED_WITH_ANY = ACTIVATIONS | REARRANGING | {"batch_norm", "dropout"}
_Key = TypeVar("_Key", bound=Hashable)


def fused_next(op: Op, graph: Graph, also: Collection[str] = ()) -> Op | None:
    """The op that runs as one with this one, since nothing is quantized or kept between them.

    That is an activation, a batch norm, a view, or the addition of a product's bias, or an op of
    one of the families in `also`.
    """
    if not op.results or own_encoding(op, graph) or op.results[0] in graph.returned:
        return None
    readers = graph.consumers(op.results[0])
    if len(readers) != 1 or not readers[0].results:
        return None
    reader = readers[0]
    if reader.family == "add":
        # Lowering puts views between a product and its bias.
        *_, source = upstream(Operand("", op.results[0]), graph, REARRANGING)
        maker = graph.producer(source.tensor)
        return reader if maker and maker.family == "matmul" else None
    return reader if reader.family in _FUSED_WITH_ANY or reader.family in also else None


def writes_in_place(op: Op) -> bool:
    return bool(op.spec.writes) or (op.title.endswith("_") and not op.title.endswith("__"))


def own_encoding(op: Op, graph: Graph) -> Encoding | None:
    """That of its first quantized result. A dynamic one belongs to the op that reads the tensor."""
    for id in op.results:
        for encoding in graph.tensor[id].encodings:
            if encoding.scheme != "dynamic" and not encoding.is_off:
                return encoding
    return None


def written_as(op: Op, graph: Graph, also: Collection[str] = ()) -> Encoding | None:
    """The op's own encoding, or that of the last op which is fused with it."""
    return own_encoding(last_fused(op, graph, also), graph)


def last_fused(op: Op, graph: Graph, also: Collection[str] = ()) -> Op:
    while later := fused_next(op, graph, also):
        op = later
    return op


def read_as(operand: Operand, graph: Graph) -> Encoding | None:
    """The operand's encoding, also where views lie between its DQ and the op."""
    return last_rounded(operand, graph).encoding


def last_rounded(
    operand: Operand, graph: Graph, viewed: Mapping[str, Operand] | None = None
) -> Operand:
    """Walks back through the ops that keep values, to the first operand with an encoding.

    Without any, it ends at one that has none. `viewed` has further steps to take: by a tensor's
    id, the operand that it is a view of.
    """
    while not operand.encoding:
        if viewed and operand.tensor in viewed:
            operand = viewed[operand.tensor]
            continue
        maker = graph.producer(operand.tensor)
        if not (maker and maker.family in KEEPS_VALUES and maker.operands):
            break
        operand = maker.operands[0]
    return operand


def upstream(operand: Operand, graph: Graph, through: Collection[str]) -> Iterator[Operand]:
    """The operand, then the first operand of each op of these families that led to it."""
    yield operand
    while (op := graph.producer(operand.tensor)) and op.family in through and op.operands:
        operand = op.operands[0]
        yield operand


def made_by(id: str, graph: Graph, families: Collection[str], through: Collection[str]) -> bool:
    """Whether an op of these families gave the tensor, with only ops of `through` after it."""
    *_, made = upstream(Operand("", id), graph, through)
    maker = graph.producer(made.tensor)
    return maker is not None and maker.family in families


def result_bounds(op: Op) -> tuple[float, float]:
    """What a clamping or squashing op keeps its result within. Infinite for any other."""
    low, high = op.spec.bounds or (-math.inf, math.inf)
    if op.family != "clamp":
        return low, high
    given_low = op.arguments.get("min", op.arguments.get("min_val", low))
    given_high = op.arguments.get("max", op.arguments.get("max_val", high))
    return (
        given_low if isinstance(given_low, int | float) else -math.inf,
        given_high if isinstance(given_high, int | float) else math.inf,
    )


def permutation(op: Op, rank: int) -> tuple[int, ...] | None:
    """The input's axis for each axis of a transposing op's result. None if unknown."""
    axes = list(range(rank))
    given = [value for value in list(op.arguments.values())[1:] if isinstance(value, int | tuple)]
    if op.kind in ("t", "numpy_t") or rank < 2:
        return tuple(reversed(axes))
    match [-2, -1] if op.kind == "mt" else given:
        case [int(source), int(target)] if op.kind in ("movedim", "moveaxis"):
            axes.insert(target % rank, axes.pop(source % rank))
        case [int(first), int(second)] if op.kind != "permute":
            axes[first % rank], axes[second % rank] = second % rank, first % rank
        case [tuple(order)]:
            axes = [axis % rank for axis in order if isinstance(axis, int)]
        case _:
            return None
    return tuple(axes) if sorted(axes) == list(range(rank)) else None


def same_axis(
    axis: int, op: Op, start: tuple[Size, ...], end: tuple[Size, ...], backwards: bool = False
) -> int | None:
    """Follows an axis through a view, from the shape `start` to `end`. None if it is broken up."""
    if not 0 <= axis < len(start):
        return None
    if op.family == "transpose":
        order = permutation(op, len(start))
        if order is None:
            return None
        return order[axis] if backwards else order.index(axis)
    if op.family != "reshape":
        return axis if start == end else None

    def leading(shape: tuple[Size, ...], count: int) -> object:
        """What lies before an axis, however it is split or joined."""
        numbers = [size for size in shape[:count] if isinstance(size, int)]
        return math.prod(numbers), [size for size in shape[:count] if isinstance(size, str)]

    for candidate, size in enumerate(end):
        if size == start[axis] and leading(end, candidate) == leading(start, axis):
            return candidate
    return None


class DisjointSets(Generic[_Key]):
    """Things that are joined into sets. A set goes by the first of its members that was seen."""

    def __init__(self, keys: Iterable[_Key] = ()) -> None:
        self._leaders = {key: key for key in keys}
        self._order = {key: number for number, key in enumerate(self._leaders)}

    def leader(self, key: _Key) -> _Key:
        self._order.setdefault(key, len(self._order))
        while (above := self._leaders.setdefault(key, key)) != key:
            self._leaders[key], key = self._leaders[above], above
        return key

    def join(self, first: _Key, second: _Key) -> None:
        earlier, later = sorted(map(self.leader, (first, second)), key=self._order.__getitem__)
        self._leaders[later] = earlier


def is_written_before_it_is_read(state: Tensor, graph: Graph) -> bool:
    """Whether it is a blank cache, of which attention reads only the positions written so far."""
    if state.stats and state.stats.low != state.stats.high:
        return False  # It may have been filled with a prompt.
    versions, is_read = {state.id}, False
    for op in graph.ops:
        if op.family in ("size", "noise") or versions.isdisjoint(id for _, id in op.references()):
            continue
        if op.family == "attention" and "start_pos" in op.arguments:
            is_read = True
        elif op.family in ("update_cache", "getitem", "write"):
            versions.update(op.results)
        else:
            return False
    return is_read
