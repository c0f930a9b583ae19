"""The places where a run of a file can be held against its program.

The runtime traces the result of each instruction: a portable op, or a whole delegate. Where that
is one of the program's tensors, or a view of one, it is a place. What lies between is a piece.
"""

import contextlib
from collections.abc import Callable, Collection, Container, Hashable
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.encodings import encodings_at
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.steps import grouped
from torchgraphviz.compare.views import CannotFollow, Trail, with_channels_moved
from torchgraphviz.dialects import backend_named
from torchgraphviz.ir import Array, Encoding, Graph, Op, Operand, Tensor, is_real
from torchgraphviz.ir.encoding import have_same_scales
from torchgraphviz.ir.graph import backend_of


class TracedPlace(NamedTuple):
    instruction: int
    position: int
    """Among the instruction's results, counted back from the last."""
    shipped: Tensor
    tensor: Tensor
    """The program's."""
    order: Array | None
    """The position of each traced value in the program's tensor. None if they are in order."""
    encoding: Encoding | None
    """What both have rounded the tensor to by the time that it is traced."""


def places_in(ledger: Ledger, method: str) -> list[TracedPlace]:
    """`method` is the file's. They come in the order in which the runtime reaches them."""
    program, shipped = ledger.pairs.old, ledger.pairs.new
    trusted = filter(ledger.trusted.__contains__, ledger.pairs.tensors)
    partners = grouped((new_id, program.graph.tensor[old_id]) for old_id, new_id in trusted)
    places: dict[str, TracedPlace] = {}
    orders: dict[Hashable, Array | None] = {}
    for instruction in (
        instruction for instruction in shipped.graph.instructions if instruction.method == method
    ):
        for position, id in enumerate(instruction.results, -len(instruction.results)):
            if (traced := shipped.graph.tensor.get(id)) is None:
                continue
            trail = shipped.views.trail(Operand("", id))
            for tensor in partners.get(trail.source.id, ()):
                if tensor.id in places or not _is_computed(tensor, program.graph):
                    continue
                encoding = _shared_rounding(tensor, trail, ledger)
                if encoding or is_real(tensor.dtype) == is_real(traced.dtype):
                    with contextlib.suppress(CannotFollow):
                        order = _order(tensor, trail, ledger, orders)
                        place = instruction.index, position, traced, tensor, order, encoding
                        places[tensor.id] = TracedPlace(*place)
    return list(places.values())


def _shared_rounding(tensor: Tensor, trail: Trail, ledger: Ledger) -> Encoding | None:
    """The encoding of the program's tensor that the file's has been rounded to, if any."""
    read = ledger.pairs.new.views.read_as(Operand("", trail.end.id, _stored_as(trail.end)))
    rounding = read or next(filter(None, map(_stored_as, (trail.source, *trail.views))), None)
    encodings = [encoded.encoding for encoded in encodings_at(tensor, ledger.pairs.old)]
    if rounding is None and not encodings_at(trail.source, ledger.pairs.new):
        # The file will not round it later, so a compiled delegate has done so inside.
        return next((encoding for encoding in encodings if encoding.is_static), None)
    return next(
        (encoding for encoding in encodings if rounding and have_same_scales(encoding, rounding)),
        None,
    )


def _is_computed(tensor: Tensor, graph: Graph) -> bool:
    """Whether it gets a value of its own, once in a run, that something needs."""
    op = graph.producer(tensor.id)
    scope = graph.scope[tensor.scope]
    while scope.parent and scope.kind != "loop":
        scope = graph.scope[scope.parent]
    is_read = bool(graph.consumers(tensor.id)) or tensor.id in graph.returned
    return op is not None and op.role == "compute" and is_read and scope.kind != "loop"


def _stored_as(tensor: Tensor) -> Encoding | None:
    is_rounded = tensor.encodings and not is_real(tensor.dtype)
    return tensor.encodings[0] if is_rounded and tensor.encodings[0].is_static else None


def _order(
    tensor: Tensor, trail: Trail, ledger: Ledger, known: dict[Hashable, Array | None]
) -> Array | None:
    program, shipped = ledger.pairs.old.views, ledger.pairs.new.views
    moves = shipped.moves(trail)
    moved = ledger.channels_moved.get(trail.source.id)
    if moved is None:
        raise CannotFollow
    if not moves and not moved:
        return None
    shape = program.shape(tensor)
    key = shape, moved, moves, tuple(tensor.shape for tensor in (trail.source, *trail.views))
    if key not in known:
        numbers = np.arange(np.prod(shape, dtype=int), dtype=np.int32)
        order = shipped.followed(with_channels_moved(numbers.reshape(shape), moved), trail).ravel()
        known[key] = None if np.array_equal(order, numbers) else order
    if known[key] is not None and not all(isinstance(size, int) for size in tensor.shape or ()):
        raise CannotFollow  # The order holds only at the largest size.
    return known[key]


def piece_before(id: str, graph: Graph, starts: Container[str] = ()) -> list[Op]:
    """The ops that make a tensor out of the inputs, or out of the tensors in `starts`."""
    ops: dict[str, Op] = {}
    pending = [id]
    while pending:
        op = graph.producer(pending.pop())
        if op and op.id not in ops:
            ops[op.id] = op
            pending += [operand.tensor for operand in op.operands if operand.tensor not in starts]
    return list(ops.values())


def inexact_tensors(ledger: Ledger, places: Collection[TracedPlace]) -> tuple[set[str], set[str]]:
    """The program's and the file's tensors whose piece may rightly be less exact than float32.

    The program says where half precision is meant, and the file where integers are.
    """
    program, shipped = ledger.pairs.old.graph, ledger.pairs.new.graph

    def is_half(op: Op) -> bool:
        ids = (*op.results, *(operand.tensor for operand in op.operands))
        return any(program.tensor[id].dtype in ("float16", "bfloat16") for id in ids)

    def is_inexact(op: Op) -> bool:
        backend = backend_of(op, shipped)
        if backend and not backend_named(backend).is_fully_described:
            return True
        return bool(backend or op.spec.is_kernel) and any(
            operand.encoding for operand in op.operands
        )

    olds = _downstream(is_half, program, {place.tensor.id for place in places})
    news = _downstream(is_inexact, shipped, {place.shipped.id for place in places})
    return olds, news


def _downstream(is_source: Callable[[Op], bool], graph: Graph, starts: Container[str]) -> set[str]:
    """The results of such ops, and all that follow from those before the next of `starts`."""
    reached: set[str] = set()
    for op in graph.ops:
        read = (operand.tensor for operand in op.operands)
        if is_source(op) or any(id in reached and id not in starts for id in read):
            reached.update(op.results)
    return reached
