"""Pairs the steps of two programs, whether or not they changed.

Pairs spread from the inputs and outputs along the edges, and a looser rule is tried only when no
stricter one makes progress. Ids play no part.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple, TypeVar

from msgspec import Struct

from torchgraphviz.compare.steps import Island, Link, Step, grouped, link_between, steps_of
from torchgraphviz.compare.views import Views, literals
from torchgraphviz.dialects import backend_defining, backend_named
from torchgraphviz.ir import Graph, Op, Operand, Output, Tensor
from torchgraphviz.ir.families import LAYOUT
from torchgraphviz.ir.flow import upstream
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.op import unnumbered
from torchgraphviz.ir.weight_kinds import is_used_weight

_Item = TypeVar("_Item")
_ANYWHERE = None


class _Rule(NamedTuple):
    traits: str
    """The keys of `_traits` that must be equal. The rule passes over a step where one is None."""
    reach: int | None
    """How many unpaired steps may lie between a pair and the next."""


_SAME_LINE = "call kind literals shape code"
_RULES = (
    # Nothing changed here. Only their scales tell apart the layers of a renumbered Sequential.
    _Rule(f"{_SAME_LINE} scales", 0),
    _Rule("family scales", 3),
    _Rule(f"{_SAME_LINE} unscaled", 0),
    # The code was edited, or a layer that was put in has renumbered those after it.
    _Rule("call kind literals shape", 0),
    _Rule("unnumbered kind literals shape", 1),
    # The op has another form or other arguments, or a few ops were put in before it.
    _Rule("call family shape", 3),
    _Rule("call family", 0),
    # All that lies between was rewritten, as when a quantizer folds or decomposes.
    _Rule("call work", 3),
    _Rule(_SAME_LINE, _ANYWHERE),
    _Rule("call work", _ANYWHERE),
    # The modules were renamed.
    _Rule("work", 0),
    _Rule("family shape", 0),
    _Rule("work", 2),
)
_GETTERS = {traits: itemgetter(*traits.split(), "method") for traits in (_SAME_LINE, *dict(_RULES))}


class Side(Struct, frozen=True, dict=True):
    """One graph, and what its tensors and ops are in the other."""

    graph: Graph
    views: Views
    methods: Collection[str]
    """The methods that are compared."""
    partner: Mapping[str, str]
    """Each tensor's id in the other graph, by its id in this one."""
    link: Mapping[str, Link]
    """The link that each op is in, by the op's id."""

    @cached_property
    def ops(self) -> list[Op]:
        shown = (op for op in self.graph.ops if op.role in ("compute", "layout"))
        return [op for op in shown if self.graph.method_of(op) in self.methods]

    @cached_property
    def tensors(self) -> list[Tensor]:
        used = (
            tensor for tensor in self.graph.tensors if not tensor.is_folded and not tensor.is_unused
        )
        return [tensor for tensor in used if self.graph.method_of(tensor) in self.methods]

    @cached_property
    def dtypes(self) -> set[str | None]:
        return {tensor.dtype for tensor in self.graph.tensors}

    @cached_property
    def scales(self) -> set[str | None]:
        """The digest of each encoding's numbers, and None for those that are chosen as it runs."""
        summaries = (encoding.summary for tensor in self.tensors for encoding in tensor.encodings)
        return {summary.digest if summary else None for summary in summaries}

    @cached_property
    def is_fully_described(self) -> bool:
        """Whether the row of each backend that its ops are on says so."""
        names = {backend_of(op, self.graph) for op in self.ops}
        backends = [backend_named(name) for name in names if name]
        backends += [backend_defining(op) for op in self.ops if op.spec.is_kernel]
        return all(backend.is_fully_described for backend in backends)


