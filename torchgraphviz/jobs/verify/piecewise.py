"""Holds one call of a file against its program, piece by piece.

One value that rounds the other way moves all that follow, so the outputs of a deep quantized model
say little. Here the program carries on from the runtime's own value at each traced place:

    file      x ── piece ── a ── piece ── b
                            ↓             ↓         compared, and then taken over
    program   x ── piece ── a ── piece ── b

A place agrees at a fixed SQNR. Below that, the program runs once more, with the roundings inside
its pieces nudged as far as the backend rightly may. If that moves the place as far, the run cannot
tell. Otherwise the place departs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import Tensor

from torchgraphviz.compare.ledger import Ledger
from torchgraphviz.ir import Encoding, Graph, Op, Ref, is_real
from torchgraphviz.ir.families import PRODUCTS, RANKS
from torchgraphviz.ir.flow import writes_in_place
from torchgraphviz.ir.text import shape_text
from torchgraphviz.jobs.verify.traced import TracedPlace, inexact_tensors, piece_before, places_in
from torchgraphviz.readers.pte.etdump import Trace
from torchgraphviz.run.engine.editing import EditableModel, Rounded
from torchgraphviz.run.engine.execution import Attributes, Changes, Replacement
from torchgraphviz.run.engine.grids import Grid, as_tensor, grid_of
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.reference import FloatWeights
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.scoring.closeness import Closeness, Ranking, closeness_of
from torchgraphviz.run.scoring.tallies import widen

COARSE_DB = 30.0
"""What a quantized or half precision piece needs.

Healthy ones have 36 dB or more, known faults 17.
"""
FLOAT_DB = 60.0
"""What a float32 piece needs. Healthy ones have 100 dB or more."""
_MARGIN_DB = 6.0
"""One trial of another rounding is only a sample of how far it can move a value."""
_LEAST_LEEWAY = 0.05
"""It is in steps, and allows for the fixed-point arithmetic of a backend that we know."""
_TINY = 1e-4
_TIE_DB = 10.0
"""The largest of many errors is about three times their mean."""


class Observation(Struct):
    """A place or an output in one call."""

    id: str
    """The program's tensor."""
    shipped_id: str
    needed_db: float
    closeness: Closeness | None
    misfit: str = ""
    """How the two differ, where they have no values to compare."""
    output: str = ""
    outcome: Literal["agrees", "too noisy", "departs"] = "agrees"
    """Too noisy is too far to agree, but no farther than the roundings inside its piece explain."""
    wanted: Tensor | None = None
    """The program's value, kept only until the outcome is known."""
    grid: Grid | None = None
    score_with_biases: float | None = None
    """Where it agrees only once the program has the file's rounded biases."""

    @property
    def is_integer(self) -> bool:
        return self.closeness is not None and self.closeness.agreement is not None

    @property
    def score(self) -> float:
        return self.closeness.score if self.closeness else -math.inf


