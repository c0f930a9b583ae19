"""How far a model's outputs are from those expected, summed over batches."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph, Output
from torchgraphviz.ir.dtypes import is_short_integer
from torchgraphviz.ir.families import LAYOUT
from torchgraphviz.ir.measured import METRICS, Metric, OutputMetric, TensorError, metric_name
from torchgraphviz.readers.fx_types import torch_name
from torchgraphviz.run.engine.grids import grid_of
from torchgraphviz.run.engine.isolation import frozen_copy
from torchgraphviz.run.runtime.file_model import Runnable, unknown_scale
from torchgraphviz.run.scoring.tallies import CHUNK_ELEMENTS, Ratio, widen

_LEAST_PROBABILITY = 1e-8
"""A quantized softmax gives zeros, each of which would make the divergence infinite."""
_SUM_TOLERANCE = 0.01
"""How far from 1 the sum of quantized probabilities may be."""


class _Mean(Struct):
    total: float = 0.0
    count: int = 0

    def add(self, values: Tensor) -> None:
        self.total += float(values.sum(dtype=torch.float64))
        self.count += values.numel()


class OutputComparison:
    """SQNR is taken for every float output, and KL and top-1 agreement for class scores.

    Any other output of integers or booleans gets the share that agrees.

    With `is_brief`, only SQNR and the chosen metric are taken, which is quicker.
    """

    def __init__(self, model: Runnable, metric: Metric | None, is_brief: bool = False) -> None:
        self._model = model
        self._function = metric if callable(metric) else None
        self.name = metric_name(metric)
        self.ratios = [Ratio() for _ in model.outputs]
        self._means: dict[tuple[str, str], _Mean] = {}
        self.scores = _score_outputs(model, is_asked=self.name in ("kl", "top1"))
        """The places of the outputs that count as class scores."""
        self._is_brief = is_brief
        self._takes_top1 = not is_brief or self.name == "top1"
        if is_brief and self.name not in ("kl", "top1"):
            self.scores = []

    def add(self, outputs: Sequence[Any], expected: Sequence[Any]) -> None:
        if self._function:
            self._add_function(outputs, expected)
        if len(outputs) != len(expected):
            return
        for place, (output, truth) in enumerate(zip(outputs, expected, strict=True)):
            if not (isinstance(output, Tensor) and isinstance(truth, Tensor)):
                continue
            if output.numel() != truth.numel() or not truth.numel():
                continue
            described = self._model.outputs[place]
            if truth.is_floating_point():
                output = real_values(output, described).reshape(truth.shape)
                if is_short_integer(torch_name(output.dtype)):
                    raise unknown_scale(f"Its {described.name}", torch_name(output.dtype))
            if output.is_floating_point() and truth.is_floating_point():
                self.ratios[place].compare(truth, output)
                if place in self.scores and truth.ndim and truth.shape[-1] > 1:
                    self._mean("kl", described.name).add(_divergence(widen(truth), widen(output)))
                    if self._takes_top1:
                        agrees = (output.argmax(-1) == truth.argmax(-1)) & ~output.isnan().any(-1)
                        self._mean("top1", described.name).add(agrees)
            elif not truth.is_complex() and (place in self.scores or not self._is_brief):
                name = "top1" if place in self.scores else "agreement"
                self._mean(name, described.name).add(output.flatten() == truth.flatten())

    def metrics(self) -> tuple[OutputMetric, ...]:
        """The chosen metric first, and within each metric the worst output first."""
        found = [
            OutputMetric("sqnr", output.name, ratio.decibels, ratio.count)
            for output, ratio in zip(self._model.outputs, self.ratios, strict=True)
            if ratio.decibels is not None
        ]
        found += [
            OutputMetric(name, output, mean.total / mean.count, mean.count)
            for (name, output), mean in self._means.items()
        ]
        if self.name in ("kl", "top1") and all(metric.name != self.name for metric in found):
            raise OptionError(
                f"The metric {self.name} needs an output with class scores along its last axis, "
                "in both models. Use sqnr, or pass a function."
            )
        order = [self.name, *METRICS, "agreement"]
        return tuple(sorted(found, key=lambda metric: (order.index(metric.name), metric.goodness)))

    def errors(self) -> tuple[TensorError, ...]:
        return tuple(
            TensorError(out.operand.tensor, out.name, "", None, ratio.decibels)
            for out, ratio in zip(self._model.outputs, self.ratios, strict=True)
            if out.operand and ratio.count
        )

    def _mean(self, name: str, output: str) -> _Mean:
        return self._means.setdefault((name, output), _Mean())

    def _add_function(self, outputs: Sequence[Any], expected: Sequence[Any]) -> None:
        assert self._function is not None
        # The function gets copies, since it may work in place.
        given = (self._model.returned(list(map(frozen_copy, side))) for side in (outputs, expected))
        result = self._function(*given)
        try:
            value = float(result)
        except (TypeError, ValueError, RuntimeError):
            raise OptionError(
                f"The metric {self.name} must return one number, not a {type(result).__name__}. "
                "Return the mean over the batch."
            ) from None
        self._mean(self.name, "").add(torch.tensor(value, dtype=torch.float64))


def are_probabilities(scores: Tensor) -> bool:
    """Whether a softmax has been applied already."""
    return bool(scores.min() >= 0) and bool(((scores.sum(-1) - 1).abs() < _SUM_TOLERANCE).all())


def _divergence(truth: Tensor, scores: Tensor) -> Tensor:
    """KL(truth ‖ scores) of each prediction, in nats."""
    if are_probabilities(truth):
        truth, scores = (side.clamp(min=_LEAST_PROBABILITY).log() for side in (truth, scores))
    classes = truth.shape[-1]
    rows = max(CHUNK_ELEMENTS // classes, 1)
    pieces = (side.reshape(-1, classes).split(rows) for side in (truth, scores))
    return torch.cat([_divergence_of_rows(*pair) for pair in zip(*pieces, strict=True)])


def _divergence_of_rows(truth: Tensor, scores: Tensor) -> Tensor:
    expected, found = truth.log_softmax(-1), scores.log_softmax(-1)
    probability = expected.exp()
    gap = found - expected
    # With this form every term is positive, so that a tiny divergence is not lost in rounding.
    terms = gap.expm1().sub_(gap).mul_(probability)
    if (total := terms.sum(-1)).isfinite().all():
        return total
    # A masked class, or a huge gap, has made that form overflow.
    far = found.exp() - torch.where(probability == 0, 0, probability * (1 + gap))
    return torch.where(terms.isfinite(), terms, far).sum(-1)


def real_values(output: Tensor, described: Output) -> Tensor:
    """A model may return its stored integers, and leave dequantizing to its caller."""
    encoding = described.operand.encoding if described.operand else None
    grid = grid_of(encoding, output) if encoding and not output.is_floating_point() else None
    return grid.real(grid.split(output.float())) if grid else output


def _score_outputs(model: Runnable, is_asked: bool) -> list[int]:
    """Outputs of a linear layer, softmax or argmax. Failing those, if asked, the first output."""
    found = [place for place, out in enumerate(model.outputs) if _is_score(out, model.graph)]
    if len(found) > 1:
        # The keys and values that a decoder returns may come straight from linear layers too.
        found = [p for p in found if p == found[0] or "logits" in model.outputs[p].name]
    return [0] if is_asked and not found else found


def _is_score(output: Output, graph: Graph) -> bool:
    op = graph.producer(output.operand.tensor) if output.operand else None
    while op and op.operands and op.family in LAYOUT - {"transpose"}:
        op = graph.producer(op.operands[0].tensor)
    if op and op.family == "matmul":
        weight = op.operand("weight")
        return weight is not None and graph.tensor[weight.tensor].is_static
    return op is not None and op.family in ("linear", "softmax", "log_softmax", "argmax")
