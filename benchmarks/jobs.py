"""The cases that need a model in memory. Prints median seconds and added megabytes."""

import ctypes
import gc
import json
import statistics
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent.parent / name) for name in ("examples", "tests/support")]

import models  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
import torch.ao.quantization.fx._decomposed  # noqa: E402
from clock import memory_of  # noqa: E402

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
    "llama22": lambda: models.quantize_pt2e(*models.llama(22), linears_only=True),
}


def model_named(name):
    if name == "resnet18_qnn":
        import recipes

        return recipes.qnn_wrappers(recipes.qnn_edge(models.resnet18))
    return torch.export.load(f"{name}.pt2" if name in SAVED else f"{name}/model.pt2")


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
    seconds = []
    with memory_of(psutil.Process(), with_children=False) as sizes:
        for _ in range(int(repeats)):
            started = time.perf_counter()
            JOBS[job](subject)
            seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": statistics.median(seconds), "mb": max(sizes) - sizes[0]}))


def build():
    for name, program in SAVED.items():
        if not Path(f"{name}.pt2").exists():
            torch.export.save(program(), f"{name}.pt2")


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build()
    else:
        main(*sys.argv[1:])
