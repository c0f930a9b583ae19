"""A difference as JSON."""

import json
from dataclasses import asdict

from torchgraphviz.compare.change import Change
from torchgraphviz.ir.text import json_number
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.jobs.diff.verdict import Verdict


def diff_json(difference: Difference) -> str:
    old_size, new_size = difference.packed_bytes
    content = {
        "headline": difference.headline,
        "verdict": _verdict(difference.verdict) if difference.verdict else None,
        "packed_bytes": {"old": old_size, "new": new_size},
        "costs": difference.costs,
        "summary": [
            {
                "text": group.text,
                "count": len(group.changes),
                "notable": [change.new_id or change.old_id for change in group.notable],
            }
            for group in difference.groups
        ],
        "added": list(map(_entry, difference.added)),
        "removed": list(map(_entry, difference.removed)),
        "changed": list(map(_entry, difference.changed)),
        "new_findings": list(map(asdict, difference.new_findings)),
        "fixed_findings": list(map(asdict, difference.fixed_findings)),
        "not_compared": difference.not_compared,
    }
    return json.dumps(content, indent=2, allow_nan=False)


_MOST_CHANNELS = 32


def _verdict(verdict: Verdict) -> dict[str, object]:
    return {
        "outcome": verdict.outcome,
        "measures_disagree": verdict.measures_disagree,
        "metrics": [
            {
                "name": metric.known.name,
                "output": metric.known.output,
                "old": json_number(metric.old.value) if metric.old else None,
                "new": json_number(metric.new.value) if metric.new else None,
                "outcome": metric.outcome,
            }
            for metric in verdict.metrics
        ],
        "notes": verdict.notes,
        "latency_ms": [
            {"old": latency.medians[0], "new": latency.medians[1], "outcome": latency.outcome}
            for latency in verdict.latencies
        ],
    }


def _entry(change: Change) -> dict[str, object]:
    names = "kind", "aspect", "name", "module", "old_id", "new_id", "old", "new"
    entry: dict[str, object] = {name: getattr(change, name) for name in names}
    if change.shift:
        entry["ratio"] = json_number(change.ratio)
        entry["channels_changed"] = change.shift.count
        entry["channels"] = [
            {name: json_number(value) for name, value in channel._asdict().items()}
            for channel in change.shift.channels(_MOST_CHANNELS)
        ]
    elif change.real_ranges:
        for side, ends in zip(("old", "new"), change.real_ranges, strict=True):
            entry[f"{side}_range"] = list(map(json_number, ends))
    return entry
