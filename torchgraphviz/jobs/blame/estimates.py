"""Estimates the damage of every decision at once, from one unquantized run and its gradients.

A small error `e` in a tensor moves the output by `J e`. For a random direction `r` of the output,
one backward pass gives `g = Jᵀ r` at every tensor, and the mean of `(g · e)²` is that movement's
energy. Summing `(gᵢ eᵢ)²` over the elements needs far fewer directions, but holds only for errors
that are independent, as those of rounding are and those of clipping are not. We average the two.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.run.engine.editing import EditableModel, Rounded
from torchgraphviz.run.engine.roundings import Decision
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.scoring.metrics import are_probabilities
from torchgraphviz.run.scoring.tallies import energy, widen

_DIRECTIONS_FOR_FEW, _DIRECTIONS_FOR_MANY = 6, 2
_MANY_OUTPUTS = 10_000
"""With this many values in the output, one direction already averages over many."""


class _Tap(torch.autograd.Function):
    """Passes values on, and shows their gradient to a function without keeping it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor, show: Callable[[Tensor], None]) -> Tensor:
        ctx.show = show
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.show(gradient)
        return gradient if ctx.needs_input_grad[0] else None, None, None


class Estimates:
    """`scores` is the place of the output whose KL is estimated. Without it, SQNR is."""

    def __init__(
        self, editable: EditableModel, scores: int | None, watch: Callable[[Rounded], None]
    ) -> None:
        self._editable, self._scores, self._watch = editable, scores, watch
        self._changes = editable.changes(
            {decision: partial(self._tapped, decision) for decision in editable.decisions}
        )
        self._state = editable.fresh_state()
        self._anchor = torch.zeros((), requires_grad=True)
        self._generator = torch.Generator().manual_seed(0)
        self._sums: dict[Decision, float] = defaultdict(float)
        self._weight = 0.0
        self._inexact: set[Decision] = set()
        self._independent: dict[Decision, float] = defaultdict(float)
        self._coherent: dict[tuple[Decision, int], Tensor] = {}

    def add(self, inputs: Inputs) -> list[Any]:
        """Gives the outputs with no quantization applied."""
        model = self._editable.model
        outputs = model.start(inputs, state=self._state, changes=self._changes).finish(
            with_gradients=True
        )
        floats = [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]
        if self._scores is not None:
            floats = [out for out in floats if out is outputs[self._scores]]
        if floats:
            self._add_gradients(floats)
        for target, value in self._state.items():
            if isinstance(value, Tensor) and value.grad_fn:  # a cache would hold on to this run
                self._state[target] = value.detach()
        return [out.detach().clone() if isinstance(out, Tensor) else out for out in outputs]

    def loss(self, decision: Decision) -> float | None:
        """Noise over signal, or KL. None where no gradient reached it, which proves nothing."""
        if decision not in self._inexact:
            return 0.0
        total = self._sums.get(decision, 0.0)
        return total / self._weight if 0 < total < math.inf and self._weight > 0 else None

    def _tapped(self, decision: Decision, rounded: Rounded) -> Tensor:
        if rounded.rounding in decision.repeats:
            return rounded.values
        with torch.no_grad():
            self._watch(rounded)
            error = rounded.restored - rounded.values
            if decision not in self._inexact and any(error.aminmax()):
                self._inexact.add(decision)
        is_weight = self._editable.model.graph.tensor[rounded.rounding.tensor].is_static
        show = partial(
            self._note, decision, error, 1 if is_weight or not error.ndim else len(error)
        )
        tapped: Tensor = _Tap.apply(rounded.values, self._anchor, show)  # type: ignore[no-untyped-call]
        return tapped

    def _note(self, decision: Decision, error: Tensor, rows: int, gradient: Tensor) -> None:
        """The rows of a batch move the output independently, so each is summed by itself."""
        effect = gradient * error
        if not math.isfinite(total := energy(effect)):
            # A mask's error may be infinite, where its gradient is zero.
            effect = effect.masked_fill_(gradient == 0, 0)
            total = energy(effect)
        self._independent[decision] += total
        by_row = effect.reshape(rows, -1).sum(1)
        self._coherent[decision, rows] = self._coherent.get((decision, rows), 0) + by_row

    def _add_gradients(self, outputs: list[Tensor]) -> None:
        values = [widen(out.detach()) for out in outputs]
        if self._scores is None:
            energies = [energy(output.nan_to_num(0, 0, 0)) or 1.0 for output in values]
            weight = sum(energies)
        else:
            weight = values[0].numel() / values[0].shape[-1]
        is_many = sum(output.numel() for output in values) >= _MANY_OUTPUTS
        count = _DIRECTIONS_FOR_MANY if is_many else _DIRECTIONS_FOR_FEW
        # With only a few classes, a direction for each is both cheaper and more exact.
        classes = values[0].shape[-1] if len(values) == 1 and values[0].ndim > 1 else 0
        is_by_class = 1 < classes <= count
        count = classes if is_by_class else count
        for turn in range(count):
            signs = [
                torch.empty(v.shape).bernoulli_(generator=self._generator).mul_(2).sub_(1).to(v)
                for v in values
            ]
            if is_by_class:
                signs[0] *= math.sqrt(classes) * (torch.arange(classes) == turn).to(signs[0])
            if self._scores is None:
                # Each output counts by its own SQNR, however small its values are.
                directions = [
                    s * math.sqrt(weight / e) for s, e in zip(signs, energies, strict=True)
                ]
            else:
                directions = [_kl_direction(values[0], signs[0])]
            self._independent.clear()
            self._coherent.clear()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    torch.autograd.grad(
                        outputs,
                        self._anchor,
                        directions,
                        retain_graph=turn + 1 < count,
                        allow_unused=True,
                    )
            except RuntimeError:  # an op has no derivative, so every decision gets a real run
                self._weight = math.nan
                return
            for decision, total in self._independent.items():
                self._sums[decision] += total / 2 / count
            for (decision, _), by_row in self._coherent.items():
                self._sums[decision] += energy(by_row) / 2 / count
        self._weight += weight


def _kl_direction(scores: Tensor, signs: Tensor) -> Tensor:
    """A direction whose covariance is half the Fisher matrix, since KL is near ½ δᵀ F δ."""
    if are_probabilities(scores):
        return signs * (2 * scores.clamp(min=1e-8)).rsqrt()
    probabilities = scores.softmax(-1)
    direction = signs * (probabilities / 2).sqrt_()
    return direction.sub_(probabilities * direction.sum(-1, keepdim=True))
