"""The speed that drawing must keep, as ratios from one run: `python benchmarks/goals.py`.

Each job takes turns with what it is held against. It exits with 1 if a goal is missed.
"""

import json
import subprocess
import sys
from functools import partial

from clock import CLI, FOLDER, measured, medians_in_turns, prepare

ROUNDS = 21
IN_MEMORY = {"ResNet-50": "resnet50", "MiniLM": "minilm"}
PEER, IMPORT = "`FxGraphDrawer`", "`import torch`"
DRAW_DECODER = *CLI, "draw", "llama30/model.pt2", "-o"
COMMANDS = {
    "A 30-layer decoder's `.pt2`, SVG": (0.45, [*DRAW_DECODER, "case.svg"]),
    "A 30-layer decoder's `.pt2`, SVG and workbook": (0.6, [*DRAW_DECODER, "case"]),
    "MiniLM's `.pte`, SVG and workbook": (0.45, [*CLI, "draw", "minilm/model.pte", "-o", "case"]),
}


def time_in_memory(model):
    from jobs import JOBS, model_named

    program = model_named(model)
    jobs = {name: partial(JOBS[name], program) for name in ("svg", "both", "fx_drawer")}
    print(json.dumps(medians_in_turns(jobs, ROUNDS)))


def rows():
    """The job, its seconds, what it is held against, the seconds of that, and the goal."""
    for title, model in IN_MEMORY.items():
        found = subprocess.check_output([sys.executable, __file__, model], cwd=FOLDER)
        seconds = json.loads(found.splitlines()[-1])
        peer = PEER, seconds["fx_drawer"]
        yield f"{title} in memory, SVG", seconds["svg"], *peer, 0.5
        yield f"{title} in memory, SVG and workbook", seconds["both"], *peer, 1.0
    commands = {title: command for title, (_, command) in COMMANDS.items()}
    commands[IMPORT] = [sys.executable, "-c", "import torch"]
    run = partial(subprocess.run, cwd=FOLDER, check=True, capture_output=True)
    seconds = medians_in_turns({k: partial(run, each) for k, each in commands.items()}, ROUNDS)
    for title, (goal, command) in COMMANDS.items():
        megabytes = measured(command)[1]
        yield f"{title} ({megabytes:.0f} MB)", seconds[title], IMPORT, seconds[IMPORT], goal


def main():
    prepare(*IN_MEMORY.values(), "llama30")
    print("| Job | ms | Against | ms | Ratio | Goal |\n|---|--:|---|--:|--:|--:|")
    missed = []
    for job, ours, peer, theirs, goal in rows():
        times = f"{ours * 1e3:.0f} | {peer} | {theirs * 1e3:.0f}"
        print(f"| {job} | {times} | {ours / theirs:.2f} | {goal} |", flush=True)
        if ours / theirs > goal:
            missed.append(job)
    return f"Missed: {'; '.join(missed)}." if missed else None


if __name__ == "__main__":
    sys.exit(time_in_memory(sys.argv[1]) if sys.argv[1:] else main())
