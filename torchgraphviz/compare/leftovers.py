"""What no check has settled: it stays different, unless there is a reason why it proves nothing."""

from collections.abc import Iterator, Mapping
from typing import Literal

from torchgraphviz.compare.ledger import Ledger, Subject
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.views import holds_every_value
from torchgraphviz.compare.wiring import REWRITTEN
from torchgraphviz.ir import Op, Tensor
from torchgraphviz.ir.families import HAS_WEIGHTS, LAYERS
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted, encoding_text, listed, shape_text, type_text
from torchgraphviz.results.difference import Change

_NOT_FOUND = "The values of {} are in one of the two, and were not found in the other."


def excuse_unpaired_ops(ledger: Ledger) -> None:
    """A backend's form has no dead ops, and has its own ops in place of some of the program's."""
    pairs = ledger.pairs
    if not pairs.has_backend_form:
        return
    compiled = compiled_delegates(pairs)
    for side in (pairs.old, pairs.new):
        other = pairs.other(side)
        for op in side.ops:
            if ledger.is_settled("op", side, op.id):
                continue
            if op.id not in side.views.needed:
                ledger.settle_on(side, "op", "explained", op.id, "No output needs {}.")
            elif compiled:
                reason = f"What is inside {compiled} is compiled, which may hide {{}}."
                ledger.settle_on(side, "op", "hidden", op.id, reason)
            elif not pairs.crosses_backend and side.views.is_view(op):
                ledger.settle_on(side, "op", "explained", op.id, "{} serve an op that differs.")
            elif pairs.crosses_backend and not _is_lone_narrowing(op, side, other):
                ledger.settle_on(side, "op", "hidden", op.id, REWRITTEN)
    if pairs.crosses_backend:
        _refuse_linked_narrowings(ledger)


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


def _is_lone_narrowing(op: Op, side: Side, other: Side) -> bool:
    """Whether it rounds to a 16-bit float, where the other side has no such tensor at all."""
    if op.family != "cast" or not op.results or not op.operands:
        return False
    source, result = side.graph.tensor[op.operands[0].tensor], side.graph.tensor[op.results[0]]
    if result.dtype not in ("float16", "bfloat16") or holds_every_value(result.dtype, source.dtype):
        return False
    is_described = side.is_fully_described and other.is_fully_described
    return is_described and all(tensor.dtype != result.dtype for tensor in other.graph.tensors)


def _refuse_linked_narrowings(ledger: Ledger) -> None:
    pairs = ledger.pairs
    for side in (pairs.old, pairs.new):
        for op in side.ops:
            if op.id in side.link and _is_lone_narrowing(op, side, pairs.other(side)):
                _list_op(op, side, ledger, {})


def excuse_unpaired_values(ledger: Ledger) -> None:
    """A backend may have worked a stored value into others, but it loses no layer's weight."""
    pairs = ledger.pairs
    if not pairs.has_backend_form:
        return
    is_compiled = bool(compiled_delegates(pairs))
    for side in (pairs.old, pairs.new):
        other = pairs.other(side)
        spare = sum(
            other.views.count(tensor.id) or 0
            for tensor in other.tensors
            if tensor.is_static and tensor.id not in other.partner
            if not ledger.is_settled("value" if tensor.is_stored else "op", other, tensor.op_id)
            or ledger.state("value" if tensor.is_stored else "op", other, tensor.op_id) == "hidden"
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


def list_the_rest(ledger: Ledger, with_values: bool) -> None:
    """Each thing that is still unsettled gets its entry, as added or removed."""
    pairs = ledger.pairs
    near = neighbours(pairs.old)
    subjects: list[Subject] = ["input", "encoding"]
    if with_values or not pairs.has_backend_form:
        subjects.insert(1, "value")
    for side in (pairs.old, pairs.new):
        is_new = side is pairs.new
        ops = [op for op in side.ops if not ledger.is_settled("op", side, op.id)]
        for op in ops:
            _list_op(op, side, ledger, near)
        # An op's own weights and results come and go with it, and are not listed again.
        with_ops = {op.id for op in ops}
        for subject in subjects:
            for tensor in _unsettled(ledger, subject, side):
                if subject == "value" and tensor.id in side.partner and not with_values:
                    continue
                readers = {op.id for op in side.views.readers(tensor.id)}
                is_listed = tensor.op_id in with_ops or (
                    tensor.is_stored and bool(readers) and readers <= with_ops
                )
                is_listed |= (
                    subject == "encoding"
                    and tensor.role != "activation"
                    and tensor.id not in side.partner
                )
                text = f"{tensor.role} {tensor_text(tensor)}"
                change = one_sided(tensor, tensor.name, text, tensor.role, is_new, near)
                ledger.settle_on(
                    side, subject, "different", tensor.id, "", None if is_listed else change
                )
        for method in side.graph.methods:
            if not ledger.is_settled("method", side, method):
                texts = ("", "a method") if is_new else ("a method", "")
                aspect: Literal["added", "removed"] = "added" if is_new else "removed"
                change = Change("op", aspect, method, "", "", "", *texts, gist="method")
                ledger.settle_on(side, "method", "different", method, change=change)
    for name, old, new in pairs.outputs():
        if (output := old or new) and not (old and new):
            side = pairs.old if old else pairs.new
            if output.operand:
                tensor = side.graph.tensor[output.operand.tensor]
                text = f"{tensor.name} {tensor_text(tensor)}"
                change = one_sided(tensor, name, text, "output", not old, near)
            else:
                texts = (output.literal, "") if old else ("", output.literal)
                aspect = "removed" if old else "added"
                change = Change("tensor", aspect, name, "", "", "", *texts, gist="output")
            ledger.settle_on(side, "output", "different", name, change=change)


def _unsettled(ledger: Ledger, subject: Subject, side: Side) -> Iterator[Tensor]:
    for tensor in side.tensors:
        has_it = {
            "input": tensor.role == "input" and tensor.scope in side.methods,
            "value": tensor.is_stored,
            "encoding": bool(tensor.encodings),
        }
        if has_it[subject] and not ledger.is_settled(subject, side, tensor.id):
            yield tensor


def _list_op(op: Op, side: Side, ledger: Ledger, near: Mapping[str, str]) -> None:
    tensors = side.graph.tensor
    parts = [" ".join([op.title, *(tensor_text(tensors[id]) for id in op.results[:1])])]
    for tensor in (tensors[operand.tensor] for operand in op.operands):
        if tensor.is_stored and tensor.id not in side.partner:
            parts.append(f"{tensor.name} {tensor_text(tensor)}")
    change = one_sided(op, op.name, "; ".join(parts), op.title, side is ledger.pairs.new, near)
    ledger.add_change("op", change)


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
