"""`verify`: whether a file is its program. Only a run passes it.

Reading fills the ledger. What it finds different fails the file. What it leaves hidden needs a run
that could have told, and so does each method as a whole. Whatever then stays hidden makes the
verdict inconclusive.
"""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Literal

from torchgraphviz.argument_types import DataFiles
from torchgraphviz.checks import ignoring
from torchgraphviz.compare.ledger import Case, Entry, State
from torchgraphviz.compare.leftovers import compiled_delegates
from torchgraphviz.compare.pairing import paired_methods
from torchgraphviz.errors import OptionError, TorchGraphvizError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.ir.text import joined, listed
from torchgraphviz.jobs.verify.audit import RULES_OF_VERIFY, Audit
from torchgraphviz.jobs.verify.result import OutputDistance, Verification
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.run import require_torch
from torchgraphviz.run.inputs import BatchSource, batches_by_method
from torchgraphviz.run.runtime.process import CannotRun, FileFailure, Runtime

if TYPE_CHECKING:
    from torchgraphviz.jobs.verify.trial import MethodTrial
    from torchgraphviz.run.engine.model import LiveProgram

_GIVE_OTHERS = (
    "The run could not tell. Give inputs like those of calibration, on which the outputs vary, and "
    "two batches or more if it has state."
)
_NO_WEIGHTS = "A snapshot has no weights. Give the program itself, or its .pt2."
_TOO_DEEP = (
    "The delegate is too deep for a run to tell: rounding alone moves its results as far. `locate` "
    "lowers and runs each of its ops alone."
)


def verify_file(
    path: object,
    program: object,
    batches: object,
    run: bool,
    weights: DataFiles,
    method: str | None,
    timeout: float,
    ignore: Sequence[str],
) -> Verification:
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if batches is not None and not run:
        raise OptionError("Inputs are for a run. Leave out either them or run=False (--no-run).")
    shipped = read(path, weights=weights) if isinstance(path, str | os.PathLike) else None
    if shipped is None or not shipped.files:
        raise OptionError(
            "verify takes the path of a .pte first, and then the program that it came from. "
            "To compare two programs, use diff."
        )
    ignoring(ignore, shipped, RULES_OF_VERIFY)  # A mistyped rule fails before the slow part.
    if not run:
        with collector_paused():
            verifier = _Verifier(shipped, read(program), [method] if method else [], ignore)
            verifier.leave_unrun("It was only read, and only a run can pass it.")
            return verifier.verdict()
    with Runtime(shipped, timeout) as runtime:
        try:
            require_torch()
            from torchgraphviz.run.engine.isolation import plain_torch
            from torchgraphviz.run.engine.model import Model, open_program

            with plain_torch():
                live = open_program(program)
                Model(live, next(iter(live.methods)))  # This refuses one without weights.
        except TorchGraphvizError as error:
            if batches is not None:
                raise
            graph = read(program)
            verifier = _Verifier(shipped, graph, [method] if method else [], ignore)
            verifier.load_each(runtime)
            verifier.leave_unrun(f"It was not run. {error if graph.has_weights else _NO_WEIGHTS}")
            return verifier.verdict()
        given = {} if batches is None else batches_by_method(batches, method, live.graph, shipped)
        verifier = _Verifier(shipped, live.graph, [n for n in (*given, method) if n], ignore)
        with plain_torch():
            verifier.run_each(runtime, live, given)
        return verifier.verdict()