class Piecewise:
    """State carries over from call to call, until `reset`."""

    def __init__(self, model: Model, ledger: Ledger, shipped_method: str) -> None:
        self._model, self._views = model, ledger.pairs.old.views
        self._shipped = ledger.pairs.new.graph
        self._shipped_outputs = self._shipped.outputs_of(shipped_method)
        self._is_described = ledger.pairs.new.is_fully_described
        nodes = model.flat.nodes
        self._places = [p for p in places_in(ledger, shipped_method) if p.tensor.id in nodes]
        self.starts = {place.tensor.id for place in self._places}
        self.shipped_starts = {place.shipped.id for place in self._places}
        self._inexact = {
            is_traced: inexact_tensors(ledger, self._places if is_traced else ())
            for is_traced in (True, False)
        }
        self._biases = {
            id: replacement for id, replacement in _rounded_biases(ledger) if id in nodes
        }
        self.ran: set[str] = set()
        """The ids of what the program has computed so far, which leaves out untaken branches."""
        self.reset()

    def reset(self) -> None:
        self._state = self._model.fresh_state()

    def start_at_inputs(self) -> None:
        """Without a trace nothing is taken over, so what an output shows may stem from any op."""
        self.starts.clear()
        self.shipped_starts.clear()

    def compare(
        self, inputs: Inputs, outputs: Sequence[Any], trace: Trace | None
    ) -> list[Observation]:
        """`outputs` and `trace` are the runtime's. Places come first, in the program's order."""
        before = self._model.copy_of(self._state)
        observations = self._observe(inputs, self._state, outputs, trace, {})
        if self._biases and any(seen.outcome == "departs" for seen in observations):
            # A backend rounds each bias, and so now and then a result the other way.
            again = self._observe(inputs, self._model.copy_of(before), outputs, trace, self._biases)
            closer = {(seen.id, seen.output): seen for seen in again if seen.outcome == "agrees"}
            for seen in observations:
                if seen.outcome == "departs" and (other := closer.get((seen.id, seen.output))):
                    seen.outcome = "agrees"
                    seen.wanted = None
                    seen.score_with_biases = other.score
        if any(seen.wanted is not None for seen in observations):
            self._allow_for_rounding(observations, inputs, before, trace)
        return observations

    def _observe(
        self,
        inputs: Inputs,
        state: Attributes,
        outputs: Sequence[Any],
        trace: Trace | None,
        changes: Mapping[str, Replacement],
    ) -> list[Observation]:
        seen: dict[str, Observation] = {}

        def observe(
            place: TracedPlace, wanted: Tensor, given: Tensor, ranking: Ranking | None
        ) -> None:
            needed = self._needed_db(place.tensor.id, place.shipped.id, is_traced=True)
            grid = _grid(place.encoding, wanted)
            seen[place.tensor.id] = _observed(
                place.tensor.id, place.shipped.id, needed, wanted, given, grid, ranking
            )

        expected = self._run(inputs, state, trace, observe, changes)
        return [*seen.values(), *self._compare_outputs(expected, outputs, bool(seen))]

    def _needed_db(self, id: str, shipped_id: str, is_traced: bool) -> float:
        in_program, in_file = self._inexact[is_traced]
        return COARSE_DB if id in in_program or shipped_id in in_file else FLOAT_DB

    def _run(
        self,
        inputs: Inputs,
        state: Attributes,
        trace: Trace | None,
        observe: Callable[[TracedPlace, Tensor, Tensor, Ranking | None], None],
        changes: Mapping[str, Replacement],
    ) -> list[Any]:
        replacements = dict(changes)
        for place in self._places:
            if trace is None:
                break
            op = self._model.graph.op[place.tensor.op_id]
            scores = next(iter(op.arguments.values()), None) if op.kind in RANKS else None
            reads = (place.tensor.id, scores.id) if isinstance(scores, Ref) else (place.tensor.id,)
            compute: Callable[..., Any] = partial(self._take_over, place, op, trace, observe)
            jitter = changes.get(place.tensor.id)
            if jitter and not place.tensor.encodings:
                # The next piece may cancel nearly all of it, and leave only its last bits.
                compute = partial(_then, compute, jitter.compute)
            replacements[place.tensor.id] = Replacement(reads, compute)
        run = self._model.start(
            inputs, state=state, changes=Changes(self._model.schedule, replacements)
        )
        outputs = run.finish()
        self.ran.update(id.partition(".")[0] for id in run.seconds)
        return outputs

    def _take_over(
        self,
        place: TracedPlace,
        op: Op,
        trace: Trace,
        observe: Callable[..., None],
        own: Any,
        *scores: Any,
    ) -> Any:
        array = trace.result(place.instruction, place.position)
        if array is None or not isinstance(own, Tensor) or not own.numel():
            return own
        given = as_tensor(array)
        wanted = own
        if own.is_floating_point() and not given.is_floating_point():
            if (grid := _grid(place.encoding, given)) is None:
                return own
            given = grid.real(grid.split(given.float()))
        order = None if place.order is None else torch.from_numpy(place.order.copy()).long()
        if order is not None:
            wanted = own.flatten()[order]
        if given.numel() != wanted.numel():
            observe(place, wanted, given, None)
            return own
        taken = given = given.reshape(wanted.shape)
        if order is not None:
            taken = own.flatten().index_put((order,), given.to(own.dtype)).reshape(own.shape)
            # A part of the tensor has no channels to tell apart.
            is_whole = len(order) == own.numel()
            wanted, given = (own, taken) if is_whole else (wanted[:, None], given[:, None])
        # Random numbers and unset memory are right whatever they are.
        is_arbitrary = self._model.flat.nodes[place.tensor.id] in self._model.schedule.drawing
        if not is_arbitrary and "empty" not in op.kind:
            needed = self._needed_db(place.tensor.id, place.shipped.id, is_traced=True)
            ranking = _ranking(op, scores[0], needed) if scores and order is None else None
            observe(place, wanted, given, ranking)
        # Writing in place keeps state and views in step. Any other result may be the caller's.
        return (own if writes_in_place(op) else torch.empty_like(own)).copy_(taken)

    def _compare_outputs(
        self, expected: Sequence[Any], outputs: Sequence[Any], is_traced: bool
    ) -> list[Observation]:
        # Older files return their state too, before the outputs.
        outputs = outputs[max(len(outputs) - len(expected), 0) :]
        observations = []
        for index, (output, wanted, given) in enumerate(
            zip(self._model.outputs, expected, outputs, strict=False)
        ):
            if wanted is None or isinstance(wanted, str):
                continue
            in_file = self._shipped_outputs[index] if index < len(self._shipped_outputs) else None
            shipped_id = in_file.operand.tensor if in_file and in_file.operand else ""
            wanted, given = (torch.as_tensor(math.nan if x is None else x) for x in (wanted, given))
            encoding = self._views.read_as(output.operand) if output.operand else None
            grid = _grid(encoding, wanted) if wanted.shape == given.shape else None
            # Either side may return its stored integers, and leave dequantizing to its caller.
            wanted, given = (
                grid.real(grid.split(x.float())).reshape(x.shape)
                if grid and not x.is_floating_point()
                else x
                for x in (wanted, given)
            )
            id = output.operand.tensor if output.operand else ""
            needed = self._needed_db(id, shipped_id, is_traced)
            if wanted.numel() or wanted.shape != given.shape:
                observations.append(_observed(id, shipped_id, needed, wanted, given, grid, None))
                observations[-1].output = output.name
        return observations

    def _allow_for_rounding(
        self,
        observations: list[Observation],
        inputs: Inputs,
        state: Attributes,
        trace: Trace | None,
    ) -> None:
        def settle(observation: Observation, unrounded: Tensor) -> None:
            wanted, observation.wanted = observation.wanted, None
            if wanted is not None and wanted.shape == unrounded.shape:
                # An output has been rounded already, and that last rounding is no inner one.
                grid = observation.grid if observation.output else None
                noise = closeness_of(unrounded.to(wanted.dtype), wanted, grid)
                is_as_far = (
                    math.isfinite(observation.score)
                    and observation.score >= noise.score - _MARGIN_DB
                )
                # Where values cancel, an SQNR is one rounding error over another.
                error = observation.closeness.largest_error if observation.closeness else math.inf
                is_tiny = (
                    observation.needed_db == FLOAT_DB and error <= 4 * noise.largest_error < _TINY
                )
                if is_as_far or is_tiny:
                    observation.outcome = "too noisy"

        at_places = {
            observation.id: observation for observation in observations if not observation.output
        }

        def observe(place: TracedPlace, unrounded: Tensor, *_: object) -> None:
            if place.tensor.id in at_places:
                settle(at_places[place.tensor.id], unrounded)

        outputs = self._run(inputs, state, trace, observe, self._other_rounding(set(at_places)))
        named = {out.name: value for out, value in zip(self._model.outputs, outputs, strict=True)}
        for observation in observations:
            if isinstance(value := named.get(observation.output), Tensor):
                settle(observation, value)

    def _other_rounding(self, starts: set[str]) -> dict[str, Replacement]:
        """Another right way to round inside each piece, with each float off by its last bit."""
        model, graph = self._model, self._model.graph
        generator = torch.Generator().manual_seed(0)
        jitter = partial(_jittered, generator)
        changes = {
            id: Replacement((id,), jitter)
            for op in graph.ops
            if op.role == "compute" and not writes_in_place(op)
            for id in op.results
            if id in model.flat.nodes and is_real(graph.tensor[id].dtype)
        }
        rounded = {tensor.id for tensor in graph.tensors if tensor.encodings}
        editable = EditableModel(model, FloatWeights(model, None, None))
        for rounding in (
            rounding for decision in editable.decisions for rounding in decision.roundings
        ):
            source = graph.tensor[self._views.source(rounding.tensor)]
            is_exact = source.id in starts or source.role == "input"
            if source.is_static or (is_exact and rounding.written.is_static):
                continue  # Both sides round equal values alike.
            if rounding.written.is_static and self._is_described:
                steps = _leeway(source.id, rounding.written, graph, rounded)
                changes |= editable.replacements(rounding, partial(_nudged, generator, steps))
            else:
                # The backend may choose other scales, or approximate, and so round quite otherwise.
                changes |= editable.replacements(rounding, lambda rounded: rounded.values)
        return changes


