"""Enters the linked ops into the ledger, and notes how their forms differ."""

from collections.abc import Iterator
from itertools import zip_longest

from torchgraphviz.compare.change import NO_DELEGATE, Aspect, Change
from torchgraphviz.compare.ends import compare_ends, paired_ends, tensor_facts
from torchgraphviz.compare.ledger import Ledger, Noteworthy, State, Subject, change_of
from torchgraphviz.compare.steps import Link, Step, grouped
from torchgraphviz.compare.trust import link_key, trusted_pairs
from torchgraphviz.compare.wiring import REWRITTEN, LinkEvidence, Mismatch, WiringCheck
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import listed

_SAME_OP = "The other side has {} under another name, or fused with its neighbours."


def compare_ops(ledger: Ledger) -> None:
    """The links and the ends. Of a program and a backend's form, the program is the old side."""
    pairs = ledger.pairs
    wiring = WiringCheck(pairs, ledger.channels_moved)
    place = {op.id: index for index, op in enumerate(pairs.new.graph.ops)}
    links = sorted(pairs.links, key=lambda link: place[link.new.op.id])
    checked = [(link, wiring.check_link(link)) for link in links]
    ends = [(name, old, new, wiring.check_end(old, new)) for name, old, new in paired_ends(pairs)]
    # QNN's wrappers have the names of their nodes, and only a file has lost them.
    if pairs.crosses_backend and pairs.new.graph.stage == "file":
        ledger.trusted = trusted_pairs(pairs, checked, (evidence for *_, evidence in ends))
    else:
        ledger.trusted.update(map(link_key, links))
    for link, evidence in checked:
        _settle_link(link, evidence, ledger)
    for name, old, new, evidence in ends:
        known, reasons = _sorted_out(evidence, True, ledger)
        for aspect, before, after in known:
            change = Change("tensor", aspect, name, "", old.tensor, new.tensor, before, after)
            ledger.settle("output", "different", name, name, change=change)
        if not known:
            state: State = "hidden" if reasons else "equal"
            ledger.settle("output", state, name, name, next(iter(reasons), ""))
    compare_ends(ledger, wiring)
    if not pairs.crosses_backend:
        _compare_tensors(ledger, wiring)


def _settle_link(link: Link, evidence: LinkEvidence, ledger: Ledger) -> None:
    old, new = link.old.op, link.new.op
    is_sure = evidence.is_same_op and link_key(link) in ledger.trusted
    known, reasons = _sorted_out(evidence, is_sure, ledger)
    for aspect, before, after in known:
        change = change_of(
            aspect, evidence.changed_op or old, new, before, after, group_text=new.title
        )
        ledger.add_change("op", change)
    for name in evidence.dropped:
        note = Noteworthy(f"The argument `{name}` of {{}} is dropped.")
        ledger.settle("op", "explained", old.id, new.id, note)
    state: State
    if reasons:
        state, reason = "hidden", reasons[-1]
    elif old.target == new.target and not link.is_split:
        state, reason = "equal", ""
    else:
        state, reason = "explained", _SAME_OP
    for first, second in zip_longest(link.old.ops, link.new.ops):
        ledger.settle("op", state, first.id if first else "", second.id if second else "", reason)


def _sorted_out(
    evidence: LinkEvidence, is_sure: bool, ledger: Ledger
) -> tuple[list[tuple[Aspect, str, str]], list[str]]:
    """The differences that are known, one for each aspect, and why the rest is hidden.

    What the check consumed is settled here too.
    """
    pairs = ledger.pairs
    reasons = list(evidence.unknown)

    def is_known(mismatch: Mismatch) -> bool:
        if not pairs.crosses_backend:
            return True
        if mismatch.aspect == "inputs" and not pairs.new.is_fully_described:
            return False
        return is_sure and not mismatch.may_be_lowering and ledger.trusted >= set(mismatch.rests_on)

    known = [mismatch for mismatch in evidence.mismatches if is_known(mismatch)]
    if pairs.crosses_backend and (len(known) < len(evidence.mismatches) or not is_sure):
        reasons.append(REWRITTEN)
    for side, tensor in evidence.consumed:
        if tensor.is_stored:
            ledger.settle_on(side, "value", "explained", tensor.id, "{} are compared as numbers.")
        elif tensor.op_id not in side.link and side.views.is_transparent:
            ledger.settle_on(side, "op", "explained", tensor.op_id, "What {} give is followed.")
    merged = []
    for aspect, alike in grouped((mismatch.aspect, mismatch) for mismatch in known).items():
        olds, news = zip(
            *dict.fromkeys((mismatch.old, mismatch.new) for mismatch in alike), strict=True
        )
        merged.append((aspect, ", ".join(olds), ", ".join(news)))
    return merged, reasons


