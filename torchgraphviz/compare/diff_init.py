"""What changed between two graphs.

In: two graphs and, if they were run, their measurements. Out: a `Difference`. `match/` says which
op is which. `ops.py`, `structure.py`, `encodings.py` and `findings.py` compare the pairs, and
count in `Gaps` what they cannot. `groups.py` sums the changes up, and `quality.py` gives a verdict.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.compare.diff_encodings import encoding_changes
from torchgraphviz.compare.diff_findings import finding_changes
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.compare.diff_groups import change_groups
from torchgraphviz.compare.diff_ops import op_changes
from torchgraphviz.compare.diff_structure import tensor_changes, unpaired
from torchgraphviz.compare.pairing import match_changes
from torchgraphviz.ir import Graph, id_order
from torchgraphviz.results.difference import Change, Difference
from torchgraphviz.results.measurement import Measurement
from torchgraphviz.results.scale_shift import distance


def compare(
    old: Graph,
    new: Graph,
    tolerance: float,
    measurements: tuple[Measurement | None, Measurement | None] = (None, None),
) -> Difference:
    """With measurements, the rules that need data are compared too."""
    found, gaps = match_changes(old, new), Gaps(old, new)
    encodings = list(encoding_changes(found, tolerance, gaps))
    structure = [*op_changes(found, gaps), *tensor_changes(found, gaps)]
    changed = sorted(dict.fromkeys([*structure, *encodings]), key=_rank)
    added, removed = tuple(unpaired(found, "added")), tuple(unpaired(found, "removed"))
    appeared, fixed = finding_changes(found, changed, measurements, gaps)
    return Difference(
        added=added,
        removed=removed,
        changed=tuple(changed),
        new_findings=appeared,
        fixed_findings=fixed,
        not_compared=gaps.sentences(),
        old=old,
        new=new,
        title=f"Changes to {new.name}",
        groups=change_groups([*added, *removed, *changed], new),
        packed_bytes=(packed_size(old), packed_size(new)),
    )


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
