"""Which findings came and which went."""

from collections.abc import Iterator, Sequence

from torchgraphviz.checks import record_checks
from torchgraphviz.checks.context import opaque_results
from torchgraphviz.compare.correspondence import Correspondence, Link, Side
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.ir import Finding
from torchgraphviz.results.difference import Change
from torchgraphviz.results.measurement import Measurement


def finding_changes(
    found: Correspondence,
    changes: Sequence[Change],
    measurements: tuple[Measurement | None, Measurement | None],
    gaps: Gaps,
) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
    """The new findings and the fixed ones."""
    changes = [change for change in changes if change.aspect in ("encoding", "scale", "precision")]
    old = _Findings(found.old, measurements[0], {change.old_id for change in changes}, is_new=False)
    new = _Findings(found.new, measurements[1], {change.new_id for change in changes}, is_new=True)
    return tuple(new.missing_from(old, gaps)), tuple(old.missing_from(new, gaps))


class _Findings:
    """Those of one side. `changed` holds the ids of its tensors whose quantization changed."""

    def __init__(
        self, side: Side, measurement: Measurement | None, changed: set[str], is_new: bool
    ) -> None:
        self._side, self._changed, self._is_new = side, changed, is_new
        record = record_checks(side.graph, measurement)
        self._was_run, self._has_closed_delegates = (
            bool(measurement),
            any(opaque_results(side.graph)),
        )
        self._findings, self._not_checked = record.findings, set(record.not_checked)
        self._on_tensors = {(f.rule, f.severity, f.id) for f in record.findings}
        self._on_links = {(f.rule, f.severity, self._split_link(f.id)) for f in record.findings}

    def missing_from(self, other: "_Findings", gaps: Gaps) -> Iterator[Finding]:
        shown_by_data = set()
        if self._was_run and not other._was_run:
            shown_by_data = set(self._findings) - set(record_checks(self._side.graph).findings)
        for finding in self._findings:
            rule, severity, id = finding.rule, finding.severity, finding.id
            partner, link = id and self._side.partner.get(id), self._split_link(id)
            if (rule, severity, partner) in other._on_tensors:
                continue
            if link and (rule, severity, link) in other._on_links:
                continue
            # A snapshot repeats what an earlier revision of a rule found, which proves nothing.
            is_doubtful = (rule, id) in self._not_checked or other._could_not_check(rule, partner)
            # A fault that comes with a changed encoding is new, whatever was known before.
            is_doubtful &= not (self._is_new and id in self._changed)
            if is_doubtful or finding in shown_by_data:
                gaps.add("not new" if self._is_new else "not fixed", finding, f"{severity}: {rule}")
            elif rule == "unreadable" and partner and self._side.graph.record:
                continue  # An earlier release wrote the snapshot; `Gaps` counts these tensors.
            elif link and severity != "error" and not self._touches_a_change(link):
                gaps.add("pieces", finding, f"{severity}: {rule}")
            else:
                yield finding

    def _could_not_check(self, rule: str, id: str | None) -> bool:
        """`id` is None for a tensor that has no partner here, and empty for the whole graph."""
        graph = self._side.graph
        encodings = graph.tensor[id].encodings if id else ()
        if rule == "unreadable" and graph.snapshot_version == 1 and not encodings:
            return True  # The first release hid some such tensors, or took them for plain integers.
        if id is None:
            return self._has_closed_delegates
        return (rule, id) in self._not_checked or any(e.scheme == "unreadable" for e in encodings)

    def _split_link(self, tensor_id: str) -> Link | None:
        """The link that makes the tensor, if one of its sides is in pieces."""
        link = self._side.link.get(tensor_id.partition(".")[0])
        return link if link and link.is_split else None

    def _touches_a_change(self, link: Link) -> bool:
        ops = (link.new if self._is_new else link.old).ops
        ids = (id for op in ops for id in (*op.results, *(o.tensor for o in op.operands)))
        return not self._changed.isdisjoint(ids)
