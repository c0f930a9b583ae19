"""What mypy says of a user's script."""

import re
import subprocess
import sys
import typing
from pathlib import Path

import torchgraphviz as tgv

ROOT = Path(__file__).parents[2]
SCRIPT = """
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchgraphviz as tgv


def widest(program: tgv.Program) -> tuple[tgv.Op, tgv.Tensor, tgv.Encoding]:
    graph = tgv.read(program)
    return graph.ops[0], graph.tensor["head.weight"], graph.tensors[0].encodings[0]


def use(model: torch.nn.Linear, module: torch.fx.GraphModule, loader: DataLoader[int]) -> None:
    x = torch.ones(1)
    program = torch.export.export(model, (x,))
    report = tgv.draw_graph(program, None, inputs=(x,), reference=model)
    widest(module)
    widest(module.graph)
    widest({"encode": program, "decode": program})
    widest("model.pt2")
    widest(Path("model.pte"))
    widest(report)
    widest(report.graph)
    tgv.measure(program, inputs=x)
    tgv.measure(program, np.ones(1))
    tgv.measure(program, [{"x": x}])
    tgv.measure(program, loader)
    tgv.verify("model.pte", {"encode": program}, inputs={"encode": [(x,)]})
    tgv.diff(program, program, inputs=[(x,)], reference=(model, program))
    tgv.draw_graph(program, measurement=tgv.blame(program, inputs=(x,)))
    tgv.draw_graph(42)  # wrong
    tgv.draw_graph(model)  # wrong
    tgv.draw_graph(x)  # wrong
    tgv.draw_graph([program])  # wrong
    tgv.draw_graph(program, names=42)  # wrong
    tgv.draw_graph(program, measurement=report)  # wrong
    tgv.check(program, inputs=42)  # wrong
    tgv.measure(program, "x.npz")  # wrong
    tgv.measure(program, (x,), reference=42)  # wrong
    tgv.diff(program, None)  # wrong
    tgv.verify("model.pte", 42)  # wrong
    tgv.suggest(42, object(), [(x,)])  # wrong
"""


def test_mypy_refuses_the_wrong_arguments_and_no_others():
    script = Path("script.py").resolve()
    script.write_text(SCRIPT)
    # In the checkout, mypy finds the package and the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", script]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    refused = [int(line) for line in re.findall(r"script\.py:(\d+): error", said)]
    lines = enumerate(SCRIPT.split("\n"), 1)
    assert refused == [number for number, line in lines if line.endswith("# wrong")], said


def test_the_annotations_can_be_read_at_run_time():
    for function in (tgv.draw_graph, tgv.read, tgv.check, tgv.measure, tgv.verify):
        assert typing.get_type_hints(function)["program"] == tgv.Program
