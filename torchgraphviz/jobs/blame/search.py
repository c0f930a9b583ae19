"""Ranks a model's quantization decisions by what they do to its output, and finds out why.

An opened model and batches come in, and a `Blame` goes out. `estimates.py` gives every decision a
cheap estimate, this file measures the worst by real runs (`trials.py`), and `causes.py` proposes
a remedy for each thing that `evidence.py` saw, which further runs test.
"""

import dataclasses
import math
import tempfile
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, field
from torch import Tensor

from torchgraphviz.analysis.plan_entries import PlanEntries
from torchgraphviz.checks import record_checks
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import Metric, OutputMetric
from torchgraphviz.ir.sharing import maskable
from torchgraphviz.ir.text import encoding_text
from torchgraphviz.jobs.blame.causes import Remedy, remedies
from torchgraphviz.jobs.blame.estimates import Estimates
from torchgraphviz.jobs.blame.evidence import ValueStatistics
from torchgraphviz.jobs.blame.result import Blame, BlamedTensor, CauseKind, Departure
from torchgraphviz.jobs.blame.trials import (
    KeptBatches,
    ReferenceComparison,
    Trial,
    loss_of,
    run_trials,
)
from torchgraphviz.quant.block_scales import unapplied_rounding
from torchgraphviz.quant.chains import Rounding
from torchgraphviz.run.engine.editing import Edit, EditableModel, Rounded
from torchgraphviz.run.engine.isolation import progress_bar
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.reference import match_reference
from torchgraphviz.run.engine.roundings import Decision
from torchgraphviz.run.inputs.random_batches import RandomBatches
from torchgraphviz.run.inputs.signature import batch_count
from torchgraphviz.run.scoring.metrics import OutputComparison
from torchgraphviz.run.scoring.tallies import decibels

_SPARE = 3
"""How many more are measured than listed, from the start."""
_MOST_RUNS = 3
"""Mere doubt about the estimates stops adding runs at this many for each listed entry."""
_POOR_LOCAL_DB = 15.0
_EXPLAINED, _HALVED = 4.0, 2.0
"""By what factor a remedy must shrink the damage: to end the search, and to count at all."""


class _Suspect(Struct):
    """A decision that gets real runs."""

    decision: Decision
    alone: Trial
    untested: list[dict[Rounding, Remedy]] = field(default_factory=list)
    tested: list[tuple[Remedy, Trial]] = field(default_factory=list)

    def gain(self, trial: Trial) -> float:
        if not trial.metrics or trial.loss >= self.alone.loss:
            return 1.0
        return self.alone.loss / trial.loss if trial.loss > 0 else math.inf

    def cause(self) -> tuple[CauseKind | None, str]:
        """More bits help with nearly anything, so they are the cause only if nothing else is."""
        passed = [tested for tested in self.tested if self.gain(tested[1]) >= _HALVED]
        if passed:
            remedy, trial = max(
                passed, key=lambda tested: (tested[0].kind != "bits", self.gain(tested[1]))
            )
            result = trial.guide.value_text if trial.guide.name == "sqnr" else str(trial.guide)
            result = "the exact output" if result == "exact" else result
            return (
                remedy.kind,
                f"{remedy.seen}. {remedy.change} gives {result}. {remedy.advice}".strip(),
            )
        if self.untested or not all(trial.metrics for _, trial in self.tested):
            return None, ""
        if self.alone.loss <= 0:
            return None, "It does not change the output."
        tried = ", ".join(remedy.change.lower() for remedy, _ in self.tested)
        return (
            "unknown",
            f"No tested change halves its damage (tried: {tried})."
            if tried
            else "Its scales are not at hand, so no cause was tested.",
        )


