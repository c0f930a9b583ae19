"""What no check has settled: it stays different, unless there is a reason why it proves nothing."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal

from torchgraphviz.compare.change import Change
from torchgraphviz.compare.ledger import Ledger, Subject
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.views import holds_every_value
from torchgraphviz.compare.wiring import REWRITTEN
from torchgraphviz.ir import Op, Tensor
from torchgraphviz.ir.families import HAS_WEIGHTS, LAYERS
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted, encoding_text, listed, shape_text, type_text

_Kind = Literal["op", "tensor"]
_NOT_FOUND = "The values of {} are in one of the two, and were not found in the other."


def excuse_unpaired_ops(ledger: Ledger) -> None:
    """A backend's form has no dead ops, and has its own ops in place of some of the program's."""
    pairs = ledger.pairs
    if not pairs.has_backend_form:
        return
    compiled = compiled_delegates(pairs)
    for side in (pairs.old, pairs.new):
        for op in side.ops:
            is_needed = op.id in side.views.needed
            if is_needed and pairs.crosses_backend and _is_lone_narrowing(op, side, pairs):
                _list_op(op, side, ledger, {})
            elif ledger.is_settled("op", side, op.id):
                continue
            elif not is_needed:
                ledger.settle_on(side, "op", "explained", op.id, "No output needs {}.")
            elif compiled:
                reason = f"What is inside {compiled} is compiled, which may hide {{}}."
                ledger.settle_on(side, "op", "hidden", op.id, reason)
            elif pairs.crosses_backend:
                ledger.settle_on(side, "op", "hidden", op.id, REWRITTEN)
            elif side.views.is_view(op):
                ledger.settle_on(side, "op", "explained", op.id, "{} serve an op that differs.")


def compiled_delegates(pairs: Correspondence) -> str:
    """Such as `2 delegates of QnnBackend`, for those without a partner. Empty if there is none."""
    backends = [
        backend_of(op, side.graph) or ""
        for side in (pairs.old, pairs.new)
        for op in side.ops
        if op.family == "delegate" and op.id not in side.link
    ]
    count = counted(len(backends), "delegate")
    return f"{count} of {listed(dict.fromkeys(backends))}" if backends else ""


def _is_lone_narrowing(op: Op, side: Side, pairs: Correspondence) -> bool:
    """Whether it rounds to a 16-bit float, where the other side has no such tensor at all."""
    if op.family != "cast" or not op.results or not op.operands:
        return False
    source, result = side.graph.tensor[op.operands[0].tensor], side.graph.tensor[op.results[0]]
    if result.dtype not in ("float16", "bfloat16") or holds_every_value(result.dtype, source.dtype):
        return False
    return pairs.is_fully_described and result.dtype not in pairs.other(side).dtypes


def excuse_unpaired_values(ledger: Ledger) -> None:
    """A backend may have worked a stored value into others, but it loses no layer's weight."""
    pairs = ledger.pairs
    if not pairs.has_backend_form:
        return
    is_compiled = bool(compiled_delegates(pairs))
    for side in (pairs.old, pairs.new):
        other = pairs.other(side)
        loose = (
            tensor
            for tensor in other.tensors
            if tensor.is_static and tensor.id not in other.partner
        )
        spare = sum(
            other.views.count(tensor.id) or 0
            for tensor in loose
            if _is_unexplained(tensor, other, ledger)
        )
        for tensor in _unsettled(ledger, "value", side):
            readers = [op for op in side.views.readers(tensor.id) if op.id in side.views.needed]
            is_weight = any(op.family in LAYERS | HAS_WEIGHTS for op in readers)
            is_missing = is_weight and (side.views.count(tensor.id) or 0) > max(spare, 1)
            is_blank = tensor.stats is not None and tensor.stats.low == tensor.stats.high == 0
            if not readers and tensor.id not in side.graph.returned and tensor.role != "state":
                ledger.settle_on(side, "value", "explained", tensor.id, "No output needs {}.")
            elif is_blank and is_weight and all(op.id in side.link for op in readers):
                ledger.settle_on(side, "value", "explained", tensor.id, "{} hold only zeros.")
            elif is_compiled or (pairs.crosses_backend and (is_blank or not is_missing)):
                ledger.settle_on(side, "value", "hidden", tensor.id, _NOT_FOUND)


def _is_unexplained(tensor: Tensor, side: Side, ledger: Ledger) -> bool:
    subject: Subject = "value" if tensor.is_stored else "op"
    return ledger.state(subject, side, tensor.op_id) in ("hidden", "different")


