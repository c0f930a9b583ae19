"""The search for a PT2E quantizer: blame, give each culprit its next cure, convert, and repeat.

A cure is judged by whether its tensor is blamed again, and not by the output. While other tensors
ruin the output, even a perfect cure hardly shows there.
"""

import contextlib
import copy
import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import HistogramObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Encoding, Op
from torchgraphviz.ir.families import LAYERS, PRODUCTS
from torchgraphviz.jobs.blame.causes import MASK_MARGIN
from torchgraphviz.jobs.blame.result import BlamedTensor
from torchgraphviz.jobs.blame.trials import loss_of
from torchgraphviz.jobs.suggest.changes import (
    QUANTIZER_ACTIONS,
    PlanChange,
    allowed_actions,
    merged,
)
from torchgraphviz.jobs.suggest.goal import Goal
from torchgraphviz.jobs.suggest.quantizer import (
    ADDRESS,
    PlannedQuantizer,
    backends_of,
    known_actions,
)
from torchgraphviz.jobs.suggest.search import (
    Examples,
    PlanChanges,
    PlanSearch,
    PlanTrial,
    Runner,
    export_for_batches,
    quantizer_at_work,
)
from torchgraphviz.quant.block_scales import unapplied_rounding
from torchgraphviz.run.engine.model import Model, open_model
from torchgraphviz.run.engine.reference import paired_inputs

_ROUNDS, _CULPRITS = 12, 12
_MINOR = 30
"""A culprit waits for a later round while another does this many times its damage."""
_WORTH_KEEPING = 0.8
"""The share of the loss that may remain, for another observer throughout to be kept."""
_REASONS = {"mask": "a mask", "shared": "a shared scale", "range": "a wide range"}
_REASONS |= {"bits": "too few bits", "group": "one scale", "unknown": "rounding"}
_MANY_LINEARS, _MOSTLY = 24, 0.8
_DYNAMIC_LINEARS = (
    PlanChange(module="", action="float", why="static ranges"),
    PlanChange(module="", op="linear", action="dynamic", why="static ranges"),
)
"""What an engineer tries first on a transformer. The later entry counts for the linears."""
_Address = dict[str, Any]


