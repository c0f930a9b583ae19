"""What holds for every picture, however much of it is closed."""

from collections import Counter

import committed
import pytest
from drawings import assert_every_form_is_sound, drawn

import torchgraphviz as tgv
from torchgraphviz.view.whole import whole_picture

NEWEST = committed.BY_VERSION[3]
FILES = sorted((committed.FOLDER / "pte").glob("*.pte"))


@pytest.mark.parametrize("name", NEWEST)
def test_every_layer_is_on_a_card_and_no_two_cards_point_at_each_other(name):
    assert_every_form_is_sound(tgv.read(committed.snapshot(name, 3)), seed=name)


@pytest.mark.parametrize("name", NEWEST)
def test_the_full_view_has_every_op_once(name):
    graph = tgv.read(committed.snapshot(name, 3))
    cards = whole_picture(graph, [], None, is_raw=False).cards
    ids = Counter(id for card in cards for id in card.ids if id in graph.op)
    assert ids == Counter(op.id for op in graph.ops if op.is_shown)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("view", ["auto", "full"])
def test_there_is_one_phrase_for_what_no_delegate_took(path, view):
    assert "no delegate" not in " ".join(drawn(path, view=view).text)


@pytest.mark.parametrize("view", ["auto", "full"])
def test_a_size_that_varies_shows_as_that(view):
    text = drawn(committed.FOLDER / "pte/dynamic_batch.pte", view=view).text
    assert sum("float32 up to [" in line for line in text) >= 2
