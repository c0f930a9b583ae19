"""Settles the ops that have no partner. Each is different, unless there is a reason why not."""

from collections.abc import Iterable, Mapping
from typing import Literal

from torchgraphviz.compare.ledger import Island, Ledger
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import grouped
from torchgraphviz.dialects import backend_named
from torchgraphviz.dialects.lowering import may_be_split, pieces_of
from torchgraphviz.ir import Op, Operand, Tensor
from torchgraphviz.ir.families import FILLS, LAYERS
from torchgraphviz.ir.flow import DisjointSets, writes_in_place
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted, encoding_text, listed, shape_text, type_text
from torchgraphviz.results.difference import Change

NOT_DESCRIBED = "We do not know how this backend rewrites {}."
SPLIT_UP = "Lowering may have split up or worked out {}, in a way that we do not know."


def settle_unpaired_ops(ledger: Ledger) -> None:
    pairs = ledger.pairs
    sides, leftovers = (pairs.old, pairs.new), []
    for side in sides:
        needed = side.views.needed if pairs.has_backend_form else side.graph.op
        for op in (op for op in side.ops if op.id not in side.link):
            if side.views.is_view(op):
                ledger.add_on(side, "op", "explained", op.id, "What {} rearrange is followed.")
            elif op.id not in needed:
                ledger.add_on(side, "op", "explained", op.id, "No output needs {}.")
            elif op.family in FILLS and _is_only_a_number(op, side):
                ledger.add_on(side, "op", "explained", op.id, "{} stand for numbers.")
            else:
                leftovers.append((side, op))
    reasons = _reasons_to_hide(leftovers, pairs)
    near = neighbours(pairs.old) if leftovers else {}
    for side, op in leftovers:
        if reason := reasons.get((side is pairs.new, op.id)):
            ledger.add_on(side, "op", "hidden", op.id, reason)
            continue
        # An op's own weights and results come and go with it, and are not listed again.
        tensors = side.graph.tensor
        parts = [" ".join([op.title, *(tensor_text(tensors[id]) for id in op.results[:1])])]
        weights = (tensors[o.tensor] for o in op.operands if tensors[o.tensor].is_stored)
        parts += [f"{t.name} {tensor_text(t)}" for t in weights if t.id not in side.partner]
        change = one_sided(op, op.name, "; ".join(parts), op.title, side is pairs.new, near)
        ledger.add_change("op", change)
    _settle_unpaired_weights(ledger, near)
    different = [(side, op) for side, op in leftovers if (side is pairs.new, op.id) not in reasons]
    for island in _islands(different, pairs, pairs.old) if pairs.crosses_backend else ():
        ledger.islands.append(Island(*([op for s, op in island if s is side] for side in sides)))


def _is_only_a_number(op: Op, side: Side) -> bool:
    readers = side.views.readers(op.results[0]) if op.results else []
    return side.views.is_transparent and bool(readers) and all(r.id in side.link for r in readers)


def _reasons_to_hide(
    leftovers: list[tuple[Side, Op]], pairs: Correspondence
) -> dict[tuple[bool, str], str]:
    """Why an op's want of a partner proves nothing, by whether it is the new graph's and its id."""
    reasons: dict[tuple[bool, str], str] = {}
    keys = [(side is pairs.new, op.id) for side, op in leftovers]
    compiled = [(side, op) for side, op in leftovers if op.family == "delegate"]
    if compiled:
        backends = dict.fromkeys(backend_of(op, side.graph) or "" for side, op in compiled)
        where = f"{counted(len(compiled), 'delegate')} of {listed(backends)}"
        return dict.fromkeys(keys, f"What is inside {where} is compiled, which may hide {{}}.")
    if not pairs.crosses_backend:
        return reasons
    program, lowered = (
        (pairs.new, pairs.old) if pairs.old.graph.is_backend_form else (pairs.old, pairs.new)
    )
    if not is_fully_described(lowered):
        # No backend loses a layer, but one may make layers of other ops.
        is_lost = [
            side is program and op.family in LAYERS and has_weight(op, side)
            for side, op in leftovers
        ]
        is_made = any(side is lowered and op.family in LAYERS for side, op in leftovers)
        return {
            k: NOT_DESCRIBED for k, lost in zip(keys, is_lost, strict=True) if is_made or not lost
        }
    for island in _islands(leftovers, pairs, program):
        wholes = [op for side, op in island if side is program]
        pieces = [op for side, op in island if side is lowered]
        is_write = program.views.overwritten and any(
            op.kind.endswith("_scatter") or op.family == "where" for op in pieces
        )
        if (
            is_write
            or _is_uneven_padding(pieces, lowered)
            or any(_may_have_become(op, pieces, program) for op in wholes)
        ):
            reasons |= {(side is pairs.new, op.id): SPLIT_UP for side, op in island}
    return reasons


