"""The account of a comparison: how each thing on either side came out."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.ir import Op, Tensor
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.results.difference import Aspect, Change

State = Literal["equal", "explained", "hidden", "different"]
"""Compared and the same; changed as a rule of lowering allows; out of reach; or anything else."""
Subject = Literal["op", "value", "encoding", "input", "output", "method"]
_STATES: tuple[State, ...] = ("equal", "explained", "hidden", "different")
_NOUNS = {"op": "op", "input": "input", "output": "output", "method": "method"}


class Entry(NamedTuple):
    """One outcome. An id is that of an op or a tensor, or a name. It is empty on a side without."""

    subject: Subject
    state: State
    old_id: str
    new_id: str
    reason: str = ""
    """Why it is explained or hidden, as a sentence with `{}` where the things are to be named."""
    change: Change | None = None


class Noteworthy(str):
    """A reason for something that a backend may do, and that its user should still hear of."""


class Island(NamedTuple):
    old: list[Op]
    new: list[Op]


class Ledger:
    def __init__(self, pairs: Correspondence) -> None:
        self.pairs = pairs
        self.entries: list[Entry] = []
        self.channels_moved: dict[str, int] = {}
        """By the id of a backend's tensor, the argument of `with_channels_moved` that gives it."""
        self.islands: list[Island] = []
        """The ops that are different for want of a partner, grouped by where they lie."""
        self._states: dict[tuple[Subject, str, str], State] = {}

    def add(
        self,
        subject: Subject,
        state: State,
        old_id: str,
        new_id: str,
        reason: str = "",
        change: Change | None = None,
    ) -> None:
        self.entries.append(Entry(subject, state, old_id, new_id, reason, change))
        for key in ((subject, "old", old_id), (subject, "new", new_id)):
            known = self._states.get(key, "equal")
            self._states[key] = state if known == "equal" else max(state, known, key=_STATES.index)

    def add_change(
        self, subject: Subject, change: Change, state: State = "different", reason: str = ""
    ) -> None:
        self.add(subject, state, change.old_id, change.new_id, reason, change)

    def state(self, subject: Subject, side: Side, id: str) -> State | None:
        """The worst of its entries: the one state that the thing ends in."""
        return self._states.get((subject, "old" if side is self.pairs.old else "new", id))

    def stand_ins(self) -> dict[str, str]:
        """By the id of an op that only the new side has, the one old op whose place it takes."""
        return {new[0].id: old[0].id for old, new in self.islands if len(old) == len(new) == 1}

    def partners(self) -> dict[str, str]:
        """By a new tensor's id, that of the old one. An encoding is followed where it moved."""
        entries = (e for e in self.entries if e.subject == "encoding" and e.old_id and e.new_id)
        followed = {
            e.new_id: e.old_id
            for e in entries
            if e.state == "equal" or (e.change and all(e.change.encodings))
        }
        taken = set(followed.values())
        paired = {
            new: old
            for new, old in self.pairs.new.partner.items()
            if old not in taken or self.pairs.old.graph.tensor[old].is_stored
        }
        return paired | followed

    def add_on(
        self, side: Side, subject: Subject, state: State, id: str, reason: str = "",
        change: Change | None = None,
    ) -> None:  # fmt: skip
        """For a thing that only one side has."""
        ids = (id, "") if side is self.pairs.old else ("", id)
        self.add(subject, state, *ids, reason, change)

    def sentences(self, entries: Iterable[Entry]) -> list[str]:
        """Each reason once, with how many things it holds for and the first of them."""
        names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for entry in entries:
            names[entry.reason, _NOUNS.get(entry.subject, "tensor")][self._name(entry)] = None
        return [
            reason.replace("{}", f"{counted(len(named), noun)} ({listed(named, 3)})")
            for (reason, noun), named in names.items()
        ]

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
