"""`verify`: whether a file is its program. "Passed" has to be earned.

The ledger accounts for all that can be read. What it leaves hidden needs a run that could have
told. Whatever then remains, and whatever kept a run from happening, makes it inconclusive.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

from torchgraphviz.checks import ignoring, record_checks
from torchgraphviz.compare.names import borrowed_scales
from torchgraphviz.compare.pairing import paired_methods
from torchgraphviz.compare.verify import RULES_OF_VERIFY, Audit
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import SEVERITIES, place_text
from torchgraphviz.ir.text import counted, encoding_text, listed
from torchgraphviz.loading import DataFiles, read
from torchgraphviz.results.measurement import decibels_text
from torchgraphviz.results.verification import OutputDistance, Verification
from torchgraphviz.run import (
    BatchSource,
    batches_by_method,
    batches_of,
    measure_each,
    require_torch,
)
from torchgraphviz.run.runtime import CannotRun, FileFailure, NotAvailable, Runtime

if TYPE_CHECKING:
    from torchgraphviz.run.model import LiveProgram
    from torchgraphviz.run.shipped import MethodRun, Sighting

_TELLS_NOTHING_DB = 3.0
"""Below this, the error is about as large as the values."""
_GIVE_INPUTS = "A run on real inputs would settle it."
_GIVE_OTHERS = (
    "The run could not tell. Give inputs like those of calibration, on which the outputs vary, and "
    "two batches or more if it has state. `locate` runs each op of a compiled delegate alone."
)


def verify_file(
    path: object,
    program: object,
    batches: object,
    weights: DataFiles,
    method: str | None,
    timeout: float,
    ignore: Sequence[str],
) -> Verification:
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    shipped = read(path, weights=weights) if isinstance(path, str | os.PathLike) else None
    if shipped is None or not isinstance(path, str | os.PathLike) or not shipped.files:
        raise OptionError(
            "verify takes the path of a .pte first, and then the program that it came from. "
            "To compare two programs, use diff."
        )
    ignoring(ignore, shipped, RULES_OF_VERIFY)  # A mistyped rule fails before the slow part.
    with Runtime(shipped, timeout) as runtime:
        if batches is None:
            return _Verifier(shipped, read(program), runtime, ignore).verdict(None, {}, method)
        require_torch()
        from torchgraphviz.run.isolation import plain_torch
        from torchgraphviz.run.model import open_program

        with plain_torch():
            live = open_program(program)
            verifier = _Verifier(shipped, live.graph, runtime, ignore)
            return verifier.verdict(
                live, batches_by_method(batches, method, live.graph, shipped), method
            )


class _Verifier:
    def __init__(
        self, shipped: Graph, program: Graph, runtime: Runtime, ignore: Sequence[str]
    ) -> None:
        self._shipped, self._program, self._runtime, self._ignore = (
            shipped,
            program,
            runtime,
            ignore,
        )
        self._findings: list[Finding] = []
        self._outputs: list[OutputDistance] = []
        self._notes: list[str] = []
        self._doubts: list[str] = []

    def verdict(
        self, live: "LiveProgram | None", batches: Mapping[str | None, object], method: str | None
    ) -> Verification:
        """`batches` are by method. Those under None are for the only one, or for `forward`."""
        audits = self._audits([name for name in (*batches, method) if name])
        pairs = [pair for audit in audits for pair in audit.pairs.methods]
        if isinstance(source := batches.get(None), BatchSource) and source.suits_every_method:
            batches = {theirs: source for _, theirs in pairs}
        by_method = {
            _method_of_file(name, pairs): given for name, given in batches.items() if pairs
        }
        for audit in audits:
            self._add(audit, audit.findings())
            runs: dict[str, MethodRun] = {}
            for ours, theirs in audit.pairs.methods:
                if live and theirs in by_method:
                    if run := self._run(live, audit, ours, theirs, by_method[theirs]):
                        runs[theirs] = run
                else:
                    self._load(audit, theirs)
            self._settle_hidden(audit, runs, by_method)
        return Verification(
            findings=tuple(
                sorted(dict.fromkeys(self._findings), key=lambda f: SEVERITIES.index(f.severity))
            ),
            outputs=tuple(self._outputs),
            not_checked=tuple(dict.fromkeys([*self._doubts, *self._notes])),
            encodings_compared=sum(audit.count("encoding") for audit in audits),
            weights_compared=sum(audit.count("value") for audit in audits),
            doubts=tuple(dict.fromkeys(self._doubts)),
        )

    def _audits(self, named: Sequence[str]) -> list[Audit]:
        program, shipped = self._program, self._shipped
        if unknown := [name for name in named if name not in (*program.methods, *shipped.methods)]:
            raise OptionError(
                f"The file has no method {unknown[0]!r}. It has {listed(shipped.methods)}."
            )
        if len(program.methods) > 1 or len(shipped.methods) == 1:
            audit = Audit(program, shipped, paired_methods(program, shipped))
            self._add(audit, audit.missing_methods())
            return [audit]
        # A program with one method may stand for any of the file's.
        chosen = [name for name in shipped.methods if name in named]
        audits = {
            name: Audit(program, shipped, {program.methods[0]: name})
            for name in chosen or shipped.methods
        }
        if not chosen:
            errors = {name: audit.error_count() for name, audit in audits.items()}
            best = min(errors, key=lambda name: (errors[name], name != program.methods[0]))
            audits = {name: audits[name] for name in audits if name == best or not errors[name]}
        if others := [name for name in shipped.methods if name not in audits]:
            sentence = f"The program does not stand for the file's {listed(others)}."
            if chosen:
                self._notes.append(sentence)
            else:
                self._doubts.append(
                    f"{sentence} Give a program with every method, or set method to "
                    f"{next(iter(audits))} to judge that alone."
                )
        return list(audits.values())

    def _add(self, audit: Audit, findings: Sequence[Finding]) -> bool:
        """Returns whether any of them counts."""
        is_ignored = ignoring(self._ignore, audit.named, RULES_OF_VERIFY)
        kept = [each for each in findings if not is_ignored(each.rule, each.id, each.module)]
        self._findings += kept
        return bool(kept)

    def _fail(self, audit: Audit, method: str, failure: FileFailure) -> None:
        message = f"In {method}: {failure}" if len(self._shipped.methods) > 1 else str(failure)
        if not self._add(audit, [Finding("runtime-failed", "error", "", "", "", message)]):
            self._doubts.append(message)

    def _subject(self, method: str) -> str:
        return f"Method {method}" if len(self._shipped.methods) > 1 else "It"

    def _load(self, audit: Audit, method: str) -> None:
        subject = self._subject(method)
        if any(finding.severity == "error" for finding in self._findings):
            self._notes.append(
                f"{subject} was neither loaded nor run, since it has failed already."
            )
            return
        try:
            self._runtime.load(method)
            self._notes.append(f"{subject} loads, but was not run, since no inputs were given.")
        except NotAvailable as cause:
            self._notes.append(f"{subject} was neither loaded nor run: {cause}.")
        except CannotRun as cause:
            self._doubts.append(f"{subject} was not loaded: {cause}.")
        except FileFailure as failure:
            self._fail(audit, method, failure)

    def _run(
        self, live: "LiveProgram", audit: Audit, ours: str, theirs: str, batches: object
    ) -> "MethodRun | None":
        """None unless it ran to the end."""
        from torchgraphviz.run.model import Model
        from torchgraphviz.run.shipped import MethodRun

        model = Model(live, ours)
        run, is_done = MethodRun(self._runtime, model, audit.ledger, theirs), False
        batches = batches_of(batches, model)
        if computes_in_half := _computes_in_half(self._shipped, theirs):
            batches = list(model.signature.batches(batches))
        try:
            run.run(batches)
            is_done = True
        except CannotRun as cause:
            self._doubts.append(f"{self._subject(theirs)} was not run: {cause}.")
        except FileFailure as failure:
            self._fail(audit, theirs, failure)
        if computes_in_half and (run.departures or not is_done):
            # The program's own values show an overflow, also where the backend cannot run.
            (measurement,) = measure_each([model], batches, progress=False, float16=True)
            record = record_checks(self._program, measurement, only=["float16-overflow"])
            self._add(audit, [replace(finding, id="") for finding in record.findings])
        self._outputs += run.outputs.values()
        self._notes += run.notes
        for port, encoding in borrowed_scales(audit.pairs):
            if port.method == theirs:
                self._notes.append(
                    f"The file does not state the scale of {port.role} {port.index} of {theirs}, "
                    f"so the run took the program's: {encoding_text(encoding)}."
                )
        where = f" of {theirs}" if len(self._shipped.methods) > 1 else ""
        for number, sighting in enumerate(run.departures.values(), 1):
            if self._add(audit, [self._departure(sighting, where, len(run.departures) - number)]):
                break
        if run.blurred:
            self._add_blurred(list(run.blurred.values()), where)
        return run if is_done else None

    def _departure(self, sighting: "Sighting", where: str, later: int) -> Finding:
        seen = sighting.observation
        tensor, op = self._program.tensor.get(seen.id), self._program.producer(seen.id)
        message = f"On {sighting.call}{where}, {_distance_text(sighting)}."
        if later:
            message += f" This is the first of {later + 1:,} places that depart."
        name, module = (
            seen.output or (tensor.name if tensor else ""),
            tensor.module if tensor else "",
        )
        source = str(op.source or "") if op else ""
        return Finding(
            "runtime-differs",
            "error",
            seen.shipped_id,
            name,
            module,
            message + sighting.remark,
            source,
        )

    def _add_blurred(self, sightings: list["Sighting"], where: str) -> None:
        worst = min(sightings, key=lambda each: each.observation.score)
        tensor = self._program.tensor[worst.observation.id]
        sentence = (
            f"The run cannot judge {counted(len(sightings), 'place')}{where}, where the program's "
            f"own rounding moves the values as far as the runtime does. The worst is "
            f"{place_text('', tensor.name, tensor.module)} on {worst.call}: "
            f"{_distance_text(worst)}."
        )
        from torchgraphviz.run.piecewise import COARSE_DB

        coarse = (each.observation for each in sightings if each.observation.needed_db == COARSE_DB)
        if any(each.score < _TELLS_NOTHING_DB for each in coarse):
            self._doubts.append(f"{sentence} Give inputs like those of calibration.")
        else:
            self._notes.append(sentence)

    def _settle_hidden(
        self, audit: Audit, runs: Mapping[str, "MethodRun"], given: Mapping[str, object]
    ) -> None:
        told = {id for run in runs.values() for id in run.told()}
        clear = {name for name, run in runs.items() if run.told() and not run.blurred}
        unsettled = []
        for entry in audit.hidden():
            if ops := audit.ops_of(entry):
                is_told = not told.isdisjoint(ops)
                if entry.subject == "value" and self._program.tensor[entry.old_id].role == "state":
                    is_told &= any(run.shows_state for run in runs.values())
            else:
                is_told = clear >= audit.methods_of(entry)
            if not is_told:
                unsettled.append(entry)
        if sentences := audit.ledger.sentences(unsettled):
            if not self._program.has_weights:
                sentences[-1] += " Give the program itself, or its .pt2."
            elif runs or not given:
                sentences[-1] += f" {_GIVE_OTHERS if runs else _GIVE_INPUTS}"
            self._doubts += sentences


def _method_of_file(name: str | None, pairs: Sequence[tuple[str, str]]) -> str:
    """`pairs` hold the program's name for each method, and the file's."""
    names = [theirs for _, theirs in pairs]
    if name is None and len(names) > 1 and "forward" not in names:
        raise OptionError(
            f"The file has several methods. Say which the inputs are for: {listed(names)}."
        )
    if name is None:
        return "forward" if "forward" in names else names[0]
    return name if name in names else dict(pairs).get(name, name)


def _distance_text(sighting: "Sighting") -> str:
    seen = sighting.observation
    if seen.closeness is None:
        return seen.misfit
    if seen.closeness.agreement is not None:
        return f"only {seen.closeness.agreement:.1%} of the runtime's values are the program's"
    return (
        f"the runtime's values have an SQNR of {decibels_text(seen.closeness.sqnr_db)} against the "
        f"program's, where {decibels_text(seen.needed_db)} is needed"
    )


def _computes_in_half(shipped: Graph, method: str) -> bool:
    """Whether a delegate's compile specs, or its tensors, say so."""
    scopes = {s.name: s for s in shipped.scopes if s.backend and s.method == method}
    specs = (value for s in scopes.values() for key, value in s.compile_specs if "precision" in key)
    dtypes = (t.dtype for t in shipped.tensors if t.scope in scopes)
    return "float16" in (*specs, *dtypes)
