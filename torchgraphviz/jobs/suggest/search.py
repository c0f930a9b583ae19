"""What both searches have in common: trying a plan for real, pruning the best, and proving it."""

import abc
import contextlib
import copy
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map

from torchgraphviz.errors import OptionError, TorchGraphvizError, first_line
from torchgraphviz.ir.measured import Metric, OutputMetric, metric_name
from torchgraphviz.ir.text import bytes_text, counted, json_number
from torchgraphviz.jobs.blame import blame
from torchgraphviz.jobs.blame.result import Blame
from torchgraphviz.jobs.blame.trials import loss_of
from torchgraphviz.jobs.suggest.changes import PlanChange
from torchgraphviz.jobs.suggest.goal import Goal
from torchgraphviz.jobs.suggest.plan import Level, Plan, Proof, ScoreAndSize, checksum
from torchgraphviz.jobs.suggest.proving import partition_of, prove_on_runtime
from torchgraphviz.run.engine.isolation import export_quietly, frozen_copy, progress_bar
from torchgraphviz.run.engine.model import Model, open_model
from torchgraphviz.run.inputs.signature import Inputs, is_one_batch
from torchgraphviz.run.scoring.metrics import OutputComparison

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Examples:
    """They are kept, so that an iterator or a shuffling loader gives each plan the same."""

    def __init__(self, model: Model, inputs: Sequence[Inputs]) -> None:
        self._model = model
        self.inputs = inputs
        state = model.fresh_state()
        self._expected = [list(map(frozen_copy, model.run(batch, state=state))) for batch in inputs]

    def arguments(self) -> list[Arguments]:
        """Copies, since a model may write to its input."""
        nested = self._model.signature.as_arguments
        return [nested(map(frozen_copy, batch.values())) for batch in self.inputs]

    def metrics(self, outputs: Iterable[list[Any]], metric: Metric) -> tuple[OutputMetric, ...]:
        comparison = OutputComparison(self._model, metric, is_brief=True)
        for found, expected in zip(outputs, self._expected, strict=True):
            comparison.add(found, expected)
        if not any(metric.name in ("sqnr", "kl") for metric in comparison.metrics()):
            raise OptionError("The model returns no float tensor to judge it by. Return one.")
        return comparison.metrics()


def open_with_examples(model: object, batches: object) -> tuple[Model, Examples, Examples | None]:
    """The float model, the batches to search with, and every third batch if there are three."""
    if is_one_batch(batches):
        batches = [batches]
    if isinstance(model, nn.Module) and not isinstance(model, torch.fx.GraphModule):
        if not isinstance(batches, Iterable) or not (batches := list(batches)):
            raise OptionError("There are no batches to run. Give a list of argument tuples.")
        model = export_for_batches(sharing_copy(model), list(map(_as_arguments, batches)))
    opened = open_model(model)
    if any(tensor.encodings and not tensor.is_weight for tensor in opened.graph.tensors):
        raise OptionError("The model is quantized already. Pass the float model.")
    inputs = [tree_map(frozen_copy, batch) for batch in opened.signature.batches(batches)]
    seen = [batch for i, batch in enumerate(inputs) if i % 3 != 2]
    unseen = inputs[2::3]
    return opened, Examples(opened, seen), Examples(opened, unseen) if unseen else None


def sharing_copy(module: nn.Module) -> nn.Module:
    """A copy in eval mode with the same parameters, which quantizing replaces but never writes."""
    return copy.deepcopy(
        module, {id(parameter): parameter for parameter in module.parameters()}
    ).eval()


def export_for_batches(module: nn.Module, batches: Sequence[Arguments]) -> ExportedProgram:
    """Each size in which the batches differ can vary, up to the largest."""
    tensors = [
        [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)] for batch in batches
    ]
    largest = max(range(len(batches)), key=lambda i: sum(t.numel() for t in tensors[i]))
    varying = []
    for alike in zip(*tensors, strict=False):
        sizes = enumerate(zip(*(tensor.shape for tensor in alike), strict=False))
        axes = {axis: Dim.AUTO(max=max(seen)) for axis, seen in sizes if len(set(seen)) > 1}
        varying.append((alike[largest], axes))
    try:
        return export_quietly(module, *batches[largest], varying)
    except Exception as error:  # tracing runs the module's own code
        raise OptionError(
            f"The model cannot be exported with these batches: {first_line(error)}. Check that "
            "torch.export.export takes it. A language model needs use_cache=False."
        ) from error


