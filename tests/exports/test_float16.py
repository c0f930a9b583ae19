"""Values that float16 cannot hold. torch's own half precision says whether they matter."""

import copy

import pte_recipes as r
import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from tiny import Net
from torch import nn
from torch.export import export

import torchgraphviz as tgv


def normed(size, eps=1e-6):
    torch.manual_seed(0)
    norm = Net(lambda m, x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps))
    model = nn.Sequential(nn.Linear(64, 64, bias=False), norm, nn.Linear(64, 8))
    return model.eval(), torch.randn(1, 4, 64) * size


def named(findings):
    return [(f.name, f.module) for f in findings if f.rule == "float16-overflow"]


@pytest.mark.parametrize(("size", "op"), [(1, None), (300, "square"), (1e-4, "rsqrt")])
def test_the_op_at_which_values_leave_float16_is_named(size, op):
    model, x = normed(size, eps=1e-12)
    half, expected = copy.deepcopy(model).half(), [(op, "1")] if op else []
    assert torch.allclose(half(x.half()).float(), model(x), atol=0.01) == (op is None)
    program = export(model, (x,))
    assert named(tgv.check(program, inputs=(x,), float16=True)) == expected
    assert named(tgv.check(program, inputs=(x,))) == []
    assert named(tgv.check(export(half, (x.half(),)), inputs=(x.half(),))) == expected


def test_a_mask_is_no_overflow():
    mask, x = torch.full((4, 4), -1e9).triu(1), torch.randn(4, 4)
    program = export(Net(lambda m, x: (x + m.mask).softmax(-1), mask=mask), (x,))
    assert named(tgv.check(program, inputs=(x,), float16=True)) == []


def test_a_half_program_is_measured_against_its_float_original():
    model, x = normed(300)
    half, x = copy.deepcopy(model).half(), x.half()
    wanted, given = model(x.float()).detach(), half(x).detach().float()
    sqnr = float(10 * torch.log10(wanted.square().sum() / (wanted - given).square().sum()))
    found = tgv.measure(export(half, (x,)), (x,), reference=export(model, (x.float(),)))
    assert found.score.value == pytest.approx(sqnr, abs=0.01)


def test_a_file_that_says_float16_fails_without_being_run():
    model, x = normed(300)
    program = export(model, (x,))
    for forces_half, outcome in ((True, "failed"), (False, "inconclusive")):
        path = r.shipped(program, (), [VulkanPartitioner({"force_fp16": forces_half})]).save()
        result = tgv.verify(path, program, (x,))
        assert (result.outcome, len(named(result.findings))) == (outcome, int(forces_half))
