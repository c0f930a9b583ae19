"""A difference as a workbook, with old and new side by side."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from openpyxl.styles import Alignment, Font

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.ir import Encoding, Tensor
from torchgraphviz.ir.text import counted, dtype_text, scheme_text
from torchgraphviz.results.difference import Change, Difference, findings_by_rule
from torchgraphviz.write.sheets import (
    BOLD,
    HEADER_FILL,
    SCALE_FORMAT,
    CellLink,
    Column,
    cell,
    new_workbook,
)
from torchgraphviz.write.tables import CHANNEL_ROW_LIMIT, FINDING_COLUMNS

Row = Sequence[object]
_MOST_NOTABLE = 10


def _both(name: str, width: float = 11, number_format: str = "General") -> tuple[Column, Column]:
    return Column(f"old_{name}", width, number_format), Column(f"new_{name}", width, number_format)


_NAME, _MODULE, _RATIO = Column("name", 40), Column("module", 30), Column("ratio", 12, "0.000000")
_SCALES = _both("scale", 14, SCALE_FORMAT)
_STRUCTURE = _NAME, Column("aspect"), Column("kind"), Column("old", 60), Column("new", 60)
_ENCODINGS = (
    *(
        _NAME,
        Column("aspect"),
        _RATIO,
        Column("range_ratio", 12, "0.000"),
        Column("channels_changed"),
    ),
    *(*_both("dtype"), *_both("scheme", 17), *_SCALES, *_both("zero_point")),
    *(*_both("real_min", 11, "0.000"), *_both("real_max", 11, "0.000"), *_both("count")),
    *(*_both("scale_min", 14, SCALE_FORMAT), *_both("scale_max", 14, SCALE_FORMAT)),
    *(*_both("qmin"), *_both("qmax")),
)
_PLACE = _MODULE, *_both("id")
_CHANNELS = _NAME, Column("index"), _RATIO, *_SCALES, *_both("zero_point"), *_both("id")


def write_diff_workbook(path: Path, difference: Difference, heading: str) -> None:
    changes = [change for section in difference.sections().values() for change in section]
    encodings = [change for change in changes if any(change.encodings)]
    structure = [change for change in changes if not any(change.encodings)]
    listed, total = _channel_shares(encodings)
    first_rows, row = {}, 2
    for change, count in listed.items():
        first_rows[change], row = row, row + count
    with new_workbook(path) as book:
        remarks = _remarks(difference, sum(listed.values()), total)
        _fill_summary(book.create_sheet("Summary"), difference, heading, remarks)
        rows = ([c.name, c.aspect, c.kind, c.old, c.new, *_place(c)] for c in structure)
        book.add_table("Structure", (*_STRUCTURE, *_PLACE), rows, 1)
        encoding_rows = (_encoding_row(c, difference, first_rows.get(c)) for c in encodings)
        book.add_table("Encodings", (*_ENCODINGS, *_PLACE), encoding_rows, 1)
        book.add_table("Channels", _CHANNELS, _channel_rows(listed))
        book.add_table("Findings", (Column("status"), *FINDING_COLUMNS), _finding_rows(difference))


def _fill_summary(sheet: Any, difference: Difference, heading: str, remarks: Iterable[str]) -> None:
    for letter, width in zip("ABCD", (44, 16, 16, 16), strict=True):
        sheet.column_dimensions[letter].width = width
    sheet.sheet_view.showGridLines = False
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
    sheet.append([cell(sheet, difference.title, font=Font("Calibri", 16, bold=True))])
    sheet.append([cell(sheet, heading, font=BOLD)])
    verdict = difference.verdict
    for note in verdict.notes if verdict else ():
        sheet.append([cell(sheet, note)])

    def add(headers: Sequence[str], rows: Sequence[Row], number_format: str = "General") -> None:
        if rows:
            sheet.append([])
            sides = ["left", *["right"] * (len(headers) - 1)]
            style = {"font": BOLD, "fill": HEADER_FILL}
            sheet.append(
                [
                    cell(sheet, h, alignment=Alignment(s), **style)
                    for h, s in zip(headers, sides, strict=True)
                ]
            )
        for first, *rest in rows:
            right = Alignment("right")
            numbers = (cell(sheet, n, alignment=right, number_format=number_format) for n in rest)
            sheet.append([cell(sheet, first), *numbers])

    if verdict:
        rows = [
            (
                f"{verdict.label(m)}, dB" if m.known.name == "sqnr" else verdict.label(m),
                *(e and e.value for e in m),
                m.outcome,
            )
            for m in verdict.metrics
        ]
        add(("Quality", "old", "new", "outcome"), rows, "0.000")
    add(("Size", "old", "new"), [("packed bytes", *difference.packed_bytes)], "#,##0")
    add(["New findings"], [[line] for line in findings_by_rule(difference.new_findings)])
    add(["Fixed findings"], [[line] for line in findings_by_rule(difference.fixed_findings)])
    lines = []
    for group in difference.groups:
        lines += [group.text, *(f"    {change}" for change in group.notable[:_MOST_NOTABLE])]
        if len(group.notable) > _MOST_NOTABLE:
            lines.append(f"    … and {len(group.notable) - _MOST_NOTABLE:,} more")
    add(["Changes"], [[line] for line in lines])
    add(["Not compared"], [[sentence] for sentence in difference.not_compared])
    add(["Notes"], [[line] for line in remarks])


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


def _channel_shares(changes: Sequence[Change]) -> tuple[dict[Change, int], int]:
    """How many rows each tensor gets, and how many all would need."""
    wanted = {
        change: change.shift.count
        for change in changes
        if change.shift and change.shift.count and change.shift.new.scheme != "per-tensor"
    }
    shares, room = dict(wanted), CHANNEL_ROW_LIMIT
    for done, change in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[change] = min(wanted[change], room // (len(wanted) - done))
        room -= shares[change]
    return {change: share for change, share in shares.items() if share}, sum(wanted.values())


def _place(change: Change) -> Row:
    return change.module, change.old_id, change.new_id


def _encoding_row(change: Change, difference: Difference, channel_row: int | None) -> Row:
    count = change.shift.count if change.shift else None
    tensors = difference.old.tensor[change.old_id], difference.new.tensor[change.new_id]
    sides = zip(*map(_numbers, change.encodings, tensors), strict=True)
    moved = CellLink(count, "Channels", channel_row) if channel_row else count
    both = (value for pair in sides for value in pair)
    return (
        change.name,
        change.aspect,
        change.ratio,
        change.range_ratio,
        moved,
        *both,
        *_place(change),
    )


def _numbers(encoding: Encoding | None, tensor: Tensor) -> Row:
    if encoding is None:
        return tensor.dtype, "none", *[None] * 9
    single: Row = None, None
    spread: Row = [None] * 5
    if summary := encoding.summary:
        is_uniform = summary.zero_point_min == summary.zero_point_max
        scale = summary.scale_min if summary.count == 1 else None
        single = scale, summary.zero_point_min if is_uniform else None
        spread = (
            summary.real_min,
            summary.real_max,
            summary.count,
            summary.scale_min,
            summary.scale_max,
        )
    form = dtype_text(encoding), scheme_text(encoding)
    return *form, *single, *spread, encoding.qmin, encoding.qmax


def _channel_rows(listed: dict[Change, int]) -> Iterator[Row]:
    for change, count in listed.items():
        for index, *numbers, ratio in change.shift.channels(count) if change.shift else ():
            yield change.name, index, ratio, *numbers, change.old_id, change.new_id


def _finding_rows(difference: Difference) -> Iterator[Row]:
    for status, found in (("new", difference.new_findings), ("fixed", difference.fixed_findings)):
        for finding in found:
            yield status, *(getattr(finding, column.name) for column in FINDING_COLUMNS)