def _rounded_biases(ledger: Ledger) -> Iterator[tuple[str, Replacement]]:
    """The file's values for each float bias that reading found rounded there."""
    program, shipped = ledger.pairs.old.graph, ledger.pairs.new.graph
    for entry in ledger.entries:
        if entry.subject == "value" and entry.state == "equal":
            old, new = program.tensor[entry.old_id], shipped.tensor[entry.new_id]
            if is_real(old.dtype) and new.dtype == "int32" and new.encodings:
                values = torch.tensor(new.load()).double() * torch.tensor(new.encodings[0].scales)
                yield old.id, Replacement((old.id,), partial(_in_place_of, values))


def _in_place_of(values: Tensor, own: Tensor) -> Tensor:
    return values.to(own.dtype).reshape(own.shape)


def _leeway(id: str, encoding: Encoding, graph: Graph, rounded: set[str]) -> float:
    """How many steps the value may be off.

    A backend rounds a layer's bias to input scale × weight scale.
    """
    steps = _LEAST_LEEWAY
    for op in piece_before(id, graph, rounded):
        summaries = [operand.encoding.summary for operand in op.factors if operand.encoding]
        scales = [summary.scale_max for summary in summaries if summary]
        if (
            op.family in PRODUCTS
            and len(scales) == 2
            and encoding.summary
            and encoding.summary.scale_min
        ):
            steps = max(steps, scales[0] * scales[1] / encoding.summary.scale_min)
    return min(steps, 0.5)


