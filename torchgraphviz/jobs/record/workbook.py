"""`lowering.xlsx`: every tensor's encoding at every stage of a recorded script."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import asdict

from torchgraphviz.ir.text import dtype_text, scheme_text
from torchgraphviz.jobs.record.result import (
    Lowering,
    Recording,
    encodings_text,
    firsts,
    move_text,
    numbered_lowerings,
    source_names,
)
from torchgraphviz.write.cells import Shaded
from torchgraphviz.write.columns import Column, in_order, path_column, scale_column
from torchgraphviz.write.sheets import Book, new_workbook

_Rows = Iterator[list[object]]
_MOVED = "FFE7D1"
_LOWERING, _STAGE, _ID = Column("lowering"), Column("stage"), Column("id")
_NAME, _MODULE, _SOURCE = path_column("name", 24), path_column("module"), Column("source", 90)
_SUMMARY = (
    _LOWERING,
    Column("model", 24),
    Column("event", 30, wraps=True),
    _STAGE,
    Column("what", 86, wraps=True),
)
_STAGES = (
    _STAGE,
    Column("from", 18),
    Column("call"),
    Column("holds", 70, wraps=True),
    Column("note", 30, wraps=True),
    _SOURCE,
)
_ENCODINGS = (
    _LOWERING,
    _MODULE,
    _NAME,
    _STAGE,
    Column("dtype"),
    scale_column("scale_min"),
    scale_column("scale_max"),
    Column("zero_point_min"),
    Column("zero_point_max"),
    Column("scheme"),
    Column("scales"),
    _ID,
    Column("name_in_stage"),
    Column("digest"),
    Column("note", 60),
)
_MOVES = (
    _LOWERING,
    _STAGE,
    _ID,
    _MODULE,
    _NAME,
    Column("before", 34, wraps=True),
    Column("after", 34, wraps=True),
    Column("change", wraps=True),
)
_FALLBACKS = (
    _LOWERING,
    _STAGE,
    _ID,
    Column("op"),
    _MODULE,
    Column("to"),
    Column("reason", 56, wraps=True),
    _SOURCE,
)
_FINDINGS = (
    _LOWERING,
    _STAGE,
    Column("severity"),
    Column("rule"),
    _MODULE,
    Column("message", 66, wraps=True),
    Column("gone_at"),
    _ID,
    _NAME,
    _SOURCE,
)
_HOOKS = Column("module", 70), Column("name", 60), Column("state"), Column("purpose")


def write_lowering_workbook(path: Path, recording: Recording) -> None:
    lowerings = list(numbered_lowerings(recording))
    with new_workbook(path) as book:
        book.add_table("Summary", _SUMMARY, _summary_rows(recording), 0)
        book.add_table("Stages", _STAGES, _stage_rows(recording), 1)
        for number, lowering in lowerings:
            _add_tensors(book, "Tensors" if number == 1 else f"Tensors {number}", lowering)
        for name, columns, rows_of in (
            ("Moves", _MOVES, _move_rows),
            ("Fallbacks", _FALLBACKS, _fallback_rows),
            ("Findings", _FINDINGS, _finding_rows),
            ("Encodings", _ENCODINGS, _encoding_rows),
        ):
            rows = ([number, *row] for number, lowering in lowerings for row in rows_of(lowering))
            book.add_table(name, columns, rows)
        hooks = ([hook.module, hook.name, hook.state, hook.purpose] for hook in recording.hooks)
        book.add_table("Hooks", _HOOKS, hooks, 0)


def _summary_rows(recording: Recording) -> _Rows:
    for line in recording.ending.splitlines():
        yield [None, None, recording.script, None, line]
    for warning in recording.warnings:
        yield [None, None, "Warning", None, warning]
    for number, lowering in numbered_lowerings(recording):
        path = " → ".join(stage.name for stage in lowering.stages)
        yield [number, lowering.title, "Stages", None, path]
        for event, stage, what in firsts(lowering):
            yield [number, lowering.title, event, stage.name if stage else "none", what]
        for sentence in lowering.not_compared:
            yield [number, lowering.title, "Not compared", None, sentence]


def _stage_rows(recording: Recording) -> _Rows:
    for stage in recording.stages:
        holds = recording.headlines.get(stage.number)
        yield [
            stage.name,
            source_names(stage, recording),
            stage.call,
            holds,
            stage.note,
            stage.line,
        ]


def _add_tensors(book: Book, name: str, lowering: Lowering) -> None:
    """A row for each tensor and a column for each stage, which is empty where it was not found."""
    moved = {(move.track, move.stage.number) for move in lowering.moves}
    rows: list[Sequence[object]] = []
    for track in lowering.tracks:
        cells: list[object] = []
        for stage in lowering.stages:
            tensor = track.tensors.get(stage.number)
            text = encodings_text(tensor) if tensor else ""
            cells.append(Shaded(text, _MOVED) if (track, stage.number) in moved else text)
        first = next(
            (stage.name for stage in lowering.stages if (track, stage.number) in moved), None
        )
        rows.append([track.first.module, track.first.name, first, *cells])
    stages = (Column(stage.name, 48) for stage in lowering.stages)
    book.add_table(name, [_MODULE, _NAME, Column("first_moved"), *stages], rows)


def _encoding_rows(lowering: Lowering) -> _Rows:
    names = {stage.number: stage.name for stage in lowering.stages}
    for track in lowering.tracks:
        for number, tensor in track.tensors.items():
            for encoding in tensor.encodings:
                cells: dict[str, object] = {
                    "module": track.first.module,
                    "name": track.first.name,
                    "stage": names[number],
                    "id": tensor.id,
                    "name_in_stage": tensor.name,
                    "dtype": dtype_text(encoding),
                    "scheme": scheme_text(encoding),
                    "note": encoding.note,
                }
                if summary := encoding.summary:
                    cells |= {**asdict(summary), "scales": summary.count}
                yield in_order(_ENCODINGS[1:], cells)


def _move_rows(lowering: Lowering) -> _Rows:
    for move in lowering.moves:
        place = move.change.new_id, move.track.first.module, move.track.first.name
        yield [move.stage.name, *place, move.change.old, move.change.new, move_text(move)]


def _fallback_rows(lowering: Lowering) -> _Rows:
    for stage, op, to, reason in lowering.fallbacks:
        source = str(op.source) if op.source else None
        yield [stage.name, op.id, op.title, op.module, to, reason, source]


def _finding_rows(lowering: Lowering) -> _Rows:
    for stage, f, gone_at in lowering.findings:
        cells = {**vars(f), "stage": stage.name, "gone_at": gone_at.name if gone_at else None}
        yield in_order(_FINDINGS[1:], cells)
