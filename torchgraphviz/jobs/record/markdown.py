"""`lowering.md`: where a recorded script stopped, and what changed at which stage."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.jobs.record.result import (
    Appearance,
    Fallback,
    Lowering,
    Recording,
    Track,
    encodings_text,
    firsts,
    is_costly,
    move_text,
    numbered_lowerings,
    source_names,
    track_name,
)
from torchgraphviz.write.markdown_parts import code, document, folded, place, prose, table, text

_TABLE_BYTES, _ROWS = 6_000, 20


def lowering_markdown(recording: Recording) -> str:
    blocks = [f"## Lowering by {code(recording.script)}", *map(text, recording.ending.splitlines())]
    blocks += [f"**Warning:** {prose(warning)}" for warning in recording.warnings]
    if recording.stages:
        blocks.append(_stages(recording))
    for number, lowering in numbered_lowerings(recording):
        blocks += _lowering(number, lowering)
    return document(blocks)


def _stages(recording: Recording) -> str:
    rows = (
        [
            f"[{stage.name}]({stage.name}.svg)",
            source_names(stage, recording),
            "<br>".join(filter(None, (code(stage.call), code(stage.line.partition(": ")[0])))),
            "<br>".join(
                text(line) for line in (recording.headlines.get(stage.number), stage.note) if line
            ),
        ]
        for stage in recording.stages
    )
    return table(("Stage", "From", "Made by", "Holds"), rows, len(recording.stages), 20_000)


def _lowering(number: int, lowering: Lowering) -> Iterator[str]:
    yield f"### {number}. {text(lowering.title)}"
    yield " → ".join(stage.name for stage in lowering.stages)
    rows = [[e, stage.name if stage else "none", text(what)] for e, stage, what in firsts(lowering)]
    yield table(("Event", "First stage", "What"), rows, len(rows), _TABLE_BYTES)
    if lowering.moves:
        yield from ("#### Scales that moved", _moves(lowering))
    if lowering.fallbacks:
        yield from ("#### Fallbacks", _fallbacks(lowering))
    # That a float model had nothing quantized yet is not worth a row.
    if findings := [e for e in lowering.findings if e.finding.severity != "info" or not e.gone_at]:
        yield from ("#### Findings", _findings(findings))
    yield _tracks(lowering)
    gaps = "\n".join(f"- {text(sentence)}" for sentence in lowering.not_compared)
    yield folded("Not compared", len(lowering.not_compared), gaps)


def _moves(lowering: Lowering) -> str:
    rows = (
        [
            move.stage.name,
            code(track_name(move)),
            *map(text, (move.change.old, move.change.new, move_text(move))),
        ]
        for move in lowering.moves
    )
    headers = "Stage", "Tensor", "Before", "After", "Change"
    return table(headers, rows, len(lowering.moves), _TABLE_BYTES, _ROWS)


def _fallbacks(lowering: Lowering) -> str:
    alike: dict[tuple[str, str, str], list[Fallback]] = defaultdict(list)
    for fallback in sorted(lowering.fallbacks, key=lambda fallback: not is_costly(fallback)):
        reason = fallback.reason or "It was quantized, and now computes in float"
        alike[fallback.stage.name, fallback.op.title, reason].append(fallback)
    rows = (
        [stage, code(title), f"{len(ops):,}", place(op.id, op.name, op.module), text(reason, 300)]
        for (stage, title, reason), ops in alike.items()
        for op in [ops[0].op]
    )
    return table(("Stage", "Op", "Count", "First", "Reason"), rows, len(alike), _TABLE_BYTES, _ROWS)


def _findings(findings: list[Appearance]) -> str:
    ordered = sorted(findings, key=lambda e: SEVERITIES.index(e.finding.severity))
    rows = (
        [
            stage.name + (f", gone at {gone_at.name}" if gone_at else ""),
            f"**{finding.severity}**" if finding.severity == "error" else finding.severity,
            code(finding.rule),
            place(finding.id, finding.name, finding.module),
            prose(finding.message),
        ]
        for stage, finding, gone_at in ordered
    )
    headers = "First stage", "Severity", "Rule", "Where", "What"
    return table(headers, rows, len(ordered), _TABLE_BYTES, _ROWS)


def _tracks(lowering: Lowering) -> str:
    """Tensors that moved come first, and the temporaries of a single stage last."""
    moved = {move.track for move in lowering.moves}
    tracks = sorted(
        lowering.tracks, key=lambda track: (track not in moved, len(track.tensors) == 1)
    )
    rows = (
        [place("", track.first.name, track.first.module), _course(track, lowering)]
        for track in tracks
    )
    body = table(("Tensor", "Stages and encoding"), rows, len(tracks), 2 * _TABLE_BYTES)
    return folded("Each tensor's encoding", len(tracks), body)


def _course(track: Track, lowering: Lowering) -> str:
    """Such as `01: float32`, then `02–07: int8  s 0.02  zp -14`: a line for each encoding."""
    moved_at = {move.stage.number for move in lowering.moves if move.track is track}
    runs: list[tuple[str, list[int]]] = []
    for number, tensor in track.tensors.items():
        encodings = encodings_text(tensor)
        if not runs or runs[-1][0] != encodings or number in moved_at:
            runs.append((encodings, []))
        runs[-1][1].append(number)
    lines = []
    for encodings, numbers in runs:
        line = f"{_spans(numbers, lowering)}: {text(encodings)}"
        lines.append(f"**{line}**" if numbers[0] in moved_at else line)
    return "<br>".join(lines)


def _spans(numbers: list[int], lowering: Lowering) -> str:
    """Such as `02–05, 08`, where the stages between do not have the tensor."""
    runs = groupby((stage.number for stage in lowering.stages), key=lambda n: n in numbers)
    spans = (list(run) for is_there, run in runs if is_there)
    return ", ".join(f"{s[0]:02}–{s[-1]:02}" if len(s) > 1 else f"{s[0]:02}" for s in spans)
