"""A script runs under `record` as it does under Python, whatever it does about lowering."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RECORD = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages"]
SHOW_ALL = """
import os, sys
print(sys.argv, __name__, __file__, __package__, sys.path, sorted(os.environ.items()))
print(input(), "numpy" in sys.modules, getattr(sys, "customized", None))
print("a complaint", file=sys.stderr)
"""


def run(command, **options):
    return subprocess.run(command, input="typed\n", capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("start", "ending", "status"),
    [
        (["tools/job.py"], "", 0),
        (["-m", "tools.job"], "sys.exit(7)", 7),
        (["tools/job.py"], "sys.exit('no good')", 1),
        (["-m", "tools.job"], "1 / 0", 1),
    ],
)
def test_a_script_sees_and_says_what_it_would_without_us(start, ending, status):
    Path("tools").mkdir()
    Path("tools/job.py").write_text(SHOW_ALL + ending)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customized = 'by the site'")
    path = [os.path.abspath("site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    arguments = [*start, "-o", "its own", "--help", "--", "-m", "--json"]
    plain = run([sys.executable, *arguments], env=environment)
    recorded = run([*RECORD, *arguments], env=environment)
    assert "typed False by the site" in plain.stdout
    assert recorded.stdout == plain.stdout
    assert recorded.returncode == plain.returncode == status
    assert recorded.stderr.startswith(plain.stderr + "warning: No stage was seen.")


def test_a_signal_is_the_scripts_to_handle_and_the_report_is_still_written():
    Path("job.py").write_text("import time; print('waiting', flush=True); time.sleep(60)")
    with subprocess.Popen([*RECORD, "--json", "job.py"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"waiting\n"
        process.terminate()
        assert json.loads(process.stdout.read())["exit_status"] == 128 + signal.SIGTERM
    assert process.returncode == 128 + signal.SIGTERM
    assert "stopped by signal 15" in Path("stages/lowering.md").read_text("utf-8")


def test_an_earlier_recording_is_replaced_only_once_there_is_a_script():
    Path("stages").mkdir()
    for name in ("09-final.svg", "lowering.md", "01-notes.json"):
        Path("stages", name).write_text("old")
    refused = run([*RECORD, "job.py"])
    assert refused.returncode == 2 and "There is no script job.py" in refused.stderr
    assert [path.read_text() for path in Path("stages").iterdir()] == ["old"] * 3
    Path("job.py").touch()
    assert run([*RECORD, "job.py"]).returncode == 0
    assert sorted(os.listdir("stages")) == ["01-notes.json", "lowering.md", "lowering.xlsx"]


def test_a_folder_that_cannot_be_written_is_found_before_the_script_runs():
    Path("stages").write_text("a file")
    Path("job.py").write_text("print('ran')")
    refused = run([*RECORD, "job.py"])
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "Cannot write" in refused.stderr
