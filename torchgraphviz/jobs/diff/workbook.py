"""A difference as a workbook, with old and new side by side. Sheets without rows are left out."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.compare.change import Change
from torchgraphviz.ir import Encoding, Tensor
from torchgraphviz.ir.text import counted, dtype_text, scheme_text
from torchgraphviz.jobs.diff.result import Difference, findings_by_rule
from torchgraphviz.write.cells import CellLink
from torchgraphviz.write.columns import Column, Row, in_order, path_column
from torchgraphviz.write.sheets import new_workbook
from torchgraphviz.write.summary_sheet import SummarySheet
from torchgraphviz.write.tables import CHANNEL_ROW_LIMIT, FINDING_COLUMNS, encoding_cells

_MOST_NOTABLE = 10
_FIRST_DATA_ROW = 2


def _both(name: str, digits: int = 4) -> tuple[Column, Column]:
    return Column(f"old_{name}", digits=digits), Column(f"new_{name}", digits=digits)


_PLACE = path_column("module"), path_column("name", widest=22)
_RATIO, _SCALES = Column("ratio", digits=7), _both("scale", digits=5)
_STRUCTURE = (
    *_PLACE,
    Column("aspect"),
    Column("kind"),
    Column("old", widest=42, wraps=True),
    Column("new", widest=42, wraps=True),
    *_both("id"),
)
_ENCODINGS = (
    *_PLACE,
    *_both("dtype"),
    *_SCALES,
    _RATIO,
    Column("range_ratio"),
    *_both("zero_point"),
    Column("aspect"),
    Column("change"),
    Column("channels_changed"),
    *_both("real_min"),
    *_both("real_max"),
    *_both("scheme"),
    *_both("count"),
    *_both("scale_min", digits=5),
    *_both("scale_max", digits=5),
    *_both("qmin"),
    *_both("qmax"),
    *_both("id"),
)
_CHANNELS = (
    path_column("name", widest=60),
    Column("index"),
    _RATIO,
    *_SCALES,
    *_both("zero_point"),
    *_both("id"),
)
_FINDINGS = Column("status"), *FINDING_COLUMNS


def write_diff_workbook(path: Path, difference: Difference, heading: str) -> None:
    changes = [change for section in difference.sections().values() for change in section]
    encodings = [change for change in changes if change.has_encoding]
    structure = [change for change in changes if not change.has_encoding]
    row_counts, total = _channel_row_counts(encodings)
    # The rows are worked out first, so that each sheet can link to those after it.
    first_rows = {}
    next_row = _FIRST_DATA_ROW
    for change, count in row_counts.items():
        first_rows[change] = next_row
        next_row += count
    links = {
        change: (sheet, row)
        for sheet, members in (("Structure", structure), ("Encodings", encodings))
        for row, change in enumerate(members, _FIRST_DATA_ROW)
    }
    with new_workbook(path) as book:
        summary = SummarySheet(book.add_sheet("Summary"))
        summary.add_title(difference.title, heading)
        _fill_summary(summary, difference, links)
        remarks = _remarks(difference, sum(row_counts.values()), total)
        summary.add_sentences(["Notes"], [[remark] for remark in remarks])
        book.add_table(
            "Structure", _STRUCTURE, (in_order(_STRUCTURE, vars(change)) for change in structure)
        )
        encoding_rows = (
            _encoding_row(change, difference, first_rows.get(change)) for change in encodings
        )
        book.add_table("Encodings", _ENCODINGS, encoding_rows)
        book.add_table("Channels", _CHANNELS, _channel_rows(row_counts))
        book.add_table("Findings", _FINDINGS, _finding_rows(difference))


def _fill_summary(
    summary: SummarySheet, difference: Difference, links: Mapping[Change, tuple[str, int]]
) -> None:
    """`links` has the sheet and the row of each change."""
    verdict = difference.verdict
    for sentence in (*(verdict.notes if verdict else ()), *difference.costs):
        summary.add_sentence(sentence)
    if verdict:
        rows: list[Row] = []
        for metric in verdict.metrics:
            label = verdict.label(metric) + (", dB" if metric.known.name == "sqnr" else "")
            old, new = (side.value if side else None for side in metric.sides)
            rows.append([label, old, new, metric.outcome])
        summary.add_figures(("Quality", "old", "new", "outcome"), rows)
    summary.add_figures(("Size", "old", "new"), [("packed bytes", *difference.packed_bytes)])
    for title, findings in (
        ("New findings", difference.new_findings),
        ("Fixed findings", difference.fixed_findings),
    ):
        summary.add_sentences([title], [[line] for line in findings_by_rule(findings)])
    lines: list[object] = []
    for group in difference.groups:
        lines.append(group.text)
        lines += [
            CellLink(f"    {change}", *links[change]) for change in group.notable[:_MOST_NOTABLE]
        ]
        if len(group.notable) > _MOST_NOTABLE:
            lines.append(f"    … and {len(group.notable) - _MOST_NOTABLE:,} more")
    summary.add_sentences(["Changes"], [[line] for line in lines])
    summary.add_sentences(["Not compared"], [[sentence] for sentence in difference.not_compared])


def _remarks(difference: Difference, listed: int, total: int) -> Iterator[str]:
    yield from (f"Old: {headline(difference.old)}", f"New: {headline(difference.new)}")
    yield "ratio is the new scale over the old; for a tensor with many, the one that moved most."
    yield "range_ratio is the width of the new real range over that of the old."
    if 0 < listed == total:
        yield f"Channels lists every changed channel or block ({total:,})."
    elif total:
        yield (
            f"Channels lists {listed:,} of {counted(total, 'changed channel')} or blocks: those "
            "that moved most in each tensor. A higher tolerance leaves fewer."
        )


def _channel_row_counts(changes: Sequence[Change]) -> tuple[dict[Change, int], int]:
    """How many rows of `Channels` each tensor gets, and how many all would need."""
    wanted = {
        change: change.shift.count
        for change in changes
        if change.shift and change.shift.count and change.shift.new.scheme != "per-tensor"
    }
    shares = dict(wanted)
    room = CHANNEL_ROW_LIMIT
    # The smallest go first. Each takes at most an equal share of the room that is left.
    for done, change in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[change] = min(wanted[change], room // (len(wanted) - done))
        room -= shares[change]
    return {change: share for change, share in shares.items() if share}, sum(wanted.values())


def _encoding_row(change: Change, difference: Difference, channel_row: int | None) -> Row:
    moved = change.shift.count if change.shift else None
    cells = {
        **vars(change),
        "change": change.group_text,
        "ratio": change.ratio,
        "range_ratio": change.range_ratio,
        "channels_changed": CellLink(moved, "Channels", channel_row) if channel_row else moved,
    }
    tensors = difference.old.tensor[change.old_id], difference.new.tensor[change.new_id]
    for side, encoding, tensor in zip(("old", "new"), change.encodings, tensors, strict=True):
        cells |= {f"{side}_{name}": value for name, value in _side_cells(encoding, tensor).items()}
    return in_order(_ENCODINGS, cells)


def _side_cells(encoding: Encoding | None, tensor: Tensor) -> dict[str, object]:
    # Where only the other side has a further encoding, this side shows the one that it keeps.
    encoding = encoding or next(iter(tensor.encodings), None)
    if encoding is None:
        return {"dtype": tensor.dtype, "scheme": "none"}
    form = {"dtype": dtype_text(encoding), "scheme": scheme_text(encoding)}
    return encoding_cells(encoding) | form


def _channel_rows(row_counts: dict[Change, int]) -> Iterator[Row]:
    for change, count in row_counts.items():
        if not change.shift:
            continue
        names = {"name": change.name, "old_id": change.old_id, "new_id": change.new_id}
        for moved in change.shift.channels(count):
            yield in_order(_CHANNELS, {**names, "index": moved.channel, **moved._asdict()})


def _finding_rows(difference: Difference) -> Iterator[Row]:
    for status, found in (("new", difference.new_findings), ("fixed", difference.fixed_findings)):
        for finding in found:
            yield status, *(getattr(finding, column.name) for column in FINDING_COLUMNS)
