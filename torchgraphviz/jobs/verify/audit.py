"""Puts into words all that the ledger tells of a file, without running anything."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain

from torchgraphviz.checks import finding_for, record_checks
from torchgraphviz.checks.context import Fault
from torchgraphviz.checks.storage import INITIALIZE_IT
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.ends import paired_ends
from torchgraphviz.compare.ledger import Case, Entry, Noteworthy, State, Subject
from torchgraphviz.compare.names import named_after
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import Island, grouped
from torchgraphviz.ir import Finding, Graph, Op, id_order
from torchgraphviz.ir.families import LAYERS

_ABOUT_THE_RUNTIME = ("backend-refuses", "backend-misreads", "multiplier", "bias-scale")
"""The rules whose errors mean that the file does not load, or does not compute its graph."""
_LOWER_AGAIN = "Lower this very program again; if the file still differs, lowering has changed it."
_OTHER_PROGRAM = "Give the program that it was lowered from."
_RULE_OF_A_SUBJECT = {"op": "op-differs", "value": "weight-differs", "encoding": "scale-differs"}
RULES_OF_VERIFY = (
    *("other-program", "op-differs", "scale-differs", "weight-differs", "known-rounding"),
    *("runtime-failed", "runtime-differs", "unset-state", "float16-overflow", *_ABOUT_THE_RUNTIME),
)


class Audit:
    """A file against its program, which is the old side. `methods` are as for `correspond`."""

    def __init__(self, program: Graph, shipped: Graph, methods: Mapping[str, str]) -> None:
        self.pairs = correspond(program, shipped, methods)
        self.ledger = ledger_of(self.pairs)
        self.named = named_after(self.pairs)
        """The file's graph, with the program's names."""

    def entries(self, state: State) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.state == state]

    def gaps(self) -> tuple[int, int]:
        """How many entries are different, and how many hidden, apart from those of methods."""
        states = [entry.state for entry in self.ledger.entries if entry.subject != "method"]
        return states.count("different"), states.count("hidden")

    def refusals(self) -> list[Finding]:
        """What `check` knows that the runtime refuses or misreads."""
        findings = record_checks(self.named, only=_ABOUT_THE_RUNTIME).findings
        # A portable kernel applies a bias's own scale. A delegate takes it for that of the sum.
        return [
            finding
            for finding in findings
            if finding.severity == "error"
            if finding.rule != "bias-scale"
            or any(op.spec.is_kernel for op in self.named.consumers(finding.id))
        ]

    def differences(self) -> list[tuple[Entry, Finding]]:
        """Each entry that is different, in words, and in the program's order."""
        placed = [(self._op_of(entry), entry) for entry in self.entries("different")]
        placed.sort(key=lambda pair: (0, *id_order(pair[0].id)) if pair[0] else (1,))
        return [(entry, self._finding_of(entry, op)) for op, entry in placed]

    def count(self, subject: Subject) -> int:
        """How many of the program's ops, or of the file's tensors, were compared by reading."""
        side = self.pairs.old if subject == "op" else self.pairs.new
        ids = {
            entry.old_id if subject == "op" else entry.new_id
            for entry in self.ledger.entries
            if entry.subject == subject and entry.old_id and entry.new_id
        }
        if subject == "op":
            ids &= {op.id for op in side.ops if op.role == "compute"}
        return sum(self.ledger.state(subject, side, id) != "hidden" for id in ids)

    def unread_ops(self) -> list[Op]:
        """Those of the program that compute, and that only a run can vouch for."""
        computing = (op for op in self.pairs.old.ops if op.role == "compute")
        return [
            op for op in computing if self.ledger.state("op", self.pairs.old, op.id) == "hidden"
        ]

    @cached_property
    def different_ops(self) -> set[str]:
        """The ids of the program's ops at which reading has found a difference."""
        places = map(self._op_of, self.entries("different"))
        return {op.id for op in places if op}

    @cached_property
    def unread(self) -> list[Island]:
        """The ops that reading could not compare, in order."""
        islands = list(self.pairs.islands)
        for link in self.pairs.links:
            if self.ledger.state("op", self.pairs.old, link.old.op.id) == "hidden":
                islands.append(Island(link.old.ops, link.new.ops))
        return sorted(islands, key=lambda island: id_order((island.old or island.new)[0].id))

    def place_of(self, island: Island) -> Op | None:
        """Its first op in the program, or else the op that reads what only the file has."""
        shipped = self.pairs.new
        results = (id for op in island.new for id in op.results)
        readers = (op for id in results for op in shipped.views.readers(id))
        linked = (shipped.link[op.id].old.op for op in readers if op.id in shipped.link)
        return next(chain(island.old, linked), None)

    def ops_of(self, entry: Entry) -> tuple[Side, set[str]]:
        """The ops that an entry is about, or that make or read its tensor: the program's if any."""
        side, id = (
            (self.pairs.old, entry.old_id) if entry.old_id else (self.pairs.new, entry.new_id)
        )
        if entry.subject == "op":
            return side, {id}
        id = self._ends.get(id, id)
        if id not in side.graph.tensor:
            return side, set()
        ops = [side.graph.producer(id), *side.views.readers(id)]
        return side, {op.id for op in ops if op}

    @cached_property
    def _ends(self) -> dict[str, str]:
        return {name: old.tensor for name, old, _ in paired_ends(self.pairs)}

    def _op_of(self, entry: Entry) -> Op | None:
        """The program's op that the entry is about, or that makes or first reads its tensor."""
        side, ops = self.ops_of(entry)
        id = min(ops, key=id_order, default="")
        if side is self.pairs.old or id in side.link:
            return side.graph.op.get(id) if side is self.pairs.old else side.link[id].old.op
        islands = (island for island in self.pairs.islands if any(op.id == id for op in island.new))
        return next(map(self.place_of, islands), None)

    def _finding_of(self, entry: Entry, place: Op | None) -> Finding:
        change = entry.change
        rule, seen = _wording(entry, self.pairs)
        advice = _OTHER_PROGRAM if rule == "other-program" else _LOWER_AGAIN
        if entry.reason is Case.LEFT_UNSET and change:
            seen = f"It starts from {change.old} in the program, and the file leaves that out"
            rule, advice = "unset-state", INITIALIZE_IT
        elif entry.reason is Case.WIDENED:
            advice = "Values that the program clips pass through. Use the dtype's whole range."
        id = change.new_id if change else entry.new_id
        finding = self._finding(rule, id, Fault("error", seen, advice))
        if change and change.aspect == "removed":
            finding = dataclasses.replace(finding, name=change.name)
        # Of the ops that a backend has fused, only the program can say which one it is.
        is_lone = not (entry.old_id and entry.new_id)
        if place and (entry.subject == "op" or is_lone or not finding.module):
            return dataclasses.replace(finding, module=place.module, source=str(place.source or ""))
        return finding

    def _finding(self, rule: str, id: str, fault: Fault) -> Finding:
        """`id` is that of an op or a tensor of the file."""
        if id in self.named.op and id not in self.named.tensor:
            id = next(iter(self.named.op[id].results), "")
        return finding_for(rule, id if id in self.named.tensor else "", fault, self.named)

    def roundings(self) -> Iterator[Finding]:
        """What the row of a backend allows it, and its user should still hear of."""
        entries = (entry for entry in self.ledger.entries if isinstance(entry.reason, Noteworthy))
        for alike in grouped((entry.reason, entry) for entry in entries).values():
            seen = self.ledger.sentences(alike)[0].removesuffix(".")
            if ratios := [
                entry.change.ratio for entry in alike if entry.change and entry.change.ratio
            ]:
                seen += f", by up to {max(abs(ratio - 1) for ratio in ratios):.2%}"
            yield self._finding(
                "known-rounding", "", Fault("info", seen, "The backend always does that.")
            )


