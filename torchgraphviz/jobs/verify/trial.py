"""Runs one method of a file for `verify`, on the inputs given or its own."""

import dataclasses
from collections.abc import Iterator
from itertools import islice

import torch

from torchgraphviz.checks import record_checks
from torchgraphviz.compare.ledger import Entry
from torchgraphviz.compare.names import borrowed_scales
from torchgraphviz.compare.steps import Island
from torchgraphviz.dialects import backend_named
from torchgraphviz.errors import TorchGraphvizError
from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import decibels_text
from torchgraphviz.ir.text import counted, encoding_text, listed
from torchgraphviz.jobs.measure import measure_each
from torchgraphviz.jobs.verify.audit import Audit
from torchgraphviz.jobs.verify.coverage import FEW_INTEGERS
from torchgraphviz.jobs.verify.method_run import Call, MethodRun, Occurrence
from torchgraphviz.jobs.verify.piecewise import COARSE_DB, FLOAT_DB, Observation
from torchgraphviz.jobs.verify.probing import probed_db, probed_stretches
from torchgraphviz.jobs.verify.result import OutputDistance
from torchgraphviz.jobs.verify.suspects import is_suspect, lost_op, suspicion, telling_part
from torchgraphviz.jobs.verify.traced import piece_before
from torchgraphviz.run.engine.model import LiveProgram, Model
from torchgraphviz.run.inputs import batches_of
from torchgraphviz.run.inputs.random_batches import example_inputs, like_the_examples
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.runtime.process import CannotRun, Runtime
from torchgraphviz.run.scoring.closeness import varies

_EXAMPLES = "the example inputs"
_RANDOM_BATCHES = 2
_TELLS_NOTHING_DB = 3.0
"""Below this, the error is about as large as the values."""


