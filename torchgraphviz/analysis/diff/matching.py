"""Pairs the ops of two graphs.

Pairs spread from the inputs and outputs along the edges, and a looser label is tried only when
no stricter one makes progress. Node names and ids play no part.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from torchgraphviz.analysis.diff import labels
from torchgraphviz.analysis.diff.labels import Label, slots, traits_of
from torchgraphviz.ir.graph import Graph, Output
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.tensor import Tensor

_Item = TypeVar("_Item")


class _Step(NamedTuple):
    label: Label
    reach: int | None
    """How many unpaired ops may lie between a pair and the next. None looks at the whole graph."""


_STEPS = (
    _Step(labels.identical, 0),
    _Step(labels.same_scales, None),
    _Step(labels.same_line, 0),
    _Step(labels.same_call, 0),
    _Step(labels.renumbered, 0),
    _Step(labels.same_module_and_shape, 0),
    _Step(labels.same_call, 3),
    _Step(labels.renumbered, 1),
    _Step(labels.same_weight, None),
    _Step(labels.same_module_and_shape, 3),
    _Step(labels.same_module, 0),
    _Step(labels.computes_in_module, 3),
    _Step(labels.same_line, None),
    _Step(labels.computes_in_module, None),
    _Step(labels.same_family, 0),
    _Step(labels.computes_alike, 2),
)


class Side:
    """One graph, and which of its ops and tensors have a partner in the other."""

    def __init__(self, graph: Graph, names_methods: bool) -> None:
        self.graph, self._names_methods = graph, names_methods
        self.unpaired = {op.id: op for op in graph.ops if op.role in ("compute", "layout")}
        self.traits = {id: traits_of(op, graph) for id, op in self.unpaired.items()}
        self.partner: dict[str, str] = {}
        """By tensor id."""
        self.parameter_names = {t.name for t in graph.tensors if t.role == "parameter"}

    def method(self, scope: str) -> str:
        return scope.partition("/")[0] if self._names_methods else ""

    def inputs(self) -> list[Tensor]:
        return [t for t in self.graph.tensors if t.role == "input" and t.id not in self.partner]

    def outputs(self) -> dict[tuple[str, int], Output]:
        """By method and position."""
        by_method = _grouped(
            (self.method(out.scope), out) for out in self.graph.outputs if out.role == "output"
        )
        return {(str(m), i): out for m, outs in by_method.items() for i, out in enumerate(outs)}

    def after(self, ids: Iterable[str]) -> list[Op]:
        return [op for id in ids for op in self.graph.consumers(id) if op.id in self.unpaired]

    def before(self, ids: Iterable[str]) -> list[Op]:
        producers = (self.unpaired.get(id.partition(".")[0]) for id in ids)
        return [op for op in producers if op]

    def rings(self, id: str, is_forward: bool, reach: int) -> Iterator[list[Op]]:
        """The unpaired ops next to a tensor, then those next to these, and so on."""
        ids = [id]
        seen: set[str] = set()
        for _ in range(reach + 1):
            found = {op.id: op for op in (self.after(ids) if is_forward else self.before(ids))}
            if not (ring := [op for op in found.values() if op.id not in seen]):
                return
            yield ring
            seen.update(found)
            if is_forward:
                ids = [result for op in ring for result in op.results]
            else:
                ids = [operand.tensor for op in ring for operand in op.operands]


class Matching:
    def __init__(self, old: Graph, new: Graph) -> None:
        methods = [sum(scope.kind == "method" for scope in graph.scopes) for graph in (old, new)]
        self.old, self.new = (Side(graph, max(methods) > 1) for graph in (old, new))
        self.ops: list[tuple[Op, Op]] = []
        self.tensors: dict[tuple[str, str], None] = {}
        """Pairs of ids. A weight that was copied into several delegates is in several."""
        self._frontier: list[tuple[str, str, bool]] = []
        self._pair_ports()
        self._spread()
        # What is still ambiguous has identical twins, which only their order tells apart.
        for twins in self._alike(labels.same_line):
            for first, second in zip(*twins, strict=False):
                self._pair_ops(first, second)
        self._spread()
        self._pair_weights()

    def pair_tensors(self, old: str, new: str) -> None:
        self.tensors[old, new] = None
        self.old.partner.setdefault(old, new)
        self.new.partner.setdefault(new, old)

    def _pair_ports(self) -> None:
        for by_name in (True, False):
            old, new = (
                _grouped(((side.method(t.scope), by_name and t.name), t) for t in side.inputs())
                for side in (self.old, self.new)
            )
            for key, inputs in old.items():
                for first, second in zip(inputs, new.get(key, ()), strict=False):
                    self.pair_tensors(first.id, second.id)
                    self._frontier.append((first.id, second.id, True))
        outputs = self.new.outputs()
        for key, output in self.old.outputs().items():
            if output.operand and key in outputs and (other := outputs[key].operand):
                self._frontier.append((output.operand.tensor, other.tensor, False))

    def _pair_ops(self, old: Op, new: Op) -> None:
        if old.id not in self.old.unpaired or new.id not in self.new.unpaired:
            return
        del self.old.unpaired[old.id], self.new.unpaired[new.id]
        self.ops.append((old, new))
        for first, second in zip(old.results, new.results, strict=False):
            self.pair_tensors(first, second)
            self._frontier.append((first, second, True))
        for before, other in zip(slots(old), slots(new), strict=False):
            self._frontier.append((before.tensor, other.tensor, False))

    def _spread(self) -> None:
        """Each step keeps its own place in the frontier, and so sees every entry once."""
        places, level = [0] * len(_STEPS), 0
        while level < len(_STEPS) and self.old.unpaired and self.new.unpaired:
            label, reach = _STEPS[level]
            paired = len(self.ops)
            if reach is None and not places[level]:
                places[level] = 1
                self._pair_unique(self._alike(label))
            while reach is not None and places[level] < len(self._frontier):
                self._pair_unique(self._nearby(*self._frontier[places[level]], label, reach))
                places[level] += 1
                if len(self.ops) > paired:
                    break
            level = 0 if len(self.ops) > paired else level + 1

    def _pair_unique(self, groups: Iterable[tuple[list[Op], list[Op]]]) -> None:
        for old, new in groups:
            if len(old) == len(new) == 1:
                self._pair_ops(old[0], new[0])

    def _alike(self, label: Label) -> list[tuple[list[Op], list[Op]]]:
        def keyed(side: Side) -> Iterator[tuple[Hashable, Op]]:
            for op in side.unpaired.values():
                if (key := label(side.traits[op.id])) is not None:
                    yield (side.method(op.scope), key), op

        return self._shared(keyed)

    def _nearby(
        self, old_id: str, new_id: str, is_forward: bool, label: Label, reach: int
    ) -> list[tuple[list[Op], list[Op]]]:
        look = Side.after if is_forward else Side.before
        if not (old := look(self.old, [old_id])) or not (new := look(self.new, [new_id])):
            return []
        if len(old) == len(new) == 1 and not reach:  # nearly every case, so worth a short cut
            key = label(self.old.traits[old[0].id])
            return [(old, new)] if key and key == label(self.new.traits[new[0].id]) else []

        def nearest(side: Side) -> Iterator[tuple[Hashable, Op]]:
            seen: set[Hashable] = {None}
            for ring in side.rings(old_id if side is self.old else new_id, is_forward, reach):
                keyed = [(label(side.traits[op.id]), op) for op in ring]
                yield from (each for each in keyed if each[0] not in seen)
                seen.update(key for key, _ in keyed)

        return self._shared(nearest)

    def _shared(
        self, keyed: Callable[[Side], Iterable[tuple[Hashable, _Item]]]
    ) -> list[tuple[list[_Item], list[_Item]]]:
        old, new = _grouped(keyed(self.old)), _grouped(keyed(self.new))
        return [(items, new[key]) for key, items in old.items() if key in new]

    def _pair_weights(self) -> None:
        """By their place in paired ops, and failing that by name."""
        for pair in self.ops:
            old, new = (
                [side.graph.tensor[operand.tensor] for operand in slots(op)]
                for side, op in zip((self.old, self.new), pair, strict=True)
            )
            for first, second in zip(old, new, strict=False):
                if first.is_weight and second.is_weight:
                    self.pair_tensors(first.id, second.id)

        def named(side: Side) -> Iterator[tuple[Hashable, Tensor]]:
            for tensor in side.graph.tensors:
                if is_used_weight(tensor) and tensor.id not in side.partner:
                    yield (side.method(tensor.scope), tensor.name), tensor

        for old, new in self._shared(named):
            for index in range(max(len(old), len(new))):
                self.pair_tensors(old[index % len(old)].id, new[index % len(new)].id)


def is_used_weight(tensor: Tensor) -> bool:
    return tensor.is_stored and not tensor.is_folded and not tensor.is_unused


def _grouped(keyed: Iterable[tuple[Hashable, _Item]]) -> dict[Hashable, list[_Item]]:
    groups = defaultdict(list)
    for key, item in keyed:
        groups[key].append(item)
    return groups
