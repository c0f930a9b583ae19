"""Every command and function, on each model: `python benchmarks/commands.py [MODEL ...] [-k WORD]`.

A command is timed as a whole process. A function is timed in a process that holds the programs
and has imported ExecuTorch, as a lowering script has. Whatever takes over two seconds runs once.
"""

import argparse
import json
import statistics
import sys
import time
from functools import cached_property
from pathlib import Path

from clock import CLI, FOLDER, measured, prepare

import torchgraphviz as tgv

ENOUGH_SECONDS, MOST_RUNS, CAP_SECONDS = 2, 7, 1200
RUN = "--inputs x.npy"
JOBS = {
    "dump": ("dump model.pt2", lambda m: str(tgv.read(m.program))),
    "check": ("check model.pt2", lambda m: tgv.check(m.program)),
    "draw": ("draw model.pt2 -o case", lambda m: tgv.draw_graph(m.program, "case")),
    "draw, every op": (
        "draw model.pt2 -o case.svg --view full",
        lambda m: tgv.draw_graph(m.program, "case.svg", view="full"),
    ),
    "draw, the page": (
        "draw model.pt2 -o case.html",
        lambda m: tgv.draw_graph(m.program, "case.html"),
    ),
    "draw, a snapshot": (
        "draw model.pt2 -o case.json",
        lambda m: tgv.draw_graph(m.program, "case.json"),
    ),
    "draw, a .pte with names": (
        "draw model.pte -o case --names model.pt2",
        lambda m: tgv.draw_graph("model.pte", "case", names=m.program),
    ),
    "draw, a .pte with an ETDump": (
        "draw model.pte -o case.svg --etdump model.etdump",
        lambda m: tgv.draw_graph(
            "model.pte", "case.svg", measurement=tgv.profile("model.pte", etdump="model.etdump")
        ),
    ),
    "diff": ("diff model.pt2 other.pt2", lambda m: str(tgv.diff(m.program, m.other))),
    "diff, with its files": (
        "diff model.pt2 other.pt2 -o case",
        lambda m: tgv.write_diff(tgv.diff(m.program, m.other), "case"),
    ),
    "verify, no run": (
        "verify model.pte model.pt2 --no-run",
        lambda m: tgv.verify("model.pte", m.program, run=False),
    ),
    "verify": (
        f"verify model.pte model.pt2 {RUN}",
        lambda m: tgv.verify("model.pte", m.program, m.inputs),
    ),
    "run": (f"run model.pt2 {RUN}", None),
    "profile": (f"run model.pte {RUN} --profile", lambda m: tgv.profile("model.pte", m.inputs)),
    "extract": (
        "extract model.pt2 {middle} -o case.pt2",
        lambda m: tgv.extract(m.program, m.middle),
    ),
    "measure": (
        f"measure model.pt2 {RUN} --reference float.pt2",
        lambda m: tgv.measure(m.program, m.inputs, reference=m.float),
    ),
    "blame": (f"blame model.pt2 {RUN}", lambda m: tgv.blame(m.program, m.inputs)),
    "suggest": (None, lambda m: tgv.suggest(m.float, m.quantizer, m.inputs, target_db=30)),
    "locate": (None, lambda m: tgv.locate(m.program, m.lower, m.inputs)),
    "record": ("record -o stages {this} --lower", None),
    "a lowering alone": (None, lambda m: m.lower(m.program).to_executorch()),
}
"""The command line and the function of each job, where it has them."""


def middle_id(program):
    ops = [op for op in tgv.read(program).ops if op.role == "compute"]
    return ops[len(ops) // 2].results[0]


class Subject:
    """What the functions take, from the model's folder, which is the working directory."""

    def __init__(self):
        import numpy as np
        import subjects
        import torch

        self.quantizer = subjects.quantizer(Path.cwd().name)
        self.lower, self._load = subjects.models.lower_to_xnnpack, torch.export.load
        self.inputs = (torch.from_numpy(np.load("x.npy")),)
        self.program = self._load("model.pt2")

    @cached_property
    def other(self):
        return self._load("other.pt2")

    @cached_property
    def float(self):
        return self._load("float.pt2")

    @cached_property
    def middle(self):
        return middle_id("model.pt2")


def repeated(run):
    """The median of the seconds that `run` gives."""
    seconds = []
    while sum(seconds) < ENOUGH_SECONDS and len(seconds) < MOST_RUNS:
        seconds.append(run())
    return statistics.median(seconds)


def time_functions(names):
    subject = Subject()
    for name in names:
        function = JOBS[name][1]
        # What the function names of the subject is loaded before the clock starts.
        for attribute in function.__code__.co_names:
            getattr(subject, attribute, None)

        def run(function=function):
            started = time.perf_counter()
            function(subject)
            return time.perf_counter() - started

        print("\n" + json.dumps([name, repeated(run)]), flush=True)


def time_command(line, folder):
    words = [w.format(middle=middle_id(folder / "model.pt2"), this=__file__) for w in line.split()]
    peaks = []

    def run():
        seconds, megabytes, _ = measured([*CLI, *words], CAP_SECONDS, folder)
        peaks.append(megabytes)
        return seconds

    return repeated(run), max(peaks)


def columns_of(model, names):
    """For each job: the command's seconds and megabytes, and the function's seconds."""
    folder, functions = FOLDER / model, [name for name in names if JOBS[name][1]]
    printed = measured([sys.executable, __file__, "--functions", *functions], folder=folder)[2]
    in_python = dict(json.loads(line) for line in printed.splitlines() if line.startswith('["'))
    cells = {}
    for name in names:
        cells[name] = ["", "", seconds_text(in_python[name]) if name in in_python else ""]
        if line := JOBS[name][0]:
            seconds, megabytes = time_command(line, folder)
            cells[name][:2] = seconds_text(seconds), f"{megabytes:,.0f}"
        print(model, name, *cells[name], file=sys.stderr)
    return cells


def seconds_text(seconds):
    decimals = 2 if seconds < 1 else 1 if seconds < 10 else 0
    return f"{seconds:.{decimals}f}"


def main(models, words):
    prepare(*models)
    names = [name for name in JOBS if not words or any(word in name for word in words)]
    columns = [columns_of(model, names) for model in models]
    print("| Job |", *(f"{model}: command, s | MB | function, s |" for model in models))
    print("|---|" + "--:|" * 3 * len(models))
    for name in names:
        print(f"| {name} |", *(f"{cell} |" for cells in columns for cell in cells[name]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "smollm2"])
    parser.add_argument("-k", action="append", help="only the jobs with this word")
    parser.add_argument("--functions", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--lower", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.lower:
        JOBS["a lowering alone"][1](Subject())
    elif given.functions is not None:
        time_functions(given.functions)
    else:
        main(given.models, given.k)
