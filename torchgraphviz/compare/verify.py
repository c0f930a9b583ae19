"""`verify` as a policy over the ledger: all that it can tell without running anything."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torchgraphviz.checks import finding_for, record_checks
from torchgraphviz.checks.context import Fault
from torchgraphviz.checks.storage import INITIALIZE_IT
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.encodings import WIDENED
from torchgraphviz.compare.ledger import Entry, Subject
from torchgraphviz.compare.names import named_after
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import grouped
from torchgraphviz.compare.values import LEFT_UNSET
from torchgraphviz.ir import Finding, Graph, Severity, id_order
from torchgraphviz.ir.families import LAYERS

_ABOUT_THE_RUNTIME = ("backend-refuses", "backend-misreads", "multiplier")
"""The rules whose errors mean that the file does not load, or does not compute its graph."""
_LOWER_AGAIN = "Lower this very program again; if the file still differs, lowering has changed it."
_OTHER_PROGRAM = "Give the program that it was lowered from."
RULES_OF_VERIFY = (
    *("other-program", "op-differs", "scale-differs", "weight-differs", "known-rounding"),
    *("runtime-failed", "runtime-differs"),
)


class Audit:
    """A file against its program, which is the old side. `methods` are as for `correspond`."""

    def __init__(self, program: Graph, shipped: Graph, methods: Mapping[str, str]) -> None:
        self.pairs = correspond(program, shipped, methods)
        self.ledger = ledger_of(self.pairs)
        self.named = named_after(self.pairs)
        """The file's graph, with the program's names."""

    def findings(self) -> list[Finding]:
        """The errors come in the program's order, so that the first is where the two part."""
        refusals = record_checks(self.named, only=_ABOUT_THE_RUNTIME).findings
        different = [entry for entry in self.ledger.entries if entry.state == "different"]
        # An entry with no change of its own, as a missing layer's weight, goes with one that has.
        entries = [e for e in different if e.change and e.subject != "method"]
        if not entries:
            entries = [entry for entry in different if entry.subject != "method"]
        findings: dict[object, Finding] = {}
        for entry in sorted(entries, key=self._position):
            finding = self._finding(entry)
            findings.setdefault((finding.rule, entry.old_id, entry.new_id), finding)
        return [
            *(f for f in refusals if f.severity == "error"),
            *findings.values(),
            *self._roundings(),
        ]

    def hidden(self) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.state == "hidden"]

    def count(self, subject: Subject) -> int:
        """How many of the file's tensors had their encodings or values compared."""
        entries = (e for e in self.ledger.entries if e.subject == subject and e.old_id and e.new_id)
        return len({entry.new_id for entry in entries if entry.state != "hidden"})

    def _position(self, entry: Entry) -> tuple[int, ...]:
        """That of the program's op which the entry is about, or is next to."""
        program, id = self.pairs.old.graph, entry.old_id
        if entry.subject == "output":
            return (len(program.tensors) + len(program.ops),)
        if not id and entry.new_id in self.named.op:
            operands = self.named.op[entry.new_id].operands
            sources = (self.pairs.new.views.source(operand.tensor) for operand in operands)
            partners = [
                self.pairs.new.partner[each] for each in sources if each in self.pairs.new.partner
            ]
            return (
                (max(map(id_order, partners))[0], 1)
                if partners
                else (len(program.tensors) + len(program.ops),)
            )
        if id in program.tensor and program.tensor[id].is_stored:
            id = next((op.id for op in self.pairs.old.views.readers(id)), id)
        return id_order(id) if id else ()

    def _finding(self, entry: Entry) -> Finding:
        change, program = entry.change, self.pairs.old.graph
        rule, seen = _wording(entry, self.pairs)
        severity: Severity = "error"
        advice = _OTHER_PROGRAM if rule == "other-program" else _LOWER_AGAIN
        if entry.reason == LEFT_UNSET and change:
            rule, advice = "unset-state", INITIALIZE_IT
            seen = f"It starts from {change.old} in the program, and the file leaves that out"
        elif entry.reason == WIDENED:
            severity = "warning"
            advice = "Values that the program clips pass through; run it on real inputs to see."
        id = (change.new_id or change.near_id) if change else entry.new_id
        if id in self.named.op and id not in self.named.tensor:
            id = next(iter(self.named.op[id].results), "")
        finding = finding_for(
            rule, id if id in self.named.tensor else "", Fault(severity, seen, advice), self.named
        )
        if op := program.op.get(entry.old_id) if entry.subject == "op" else None:
            # The program's op says best where to look, also if the file has none in its place.
            return replace(finding, name=op.name, module=op.module, source=str(op.source or ""))
        return finding

    def _roundings(self) -> Iterator[Finding]:
        noted = (
            e for e in self.ledger.entries if e.state == "explained" and e.reason.startswith("The ")
        )
        entries = [e for e in noted if e.subject != "op" and e.reason != LEFT_UNSET]
        for alike in grouped((entry.reason, entry) for entry in entries).values():
            seen = self.ledger.sentences(alike)[0].removesuffix(".")
            if ratios := [e.change.ratio for e in alike if e.change and e.change.ratio]:
                seen += f", by up to {max(abs(ratio - 1) for ratio in ratios):.2%}"
            fault = Fault("info", seen, "The backend always does that.")
            yield finding_for("known-rounding", "", fault, self.named)


def _wording(entry: Entry, pairs: Correspondence) -> tuple[str, str]:
    """The rule, and what was seen."""
    change = entry.change
    rule = {"op": "op-differs", "value": "weight-differs", "encoding": "scale-differs"}.get(
        entry.subject, "other-program"
    )
    if change is None:
        return rule, f"Only the {'file' if entry.new_id else 'program'} has this {entry.subject}"
    if change.aspect in ("added", "removed"):
        side, name, id = (
            (pairs.new, "file", entry.new_id)
            if change.new
            else (pairs.old, "program", entry.old_id)
        )
        op = side.graph.op.get(id) if entry.subject == "op" else None
        if (
            op
            and op.family in LAYERS
            and any(side.graph.tensor[o.tensor].is_stored for o in op.factors)
        ):
            rule = "other-program"
        what = change.name if entry.subject == "output" else change.new or change.old
        return rule, f"Only the {name} has {what}"
    if change.aspect == "values" and change.extent:
        return rule, f"It differs from the program's {change.extent}: {change.new} for {change.old}"
    if change.aspect == "inputs" and entry.subject == "output":
        return (
            rule,
            f"The file's {change.name} comes from other layers or inputs: "
            f"{change.new}, not {change.old.removeprefix('old ')}",
        )
    if change.aspect == "inputs":
        op = pairs.new.graph.op[entry.new_id]
        seen = (
            f"{op.title} reads {change.new}, and in the program {change.old.removeprefix('old ')}"
        )
        if op.family in LAYERS and change.old.startswith("old "):
            return (
                "other-program",
                f"{op.title} is fed by other layers or inputs than in the program",
            )
        return rule, seen
    if change.encodings[0] and not change.encodings[1]:
        return rule, f"The file does not quantize it, and the program has {change.old}"
    if change.old == "its scales":
        return rule, "Other values share a scale than in the program"
    detail = f"; they differ {change.size_text}" if change.shift else ""
    return rule, f"The file has {change.new}, and the program {change.old}{detail}"