def _wording(entry: Entry, pairs: Correspondence) -> tuple[str, str]:
    """The rule, and what was seen."""
    change = entry.change
    rule = _RULE_OF_A_SUBJECT.get(entry.subject, "other-program")
    owner = "file" if entry.new_id else "program"
    if change is None:
        return rule, f"Only the {owner} has this {entry.subject}"
    if change.aspect in ("added", "removed"):
        what = change.new or change.old
        if entry.subject in ("output", "method"):
            what = change.name if entry.subject == "output" else f"the method {change.name}"
        elif entry.subject == "encoding":
            what = f"a rounding to {what}"
        return "other-program" if entry.subject == "value" else rule, f"Only the {owner} has {what}"
    if entry.subject == "method":
        return (
            rule,
            f"{change.name} gives {change.new} in the file, and {change.old} in the program",
        )
    if entry.reason is Case.OTHER_OUTPUT:
        return rule, f"As {change.name}, the file has {change.new}, and the program {change.old}"
    if change.aspect == "values" and change.extent:
        return rule, f"It differs from the program's {change.extent}: {change.new} for {change.old}"
    if change.aspect == "inputs" and entry.subject == "output":
        return rule, f"The file's {change.name} comes from other layers or inputs: {change.new}"
    if change.aspect == "inputs" and entry.subject == "op":
        op = pairs.new.graph.op[entry.new_id]
        seen = f"{op.title} is fed by other layers or inputs than in the program: {change.new}"
        return "other-program" if op.family in LAYERS else rule, seen
    if entry.reason is Case.SHARED_OTHERWISE:
        return rule, "Other values share a scale than in the program"
    if change.aspect == "encoding" and not any(change.encodings):
        return rule, f"In the file it {change.new}, and in the program it {change.old}"
    if change.encodings[0] and not pairs.new.graph.tensor[change.new_id].encodings:
        return rule, f"The file does not quantize it, and the program has {change.old}"
    detail = f"; they differ {change.size_text}" if change.shift else ""
    return rule, f"The file has {change.new}, and the program {change.old}{detail}"