class MethodTrial:
    """`ours` is the program's name for the method, and `method` the file's."""

    def __init__(
        self, runtime: Runtime, live: LiveProgram, audit: Audit, program_method: str, method: str
    ) -> None:
        self.method = method
        self._audit = audit
        self._model = Model(live, program_method)
        self._run = MethodRun(runtime, self._model, audit.ledger, method)
        self._shipped = audit.pairs.new.graph
        self._where = f" of {method}" if len(self._shipped.methods) > 1 else ""
        self._is_half = _computes_in_half(self._shipped, method)
        self._batches: list[Inputs] = []
        """They are kept only where they are needed again."""
        self._other_functions: list[tuple[Island, float]] = []
        self._suspects: list[Island] = []
        """Other ops than lowering would make, which a run within the noise does not clear."""
        self._probe_islands()

    def _probe_islands(self) -> None:
        pairs = self._audit.pairs
        is_quantized = any(tensor.encodings for tensor in pairs.old.tensors)
        in_method = {
            op.id for op in pairs.old.ops if pairs.old.graph.method_of(op) == self._model.method
        }
        in_file = {op.id for op in pairs.new.ops if pairs.new.graph.method_of(op) == self.method}
        for island in self._unread_among(in_method, in_file):
            score = probed_db(island, self._audit.ledger)
            if score is not None and score < FLOAT_DB:
                self._other_functions.append((island, score))
            elif score is None and is_quantized and is_suspect(island, pairs):
                self._suspects.append(island)
        if is_quantized:
            # Rounding blurs a run, so that a small difference may go unseen.
            stretches = probed_stretches(self._audit.ledger, in_method)
            self._other_functions += [stretch for stretch in stretches if stretch[1] < FLOAT_DB]

    def _unread_among(self, in_program: set[str], in_file: set[str]) -> list[Island]:
        """Those with one of these ops. A compiled delegate could hold anything, and is left out."""
        islands = []
        for island in self._audit.unread:
            is_in_program = any(op.id in in_program for op in island.old)
            is_in_file = any(op.id in in_file for op in island.new)
            is_compiled = any(op.family == "delegate" for op in island.new)
            if (is_in_program or is_in_file) and not is_compiled:
                islands.append(island)
        return islands

    def run(self, batches: object) -> None:
        """Raises `CannotRun` or `FileFailure`."""
        if batches is None:
            self._run_on_examples()
            return
        batches = batches_of(batches, self._model)
        if self._is_half or self._state_cure():
            batches = self._batches = list(self._model.signature.batches(batches))
        self._run.run(batches)

    def _run_on_examples(self) -> None:
        run, model = self._run, self._model
        try:
            examples = example_inputs(model)
            self._batches = [examples]
            drawn = enumerate(like_the_examples(model, examples), 1)
            randoms = (Call(f"random batch {number}", inputs) for number, inputs in drawn)
            # What one call leaves in the state shows only in another.
            later = list(islice(randoms, _RANDOM_BATCHES)) if run.has_state else []
            run.run_calls([Call(_EXAMPLES, examples), *later])
        except TorchGraphvizError as error:
            if run.calls:
                raise
            raise CannotRun(f"the program fails on its examples ({error}). Give inputs") from None
        tensors = [x for x in examples.values() if isinstance(x, torch.Tensor) and x.numel()]
        needed = self._audit.pairs.old.views.needed
        ops = {op.id for op in model.graph.ops if model.graph.method_of(op) == model.method}
        is_covered = ops & needed <= run.coverage.program_ops() and all(map(varies, tensors))
        if not (later or run.departures or is_covered):
            run.run_calls(islice(randoms, _RANDOM_BATCHES))
        if run.departures or run.has_state or self.is_too_noisy:
            return
        if self.uncovered(self._audit.entries("hidden")):
            # Flags and counts vary only where some values are zero or equal.
            count = FEW_INTEGERS if run.coverage.has_too_few_integers else _RANDOM_BATCHES
            drawn = enumerate(like_the_examples(model, examples, are_whole=True), len(run.calls))
            run.run_calls(Call(f"random batch {n}", inputs) for n, inputs in islice(drawn, count))

    @property
    def outputs(self) -> list[OutputDistance]:
        return list(self._run.outputs.values())

    @property
    def is_too_noisy(self) -> bool:
        return bool(self._run.too_noisy)

    def inputs_texts(self) -> list[str]:
        """Such as `the example inputs` and `2 random batches`."""
        calls = [name for name in self._run.calls if not name.endswith(" size")]
        texts = [name for name in calls if name == _EXAMPLES]
        for noun in ("batch", "random batch"):
            if count := sum(name.startswith(noun) for name in calls):
                texts.append(counted(count, noun))
        return texts

    def uncovered(self, entries: list[Entry]) -> list[Entry]:
        """Those of which this run would not have shown a difference."""
        coverage, pairs = self._run.coverage, self._audit.pairs
        in_program, in_file = coverage.program_ops(), coverage.file_ops()
        loose_in_program, loose_in_file = coverage.inexact_ops()
        for island in self._suspects:
            in_program -= {op.id for op in island.old} & loose_in_program
            in_file -= {op.id for op in island.new} & loose_in_file
        left = []
        for entry in entries:
            side, ops = self._audit.ops_of(entry)
            covered = in_program if side is pairs.old else in_file
            tensor = side.graph.tensor.get(entry.old_id or entry.new_id)
            is_state = entry.subject == "value" and tensor is not None and tensor.role == "state"
            # An output that is an input or a weight has no ops, and is simply compared.
            is_covered = not covered.isdisjoint(ops) if ops else not self.is_too_noisy
            if not is_covered or (is_state and not coverage.shows_state):
                left.append(entry)
        return left

    def overflows(self, is_done: bool) -> list[Finding]:
        """The program's own values show one, also where the backend cannot run."""
        if not (self._is_half and self._batches) or (is_done and not self._run.departures):
            return []
        (measurement,) = measure_each([self._model], self._batches, progress=False, float16=True)
        record = record_checks(self._model.graph, measurement, only=["float16-overflow"])
        return [dataclasses.replace(finding, id="") for finding in record.findings]

    def departures(self) -> Iterator[Finding]:
        """The surest first, and those of the run in its order."""
        occurrences = list(self._run.departures.values())
        if occurrences and (unset := self._unset_state()):
            yield Finding("unset-state", "error", "", "", "", unset)
        for whole, score in self._other_functions:
            island = telling_part(whole, self._audit.pairs)
            op = lost_op(island) or self._audit.place_of(island) or island.new[0]
            message = (
                f"On values from their input's range, these agree to {decibels_text(score)}, where "
                f"{decibels_text(FLOAT_DB)} is needed: {_island_text(island)}."
            )
            id = island.new[-1].results[0] if island.new else ""
            source = str(op.source or "")
            yield Finding("runtime-differs", "error", id, op.name, op.module, message, source)
        for number, occurrence in enumerate(occurrences, 1):
            yield self._departure(occurrence, len(occurrences) - number)

    def notes(self) -> list[str]:
        notes = list(self._run.notes)
        for port, encoding in borrowed_scales(self._audit.pairs):
            if port.method == self.method and self._run.calls:
                notes.append(
                    f"The file does not state the scale of {port.role} {port.index} of "
                    f"{self.method}, so the run took the program's: {encoding_text(encoding)}."
                )
        if self.is_too_noisy and not self._is_all_noise():
            notes.append(self._noise_text())
        return notes

    def doubts(self) -> list[str]:
        """What keeps a run without departures from passing, apart from what it did not cover."""
        doubts = list(self._run.doubts)
        if self._is_all_noise():
            doubts.append(f"{self._noise_text()} Give inputs like those of calibration.")
        if not doubts and not self._run.coverage.saw_variety:
            doubts.append(
                f"The inputs and outputs{self._where} were each one value throughout, so the run "
                "shows nothing. Give inputs that vary."
            )
        if unset := self._unset_state():
            doubts.append(f"The run agrees, but may have been lucky. {unset}")
        return doubts

    def _departure(self, occurrence: Occurrence, later: int) -> Finding:
        seen, program = occurrence.observation, self._model.graph
        tensor = program.tensor.get(seen.id)
        op = program.producer(seen.id)
        name = seen.output or (tensor.name if tensor else "")
        message = f"On {occurrence.call}{self._where}, {_distance_text(seen)}."
        if later:
            message += f" This is the first of {later + 1:,} places that depart."
        piecewise = self._run.piecewise
        in_program = {op.id for op in piece_before(seen.id, program, piecewise.starts)}
        in_file = piece_before(seen.shipped_id, self._shipped, piecewise.shipped_starts)
        unread = []
        # Where reading has found a cause, what it could not compare is no suspect.
        if in_program.isdisjoint(self._audit.different_ops):
            unread = self._unread_among(in_program, {op.id for op in in_file})
        pairs = self._audit.pairs
        unread.sort(key=lambda island: suspicion(island, pairs), reverse=True)
        if unread:
            suspect = telling_part(unread[0], pairs)
            # Among parts that are equally likely, naming one as the place would be a guess.
            if len(unread) == 1 or suspicion(unread[0], pairs) > suspicion(unread[1], pairs):
                op = lost_op(suspect) or self._audit.place_of(suspect) or op
            message += f" Before that place, {_island_text(suspect)}"
            if len(unread) > 1:
                message += (
                    f", and reading could not compare {counted(len(unread) - 1, 'more part')}"
                )
            message += "."
        module, source = (op.module, str(op.source or "")) if op else ("", "")
        message += occurrence.remark
        return Finding("runtime-differs", "error", seen.shipped_id, name, module, message, source)

    def _is_all_noise(self) -> bool:
        noisy = (occurrence.observation for occurrence in self._run.too_noisy.values())
        return any(seen.needed_db == COARSE_DB and seen.score < _TELLS_NOTHING_DB for seen in noisy)

    def _noise_text(self) -> str:
        noisy = list(self._run.too_noisy.values())
        worst = min(noisy, key=lambda occurrence: occurrence.observation.score)
        tensor = self._model.graph.tensor[worst.observation.id]
        return (
            f"The run cannot judge {counted(len(noisy), 'place')}{self._where}, where the "
            f"program's own rounding moves the values as far as the runtime does. The worst is "
            f"{place_text('', tensor.name, tensor.module)} on {worst.call}: "
            f"{_distance_text(worst.observation)}."
        )

    def _state_cure(self) -> str:
        """Empty unless a delegate may hold state that its backend gives no first value."""
        backends = (scope.backend for scope in self._shipped.scopes if scope.method == self.method)
        cures = (backend_named(name).state_cure for name in backends)
        return next(filter(None, cures), "") if self._run.has_state else ""

    def _unset_state(self) -> str:
        """A sentence, if the first call's outputs depend on state that a delegate keeps inside."""
        program, model = self._audit.pairs.old, self._model
        states = [
            tensor
            for tensor in program.tensors
            if tensor.role == "state" and tensor.id not in program.partner
        ]
        if not (states and self._batches and self._state_cure()):
            return ""
        other = model.fresh_state()
        for name in model.schedule.written_attributes:
            if other[name].is_floating_point():
                other[name] += torch.randn(other[name].shape, generator=torch.Generator())
        runs = model.run(self._batches[0]), model.run(self._batches[0], state=other)
        pairs = ((a, b) for a, b in zip(*runs, strict=True) if isinstance(a, torch.Tensor))
        if all(torch.equal(first, second) for first, second in pairs):
            return ""
        names = listed([tensor.name for tensor in states], 3)
        return (
            f"The outputs depend on the first value of {names}, "
            f"which a delegate keeps inside and does not set. {self._state_cure()}"
        )


