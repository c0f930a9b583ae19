"""`blame` against a brute force with one run for each decision: the same worst ones, and the cost.

python benchmarks/blame.py
"""

import time

import brute_force
import torch

import torchgraphviz as tgv


def timed(work, *args, **options):
    start = time.process_time()
    return work(*args, **options), time.process_time() - start


def row_of(entry, rows, graph):
    """The brute force knows an eager model's activation only by the layer that reads it."""
    names = set(entry.names)
    if entry.kind == "activation":
        names |= {f"input of {op.module}" for id in entry.ids for op in graph.consumers(id)}
    (row,) = (each for each in rows if names & set(each["names"]))
    return row


def compare(title, program, reference, batches, rows, seconds, metric="sqnr", top=10):
    found, ours = timed(tgv.blame, program, batches, reference=reference, metric=metric, top=top)
    rows = sorted(rows, key=lambda row: -row["kl"] if metric == "kl" else row["sqnr"])
    graph = tgv.read(program)
    paired = [row_of(entry, rows, graph) for entry in found.tensors]
    print(f"\n{title}\n{found}\n")
    for entry, row in zip(found.tensors, paired, strict=True):
        theirs = f"#{rows.index(row) + 1}, KL {row['kl']:.3g}, {row['sqnr']:.1f} dB"
        print(f"  {entry.name}: {entry.alone_text}; brute force {theirs}")
    shared = {n: sum(row in rows[:n] for row in paired[:n]) for n in (1, 5, top)}
    gap = max(abs(e.alone_sqnr_db - r["sqnr"]) for e, r in zip(found.tensors, paired, strict=True))
    print(
        f"{title}, top={top}: {len(rows)} decisions; the same among the worst n: {shared}; "
        f"alone_sqnr_db within {gap:.2f} dB; {ours:.1f} s of CPU against {seconds:.1f} s, "
        f"ratio {ours / seconds:.3f}"
    )
    return found


def main():
    torch.set_num_threads(1)
    for build in (brute_force.distilbert, brute_force.whisper):
        reference, program, twin, batches = build()
        rows, seconds = timed(brute_force.rank_pt2e, twin, batches)
        compare(build.__name__, program, reference, batches, rows, seconds)
    model, quantized, program, batches = brute_force.smollm2()
    rows, seconds = timed(brute_force.rank_8da4w, model, quantized, batches)
    reference = torch.export.export(model, batches[0])
    for top in (10, 5):
        compare("smollm2", program, reference, batches, rows, seconds, metric="kl", top=top)


if __name__ == "__main__":
    main()