class Correspondence(Struct, frozen=True):
    old: Side
    new: Side
    links: tuple[Link, ...]
    tensors: Mapping[tuple[str, str], None]
    """Pairs of ids, in order. A weight that was copied into several delegates is in several."""
    islands: tuple[Island, ...] = ()
    """Where one side is a backend's form, its unpaired ops and the other's, by where they lie."""

    @property
    def methods(self) -> list[tuple[str, str]]:
        return list(zip(self.old.methods, self.new.methods, strict=True))

    @property
    def has_backend_form(self) -> bool:
        return self.old.graph.is_backend_form or self.new.graph.is_backend_form

    @property
    def crosses_backend(self) -> bool:
        """Whether one graph is a program, and the other a backend's own form of one."""
        return self.old.graph.is_backend_form != self.new.graph.is_backend_form

    @property
    def is_fully_described(self) -> bool:
        return self.old.is_fully_described and self.new.is_fully_described

    def other(self, side: Side) -> Side:
        return self.new if side is self.old else self.old

    def sources(self, old: Operand, new: Operand) -> tuple[str, str]:
        """The ids of the tensors that two operands are views of."""
        return self.old.views.source(old.tensor), self.new.views.source(new.tensor)

    def outputs(self) -> Iterator[tuple[str, Output | None, Output | None]]:
        """Pairs the outputs by method and position, under names such as `output 0`."""
        for old, new in self.methods:
            prefix = f"{new} " if len(self.new.graph.methods) > 1 else ""
            both = zip_longest(self.old.graph.outputs_of(old), self.new.graph.outputs_of(new))
            yield from ((f"{prefix}output {index}", *pair) for index, pair in enumerate(both))

    def reversed(self) -> "Correspondence":
        methods = {new: old for old, new in self.methods}
        links = map(Link.reversed, self.links)
        tensors = ((b, a) for a, b in self.tensors)
        islands = (Island(island.new, island.old) for island in self.islands)
        return correspondence(self.new.views, self.old.views, methods, links, tensors, islands)


def correspondence(
    old: Views,
    new: Views,
    methods: Mapping[str, str],
    links: Iterable[Link],
    tensors: Iterable[tuple[str, str]],
    islands: Iterable[Island] = (),
) -> Correspondence:
    links = tuple(links)
    pairs = dict.fromkeys(tensors)
    # Going backwards lets a tensor's first pair win.
    new_ids = dict(reversed(pairs))
    old_ids = {b: a for a, b in reversed(pairs)}
    old_links = {op.id: link for link in links for op in link.old.ops}
    new_links = {op.id: link for link in links for op in link.new.ops}
    return Correspondence(
        Side(old.graph, old, list(methods), new_ids, old_links),
        Side(new.graph, new, list(methods.values()), old_ids, new_links),
        links,
        pairs,
        tuple(islands),
    )


def without_constants(island: Island, pairs: Correspondence) -> Island:
    """Lowering makes and folds constants of its own."""

    def varying(ops: Iterable[Op], graph: Graph) -> tuple[Op, ...]:
        return tuple(op for op in ops if not all(graph.tensor[id].is_static for id in op.results))

    return Island(varying(island.old, pairs.old.graph), varying(island.new, pairs.new.graph))


def paired_methods(old: Graph, new: Graph) -> dict[str, str]:
    """The new method for each old one: by name, unless each graph has only one."""
    if len(old.methods) == len(new.methods) == 1:
        return {old.methods[0]: new.methods[0]}
    return {name: name for name in old.methods if name in new.methods}


def paired_inputs_of(old: Sequence[Tensor], new: Sequence[Tensor]) -> list[tuple[str, str]]:
    """Pairs the inputs by name, and the rest by position."""
    named = {tensor.name: tensor.id for tensor in new}
    pairs = {tensor.id: named[tensor.name] for tensor in old if tensor.name in named}
    old_rest = [tensor.id for tensor in old if tensor.id not in pairs]
    new_rest = [tensor.id for tensor in new if tensor.id not in pairs.values()]
    return [*pairs.items(), *zip(old_rest, new_rest, strict=False)]


