"""Compares paired ops: their form, arguments, operands, precision and backend."""

from collections.abc import Iterator

from torchgraphviz.analysis.diff.gaps import Gaps
from torchgraphviz.analysis.diff.weights import turned
from torchgraphviz.ir.difference import NO_DELEGATE, Aspect, Change
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import UNREAD, Argument, Operand
from torchgraphviz.ir.text import argument_text, encoding_text
from torchgraphviz.match import Correspondence, Link, Step
from torchgraphviz.match.arguments import literals, settings, unequal_settings
from torchgraphviz.match.pairing import paired_operands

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
            *_arguments(link, found, is_lowering, gaps),
            *_operands(link, found, parameters),
            *_precision(link, found, gaps),
            ("backend", _backend(link.old, found.old.graph), _backend(link.new, found.new.graph)),
        ):
            if before != after:
                gist = f"{old.title} → {new.title}" if aspect == "op" else new.title
                yield Change(
                    "op", aspect, new.name, new.module, old.id, new.id, before, after, gist=gist
                )


def _form(link: Link) -> Facts:
    """A backend's own name for an op is no change."""

    def text(step: Step) -> str:
        titles = list(dict.fromkeys(op.title for op in step.ops))
        return ", ".join(titles[:_PIECES_NAMED] + ["…"] * (len(titles) > _PIECES_NAMED))

    old, new = link.old.op, link.new.op
    if (old.kind != new.kind or link.is_split) and old.spec.is_kernel == new.spec.is_kernel:
        yield "op", text(link.old), text(link.new)


def _arguments(link: Link, found: Correspondence, is_lowering: bool, gaps: Gaps) -> Facts:
    old, new = link.old.op, link.new.op
    first, second = literals(old), literals(new)
    if unread := [name for each in (first, second) for name in each if each[name] == UNREAD]:
        gaps.add("unread", new.id, *unread)
        return
    if old.target == new.target and repr(first) == repr(second):
        return
    is_same_call = old.kind == new.kind
    if is_lowering:
        first, second = settings(old, found.old.graph), settings(new, found.new.graph)
    is_whole = link.old.is_ordered and link.new.is_ordered and old.family == new.family
    if old.spec.is_kernel != new.spec.is_kernel or (link.is_split and not is_whole):
        # A backend may number the axes anew, and pieces have arguments of their own.
        if first or second:
            gaps.add("arguments", new.id, old.title)
        return
    passed = {name for op in (old, new) for name, _ in op.references()}
    unequal, changed = unequal_settings(first, second), []
    for name, value in (first | second).items():
        if name in unequal:
            changed.append(name)
        elif name not in passed and repr(first.get(name)) != repr(second.get(name)):
            if first.get(name) == second.get(name):
                continue
            if is_same_call and not (is_lowering and _may_be_default(name, value)):
                changed.append(name)
            else:
                gaps.add("arguments", new.id, old.title)
    yield "arguments", _listed(first, changed), _listed(second, changed)


def _may_be_default(name: str, value: Argument) -> bool:
    """Lowering spells out some arguments and leaves out others, and a graph has no schemas."""
    return value == 0 or (value == 1 and name != "dim")


def _listed(values: dict[str, Argument], names: list[str]) -> str:
    texts = {name: argument_text(value, {}) for name, value in values.items()}
    return ", ".join(f"{name}={texts.get(name, 'default')}" for name in names)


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
        if texts := turned((first, old.op, found.old.graph), (second, new.op, found.new.graph)):
            yield "inputs", *texts
        is_named = before.role == after.role == "parameter" and old.op.module == new.op.module
        if is_named and after.name in parameters:
            yield "inputs", before.name, after.name
    if not is_in_order:
        yield from _operand_lists(link, found)


def _operand_lists(link: Link, found: Correspondence) -> Facts:
    """An operand that is itself new or gone has been reported already."""
    old_ids, new_ids = ([operand.tensor for operand in step.operands] for step in link)
    sides = (old_ids, found.old), (new_ids, found.new)
    if any(id not in side.partner for ids, side in sides for id in ids):
        return
    pairs = [(old, new) for old in old_ids for new in new_ids if (old, new) in found.pairs]
    reads_the_same = [{pair[index] for pair in pairs} for index in (0, 1)] == [
        {*old_ids},
        {*new_ids},
    ]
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
