"""The result of matching two graphs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torchgraphviz.compare.steps import Step, has_provenance
from torchgraphviz.ir import Graph, Op


class Link(NamedTuple):
    old: Step
    new: Step

    @property
    def is_split(self) -> bool:
        return len(self.old.ops) > 1 or len(self.new.ops) > 1


@dataclass(frozen=True)
class Side:
    """One graph, and what its tensors and ops are in the other."""

    graph: Graph
    partner: Mapping[str, str]
    """By tensor id, the id in the other graph."""
    link: Mapping[str, Link]
    """By op id."""
    unpaired: Mapping[str, Op]


@dataclass(frozen=True)
class Correspondence:
    old: Side
    new: Side
    links: tuple[Link, ...]
    tensors: tuple[tuple[str, str], ...]
    """Pairs of ids. A weight that was copied into several delegates is in several."""

    @cached_property
    def pairs(self) -> frozenset[tuple[str, str]]:
        return frozenset(self.tensors)

    @cached_property
    def crosses_backend(self) -> bool:
        """Whether just one graph is a backend's own form, with its own layouts and op names."""
        return has_provenance(self.old.graph) != has_provenance(self.new.graph)


def correspondence(
    old: Graph, new: Graph, links: Iterable[Link], tensors: Iterable[tuple[str, str]]
) -> Correspondence:
    links, pairs = tuple(links), tuple(tensors)

    def side(graph: Graph, index: int) -> Side:
        # Going backwards lets a tensor's first pair win.
        partner = {pair[index]: pair[1 - index] for pair in reversed(pairs)}
        link = {op.id: each for each in links for op in each[index].ops}
        ops = (op for op in graph.ops if op.role in ("compute", "layout"))
        return Side(graph, partner, link, {op.id: op for op in ops if op.id not in link})

    return Correspondence(side(old, 0), side(new, 1), links, pairs)
