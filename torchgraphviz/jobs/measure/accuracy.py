"""Top-1 accuracy against the labels that come with the inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchgraphviz.ir.measured import ACCURACY, LABELS, LEAST_ACCURACY_CHANGE, OutputMetric
from torchgraphviz.ir.text import listed, shape_text
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.runtime.file_model import Runnable
from torchgraphviz.run.scoring.metrics import real_values

_IGNORED = -100
"""The label that `cross_entropy` passes over."""
_Reading = tuple[int, int | None]
"""An output's position and the axis of its classes, which is None if it gives their indices."""


class _DoNotFit(Exception):
    """Its argument says why."""


class Accuracy:
    """Which labels a model gets right, under each way of reading its outputs that fits them.

    One batch whose labels do not fit spoils the figure, which would then cover only a part.
    """

    def __init__(self, model: Runnable) -> None:
        self.model = model
        self.hits: dict[_Reading, list[torch.Tensor]] = {}
        self.problem = ""
        """A sentence on why the labels were not used, if they were not."""

    def add(self, inputs: Inputs, outputs: Sequence[Any], given: object) -> None:
        if given is None or self.problem:
            return
        try:
            labels = _checked(given, inputs)
            predictions = self._predictions(outputs, labels)
        except _DoNotFit as reason:
            self.hits, self.problem = {}, f"`{LABELS}` gave no accuracy, since {reason}."
            return
        earlier = self.hits or {reading: [] for reading in predictions}
        self.hits = {
            reading: [*earlier[reading], (predicted == labels)[labels != _IGNORED]]
            for reading, predicted in predictions.items()
            if reading in earlier
        }

    def _predictions(
        self, outputs: Sequence[Any], labels: torch.Tensor
    ) -> dict[_Reading, torch.Tensor]:
        """The class that each reading gives for each label."""
        found: dict[_Reading, torch.Tensor] = {}
        shapes, class_counts = [], []
        lowest, highest = (int(end) for end in labels[labels != _IGNORED].aminmax())
        for place, (output, described) in enumerate(zip(outputs, self.model.outputs, strict=False)):
            if not isinstance(output, torch.Tensor):
                continue
            scores = real_values(output, described)
            shapes.append(shape_text(scores.shape))
            if scores.dtype in (torch.int64, torch.int32) and _fits(scores.shape, labels):
                found[place, None] = scores.reshape(labels.shape)
            for axis in _class_axes(scores, labels):
                class_counts.append(scores.shape[axis])
                if 0 <= lowest <= highest < scores.shape[axis]:
                    # NaN would count as the largest score.
                    best = scores.argmax(axis).masked_fill(scores.isnan().any(axis), -1)
                    found[place, axis] = best.reshape(labels.shape)
        if found:
            return found
        if class_counts:
            raise _DoNotFit(
                f"it holds {lowest if lowest < 0 else highest}, and the classes run from 0 to "
                f"{max(class_counts) - 1}; mark what has no class with {_IGNORED}"
            )
        raise _DoNotFit(
            f"it has the shape {shape_text(labels.shape)}, and the outputs have {listed(shapes)}; "
            "give one index for each prediction"
        )


def accuracy_of(sides: Sequence[Accuracy]) -> tuple[list[OutputMetric], bool]:
    """A figure for each side or for none, and whether the gap between two may be chance.

    A wrong reading, such as of features for logits, is right only by chance. So the one that counts
    is that under which some side does best.
    """
    readings = [reading for reading in sides[0].hits if all(reading in side.hits for side in sides)]
    if not readings:
        return [], False
    joined = {reading: [torch.cat(side.hits[reading]) for side in sides] for reading in readings}
    reading = max(readings, key=lambda reading: max(int(hits.sum()) for hits in joined[reading]))
    hits, name = joined[reading], sides[-1].model.outputs[reading[0]].name
    count = len(hits[0])
    metrics = [OutputMetric(ACCURACY, name, int(own.sum()) / count, count) for own in hits]
    # This is McNemar's test, at two standard deviations.
    gap = abs(int(hits[0].sum()) - int(hits[-1].sum()))
    changed = int((hits[0] != hits[-1]).sum())
    return metrics, LEAST_ACCURACY_CHANGE * count < gap <= 2 * math.sqrt(changed)


def _class_axes(scores: torch.Tensor, labels: torch.Tensor) -> list[int]:
    """Classes lie along the last axis, or along the second as in `cross_entropy`."""
    if not scores.is_floating_point() or not scores.ndim:
        return []
    axes = [-1, 1] if scores.ndim > 2 else [-1]
    return [
        axis
        for axis in axes
        if scores.shape[axis] > 1 and _fits(scores.movedim(axis, -1).shape[:-1], labels)
    ]


def _checked(given: object, inputs: Inputs) -> torch.Tensor:
    try:
        labels = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise _DoNotFit("it holds no numbers; give the index of each class") from None
    if labels.is_complex() or (labels.is_floating_point() and bool((labels % 1 != 0).any())):
        raise _DoNotFit("it holds fractions; give the index of each class")
    labels = labels.long()
    counts = labels != _IGNORED
    if not counts.any():
        raise _DoNotFit(f"a batch has none but {_IGNORED}")
    for name, value in inputs.items():
        is_tokens = isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)
        is_like_labels = is_tokens and name != LABELS and value.shape == labels.shape
        if is_like_labels and labels.ndim > 1 and torch.equal(value.long()[counts], labels[counts]):
            raise _DoNotFit(f"it repeats the input `{name}`; give each position the token after it")
    return labels


def _fits(shape: Sequence[int], labels: torch.Tensor) -> bool:
    """Axes of one element make no difference."""
    return [size for size in shape if size != 1] == [size for size in labels.shape if size != 1]
