"""Writing over a file changes its contents, and nothing else about it."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import committed
import pytest

import torchgraphviz as tgv
from torchgraphviz.errors import OptionError
from torchgraphviz.write.files import refuse_overwriting, replacing


def draw(path):
    tgv.draw_graph(committed.SMALL_SNAPSHOT, path)
    return Path(path)


@pytest.mark.parametrize("name", ["graph.json", "graph.xlsx"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_stays(name, mode):
    Path(name).touch()
    os.chmod(name, mode)
    assert stat.S_IMODE(draw(name).stat().st_mode) == mode


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_is_written_through(link):
    Path("first.json").write_text("earlier" * 10_000)
    link("first.json", "second.json")
    assert draw("second.json").samefile("first.json")
    assert Path("first.json").read_bytes() == draw("plain.json").read_bytes()
    assert len(os.listdir()) == 3


def test_a_failure_leaves_a_linked_file_whole():
    Path("first").write_text("earlier")
    os.link("first", "second")
    with pytest.raises(KeyboardInterrupt), replacing(Path("second")) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in Path().iterdir()] == ["earlier", "earlier"]


def test_a_pipe_is_written_to():
    os.mkfifo("pipe.json")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(Path("pipe.json").read_bytes)
        assert draw("pipe.json").is_fifo()
    assert received.result() == draw("plain.json").read_bytes()


def test_an_input_is_known_by_any_of_its_names():
    Path("model").touch()
    os.link("model", "hard")
    os.symlink("model", "soft")
    for name in ("model", "./model", "hard", Path("soft")):
        with pytest.raises(OptionError, match="is an input of this job"):
            refuse_overwriting([None, "new", name], [object(), "missing", "model"])
    refuse_overwriting(["new"], ["model"])
