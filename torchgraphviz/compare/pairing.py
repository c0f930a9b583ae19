"""Pairs the steps of two graphs, whether or not they changed.

Pairs spread from the inputs and outputs along the edges, and a looser rule is tried only when no
stricter one makes progress. Ids play no part.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from torchgraphviz.compare.arguments import literals
from torchgraphviz.compare.correspondence import Correspondence, Link, correspondence
from torchgraphviz.compare.steps import Step, grouped, has_provenance, steps_of, unnumbered
from torchgraphviz.ir import Graph, Operand, Output, Tensor, element_count
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.families import LAYERS, LAYOUT
from torchgraphviz.ir.flow import upstream

_Item = TypeVar("_Item")
_ANYWHERE = None


class _Rule(NamedTuple):
    traits: str
    """The keys of `_traits` that must be equal. The rule passes over a step where one is None."""
    reach: int | None
    """How many unpaired steps may lie between a pair and the next."""


_SAME_LINE = "call kind literals shape code"
_RULES = (
    _Rule(f"{_SAME_LINE} encodings", 0),
    _Rule("family scales", _ANYWHERE),
    _Rule("family node", 0),
    _Rule("family handle", 0),
    _Rule(_SAME_LINE, 0),
    _Rule("call kind literals shape", 0),
    _Rule("unnumbered kind literals shape", 0),
    _Rule("call family shape", 0),
    _Rule("call kind literals shape", 3),
    _Rule("unnumbered kind literals shape", 1),
    _Rule("call family weight", _ANYWHERE),
    _Rule("call family shape", 3),
    _Rule("call family", 0),
    _Rule("call work", 3),
    _Rule(_SAME_LINE, _ANYWHERE),
    _Rule("call work", _ANYWHERE),
    _Rule("family node", _ANYWHERE),
    _Rule("work handle", _ANYWHERE),
    _Rule("work", 0),
    _Rule("family shape", 0),
    _Rule("work", 2),
    _Rule("layer", 3),
)
_GETTERS = {rule.traits: itemgetter(*rule.traits.split(), "method") for rule in _RULES}


def match_changes(old: Graph, new: Graph) -> Correspondence:
    """Methods are matched by name, unless each graph has only one."""
    pairing = Pairing(old, new)
    pairing.pair_by_reader()
    return correspondence(old, new, pairing.links, pairing.tensors)


def paired_outputs(old: Graph, new: Graph) -> dict[str, tuple[Output | None, Output | None]]:
    """By method and position, under names such as `output 0`."""
    names_methods = _has_several_methods(old) or _has_several_methods(new)
    first: dict[str, Output] = {}
    second: dict[str, Output] = {}
    for found, graph in ((first, old), (second, new)):
        returned = (
            (out.scope * names_methods, out) for out in graph.outputs if out.role == "output"
        )
        for method, outputs in grouped(returned).items():
            found |= {f"{method} output {i}".strip(): out for i, out in enumerate(outputs)}
    return {name: (first.get(name), second.get(name)) for name in first | second}


def is_used_weight(tensor: Tensor) -> bool:
    return tensor.is_stored and not tensor.is_folded and not tensor.is_unused


def _has_several_methods(graph: Graph) -> bool:
    return sum(scope.kind == "method" for scope in graph.scopes) > 1


def _traits(step: Step, graph: Graph, crosses_backend: bool) -> dict[str, Hashable]:
    """What a step is known by."""
    op, result = step.op, graph.tensor[step.results[0]] if step.results else None
    weight = next((t for o in step.operands if (t := graph.tensor[o.tensor]).is_stored), None)
    sizes = (result.shape or ()) if result else ()
    is_layer = crosses_backend and op.family in LAYERS
    return {
        "family": step.family,
        "work": step.family if op.role == "compute" else None,
        "call": (op.module, op.modules[-1].call if op.modules else 0),
        "unnumbered": unnumbered(op.module),
        "kind": op.kind if len(step.ops) == 1 else None,
        "literals": repr(literals(op)),
        "shape": tuple(size if isinstance(size, int) else None for size in sizes),
        "code": op.source.code if op.source else "",
        "encodings": result.encodings if result else (),
        "weight": weight.name if weight and weight.role == "parameter" else None,
        "scales": _fingerprint(weight, crosses_backend, is_layer),
        # A .pte keeps no node names; its reader makes them up.
        "node": op.name if crosses_backend and not graph.parts else None,
        # Some backends run a linear as a convolution.
        "layer": (element_count(weight.shape), element_count(sizes))
        if is_layer and weight
        else None,
        "handle": op.debug_handle if crosses_backend else None,
    }


def _fingerprint(weight: Tensor | None, crosses_backend: bool, is_layer: bool) -> Hashable:
    """A weight's scales tell it from the others, whatever its module is now called."""
    encoding = weight.encodings[0] if weight and weight.encodings else None
    if not (encoding and encoding.summary):
        return None
    if encoding.summary.count == 1:
        # One scale is weak evidence, but a backend's form of a layer has little else.
        return np.float32(encoding.summary.scale_max) if is_layer else None
    if crosses_backend and encoding.scales is not None:
        # XNNPACK rounds the scales of blocks.
        return len(encoding.scales), encoding.scales[:64].astype(numpy_dtype("bfloat16")).tobytes()
    return encoding.summary.digest


