"""What a call leaves behind in the caller's process."""

import gc

import committed
import pytest

import torchgraphviz as tgv


def graph_count():
    return sum(type(each) is tgv.Graph for each in gc.get_objects())


@pytest.mark.parametrize("extension", ["svg", "xlsx", "html", "md", "json"])
def test_a_graph_is_freed_with_its_report(extension):
    """A graph holds the weights, so it must not wait in a cycle for the collector."""
    gc.disable()
    try:
        before = graph_count()
        report = tgv.draw_graph(committed.ARCHIVES["pt2e_per_channel_ep"], f"graph.{extension}")
        assert graph_count() > before
        del report
        assert graph_count() == before
    finally:
        gc.enable()
