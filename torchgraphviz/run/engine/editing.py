"""A model whose quantization decisions can be switched off or changed, anew for each run.

editable = EditableModel(model, floats)
first, second = editable.decisions[:2]
changes = editable.changes({first: "off", second: other_encoding})
outputs = model.run(inputs, changes=changes, state=editable.fresh_state())
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import torch
from msgspec import Struct
from torch import Tensor

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Encoding, Ref
from torchgraphviz.quant.chains import Rounding
from torchgraphviz.run.engine.execution import Attributes, Changes, Replacement
from torchgraphviz.run.engine.grids import Grid, as_tensor, fitted_grid, grid_of
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.reference import FloatWeights
from torchgraphviz.run.engine.roundings import (
    Decision,
    carrying_stored_numbers,
    decisions_of,
    roundings,
    switchable,
)
from torchgraphviz.run.scoring.tallies import widen


class Rounded(Struct, dict=True):
    """A tensor at the moment that a run rounds it."""

    rounding: Rounding
    values: Tensor
    """The values before rounding, in float32 or wider."""
    own: Tensor
    """What the program computed: the restored values, or the stored ones if it has no others."""
    parameters: tuple[Tensor, ...]
    is_first: bool
    """One rounding is met once for each DQ that reads it."""

    @cached_property
    def written(self) -> Grid | None:
        return self._grid(self.rounding.written)

    @cached_property
    def read(self) -> Grid | None:
        is_same = self.rounding.read == self.rounding.written
        return self.written if is_same else self._grid(self.rounding.read)

    @cached_property
    def restored(self) -> Tensor:
        """The values after rounding, in the shape of `values`.

        It comes from the real ops, if any.
        """
        rounding = self.rounding
        grid = self.read
        own = self.own.detach()
        if rounding.restored and not rounding.is_simulated:
            return widen(own).reshape(self.values.shape)
        if grid is None:
            return self.values.detach()
        if rounding.stored:
            return grid.real(grid.split(own.to(self.values.dtype))).reshape(grid.shape)
        return grid.nearest(self.values.detach())

    def _grid(self, encoding: Encoding) -> Grid | None:
        if self.rounding.is_simulated and encoding.scheme == "dynamic":
            return fitted_grid(encoding, self.values.detach(), is_symmetric=False)
        return grid_of(encoding, self.values, self.parameters)


Requantize: TypeAlias = Callable[[Rounded], Tensor | None]
"""Gives the values to go on with, or None for those that the program itself would use."""
Edit: TypeAlias = Literal["on", "off"] | Encoding | Requantize


class EditableModel:
    def __init__(self, model: Model, floats: FloatWeights) -> None:
        self.model, self._floats = model, floats
        graph = model.graph
        self.roundings = roundings(model)
        applied = [
            rounding
            for rounding in self.roundings
            if not rounding.written.is_off
            and not (rounding.is_simulated and rounding.written.scheme == "unreadable")
        ]
        usable = [
            rounding
            for rounding in switchable(applied, graph)
            if rounding.source or self.original(rounding) is not None
        ]
        self.decisions = decisions_of(usable, graph)
        switched = {(rounding.tensor, rounding.read) for rounding in usable}
        idle = {(rounding.tensor, rounding.read) for rounding in set(self.roundings) - set(applied)}
        integer_views = carrying_stored_numbers(usable, graph)
        self.not_switched = tuple(
            tensor.id
            for tensor in graph.tensors
            if graph.method_of(tensor) == model.method
            and tensor.id not in integer_views
            and any(
                (tensor.id, encoding) not in switched and (tensor.id, encoding) not in idle
                for encoding in tensor.encodings
            )
        )
        """Ids of the quantized tensors that no edit reaches."""
        self._on = self._frozen_observers() | self._compiled_scales()
        for rounding in self.roundings:
            if rounding.is_simulated:
                self._on |= self.replacements(rounding, lambda _: None)
        self._off = {rounding: self._switched_off(rounding) for rounding in usable}

    def changes(
        self, edits: Mapping[Decision, Edit], default: Literal["on", "off"] = "on"
    ) -> Changes:
        """`default` is for the decisions that `edits` leaves out."""
        replacements = dict(self._on)
        for decision in self.decisions:
            edit = edits.get(decision, default)
            if edit == "on":
                continue
            for rounding in decision.roundings:
                if isinstance(edit, str):
                    replacements |= self._off[rounding]
                else:
                    requantize = partial(_under, edit) if isinstance(edit, Encoding) else edit
                    replacements |= self.replacements(rounding, requantize)
        return Changes(self.model.schedule, replacements)

    def watching(self, watchers: Mapping[Rounding, Callable[[Rounded], None]]) -> Changes:
        """Leaves every decision on, and shows these roundings to their watchers."""
        replacements = dict(self._on)
        for rounding, watcher in watchers.items():
            for id, added in self.replacements(rounding, watcher).items():
                # Several annotations may be on one node, each for another of its readers.
                earlier = None if rounding.is_simulated else replacements.get(id)
                replacements[id] = _both(added, earlier) if earlier else added
        return Changes(self.model.schedule, replacements)

    def fresh_state(self) -> Attributes:
        """Fake quantizers stop learning, so that their scales stay those that were read."""
        state = self.model.fresh_state()
        for id in self._calibrated_fakes():
            if (node := self.model.flat.nodes[id]).op == "call_module":
                for switch in ("observer_enabled", "static_enabled"):
                    getattr(state[str(node.target)], switch, torch.empty(0)).zero_()
        return state

    def original(self, rounding: Rounding) -> Tensor | None:
        """The float values of a weight that is stored quantized."""
        return self._floats.of(self.model.graph.tensor[rounding.tensor])

    def replacements(self, rounding: Rounding, requantize: Requantize) -> dict[str, Replacement]:
        source = [rounding.source] if rounding.source else []

        def compute(is_first: bool, own: Any, *given: Any) -> Any:
            values = given[0] if source else self.original(rounding)
            if not (isinstance(values, Tensor) and values.is_floating_point() and values.numel()):
                return own
            rounded = Rounded(rounding, widen(values), own, given[len(source) :], is_first)
            result = requantize(rounded)
            if result is None and rounding.is_simulated:
                result = rounded.restored
            if result is None:
                return own
            if rounding.restored:
                return result.to(own.dtype).reshape(own.shape)
            # Arithmetic will apply the scale, so it gets steps that are no longer whole.
            grid = rounded.read
            return grid.steps(grid.split(result)).reshape(own.shape) if grid else own

        ids = rounding.restored or rounding.stored or source
        return {
            id: Replacement((id, *source, *rounding.parameters), partial(compute, id == ids[0]))
            for id in ids
        }

    def _switched_off(self, rounding: Rounding) -> dict[str, Replacement]:
        """Where shape and dtype are known beforehand, the real ops need not run."""
        found = self.replacements(rounding, lambda rounded: rounded.values)
        tensors = self.model.graph.tensor
        for id in rounding.restored:
            shape = tensors[id].shape
            dtype = getattr(torch, tensors[id].dtype or "", None)
            if dtype is None or shape is None or shape != tensors[rounding.tensor].shape:
                continue
            if rounding.source:
                found[id] = Replacement((rounding.source,), partial(Tensor.to, dtype=dtype))
            else:
                found[id] = Replacement(
                    (), partial(Tensor.to, self.original(rounding), dtype=dtype)
                )
        return found

    def _calibrated_fakes(self) -> list[str]:
        return [
            id
            for rounding in self.roundings
            if rounding.written.is_static and not rounding.stored
            for id in rounding.restored
        ]

    def _compiled_scales(self) -> dict[str, Replacement]:
        """A dequantize in a delegate gets the scales that its backend compiles."""
        found = {}
        for rounding in self.roundings:
            if rounding.read.unrounded_scales is None or rounding.read.scales is None:
                continue
            give = partial(_shaped_like, as_tensor(rounding.read.scales))
            for op in filter(None, map(self.model.graph.producer, rounding.restored)):
                for scales in (op.arguments.get(place.scale) for place in op.spec.scales):
                    if isinstance(scales, Ref):
                        found[scales.id] = Replacement((scales.id,), give)
        return found

    def _frozen_observers(self) -> dict[str, Replacement]:
        """Once exported, a fake quantizer is an op that takes its observer's switch."""
        ops = (self.model.graph.producer(id) for id in self._calibrated_fakes())
        switches = (op.arguments.get("observer_on") for op in ops if op)
        return {
            s.id: Replacement((s.id,), torch.zeros_like) for s in switches if isinstance(s, Ref)
        }


def _shaped_like(values: Tensor, other: Tensor) -> Tensor:
    return values.reshape(other.shape).to(other.dtype)


def _both(watching: Replacement, other: Replacement) -> Replacement:
    def compute(*values: Any) -> Any:
        watching.compute(*values[: len(watching.reads)])
        return other.compute(*values[len(watching.reads) :])

    return Replacement(watching.reads + other.reads, compute)


def _under(encoding: Encoding, rounded: Rounded) -> Tensor:
    values = rounded.values
    is_dynamic = encoding.scheme == "dynamic"
    grid = (
        fitted_grid(encoding, values, is_symmetric=False)
        if is_dynamic
        else grid_of(encoding, values)
    )
    if grid is None:
        raise OptionError(
            f"The encoding does not fit {rounded.rounding.tensor}, of shape {list(values.shape)}. "
            "Give one with a scale for each of its channels or blocks."
        )
    return grid.nearest(values)
