"""The figures for `locate`: `python benchmarks/locate.py [TRIALS]`. It takes about 20 minutes."""

import random
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.extend(str(Path(__file__).parent.parent / name) for name in ("examples", "tests/support"))

import models
import torch
from spoiling import module_of, refusing, spoiling

import torchgraphviz as tgv

aten = torch.ops.aten
WORK = aten.conv2d, aten.linear, aten.add, aten.max_pool2d, aten.layer_norm, aten.gelu


def seconds(job):
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def row(name, program, refused, trials):
    lower = models.lower_to_xnnpack
    lower(program)  # The first lowering imports much of ExecuTorch.
    _, plain = seconds(lambda: lower(program).to_executorch())
    healthy, locating = seconds(lambda: tgv.locate(program, lower))
    nodes = (n for n in program.graph.nodes if getattr(n.target, "overloadpacket", None) in WORK)
    floats = (node for node in nodes if node.meta["val"].is_floating_point())
    counts = Counter((module_of(node), node.target) for node in floats)
    first = 0
    for module, target in random.Random(0).sample([k for k in counts if counts[k] == 1], trials):
        found = tgv.locate(program, spoiling(lower, module, target))
        op = found.ops[0]
        is_first = op.differs and op.module == module and target.__name__.split(".")[0] in op.name
        print(module, target, is_first, op.figures, len(found.reproducer_ops), file=sys.stderr)
        first += is_first
    small = tgv.read(tgv.locate(program, refusing(lower, refused)).reproducer)
    left = sum(op.role == "compute" for op in small.ops)
    return f"| {name} | {healthy.outcome} | {locating / plain:.1f} | {first} of {trials} | {left} |"


def main(trials=10):
    print("| Model | Healthy | In lowerings | Spoiled op first | Ops in a reproducer |")
    print("|---|---|--:|--:|--:|")
    resnet = models.quantize_pt2e(*models.resnet18())
    print(row("ResNet-18", resnet, aten.max_pool2d.default, trials), flush=True)
    minilm = models.quantize_pt2e(*models.minilm(), linears_only=True)
    print(row("MiniLM", minilm, aten.gelu.default, trials), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
