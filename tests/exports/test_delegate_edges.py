"""What other backends put into a file, and what their users bring along."""

import subprocess
import sys

import numpy as np
import pte_recipes as r
import torch
from click.testing import CliRunner
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from tiny import Net, quantized
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F

import torchgraphviz as tgv
from torchgraphviz.cli import main


def on_vulkan(program):
    return r.shipped(program, (), [VulkanPartitioner()])


def test_a_view_goes_into_a_compiled_delegate():
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    program = export(Net(lambda m, x: (x.cos(), x.view(8).sin())), (torch.randn(2, 4),))
    skipped = ["aten.cos.default", "aten.view_copy.default"]
    edge = exir.to_edge(program).to_backend(
        CoreMLPartitioner(skip_ops_for_coreml_delegation=skipped)
    )
    path = r.Shipped(program, edge.to_executorch(), ()).save()
    (call,) = (op for op in tgv.read(path).ops if op.family == "delegate")
    assert (len(call.operands), len(call.results)) == (1, 1)
    assert tgv.draw_graph(path, "model.dot").headline.startswith("1 compiled delegate · ")


def test_vulkans_ops_without_a_namespace_are_known():
    model = Net(lambda m, x: m.layer(x).view(x.shape[0], 2, 4), layer=nn.Linear(16, 8))
    program = export(model, (torch.randn(3, 16),), dynamic_shapes=(({0: Dim("n", max=9)},),))
    assert "unknown" not in [op.family for op in tgv.read(on_vulkan(program).save()).ops]


def test_a_vulkan_delegate_with_state_is_refused_and_not_damaged():
    model = Net(lambda m, x: m.a(x) + m.count.add_(1.0), a=nn.Linear(16, 8), count=torch.zeros(8))
    shipped = on_vulkan(export(model, (torch.randn(3, 16),)))
    for source in (shipped.manager, shipped.save()):
        assert "backend-refuses" in [finding.rule for finding in tgv.check(source)]


def test_an_archive_with_cortex_m_ops_runs():
    import executorch.backends.cortex_m.passes.cortex_m_pass_manager  # noqa: F401

    ops, grid = torch.ops.cortex_m, (0.1, 0, -128, 127, torch.int8)
    model = Net(lambda m, x: ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid))
    torch.export.save(export(model, (torch.randn(2, 4),)), "model.pt2")
    line = [sys.executable, "-m", "torchgraphviz", "run", "model.pt2", "--random"]
    assert "[2, 4]" in subprocess.run(line, capture_output=True, text=True, check=True).stdout


def test_a_weight_that_is_a_slice_is_quantized_as_an_activation():
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    parts = {"first": nn.Linear(16, 16), "packed": nn.Parameter(torch.randn(32, 16) + 0.5)}
    model = Net(lambda m, x: F.linear(m.first(x), m.packed.chunk(2)[0]), **parts)
    program = quantized(model, (torch.randn(1, 16),), CortexMQuantizer())
    assert [f.rule for f in tgv.check(program) if f.severity != "info"] == ["computed-weight"]


def test_raw_files_as_qualcomms_runners_write_them():
    x, mask = torch.randn(1, 4), torch.ones(1, 4, dtype=torch.int32)
    model = Net(lambda m, x, mask: (x * mask, (x * mask).argmax(-1)))
    torch.export.save(export(model, (x, mask)), "model.pt2")
    y, best = model(x, mask)
    for name, values in {
        "x": x,
        "mask": mask,
        "floats": mask.float(),
        "y": y,
        "best": best,
    }.items():
        np.asarray(values).tofile(f"{name}.raw")
    for name, line in (("net_run", "x floats"), ("native", "x mask"), ("golden", "y best")):
        with open(f"{name}.txt", "w") as file:
            file.write(" ".join(f"{each}.raw" for each in line.split()))
    for inputs in ("native", "net_run"):
        result = CliRunner().invoke(
            main, f"run model.pt2 --inputs {inputs}.txt --expect golden.txt"
        )
        assert result.exit_code == 0, result.output
