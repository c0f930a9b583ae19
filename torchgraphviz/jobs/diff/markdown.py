"""A difference as Markdown, whose parts' budgets add up to under 60,000 bytes."""

from collections.abc import Sequence
from itertools import accumulate, chain, zip_longest
from pathlib import Path

from torchgraphviz.compare.change import Change
from torchgraphviz.ir.text import bytes_text, ms_text
from torchgraphviz.jobs.diff.marks import diff_marks
from torchgraphviz.jobs.diff.result import Difference
from torchgraphviz.jobs.diff.verdict import Verdict
from torchgraphviz.write.markdown_parts import (
    code,
    document,
    findings_blocks,
    findings_table,
    folded,
    picture_blocks,
    place,
    prose,
    table,
    text,
)

_DETAIL_BYTES = 15_000
_MOST_GROUPS = 6
_MOST_METRICS = 12
_MOST_NOTABLE = 10
_OUTCOMES = {"better": "better", "worse": "**worse**", "same": "about the same", "unknown": ""}
_LATENCIES = {**_OUTCOMES, "faster": "faster", "slower": "slower", "unknown": "too noisy to tell"}
_BULLET_BYTES = 3_900


def diff_markdown(difference: Difference, headline: str = "", picture: Path | None = None) -> str:
    """`headline` replaces its own, where it was cut down to a focus."""
    fixed, verdict, groups = difference.fixed_findings, difference.verdict, difference.groups
    costs = difference.costs
    blocks = [
        f"## {text(difference.title, 200)}",
        f"**{text(headline or difference.headline, 700)}**",
        prose(" ".join(verdict.notes), 900) if verdict else "",
        _bullets([*costs, *(group.text for group in groups)], len(costs) + _MOST_GROUPS),
        *findings_blocks("New findings", difference.new_findings),
    ]
    if groups or verdict or picture:
        blocks += picture_blocks(difference.new, diff_marks(difference), picture)
    blocks += [
        folded("Fixed findings", len(fixed), findings_table(fixed, 2_000)),
        folded("Each figure", None, _quality(verdict, difference)) if verdict else "",
        folded("Not compared", len(difference.not_compared), _bullets(difference.not_compared, 15)),
    ]
    if groups:
        # Each kind gets its turn, so that a hundred of one do not hide one of another.
        in_turn = list(filter(None, chain(*zip_longest(*(group.notable for group in groups)))))
        chosen = set(in_turn[:_MOST_NOTABLE])
        notable = [change for group in groups for change in group.notable if change in chosen]
        is_all = len(notable) == sum(len(group.changes) for group in groups)
        title = "Each change" if is_all else "Changes that stand out"
        blocks.append(folded(title, len(in_turn), _changes(notable, len(in_turn), 5_000)))
        sections = {} if is_all else difference.sections()
        for title, changes in sections.items():
            listed = _changes(changes, len(changes), _DETAIL_BYTES // len(sections))
            blocks.append(folded(title, len(changes), listed))
    return document(blocks)


def _quality(verdict: Verdict, difference: Difference) -> str:
    rows = [
        [text(verdict.label(metric), 80), *metric.texts, _OUTCOMES[metric.outcome]]
        for metric in verdict.metrics[:_MOST_METRICS]
    ]
    label, old, new = difference.sizes
    outcome = ""
    if old is not None and new is not None:
        outcome = "same"
        if old != new:
            outcome = "larger" if new > old else "smaller"
    sizes = ("?" if size is None else bytes_text(size) for size in (old, new))
    costs = [[label.capitalize(), *sizes, outcome]]
    for method, latency in zip(verdict.methods or [""], verdict.latencies, strict=False):
        name = text(f"Latency on this computer {method}".strip(), 80)
        costs.append([name, *map(ms_text, latency.medians), _LATENCIES[latency.outcome]])
    return table(("", "Old", "New", ""), rows + costs, len(verdict.metrics) + len(costs), 2_000)


def _bullets(lines: Sequence[str], most: int) -> str:
    """A list that stays under 4,000 bytes, whatever the lines hold."""
    bullets = [f"- {prose(line, 500)}" for line in lines[:most]]
    ends = accumulate(len(bullet.encode()) + 1 for bullet in bullets)
    bullets = [bullet for bullet, end in zip(bullets, ends, strict=True) if end < _BULLET_BYTES]
    if left_out := len(lines) - len(bullets):
        bullets.append(f"- … and {left_out:,} more, in the workbook")
    return "\n".join(bullets)


def _changes(changes: Sequence[Change], total: int, most_bytes: int) -> str:
    rows = (
        [
            place(change.new_id or change.old_id, change.name, change.module),
            f"{'differs' if change.extent else change.aspect} {change.size_text}".strip(),
            code(change.old, 160),
            code(change.new, 160),
        ]
        for change in changes
    )
    return table(("Where", "Change", "Old", "New"), rows, total, most_bytes)
