"""The cases of run.py that need a model in memory. Prints median seconds and added megabytes."""

import ctypes
import gc
import json
import statistics
import sys
import threading
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent.parent / name) for name in ("examples", "tests/support")]

import models  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
import torch.ao.quantization.fx._decomposed  # noqa: E402

import torchgraphviz as tgv  # noqa: E402


def linears(count, width, is_pickled=False):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))
    if is_pickled:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return torch.export.export(model, (torch.ones(1, width),))


SAVED = {
    "large": lambda: linears(8, 8192),
    "pickled": lambda: linears(32, 4096, is_pickled=True),
    "resnet18": lambda: models.quantize_pt2e(*models.resnet18()),
    **{
        f"llama{n}": lambda n=n: models.quantize_pt2e(*models.llama(n), linears_only=True)
        for n in (8, 22, 80)
    },
    "llama80_other": lambda: models.quantize_pt2e(*models.llama(80, seed=1), linears_only=True),
}


def model_named(name):
    if name == "smollm2":
        return models.quantize_8da4w(*models.smollm2())
    if name == "resnet18_qnn":
        import recipes

        return recipes.qnn_wrappers(recipes.qnn_edge(models.resnet18))
    return torch.export.load(f"{name}.pt2")


def fx_graph(program):
    from torch.fx.passes.graph_drawer import FxGraphDrawer

    return FxGraphDrawer(program.graph_module, "model").get_dot_graph()


def qnn_ours(wrappers):
    from torchgraphviz.qnn import DrawGraph

    DrawGraph("case", ".", wrappers)


def qnn_theirs(wrappers):
    from executorch.backends.qualcomm.debugger.utils import DrawGraph

    DrawGraph("case", ".", wrappers)


JOBS = {
    "svg": lambda program: tgv.draw_graph(program, "case.svg"),
    "both": lambda program: tgv.draw_graph(program, "case"),
    "full_svg": lambda program: tgv.draw_graph(program, "case.svg", view="full"),
    "fx_drawer": lambda program: fx_graph(program).write_svg("case.svg"),
    "fx_source": lambda program: fx_graph(program).write_raw("fx.dot"),
    "qnn_ours": qnn_ours,
    "qnn_theirs": qnn_theirs,
    "load": model_named,
}


def main(job, model, repeats):
    subject = model if job == "load" else model_named(model)
    gc.collect()
    if sys.platform == "linux":  # or the job would reuse what building the model has freed
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes, seconds = [process.memory_info().rss], []

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    for _ in range(int(repeats)):
        started = time.perf_counter()
        JOBS[job](subject)
        seconds.append(time.perf_counter() - started)
    done.set()
    print(json.dumps({"seconds": statistics.median(seconds), "mb": (max(sizes) - sizes[0]) / 1e6}))


if sys.argv[1] == "build":
    for name, build in SAVED.items():
        if not Path(f"{name}.pt2").exists():
            torch.export.save(build(), f"{name}.pt2")
    tgv.draw_graph("llama22.pt2", "llama22.json")
else:
    main(*sys.argv[1:])