class _Verifier:
    """Reads at once. `named` are the methods that the caller has named."""

    def __init__(
        self, shipped: Graph, program: Graph, named: Sequence[str], ignore: Sequence[str]
    ) -> None:
        self._shipped, self._program, self._ignore = shipped, program, ignore
        self._open: list[State] = []
        """The state of each thing that is not settled. The verdict is the worst of these."""
        self._findings: list[Finding] = []
        self._outputs: list[OutputDistance] = []
        self._notes: list[str] = []
        self._doubts: list[str] = []
        self._only_ran: Counter[str] = Counter()
        self._ran_on: list[str] = []
        with collector_paused():
            self._audits = self._audits_for(named)
        for audit in self._audits:
            self._read(audit)

    def verdict(self) -> Verification:
        outcome: Literal["passed", "failed", "inconclusive"] = "passed"
        if self._open:
            outcome = "failed" if "different" in self._open else "inconclusive"
        findings = dict.fromkeys(self._findings)
        return Verification(
            outcome=outcome,
            findings=tuple(
                sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
            ),
            outputs=tuple(self._outputs),
            not_checked=tuple(dict.fromkeys([*self._doubts, *self._notes])),
            encodings_compared=sum(audit.count("encoding") for audit in self._audits),
            weights_compared=sum(audit.count("value") for audit in self._audits),
            doubts=tuple(dict.fromkeys(self._doubts)),
            ops_compared=sum(audit.count("op") for audit in self._audits),
            only_ran=tuple(f"{count:,} {title}" for title, count in self._only_ran.most_common()),
            ran_on=joined(list(dict.fromkeys(self._ran_on))) if self._ran_on else "",
        )

    def leave_unrun(self, sentence: str) -> None:
        if "different" not in self._open:
            for audit in self._audits:
                self._doubt(*_sentences(audit, _for_a_run(audit)))
            self._doubt(sentence)

    def load_each(self, runtime: Runtime) -> None:
        """Loading needs no program, and may still fail the file."""
        for audit in self._audits:
            for _, method in audit.pairs.methods:
                try:
                    if "different" not in self._open:
                        runtime.load(method)
                except CannotRun:
                    return
                except FileFailure as failure:
                    self._fail(audit, method, failure)

    def run_each(
        self, runtime: Runtime, live: "LiveProgram", batches: Mapping[str | None, object]
    ) -> None:
        """`batches` are by method. Those under None are for the only one, or for `forward`."""
        from torchgraphviz.jobs.verify.trial import MethodTrial

        if not batches and "different" in self._open:
            self._notes.append("It was not run, since reading has failed it already.")
            return
        pairs = [pair for audit in self._audits for pair in audit.pairs.methods]
        if isinstance(source := batches.get(None), BatchSource) and source.suits_every_method:
            batches = {file_method: source for _, file_method in pairs}
        by_method = {
            _method_of_file(name, pairs): given for name, given in batches.items() if pairs
        }
        for audit in self._audits:
            trials = []
            for methods in audit.pairs.methods:
                trial = MethodTrial(runtime, live, audit, *methods)
                if self._run(trial, audit, by_method.get(methods[1])):
                    trials.append(trial)
            self._settle_hidden(audit, trials)

    def _audits_for(self, named: Sequence[str]) -> list[Audit]:
        program, shipped = self._program, self._shipped
        if unknown := [name for name in named if name not in (*program.methods, *shipped.methods)]:
            raise OptionError(
                f"The file has no method {unknown[0]!r}. It has {listed(shipped.methods)}."
            )
        if len(program.methods) > 1 or len(shipped.methods) == 1:
            return [Audit(program, shipped, paired_methods(program, shipped))]
        # A program with one method may stand for any of the file's.
        chosen = [name for name in shipped.methods if name in named]
        audits = {
            name: Audit(program, shipped, {program.methods[0]: name})
            for name in chosen or shipped.methods
        }
        if not chosen:
            gaps = {name: audit.gaps() for name, audit in audits.items()}
            best = min(gaps, key=lambda name: (gaps[name], name != program.methods[0]))
            alike = [name for name in audits if gaps[name] == gaps[best] and not gaps[name][0]]
            audits = {name: audits[name] for name in alike or [best]}
        if others := [name for name in shipped.methods if name not in audits]:
            sentence = f"The program does not stand for the file's {listed(others)}."
            if chosen:
                self._notes.append(sentence)
            else:
                self._doubt(
                    f"{sentence} Give a program with every method, or set method to "
                    f"{next(iter(audits))} to judge that alone."
                )
        return list(audits.values())

    def _read(self, audit: Audit) -> None:
        self._add_errors(audit, audit.refusals())
        is_ignored = ignoring(self._ignore, audit.named, RULES_OF_VERIFY)
        said: dict[object, Finding] = {}
        unlisted = []
        for entry, finding in audit.differences():
            # The caller has heard of the methods that a program with only one does not stand for.
            is_other_method = (
                len(self._program.methods) == 1 and entry.new_id in self._shipped.methods
            )
            if is_other_method or is_ignored(finding.rule, finding.id, finding.module):
                continue
            self._open.append(entry.state)
            if entry.change is None:
                unlisted.append(finding)
            elif entry.subject == "value" and entry.change.aspect in ("added", "removed"):
                said.setdefault((finding.rule, finding.module), finding)
            else:
                said.setdefault((finding.rule, entry.old_id, entry.new_id), finding)
        # An entry with no change of its own, as an added op's weight, goes with one that has.
        self._findings += list(said.values()) or unlisted
        self._findings += [
            finding
            for finding in audit.roundings()
            if not is_ignored(finding.rule, finding.id, finding.module)
        ]
        constants = [
            entry for entry in audit.entries("hidden") if entry.reason is Case.NO_CONSTANTS
        ]
        self._notes += audit.ledger.sentences(constants)

    def _add_errors(self, audit: Audit, findings: Sequence[Finding]) -> bool:
        """Returns whether any of them counts."""
        is_ignored = ignoring(self._ignore, audit.named, RULES_OF_VERIFY)
        kept = [
            finding
            for finding in findings
            if not is_ignored(finding.rule, finding.id, finding.module)
        ]
        self._findings += kept
        self._open += ["different" for finding in kept if finding.severity == "error"]
        return bool(kept)

    def _doubt(self, *sentences: str) -> None:
        self._doubts += sentences
        self._open += ["hidden" for _ in sentences]

    def _fail(self, audit: Audit, method: str, failure: FileFailure) -> None:
        message = f"In {method}: {failure}" if len(self._shipped.methods) > 1 else str(failure)
        if not self._add_errors(audit, [Finding("runtime-failed", "error", "", "", "", message)]):
            self._doubt(message)

    def _run(self, trial: "MethodTrial", audit: Audit, batches: object) -> bool:
        """Returns whether it ran to the end."""
        is_done = False
        try:
            trial.run(batches)
            is_done = True
        except CannotRun as cause:
            subject = f"Method {trial.method}" if len(self._shipped.methods) > 1 else "It"
            self._doubt(f"{subject} was not run: {cause}.")
        except FileFailure as failure:
            self._fail(audit, trial.method, failure)
        self._add_errors(audit, trial.overflows(is_done))
        for finding in trial.departures():
            if self._add_errors(audit, [finding]):
                break
        self._outputs += trial.outputs
        self._ran_on += trial.inputs_texts()
        self._notes += trial.notes()
        if is_done and "different" not in self._open:
            self._doubt(*trial.doubts())
        return is_done

    def _settle_hidden(self, audit: Audit, trials: Sequence["MethodTrial"]) -> None:
        unsettled = _for_a_run(audit)
        for trial in trials:
            unsettled = trial.uncovered(unsettled)
        left = {entry.old_id for entry in unsettled if entry.subject == "op"}
        self._only_ran.update(op.title for op in audit.unread_ops() if op.id not in left)
        if unsettled and "different" not in self._open:
            sentences = _sentences(audit, unsettled)
            if compiled_delegates(audit.pairs) and any(trial.is_too_noisy for trial in trials):
                sentences[-1] += f" {_TOO_DEEP}"
            elif trials:
                sentences[-1] += f" {_GIVE_OTHERS}"
            self._doubt(*sentences)


def _sentences(audit: Audit, entries: Sequence[Entry]) -> list[str]:
    """The program's ops say more than the pieces that the file has for them."""
    return audit.ledger.sentences([entry for entry in entries if entry.old_id] or entries)


def _for_a_run(audit: Audit) -> list[Entry]:
    """A .pt2 has no constant methods to hold the file's against, which no run makes up for."""
    return [entry for entry in audit.entries("hidden") if entry.reason is not Case.NO_CONSTANTS]


def _method_of_file(name: str | None, pairs: Sequence[tuple[str, str]]) -> str:
    """`pairs` hold the program's name for each method, and the file's."""
    names = [file_method for _, file_method in pairs]
    if name is None and len(names) > 1 and "forward" not in names:
        raise OptionError(
            f"The file has several methods. Say which the inputs are for: {listed(names)}."
        )
    if name is None:
        return "forward" if "forward" in names else names[0]
    return name if name in names else dict(pairs).get(name, name)
