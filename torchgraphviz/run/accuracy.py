"""Top-1 accuracy against the labels that come with the inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from torchgraphviz.ir.text import shape_text
from torchgraphviz.results.measurement import ACCURACY, LABELS, OutputMetric
from torchgraphviz.run.file_model import Runnable
from torchgraphviz.run.metrics import real_values, score_outputs
from torchgraphviz.run.signature import Inputs

_IGNORED = -100
"""The label that `cross_entropy` passes over."""


class _DoNotFit(Exception):
    """Its argument says why."""


class Accuracy:
    """One batch whose labels do not fit spoils the figure, which would then cover only a part."""

    def __init__(self, model: Runnable) -> None:
        self._model, self._right, self._count, self._output = model, 0, 0, ""
        scores = score_outputs(model, is_asked=False)
        self._places = [*scores, *(p for p in range(len(model.outputs)) if p not in scores)]
        self.problem = ""
        """A sentence on why the labels were not used, if they were not."""

    def add(self, inputs: Inputs, outputs: Sequence[Any], given: object) -> None:
        if given is None or self.problem:
            return
        try:
            labels = _checked(given, inputs)
            place, predicted = self._predictions(outputs, labels)
        except _DoNotFit as reason:
            self.problem = f"`{LABELS}` gave no accuracy, since {reason}."
            return
        counts = labels != _IGNORED
        self._right += int((predicted == labels)[counts].sum())
        self._count += int(counts.sum())
        self._output = self._model.outputs[place].name

    def metrics(self) -> tuple[OutputMetric, ...]:
        if self.problem or not self._count:
            return ()
        return (OutputMetric(ACCURACY, self._output, self._right / self._count, self._count),)

    def _predictions(self, outputs: Sequence[Any], labels: torch.Tensor) -> tuple[int, Any]:
        """The first output that fits the labels, and the class that it gives for each."""
        shapes = []
        for place in self._places:
            if not isinstance(output := outputs[place], torch.Tensor):
                continue
            scores = real_values(output, self._model.outputs[place])
            shapes.append(shape_text(scores.shape))
            if scores.dtype in (torch.int64, torch.int32) and _fits(scores.shape, labels):
                return place, scores.reshape(labels.shape)
            # Classes lie along the last axis, or along the second as in `cross_entropy`.
            for axis in (-1, 1) if scores.is_floating_point() and scores.ndim > 1 else (-1,):
                if scores.is_floating_point() and scores.ndim and scores.shape[axis] > 1:
                    by_class = scores.movedim(axis, -1)
                    if _fits(by_class.shape[:-1], labels):
                        return place, _best_classes(by_class, labels)
        raise _DoNotFit(
            f"its shape {shape_text(labels.shape)} is not that of an output "
            f"({', '.join(shapes[:4])}) without the axis of the classes"
        )


def _checked(given: object, inputs: Inputs) -> torch.Tensor:
    try:
        labels = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise _DoNotFit("it holds no numbers; give the index of each class") from None
    if labels.is_complex() or (labels.is_floating_point() and bool((labels % 1 != 0).any())):
        raise _DoNotFit("it holds fractions; give the index of each class")
    labels = labels.long()
    counts = labels != _IGNORED
    for name, value in inputs.items():
        is_tokens = isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)
        is_like_labels = is_tokens and name != LABELS and value.shape == labels.shape
        if is_like_labels and labels.ndim > 1 and torch.equal(value.long()[counts], labels[counts]):
            raise _DoNotFit(f"it repeats the input {name}; give each position the token after it")
    return labels


def _fits(shape: Sequence[int], labels: torch.Tensor) -> bool:
    """Axes of one element make no difference."""
    return [size for size in shape if size != 1] == [size for size in labels.shape if size != 1]


def _best_classes(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    classes, known = scores.shape[-1], labels[labels != _IGNORED]
    if outside := known[(known < 0) | (known >= classes)].tolist():
        raise _DoNotFit(
            f"it holds {outside[0]}, and the classes run from 0 to {classes - 1}; "
            f"mark what has no class with {_IGNORED}"
        )
    # NaN would count as the largest score.
    return scores.argmax(-1).masked_fill(scores.isnan().any(-1), -1).reshape(labels.shape)
