"""Builds the models, then times torchgraphviz beside the tools it replaces: `make benchmark`.

Every case runs in a process of its own, so that peak memory is its own. Models are kept in
out/benchmark between runs. Give words to run only the cases whose names contain one.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FOLDER = HERE.parent / "out" / "benchmark"
REPEATS = 7
FX_CAP_SECONDS = int(os.environ.get("FX_CAP_SECONDS", "240"))
CLI = [sys.executable, "-m", "torchgraphviz"]


def measured(command, cap=None):
    """Wall seconds, peak megabytes of the process and its children, and what it printed."""
    started, peak = time.perf_counter(), 0
    with open(FOLDER / "printed", "w+") as printed:
        process = psutil.Popen(command, cwd=FOLDER, stdout=printed, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                if cap and time.perf_counter() - started > cap:
                    for member in family:
                        member.send_signal(signal.SIGTERM)
                    return cap, peak / 1e6, ""
                process.wait(0.02)
            except psutil.Error:
                continue
        seconds = time.perf_counter() - started
        if process.returncode not in ((0, 1) if "diff" in command else (0,)):
            sys.exit(f"failed: {' '.join(map(str, command))}")
        printed.seek(0)
        return seconds, peak / 1e6, printed.read()


def whole_process(*command):
    runs = [measured(command) for _ in range(REPEATS)]
    return {"seconds": statistics.median(r[0] for r in runs), "mb": max(r[1] for r in runs)}


def in_process(job, model):
    """A job from jobs.py, timed once its model is in memory."""
    command = [sys.executable, HERE / "jobs.py", job, model, str(REPEATS)]
    return json.loads(measured(command)[2].splitlines()[-1])


def fx_drawer_capped(model):
    """The DOT is written first, so that the cap is all Graphviz's."""
    result = in_process("fx_source", model)
    seconds, megabytes, _ = measured(["dot", "-Tsvg", "fx.dot", "-o", "fx.svg"], FX_CAP_SECONDS)
    return {"seconds": result["seconds"] + seconds, "mb": megabytes}


def draw(model, *flags):
    return whole_process(*CLI, "draw", f"{model}.pt2", "-o", "case", *flags)


CASES = {
    "resnet18 svg": lambda: in_process("svg", "resnet18"),
    "resnet18 svg and xlsx": lambda: in_process("both", "resnet18"),
    "resnet18 FxGraphDrawer": lambda: in_process("fx_drawer", "resnet18"),
    "resnet18 QNN ours": lambda: in_process("qnn_ours", "resnet18_qnn"),
    "resnet18 QNN DrawGraph": lambda: in_process("qnn_theirs", "resnet18_qnn"),
    "llama22 full svg": lambda: in_process("full_svg", "llama22"),
    "llama22 FxGraphDrawer": lambda: fx_drawer_capped("llama22"),
    "llama22 torch.export.load": lambda: in_process("load", "llama22"),
    "import torch": lambda: whole_process(sys.executable, "-c", "import torch"),
    "llama22 file dump": lambda: whole_process(*CLI, "dump", "llama22.pt2"),
    "llama22 snapshot dump": lambda: whole_process(*CLI, "dump", "llama22.json"),
    "llama22 file svg": lambda: draw("llama22", "-f", "svg"),
    "llama22 file svg and xlsx": lambda: draw("llama22"),
    "llama8 file full svg and xlsx": lambda: draw("llama8", "--view", "full"),
    "llama80 file full svg and xlsx": lambda: draw("llama80", "--view", "full"),
    "llama80 file html": lambda: draw("llama80", "-f", "html"),
    "llama80 file diff": lambda: whole_process(*CLI, "diff", "llama80.pt2", "llama80_other.pt2"),
    "large file svg and xlsx": lambda: draw("large"),
    "pickled file svg and xlsx": lambda: draw("pickled"),
    "smollm2 svg and xlsx": lambda: in_process("both", "smollm2"),
}
RATIOS = [
    ("resnet18 svg", "resnet18 FxGraphDrawer"),
    ("resnet18 QNN ours", "resnet18 QNN DrawGraph"),
    ("llama22 full svg", "llama22 FxGraphDrawer"),
    ("llama22 file svg", "import torch"),
    ("llama22 file svg and xlsx", "llama22 torch.export.load"),
    ("llama80 file full svg and xlsx", "llama8 file full svg and xlsx"),
]


def picture_size():
    pictures = list(FOLDER.glob("*.svg"))
    found = pictures and re.search(
        r'width="(\d+)pt" height="(\d+)pt"', pictures[0].read_text("utf-8")
    )
    for picture in pictures:
        picture.unlink()
    return f"{found[1]} × {found[2]}" if found else ""


def main(words):
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, HERE / "jobs.py", "build"], cwd=FOLDER, check=True)
    results = {}
    print("| Case | Seconds | Peak MB | Picture, points |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        if not words or any(word in name for word in words):
            result = results[name] = case()
            print(
                f"| {name} | {result['seconds']:.2f} | {result['mb']:.0f} | {picture_size()} |",
                flush=True,
            )
    print("\n| Ratio | Time |\n|---|--:|")
    for ours, theirs in RATIOS:
        if ours in results and theirs in results:
            ratio = results[ours]["seconds"] / results[theirs]["seconds"]
            print(f"| {ours} / {theirs} | {ratio:.3g} |")


if __name__ == "__main__":
    main(sys.argv[1:])
