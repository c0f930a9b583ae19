"""A difference as JSON."""

import json
from dataclasses import asdict

from torchgraphviz.ir.difference import Change, Difference
from torchgraphviz.ir.text import json_number

_MOST_CHANNELS = 32


def diff_json(difference: Difference) -> str:
    content = {
        "added": list(map(_entry, difference.added)),
        "removed": list(map(_entry, difference.removed)),
        "changed": list(map(_entry, difference.changed)),
        "new_findings": list(map(asdict, difference.new_findings)),
        "fixed_findings": list(map(asdict, difference.fixed_findings)),
        "not_compared": difference.not_compared,
    }
    return json.dumps(content, indent=2, allow_nan=False)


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
    return entry
