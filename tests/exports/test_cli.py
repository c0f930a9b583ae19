"""The command line, as a shell sees it."""

import os
import signal
import sys
from pathlib import Path

import pytest
import recipes
import saved
import torch
from click.testing import CliRunner
from openpyxl import load_workbook

import torchgraphviz as tgv
from torchgraphviz.cli import COMMANDS, main

SNAPSHOT = Path(__file__).parents[1] / "files" / "snapshot_v1.json"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_sizes(name):
    text = run(name, "--help").stdout
    assert "--set" in text and "--shape" in text
    assert name in run("-h").stdout


def test_dump_is_the_listing_and_loads_nothing_heavy():
    heavy = {"torch", "sympy", "openpyxl", "graphviz"}
    prelude = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    done = saved.command_line("dump", saved.archive("pt2e_per_channel_ep"), prelude=prelude)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{tgv.read(recipes.built('pt2e_per_channel_ep'))}\nset()\n"


def test_dump_with_cost_and_focus():
    path = saved.archive("pt2e_per_channel_ep")
    assert run("dump", path, "--cost").stdout.splitlines()[-1].split()[:2] == ["total", "1,024"]
    text = run("dump", path, "--cost", "--focus", "fc").stdout
    assert "conv" not in text
    assert text.splitlines()[-1].split() == ["total", "160", "float32", "20;", "int8", "80"]


@pytest.mark.parametrize("option", ["--set=batch=5", "--shape=x=5,2", "--shape=x=[5, 2]"])
def test_sizes(option):
    text = run("dump", SNAPSHOT, option).stdout
    assert "[5, 2]" in text and "[batch" not in text and "batch = 5" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "batch"], "such as batch=4"),
        (["--set", "batch=-1"], "such as batch=4"),
        (["--shape", "x=a,b"], "such as x="),
        (["--set", "batch=3", "--set", "batch=4"], "as 3 and as 4"),
        (["--set", "batch=3", "--shape", "x=4,2"], "but batch=3"),
        (["--set", "batch=99"], "2…64"),
        (["--focus", "matmull"], "Did you mean matmul"),
        (["-f", "svg,jpeg"], "Unknown format 'jpeg'"),
    ],
)
def test_bad_options_get_one_line_and_no_files(options, message):
    result = run("draw", SNAPSHOT, *options)
    assert (result.exit_code, result.stdout, os.listdir()) == (2, "", [])
    assert result.stderr.count("\n") == 1 and message in result.stderr


def test_a_file_in_place_of_a_command():
    result = run(SNAPSHOT)
    assert result.exit_code == 2 and "torchgraphviz draw" in result.stderr


def test_draw_prints_findings_and_files():
    result = run("draw", SNAPSHOT, "-o", "out/a", "-f", "xlsx,dot", "-f", "json")
    assert result.exit_code == 0 and sorted(os.listdir("out")) == ["a.dot", "a.json", "a.xlsx"]
    assert "error: invalid-scale" in result.stdout and "a.xlsx" in result.stdout
    assert "\x1b" not in result.output
    assert "invalid-scale" not in run("draw", SNAPSHOT, "--ignore", "invalid-scale").stdout


def test_program_file_and_snapshot_give_the_same_workbook():
    def cells(program):
        book = load_workbook(tgv.draw_graph(program, "book.xlsx").files["xlsx"])
        return {sheet.title: list(sheet.values) for sheet in book if sheet.title != "Summary"}

    program = recipes.built("pt2e_per_channel_ep")
    assert run("draw", saved.archive(program), "-o", "base.json").exit_code == 0
    assert cells(program) == cells("model.pt2") == cells("base.json")


@pytest.mark.parametrize(("command", "status"), [("dump", 0), ("check", 1)])
def test_a_closed_pipe_keeps_the_status(command, status):
    reading, writing = os.pipe()
    os.close(reading)
    done = saved.command_line(command, SNAPSHOT, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (status, "")


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp437"])
def test_output_that_is_not_utf8(encoding):
    done = saved.command_line("dump", SNAPSHOT, env={"PYTHONIOENCODING": encoding}, encoding=None)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"batch = 2" in done.stdout


def test_ctrl_c():
    on_opening = f"event == 'open' and str(args[0]).endswith('{SNAPSHOT.name}')"
    prelude = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda event, args: {on_opening} and signal.raise_signal(signal.SIGINT))"
    )
    done = saved.command_line("dump", SNAPSHOT, prelude=prelude)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "error: Interrupted.\n")


def test_memory_does_not_follow_the_weights():
    weights = {f"w{i}": torch.full((1 << 23,), float(i)) for i in range(8)}  # 256 MB
    model = recipes.Fn(lambda m, x: sum(w[0] * x for w in m.buffers()), **weights)
    path = saved.archive(torch.export.export(model, (torch.ones(1),)))
    # A child's peak starts from its parent's, so a small process stands between.
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, '-m', 'torchgraphviz', *sys.argv[1:]], check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit()"
    )
    done = saved.command_line("draw", path, prelude=launcher)
    path.unlink()
    peak = int(done.stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    assert peak < 200 << 20
