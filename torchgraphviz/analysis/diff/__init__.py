"""What changed between two graphs."""

from collections.abc import Iterator, Mapping

from torchgraphviz.analysis.checks import findings_of, record_checks
from torchgraphviz.analysis.checks.subject import opaque_results
from torchgraphviz.analysis.diff.encodings import encoding_changes
from torchgraphviz.analysis.diff.matching import Matching
from torchgraphviz.analysis.diff.structure import op_changes, tensor_changes, unpaired
from torchgraphviz.ir.difference import Change, Difference, distance
from torchgraphviz.ir.finding import CheckRecord, Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import id_order
from torchgraphviz.ir.text import counted


def compare(old: Graph, new: Graph, tolerance: float) -> Difference:
    matching = Matching(old, new)
    structure = [*op_changes(matching), *tensor_changes(matching)]
    encodings = encoding_changes(matching, tolerance)
    changed = sorted(dict.fromkeys([*structure, *encodings]), key=_rank)
    before, after = record_checks(old), record_checks(new)
    appeared = _only_in(after, before, matching.new.partner)
    gone = _only_in(before, after, matching.old.partner)
    # A finding that can no longer be looked for is not fixed.
    unknown = set(after.not_checked)
    keys = [(f.rule, matching.old.partner.get(f.id, "")) for f in gone]
    fixed = [f for f, key in zip(gone, keys, strict=True) if key not in unknown]
    hidden = tuple(key for key in keys if key in unknown)
    return Difference(
        tuple(unpaired(matching.new, matching.old, "added")),
        tuple(unpaired(matching.old, matching.new, "removed")),
        tuple(changed),
        (*appeared, *findings_of(CheckRecord((), hidden), new)),
        tuple(fixed),
        tuple(_out_of_reach(old, new, changed)),
        old,
        new,
    )


def _rank(change: Change) -> tuple[int, float, tuple[int, ...]]:
    group = {"encoding": 1, "scale": 2}.get(change.aspect, 0)
    size = 1.0 if change.ratio is None else float(distance(change.ratio))
    return group, -size, id_order(change.new_id)


def _only_in(record: CheckRecord, other: CheckRecord, partner: Mapping[str, str]) -> list[Finding]:
    known = {(f.rule, f.severity, f.id) for f in other.findings}
    return [
        f for f in record.findings if (f.rule, f.severity, f.id and partner.get(f.id)) not in known
    ]


def _out_of_reach(old: Graph, new: Graph, changed: list[Change]) -> Iterator[str]:
    for side, graph in (("old", old), ("new", new)):
        schemes = ([e.scheme for e in tensor.encodings] for tensor in graph.tensors)
        if count := sum("unreadable" in each for each in schemes):
            yield f"The scales of {counted(count, 'tensor')} of the {side} program cannot be read."
        if count := len(opaque_results(graph)):
            yield f"The {side} program has {counted(count, 'delegate')} that cannot be opened."
    if count := sum(bool(change.shift and change.shift.count is None) for change in changed):
        yield (
            f"A snapshot has only a summary of the scales of {counted(count, 'changed tensor')}, "
            "so channels are not listed for them and the tolerance does not apply."
        )
