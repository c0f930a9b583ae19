"""The figures for `verify` and `profile`: `python benchmarks/pte.py [WORD ...]`.

It lowers six pretrained models and a 2 GB one to XNNPACK, which takes 12 GB of memory and about
fifteen minutes, and keeps them in out/benchmark. Then it checks each and times the command line.
"""

import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

sys.path.extend(str(Path(__file__).parent.parent / name) for name in ("examples", "tests/support"))

import models
import numpy as np
import torch
from clock import CLI, FOLDER, REPEATS, measured, whole_process
from pte_evidence import compare_xnnpack_scales
from pte_recipes import Net, qd, rounded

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


LINEARS = partial(models.quantize_pt2e, linears_only=True)
MODELS = {
    "resnet18": lambda: pretrained(models.resnet18, models.quantize_pt2e),
    "distilbert": lambda: pretrained(models.distilbert, LINEARS),
    "vit": lambda: pretrained(models.vit, LINEARS),
    "whisper": lambda: pretrained(models.whisper_encoder, LINEARS),
    "wav2vec2": lambda: pretrained(models.wav2vec2, partial(LINEARS, is_dynamic=True)),
    "smollm2": lambda: pretrained(models.smollm2, models.quantize_8da4w),
    "large": large,
}
aten = torch.ops.aten
OTHER_ACTIVATION = {
    aten.relu.default: aten.gelu.default,
    aten.gelu.default: aten.relu.default,
    aten.silu.default: aten.relu.default,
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


def with_another_activation(path):
    """The program with one activation changed, two thirds of the way in, and that one's module."""
    program = torch.export.load(path)
    nodes = [node for node in program.graph.nodes if node.target in OTHER_ACTIVATION]
    node = nodes[2 * len(nodes) // 3]
    node.target = OTHER_ACTIVATION[node.target]
    program.graph_module.recompile()
    return program, list(node.meta["nn_module_stack"].values())[-1][0]


def correctness(path):
    graph, archive = tgv.read(path), path.with_suffix(".pt2")
    assert sum(part.bytes for part in graph.parts) == path.stat().st_size
    scales, inputs = compare_xnnpack_scales(path, graph), (np.load(path.with_suffix(".npy")),)
    changed, module = with_another_activation(archive)
    for batches in (None, inputs):
        healthy, wrong = (tgv.verify(path, each, batches) for each in (archive, changed))
        assert healthy.passed, healthy
        assert wrong.failed and f"{wrong.findings[0].module}.".startswith(f"{module}."), wrong
    departure = next((f.module for f in wrong.findings if f.rule == "runtime-differs"), "")
    figures = (f"{each.outputs[0].sqnr_db:.1f}" for each in (healthy, wrong))
    return f"| {path.stem} | {scales:,} | {' | '.join(figures)} | {module} | {departure} |"


def cost(path):
    """Of the whole command, on one batch and on several."""
    cells = []
    for count in (1, 8):
        np.save(FOLDER / "batches.npy", np.stack([np.load(path.with_suffix(".npy"))] * count))
        command = *CLI, "verify", path, path.with_suffix(".pt2"), "--inputs", "batches.npy"
        seconds, megabytes, _ = measured(command)
        cells += [f"{seconds:.0f}", f"{megabytes:,.0f}"]
    return f"| {path.stem} | {' | '.join(cells)} |"


def cpu_seconds(*command):
    """The median, with Graphviz's share. Other work on the machine hardly changes it."""

    def once():
        before = os.times()
        subprocess.run(command, cwd=FOLDER, check=True, capture_output=True)
        after = os.times()
        user = after.children_user - before.children_user
        return user + after.children_system - before.children_system

    return statistics.median(once() for _ in range(REPEATS))


def timing(path, importing):
    """How much of a call its instructions explain, and the time from an ETDump to a picture."""
    from executorch.runtime import Runtime

    inputs = (torch.from_numpy(np.load(path.with_suffix(".npy"))),)
    program = Runtime.get().load_program(path, enable_etdump=True, debug_buffer_size=0)
    method, dump = program.load_method("forward"), FOLDER / "case.etdump"
    for _ in range(5):
        method.execute(inputs)
    program.write_etdump_result_to_file(str(dump), None)
    timed = tgv.profile(path, inputs)
    explained = sum(op.ms for op in timed.ops) / timed.total_ms
    seconds = cpu_seconds(*CLI, "draw", path.name, "--etdump", dump, "-o", "case.svg")
    return f"| {path.stem} | {explained:.2f} | {seconds:.2f} | {seconds / importing:.2f} |"


def main(words):
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {name: built(name) for name in MODELS if not words or name in words}
    real = [path for name, path in paths.items() if name != "large"]
    print("| File | Scales equal | Worst dB | With a change | Changed in | The run departs in |")
    print("|---|--:|--:|--:|---|---|")
    for path in real:
        print(correctness(path), flush=True)
    print("\n| verify | 1 batch, s | MB | 8 batches, s | MB |\n|---|--:|--:|--:|--:|")
    for path in real:
        print(cost(path), flush=True)
    importing = cpu_seconds(sys.executable, "-c", "import torch")
    print(f"\n| To SVG | File MB | CPU s | Of `import torch` ({importing:.2f} s) | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    for path in paths.values():
        command = *CLI, "draw", path.name, "-o", "case.svg"
        seconds, peak = cpu_seconds(*command), whole_process(*command)["mb"]
        size, share = path.stat().st_size / 1e6, seconds / importing
        print(f"| {path.stem} | {size:,.0f} | {seconds:.2f} | {share:.2f} | {peak:.0f} |")
    print("\n| profile | Of the call | With an ETDump, CPU s | Of `import torch` |")
    print("|---|--:|--:|--:|")
    for path in real:
        print(timing(path, importing), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
