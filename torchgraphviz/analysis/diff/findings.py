"""Which findings came and which went."""

from collections.abc import Iterator, Sequence

from torchgraphviz.analysis.checks import record_checks
from torchgraphviz.analysis.diff.gaps import Gaps
from torchgraphviz.ir.difference import Change
from torchgraphviz.ir.finding import CheckRecord, Finding
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.match import Correspondence, Link, Side


def finding_changes(
    found: Correspondence,
    encodings: Sequence[Change],
    measurements: tuple[Measurement | None, Measurement | None],
    gaps: Gaps,
) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
    """The new findings and the fixed ones."""
    first, second = measurements
    old = _Findings(found.old, record_checks(found.old.graph, first), {c.old_id for c in encodings})
    new = _Findings(
        found.new, record_checks(found.new.graph, second), {c.new_id for c in encodings}
    )
    if (first is None) != (second is None):
        # What only data shows cannot have been looked for on the side that was not run.
        measured, other = (old, new) if first else (new, old)
        other.rules_not_run = measured.rules - {
            f.rule for f in record_checks(measured.graph).findings
        }
    return tuple(new.missing_from(old, "not new", gaps)), tuple(
        old.missing_from(new, "not fixed", gaps)
    )


class _Findings:
    def __init__(self, side: Side, record: CheckRecord, changed: set[str]) -> None:
        self._side, self._findings, self._changed = side, record.findings, changed
        self.graph, self.rules = side.graph, {finding.rule for finding in record.findings}
        self.rules_not_run: set[str] = set()
        self._not_checked = set(record.not_checked)
        self._on_tensors = {(f.rule, f.severity, f.id) for f in record.findings}
        self._on_links = {(f.rule, f.severity, self._split_link(f.id)) for f in record.findings}

    def missing_from(self, other: "_Findings", gap: str, gaps: Gaps) -> Iterator[Finding]:
        for finding in self._findings:
            rule, severity, id = finding.rule, finding.severity, finding.id
            partner, link = id and self._side.partner.get(id), self._split_link(id)
            if (rule, severity, partner) in other._on_tensors:
                continue
            if link and (rule, severity, link) in other._on_links:
                continue
            # A fault that comes with a changed encoding is new, whatever was known before.
            is_suspect = gap == "not new" and id in self._changed
            # A snapshot repeats what an earlier revision of a rule found, which proves nothing.
            is_outdated = (rule, id) in self._not_checked
            if (is_outdated or other._could_not_check(rule, partner)) and not is_suspect:
                gaps.add(gap, (rule, id), f"{severity}: {rule}")
            elif rule == "unreadable" and partner and self._side.graph.record:
                continue  # An earlier release wrote the snapshot; `Gaps` counts these tensors.
            elif link and severity != "error" and not self._touches_a_change(link):
                gaps.add("pieces", (gap, rule, id), f"{severity}: {rule}")
            else:
                yield finding

    def _could_not_check(self, rule: str, id: str | None) -> bool:
        tensor = self._side.graph.tensor.get(id or "")
        is_unreadable = tensor is not None and any(
            e.scheme == "unreadable" for e in tensor.encodings
        )
        return is_unreadable or rule in self.rules_not_run or (rule, id) in self._not_checked

    def _split_link(self, tensor_id: str) -> Link | None:
        """The link that makes the tensor, if one of its sides is in pieces."""
        link = self._side.link.get(tensor_id.partition(".")[0])
        return link if link and link.is_split else None

    def _touches_a_change(self, link: Link) -> bool:
        step = link.old if self._side.graph.op.get(link.old.op.id) is link.old.op else link.new
        ids = (id for op in step.ops for id in (*op.results, *(o.tensor for o in op.operands)))
        return not self._changed.isdisjoint(ids)