def _unneeded(steps: list[Step], graph: Graph) -> list[Step]:
    """Those from which no path leads to an output."""
    needed = set(graph.returned)
    for op in reversed(graph.ops):
        if not op.results or needed.intersection(op.results):
            needed.update(id for _, id in op.references())
    return [step for step in steps if step.results and needed.isdisjoint(step.results)]


class _Unpaired:
    """The steps of one graph that have no partner yet."""

    def __init__(self, graph: Graph, other: Graph, method: str | None) -> None:
        self.graph, self._method = graph, method
        self._names_methods = _has_several_methods(graph) or _has_several_methods(other)
        # Node names and handles shift when a model changes. They are used only to match a
        # backend's own form of a program, which has little else, with the program.
        crosses_backend = has_provenance(graph) != has_provenance(other)
        self.steps = {
            step: _traits(step, graph, crosses_backend) | {"method": place}
            for step in steps_of(graph, other)
            if (place := self.place(step.op.scope)) is not None
        }
        self._makers = {id: [step] for step in self.steps for id in step.results}
        self._readers = grouped((o.tensor, step) for step in self.steps for o in step.operands)
        self.partnered: set[str] = set()
        # Lowering drops what no output needs, so that must not take the partner of an op it kept.
        unneeded = _unneeded(list(self.steps), graph) if crosses_backend else []
        self.postponed = {step: self.steps.pop(step) for step in unneeded}

    def place(self, scope: str) -> str | None:
        """Equal for methods that correspond, and None for one that is left out."""
        method = self.graph.scope[scope].method
        if self._method is None:
            return method * self._names_methods
        return "" if method == self._method else None

    def tensors(
        self, is_wanted: Callable[[Tensor], bool], by_name: bool
    ) -> Iterator[tuple[Hashable, str]]:
        for tensor in filter(is_wanted, self.graph.tensors):
            if tensor.id not in self.partnered and (place := self.place(tensor.scope)) is not None:
                yield (place, by_name and tensor.name), tensor.id

    def labelled(self, steps: Iterable[Step], traits: str) -> list[tuple[Hashable, Step]]:
        labels = ((_GETTERS[traits](self.steps[step]), step) for step in steps)
        return [(label, step) for label, step in labels if None not in label]

    def next_to(self, ids: Iterable[str], is_forward: bool) -> list[Step]:
        found = self._readers if is_forward else self._makers
        return list({step: None for id in ids for step in found.get(id, ()) if step in self.steps})

    def nearest(
        self, ring: list[Step], is_forward: bool, rule: _Rule
    ) -> list[tuple[Hashable, Step]]:
        """For each label, the steps that have it in the first ring around a tensor where any do."""
        found = self.labelled(ring, rule.traits)
        for _ in range(rule.reach or 0):
            ids = (id for s in ring for id in (s.results if is_forward else _read(s.operands)))
            ring, known = self.next_to(ids, is_forward), {label for label, _ in found}
            found += [each for each in self.labelled(ring, rule.traits) if each[0] not in known]
        return found

    def unpaired_source(self, operand: Operand) -> Tensor | None:
        """The tensor behind an operand and its unpaired views, unless that has a partner."""
        for each in upstream(operand, self.graph, LAYOUT):
            tensor = self.graph.tensor[each.tensor]
            if tensor.id in self.partnered or not self.next_to([tensor.id], is_forward=False):
                return None
            if tensor.encodings:
                break
        return tensor


