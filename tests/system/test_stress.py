"""Hard conditions: interruption, a full disk, threads, odd locales and very large graphs."""

import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import recipes as r
import torch
from evidence import sheets, svg_size, svg_text

import torchgraphviz as tgv

DRAW = [sys.executable, "-m", "torchgraphviz", "draw"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("modèle à part") / "modèle 1.pt2"
    program = r.convert_export(r.xnn_quantizer(is_per_channel=True), lambda: r.linear(4, 2000))
    torch.export.save(program, path)
    return path


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_layout_leaves_no_child_and_no_partial_file(archive, stop):
    Path("bin").mkdir()
    Path("bin/dot").write_text(f"#!/bin/sh\necho $$ > '{Path.cwd()}/bin/pid'\nexec sleep 600\n")
    Path("bin/dot").chmod(0o755)
    Path("graph.svg").write_text("earlier")
    environment = {
        **os.environ,
        "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}",
    }
    process = subprocess.Popen(
        [*DRAW, archive, "-f", "svg"],
        env=environment,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not (Path("bin/pid").exists() and Path("bin/pid").read_text()):
        time.sleep(0.05)
    child = psutil.Process(int(Path("bin/pid").read_text()))
    process.send_signal(stop)
    assert process.wait(60) == 128 + stop
    child.wait(60)
    assert sorted(path.name for path in Path().iterdir()) == ["bin", "graph.svg"]
    assert Path("graph.svg").read_text() == "earlier"


@pytest.mark.parametrize("name", ["graph.xlsx", "graph.json"])
def test_a_full_disk_is_one_clear_line_and_keeps_the_earlier_file(archive, name):
    Path(name).write_text("earlier")
    done = subprocess.run(
        [*DRAW, archive, "-o", name],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert f"Cannot write {name}" in line
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "earlier")]


def test_every_format_in_an_ascii_locale_without_dot(archive):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PATH": ""}
    formats = ["svg", "png", "pdf", "dot", "xlsx", "html", "md", "json"]
    command = [*DRAW, archive, "-o", "déjà vu/é", "-f", ",".join(formats)]
    done = subprocess.run(command, env=os.environ | ascii_only, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert {path.name for path in Path("déjà vu").iterdir()} == {f"é.{name}" for name in formats}
    assert any("s × (q − zp)" in line for line in svg_text("déjà vu/é.svg"))


def test_threads_drawing_at_once_to_one_path(archive):
    program = torch.export.load(archive)
    alone = tgv.draw_graph(program, "alone")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tgv.draw_graph, [program, archive] * 2))
    assert sheets("graph.xlsx") == sheets(alone.files["xlsx"])
    assert svg_text("graph.svg") == svg_text(alone.files["svg"])
    assert len(list(Path().iterdir())) == 4


def test_50000_nodes():
    graph = torch.fx.Graph()
    values = [graph.placeholder("x")]
    for index in range(50_000):
        earlier = values[-1 - index * index % 11 % len(values)]
        values.append(
            graph.call_function((torch.add, torch.mul)[index % 97 % 2], (values[-1], earlier))
        )
    graph.output(values[-1])
    module = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
    module._graph = graph  # compiling this much Python would take longer than drawing it
    report = tgv.draw_graph(module, "graph.svg")
    assert len(report.graph.ops) == 50_000
    assert max(svg_size("graph.svg")) <= 8000
