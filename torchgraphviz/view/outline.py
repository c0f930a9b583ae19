"""Reduces a graph to the units that the default picture can show.

An op with a weight or a scale of its own leads a unit. The float work between two of those is one
unit more. A view joins the unit whose result it rearranges, and side work, such as a mask or a
position table, joins the first unit that reads it. What nothing reads is left out.

Ops join only where all of them feed one result, so the units never form a circle.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

from msgspec.structs import replace

from torchgraphviz.analysis.layers import layer_path
from torchgraphviz.ir import Graph, Op, Operand, Output, Tensor, id_order, is_float
from torchgraphviz.ir.families import ACTIVATIONS, FILLS, NORMS
from torchgraphviz.ir.flow import writes_in_place
from torchgraphviz.ir.weight_kinds import weight_of
from torchgraphviz.view.ordering import depth_first, in_flow_order, unit_readers
from torchgraphviz.view.units import Unit, called_function, module_calls

_VIEWS = ("reshape", "transpose", "slice", "select", "split", "getitem", "expand")
_OPAQUE = ("unknown", "delegate", "control", "carry")


class Outline:
    """`kept` has the ids of the ops that stay although nothing reads them, such as marked ones."""

    def __init__(
        self, graph: Graph, selected: Collection[str] | None = None, kept: Collection[str] = ()
    ) -> None:
        self._graph = graph
        shown = [op for op in graph.ops if op.is_shown]
        self._calls = module_calls(shown, graph)
        self._chosen = {op.id: op for op in shown if selected is None or op.id in selected}
        self._is_part = selected is not None
        weights = ((id, weight_of(op, graph)) for id, op in self._chosen.items())
        self._layers = {id: weight for id, weight in weights if weight}
        self._reads: dict[str, list[str]] = {}
        """The ids of the ops and ports that each op reads, by its id."""
        self._last_writes: dict[str, str] = {}
        """The op that last wrote to each tensor in place, by the tensor's id."""
        self._memories: dict[str, str] = {}
        """The id of the tensor that each view lies in, by the view's id."""
        self._trace_reads()
        self._ends = list(self._leaving())
        wanted = [id for end in self._ends for id in end.reads]
        wanted += [id for id, op in self._chosen.items() if id in kept or self._always_shows(op)]
        # Graph order is not enough, since a branch comes before the ops inside it.
        live = sorted(set(depth_first(wanted, self._reads_of)), key=id_order)
        ordered = depth_first(live, self._reads_of)
        self._ops = [self._chosen[id] for id in ordered if id in self._chosen]

    def every_op(self) -> list[Unit]:
        """The units of a small model: each op that computes from an input has one of its own."""
        return self._units(self._main_ops(with_masks=True), is_merged=False)

    def merged(self) -> list[Unit]:
        return self._units(self._main_ops(with_masks=False), is_merged=True)

    def leaves_out_any(self, ids: Collection[str]) -> bool:
        """Whether an op among these is left out because nothing reads it."""
        return not (self._chosen.keys() & ids) <= {op.id for op in self._ops}

    @property
    def compute_count(self) -> int:
        return sum(op.role != "layout" for op in self._ops)

    def _reads_of(self, id: str) -> list[str]:
        return self._reads.get(id, [])

    def _source(self, operand: Operand) -> str:
        """The id of the op that gives the operand, or the tensor's own if no drawn op does."""
        if operand.mismatch and operand.mismatch in self._chosen:
            return operand.mismatch
        maker = self._graph.tensor[operand.tensor].op_id
        # What was written in place after the tensor was made comes from the op that wrote it.
        writer = self._last_writes.get(self._memory(operand))
        if writer and id_order(writer) > id_order(maker):
            return writer
        return maker if maker in self._chosen else operand.tensor

    def _trace_reads(self) -> None:
        for op in self._chosen.values():
            # The other operands of `type_as` or `view_as` lend no values, nor does `ones_like`'s.
            operands = op.operands[:1] if op.role == "layout" else op.operands
            reads = [] if op.family in FILLS else [self._source(operand) for operand in operands]
            self._reads[op.id] = [id for id in dict.fromkeys(reads) if id != op.id]
            writes = writes_in_place(op)
            is_alias = op.family in _VIEWS or (writes and not op.spec.writes)
            if is_alias and op.operands:
                self._memories |= dict.fromkeys(op.results, self._memory(op.operands[0]))
            if writes:
                targets = [operand for operand in op.operands if operand.name in op.spec.writes]
                for target in targets or op.operands[:1]:
                    self._last_writes[self._memory(target)] = op.id

    def _memory(self, operand: Operand) -> str:
        return self._memories.get(operand.tensor, operand.tensor)

    def _always_shows(self, op: Op) -> bool:
        """Layers and mismatches always show, and so does an op that we cannot see through."""
        if op.id in self._layers or op.role == "mismatch":
            return True
        is_static = bool(op.results) and self._graph.tensor[op.results[0]].is_static
        return op.family in _OPAQUE and not (is_static and op.precision != "unknown")

    def _leaving(self) -> Iterable[Unit]:
        """The outputs, the state that is written, and what ops beyond the drawn part read."""
        graph = self._graph
        outputs = list(graph.outputs)
        updated = {(output.scope, output.name) for output in outputs if output.role == "state"}
        for id in self._last_writes:
            state = graph.tensor[id]
            if state.role != "activation" and (state.scope, state.name) not in updated:
                outputs.append(Output(state.name, "state", state.scope, id, "", Operand("", id)))
        for index, output in enumerate(outputs):
            reads = [self._source(output.operand)] if output.operand else []
            is_computed = any(id in self._chosen for id in reads)
            if is_computed or not (self._is_part or output.role == "state"):
                yield Unit(f"output{index}", output.scope, output=output, reads=reads)
        if self._is_part:
            for op in self._chosen.values():
                for id in op.results:
                    readers = [op for op in graph.consumers(id) if op.id not in self._chosen]
                    if readers:
                        yield Unit(f"to {id}", op.scope, exit=(id, readers), reads=[op.id])

    def _port_tensor(self, id: str) -> Tensor | None:
        """An input, state, or a result of an op beyond the drawn part."""
        tensor = self._graph.tensor.get(id)
        if tensor is None or id in self._chosen:
            return None
        is_port = tensor.role in ("input", "state") or (self._is_part and not tensor.is_static)
        return tensor if is_port else None

    def _main_ops(self, with_masks: bool) -> set[str]:
        """The ops that compute with the model's values, as opposed to its side work."""
        main: set[str] = set()
        varying: set[str] = set()
        for op in self._ops:
            ports = list(filter(None, map(self._port_tensor, self._reads[op.id])))
            if ports or not varying.isdisjoint(self._reads[op.id]):
                varying.add(op.id)
            has_values = any(with_masks or _holds_values(port) for port in ports)
            has_values |= not main.isdisjoint(self._reads[op.id])
            if has_values or self._always_shows(op):
                main.add(op.id)
        # Integers that become a layer's input or an output are values too, such as an image's.
        pending = [id for end in self._ends for id in end.reads]
        # An op that is kept although nothing reads it has no other card to join.
        read = {id for op in self._ops for id in self._reads[op.id]}
        pending += [op.id for op in self._ops if op.id not in read]
        for op in self._ops:
            if op.id in self._layers and op.family not in ("embedding", "gather"):
                pending += filter(varying.__contains__, self._reads[op.id])
        while pending:
            if (id := pending.pop()) in self._chosen and id not in main:
                main.add(id)
                pending += filter(varying.__contains__, self._reads[id])
        return main

    def _units(self, main: set[str], is_merged: bool) -> list[Unit]:
        home = self._ports()
        units = list(home.values())
        through: dict[str, list[Unit]] = {}
        """The ports and units that each side op is computed from, by its id."""
        for op in self._ops:
            sources = self._sources(self._reads[op.id], home, through)
            direct = [home[id] for id in self._reads[op.id] if id in home]
            if op.id not in main:
                through[op.id] = sources
            elif len(direct) == 1 and self._is_view(op) and self._can_hide_in(op, direct[0]):
                home[op.id] = direct[0]
                direct[0].views.append(op)
            else:
                home[op.id] = Unit(op.id, op.scope, self._calls[op.id], [op], sources=sources)
                if weight := self._layers.get(op.id):
                    path = layer_path(self._graph.tensor[weight.tensor], op)
                    home[op.id].weight, home[op.id].weight_path = weight, path
                units.append(home[op.id])
        for end in self._ends:
            units.append(replace(end, sources=self._sources(end.reads, home, through)))
        units = _without(units, self._fuse(units))
        units = in_flow_order(units)
        if is_merged:
            # In this order like blocks merge alike, and so list their sources alike.
            units = _without(units, self._merge(units))
            # Of two twins, the first may now stand before what the second reads.
            units = in_flow_order(depth_first(units, lambda unit: unit.sources))
        self._add_side_work(units, through)
        return units

    def _ports(self) -> dict[str, Unit]:
        graph = self._graph
        if self._is_part:
            ids = [id for op in self._ops for id in self._reads[op.id]]
        else:
            ids = [tensor.id for tensor in graph.tensors if tensor.role in ("input", "state")]
        tensors = {id: self._port_tensor(id) for id in ids}
        return {
            id: Unit(id, tensor.scope, tensor=tensor) for id, tensor in tensors.items() if tensor
        }

    @staticmethod
    def _sources(
        reads: Sequence[str], home: dict[str, Unit], through: dict[str, list[Unit]]
    ) -> list[Unit]:
        found = ([home[id]] if id in home else through.get(id, []) for id in reads)
        return list(dict.fromkeys(unit for units in found for unit in units))

    def _is_view(self, op: Op) -> bool:
        """A cast from one float to another computes, since it rounds."""
        if op.role != "layout" or op.family == "carry" or not (op.operands and op.results):
            return False
        given, made = (self._graph.tensor[id] for id in (op.operands[0].tensor, op.results[0]))
        is_rounding = op.family == "cast" and is_float(given.dtype) and is_float(made.dtype)
        return not is_rounding or given.dtype == made.dtype

    def _can_hide_in(self, view: Op, unit: Unit) -> bool:
        """A branch that only rearranges would otherwise leave the picture."""
        return self._framed_scope(view.scope) == self._framed_scope(unit.scope)

    def _framed_scope(self, name: str) -> str:
        """The method, branch or loop. Delegates and regions do not part a unit."""
        scope = self._graph.scope[name]
        while scope.parent and scope.kind in ("delegate", "region"):
            scope = self._graph.scope[scope.parent]
        return scope.name

    def _fuse(self, units: Sequence[Unit]) -> dict[Unit, Unit]:
        """An op takes in the activation, batch norm or bias that runs as one with it."""
        readers = Counter(source for unit in units for source in unit.sources)
        joined: dict[Unit, Unit] = {}
        for unit in units:
            if len(unit.sources) != 1 or not unit.ops or readers[unit.sources[0]] > 1:
                continue
            head = joined.get(unit.sources[0], unit.sources[0])
            op = unit.ops[0]
            if not head.ops or head.ops[0].role != "compute" or head.scales(self._graph):
                continue
            first = head.ops[0]
            is_bias = op.family == "add" and first.family == "matmul" and len(head.ops) == 1
            is_part_of_layer = first.id in self._layers and (is_bias or op.family == "batch_norm")
            is_alike = (first.scope, first.precision) == (op.scope, op.precision)
            if is_alike and (op.family in ACTIVATIONS or is_part_of_layer):
                head.ops.append(op)
                head.inner_views += head.views
                head.views = unit.views
                joined[unit] = head
        return joined

    def _merge(self, units: Sequence[Unit]) -> dict[Unit, Unit]:
        """A unit with no weight or scale joins the one unit that reads it, in the same module."""
        readers = unit_readers(units)
        skips = self._skip_connections(units)
        op_counts = Counter(unit.modules for unit in units if unit.ops)
        op_counts.update(
            unit.modules[:depth] for unit in units for depth in range(len(unit.modules))
        )

        def origin(unit: Unit) -> Hashable:
            # A module of one op, such as an activation, is part of the module around it.
            modules = unit.modules[:-1] if op_counts[unit.modules] == 1 else unit.modules
            return self._framed_scope(unit.scope), modules, called_function(unit.ops[0])

        joined: dict[Unit, Unit] = {}
        origins = {unit: origin(unit) for unit in units if unit.ops}
        for unit in reversed(units):
            homes = {joined.get(reader, reader) for reader in readers[unit]}
            if len(homes) != 1 or unit in skips or not self._can_merge(unit):
                continue
            (home,) = homes
            if self._can_merge(home, as_home=True) and origins[unit] == origins[home]:
                precisions = {unit.ops[0].precision, home.ops[-1].precision} - {"integer"}
                if len(precisions) <= 1:
                    joined[unit] = home
        # Twins side by side, such as the rotations of a query and a key, are one unit too.
        twins: dict[Hashable, Unit] = {}
        for unit in units:
            homes = {joined.get(reader, reader) for reader in readers[unit]}
            is_loose = unit not in joined and len(homes) == 1 and self._can_merge(unit)
            if is_loose and called_function(unit.ops[0]):
                twin = twins.setdefault((origins[unit], *homes), unit)
                if twin is not unit:
                    joined[unit] = twin
        joined = {unit: joined.get(home, home) for unit, home in joined.items()}
        for unit in reversed(units):
            if unit in joined:
                home = joined[unit]
                home.ops[:0], home.inner_views[:0] = unit.ops, unit.views
                home.sources[:0] = unit.sources
        return joined

    def _can_merge(self, unit: Unit, as_home: bool = False) -> bool:
        """A unit with a scale can take others in, and stays itself."""
        if not unit.ops or self._always_shows(op := unit.ops[0]) or op.family in NORMS:
            return False
        return op.precision != "unknown" and (as_home or not unit.has_own_scale(self._graph))

    def _skip_connections(self, units: Sequence[Unit]) -> set[Unit]:
        """The additions of two paths that went through different numbers of layers."""
        depths: dict[Unit, int] = {}
        found = set()
        for unit in units:
            before = {
                depths[source] for source in unit.sources if not source.is_static(self._graph)
            }
            depths[unit] = max(before, default=0) + (1 if unit.is_layer else 0)
            if len(before) > 1 and unit.ops and unit.ops[0].family == "add":
                found.add(unit)
        return found

    def _add_side_work(self, units: Sequence[Unit], side: Collection[str]) -> None:
        unclaimed = set(side)
        for unit in units:
            reads = [
                id
                for op in (*unit.ops, *unit.views, *unit.inner_views)
                for id in self._reads[op.id]
            ]
            unit.side_reads = [self._chosen[id] for id in dict.fromkeys(reads) if id in side]
            pending = [op.id for op in unit.side_reads]
            while pending:
                if (id := pending.pop()) in unclaimed:
                    unclaimed.remove(id)
                    unit.side_work.append(self._chosen[id])
                    pending += self._reads[id]


def _holds_values(port: Tensor) -> bool:
    return port.dtype is None or is_float(port.dtype) or bool(port.encodings)


def _without(units: Sequence[Unit], joined: dict[Unit, Unit]) -> list[Unit]:
    """The units that joined no other, with their edges led to the units that were joined."""
    left = [unit for unit in units if unit not in joined]
    for unit in left:
        sources = dict.fromkeys(joined.get(source, source) for source in unit.sources)
        unit.sources = [source for source in sources if source is not unit]
    return left
