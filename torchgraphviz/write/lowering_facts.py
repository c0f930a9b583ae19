"""What the reports of a recording say alike: in Markdown, in the workbook and on the terminal."""

from collections.abc import Iterator
from typing import NamedTuple

from torchgraphviz.ir.finding import SEVERITIES, place_text
from torchgraphviz.ir.lowering import Fallback, Lowering, Move, Recording, Stage
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import counted, encoding_text


class First(NamedTuple):
    """The first stage at which something happened, or None if it never did."""

    event: str
    stage: Stage | None = None
    what: str = ""


def followed(recording: Recording) -> Iterator[tuple[int, Lowering]]:
    """The lowerings, numbered. A lone export with nothing quantized has nothing to follow."""
    telling = (e for e in recording.lowerings if len(e.stages) > 1 or e.tracks or e.findings)
    return enumerate(telling, 1)


def firsts(lowering: Lowering) -> list[First]:
    moves = [(move.stage, f"{track_name(move)}: {move_text(move)}") for move in lowering.moves]
    fallbacks = [
        (each.stage, f"{each.op.title} {fallback_text(each)}")
        for each in sorted(lowering.fallbacks, key=lambda each: not is_costly(each))
    ]
    by_severity = sorted(lowering.findings, key=lambda e: SEVERITIES.index(e.finding.severity))
    findings = [
        (stage, f"{f.severity}: {f.rule}: {place_text(f.id, f.name, f.module)}".rstrip(": "))
        for stage, f, _ in by_severity
        if f.severity != "info"
    ]
    return [
        _first("A scale moved", moves),
        _first("An op fell back", fallbacks),
        _first("An error or warning appeared", findings),
    ]


def _first(event: str, found: list[tuple[Stage, str]]) -> First:
    if not found:
        return First(event)
    stage, what = min(found, key=lambda each: each[0].number)
    others = sum(each.number == stage.number for each, _ in found) - 1
    return First(event, stage, f"{what}, and {others:,} more" if others else what)


def is_costly(fallback: Fallback) -> bool:
    """Reshapes and indices are cheap wherever they run."""
    return fallback.op.role == "compute" and fallback.op.precision != "integer"


def fallback_text(fallback: Fallback) -> str:
    return "now computes in float" if fallback.to == "float" else f"({fallback.reason})"


def track_name(move: Move) -> str:
    return place_text("", move.track.first.name, move.track.first.module)


def move_text(move: Move) -> str:
    return ", ".join(filter(None, (move.change.gist, move.change.size_text))) or "zero point"


def encodings_text(tensor: Tensor) -> str:
    return "; ".join(map(encoding_text, tensor.encodings)) or tensor.dtype or "not quantized"


def source_names(stage: Stage, recording: Recording) -> str:
    numbers = {source.stage for source in stage.sources.values()}
    return ", ".join(each.name for each in recording.stages if each.number in numbers)


def summary_lines(recording: Recording) -> Iterator[str]:
    yield f"Recorded {counted(len(recording.stages), 'stage')}. {recording.ending}"
    for _, lowering in followed(recording):
        yield f"{lowering.title}: {' → '.join(stage.name for stage in lowering.stages)}"
        for event, stage, what in firsts(lowering):
            if stage:
                yield f"  {event} at {stage.name}: {what}"