class QuantizerSearch(PlanSearch):
    def __init__(
        self,
        model: object,
        quantizer: object,
        batches: object,
        goal: Goal,
        allow: Iterable[str] | None,
        progress: bool | None,
    ) -> None:
        self._quantizer = PlannedQuantizer(quantizer, ()).quantizer
        allow = known_actions(quantizer) if allow is None else allow
        self._allowed = allowed_actions(allow, QUANTIZER_ACTIONS)
        super().__init__(model, batches, goal, progress)
        self._last: tuple[PlanChanges, Model] | None = None
        self._offered: set[PlanChange] = set()

    def quantized(self, changes: PlanChanges) -> tuple[Runner, int | None, int]:
        model = self._converted(changes)
        if not changes and not any(tensor.encodings for tensor in model.graph.tensors):
            raise OptionError(
                "The quantizer quantizes nothing in this model. Give it a config, as with "
                "set_global."
            )
        if not changes:
            self.notes += unapplied_rounding(model.graph)
        renamed = paired_inputs(self.original, model, "the quantized model")

        def run(examples: Examples) -> Iterator[list[Any]]:
            state = model.fresh_state()
            return (model.run(renamed(inputs), state=state) for inputs in examples.inputs)

        float_ops = sum(op.role == "compute" and op.precision == "float" for op in model.graph.ops)
        return run, packed_size(model.graph), float_ops

    def export_under(self, changes: PlanChanges, examples: list[Examples]) -> ExportedProgram:
        batches = [arguments for part in examples for arguments in part.arguments()]
        return export_for_batches(self._converted(changes).program, batches)

    def improve(self, start: PlanTrial) -> None:
        current = start
        chosen = list[PlanChange]()
        if self._suits_dynamic_linears():
            trial = self.trial_if_allowed(_DYNAMIC_LINEARS)
            if trial and trial.loss < current.loss * _WORTH_KEEPING:
                current = trial
                chosen = list(_DYNAMIC_LINEARS)
                if self.is_enough(current):
                    return
        for _ in range(_ROUNDS):
            model = self._converted(current.changes)
            culprits = self.blame_of(model, _CULPRITS).tensors
            if observer := self._observer_throughout(culprits):
                trial = self.trial_if_allowed(_plan([*chosen, observer]))
                if trial and trial.loss < current.loss * _WORTH_KEEPING:
                    current, chosen = trial, [*chosen, observer]
                    if self.is_enough(current):
                        return
                    continue
            if not (cures := self._cures(culprits, model, current.loss)):
                return
            together = [change for cure in cures for change in cure]
            # If they are too large together, or one of them is refused, each gets its own try.
            for cure in [together] if self.trial_if_allowed(_plan(chosen + together)) else cures:
                if trial := self.trial_if_allowed(_plan(chosen + cure)):
                    current = trial
                    chosen = chosen + cure
            if self.is_enough(current):
                return
        self.notes.append(f"The search ended after {_ROUNDS} rounds.")

    def _suits_dynamic_linears(self) -> bool:
        """With few linears it is quick to cure each. With other layers, too much would be float."""
        graph = self.original.graph
        layers = [op for op in graph.ops if op.family in PRODUCTS and op.operand("weight")]
        linear_bytes = all_bytes = 0
        for op in layers:
            factors = (graph.tensor[operand.tensor] for operand in op.factors)
            size = sum(weight.nbytes or 0 for weight in factors if weight.is_static)
            all_bytes += size
            if op.family == "linear":
                linear_bytes += size
        has_many = sum(op.family == "linear" for op in layers) >= _MANY_LINEARS
        is_mostly_linear = linear_bytes >= _MOSTLY * all_bytes
        return {"dynamic", "float"} <= self._allowed and has_many and is_mostly_linear

    def _converted(self, changes: PlanChanges) -> Model:
        if self._last is None or self._last[0] != changes:
            is_repeat = self._last is not None
            program = self.original.program
            # Quantizers write to the graph and even to constants, so they get a copy of both.
            module = program if isinstance(program, GraphModule) else program.module(False)
            with warnings.catch_warnings():
                # torch warns of its own LeafSpec whenever one is copied.
                warnings.simplefilter("ignore", FutureWarning)
                module = copy.deepcopy(module)
            quiet = _silenced() if is_repeat else contextlib.nullcontext()
            with quiet, quantizer_at_work(changes), torch.no_grad():
                quantizer = PlannedQuantizer(self._fresh_quantizer(), changes)
                prepared = prepare_pt2e(module, quantizer)
                if any(isinstance(module, HistogramObserver) for module in prepared.modules()):
                    self._offered.add(
                        PlanChange(module="", action="observer", observer="histogram")
                    )
                written = self.original.schedule.written_attributes
                state = [(b, b.clone()) for name, b in prepared.named_buffers() if name in written]
                for args, kwargs in self.seen.arguments():
                    prepared(*args, **kwargs)
                for buffer, first_value in state:
                    buffer.copy_(first_value)
                converted = convert_pt2e(prepared)
            self._last = changes, open_model(converted)
        return self._last[1]

    def _fresh_quantizer(self) -> Any:
        """XNNPACK's spends seconds tracing its batch-norm patterns, even where none can match."""
        quantizer = copy.deepcopy(self._quantizer)
        has_batch_norm = any(op.family == "batch_norm" for op in self.original.graph.ops)
        if backends_of(quantizer) == {"xnnpack"} and not has_batch_norm:
            patterns = getattr(quantizer, "SUPPORTED_PATTERNS", ())
            quantizer.SUPPORTED_PATTERNS = [
                pattern for pattern in patterns if "_bn" not in pattern.name
            ]
        return quantizer

    def _observer_throughout(self, culprits: Sequence[BlamedTensor]) -> PlanChange | None:
        """It is free and takes one line, so it is tried once a third of the loss asks for it."""
        losses: dict[Any, float] = defaultdict(float)
        for entry in culprits:
            name = None
            if entry.kind == "activation" and entry.cause_kind == "clipping":
                name = "minmax"
            elif entry.kind == "activation" and entry.cause_kind in ("outliers", "range", "bits"):
                name = "histogram"
            losses[name] += _loss(entry)
        for name, why in (("minmax", "clipping"), ("histogram", "wide ranges")):
            change = PlanChange(module="", action="observer", observer=name, why=why)
            is_new = "observer" in self._allowed and change.bare not in self._offered
            if is_new and losses[name] > sum(losses.values()) / 3:
                self._offered.add(change.bare)
                return change
        return None

    def _cures(
        self, culprits: Sequence[BlamedTensor], model: Model, loss: float
    ) -> list[list[PlanChange]]:
        """The next cure of as many culprits as it should take to reach the aim."""
        found: list[list[PlanChange]] = []
        worst = 0.0
        for culprit in culprits:
            if found and (loss < self.aim or _loss(culprit) < worst / _MINOR):
                break
            untried = (
                cure
                for cure in _cures_by_cost(culprit, model)
                if {change.action for change in cure} <= self._allowed
                and any(change.bare not in self._offered for change in cure)
            )
            if _loss(culprit) > 0 and (cure := next(untried, None)):
                found.append(cure)
                worst = worst or _loss(culprit)
                loss = max(loss - _loss(culprit), 0)
        # Weights in float take four times the room, so they wait while anything else is left.
        light = [
            c
            for c in found
            if not any(change.action == "float" and change.op in LAYERS for change in c)
        ]
        self._offered.update(change.bare for cure in light or found for change in cure)
        return light or found


