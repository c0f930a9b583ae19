"""What was recorded of a script that lowers models."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchgraphviz.ir.difference import Change
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.tensor import Tensor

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
    """For each method that came from an earlier stage, where from."""
    note: str = ""
    is_calibrated: bool = True
    """False for a prepared model that was never converted, and so was read before it saw data."""
    part_of: int | None = None
    """For a backend's form of one delegate, the partitioned stage that holds the delegate."""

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
    """By the number of each stage in which it was found."""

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
    """Of the tensors that have an encoding at some stage."""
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
    """By stage number."""
    lowerings: tuple[Lowering, ...]
    hooks: tuple[HookUse, ...]
    warnings: tuple[str, ...]
