"""Takes every change from the ledger, and works out which findings came and went."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.checks import record_checks
from torchgraphviz.checks.context import opaque_results
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.change import Change
from torchgraphviz.compare.ledger import Case, Entry, Ledger
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.scale_shift import distance
from torchgraphviz.compare.steps import Link
from torchgraphviz.ir import Finding, Graph, id_order
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.ir.weight_kinds import is_used_weight
from torchgraphviz.jobs.diff.costs import cost_sentences
from torchgraphviz.jobs.diff.groups import change_groups
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.jobs.measure.result import Measurement


def difference_between(
    old: Graph,
    new: Graph,
    tolerance: float,
    measurements: tuple[Measurement | None, Measurement | None] = (None, None),
) -> Difference:
    """With measurements, the rules that need data are compared too."""
    ledger = ledger_of(correspond(old, new), tolerance)
    changes = list(dict.fromkeys(entry.change for entry in ledger.entries if entry.change))
    added = tuple(change for change in changes if change.aspect == "added")
    removed = tuple(change for change in changes if change.aspect == "removed")
    changed = sorted(
        (change for change in changes if change.aspect not in ("added", "removed")), key=_rank
    )
    findings = FindingChanges(ledger, changed, measurements)
    has_other_widths = any(change.aspect in ("encoding", "precision") for change in changed)
    hidden = _news_among_the_hidden(ledger)
    return Difference(
        added=added,
        removed=removed,
        changed=tuple(changed),
        new_findings=findings.appeared,
        fixed_findings=findings.gone,
        not_compared=(*ledger.sentences(hidden), *_closed_delegates(ledger), *findings.sentences()),
        old=old,
        new=new,
        title=f"Changes to {new.name}",
        groups=change_groups([*added, *removed, *changed], new),
        packed_bytes=(packed_size(old), packed_size(new)),
        costs=cost_sentences(ledger.pairs, has_other_widths) if changes else (),
    )


def _news_among_the_hidden(ledger: Ledger) -> Iterator[Entry]:
    """A snapshot is meant to have no weights, so that is news only where its samples disagree."""
    old, new = ledger.pairs.old.graph, ledger.pairs.new.graph
    for entry in (entry for entry in ledger.entries if entry.state == "hidden"):
        if entry.reason is not Case.NO_VALUES or (old.has_weights and new.has_weights):
            yield entry
            continue
        before, after = old.tensor[entry.old_id], new.tensor[entry.new_id]
        is_alike = (before.shape, before.encodings) == (after.shape, after.encodings)
        if is_alike and before.stats and after.stats and not ledger.pairs.has_backend_form:
            samples = before.stats.samples, after.stats.samples
            if before.dtype == after.dtype and not np.allclose(*samples, equal_nan=True):
                yield entry._replace(reason="A snapshot has only samples of {}, and those differ.")


def shared_weights(old: Graph, new: Graph) -> list[str]:
    """A graph reads its weights when asked, so it cannot show a change that was made in place."""
    earlier = {tensor.name: tensor for tensor in old.tensors if is_used_weight(tensor)}
    names = []
    for tensor in filter(is_used_weight, new.tensors):
        before = earlier[tensor.name].load() if tensor.name in earlier else None
        after = None if before is None else tensor.load()
        if before is not None and after is not None and np.may_share_memory(before, after):
            names.append(tensor.name)
    sentence = (
        f"Both sides have {counted(len(names), 'weight')} ({listed(names, 3)}) in the same memory, "
        "so a change since the graph was read cannot show. To keep a version, save its program."
    )
    return [sentence] if names else []


def _closed_delegates(ledger: Ledger) -> Iterator[str]:
    """Two compiled delegates pair up as two ops, although nothing in them can be compared."""
    for name, side in (("old", ledger.pairs.old), ("new", ledger.pairs.new)):
        if count := len(opaque_results(side.graph)):
            yield f"The {name} program has {counted(count, 'delegate')} that cannot be opened."


def focused(difference: Difference, ids: Collection[str]) -> Difference:
    """The part of the difference that concerns these ids of the new graph.

    A fixed finding is placed by its module.
    """

    def within(changes: Iterable[Change]) -> tuple[Change, ...]:
        return tuple(change for change in changes if (change.new_id or change.near_id) in ids)

    added, removed, changed = map(
        within, (difference.added, difference.removed, difference.changed)
    )
    places = {(tensor.name, tensor.module) for tensor in difference.new.tensors if tensor.id in ids}
    modules = {module for _, module in places if module}
    return dataclasses.replace(
        difference,
        added=added,
        removed=removed,
        changed=changed,
        new_findings=tuple(finding for finding in difference.new_findings if finding.id in ids),
        fixed_findings=tuple(
            finding
            for finding in difference.fixed_findings
            if finding.module in modules or (finding.name, finding.module) in places
        ),
        groups=change_groups([*added, *removed, *changed], difference.new),
        costs=(),
    )


def _rank(change: Change) -> tuple[int, float, tuple[int, ...]]:
    group = {"encoding": 1, "scale": 2}.get(change.aspect, 0)
    size = 1.0 if change.ratio is None else float(distance(change.ratio))
    return group, -size, id_order(change.new_id)


class FindingChanges:
    """The findings that came and went between two paired graphs."""

    def __init__(
        self,
        ledger: Ledger,
        changes: Sequence[Change],
        measurements: tuple[Measurement | None, Measurement | None] = (None, None),
    ) -> None:
        changes = [
            change for change in changes if change.aspect in ("encoding", "scale", "precision")
        ]
        pairs = ledger.pairs
        earlier = ledger.partners()
        old_side = replace(
            pairs.old, partner={**pairs.old.partner, **{a: b for b, a in earlier.items()}}
        )
        new_side = replace(pairs.new, partner={**pairs.new.partner, **earlier})
        old = _Findings(
            old_side, measurements[0], {change.old_id for change in changes}, is_new=False
        )
        new = _Findings(
            new_side, measurements[1], {change.new_id for change in changes}, is_new=True
        )
        self._doubtful: dict[str, list[Finding]] = defaultdict(list)
        self.appeared = tuple(new.missing_from(old, self._doubtful))
        self.gone = tuple(old.missing_from(new, self._doubtful))
        known = {(finding.rule, finding.severity) for finding in old.findings}
        self.of_new_rules = tuple(
            finding for finding in new.findings if (finding.rule, finding.severity) not in known
        )
        """The findings of which the old graph has none at all, whether or not it could have."""

    def sentences(self) -> Iterator[str]:
        """Says of which findings it cannot be told whether they came or went."""
        for why, findings in self._doubtful.items():
            rules = dict.fromkeys(f"{finding.severity}: {finding.rule}" for finding in findings)
            yield f"{counted(len(findings), 'finding')} ({listed(rules, 6)}) {why}."


class _Findings:
    """The findings of one side. `changed` has the ids of its tensors whose quantization changed."""

    def __init__(
        self, side: Side, measurement: Measurement | None, changed: set[str], is_new: bool
    ) -> None:
        self._side, self._changed, self._is_new = side, changed, is_new
        record = record_checks(side.graph, measurement)
        self._was_run = measurement is not None
        self._has_closed_delegates = any(opaque_results(side.graph))
        self.findings = record.findings
        self._not_checked = set(record.not_checked)
        self._on_tensors = {
            (finding.rule, finding.severity, finding.id) for finding in record.findings
        }
        self._on_links = {
            (finding.rule, finding.severity, self._split_link(finding.id))
            for finding in record.findings
        }

    def missing_from(
        self, other: "_Findings", doubtful: dict[str, list[Finding]]
    ) -> Iterator[Finding]:
        shown_by_data = set()
        if self._was_run and not other._was_run:
            shown_by_data = set(self.findings) - set(record_checks(self._side.graph).findings)
        for finding in self.findings:
            rule, severity, id = finding.rule, finding.severity, finding.id
            partner = self._side.partner.get(id) if id else ""
            link = self._split_link(id)
            if (rule, severity, partner) in other._on_tensors:
                continue
            if link and (rule, severity, link) in other._on_links:
                continue
            # A snapshot repeats what an earlier revision of a rule found, which proves nothing.
            is_doubtful = (rule, id) in self._not_checked or other._could_not_check(rule, partner)
            # A fault that comes with a changed encoding is new, whatever was known before.
            is_doubtful &= not (self._is_new and id in self._changed)
            if is_doubtful or finding in shown_by_data:
                why = (
                    "could not be looked for in the old program"
                    if self._is_new
                    else "can no longer be looked for"
                )
                doubtful[why].append(finding)
            elif rule == "unreadable" and partner and self._side.graph.record:
                continue  # The snapshot does not hold these scales. The ledger counts such tensors.
            elif link and severity != "error" and not self._touches_a_change(link):
                doubtful["came or went with the pieces of a lowered op"].append(finding)
            else:
                yield finding

    def _could_not_check(self, rule: str, id: str | None) -> bool:
        """`id` is None for a tensor that has no partner here, and empty for the whole graph."""
        graph = self._side.graph
        encodings = graph.tensor[id].encodings if id else ()
        if rule == "unreadable" and "unreadable tensors" in graph.unstated and not encodings:
            return True  # A snapshot of version 1 may leave such a tensor out, or call it plain.
        if id is None:
            return self._has_closed_delegates
        return (rule, id) in self._not_checked or any(
            encoding.scheme == "unreadable" for encoding in encodings
        )

    def _split_link(self, tensor_id: str) -> Link | None:
        """The link that makes the tensor, if one of its sides is in pieces."""
        link = self._side.link.get(tensor_id.partition(".")[0])
        return link if link and link.is_split else None

    def _touches_a_change(self, link: Link) -> bool:
        ops = (link.new if self._is_new else link.old).ops
        ids = (
            id for op in ops for id in (*op.results, *(operand.tensor for operand in op.operands))
        )
        return not self._changed.isdisjoint(ids)
