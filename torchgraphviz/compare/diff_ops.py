"""Compares paired ops: their form, arguments, operands, precision and backend."""

from collections.abc import Iterator

from torchgraphviz.compare.correspondence import Correspondence, Link
from torchgraphviz.compare.diff_arguments import argument_changes
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.compare.diff_weights import Reading, is_turned
from torchgraphviz.compare.pairing import paired_operands
from torchgraphviz.compare.steps import Step
from torchgraphviz.ir import Graph, Operand
from torchgraphviz.ir.text import encoding_text
from torchgraphviz.results.difference import NO_DELEGATE, Aspect, Change

Facts = Iterator[tuple[Aspect, str, str]]
"""An aspect, and its old and new text. Where these are equal, nothing changed."""
_PIECES_NAMED = 4


def op_changes(found: Correspondence, gaps: Gaps) -> Iterator[Change]:
    is_lowering = any(
        old.op.target != new.op.target
        or (old.op.debug_handle is None) != (new.op.debug_handle is None)
        for old, new in found.links
    )
    parameters = {t.name for t in found.old.graph.tensors if t.role == "parameter"}
    for link in found.links:
        old, new = link.old.op, link.new.op
        for aspect, before, after in (
            *_form(link),
            ("arguments", *argument_changes(link, found, is_lowering, gaps)),
            *_operands(link, found, parameters),
            *_precision(link, found, gaps),
            ("backend", _backend(link.old, found.old.graph), _backend(link.new, found.new.graph)),
        ):
            if before != after:
                gist = f"{_title(link.old)} → {_title(link.new)}" if aspect == "op" else new.title
                place = new.name, new.module, old.id, new.id
                yield Change("op", aspect, *place, before, after, gist=gist)


def _title(step: Step) -> str:
    return step.op.title if sum(op.role == "compute" for op in step.ops) < 2 else "pieces"


def _form(link: Link) -> Facts:
    """A backend's own name for an op is no change."""

    def text(step: Step) -> str:
        titles = list(dict.fromkeys(op.title for op in step.ops))
        return ", ".join(titles[:_PIECES_NAMED] + ["…"] * (len(titles) > _PIECES_NAMED))

    old, new = link.old.op, link.new.op
    if (old.kind != new.kind or link.is_split) and old.spec.is_kernel == new.spec.is_kernel:
        yield "op", text(link.old), text(link.new)


def _operands(link: Link, found: Correspondence, parameters: set[str]) -> Facts:
    """`parameters` names those of the old program, to tell another weight from a renamed one."""
    old, new = link
    is_in_order = len(old.operands) == len(new.operands) and not link.is_split
    for first, second in paired_operands(link):
        before, after = found.old.graph.tensor[first.tensor], found.new.graph.tensor[second.tensor]
        if is_in_order:
            yield from rewiring(first, second, found)
        if (before.id, after.id) not in found.pairs or found.crosses_backend:
            continue
        readings = Reading(first, old, found.old.graph), Reading(second, new, found.new.graph)
        if is_turned(*readings):
            yield "inputs", str(readings[0]), str(readings[1])
        is_named = before.role == after.role == "parameter" and old.op.module == new.op.module
        if is_named and after.name in parameters:
            yield "inputs", before.name, after.name
    if not is_in_order:
        yield from _operand_lists(link, found)


def _operand_lists(link: Link, found: Correspondence) -> Facts:
    """An operand that is itself new or gone has been reported already."""
    old_ids, new_ids = ([operand.tensor for operand in step.operands] for step in link)
    sides = (old_ids, found.old), (new_ids, found.new)
    if not (old_ids and new_ids) or any(id not in s.partner for ids, s in sides for id in ids):
        return
    pairs = [(old, new) for old in old_ids for new in new_ids if (old, new) in found.pairs]
    old_paired, new_paired = {old for old, _ in pairs}, {new for _, new in pairs}
    reads_the_same = old_paired == set(old_ids) and new_paired == set(new_ids)
    if not reads_the_same or (link.old.op.target == link.new.op.target and not link.is_split):
        before, after = (", ".join(side.graph.tensor[id].name for id in ids) for ids, side in sides)
        yield "inputs", before, after


def rewiring(old: Operand, new: Operand, found: Correspondence) -> Facts:
    """Reading the result of an added op, or no longer that of a removed one, is no rewiring."""
    before, after = found.old.graph.tensor[old.tensor], found.new.graph.tensor[new.tensor]
    if (old.tensor, new.tensor) in found.pairs:
        if old.encoding != new.encoding and set(before.encodings) == set(after.encodings):
            first, second = (
                encoding_text(o.encoding) if o.encoding else "float" for o in (old, new)
            )
            yield "encoding", f"reads {first}", f"reads {second}"
    elif old.tensor in found.old.partner and new.tensor in found.new.partner:
        yield "inputs", f"old {before.id} {before.name}", f"{after.id} {after.name}"


def _precision(link: Link, found: Correspondence, gaps: Gaps) -> Facts:
    old, new = link.old.op, link.new.op
    if old.precision == new.precision or "compute" not in (old.role, new.role):
        return
    if "unknown" in (old.precision, new.precision):
        gaps.add("precision", new.id, new.title)
    elif {old.precision, new.precision} == {"float", "quantized"}:
        # Pieces pass floats to each other, as the whole op did within itself.
        edges = _encoded_edges(link.old, found.old.graph), _encoded_edges(link.new, found.new.graph)
        is_delegated = _backend(link.old, found.old.graph) != _backend(link.new, found.new.graph)
        if not link.is_split or edges[0] != edges[1] or is_delegated:
            yield "precision", old.precision or "", new.precision or ""


def _encoded_edges(step: Step, graph: Graph) -> tuple[int, int]:
    read = {operand.tensor for operand in step.operands if operand.encoding}
    return len(read), sum(bool(graph.tensor[id].encodings) for id in step.results)


def _backend(step: Step, graph: Graph) -> str:
    """A step has fallen back if any piece that computes has."""
    working = [op for op in step.ops if op.role == "compute"] or step.ops
    backends = [graph.scope[op.scope].backend or NO_DELEGATE for op in working]
    return NO_DELEGATE if NO_DELEGATE in backends else backends[0]
