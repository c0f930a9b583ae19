"""The places where a run of a file can be held against its program.

The runtime traces the result of each instruction: a portable op, or a whole delegate. Where that
is one of the program's tensors, or a view of one, it is a place. What lies between is a piece.
"""

from collections.abc import Container, Hashable
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.encodings import held_at
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.views import CannotFollow, Trail, with_channels_moved
from torchgraphviz.dialects import backend_named
from torchgraphviz.ir import Array, Encoding, Graph, Op, Operand, Tensor, is_real
from torchgraphviz.ir.dtypes import storage_bits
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
    """For each traced value, its position in the program's tensor. None if they are in order."""
    encoding: Encoding | None
    """What both have rounded the tensor to by the time that it is traced."""
    is_coarse: bool = False
    """The piece before it computes with integers or in half precision."""


def places_in(ledger: Ledger, method: str) -> list[TracedPlace]:
    """`method` is the file's. They come in the order in which the runtime reaches them."""
    program, shipped = ledger.pairs.old, ledger.pairs.new
    stand_ins = ledger.stand_ins()
    places: dict[str, TracedPlace] = {}
    orders: dict[Hashable, Array | None] = {}
    instructions = (each for each in shipped.graph.instructions if each.method == method)
    for instruction in instructions:
        for position, id in enumerate(instruction.results, -len(instruction.results)):
            if id not in shipped.graph.tensor:
                continue
            trail = shipped.views.trail(Operand("", id))
            partner = shipped.partner.get(trail.source.id) or stand_ins.get(trail.source.id)
            tensor = program.graph.tensor.get(partner or "")
            if tensor is None or tensor.id in places or not _is_computed(tensor, program.graph):
                continue
            rounding = shipped.views.read_as(
                Operand("", id, _stored_as(shipped.graph.tensor[id]))
            ) or next(filter(None, map(_stored_as, (trail.source, *trail.views))), None)
            held = (each.encoding for each in held_at(tensor, program))
            encoding = next((e for e in held if rounding and have_same_scales(e, rounding)), None)
            if encoding is None and is_real(tensor.dtype) != is_real(
                shipped.graph.tensor[id].dtype
            ):
                continue
            try:
                order = _order(tensor, trail, ledger, orders)
            except CannotFollow:
                continue
            traced = shipped.graph.tensor[id]
            places[tensor.id] = TracedPlace(
                instruction.index, position, traced, tensor, order, encoding
            )
    starts = {place.shipped.id for place in places.values()}
    return [
        place._replace(is_coarse=is_coarse(place.shipped.id, shipped.graph, starts))
        for place in places.values()
    ]


def _is_computed(tensor: Tensor, graph: Graph) -> bool:
    """Whether it gets a value of its own, once in a run, that something needs."""
    op, scope = graph.producer(tensor.id), graph.scope[tensor.scope]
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
    source = trail.source.id
    is_stand_in = source not in ledger.pairs.new.partner
    if is_stand_in and (operands := shipped.graph.op[source].operands):
        source = shipped.source(operands[0].tensor)
    moves, moved = shipped.moves(trail), ledger.channels_moved.get(source, 0)
    if not moves and not moved:
        return None
    shape = program.shape(tensor)
    key = shape, moved, moves, tuple(each.shape for each in (trail.source, *trail.views))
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
            pending += [each.tensor for each in op.operands if each.tensor not in starts]
    return list(ops.values())


def is_coarse(id: str, shipped: Graph, starts: Container[str]) -> bool:
    """Whether the piece before a file's tensor may rightly be less exact than float32."""
    for op in piece_before(id, shipped, starts):
        dtypes = (
            shipped.tensor[each].dtype for each in (*op.results, *(o.tensor for o in op.operands))
        )
        if any(is_real(dtype) and (storage_bits(dtype) or 32) < 32 for dtype in dtypes):
            return True
        backend = backend_of(op, shipped)
        if backend and not backend_named(backend).is_fully_described:
            return True
        if (backend or op.spec.is_kernel) and any(operand.encoding for operand in op.operands):
            return True
    return False
