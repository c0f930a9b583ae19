"""The account of a comparison. Each thing on either side is different until a check settles it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal, NamedTuple

from torchgraphviz.compare.change import Aspect, Change
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.ir import Op, Tensor
from torchgraphviz.ir.text import counted, listed

State = Literal["equal", "explained", "hidden", "different"]
"""Compared and the same; changed as a named rule allows; out of reach; or anything else."""
Subject = Literal["op", "value", "encoding", "input", "output", "method"]
_STATES: tuple[State, ...] = ("equal", "explained", "hidden", "different")


class Case(Enum):
    """The entries that a job treats in a way of their own. Each value is the entry's reason."""

    NO_CONSTANTS = (
        "Only a .pte or a program manager has constant methods, so {} could not be compared."
    )
    NO_VALUES = "One side does not hold the values of {}."
    LEFT_UNSET = "The file leaves out the first value of {}."
    WIDENED = "The backend saturates {} only at the ends of their dtype."
    SHARED_OTHERWISE = "Other values of {} share a scale."
    OTHER_OUTPUT = "The type or the value of {} differs."


Reason = Case | str
"""Why an entry has its state, as a sentence with `{}` where the things are to be named."""


class Entry(NamedTuple):
    """One outcome. An id is that of an op or a tensor, or a name. It is empty on a side without."""

    subject: Subject
    state: State
    old_id: str
    new_id: str
    reason: Reason = ""
    change: Change | None = None


class Noteworthy(str):
    """A reason for something that a backend may do, and that its user should still hear of."""


class Ledger:
    def __init__(self, pairs: Correspondence) -> None:
        self.pairs = pairs
        self.entries: list[Entry] = []
        self.trusted = set(pairs.tensors)
        """The pairs of tensors that must be equal if the sides are. Others may be mispaired."""
        self.channels_moved: dict[str, int] = {}
        """The argument of `with_channels_moved` that gives each of a backend's tensors, by id."""
        self._states: dict[tuple[Subject, str, str], State] = {}

    def settle(
        self,
        subject: Subject,
        state: State,
        old_id: str,
        new_id: str,
        reason: Reason = "",
        change: Change | None = None,
    ) -> None:
        self.entries.append(Entry(subject, state, old_id, new_id, reason, change))
        for key in ((subject, "old", old_id), (subject, "new", new_id)):
            self._states[key] = max(state, self._states.get(key, state), key=_STATES.index)

    def settle_on(
        self,
        side: Side,
        subject: Subject,
        state: State,
        id: str,
        reason: Reason = "",
        change: Change | None = None,
    ) -> None:
        """Settles a thing that only one side has."""
        ids = (id, "") if side is self.pairs.old else ("", id)
        self.settle(subject, state, *ids, reason, change)

    def add_change(
        self, subject: Subject, change: Change, state: State = "different", reason: Reason = ""
    ) -> None:
        self.settle(subject, state, change.old_id, change.new_id, reason, change)

    def is_settled(self, subject: Subject, side: Side, id: str) -> bool:
        return (subject, self._side_name(side), id) in self._states

    def state(self, subject: Subject, side: Side, id: str) -> State:
        """The worst of its entries."""
        return self._states.get((subject, self._side_name(side), id), "different")

    def turned(self, pairs: Correspondence) -> "Ledger":
        """The same account for `pairs`, which has our old side as its new one."""
        ledger = Ledger(pairs)
        ledger.trusted = {(new, old) for old, new in self.trusted}
        for entry in self.entries:
            change = _turned(entry.change, pairs.new) if entry.change else None
            ledger.settle(
                entry.subject, entry.state, entry.new_id, entry.old_id, entry.reason, change
            )
        return ledger

    def partners(self) -> dict[str, str]:
        """The old id for each new tensor's id. An encoding is followed where it moved."""
        followed = {
            entry.new_id: entry.old_id
            for entry in self.entries
            if entry.subject == "encoding" and entry.old_id and entry.new_id
            if entry.state == "equal" or (entry.change and all(entry.change.encodings))
        }
        taken = set(followed.values())
        paired = {
            new: old
            for new, old in self.pairs.new.partner.items()
            if old not in taken or self.pairs.old.graph.tensor[old].is_stored
        }
        return paired | followed

    def sentences(self, entries: Iterable[Entry]) -> list[str]:
        """Each reason once, with how many things it holds for and the first of them."""
        names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for entry in entries:
            noun = "tensor" if entry.subject in ("value", "encoding") else entry.subject
            reason = entry.reason.value if isinstance(entry.reason, Case) else entry.reason
            names[reason, noun][self._name(entry)] = None
        return [
            reason.replace("{}", f"{counted(len(named), noun)} ({listed(named, 3)})")
            for (reason, noun), named in names.items()
        ]

    def _side_name(self, side: Side) -> str:
        return "old" if side is self.pairs.old else "new"

    def _name(self, entry: Entry) -> str:
        graph = (self.pairs.new if entry.new_id else self.pairs.old).graph
        id = entry.new_id or entry.old_id
        item = (graph.op if entry.subject == "op" else graph.tensor).get(id)
        return f"{id} {item.name}" if item else id


def change_of(
    aspect: Aspect, old: Op | Tensor, new: Op | Tensor, before: str, after: str, **details: Any
) -> Change:
    kind: Literal["op", "tensor"] = "op" if isinstance(new, Op) else "tensor"
    named = new if new.module or not old.module else old
    return Change(kind, aspect, new.name, named.module, old.id, new.id, before, after, **details)


def _turned(change: Change, new: Side) -> Change:
    item = (new.graph.op if change.kind == "op" else new.graph.tensor).get(change.old_id)
    change = dataclasses.replace(change, name=item.name if item else change.name)
    return dataclasses.replace(
        change, old_id=change.new_id, new_id=change.old_id, old=change.new, new=change.old
    )
