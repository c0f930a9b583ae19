"""Files that Arm's Vela compiler makes. Nothing here can run them."""

import re

import pte_recipes as r
import pytest
import torch
from click.testing import CliRunner
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import arm_quantizer as arm
from executorch.exir.backend.operator_support import DontPartition
from executorch.exir.dialects._ops import ops
from page_kit import facts
from tiny import Net, quantized
from torch import nn

import torchgraphviz as tgv
from torchgraphviz.cli import main


def compiled(model, shape, config=arm.get_symmetric_quantization_config, **options):
    spec = EthosUCompileSpec("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram")
    quantizer = arm.EthosUQuantizer(spec).set_global(config())
    program = quantized(model, (torch.randn(shape),), quantizer)
    return r.shipped(program, (), [EthosUPartitioner(spec, **options)])


def gated(m, x):
    wide = m.widen(x).relu()
    return m.narrow(wide * wide.mean((2, 3), keepdim=True))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Net(gated, widen=nn.Conv2d(1, 128, 1), narrow=nn.Conv2d(128, 1, 1)), (1, 1, 128, 128)),
        (nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)), (1, 3, 48, 48)),
        (nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 8)), (16, 256)),
    ],
    ids=["gated", "convolutions", "linears"],
)
def test_the_scratch_is_that_of_velas_report(model, shape, capfd):
    path = compiled(model, shape).save()
    reported = re.search(r"Total SRAM used +([\d.]+) KiB", capfd.readouterr().out)[1]
    printed = CliRunner().invoke(main, ["dump", str(path), "--memory"]).stdout
    scratch = re.search(r"([\d,]+) of scratch", printed)[1].replace(",", "")
    assert f"{int(scratch) / 1024:.2f}" == reported
    (delegate,) = (scope for scope in tgv.read(path).scopes if scope.backend)
    assert "ethos-u55-128" in dict(delegate.compile_specs)["compile_flags"]
    assert tgv.draw_graph(path, "model.dot").headline.startswith("1 compiled delegate")


def test_integers_that_are_written_to_a_float_output():
    def run(m, x):
        a, b, c = m.conv(x).view(1, 2, 12, 4).split([4, 4, 4], 2)
        return c @ (a.transpose(-2, -1) @ b)

    shipped = compiled(
        Net(run, conv=nn.Conv2d(3, 24, 1)),
        (1, 3, 2, 2),
        arm.get_symmetric_a16w8_quantization_config,
        additional_checks=[DontPartition(ops.edge.aten.bmm.default)],
    )
    for source in (shipped.manager, shipped.save()):
        assert "backend-misreads" in [finding.rule for finding in tgv.check(source)]
    assert tgv.verify("model.pte", shipped.program).failed


def test_the_page_gives_velas_flags_whole(visit):
    path = compiled(nn.Linear(8, 4), (1, 8)).save()
    report = tgv.draw_graph(path, "model.html")
    (delegate,) = (scope for scope in report.graph.scopes if scope.backend)
    shown = facts(visit(report, f"#{delegate.caller}").locator("#panel"))["compile_flags"]
    assert "ethos-u55-128" in shown and "Shared_Sram" in shown and "…" not in shown
