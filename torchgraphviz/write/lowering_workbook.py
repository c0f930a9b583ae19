"""`lowering.xlsx`: every tensor's encoding at every stage of a recorded script."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torchgraphviz.ir.text import dtype_text, scheme_text
from torchgraphviz.results.lowering import (
    Lowering,
    Recording,
    encodings_text,
    firsts,
    move_text,
    numbered_lowerings,
    source_names,
)
from torchgraphviz.write.sheets import SCALE_FORMAT, Book, Column, Shaded, new_workbook

_Rows = Iterator[list[object]]
_MOVED = "FFE7D1"
_LOWERING, _STAGE, _ID = Column("lowering", 8), Column("stage", 15), Column("id", 7)
_NAME, _MODULE, _SOURCE = Column("name", 36), Column("module", 30), Column("source", 60)
_SUMMARY = _LOWERING, Column("model", 24), Column("event", 30), _STAGE, Column("what", 120)
_STAGES = (
    _STAGE,
    Column("from", 15),
    Column("call", 28),
    Column("holds", 80),
    Column("note", 30),
    _SOURCE,
)
_ENCODINGS = (
    *(_LOWERING, _NAME, _MODULE, _STAGE, _ID, Column("name_in_stage", 30)),
    *(Column("dtype", 8), Column("scheme", 16), Column("scales", 8)),
    *(Column("scale_min", 14, SCALE_FORMAT), Column("scale_max", 14, SCALE_FORMAT)),
    *(Column("zero_point_min"), Column("zero_point_max"), Column("digest", 34), Column("note", 40)),
)
_MOVES = (
    *(_LOWERING, _STAGE, _ID, _NAME, _MODULE),
    *(Column("before", 44), Column("after", 44), Column("change", 50)),
)
_FALLBACKS = (
    *(_LOWERING, _STAGE, _ID, Column("op", 24), _MODULE),
    *(Column("to", 12), Column("reason", 70), _SOURCE),
)
_FINDINGS = (
    *(_LOWERING, _STAGE, Column("gone_at", 15), Column("severity", 8), Column("rule", 22)),
    *(_ID, _NAME, _MODULE, Column("message", 100), _SOURCE),
)
_HOOKS = Column("module", 60), Column("name", 46), Column("state", 13), Column("purpose", 28)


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
            rows = ([number, *row] for number, each in lowerings for row in rows_of(each))
            book.add_table(name, columns, rows)
        hooks = ([each.module, each.name, each.state, each.purpose] for each in recording.hooks)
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
        first = next((s.name for s in lowering.stages if (track, s.number) in moved), None)
        rows.append([track.first.name, track.first.module, first, *cells])
    columns = [c.fitted(str(row[i]) for row in rows) for i, c in enumerate((_NAME, _MODULE))]
    columns.append(Column("first_moved", 15))
    for stage in lowering.stages:
        tensors = (track.tensors.get(stage.number) for track in lowering.tracks)
        longest = max((len(encodings_text(tensor)) for tensor in tensors if tensor), default=0)
        columns.append(Column(stage.name, min(longest, 48)))
    book.add_table(name, columns, rows, 1)


def _encoding_rows(lowering: Lowering) -> _Rows:
    names = {stage.number: stage.name for stage in lowering.stages}
    for track in lowering.tracks:
        for number, tensor in track.tensors.items():
            place = track.first.name, track.first.module, names[number], tensor.id, tensor.name
            for encoding in tensor.encodings:
                numbers: list[object] = [None] * 6
                if each := encoding.summary:
                    numbers = [each.count, each.scale_min, each.scale_max]
                    numbers += [each.zero_point_min, each.zero_point_max, each.digest]
                yield [*place, dtype_text(encoding), scheme_text(encoding), *numbers, encoding.note]


def _move_rows(lowering: Lowering) -> _Rows:
    for move in lowering.moves:
        place = move.change.new_id, move.track.first.name, move.track.first.module
        yield [move.stage.name, *place, move.change.old, move.change.new, move_text(move)]


def _fallback_rows(lowering: Lowering) -> _Rows:
    for stage, op, to, reason in lowering.fallbacks:
        yield [stage.name, op.id, op.title, op.module, to, reason, op.source and str(op.source)]


def _finding_rows(lowering: Lowering) -> _Rows:
    for stage, f, gone_at in lowering.findings:
        when = stage.name, gone_at and gone_at.name
        yield [*when, f.severity, f.rule, f.id, f.name, f.module, f.message, f.source]
