"""`verify` and `diff` on torch's OpInfo samples: `python benchmarks/opinfo_sweep.py [FOLDER]`.

It takes about half an hour on two cores. The files stay in FOLDER, so a second sweep is quicker.
The test suite runs a seeded slice of it.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import opinfo
import torch
from haste import hasten

SAMPLES_OF_AN_OP = 2


def sweep_of(folder, index):
    report = partial(print, file=sys.stderr, flush=True)
    return opinfo.sweep([opinfo.op_db[index]], SAMPLES_OF_AN_OP, folder, report)


def main():
    torch.set_num_threads(1)  # The oracle forks, which a pool of threads does not survive.
    hasten()
    logging.disable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2) as pool:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(exist_ok=True)
        counts = sum(pool.map(partial(sweep_of, folder), range(len(opinfo.op_db))), Counter())
    for subject in opinfo.RIGHT:
        said = (f"{n:,} {outcome}" for (each, outcome), n in counts.items() if each == subject)
        print(f"{subject}: {', '.join(said)}")


if __name__ == "__main__":
    main()
