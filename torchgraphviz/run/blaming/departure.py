"""Compares the unquantized program with its reference, and finds the op at which they part."""

from collections.abc import Mapping
from typing import Any

import torch

from torchgraphviz.ir.blame import Departure
from torchgraphviz.ir.measurement import Metric, OutputMetric
from torchgraphviz.ir.op import id_order
from torchgraphviz.run.editing import EditableModel
from torchgraphviz.run.metrics import OutputComparison
from torchgraphviz.run.model import Model
from torchgraphviz.run.recording import keeping
from torchgraphviz.run.reference import paired_inputs
from torchgraphviz.run.signature import Inputs
from torchgraphviz.run.tallies import Ratio

_SAME_DB, _SAME_IN_HALF_PRECISION_DB = 60.0, 30.0
"""Folding and reordering float arithmetic stay well above these."""


class ReferenceComparison:
    def __init__(
        self,
        editable: EditableModel,
        reference: Model,
        partners: Mapping[str, str],
        metric: Metric | None,
    ) -> None:
        self._editable, self._reference, self._partners = editable, reference, partners
        model = editable.model
        self._renamed, self._state = (
            paired_inputs(model, reference, "the reference"),
            reference.fresh_state(),
        )
        self._quantized = OutputComparison(model, metric, is_brief=True)
        self._unquantized = OutputComparison(model, None, is_brief=True)
        dtypes = {
            t.dtype for each in (model, reference) for t in each.graph.tensors if not t.is_folded
        }
        self._same = _SAME_IN_HALF_PRECISION_DB if dtypes & {"float16", "bfloat16"} else _SAME_DB
        self._departing: Inputs | None = None
        self.score: OutputMetric | None = None
        """Of the program as it is, against the reference."""

    def add(self, inputs: Inputs, quantized: list[Any], unquantized: list[Any]) -> None:
        expected = self._reference.run(self._renamed(inputs), state=self._state)
        self._quantized.add(quantized, expected)
        self._unquantized.add(unquantized, expected)
        self.score = next(iter(self._quantized.metrics()), None)
        if self._departing is None and self._departs():
            self._departing = inputs

    def departure(self) -> Departure | None:
        if self._departing is None or not (output := self._departs()):
            return None
        graph, sqnrs = self._editable.model.graph, self._sqnrs(self._departing)
        # Going back from the output passes over a pair that differs harmlessly, as when a
        # quantizer rescales a tensor and the next layer undoes that.
        pending = [out.operand.tensor for out in self._editable.model.outputs if out.operand]
        seen, departing = set(pending), []
        while pending:
            id = pending.pop()
            if sqnrs.get(id, 0) < self._same and (op := graph.producer(id)):
                departing += [id] * (id in sqnrs)
                earlier = {operand.tensor for operand in op.operands} - seen
                seen |= earlier
                pending += earlier
        if not departing:
            return Departure(output)
        tensor = graph.tensor[min(departing, key=id_order)]
        op = graph.op[tensor.op_id]
        return Departure(
            output=output,
            id=tensor.id,
            name=tensor.name,
            module=tensor.module,
            sqnr_db=sqnrs[tensor.id],
            source=str(op.source or ""),
            is_still_quantized=any(o.tensor in self._editable.not_switched for o in op.operands),
        )

    def _departs(self) -> OutputMetric | None:
        worst = next(iter(self._unquantized.metrics()), None)
        return (
            worst if worst and worst.value < (self._same if worst.name == "sqnr" else 1) else None
        )

    def _sqnrs(self, inputs: Inputs) -> dict[str, float]:
        """Of each tensor that has a counterpart, with no quantization applied."""
        editable, truths, found = self._editable, dict[str, list[Any]](), dict[str, float]()
        wanted = {
            id for id in self._partners.values() if not self._reference.graph.tensor[id].is_stored
        }
        self._reference.run(self._renamed(inputs), visit=keeping(wanted, truths))

        def compare(id: str, value: Any) -> None:
            truth = truths.get(self._partners.get(id, ""), [None])[0]
            if id in found or not (
                isinstance(truth, torch.Tensor) and isinstance(value, torch.Tensor)
            ):
                return
            if (
                truth.numel() == value.numel() > 0
                and value.is_floating_point() == truth.is_floating_point()
            ):
                ratio = Ratio()
                ratio.compare(truth, value)
                found[id] = ratio.decibels or 0.0

        changes = editable.changes({}, "off")
        editable.model.run(inputs, state=editable.fresh_state(), changes=changes, visit=compare)
        return found
