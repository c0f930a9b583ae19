"""The figures in docs/pte.md: `python benchmarks/pte.py [WORD ...]`.

It lowers three pretrained models and a 2 GB one to XNNPACK, which takes 12 GB of memory and
about ten minutes, and keeps them in out/benchmark. Then it checks each and times the command line.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.extend(str(Path(__file__).parent.parent / name) for name in ("examples", "tests/support"))

import models
import numpy as np
import torch
from pte_evidence import compare_xnnpack_scales
from pte_recipes import Net, qd, rounded
from run import CLI, FOLDER, REPEATS, whole_process

import torchgraphviz as tgv

LARGE_LAYERS, LARGE_WIDTH = 32, 8192


def pretrained(load, quantize):
    model, inputs = load()
    return quantize(model, inputs), inputs


def large():
    """int8 weights, which the checks read, in contrast to float ones."""

    def run(m, x):
        for index in range(LARGE_LAYERS):
            given = getattr(m, f"weight{index}"), m.scales, m.zero_points, 0, -127, 127, torch.int8
            x = torch.nn.functional.linear(rounded(x, 0.03), qd.dequantize_per_channel(*given))
        return rounded(x, 0.03)

    first = torch.randint(-127, 128, (LARGE_WIDTH, LARGE_WIDTH), dtype=torch.int8)
    parts = {f"weight{index}": first.roll(index, 0) for index in range(LARGE_LAYERS)}
    parts["scales"] = (1 + torch.rand(LARGE_WIDTH)) * 1e-4
    parts["zero_points"] = torch.zeros(LARGE_WIDTH, dtype=torch.int64)
    inputs = (torch.randn(1, LARGE_WIDTH),)
    return torch.export.export(Net(run, **parts), inputs), inputs


MODELS = {
    "resnet18": lambda: pretrained(models.resnet18, models.quantize_pt2e),
    "distilbert": lambda: pretrained(
        models.distilbert, lambda *given: models.quantize_pt2e(*given, linears_only=True)
    ),
    "smollm2": lambda: pretrained(models.smollm2, models.quantize_8da4w),
    "large": large,
}


def built(name):
    """The path of the .pte. The program and its input lie beside it, unless it is the large one."""
    path = FOLDER / f"{name}_xnnpack.pte"
    if not path.exists():
        program, (x,) = MODELS[name]()
        if name != "large":
            torch.export.save(program, path.with_suffix(".pt2"))
            np.save(path.with_suffix(".npy"), x.numpy())
        with open(draft := path.with_suffix(".draft"), "wb") as file:
            models.lower_to_xnnpack(program).to_executorch().write_to_file(file)
        os.replace(draft, path)
    return path


def correctness(path):
    graph = tgv.read(path)
    assert sum(part.bytes for part in graph.parts) == path.stat().st_size
    scales, started = compare_xnnpack_scales(path, graph), time.perf_counter()
    found = tgv.verify(path, path.with_suffix(".pt2"), (np.load(path.with_suffix(".npy")),))
    assert found.passed, found
    (output,) = found.outputs
    return (
        f"| {path.stem} | {scales:,} | {found.encodings_compared} | {found.weights_compared} "
        f"| {output.sqnr_db:.1f} | {output.needed_db:.1f} | {time.perf_counter() - started:.0f} |"
    )


def cpu_seconds(*command):
    """The median, with Graphviz's share. Other work on the machine hardly changes it."""

    def once():
        before = os.times()
        subprocess.run(command, cwd=FOLDER, check=True, capture_output=True)
        after = os.times()
        user = after.children_user - before.children_user
        return user + after.children_system - before.children_system

    return statistics.median(once() for _ in range(REPEATS))


def main(words):
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {name: built(name) for name in MODELS if not words or name in words}
    print("| File | Scales equal | Encodings | Weights | Runtime dB | Needed dB | Verify seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, path in paths.items():
        if name != "large":
            print(correctness(path), flush=True)
    importing = cpu_seconds(sys.executable, "-c", "import torch")
    print(f"\n| To SVG | File MB | CPU s | Of `import torch` ({importing:.2f} s) | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    for path in paths.values():
        command = *CLI, "draw", path.name, "-o", "case.svg"
        seconds, peak = cpu_seconds(*command), whole_process(*command)["mb"]
        size, share = path.stat().st_size / 1e6, seconds / importing
        print(f"| {path.stem} | {size:,.0f} | {seconds:.2f} | {share:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
