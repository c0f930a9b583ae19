"""Times `diff` and `write_diff` on 200 million block scales, every one of which has moved.

    python benchmarks/large_diff.py [MILLIONS]

That is an int4 model of 6.4 billion weights in groups of 32. The graph is that of a real export,
and the scales are drawn at random, so that the weights themselves need no memory.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

import torchgraphviz as tgv
from torchgraphviz.ir import Encoding
from torchgraphviz.ir.encoding import frozen_numbers

WIDTH, GROUP = 4096, 32
SCALES = WIDTH * WIDTH // GROUP


def quantized(graph, seed):
    random = np.random.default_rng(seed)

    def encoded(weight):
        scales = random.random(SCALES, np.float32) * 0.01 + 0.01
        scales, zero_points = frozen_numbers(scales, np.zeros(1, np.int8))
        encoding = Encoding("per-block", "int8", -8, 7, scales, zero_points, block=(1, GROUP))
        return replace(weight, dtype="int8", encodings=(encoding,))

    tensors = {t.id: encoded(t) if t.role == "parameter" else t for t in graph.tensors}

    def reading(operand):
        return replace(operand, encoding=next(iter(tensors[operand.tensor].encodings), None))

    ops = [replace(op, operands=tuple(map(reading, op.operands))) for op in graph.ops]
    return replace(graph, ops=tuple(ops), tensors=tuple(tensors.values()))


def timed(function, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"| {function.__name__} | {wall:.2f} | {cpu:.2f} |")
    return result, wall


def main(millions="200"):
    count = -(-int(millions) * 1_000_000 // SCALES)
    with torch.device("meta"):
        layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)]
        graph = tgv.read(torch.export.export(torch.nn.Sequential(*layers), (torch.ones(1, WIDTH),)))
    old, new = quantized(graph, 0), quantized(graph, 1)
    print(f"| {count * SCALES:,} block scales | Seconds | CPU seconds |\n|---|--:|--:|")
    difference, comparing = timed(tgv.diff, old, new)
    with tempfile.TemporaryDirectory() as folder:
        _, writing = timed(tgv.write_diff, difference, Path(folder, "diff"))
    print(f"\nwrite_diff / diff: {writing / comparing:.2f}\n{difference.groups[0].text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