class BlameSearch:
    """`result` gives what is known at any time, so also after `run` was interrupted."""

    def __init__(
        self,
        model: Model,
        reference: Model | None,
        metric: Metric | None,
        top: int,
        progress: bool | None,
    ) -> None:
        if type(top) is not int or top < 1:
            raise OptionError(f"top must be a whole number from 1 up, not {top!r}.")
        self._metric, self._top, self._progress = metric, top, progress
        partners, floats = match_reference(model, reference)
        self._editable = editable = EditableModel(model, floats)
        if not editable.decisions and not reference:
            raise OptionError(_nothing_to_switch(editable))
        self._reference = None
        if reference:
            self._reference = ReferenceComparison(editable, reference, partners, metric)
        self._plan_entries = PlanEntries(model.graph)
        seen = record_checks(model.graph, only=("value-overflow", "lost-write")).findings
        errors = [finding for finding in seen if finding.severity == "error"]
        self._overflows = {
            finding.id: finding for finding in errors if finding.rule == "value-overflow"
        }
        self._lost_writes = [finding for finding in errors if finding.rule == "lost-write"]
        masked = maskable(model.graph)
        self._evidence = {
            rounding: ValueStatistics(rounding, model.graph, rounding.tensor in masked)
            for decision in editable.decisions
            for rounding in decision.roundings
            if rounding not in decision.repeats
        }
        self._whole = Trial(editable, metric, {}, "on")
        # The error that is reported is the one in the program as it is, as `measure` gives it.
        self._whole.changes = editable.watching(
            {rounding: e.add_as_run for rounding, e in self._evidence.items()}
        )
        self._perfect = OutputComparison(model, metric, is_brief=True)
        self._scores = next(iter(self._perfect.scores), None)
        self._estimates = Estimates(editable, self._scores, self._add_error)
        self._suspects: dict[Decision, _Suspect] = {}
        self._without_listed: Trial | None = None
        self._departure: Departure | None = None
        self._batches, self._is_random, self._is_complete = 0, False, False

    def run(self, batches: object) -> Blame:
        self._is_random = isinstance(batches, RandomBatches)
        with tempfile.TemporaryFile() as file:
            kept = KeptBatches(file)
            self._survey(batches, kept)
            if self._reference and (departure := self._reference.departure()):
                self._departure = dataclasses.replace(
                    departure, has_lost_write=bool(self._lost_writes)
                )
            while shortlist := self._shortlist():
                trials = [self._suspect(decision).alone for decision in shortlist]
                run_trials(trials, self._editable, kept, "Confirming", self._progress)
            listed = self._ranked()[: self._top]
            for suspect in listed:
                suspect.untested = self._remedies(suspect) if suspect.alone.loss > 0 else []
            edits: dict[Decision, Edit] = {suspect.decision: "off" for suspect in listed}
            self._without_listed = Trial(self._editable, self._metric, edits, "on")
            trials = [self._without_listed, *self._next_tests(listed)]
            while trials:
                run_trials(trials, self._editable, kept, "Testing causes", self._progress)
                trials = self._next_tests(listed)
        self._is_complete = True
        return self.result()

    def result(self) -> Blame:
        ranked = self._ranked()
        measured = {suspect.decision for suspect in ranked}
        rest = [decision for decision in self._by_estimate() if decision not in measured]
        entries = [
            self._entry(s.decision, s, is_listed=i < self._top) for i, s in enumerate(ranked)
        ]
        entries += [self._entry(decision, None, is_listed=False) for decision in rest]
        listed = min(self._top, len(ranked))
        without = self._without_listed.score if self._without_listed else None
        return Blame(
            tensors=tuple(entries[:listed]),
            others=tuple(entries[listed:]),
            not_switched=self._editable.not_switched,
            whole=self._whole.score,
            without_listed=without,
            explained_share=self._explained(without),
            against_reference=self._reference.score if self._reference else None,
            departure=self._departure,
            batches=self._batches,
            is_random=self._is_random,
            is_complete=self._is_complete,
            output_count=len(self._editable.model.outputs),
            notes=(*self._lost_write_notes(), *unapplied_rounding(self._editable.model.graph)),
        )

    def _lost_write_notes(self) -> Iterator[str]:
        for finding in self._lost_writes:
            place = place_text(finding.id, finding.name, finding.module)
            yield f"No figure for a tensor includes this error, at {place}: {finding.message}"

    def _survey(self, batches: object, kept: KeptBatches) -> None:
        model, whole = self._editable.model, self._whole
        with progress_bar("Estimating", batch_count(batches), "batch", self._progress) as bar:
            for inputs in model.signature.batches(batches):
                expected = self._estimates.add(inputs)
                outputs = model.run(inputs, state=whole.state, changes=whole.changes)
                whole.add(outputs, expected)
                if not whole.metrics:
                    raise OptionError("The model returns no tensor to judge it by. Return one.")
                if callable(self._metric):
                    self._perfect.add(expected, expected)
                if self._reference:
                    self._reference.add(inputs, outputs, expected)
                kept.add(inputs, expected)
                self._batches += 1
                bar.update()

    def _add_error(self, rounded: Rounded) -> None:
        self._evidence[rounded.rounding].add_error(rounded)

    def _by_estimate(self) -> list[Decision]:
        """The worst first, after those with no estimate."""
        losses = {decision: self._estimates.loss(decision) for decision in self._editable.decisions}
        return sorted(
            losses, key=lambda decision: (losses[decision] is not None, -(losses[decision] or 0))
        )

    def _ranked(self) -> list[_Suspect]:
        measured = [suspect for suspect in self._suspects.values() if suspect.alone.metrics]
        return sorted(
            measured, key=lambda suspect: (suspect.alone.metrics[0].goodness, -suspect.alone.loss)
        )

    def _shortlist(self) -> list[Decision]:
        """The decisions to measure: first the likely and doubtful, then any that may be listed."""
        losses = {
            decision: self._estimates.loss(decision)
            for decision in self._by_estimate()
            if decision not in self._suspects
        }
        known = [decision for decision, loss in losses.items() if loss is not None]
        if ranked := self._ranked()[: self._top]:
            least = min(suspect.alone.loss for suspect in ranked)
            sure = [decision for decision in known if (losses[decision] or 0) > least]
            margin = self._underestimate(ranked)
            room = _MOST_RUNS * self._top - len(self._suspects)
            maybe = [decision for decision in known if (losses[decision] or 0) * margin > least]
            return (sure or maybe[: max(room, 0)])[: self._top]
        likely = [decision for decision in losses if losses[decision] is None] + known[
            : self._top + _SPARE
        ]
        doubtful = filter(self._has_large_error, known[self._top + _SPARE :])
        return likely + sorted(doubtful, key=self._local_sqnr)[: self._top]

    def _has_large_error(self, decision: Decision) -> bool:
        """A gradient says little about one, be it in all the values or in a clipped few."""
        is_clipped_far = any(evidence.is_clipped_far for evidence in self._evidence_of(decision))
        return is_clipped_far or self._local_sqnr(decision) < _POOR_LOCAL_DB

    def _underestimate(self, measured: list[_Suspect]) -> float:
        """The most that real damage has exceeded its estimate by. Others may do so too."""
        pairs = (
            (suspect.alone.loss, self._estimates.loss(suspect.decision)) for suspect in measured
        )
        return max((loss / estimate for loss, estimate in pairs if estimate), default=1.0)

    def _suspect(self, decision: Decision) -> _Suspect:
        def add_details(rounded: Rounded) -> None:
            if rounded.rounding in self._evidence:
                self._evidence[rounded.rounding].add_details(rounded)

        suspect = _Suspect(decision, Trial(self._editable, self._metric, {decision: add_details}))
        return self._suspects.setdefault(decision, suspect)

    def _evidence_of(self, decision: Decision) -> list[ValueStatistics]:
        """The worst local error first."""
        found = [
            self._evidence[rounding]
            for rounding in decision.roundings
            if rounding in self._evidence
        ]
        return sorted(
            found,
            key=lambda statistics: (
                math.inf if statistics.local.decibels is None else statistics.local.decibels
            ),
        )

    def _local_sqnr(self, decision: Decision) -> float:
        sqnr = self._evidence_of(decision)[0].local.decibels
        return math.inf if sqnr is None else sqnr

    def _remedies(self, suspect: _Suspect) -> list[dict[Rounding, Remedy]]:
        """One test for each kind, of all the decision's tensors that show it."""
        by_kind: dict[CauseKind, dict[Rounding, Remedy]] = {}
        every = self._evidence_of(suspect.decision)
        for evidence in every:
            sharing = [other for other in every if other is not evidence]
            for remedy in remedies(evidence, sharing, self._overflows.get(evidence.tensor.id)):
                by_kind.setdefault(remedy.kind, {})[evidence.rounding] = remedy
        return [by_kind[kind] for kind in sorted(by_kind, key=lambda kind: kind == "bits")]

    def _next_tests(self, suspects: list[_Suspect]) -> list[Trial]:
        """One more remedy for each whose cause is still open."""
        trials = []
        for suspect in filter(_is_open, suspects):
            test = suspect.untested.pop(0)
            edit = partial(_remedied, suspect.decision, test)
            trials.append(Trial(self._editable, self._metric, {suspect.decision: edit}))
            suspect.tested.append((next(iter(test.values())), trials[-1]))
        return trials

    def _entry(self, decision: Decision, suspect: _Suspect | None, is_listed: bool) -> BlamedTensor:
        tensors = [self._editable.model.graph.tensor[id] for id in decision.ids]
        worst = self._evidence_of(decision)[0]
        loss = self._estimates.loss(decision)
        score = suspect.alone.score if suspect else None
        sqnr = suspect.alone.worst("sqnr") if suspect else None
        kind: CauseKind | None = None
        cause = ""
        if suspect and is_listed and (self._is_complete or suspect.tested):
            kind, cause = suspect.cause()
        estimated_sqnr_db = estimated_kl = None
        if self._batches and loss is not None:
            if self._scores is None:
                estimated_sqnr_db = decibels(1, loss)
            else:
                estimated_kl = loss
        as_run = (statistics.as_run.local.decibels for statistics in self._evidence_of(decision))
        encoding, entries = decision.roundings[0].read, self._plan_entries
        own = entries.of_tensor(tensors[0])
        readers = entries.of_readers(decision.ids, encoding)
        return BlamedTensor(
            id=tensors[0].id,
            name=tensors[0].name,
            module=tensors[0].module,
            names=tuple(tensor.name for tensor in tensors),
            ids=decision.ids,
            kind="weight" if tensors[0].is_weight else "activation",
            encoding=encoding_text(decision.roundings[0].written),
            alone_sqnr_db=sqnr.value if sqnr else None,
            alone=score,
            estimated_sqnr_db=estimated_sqnr_db,
            estimated_kl=estimated_kl,
            local_sqnr_db=min((sqnr for sqnr in as_run if sqnr is not None), default=None),
            cause=cause,
            cause_kind=kind,
            histogram=worst.histogram if is_listed else None,
            encoding_index=tensors[0].encodings.index(encoding),
            plan_entry=own,
            reader_entries=tuple(entry for entry in readers if entry != own),
            converted_name=entries.converted_name(tensors[0]),
            output=score.output if score and len(self._editable.model.outputs) > 1 else "",
        )

    def _explained(self, without: OutputMetric | None) -> float | None:
        if without is None or self._whole.score is None:
            return None
        best = self._perfect.metrics()[0].value if callable(self._metric) else 1.0
        whole = loss_of(self._whole.score, best)
        left = loss_of(without, best)
        return min(max(1 - left / whole, 0.0), 1.0) if whole > 0 and left < math.inf else None


def _is_open(suspect: _Suspect) -> bool:
    gains = [suspect.gain(trial) for _, trial in suspect.tested]
    if not suspect.untested or max(gains, default=0) >= _EXPLAINED:
        return False
    return (
        max(gains, default=0) < _HALVED or next(iter(suspect.untested[0].values())).kind != "bits"
    )


def _remedied(decision: Decision, test: dict[Rounding, Remedy], rounded: Rounded) -> Tensor | None:
    if rounded.rounding in decision.repeats:
        return rounded.values
    return test[rounded.rounding](rounded) if rounded.rounding in test else None


def _nothing_to_switch(editable: EditableModel) -> str:
    graph = editable.model.graph
    if not editable.not_switched:
        return "The program has no quantized tensor to blame. Pass the quantized program."
    if all(graph.tensor[id].is_weight for id in editable.not_switched):
        return (
            "Only weights are quantized, and their float values are gone. "
            "Give the float model as the reference."
        )
    return (
        "Its ops compute on integers, so no quantization can be switched off. "
        "Pass the program from before the backend's passes."
    )