def _as_arguments(batch: object) -> Arguments:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}


PlanChanges = tuple[PlanChange, ...]
Runner = Callable[[Examples], Iterable[list[Any]]]
"""Gives a quantized model's outputs for each batch."""
_MARGIN, _MARGIN_FOR_FEW, _FEW_VALUES = 1.25, 4.0, 200
"""By what factor the search aims below the goal's loss, since unseen data tends to do worse.

A figure from a few values, such as two logits for each of 32 sentences, is several dB uncertain.
"""
_MAY_SPLIT = ("dynamic", "int16", "float")
_FREE = ("observer", "range")
_NEGLIGIBLE = 1.02


class PlanTrial(Struct, frozen=True):
    """A plan that was applied, converted and run."""

    changes: PlanChanges
    score: OutputMetric
    guide: OutputMetric
    """KL or SQNR, which change smoothly where a count or a caller's function may not."""
    reported: OutputMetric
    """The figure on the batches that are kept from the search, which never looks at it."""
    size: int | None
    float_ops: int

    @property
    def loss(self) -> float:
        return loss_of(self.guide)


class _OutOfTimeError(Exception):
    pass


class _RefusedError(TorchGraphvizError):
    """The user's quantizer does not take a plan."""


@contextlib.contextmanager
def quantizer_at_work(changes: PlanChanges) -> Iterator[None]:
    """What the quantizer raises under a plan costs only that plan. A bug of ours surfaces."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not changes or frame.f_globals.get("__name__", "").startswith("torchgraphviz."):
            raise
        raise _RefusedError(f"{type(error).__name__}: {first_line(error)}") from error


class _Merit(NamedTuple):
    """Higher is better, and an earlier field counts for more. Costs are negative."""

    fits: bool
    is_enough: bool
    size: int = 0
    float_ops: int = 0
    dear_changes: int = 0
    score: float = 0
    loss: float = 0


class PlanSearch(abc.ABC):
    def __init__(self, model: object, batches: object, goal: Goal, progress: bool | None) -> None:
        self.goal, self._progress = goal, progress
        self._guide = "kl" if metric_name(goal.metric) in ("kl", "top1") else "sqnr"
        self.original, self.seen, self._unseen = open_with_examples(model, batches)
        self.notes: list[str] = []
        self._trials: dict[PlanChanges, PlanTrial] = {}
        self._best: PlanTrial | None = None
        self._first_blame: Blame | None = None

    @abc.abstractmethod
    def quantized(self, changes: PlanChanges) -> tuple[Runner, int | None, int]:
        """The model under these changes, its packed size, and how many of its ops are float."""

    @abc.abstractmethod
    def export_under(self, changes: PlanChanges, examples: list[Examples]) -> ExportedProgram:
        """That model as a program that takes all these batches."""

    @abc.abstractmethod
    def improve(self, start: PlanTrial) -> None:
        """Tries plans until one is enough, or none is left."""

    def run(self, lower: Callable[[Any], object] | None) -> Plan:
        if lower is not None and not callable(lower):
            raise OptionError("lower must be a function that takes an ExportedProgram.")
        level: Level = "simulation"
        with progress_bar("Searching", None, "plan", self._progress) as self._bar:
            start = self.trial_of(())
            try:
                if self.goal.fits(start.size) and not self.is_enough(start):
                    self.improve(start)
                self._prune()
                if lower:
                    level = self._prove(lower)
            except _OutOfTimeError:
                self.notes.append("The time limit ended the work. This is the best plan so far.")
            except KeyboardInterrupt:
                self.notes.append("Interrupted. This is the best plan so far.")
        return self._plan(start, level, was_lowered=lower is not None)

    @property
    def best(self) -> PlanTrial:
        assert self._best is not None
        return self._best

    @property
    def aim(self) -> float:
        """The loss that is enough. It is 0 where the goal does not say."""
        if self.goal.target is None or self.goal.metric != self._guide:
            return 0.0
        margin = _MARGIN_FOR_FEW if self.best.guide.count < _FEW_VALUES else _MARGIN
        return loss_of(OutputMetric(self._guide, "", self.goal.target, 0)) / margin

    def is_enough(self, trial: PlanTrial) -> bool:
        is_met = self.goal.fits(trial.size) and self.goal.is_met_by(trial.score)
        return is_met and trial.loss <= (self.aim or math.inf)

    def trial_of(self, changes: PlanChanges) -> PlanTrial:
        if changes not in self._trials:
            self._check_time()
            run, size, float_ops = self.quantized(changes)
            metrics = self.seen.metrics(run(self.seen), self.goal.metric)
            unseen = self._unseen and self._unseen.metrics(run(self._unseen), self.goal.metric)
            trial = self._trials[changes] = PlanTrial(
                changes=changes,
                score=metrics[0],
                guide=next(
                    (metric for metric in metrics if metric.name == self._guide), metrics[0]
                ),
                reported=(unseen or metrics)[0],
                size=size,
                float_ops=float_ops,
            )
            if self._best is None or self._merit(trial) > self._merit(self._best):
                self._best = trial
            self._bar.set_postfix_str(f"best {self.best.score}", refresh=False)
            self._bar.update()
        return self._trials[changes]

    def trial_if_allowed(self, changes: PlanChanges) -> PlanTrial | None:
        """None if the quantizer refuses the plan, or it is too large."""
        try:
            trial = self.trial_of(changes)
        except _RefusedError as refusal:
            self.notes.append(f"A plan was passed over, as applying it raised {refusal}.")
            return None
        return trial if self.goal.fits(trial.size) else None

    def blame_of(self, model: Model, top: int) -> Blame:
        self._check_time()
        options = {"metric": self._guide, "top": top, "progress": self._progress}
        found = blame(model, self.seen.inputs, reference=self.original, **options)  # type: ignore[arg-type]
        if not found.is_complete:
            raise KeyboardInterrupt
        self._first_blame = self._first_blame or found
        return found

    def _check_time(self) -> None:
        if self._best and time.monotonic() > self.goal.deadline:
            raise _OutOfTimeError

    def _merit(self, trial: PlanTrial) -> _Merit:
        """Of the plans that are enough, the smallest is best. Of the others, the most accurate."""
        merit = _Merit(self.goal.fits(trial.size), self.is_enough(trial), loss=-trial.loss)
        if not merit.is_enough:
            return merit._replace(score=trial.score.goodness)
        dear = sum(change.action not in _FREE for change in trial.changes)
        return merit._replace(
            size=-(trial.size or 0), float_ops=-trial.float_ops, dear_changes=-dear
        )

    def _prune(self) -> None:
        """Drops each change that is not needed, the dearest first. That also measures the rest."""
        found, full = self.best, None
        while self.best is not full:
            full = self.best
            for change in reversed(full.changes):
                # A cheaper plan that is enough becomes the best by being tried.
                trial = self.trial_if_allowed(_without(self.best.changes, change))
                if trial and self.goal.target is not None and self._is_as_good(trial, found):
                    self._best = trial

    def _is_as_good(self, trial: PlanTrial, other: PlanTrial) -> bool:
        keeps_goal = self.is_enough(trial) >= self.is_enough(other)
        keeps_goal &= self.goal.is_met_by(trial.score) >= self.goal.is_met_by(other.score)
        # Without its dynamic linears, a model that is otherwise float is exact, and no cheaper.
        is_as_small = (trial.size or 0) <= (other.size or math.inf) * _NEGLIGIBLE
        return keeps_goal and is_as_small and trial.loss <= other.loss * _NEGLIGIBLE

    def _prove(self, lower: Callable[[Any], object]) -> Level:
        self._check_time()
        self._bar.set_description("Lowering")
        program = self.export_under(self.best.changes, [*filter(None, (self.seen, self._unseen))])
        level, note, split = prove_on_runtime(program, lower, (self._unseen or self.seen).inputs)
        if note:
            self.notes.append(note)
        if split and not split.is_whole and self.best.changes:
            self._check_time()
            unchanged = self.export_under((), [self.seen])
            self.notes += split.worse_than(partition_of(unchanged, lower))
        return level

    def _plan(self, start: PlanTrial, level: Level, was_lowered: bool) -> Plan:
        best, goal = self.best, self.goal
        changes = tuple(map(self._with_figures, best.changes))
        is_met = goal.target is None or goal.is_met_by(best.reported)
        if not is_met and goal.is_met_by(best.score) and self._unseen:
            self.notes.append(
                f"On the search's own batches it gives {best.score}, which meets the goal. The "
                f"figure above is from only {counted(len(self._unseen.inputs), 'batch')}, so it "
                "may have missed by chance. Give more batches, or aim higher."
            )
        if not changes and goal.fits(start.size):
            self.notes[:0] = self._why_no_changes(start)
        if not was_lowered and any(change.action in _MAY_SPLIT for change in changes):
            self.notes.append(
                "An op of another precision may leave its delegate. Give lower= to find out."
            )
        if not goal.fits(start.size):
            self.notes.append("The model is not within max_bytes even before any change.")
        proof = Proof(
            level=level,
            goal=goal.text(best.reported.label),
            reached=is_met and goal.fits(best.size),
            metric=best.reported.name,
            output=best.reported.output,
            count=best.reported.count,
            before=_figures(start),
            after=_figures(best),
            batches=len((self._unseen or self.seen).inputs),
            unseen=self._unseen is not None,
            notes=tuple(dict.fromkeys(self.notes)),
            checksum=checksum(changes),
        )
        return Plan(changes, proof)

    def _why_no_changes(self, start: PlanTrial) -> Iterator[str]:
        if self.goal.is_met_by(start.score):
            yield "The quantizer meets the goal as it is, on the search's own batches."
            return
        if tried := len(self._trials) - 1:
            yield f"None of {counted(tried, 'plan')} tried does clearly better within the limits."
        elif self._first_blame:
            yield "No action that is allowed applies to the tensors that hurt most."
        if not self._first_blame:
            return
        for worst in self._first_blame.tensors[:1]:
            yield f"The most damage is done at {worst.place}: {worst.cause}"

    def _with_figures(self, change: PlanChange) -> PlanChange:
        """The plan against itself without this change, if there was time to try that."""
        best = self.best
        if (other := self._trials.get(_without(best.changes, change))) is None:
            return change
        # Without the one change that quantizes anything, there is no model to have gained over.
        before = self._trials[()] if other.loss == 0 else other
        gain = f"{before.reported.value_text} → {best.reported.value_text}"
        return replace(change, gain=gain, cost=", ".join(_costs(change, best, other)) or "none")


def _without(changes: PlanChanges, change: PlanChange) -> PlanChanges:
    return tuple(other for other in changes if other != change)


def _figures(trial: PlanTrial) -> ScoreAndSize:
    return ScoreAndSize(json_number(trial.reported.value), trial.size)  # type: ignore[arg-type]


def _costs(change: PlanChange, trial: PlanTrial, without: PlanTrial) -> Iterator[str]:
    if change.action in ("dynamic", "int16"):
        yield "a range per run" if change.action == "dynamic" else "16-bit arithmetic"
    if (more := trial.float_ops - without.float_ops) > 0:
        yield counted(more, "float op")
    elif change.action == "float":
        # Its neighbours' scales still surround the op, but the backend is no longer asked to fuse.
        yield "float arithmetic"
    if trial.size and without.size and trial.size > without.size:
        yield f"+{bytes_text(trial.size - without.size)}"
