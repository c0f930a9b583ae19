"""`verify` as a policy over the ledger: all that it can tell without running anything."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torchgraphviz.checks import finding_for, record_checks
from torchgraphviz.checks.context import Fault
from torchgraphviz.checks.storage import INITIALIZE_IT
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.encodings import SHARED_OTHERWISE
from torchgraphviz.compare.forms import WIDENED
from torchgraphviz.compare.ledger import Entry, Island, Noteworthy, Subject
from torchgraphviz.compare.leftovers import has_weight, neighbours
from torchgraphviz.compare.names import named_after
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import grouped
from torchgraphviz.compare.values import LEFT_UNSET
from torchgraphviz.ir import Finding, Graph, Op, id_order
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.text import listed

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

    def findings(self) -> list[Finding]:
        """The errors come in the program's order, so that the first is where the two part."""
        refusals = record_checks(self.named, only=_ABOUT_THE_RUNTIME).findings
        # A portable kernel applies a bias's own scale. A delegate takes it for that of the sum.
        refusals = tuple(f for f in refusals if f.rule != "bias-scale" or self._is_delegated(f.id))
        different = [
            e for e in self.ledger.entries if e.state == "different" and e.subject != "method"
        ]
        # An entry with no change of its own, as a missing layer's weight, goes with one that has.
        entries = [entry for entry in different if entry.change] or different
        placed = [self._of_island(island) for island in self.ledger.islands]
        said = set()
        for entry in entries:
            if entry.subject != "op" or (entry.old_id and entry.new_id):
                finding = self._of_entry(entry)
                if (key := (finding.rule, entry.old_id, entry.new_id)) not in said:
                    said.add(key)
                    placed.append((self._place_of(entry), finding))
        return [
            *(finding for finding in refusals if finding.severity == "error"),
            *(_located(finding, op) for op, finding in sorted(placed, key=_position)),
            *self._roundings(),
        ]

    def hidden(self) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.state == "hidden"]

    def _is_delegated(self, id: str) -> bool:
        return any(op.spec.is_kernel for op in self.named.consumers(id))

    def error_count(self) -> int:
        return sum(e.state == "different" and e.subject != "method" for e in self.ledger.entries)

    def missing_methods(self) -> list[Finding]:
        entries = (e for e in self.ledger.entries if e.subject == "method" and e.state != "equal")
        texts = (
            f"Only the {'file' if e.new_id else 'program'} has the method {e.new_id or e.old_id}"
            for e in entries
        )
        faults = (Fault("error", text, _OTHER_PROGRAM) for text in texts)
        return [finding_for("other-program", "", fault, self.named) for fault in faults]

    def ops_of(self, entry: Entry) -> set[str]:
        """The ids of the program's ops that an entry is about, or that read its tensor."""
        program = self.pairs.old
        if entry.subject == "op":
            return {entry.old_id} & program.graph.op.keys()
        if entry.old_id not in program.graph.tensor:
            return set()
        ops = [program.graph.producer(entry.old_id), *program.views.readers(entry.old_id)]
        return {op.id for op in ops if op}

    def methods_of(self, entry: Entry) -> set[str]:
        """The file's methods that an entry may be in."""
        shipped = self.pairs.new
        item = shipped.graph.op.get(entry.new_id) or shipped.graph.tensor.get(entry.new_id)
        return {shipped.graph.method_of(item)} if item else set(shipped.methods)

    def count(self, subject: Subject) -> int:
        """How many of the file's tensors had their encodings or values compared."""
        entries = (e for e in self.ledger.entries if e.subject == subject and e.old_id and e.new_id)
        return len({entry.new_id for entry in entries if entry.state != "hidden"})

    def _place_of(self, entry: Entry) -> Op | None:
        """The program's op that the entry is about, or that makes or first reads its tensor."""
        program = self.pairs.old
        if entry.subject == "op":
            return program.graph.op.get(entry.old_id)
        if entry.old_id not in program.graph.tensor:
            return None
        readers = program.views.readers(entry.old_id)
        return program.graph.producer(entry.old_id) or next(iter(readers), None)

    def _of_island(self, island: Island) -> tuple[Op | None, Finding]:
        program, shipped = self.pairs.old, self.pairs.new
        ours, theirs = (listed([op.title for op in ops], 4) for ops in island)
        seen = f"The file has {theirs} where the program has {ours}"
        if not (ours and theirs):
            seen = f"Only the file has {theirs}" if theirs else f"Only the program has {ours}"
        sides = (program, island.old), (shipped, island.new)
        has_layer = any(op.family in LAYERS and has_weight(op, s) for s, ops in sides for op in ops)
        rule = "other-program" if has_layer else "op-differs"
        results = [id for op in island.new for id in op.results]
        place = next(iter(island.old), None)
        if place is None:
            # What only the file has goes by the program's op that would read it.
            readers = (op for id in results for op in shipped.views.readers(id))
            links = (shipped.link[op.id] for op in readers if op.id in shipped.link)
            place = next((link.old.op for link in links), None)
            seen += f", before its {place.title}" if place else ""
        id = (
            results[0]
            if results
            else neighbours(program).get(island.old[0].id, "")
            if island.old
            else ""
        )
        finding = self._finding(rule, id, Fault("error", seen, _advice(rule)))
        return place, replace(
            finding, name=island.old[0].name if island.old else finding.name, module=""
        )

    def _of_entry(self, entry: Entry) -> Finding:
        change = entry.change
        rule, seen = _wording(entry, self.pairs)
        fault = Fault("error", seen, _advice(rule))
        if entry.reason == LEFT_UNSET and change:
            seen = f"It starts from {change.old} in the program, and the file leaves that out"
            rule, fault = "unset-state", Fault("error", seen, INITIALIZE_IT)
        elif entry.reason == WIDENED:
            advice = "Values that the program clips pass through; run it on real inputs to see."
            fault = Fault("warning", seen, advice)
        id = (change.new_id or change.near_id) if change else entry.new_id
        finding = self._finding(rule, id, fault)
        # Of the ops that a backend has fused, only the program can say which one it is.
        return replace(finding, module="") if entry.subject == "op" else finding

    def _finding(self, rule: str, id: str, fault: Fault) -> Finding:
        """`id` is that of an op or a tensor of the file."""
        if id in self.named.op and id not in self.named.tensor:
            id = next(iter(self.named.op[id].results), "")
        return finding_for(rule, id if id in self.named.tensor else "", fault, self.named)

    def _roundings(self) -> Iterator[Finding]:
        entries = (entry for entry in self.ledger.entries if isinstance(entry.reason, Noteworthy))
        for alike in grouped((entry.reason, entry) for entry in entries).values():
            seen = self.ledger.sentences(alike)[0].removesuffix(".")
            if ratios := [e.change.ratio for e in alike if e.change and e.change.ratio]:
                seen += f", by up to {max(abs(ratio - 1) for ratio in ratios):.2%}"
            yield self._finding(
                "known-rounding", "", Fault("info", seen, "The backend always does that.")
            )