def _traits(step: Step, graph: Graph) -> dict[str, Hashable]:
    """What a step is known by."""
    op = step.op
    result = graph.tensor[step.results[0]] if step.results else None
    weight = next(
        (t for operand in step.operands if (t := graph.tensor[operand.tensor]).is_stored), None
    )
    summary = weight.encodings[0].summary if weight and weight.encodings else None
    scales = summary.digest if summary and summary.count > 1 else None
    sizes = (result.shape or ()) if result else ()
    return {
        "family": step.family,
        "work": step.family if op.role == "compute" else None,
        "call": (op.module, op.modules[-1].call if op.modules else 0),
        "unnumbered": unnumbered(op.module),
        "kind": op.kind if len(step.ops) == 1 else None,
        "literals": repr(literals(op)),
        "shape": tuple(size if isinstance(size, int) else None for size in sizes),
        "code": op.source.code if op.source else "",
        "scales": scales,
        "unscaled": result.encodings if result and not scales else None,
    }


class _Unpaired:
    """The steps of one graph that have no partner yet."""

    def __init__(self, graph: Graph, other: Graph, methods: Iterable[str]) -> None:
        self.graph = graph
        self._numbers = {method: number for number, method in enumerate(methods)}
        self.steps = {
            step: _traits(step, graph) | {"method": self._numbers[method]}
            for step in steps_of(graph, other)
            if (method := graph.method_of(step.op)) in self._numbers
        }
        self._makers = {id: [step] for step in self.steps for id in step.results}
        self._readers = grouped(
            (operand.tensor, step) for step in self.steps for operand in step.operands
        )
        self.partnered: set[str] = set()

    def weights_by_name(self) -> Iterator[tuple[Hashable, str]]:
        for tensor in filter(is_used_weight, self.graph.tensors):
            number = self._numbers.get(self.graph.method_of(tensor))
            if tensor.id not in self.partnered and number is not None:
                yield (number, tensor.name), tensor.id

    def labelled(self, steps: Iterable[Step], traits: str) -> list[tuple[Hashable, Step]]:
        labels = ((_GETTERS[traits](self.steps[step]), step) for step in steps)
        return [(label, step) for label, step in labels if None not in label]

    def next_to(self, ids: Iterable[str], is_forward: bool) -> list[Step]:
        adjacent = self._readers if is_forward else self._makers
        steps = (step for id in ids for step in adjacent.get(id, ()) if step in self.steps)
        return list(dict.fromkeys(steps))

    def nearest(
        self, ring: list[Step], is_forward: bool, rule: _Rule
    ) -> list[tuple[Hashable, Step]]:
        """For each label, the steps that have it in the first ring around a tensor where any do."""
        nearest = self.labelled(ring, rule.traits)
        for _ in range(rule.reach or 0):
            if is_forward:
                ring = self.next_to((id for step in ring for id in step.results), True)
            else:
                ring = self.next_to(
                    (operand.tensor for step in ring for operand in step.operands), False
                )
            known = {label for label, _ in nearest}
            nearest += [
                labelled
                for labelled in self.labelled(ring, rule.traits)
                if labelled[0] not in known
            ]
        return nearest

    def unpaired_source(self, operand: Operand) -> Tensor | None:
        """The tensor behind an operand and its unpaired views, unless that has a partner."""
        for earlier in upstream(operand, self.graph, LAYOUT):
            tensor = self.graph.tensor[earlier.tensor]
            if tensor.id in self.partnered or not self.next_to([tensor.id], is_forward=False):
                return None
            if tensor.encodings:
                break
        return tensor


