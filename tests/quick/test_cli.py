"""The command line, as a shell sees it."""

import os
import signal
from pathlib import Path

import committed
import pytest
import saved
from click.testing import CliRunner
from openpyxl import load_workbook

import torchgraphviz as tgv
from torchgraphviz.cli import COMMANDS, main

SNAPSHOT = committed.SMALL_SNAPSHOT
ARCHIVE = committed.ARCHIVES["pt2e_per_channel_ep"]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "record"])
def test_every_command_that_reads_a_model_takes_sizes(name):
    text = run(name, "--help").stdout
    assert "--set" in text and "--shape" in text
    assert name in run("-h").stdout


def test_dump_with_cost_and_focus():
    path = ARCHIVE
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


def test_an_archive_and_its_snapshot_give_the_same_workbook():
    def cells(program):
        book = load_workbook(tgv.draw_graph(program, "book.xlsx").files["xlsx"])
        return {sheet.title: list(sheet.values) for sheet in book if sheet.title != "Summary"}

    assert run("draw", ARCHIVE, "-o", "base.json").exit_code == 0
    assert cells(ARCHIVE) == cells("base.json")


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


def test_a_full_standard_error_keeps_the_status():
    with open("/dev/full", "w") as full:
        assert saved.command_line("dump", "missing.pt2", stderr=full).returncode == 2
        assert saved.command_line("dump", "--no-such-option", stderr=full).returncode == 2
        assert saved.command_line("dump", SNAPSHOT, stdout=full).returncode == 2


def test_termination_while_writing_leaves_no_part_file():
    Path("graph.json").write_text("earlier")
    prelude = (
        "import signal, sys\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename' and '.part' in str(args[0])"
        " and signal.raise_signal(signal.SIGTERM))"
    )
    done = saved.command_line("draw", SNAPSHOT, "-o", "graph.json", prelude=prelude)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, "")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [
        ("graph.json", "earlier")
    ]