def _island_text(island: Island) -> str:
    wanted, given = (listed([op.title for op in ops], 4) or "nothing" for ops in island)
    return f"the file has {given} where the program has {wanted}"


def _distance_text(seen: Observation) -> str:
    if seen.closeness is None:
        return seen.misfit
    if seen.closeness.agreement is not None:
        return f"only {seen.closeness.agreement:.1%} of the runtime's values are the program's"
    subject, sqnr = "the runtime's values", seen.closeness.sqnr_db
    if (channel := seen.closeness.channel) and sqnr >= seen.needed_db:
        subject += f" in {channel}"
        sqnr = channel.sqnr_db
    return (
        f"{subject} have an SQNR of {decibels_text(sqnr)} against the program's, where "
        f"{decibels_text(seen.needed_db)} is needed"
    )


def _computes_in_half(shipped: Graph, method: str) -> bool:
    """Whether a delegate's compile specs, or its tensors, say so."""
    scopes = {
        scope.name: scope for scope in shipped.scopes if scope.backend and scope.method == method
    }
    specs = (
        value
        for scope in scopes.values()
        for key, value in scope.compile_specs
        if "precision" in key
    )
    dtypes = (tensor.dtype for tensor in shipped.tensors if tensor.scope in scopes)
    return "float16" in (*specs, *dtypes)
