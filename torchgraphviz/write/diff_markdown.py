"""A difference as Markdown for a pull request. The budgets of its parts add up to under 60,000."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from torchgraphviz.ir.difference import Change, Difference
from torchgraphviz.view.diff_marks import diff_marks
from torchgraphviz.write.markdown_parts import (
    code,
    document,
    findings_blocks,
    findings_table,
    folded,
    overview_blocks,
    place,
    table,
    text,
)

_LARGEST = 10
_DETAIL_BYTES = 18_000


def diff_markdown(difference: Difference) -> str:
    sections, fixed = difference.sections(), difference.fixed_findings
    blocks = [f"## Changes to {text(difference.new.name, 100)}", f"**{difference.headline}**"]
    blocks += [f"Not compared: {text(sentence)}" for sentence in difference.not_compared]
    blocks += findings_blocks("New findings", difference.new_findings)
    if sections:
        # Each section gets its turn, so that a hundred of one kind do not hide one of another.
        in_turn = filter(None, chain(*zip_longest(*(s[:_LARGEST] for s in sections.values()))))
        chosen = list(in_turn)[:_LARGEST]
        largest = [c for changes in sections.values() for c in changes[:_LARGEST] if c in chosen]
        is_all = len(largest) == sum(map(len, sections.values()))
        blocks += ["### Changes" if is_all else "### Largest changes", _changes(largest, 6_000)]
        blocks += overview_blocks(difference.new, diff_marks(difference), fold_unmarked=True)
        for title, changes in () if is_all else sections.items():
            blocks.append(
                folded(title, len(changes), _changes(changes, _DETAIL_BYTES // len(sections)))
            )
    return document([*blocks, folded("Fixed findings", len(fixed), findings_table(fixed, 2_000))])


def _changes(changes: Sequence[Change], most_bytes: int) -> str:
    rows = (
        [
            place(change.new_id or change.old_id, change.name, change.module),
            f"{change.aspect} {change.size_text}".strip(),
            code(change.old, 160),
            code(change.new, 160),
        ]
        for change in changes
    )
    return table(("Where", "Change", "Old", "New"), rows, len(changes), most_bytes)