def _nudged(generator: torch.Generator, steps: float, rounded: Rounded) -> Tensor:
    if (grid := rounded.written) is None:
        return rounded.values
    values = grid.split(rounded.values)
    noise = (2 * torch.rand(values.shape, generator=generator) - 1) * steps * grid.scale
    return grid.nearest((values + noise).reshape(grid.shape))


def _observed(
    id: str,
    shipped_id: str,
    needed_db: float,
    wanted: Tensor,
    given: Tensor,
    grid: Grid | None,
    ranking: Ranking | None,
) -> Observation:
    if wanted.shape != given.shape:
        file_shape, program_shape = shape_text(given.shape), shape_text(wanted.shape)
        misfit = f"the runtime gives {file_shape}, and the program {program_shape}"
        return Observation(id, shipped_id, needed_db, None, misfit, outcome="departs")
    closeness = closeness_of(wanted, given, grid, ranking)
    observation = Observation(id, shipped_id, needed_db, closeness, grid=grid)
    if closeness.score < (needed_db if closeness.agreement is None else math.inf):
        observation.outcome, observation.wanted = "departs", wanted.clone()
    return observation


def _grid(encoding: Encoding | None, values: Tensor) -> Grid | None:
    """Only one scale for the whole tensor holds in any layout."""
    has_one_scale = encoding and encoding.scheme == "per-tensor" and not encoding.is_off
    return grid_of(encoding, values) if encoding and has_one_scale else None


def _ranking(op: Op, scores: Any, needed_db: float) -> Ranking | None:
    if not isinstance(scores, Tensor) or not scores.ndim:
        return None
    axis = op.arguments.get("dim", None if op.kind in ("argmax", "argmin") else -1)
    if not isinstance(axis, int):
        scores = scores.flatten()
        axis = 0
    size = float(widen(scores).nan_to_num(0, 0, 0).abs().median())
    return Ranking(scores, axis, size * 10 ** ((_TIE_DB - needed_db) / 20))


def _jittered(generator: torch.Generator, values: Any) -> Any:
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.itemsize < 2:
        return values
    signs = torch.randint(-1, 2, values.shape, generator=generator, dtype=torch.int8)
    return torch.empty_like(values).copy_(
        widen(values) * (1 + signs * torch.finfo(values.dtype).eps)
    )


def _then(first: Callable[..., Any], second: Callable[[Any], Any], *values: Any) -> Any:
    return second(first(*values))