def list_the_rest(ledger: Ledger, side: Side, subjects: Iterable[Subject]) -> None:
    """Each thing that is still unsettled gets its entry, as added or removed."""
    pairs = ledger.pairs
    is_new = side is pairs.new
    near = {} if is_new else _neighbours(side)
    ops = {op.id: op for op in side.ops if not ledger.is_settled("op", side, op.id)}
    for op in ops.values():
        _list_op(op, side, ledger, near)
    for subject in subjects:
        for tensor in _unsettled(ledger, subject, side):
            # An op's own weights and results, and their encodings, are not listed again.
            owners = {tensor.op_id}
            if tensor.is_stored:
                owners = {op.id for op in side.views.readers(tensor.id)} or owners
            is_lone_source = tensor.role != "activation" and tensor.id not in side.partner
            change = None
            if not owners <= ops.keys() and not (subject == "encoding" and is_lone_source):
                text = f"{tensor.role} {_tensor_text(tensor)}"
                change = one_sided(tensor, text, tensor.role, is_new, near)
            ledger.settle_on(side, subject, "different", tensor.id, change=change)
    for method in side.graph.methods:
        if not ledger.is_settled("method", side, method):
            change = _lone_change("op", method, "", "", "a method", "method", is_new)
            ledger.settle_on(side, "method", "different", method, change=change)
    for name, old, new in pairs.outputs():
        if (output := new if is_new else old) and not (old and new):
            change = _lone_change("tensor", name, "", "", output.literal, "output", is_new)
            if output.operand:
                tensor = side.graph.tensor[output.operand.tensor]
                text = f"{tensor.name} {_tensor_text(tensor)}"
                change = dataclasses.replace(
                    one_sided(tensor, text, "output", is_new, near), name=name
                )
            ledger.settle_on(side, "output", "different", name, change=change)


def _unsettled(ledger: Ledger, subject: Subject, side: Side) -> list[Tensor]:
    if subject == "input":
        tensors = [tensor for method in side.methods for tensor in side.graph.inputs_of(method)]
    elif subject == "value":
        tensors = [tensor for tensor in side.tensors if tensor.is_stored]
    else:
        tensors = [tensor for tensor in side.tensors if tensor.encodings]
    return [tensor for tensor in tensors if not ledger.is_settled(subject, side, tensor.id)]


def _list_op(op: Op, side: Side, ledger: Ledger, near: Mapping[str, str]) -> None:
    tensors = side.graph.tensor
    parts = [" ".join([op.title, *(_tensor_text(tensors[id]) for id in op.results[:1])])]
    for tensor in (tensors[operand.tensor] for operand in op.operands):
        if tensor.is_stored and tensor.id not in side.partner:
            parts.append(f"{tensor.name} {_tensor_text(tensor)}")
    change = one_sided(op, "; ".join(parts), op.title, side is ledger.pairs.new, near)
    ledger.add_change("op", change)


def one_sided(
    item: Op | Tensor, text: str, group_text: str, is_new: bool, near: Mapping[str, str]
) -> Change:
    kind: _Kind = "op" if isinstance(item, Op) else "tensor"
    change = _lone_change(kind, item.name, item.module, item.id, text, group_text, is_new)
    return dataclasses.replace(change, near_id=near.get(item.id, ""))


def _lone_change(
    kind: _Kind, name: str, module: str, id: str, text: str, group_text: str, is_new: bool
) -> Change:
    if is_new:
        return Change(kind, "added", name, module, "", id, "", text, group_text=group_text)
    return Change(kind, "removed", name, module, id, "", text, "", group_text=group_text)


def _neighbours(side: Side) -> dict[str, str]:
    """The partner of the paired tensor nearest to each id: before it, or failing that after."""
    graph = side.graph
    near = dict(side.partner)
    for op in (op for op in side.ops if op.id not in side.link):
        sources = [
            operand.tensor for operand in op.operands if not graph.tensor[operand.tensor].is_stored
        ]
        if partner := next((near[id] for id in sources if id in near), None):
            near |= dict.fromkeys((op.id, *op.results), partner)
    for tensor in reversed(graph.tensors):
        if tensor.id not in near:
            results = (id for op in graph.consumers(tensor.id) for id in op.results)
            if partner := next((near[id] for id in results if id in near), None):
                near[tensor.id] = near[tensor.op_id] = partner
    return near


def _tensor_text(tensor: Tensor) -> str:
    if not tensor.encodings:
        return type_text(tensor)
    return f"{shape_text(tensor.shape)} {', '.join(map(encoding_text, tensor.encodings))}".strip()
