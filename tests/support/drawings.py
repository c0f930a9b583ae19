"""Reads a picture back from its files, and says what holds for every form of the default one."""

import html
import random
import re
from collections import Counter
from graphlib import TopologicalSorter
from typing import NamedTuple

from evidence import svg_size, svg_text

import torchgraphviz as tgv
from torchgraphviz.view.arrange import arranged
from torchgraphviz.view.overview import Overview
from torchgraphviz.view.picture import Mark

_BAR = re.compile(r'HEIGHT="(\d+)" VALIGN="BOTTOM"(?: BGCOLOR="([^"]*)")?')
_LAYERS = ("linear", "convolution", "transposed_convolution", "embedding")


class Drawn(NamedTuple):
    cards: dict[str, list[str]]
    """The texts of each node, its title first."""
    bars: dict[str, list[tuple[int, str]]]
    """The height in points and the colour of each node's bars."""
    edges: list[tuple[str, str]]
    text: list[str]
    width: float
    height: float

    def sources(self, name):
        return sorted(self.cards[source][0] for source, target in self.edges if target == name)

    def titled(self, title):
        return [name for name, texts in self.cards.items() if texts[0] == title]

    def card(self, title):
        (name,) = self.titled(title)
        return self.cards[name]

    def bars_of(self, title):
        (name,) = self.titled(title)
        return self.bars[name]

    @property
    def titles(self):
        return [texts[0] for texts in self.cards.values()]


def drawn(program, **options):
    return read_back(tgv.draw_graph(program, formats=["dot", "svg"], **options).files)


def drawn_diff(old, new):
    return read_back(tgv.write_diff(tgv.diff(old, new), formats=["dot", "svg"]))


def read_back(files):
    cards, bars, edges = {}, {}, []
    for line in files["dot"].read_text("utf-8").splitlines():
        if node := re.match(r"\s*(n\d+) \[", line):
            pieces = re.findall(r">([^<>]+)<", line.replace("<BR/>", " "))
            texts = (" ".join(html.unescape(text).split()) for text in pieces)
            cards[node[1]] = list(filter(None, texts))
            bars[node[1]] = [(int(height), colour) for height, colour in _BAR.findall(line)]
        elif (edge := re.match(r"\s*(n\d+) -> (n\d+)", line)) and "invis" not in line:
            edges.append((edge[1], edge[2]))
    return Drawn(cards, bars, edges, svg_text(files["svg"]), *svg_size(files["svg"]))


def assert_fits(program, tallest, has_scales=True):
    """It is small enough for a PR, and shows its inputs, its outputs and scales."""
    picture = drawn(program)
    assert picture.width <= 700 and picture.height <= tallest, (picture.width, picture.height)
    assert {"input", "output"} <= {title.partition(" ×")[0] for title in picture.titles}
    assert any(re.search(r"\bs \d", line) for line in picture.text) == has_scales
    return picture


def _ancestors(graph):
    """By each op's id, all that it may depend on: its arguments, and what wrote to them."""
    reads = {op.id: {id.partition(".")[0] for _, id in op.references()} for op in graph.ops}
    found = {}
    for id in TopologicalSorter(reads).static_order():
        found[id] = reads.get(id, set()).union(*(found[source] for source in reads.get(id, ())))
    return found


def assert_every_form_is_sound(graph, seed=0):
    """No layer, port or error is lost, no arrow is invented, and no arrows form a circle."""
    shown = [op for op in graph.ops if op.is_shown]
    marked = random.Random(seed).sample(shown, min(2, len(shown)))
    marks = [Mark(op.id, "error", f"{op.name} is wrong") for op in marked]
    layers = {op.id for op in shown if op.family in _LAYERS}
    layers -= {
        op.id for op in shown if not any(graph.tensor[o.tensor].is_static for o in op.operands)
    }
    ports = {tensor.id for tensor in graph.tensors if tensor.role in ("input", "state")}
    before = _ancestors(graph)
    writes = any(op.spec.writes or op.title.endswith("_") for op in shown)
    overview = Overview(graph, marks)
    for form in (*overview.forms(), overview.coarsest()):
        cards = {card.key: card for card in form.cards}
        homes = Counter(id for card in form.cards for id in card.ids)
        assert len(cards) == len(form.cards) and set(homes.values()) <= {1}
        assert layers | ports <= set(homes)
        for card in form.cards:
            assert not card.bars or [id for bar in card.bars for id in bar.ids] == list(card.ids)
            if any(op.id in card.ids for op in marked):
                assert card.marks[0].tone == "error"
        assert {op.id for op in marked} <= set(homes)
        assert sum(card.title.startswith("output") and card.kind == "port" for card in form.cards)
        # Every arrow goes down, so no two cards point at each other, directly or not.
        assert all(edge.span > 0 for edge in arranged(form.cards, form.links, 650).edges)
        for source, target in form.links:
            if cards[source].ids and cards[target].ids and not writes:
                upstream = set().union(*(before.get(id, ()) for id in cards[target].ids))
                assert not upstream.isdisjoint(cards[source].ids), (source, target)
