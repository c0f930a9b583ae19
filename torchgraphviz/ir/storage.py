"""Where the bytes of a shipped file go, and where its tensors lie in memory while it runs."""

from dataclasses import dataclass
from typing import Literal

PartKind = Literal["weights", "scales", "state", "delegate", "graph", "other data", "padding"]


@dataclass(frozen=True)
class Part:
    """Bytes of one file. The parts of a file add up to its length."""

    file: str
    """Without its folder, since outputs get published."""
    kind: PartKind
    bytes: int
    name: str = ""
    """For a part that belongs to no tensor."""
    tensors: tuple[str, ...] = ()
    """Ids of the tensors that it holds or scales. Equal tensors can share one part."""


@dataclass(frozen=True)
class Arena:
    """A buffer that the application provides for a method."""

    method: str
    index: int
    bytes: int


@dataclass(frozen=True)
class Slot:
    """A tensor's place in an arena, from instruction `first` to `last` of its method."""

    tensor: str
    method: str
    arena: int
    address: int
    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    """What a delegate allocates for itself is not in the plan."""

    arenas: tuple[Arena, ...]
    slots: tuple[Slot, ...]
