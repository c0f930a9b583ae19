"""What the benchmarks share: their folder, and how a process is timed."""

import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FOLDER = HERE.parent / "out" / "benchmark"
REPEATS = 7
CLI = [sys.executable, "-m", "torchgraphviz"]
os.environ["QNN_SDK_ROOT"] = ""


def prepare(*names):
    """Builds those of these models that are missing, each in a process that then frees it."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    # pip compiles a package as it installs it, but not an editable one.
    compileall.compile_dir(HERE.parent / "torchgraphviz", quiet=1)
    for name in names:
        if not (FOLDER / name).exists():
            command = [sys.executable, HERE / "subjects.py", name]
            subprocess.run(command, check=True, stdout=sys.stderr)


@contextlib.contextmanager
def memory_of(process, with_children=True):
    """The list gets the megabytes of the process and its children, fifty times a second."""
    sizes, done = [], threading.Event()

    def note():
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)] if with_children else [process]
            # A child that is just starting shows the very memory of its parent.
            sizes.append(sum({member.memory_info().rss for member in family}) / 1e6)

    def watch():
        while not done.wait(0.02):
            note()

    note()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def measured(command, cap=None, folder=FOLDER):
    """Wall seconds, peak megabytes of the process and its children, and what it printed."""
    started, pipe = time.perf_counter(), subprocess.PIPE
    with (
        subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True) as process,
        memory_of(psutil.Process(process.pid)) as sizes,
    ):
        try:
            printed, errors = process.communicate(timeout=cap)
        except subprocess.TimeoutExpired:
            process.terminate()
            return cap, max(sizes), ""
        seconds = time.perf_counter() - started
    # The status of these three also says what they found.
    verdicts = {"check": 1, "diff": 1, "--no-run": 2}
    if process.returncode not in (0, *(verdicts.get(word) for word in command)):
        sys.exit(f"{errors}failed: {' '.join(map(str, command))}")
    return seconds, max(sizes), printed


def whole_process(*command):
    runs = [measured(command) for _ in range(REPEATS)]
    return {"seconds": statistics.median(r[0] for r in runs), "mb": max(r[1] for r in runs)}


def medians_in_turns(jobs, rounds):
    """Seconds by the job's name. They take turns, so that a slow moment slows all alike."""
    seconds = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in seconds.items()}
