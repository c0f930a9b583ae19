"""`diff` as a policy over the ledger: every change, the findings that came and went, a verdict."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.checks import record_checks
from torchgraphviz.checks.context import opaque_results
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.groups import change_groups
from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.compare.pairing import Side
from torchgraphviz.compare.steps import Link
from torchgraphviz.compare.values import NO_VALUES
from torchgraphviz.ir import Finding, Graph, id_order
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.results.difference import (
    FLOAT_ROUNDING_DB,
    Change,
    Difference,
    MetricChange,
    Verdict,
)
from torchgraphviz.results.measurement import Measurement, OutputMetric, decibels_text
from torchgraphviz.results.scale_shift import distance

_SLIGHT_ROUNDING_DB = 30.0
"""Half precision, or a bias that is rounded anew, leaves one function at least this close."""
_ANY_ROUNDING_DB = 3.0
_NOTABLE_LOSS_DB = 1.0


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
    changed = sorted((c for c in changes if c.aspect not in ("added", "removed")), key=_rank)
    findings = FindingChanges(ledger, changed, measurements)
    # A snapshot is meant to have no weights, so their absence is no news.
    hidden = (e for e in ledger.entries if e.state == "hidden" and e.reason != NO_VALUES)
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
    )


def _closed_delegates(ledger: Ledger) -> Iterator[str]:
    """Two compiled delegates pair up as two ops, although nothing in them can be compared."""
    for name, side in (("old", ledger.pairs.old), ("new", ledger.pairs.new)):
        if count := len(opaque_results(side.graph)):
            yield f"The {name} program has {counted(count, 'delegate')} that cannot be opened."


def focused(difference: Difference, ids: Collection[str]) -> Difference:
    """Only what concerns these ids of the new graph. A fixed finding is placed by its module."""

    def within(changes: Iterable[Change]) -> tuple[Change, ...]:
        return tuple(change for change in changes if (change.new_id or change.near_id) in ids)

    added, removed, changed = map(
        within, (difference.added, difference.removed, difference.changed)
    )
    places = {(t.name, t.module) for t in difference.new.tensors if t.id in ids}
    modules = {module for _, module in places if module}
    return replace(
        difference,
        added=added,
        removed=removed,
        changed=changed,
        new_findings=tuple(f for f in difference.new_findings if f.id in ids),
        fixed_findings=tuple(
            f
            for f in difference.fixed_findings
            if f.module in modules or (f.name, f.module) in places
        ),
        groups=change_groups([*added, *removed, *changed], difference.new),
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
        changes = [each for each in changes if each.aspect in ("encoding", "scale", "precision")]
        pairs, earlier = ledger.pairs, ledger.partners()
        old_side = replace(
            pairs.old, partner={**pairs.old.partner, **{a: b for b, a in earlier.items()}}
        )
        new_side = replace(pairs.new, partner={**pairs.new.partner, **earlier})
        old = _Findings(old_side, measurements[0], {each.old_id for each in changes}, is_new=False)
        new = _Findings(new_side, measurements[1], {each.new_id for each in changes}, is_new=True)
        self._doubtful: dict[str, list[Finding]] = defaultdict(list)
        self.appeared = tuple(new.missing_from(old, self._doubtful))
        self.gone = tuple(old.missing_from(new, self._doubtful))
        known = {(finding.rule, finding.severity) for finding in old.findings}
        self.of_new_rules = tuple(f for f in new.findings if (f.rule, f.severity) not in known)
        """The findings of which the old graph has none at all, whether or not it could have."""

    def sentences(self) -> Iterator[str]:
        """On the findings of which it cannot be said."""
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
        self.findings, self._not_checked = record.findings, set(record.not_checked)
        self._on_tensors = {(f.rule, f.severity, f.id) for f in record.findings}
        self._on_links = {(f.rule, f.severity, self._split_link(f.id)) for f in record.findings}

    def missing_from(
        self, other: "_Findings", doubtful: dict[str, list[Finding]]
    ) -> Iterator[Finding]:
        shown_by_data = set()
        if self._was_run and not other._was_run:
            shown_by_data = set(self.findings) - set(record_checks(self._side.graph).findings)
        for finding in self.findings:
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
                why = (
                    "could not be looked for in the old program"
                    if self._is_new
                    else "can no longer be looked for"
                )
                doubtful[why].append(finding)
            elif rule == "unreadable" and partner and self._side.graph.record:
                continue  # An earlier release wrote the snapshot; the ledger counts these tensors.
            elif link and severity != "error" and not self._touches_a_change(link):
                doubtful["came or went with the pieces of a lowered op"].append(finding)
            else:
                yield finding

    def _could_not_check(self, rule: str, id: str | None) -> bool:
        """`id` is None for a tensor that has no partner here, and empty for the whole graph."""
        graph = self._side.graph
        encodings = graph.tensor[id].encodings if id else ()
        if rule == "unreadable" and "unreadable tensors" in graph.unstated and not encodings:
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


def verdict_of(
    difference: Difference,
    old: Measurement | None,
    new: Measurement | None,
    is_chosen: bool,
    sameness_db: float | None,
) -> Verdict:
    """A side that cannot be run is None. With `is_chosen`, the first metric alone decides.

    `sameness_db` is how close the two are with quantization off, if that is to be asked.
    """
    known = new or old
    assert known is not None
    before, after = _by_output(old), _by_output(new)
    if before and after and before.keys().isdisjoint(after):
        # The outputs were renamed, so each metric's worst output stands for them all.
        before, after = (
            {(m.name, ""): m for m in reversed(each.values())} for each in (before, after)
        )
    metrics = tuple(MetricChange(before.get(key), after.get(key)) for key in after | before)
    baseline = "the reference" if known.has_reference else "each program with quantization off"
    basis = f"{known.data_text}, against {baseline}" if metrics else known.data_text
    return Verdict(
        metrics=metrics,
        basis=basis,
        chosen=known.score.name if known.score and is_chosen else None,
        obstacle=_obstacle(difference, old, new, sameness_db) or _lack_of_numbers(metrics),
        largest_loss=_largest_loss(difference, old, new) if old and new else "",
    )


def _largest_loss(difference: Difference, old: Measurement, new: Measurement) -> str:
    before, after = ({t.id: t.local_sqnr_db for t in reversed(m.tensors)} for m in (old, new))
    losses = []
    for change in (each for each in difference.changed if any(each.encodings)):
        # A tensor that was not quantized had no error.
        was, now = before.get(change.old_id, math.inf), after.get(change.new_id)
        if was is not None and now is not None and now < was - _NOTABLE_LOSS_DB:
            grown = 10 ** (-max(now, -1000) / 10) - 10 ** (-max(was, -1000) / 10)
            losses.append((grown, was, now, change))
    if not losses:
        return ""
    _, was, now, change = max(losses, key=lambda each: each[0])
    return (
        f"Rounding error grew most in {place_text(change.new_id, change.name, change.module)}, "
        f"from {decibels_text(was)} to {decibels_text(now)}; `blame` ranks what reaches the output."
    )


def _by_output(measurement: Measurement | None) -> dict[tuple[str, str], OutputMetric]:
    return {(each.name, each.output): each for each in measurement.metrics} if measurement else {}


def _obstacle(
    difference: Difference,
    old: Measurement | None,
    new: Measurement | None,
    sameness_db: float | None,
) -> str:
    if old is None or new is None:
        side = "old" if old is None else "new"
        return f"The {side} program cannot be run. For a verdict, give its .pt2 or .pte file."
    if (old.is_of_a_file or new.is_of_a_file) and not new.has_reference:
        return "To judge the output of a quantized .pte, give the float model as the reference."
    recoded = [difference.new.tensor[c.new_id] for c in difference.changed if any(c.encodings)]
    is_partial = not new.has_reference and (old.weights_not_measured or new.weights_not_measured)
    weights = [each for each in recoded if each.is_weight and is_partial]
    # A bias follows its input's scale, and its rounding is slight.
    if any(len(each.shape or ()) > 1 for each in weights):
        return (
            "Weights changed, and without their float values these figures leave that out. "
            "Give the float model as the reference."
        )
    activations = (
        t for g in (difference.old, difference.new) for t in g.tensors if not t.is_folded
    )
    is_half = any(t.dtype in ("float16", "bfloat16") and not t.is_stored for t in activations)
    needed = _SLIGHT_ROUNDING_DB if weights or is_half else FLOAT_ROUNDING_DB
    if new.has_reference and (old.tensors or new.tensors):
        # One side is the other's float model. Weights that it does not have stay quantized.
        has_all = not (old.weights_not_measured or new.weights_not_measured)
        needed = _SLIGHT_ROUNDING_DB if has_all else _ANY_ROUNDING_DB
    if sameness_db is not None and sameness_db < needed:
        apart = f"an SQNR of {decibels_text(sameness_db)} against each other"
        return (
            "The two compute different functions: with quantization off, their outputs have "
            f"{apart if math.isfinite(sameness_db) else 'other shapes, or NaN in other places'}. "
            "To say which is better, give the model that both should match as the reference."
        )
    if not old.metrics or not new.metrics:
        return "No output could be compared. Give the float model as the reference."
    return ""


def _lack_of_numbers(metrics: Sequence[MetricChange]) -> str:
    for old, new in metrics:
        if old and new and old.goodness == new.goodness == -math.inf:
            return (
                f"Both programs give NaN or infinite values in {new.output or 'their outputs'}. "
                "Check that the inputs are finite."
            )
    return ""
