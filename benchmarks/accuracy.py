"""Whether `measure` finds a spoiled scale in pretrained models, and what measuring costs.

python benchmarks/accuracy.py
"""

import contextlib
import math
import random
import statistics
import sys
import time
from pathlib import Path

import torch

import torchgraphviz as tgv

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import models

TRIALS = 20
FACTORS = (1 / 16, 1 / 8, 1 / 4, 4, 8, 16)
QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"


@contextlib.contextmanager
def spoiled(program, name, factor):
    """Multiplies the scale of one activation, in its Q and DQ nodes alike."""
    (source,) = (node for node in program.graph.nodes if node.name == name)
    writers = [user for user in source.users if str(user.target) == QUANTIZE]
    scales = {node: node.args[1] for writer in writers for node in (writer, *writer.users)}
    for node, scale in scales.items():
        node.update_arg(1, scale * factor)
    yield
    for node, scale in scales.items():
        node.update_arg(1, scale)


def local_sqnrs(program, batches):
    """By id, worst first."""
    found = {}
    for each in tgv.measure(program, batches).tensors:
        found.setdefault(each.id, each.local_sqnr_db)
    return found


def healthy_sqnrs(program, graph, batches):
    """A tensor that only moves quantized values is exact, so any error in it would be an infinite
    loss. It counts with the SQNR of the tensor that it has those values from."""
    found = local_sqnrs(program, batches)
    for tensor in graph.tensors:
        if found.get(tensor.id) == math.inf:
            found[tensor.id] = found[graph.producer(tensor.id).operands[0].tensor]
    return found


def trials(name, program, batches):
    graph = tgv.read(program)
    healthy = healthy_sqnrs(program, graph, batches)
    activations = [t for t in graph.tensors if t.encodings and not t.is_weight]
    largest = first = 0
    for seed in range(TRIALS):
        generator = random.Random(seed)
        tensor, factor = generator.choice(activations), generator.choice(FACTORS)
        with spoiled(program, tensor.node, factor):
            found = local_sqnrs(program, batches)
        losses = {id: healthy[id] - sqnr for id, sqnr in found.items()}
        rank, loser = list(found).index(tensor.id) + 1, max(losses, key=losses.get)
        largest, first = largest + (loser == tensor.id), first + (rank == 1)
        print(
            f"  {tensor.id} {tensor.name} x {factor:g}: {healthy[tensor.id]:.1f} -> "
            f"{found[tensor.id]:.1f} dB, rank {rank}, most lost {losses[loser]:.1f} dB at {loser}"
        )
    print(f"{name}: largest loss in {largest} of {TRIALS} trials, ranked first in {first}")


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def cost(program, reference, count):
    batches = [(models.images(1, seed=seed),) for seed in range(count)]
    modules = program.module(), reference.module()

    @torch.no_grad()
    def run():
        for batch in batches:
            for module in modules:
                module(*batch)

    def measure():
        tgv.measure(program, batches, reference=reference)

    pairs = [(cpu_seconds(run), cpu_seconds(measure)) for _ in range(5)]
    running, measuring = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"ResNet-18, {count} batches: running both {running:.2f} s, measuring {measuring:.2f} s "
        f"of CPU, ratio {measuring / running:.2f}"
    )


def main():
    torch.set_num_threads(1)
    model, inputs = models.resnet18()
    batches = [(models.images(1, seed=seed),) for seed in range(4)]
    program = models.quantize_pt2e(model, inputs, batches)
    for count in (1, 4, 16):
        cost(program, torch.export.export(model, inputs), count)
    trials("ResNet-18", program, batches[:2])

    model, inputs = models.distilbert()
    batches = models.token_ids("distilbert/distilbert-base-uncased")
    program = models.quantize_pt2e(model, inputs, batches, linears_only=True)
    trials("DistilBERT", program, batches[:2])


if __name__ == "__main__":
    main()