def _compare_tensors(ledger: Ledger, wiring: WiringCheck) -> None:
    """The dtype, layout and shape of each result and weight."""
    pairs = ledger.pairs
    for old_id, new_id in pairs.tensors:
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        # A backend has its own layout for a weight, whose values are compared as its op reads them.
        if old.role in ("input", "state") or (old.is_stored and pairs.has_backend_form):
            continue
        subject: Subject = "value" if old.is_stored else "op"
        ids = (old_id, new_id) if old.is_stored else (old.op_id, new.op_id)
        for aspect, before, after in tensor_facts(old, new, pairs, wiring.symbols):
            change = change_of(aspect, old, new, before, after)
            ledger.settle(subject, "different", *ids, change=change)


def note_forms(ledger: Ledger) -> None:
    """How an op is spelled, who runs it and in what precision."""
    for link in ledger.pairs.links:
        for change in _form_changes(link, ledger):
            if change.old != change.new:
                ledger.add_change("op", change, "explained", "{} take another form.")


def _form_changes(link: Link, ledger: Ledger) -> Iterator[Change]:
    old = link.old.op
    new = link.new.op
    pairs = ledger.pairs
    is_respelled = old.kind != new.kind or link.is_split
    if is_respelled and old.spec.is_kernel == new.spec.is_kernel and not pairs.crosses_backend:
        steps = link.old, link.new
        before, after = (listed(dict.fromkeys(op.title for op in step.ops)) for step in steps)
        group_text = f"{_title(link.old)} → {_title(link.new)}"
        yield change_of("op", old, new, before, after, group_text=group_text)
    backends = _backend(link.old, pairs.old.graph), _backend(link.new, pairs.new.graph)
    if old.precision != new.precision and "compute" in (old.role, new.role):
        # Pieces pass floats to each other, as the whole op did within itself.
        edges = _encoded_edges(link.old, pairs.old.graph), _encoded_edges(link.new, pairs.new.graph)
        is_seen = not link.is_split or edges[0] != edges[1] or backends[0] != backends[1]
        if "unknown" in (old.precision, new.precision):
            reason = "It is not known whether {} compute in float."
            ledger.settle("op", "hidden", old.id, new.id, reason)
        elif {old.precision, new.precision} == {"float", "quantized"} and is_seen:
            texts = (str(old.precision), str(new.precision))
            is_float = new.precision == "float"
            yield change_of(
                "precision", old, new, *texts, group_text=new.title, is_fallback=is_float
            )
    before, after = (backend or NO_DELEGATE for backend in backends)
    yield change_of(
        "backend", old, new, before, after, group_text=new.title, is_fallback=not backends[1]
    )


def _title(step: Step) -> str:
    return step.op.title if sum(op.role == "compute" for op in step.ops) < 2 else "pieces"


def _encoded_edges(step: Step, graph: Graph) -> tuple[int, int]:
    read = {operand.tensor for operand in step.operands if operand.encoding}
    return len(read), sum(bool(graph.tensor[id].encodings) for id in step.results)


def _backend(step: Step, graph: Graph) -> str | None:
    """A step has left its delegate if any piece that computes has."""
    working = [op for op in step.ops if op.role == "compute"] or step.ops
    backends = [graph.scope[op.scope].backend for op in working]
    return None if None in backends else backends[0]
