"""What holds for every picture, however much of it is folded."""

import random
from collections import Counter
from itertools import islice

import committed
import pytest

import torchgraphviz as tgv
from torchgraphviz.view.choose import coarsest_picture, pictures
from torchgraphviz.view.picture import Mark


def ancestors(graph):
    """By each op's id, the ids of all that it is computed from, by the program's own arguments."""
    found = {}
    for op in graph.ops:
        sources = {id.partition(".")[0] for _, id in op.references()}
        found[op.id] = sources.union(*(found.get(source, ()) for source in sources))
    return found


@pytest.mark.parametrize("name", committed.SNAPSHOTS)
def test_no_op_is_lost_and_no_edge_invented(name):
    graph = tgv.read(committed.snapshot(name))
    shown, before = [op for op in graph.ops if op.is_shown], ancestors(graph)
    choose = random.Random(name)
    marked = choose.sample(shown, min(2, len(shown)))
    marks = [Mark(op.id, "error", f"{op.name} is wrong") for op in marked]
    offered = [
        *islice(pictures(graph), 4),
        *pictures(graph, marks, most_cards=6),
        *pictures(graph, marks, fold_unmarked=True),
        coarsest_picture(graph, marks),
    ]
    assert len(offered[-1].cards) <= 12
    for picture in offered:
        cards = {card.key: card for card in picture.cards}
        drawn = Counter(id for card in picture.cards for id in card.ids if id in graph.op)
        assert drawn == Counter(op.id for op in shown)
        for edge in picture.edges:
            source, target = cards[edge.source], cards[edge.target]
            makers = {id.partition(".")[0] for id in edge.ids}
            assert makers and makers <= set(source.ids)
            # An output has no id, and may be among what a folded card holds.
            if target.ids and not target.is_folded:
                assert makers <= set().union(*(before[id] for id in target.ids))
    for picture in offered[-2:]:
        assert {mark for card in picture.cards for mark in card.marks} == set(marks)
