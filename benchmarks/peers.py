"""Drawing beside the tools that it replaces, and of unusual files: `python benchmarks/peers.py`.

Every case runs in a process of its own, so that peak memory is its own. Give words to run only the
cases whose names contain one.
"""

import json
import os
import re
import subprocess
import sys

from clock import CLI, FOLDER, HERE, REPEATS, measured, prepare, whole_process

FX_CAP_SECONDS = int(os.environ.get("FX_CAP_SECONDS", "240"))


def in_process(job, model):
    """A job from jobs.py, timed once its model is in memory."""
    command = [sys.executable, HERE / "jobs.py", job, model, str(REPEATS)]
    return json.loads(measured(command)[2].splitlines()[-1])


def fx_drawer_capped(model):
    """The DOT is written first, so that the cap is all Graphviz's."""
    result = in_process("fx_source", model)
    seconds, megabytes, _ = measured(["dot", "-Tsvg", "fx.dot", "-o", "fx.svg"], FX_CAP_SECONDS)
    return {"seconds": result["seconds"] + seconds, "mb": megabytes}


CASES = {
    "resnet18 QNN ours": lambda: in_process("qnn_ours", "resnet18_qnn"),
    "resnet18 QNN DrawGraph": lambda: in_process("qnn_theirs", "resnet18_qnn"),
    "llama22 full svg": lambda: in_process("full_svg", "llama22"),
    "llama22 FxGraphDrawer": lambda: fx_drawer_capped("llama22"),
    "llama22 torch.export.load": lambda: in_process("load", "llama22"),
    "import torch": lambda: whole_process(sys.executable, "-c", "import torch"),
    "large file": lambda: whole_process(*CLI, "draw", "large.pt2", "-o", "case"),
    "pickled file": lambda: whole_process(*CLI, "draw", "pickled.pt2", "-o", "case"),
}


def picture_size():
    pictures = list(FOLDER.glob("*.svg"))
    found = pictures and re.search(
        r'width="(\d+)pt" height="(\d+)pt"', pictures[0].read_text("utf-8")
    )
    for picture in pictures:
        picture.unlink()
    return f"{found[1]} × {found[2]}" if found else ""


def main(words):
    prepare()
    subprocess.run([sys.executable, HERE / "jobs.py", "build"], cwd=FOLDER, check=True)
    print("| Case | Seconds | Peak MB | Picture, points |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        if not words or any(word in name for word in words):
            result = case()
            figures = f"{result['seconds']:.2f} | {result['mb']:.0f} | {picture_size()}"
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