def _cures_by_cost(culprit: BlamedTensor, model: Model) -> Iterator[list[PlanChange]]:
    """The cures that suit the cause, the cheapest first."""
    encoding = model.graph.tensor[culprit.id].encodings[culprit.encoding_index]
    writers, readers = _ops_around(culprit.ids, encoding, model)
    kind = culprit.cause_kind or "unknown"
    seen = culprit.histogram
    why = _REASONS.get(kind, kind)

    def change(op: _Address, action: str, **settings: Any) -> PlanChange:
        return PlanChange(**op, action=action, why=why, **settings)

    ops = writers + readers
    if culprit.kind == "activation" and encoding.scheme != "dynamic" and ops:
        if kind == "clipping":
            yield [change(ops[0], "observer", observer="minmax")]
        if kind in ("mask", "range") and seen and seen.unit == "value" and seen.low < seen.high:
            low, high = min(seen.low, 0), max(seen.high, 0)
            if kind == "range":
                side = "output" if writers else "input"
                yield [change(ops[0], "range", **{side: _rounded(low, high)})]
            elif writers and writers[0]["op"] == "add":
                # The mask itself needs the range too, as no kernel adds scales so far apart.
                ends = _rounded(low - high - MASK_MARGIN, high)
                yield [change(writers[0], "range", input=ends, output=ends)]
        if any(op["op"] == "linear" for op in ops):
            yield [change(op, "dynamic" if op["op"] == "linear" else "float") for op in ops]
        if kind != "mask":
            yield [change(op, "int16") for op in ops]
    yield [change(op, "float") for op in ops]


def _ops_around(
    ids: Sequence[str], encoding: Encoding, model: Model
) -> tuple[list[_Address], list[_Address]]:
    """The quantized ops that write these tensors under the encoding, and those that read them.

    A tensor stays quantized for as long as any of them wants it so.
    """
    graph = model.graph
    writers = []
    readers = []
    for id in ids:
        if graph.tensor[id].encodings[0] == encoding and encoding.scheme != "dynamic":
            writers.append(graph.producer(id))
        for op in graph.consumers(id):
            if any((operand.tensor, operand.encoding) == (id, encoding) for operand in op.operands):
                readers.append(op)

    def addresses(ops: Sequence[Op | None]) -> list[_Address]:
        nodes: list[Any] = [model.assembly.handles.get(op.id) for op in ops if op]
        return [node.meta[ADDRESS] for node in nodes if node and node.meta.get(ADDRESS)]

    return addresses(writers), addresses(readers)


def _plan(chosen: Sequence[PlanChange]) -> PlanChanges:
    """The cheapest first. An op keeps only its dearest change of precision, and its last range."""
    kept: dict[object, PlanChange] = {}
    for change in sorted(chosen, key=lambda change: QUANTIZER_ACTIONS.index(change.action)):
        place = change.module, change.op, change.call, change.index
        if change.action in ("dynamic", "float"):
            kept.pop((place, "observer"), None)
            kept.pop((place, "range"), None)
        kept[place, change.action if change.action in ("observer", "range") else "bits"] = change
    recipe = [change for change in _DYNAMIC_LINEARS if change in kept.values()]
    rest = (change for change in kept.values() if change not in recipe)
    return (
        *recipe,
        *merged(sorted(rest, key=lambda change: QUANTIZER_ACTIONS.index(change.action))),
    )


def _loss(culprit: BlamedTensor) -> float:
    return loss_of(culprit.alone) if culprit.alone else 0.0


def _rounded(low: float, high: float) -> tuple[float, float]:
    """A little wider than what was seen, and short enough to read."""
    return float(f"{low * 1.1:.2g}"), float(f"{high * 1.1:.2g}")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Some quantizers print and log a line for each op, which is worth reading only once."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