def _position(placed: tuple[Op | None, Finding]) -> tuple[bool, tuple[int, ...]]:
    op = placed[0]
    return op is None, id_order(op.id) if op else ()


def _located(finding: Finding, op: Op | None) -> Finding:
    """The program's op says where to look, if the file's tensor does not."""
    if op is None or finding.module:
        return finding
    return replace(finding, module=op.module, source=str(op.source or ""))


def _advice(rule: str) -> str:
    return _OTHER_PROGRAM if rule == "other-program" else _LOWER_AGAIN


def _wording(entry: Entry, pairs: Correspondence) -> tuple[str, str]:
    """The rule, and what was seen."""
    change, rule = entry.change, _RULE_OF_A_SUBJECT.get(entry.subject, "other-program")
    if change is None:
        return rule, f"Only the {'file' if entry.new_id else 'program'} has this {entry.subject}"
    if change.aspect in ("added", "removed"):
        what = change.name if entry.subject == "output" else change.new or change.old
        return rule, f"Only the {'file' if change.new else 'program'} has {what}"
    if change.aspect == "values" and change.extent:
        return rule, f"It differs from the program's {change.extent}: {change.new} for {change.old}"
    if change.aspect == "inputs" and entry.subject == "output":
        return rule, f"The file's {change.name} comes from other layers or inputs: {change.new}"
    if change.aspect == "inputs" and entry.subject == "op":
        op = pairs.new.graph.op[entry.new_id]
        seen = f"{op.title} is fed by other layers or inputs than in the program: {change.new}"
        return "other-program" if op.family in LAYERS else rule, seen
    if change.gist == SHARED_OTHERWISE:
        return rule, "Other values share a scale than in the program"
    if change.aspect == "encoding" and not any(change.encodings):
        return rule, f"In the file it {change.new}, and in the program it {change.old}"
    if change.encodings[0] and not change.encodings[1]:
        return rule, f"The file does not quantize it, and the program has {change.old}"
    detail = f"; they differ {change.size_text}" if change.shift else ""
    return rule, f"The file has {change.new}, and the program {change.old}{detail}"