class Pairing:
    """`inputs` pairs the ids of the inputs, where their names and positions are not to decide."""

    def __init__(
        self, old: Graph, new: Graph, methods: Mapping[str, str], inputs: Mapping[str, str] = {}
    ) -> None:
        self._old = _Unpaired(old, new, methods)
        self._new = _Unpaired(new, old, methods.values())
        self._methods = methods
        self.links: list[Link] = []
        self.tensors: dict[tuple[str, str], None] = {}
        self._frontier: list[tuple[str, str, bool]] = []
        self._outputs: list[tuple[Operand, Operand]] = []
        for first, second in methods.items():
            for pair in inputs.items() or paired_inputs_of(
                old.inputs_of(first), new.inputs_of(second)
            ):
                self._pair(*pair)
            outputs = zip(old.outputs_of(first), new.outputs_of(second), strict=False)
            self._outputs += [(a.operand, b.operand) for a, b in outputs if a.operand and b.operand]
        self._frontier += [(*pair, True) for pair in self.tensors]
        self._frontier += [(a.tensor, b.tensor, False) for a, b in self._outputs]
        self._spread()
        # What is still ambiguous has identical twins, which only their order tells apart.
        for twins in self._alike(_SAME_LINE):
            for steps in zip(*twins, strict=False):
                self._link(*steps)
        self._spread()
        self._pair_weights()

    def pair_by_reader(self) -> None:
        """Where other ops took an op's place, their encoded result is still read as before."""
        for first, second in [*(p for link in self.links for p in link.operands), *self._outputs]:
            old, new = self._old.unpaired_source(first), self._new.unpaired_source(second)
            if old and new and (old.encodings or new.encodings):
                self._pair(old.id, new.id)

    def result(self) -> Correspondence:
        old, new = (Views(side.graph, is_transparent=False) for side in (self._old, self._new))
        return correspondence(old, new, self._methods, self.links, self.tensors)

    def _pair(self, old: str, new: str) -> None:
        self.tensors[old, new] = None
        self._old.partnered.add(old)
        self._new.partnered.add(new)

    def _link(self, old: Step, new: Step) -> None:
        if old not in self._old.steps or new not in self._new.steps:
            return
        del self._old.steps[old], self._new.steps[new]
        link = link_between(old, new)
        self.links.append(link)
        for pair in paired_results(link, self._old.graph, self._new.graph):
            self._pair(*pair)
            self._frontier.append((*pair, True))
        self._frontier += [(a.tensor, b.tensor, False) for a, b in link.operands]

    def _spread(self) -> None:
        """Each rule keeps its own place in the frontier, and so sees every entry once."""
        places = [0] * len(_RULES)
        level = 0
        while level < len(_RULES) and self._old.steps and self._new.steps:
            rule = _RULES[level]
            linked = len(self.links)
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
        """Pairs the weights by their place in paired steps, and failing that by name."""
        for link in self.links:
            for old, new in link.operands:
                both = self._old.graph.tensor[old.tensor], self._new.graph.tensor[new.tensor]
                # Quantizing stores the slice of a weight that the float program cuts each time.
                is_cut = (
                    any(tensor.is_stored and tensor.encodings for tensor in both)
                    and both[0].shape == both[1].shape
                )
                if all(tensor.is_weight or (is_cut and tensor.is_static) for tensor in both):
                    self._pair(old.tensor, new.tensor)
        named = (side.weights_by_name() for side in (self._old, self._new))
        for old_ids, new_ids in _shared(*named):
            for index in range(max(len(old_ids), len(new_ids))):
                self._pair(old_ids[index % len(old_ids)], new_ids[index % len(new_ids)])


def paired_results(link: Link, old: Graph, new: Graph) -> list[tuple[str, str]]:
    """Lowering drops the pieces whose results nothing reads."""
    results = [link.old.results, link.new.results]
    if len(results[0]) != len(results[1]) and link.is_split:
        for index, graph in enumerate((old, new)):
            results[index] = tuple(
                i for i in results[index] if graph.consumers(i) or i in graph.returned
            )
    return list(zip(*results, strict=False))


def _shared(
    old: Iterable[tuple[Hashable, _Item]], new: Iterable[tuple[Hashable, _Item]]
) -> list[tuple[list[_Item], list[_Item]]]:
    others = grouped(new)
    return [(items, others[key]) for key, items in grouped(old).items() if key in others]
