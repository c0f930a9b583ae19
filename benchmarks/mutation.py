"""The mutation figures for `verify`: `python benchmarks/mutation.py`, in about ten minutes.

The test suite runs the same trial on a few other seeds.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import mutants
import torch

SEEDS = range(100, 250)
MARKS = ("passed", "inconclusive", "failed", "named", "not named")


def main():
    torch.set_num_threads(1)  # The oracle forks, which a pool of threads does not survive.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        counts = mutants.trial(SEEDS, report=lambda text: print(text, file=sys.stderr))
    print(f"| Change | Inputs | {' | '.join(MARKS)} |\n|---|---|{'--:|' * len(MARKS)}")
    for kind in ("twin", *mutants.KINDS):
        for has_inputs in (True, False):
            cells = " | ".join(str(counts[kind, has_inputs, mark]) for mark in MARKS)
            print(f"| {kind} | {'yes' if has_inputs else 'no'} | {cells} |")


if __name__ == "__main__":
    main()
