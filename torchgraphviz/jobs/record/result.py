"""What was recorded of a script that lowers models, and what its reports say alike."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchgraphviz.compare.change import Change
from torchgraphviz.ir import Finding, Op, Tensor
from torchgraphviz.ir.finding import SEVERITIES, place_text
from torchgraphviz.ir.text import counted, encoding_text

StageKind = Literal[
    "exported", "prepared", "converted", "edge", "transformed", "partitioned", "qnn", "arm", "final"
]
HookState = Literal["hooked", "not imported", "not installed", "missing"]


class Place(NamedTuple):
    """One method of one stage."""

    stage: int
    method: str


@dataclass(frozen=True)
class Stage:
    """A program as one call left it."""

    number: int
    kind: StageKind
    call: str
    """The function that made it."""
    line: str
    """Where the script called that."""
    sources: dict[str, Place] = field(default_factory=dict)
    """Where each method came from, if it came from an earlier stage."""
    note: str = ""
    is_calibrated: bool = True
    """False for a prepared model that was never converted, and so was read before it saw data."""
    part_of: int | None = None
    """If this is a backend's form of one delegate, the partitioned stage that holds that."""

    @property
    def name(self) -> str:
        """The stem of its files."""
        return f"{self.number:02}-{self.kind}"

    @property
    def is_delegate(self) -> bool:
        return self.kind in ("qnn", "arm")


@dataclass(frozen=True)
class HookUse:
    """Whether one of the functions that we watch was there to be watched."""

    module: str
    name: str
    purpose: str
    state: HookState


@dataclass(eq=False)
class Track:
    """One tensor through the stages of a lowering."""

    tensors: dict[int, Tensor] = field(default_factory=dict)
    """The tensor in each stage in which it was found, by the stage's number."""

    @property
    def first(self) -> Tensor:
        """It keeps the name that it had first, which is the one that the user knows."""
        return next(iter(self.tensors.values()))


class Move(NamedTuple):
    """An encoding that a stage changed or dropped."""

    stage: Stage
    track: Track
    change: Change


class Fallback(NamedTuple):
    """An op that a stage left outside every delegate, or that it turned from quantized to float."""

    stage: Stage
    op: Op
    to: Literal["no delegate", "float"]
    reason: str


class Appearance(NamedTuple):
    """A finding, with the stage that has it first and the stage that no longer does, if any."""

    stage: Stage
    finding: Finding
    gone_at: Stage | None = None


@dataclass(frozen=True)
class Lowering:
    """One method of one model, from its first stage to its last."""

    title: str
    stages: tuple[Stage, ...]
    tracks: tuple[Track, ...]
    """There is one for each tensor that has an encoding at some stage."""
    moves: tuple[Move, ...]
    fallbacks: tuple[Fallback, ...]
    findings: tuple[Appearance, ...]
    not_compared: tuple[str, ...]


@dataclass(frozen=True)
class Recording:
    """All that the reports say."""

    script: str
    exit_status: int
    ending: str
    """How the script ended and, if it failed, where."""
    stages: tuple[Stage, ...]
    headlines: dict[int, str]
    """Each stage's headline, by its number."""
    lowerings: tuple[Lowering, ...]
    programs: Mapping[str, str]
    """The call that each saved program was given to, by the name of its file."""
    hooks: tuple[HookUse, ...]
    warnings: tuple[str, ...]


class First(NamedTuple):
    """The first stage at which something happened, or None if it never did."""

    event: str
    stage: Stage | None = None
    what: str = ""


def numbered_lowerings(recording: Recording) -> Iterator[tuple[int, Lowering]]:
    """The lowerings, numbered. A lone export with nothing quantized has nothing to follow."""
    telling = (e for e in recording.lowerings if len(e.stages) > 1 or e.tracks or e.findings)
    return enumerate(telling, 1)


def firsts(lowering: Lowering) -> list[First]:
    moves = [(move.stage, f"{track_name(move)}: {move_text(move)}") for move in lowering.moves]
    fallbacks = [
        (fallback.stage, f"{fallback.op.title} {fallback_text(fallback)}")
        for fallback in sorted(lowering.fallbacks, key=lambda fallback: not is_costly(fallback))
    ]
    by_severity = sorted(lowering.findings, key=lambda e: SEVERITIES.index(e.finding.severity))
    findings = [
        (
            stage,
            _finding_text(finding),
        )
        for stage, finding, _ in by_severity
        if finding.severity != "info"
    ]
    return [
        _first("A scale moved", moves),
        _first("An op was left out of the delegates, or became float", fallbacks),
        _first("An error or warning appeared", findings),
    ]


def _first(event: str, found: list[tuple[Stage, str]]) -> First:
    if not found:
        return First(event)
    stage, what = min(found, key=lambda pair: pair[0].number)
    others = sum(earlier.number == stage.number for earlier, _ in found) - 1
    return First(event, stage, f"{what}, and {others:,} more" if others else what)


def is_costly(fallback: Fallback) -> bool:
    """Reshapes and indices are cheap wherever they run."""
    return fallback.op.role == "compute" and fallback.op.precision != "integer"


def fallback_text(fallback: Fallback) -> str:
    return "now computes in float" if fallback.to == "float" else f"({fallback.reason})"


def track_name(move: Move) -> str:
    return place_text("", move.track.first.name, move.track.first.module)


def move_text(move: Move) -> str:
    return ", ".join(filter(None, (move.change.group_text, move.change.size_text))) or "zero point"


def encodings_text(tensor: Tensor) -> str:
    return "; ".join(map(encoding_text, tensor.encodings)) or tensor.dtype or "not quantized"


def source_names(stage: Stage, recording: Recording) -> str:
    numbers = {source.stage for source in stage.sources.values()}
    return ", ".join(stage.name for stage in recording.stages if stage.number in numbers)


def summary_lines(recording: Recording) -> Iterator[str]:
    yield f"Recorded {counted(len(recording.stages), 'stage')}. {recording.ending}"
    for _, lowering in numbered_lowerings(recording):
        yield f"{lowering.title}: {' → '.join(stage.name for stage in lowering.stages)}"
        for event, stage, what in firsts(lowering):
            if stage:
                yield f"  {event} at {stage.name}: {what}"


def _finding_text(finding: Finding) -> str:
    place = place_text(finding.id, finding.name, finding.module)
    return f"{finding.severity}: {finding.rule}: {place}".rstrip(": ")