def has_weight(op: Op, side: Side) -> bool:
    return any(side.graph.tensor[operand.tensor].is_stored for operand in op.factors)


def _is_uneven_padding(pieces: list[Op], lowered: Side) -> bool:
    """With `padding="same"` and a window of an even size, lowering pads one side beforehand."""
    if [op.family for op in pieces] != ["pad"]:
        return False
    links = (lowered.link.get(op.id) for op in lowered.views.readers(pieces[0].results[0]))
    wholes = (op for link in links if link for op in (link.old.op, link.new.op))
    return any(op.arguments.get("padding") == "same" for op in wholes)


def _may_have_become(op: Op, pieces: list[Op], program: Side) -> bool:
    if op.results and program.graph.tensor[op.results[0]].is_static and not pieces:
        return True  # A pass may have worked out its result.

    if (
        writes_in_place(op)
        and op.operands
        and program.views.source(op.operands[0].tensor) in program.views.overwritten
    ):
        return True
    is_known = bool(pieces_of(op, program.graph))
    return may_be_split(op, program.graph) and (len(pieces) > 1 or not is_known)


def _islands(
    leftovers: list[tuple[Side, Op]], pairs: Correspondence, program: Side
) -> Iterable[list[tuple[Side, Op]]]:
    """The unpaired ops of both sides that touch each other, or lie between the same pairs."""
    sets = DisjointSets[tuple[bool, str]]()

    def tensor_key(side: Side, id: str) -> tuple[bool, str]:
        id = side.views.source(id)
        if side is program and id in side.partner:
            return False, f"tensor {side.partner[id]}"
        return side is program, f"tensor {id}"

    for side, op in leftovers:
        for id in (*op.results, *(operand.tensor for operand in op.operands)):
            sets.join((side is program, op.id), tensor_key(side, id))
    outputs = [(a.operand, b.operand) for _, a, b in pairs.outputs() if a and b]
    for old, new in [*(pair for link in pairs.links for pair in link.operands), *outputs]:
        if old and new:
            sets.join(tensor_key(pairs.old, old.tensor), tensor_key(pairs.new, new.tensor))
    return grouped(
        (sets.leader((side is program, op.id)), (side, op)) for side, op in leftovers
    ).values()


def _settle_unpaired_weights(ledger: Ledger, near: Mapping[str, str]) -> None:
    """Between two programs. A backend's weights are settled where its ops read them."""
    pairs = ledger.pairs
    for side in () if pairs.has_backend_form else (pairs.old, pairs.new):
        for tensor in side.tensors:
            if not tensor.is_stored or tensor.id in side.partner:
                continue
            readers = side.graph.consumers(tensor.id)
            is_number = side.views.number(Operand("", tensor.id)) is not None
            if not readers or (any(op.id in side.link for op in readers) and not is_number):
                text, is_new = f"{tensor.role} {tensor_text(tensor)}", side is pairs.new
                near = near or neighbours(pairs.old)
                ledger.add_change(
                    "value", one_sided(tensor, tensor.name, text, tensor.role, is_new, near)
                )


def one_sided(
    item: Op | Tensor, name: str, text: str, gist: str, is_new: bool, near: Mapping[str, str]
) -> Change:
    kind: Literal["op", "tensor"] = "op" if isinstance(item, Op) else "tensor"
    if is_new:
        return Change(kind, "added", name, item.module, "", item.id, "", text, gist=gist)
    near_id = near.get(item.id, "")
    return Change(
        kind, "removed", name, item.module, item.id, "", text, "", near_id=near_id, gist=gist
    )


def neighbours(side: Side) -> dict[str, str]:
    """For each id, the partner of the nearest paired tensor: before it, or failing that after."""
    graph, near = side.graph, dict(side.partner)
    for op in (op for op in side.ops if op.id not in side.link):
        sources = [o.tensor for o in op.operands if not graph.tensor[o.tensor].is_stored]
        if partner := next((near[id] for id in sources if id in near), None):
            near |= dict.fromkeys((op.id, *op.results), partner)
    for tensor in reversed(graph.tensors):
        if tensor.id not in near:
            results = (id for op in graph.consumers(tensor.id) for id in op.results)
            if partner := next((near[id] for id in results if id in near), None):
                near[tensor.id] = near[tensor.op_id] = partner
    return near


def tensor_text(tensor: Tensor) -> str:
    if not tensor.encodings:
        return type_text(tensor)
    return f"{shape_text(tensor.shape)} {', '.join(map(encoding_text, tensor.encodings))}".strip()


def is_fully_described(side: Side) -> bool:
    """Whether we know all that the backends of these methods may do to a program."""
    names = {side.graph.scope[op.scope].backend for op in side.ops}
    names |= {op.target.partition(".")[0] for op in side.ops if op.spec.is_kernel}
    return all(backend_named(name).is_fully_described for name in names if name)
