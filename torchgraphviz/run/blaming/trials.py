"""Real runs with some decisions changed, each compared with the unquantized outputs."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, Literal

from torchgraphviz.ir.measurement import Metric, OutputMetric
from torchgraphviz.run.decisions import Decision
from torchgraphviz.run.editing import Edit, EditableModel
from torchgraphviz.run.isolation import snapshot
from torchgraphviz.run.metrics import OutputComparison
from torchgraphviz.run.progress import progress_bar
from torchgraphviz.run.signature import Inputs


class Trial:
    """One set of edits, with its own state and its sums over the batches so far."""

    def __init__(
        self,
        editable: EditableModel,
        metric: Metric | None,
        edits: Mapping[Decision, Edit],
        default: Literal["on", "off"] = "off",
    ) -> None:
        self.changes, self.state = editable.changes(edits, default), editable.fresh_state()
        self.comparison = OutputComparison(editable.model, metric, is_brief=True)
        self.metrics: tuple[OutputMetric, ...] = ()
        """Replaced whole after each batch, so that an interruption leaves no half-made figure."""

    def add(self, outputs: Sequence[Any], expected: Sequence[Any]) -> None:
        self.comparison.add(outputs, expected)
        self.metrics = self.comparison.metrics()

    @property
    def score(self) -> OutputMetric | None:
        return self.metrics[0] if self.metrics else None

    def worst(self, name: str) -> OutputMetric | None:
        return next((each for each in self.metrics if each.name == name), None)

    @property
    def guide(self) -> OutputMetric:
        """KL or SQNR, which change smoothly where a count or a caller's function may not."""
        return self.worst("kl") or self.worst("sqnr") or self.metrics[0]

    @property
    def loss(self) -> float:
        return loss_of(self.guide)


def loss_of(metric: OutputMetric, best: float = 1.0) -> float:
    """Zero for no damage, and about additive over causes. `best` is a function's for no damage."""
    if metric.name == "sqnr":
        return 10 ** (-max(metric.value, -1000) / 10) if metric.value > -math.inf else math.inf
    return (0 if metric.name == "kl" else best) - metric.goodness


class KeptBatches:
    """Inputs and unquantized outputs, on disk, so that memory does not grow with their number.

    This also lets an iterator, or a loader that shuffles, give every trial the same data.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def add(self, inputs: Inputs, outputs: list[Any]) -> None:
        # A view would be saved with all of the tensor that it is a view of.
        pickle.dump(
            ({name: snapshot(value) for name, value in inputs.items()}, outputs), self._file
        )
        self.count += 1

    def __iter__(self) -> Iterator[tuple[Inputs, list[Any]]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))


def run_trials(
    trials: Sequence[Trial],
    editable: EditableModel,
    batches: KeptBatches,
    text: str,
    progress: bool | None,
) -> None:
    """Trials branch off one unquantized run where they first differ, which halves their cost.

    With state, such as a KV cache, they differ from the first op of the second batch on.
    """
    model, unquantized = editable.model, editable.changes({}, "off")
    with progress_bar(text, len(trials) * batches.count, "run", progress) as bar:
        for inputs, expected in batches:
            trunk = (
                None
                if model.schedule.written_attributes
                else model.start(inputs, changes=unquantized)
            )
            for trial in sorted(
                trials, key=lambda t: trunk.branching_point(t.changes) if trunk else 0
            ):
                run = (
                    trunk.branch(trial.changes)
                    if trunk
                    else model.start(inputs, state=trial.state, changes=trial.changes)
                )
                trial.add(run.finish(), expected)
                bar.update()
