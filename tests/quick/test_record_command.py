"""A script runs under `record` as it does under Python, whatever it does about lowering."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest

RECORD = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages"]
WRITTEN = {"lowering.md", "lowering.xlsx", ".torchgraphviz-checksums"}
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


COUNT_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("waiting", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(1.5)
sys.exit(len(seen))
"""


def started(*arguments):
    """In a process group of its own, heeding the signals that a test runner may ignore."""

    def heed():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    options = {"stdout": subprocess.PIPE, "start_new_session": True, "preexec_fn": heed}
    process = subprocess.Popen([*RECORD, *arguments], **options)
    assert process.stdout.readline() == b"waiting\n"
    time.sleep(0.3)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_the_script_and_the_report_is_still_written(number):
    Path("job.py").write_text("import time; print('waiting', flush=True); time.sleep(60)")
    with started("--json", "job.py") as process:
        process.send_signal(number)
        assert json.loads(process.stdout.read())["exit_status"] == 128 + number
    assert process.returncode == 128 + number
    assert f"stopped by signal {number:d}" in Path("stages/lowering.md").read_text("utf-8")
    assert set(os.listdir("stages")) == WRITTEN


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_script_gets_a_signal_once(send):
    Path("job.py").write_text(COUNT_SIGNALS)
    with started("job.py", str(signal.SIGINT.value)) as process:
        send(process.pid, signal.SIGINT)
    assert process.returncode == 1


def test_ctrl_c_on_windows_is_left_to_the_console(monkeypatch):
    """There the console tells the script too, and passing it on raises ValueError."""
    from torchgraphviz.jobs.record import reporting

    monkeypatch.setattr(
        reporting, "sys", SimpleNamespace(platform="win32", executable=sys.executable)
    )
    passed_on, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with reporting._signals_left_to(SimpleNamespace(send_signal=passed_on.append)):
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
    assert not passed_on


def test_a_second_recording_in_one_folder_is_refused():
    Path("job.py").write_text("import time; print('waiting', flush=True); time.sleep(60)")
    with started("job.py") as first:
        second = run([*RECORD, "job.py"])
        first.terminate()
    assert (second.returncode, second.stdout) == (2, "")
    assert "Another recording is being made" in second.stderr


def contents(folder="stages"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_users_files_stay():
    Path("stages").mkdir()
    for name in ("09-final.svg", "2024-final.json", "20241229-converted.json"):
        Path("stages", name).write_text("mine")
    before = contents()
    refused = run([*RECORD, "job.py"])
    assert refused.returncode == 2 and "There is no script job.py" in refused.stderr
    Path("job.py").touch()
    for _ in range(2):
        assert run([*RECORD, "job.py"]).returncode == 0
        assert contents().keys() == {*before, *WRITTEN}
        assert before.items() <= contents().items()


@pytest.mark.parametrize("name", ["lowering.md", "lowering.xlsx"])
@pytest.mark.parametrize("kind", ["link", "own", "edited"])
def test_a_report_that_is_not_ours_stops_it_before_the_script_runs(name, kind):
    Path("job.py").write_text("print('ran')")
    run([*RECORD, "job.py"])
    report = Path("stages", name)
    if kind == "link":
        report.rename("elsewhere")
        report.symlink_to("../elsewhere")
    else:
        report.write_bytes(report.read_bytes()[:100] + b"my notes" if kind == "edited" else b"mine")
    before = contents()
    refused = run([*RECORD, "job.py"])
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"{name} is not as record wrote it" in refused.stderr
    assert contents() == before


def test_a_workbook_with_the_users_notes_is_kept_until_it_is_moved_away():
    Path("job.py").touch()
    run([*RECORD, "job.py"])
    book = openpyxl.load_workbook("stages/lowering.xlsx")
    book.create_sheet("My review")["A1"] = "notes"
    book.save("stages/lowering.xlsx")
    before = contents()
    refused = run([*RECORD, "job.py"])
    assert refused.returncode == 2 and "lowering.xlsx is not as record wrote it" in refused.stderr
    assert contents() == before
    os.rename("stages/lowering.xlsx", "stages/mine.xlsx")
    assert run([*RECORD, "job.py"]).returncode == 0
    assert contents().keys() == {*WRITTEN, "mine.xlsx"}


def test_a_folder_that_cannot_be_written_is_found_before_the_script_runs():
    Path("stages").write_text("a file")
    Path("job.py").write_text("print('ran')")
    refused = run([*RECORD, "job.py"])
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "Cannot write" in refused.stderr