class Pairing:
    def __init__(
        self,
        old: Graph,
        new: Graph,
        methods: tuple[str, str] | tuple[None, None] = (None, None),
        inputs: Mapping[str, str] | None = None,
    ) -> None:
        self._old, self._new = _Unpaired(old, new, methods[0]), _Unpaired(new, old, methods[1])
        self.links: list[Link] = []
        self.tensors: dict[tuple[str, str], None] = {}
        self._frontier: list[tuple[str, str, bool]] = []
        self._pair_ports(inputs or {})
        self._spread()
        if self._old.postponed or self._new.postponed:
            for side in (self._old, self._new):
                side.steps |= side.postponed
            self._spread()
        # What is still ambiguous has identical twins, which only their order tells apart.
        for twins in self._alike(_SAME_LINE):
            for first, second in zip(*twins, strict=False):
                self._link(first, second)
        self._spread()
        self._pair_weights()

    def _pair(self, old: str, new: str) -> None:
        self.tensors[old, new] = None
        self._old.partnered.add(old)
        self._new.partnered.add(new)

    def _pair_ports(self, inputs: Mapping[str, str]) -> None:
        for pair in inputs.items():
            self._pair(*pair)
        for by_name in (True, False):
            sides = (
                s.tensors(lambda t: t.role == "input", by_name) for s in (self._old, self._new)
            )
            for ids in _shared(*sides):
                for pair in zip(*ids, strict=False):
                    self._pair(*pair)
        self._frontier += [(*pair, True) for pair in self.tensors]
        returned = (
            [(side.place(out.scope), out) for out in side.graph.outputs if out.role == "output"]
            for side in (self._old, self._new)
        )
        for outputs in _shared(*returned):
            for old, new in zip(*outputs, strict=False):
                if old.operand and new.operand:
                    self._frontier.append((old.operand.tensor, new.operand.tensor, False))

    def _link(self, old: Step, new: Step) -> None:
        if old not in self._old.steps or new not in self._new.steps:
            return
        del self._old.steps[old], self._new.steps[new]
        self.links.append(link := Link(old, new))
        for pair in paired_results(link, self._old.graph, self._new.graph):
            self._pair(*pair)
            self._frontier.append((*pair, True))
        self._frontier += [(a.tensor, b.tensor, False) for a, b in paired_operands(link)]

    def _spread(self) -> None:
        """Each rule keeps its own place in the frontier, and so sees every entry once."""
        places, level = [0] * len(_RULES), 0
        while level < len(_RULES) and self._old.steps and self._new.steps:
            rule, linked = _RULES[level], len(self.links)
            if rule.reach is _ANYWHERE and not places[level]:
                places[level] = 1
                self._link_unique(self._alike(rule.traits))
            while rule.reach is not _ANYWHERE and places[level] < len(self._frontier):
                self._link_unique(self._nearby(*self._frontier[places[level]], rule))
                places[level] += 1
                if len(self.links) > linked:
                    break
            level = 0 if len(self.links) > linked else level + 1

    def _link_unique(self, groups: Iterable[tuple[list[Step], list[Step]]]) -> None:
        for old, new in groups:
            if len(old) == len(new) == 1:
                self._link(old[0], new[0])

    def _alike(self, traits: str) -> list[tuple[list[Step], list[Step]]]:
        return _shared(*(side.labelled(side.steps, traits) for side in (self._old, self._new)))

    def _nearby(
        self, old_id: str, new_id: str, is_forward: bool, rule: _Rule
    ) -> list[tuple[list[Step], list[Step]]]:
        old = self._old.next_to([old_id], is_forward)
        if not old or not (new := self._new.next_to([new_id], is_forward)):
            return []
        return _shared(
            self._old.nearest(old, is_forward, rule), self._new.nearest(new, is_forward, rule)
        )

    def _pair_weights(self) -> None:
        """By their place in paired steps, and failing that by name."""
        for link in self.links:
            for old, new in paired_operands(link):
                both = self._old.graph.tensor[old.tensor], self._new.graph.tensor[new.tensor]
                # Quantizing stores the slice of a weight that the float program cuts each time.
                is_cut = (
                    any(t.is_stored and t.encodings for t in both)
                    and both[0].shape == both[1].shape
                )
                if all(t.is_weight or (is_cut and t.is_static) for t in both):
                    self._pair(old.tensor, new.tensor)
        named = (side.tensors(is_used_weight, by_name=True) for side in (self._old, self._new))
        for old_ids, new_ids in _shared(*named):
            for index in range(max(len(old_ids), len(new_ids))):
                self._pair(old_ids[index % len(old_ids)], new_ids[index % len(new_ids)])

    def pair_by_reader(self) -> None:
        """Where other ops took an op's place, their encoded result is still read as before."""
        outputs = paired_outputs(self._old.graph, self._new.graph).values()
        readings = [pair for link in self.links for pair in paired_operands(link)]
        readings += [
            (a.operand, b.operand) for a, b in outputs if a and b and a.operand and b.operand
        ]
        for first, second in readings:
            old, new = self._old.unpaired_source(first), self._new.unpaired_source(second)
            if old and new and (old.encodings or new.encodings):
                self._pair(old.id, new.id)


def paired_operands(link: Link) -> list[tuple[Operand, Operand]]:
    is_ordered = link.old.is_ordered and link.new.is_ordered
    return list(zip(link.old.operands, link.new.operands, strict=False)) if is_ordered else []


def paired_results(link: Link, old: Graph, new: Graph) -> list[tuple[str, str]]:
    """Lowering drops the pieces whose results nothing reads."""
    results = [link.old.results, link.new.results]
    if len(results[0]) != len(results[1]) and link.is_split:
        for index, graph in enumerate((old, new)):
            results[index] = tuple(
                i for i in results[index] if graph.consumers(i) or i in graph.returned
            )
    return list(zip(*results, strict=False))


def _read(operands: Iterable[Operand]) -> list[str]:
    return [operand.tensor for operand in operands]


def _shared(
    old: Iterable[tuple[Hashable, _Item]], new: Iterable[tuple[Hashable, _Item]]
) -> list[tuple[list[_Item], list[_Item]]]:
    others = grouped(new)
    return [(items, others[key]) for key, items in grouped(old).items() if key in others]
