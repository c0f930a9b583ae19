"""The mutation figures for `verify`: `python benchmarks/mutation.py`, in about ten minutes.

With the argument `architectures` it takes transformers' models in place of random ones.
The test suite runs the same trial on a few other seeds.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
sys.path.append(str(Path(__file__).parent.parent / "examples"))

import architectures
import mutants
import torch
from haste import hasten

SEEDS = range(100, 250)
MARKS = ("passed", "inconclusive", "failed", "named", "not named", "missed by diff")


def main():
    torch.set_num_threads(1)  # The oracle forks, which a pool of threads does not survive.
    hasten()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        subjects, kinds = map(mutants.healthy, SEEDS), mutants.KINDS
        if sys.argv[1:] == ["architectures"]:
            subjects = map(mutants.architecture, architectures.ARCHITECTURES)
            kinds = ["op", "argument", "weight", "scale"]
        counts = mutants.trial(subjects, kinds, report=lambda text: print(text, file=sys.stderr))
    print(f"| Change | Run | {' | '.join(MARKS)} |\n|---|---|{'--:|' * len(MARKS)}")
    for kind in ("twin", *kinds):
        for is_run in (True, False):
            cells = " | ".join(str(counts[kind, is_run, mark]) for mark in MARKS)
            print(f"| {kind} | {'yes' if is_run else 'no'} | {cells} |")


if __name__ == "__main__":
    main()
