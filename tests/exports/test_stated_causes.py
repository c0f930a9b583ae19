"""A cause or a cure is stated only if it was seen or tested, and only for the backend at hand."""

import copy
from pathlib import Path

import models
import pytest
import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.gemm_configs import GEMMConfig, LinearConfig
from executorch.backends.xnnpack.partition.config.generic_node_configs import ReLUConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from interpreted import sqnr
from tiny import Net, alarms, qnn_quantizer, quantized, xnnpack_quantizer
from torch import nn
from torch.export import export
from torch.nn import functional as F

import torchgraphviz as tgv


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def words(result):
    return " ".join(str(result).split())


def test_advice_on_16_bits_names_no_other_backend():
    model, inputs = nn.Linear(16, 16), (torch.randn(64, 16),)
    for_qnn = words(tgv.blame(quantized(model, inputs, qnn_quantizer()), inputs, top=2))
    assert "action int16" in for_qnn and "XNNPACK" not in for_qnn and "use float" not in for_qnn
    assert "if the backend has them" in words(tgv.blame(quantized(model, inputs), inputs, top=4))


def test_blame_names_the_output_that_each_figure_is_of():
    model = Net(
        lambda m, x: (m.head(x), m.cache(x)), head=nn.Linear(16, 16), cache=nn.Linear(16, 64)
    )
    model.cache.weight.data[0] *= 60
    inputs = (torch.randn(64, 16),)
    program = quantized(model, inputs, qnn_quantizer())
    head, cache = map(sqnr, model(*inputs), program.module()(*inputs))
    found = tgv.blame(program, inputs)
    assert head > cache and f"SQNR {cache:.1f} dB at output 1" in words(found)
    ranked_for = {each.module: each.output for each in found.tensors if each.module}
    assert ranked_for == {"cache": "output 1", "head": "output 0"}


@pytest.mark.parametrize("width", [200, 1000])
def test_groups_that_do_not_divide_a_row_are_tested_as_groups(width):
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, quantize_

    model, x = nn.Sequential(nn.Linear(width, 8, bias=False)), torch.randn(64, width)
    model[0].weight.data[:, :32] *= 30
    x[:, :32] /= 30
    narrow = copy.deepcopy(model)
    quantize_(narrow, IntxWeightOnlyConfig(torch.int4, PerAxis(0)))
    (worst,) = tgv.blame(export(narrow, (x,)), (x,), reference=model).tensors
    groups = model[0].weight.split(32, 1)
    steps = [group.abs().amax(1, keepdim=True) / 7.5 for group in groups]
    rounded = [
        (g / step).round().clamp(-8, 7) * step for g, step in zip(groups, steps, strict=True)
    ]
    expected = sqnr(model(x), F.linear(x, torch.cat(rounded, 1)))
    figure = float(worst.cause.partition("A group of 32 gives ")[2].split()[0])
    assert figure == pytest.approx(expected, abs=0.3)


def test_a_reference_whose_only_op_was_split_up_is_taken():
    model = Net(lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v))
    inputs = tuple(torch.randn(3, 1, 2, 4, 8))
    program = quantized(model, inputs, qnn_quantizer())
    found = tgv.measure(program, [inputs], reference=export(model, inputs)).score.value
    assert found == pytest.approx(sqnr(model(*inputs), program.module()(*inputs)), abs=0.01)


def test_a_few_predictions_that_all_disagree_are_a_warning():
    def tilted(sign):
        layer = nn.Linear(4, 10)
        layer.weight.data *= 0.01
        layer.bias.data = 5 + sign * torch.arange(10.0) / 10
        return layer

    inputs = (torch.randn(4, 4),)
    found = tgv.check(quantized(tilted(1), inputs), inputs=inputs, reference=tilted(-1))
    assert [f.severity for f in found if f.rule == "ruined-output"] == ["warning"]


def with_only_relu_delegated(program, passes=None, **config):
    partitioners, config = [XnnpackPartitioner([ReLUConfig])], EdgeCompileConfig(**config)
    return to_edge_transform_and_lower(program, passes, partitioners, compile_config=config)


def test_only_addmm_is_called_slow_and_its_advice_works_as_it_is_written():
    def model(bias):
        layers = nn.Linear(128, 128, bias=bias), nn.ReLU()
        return export(nn.Sequential(*layers), (torch.randn(128, 128),))

    assert not alarms(with_only_relu_delegated(model(bias=False)))
    found = tgv.check(with_only_relu_delegated(model(bias=True)))
    (advice,) = (finding.message for finding in found if finding.rule == "slow-fallback")
    assert "[AddmmToLinearTransform()]" in advice and "(_check_ir_validity=False)" in advice
    passes = [AddmmToLinearTransform()]
    assert not alarms(with_only_relu_delegated(model(True), passes, _check_ir_validity=False))


def test_no_changes_comes_with_what_blame_found():
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)).eval()
    model[0].weight.data[0] *= 12
    model[2].weight.data[:, 0] /= 12
    batches, quantizer = [(torch.randn(32, 64),) for _ in range(3)], QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a4w, is_linear_per_channel=False)
    found = tgv.check(quantized(model, batches[0], copy.deepcopy(quantizer)))
    assert [(f.severity, f.name) for f in found if f.rule == "starved-channels"] == [
        ("warning", "0.weight")
    ]
    said = words(tgv.suggest(model, quantizer, batches, target_db=15))
    assert "No changes." in said and "0.weight: Too large a group" in said
    assert "meets the goal as it is" in words(tgv.suggest(model, quantizer, batches, target_db=-5))


def test_a_goal_that_only_the_held_back_batch_misses_says_how_little_that_tells():
    model = nn.Sequential(nn.Linear(16, 16)).eval()
    batches = [(torch.randn(64, 16) * size,) for size in (1, 1, 4)]
    plan = tgv.suggest(model, xnnpack_quantizer(model), batches, target_db=25, allow=[])
    assert not plan.reached and "from only 1 batch" in words(plan)


def test_a_plan_that_splits_a_delegate_says_so():
    def run(m, x):
        return m.last(torch.cat([m.first(x), x * m.small], 1))

    model = Net(run, first=nn.Linear(16, 16), last=nn.Linear(32, 8), small=torch.ones(16) / 300)
    model.last.weight.data[:, 16:] *= 300
    batches = [(torch.randn(32, 16),) for _ in range(3)]
    counts = []

    class OnlyQuantized(LinearConfig):
        """As on an NPU, which has no float linear."""

        def check_constraints(self, node, program):
            is_quantized = "dequantize" in node.args[1].name
            return is_quantized and super().check_constraints(node, program)

    def lower(program):
        others = [each for each in ALL_PARTITIONER_CONFIGS if not issubclass(each, GEMMConfig)]
        partitioner = XnnpackPartitioner([OnlyQuantized, *others])
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
        counts.append(str(edge.exported_program().graph).count("aten.addmm"))
        return edge

    options = {"target_db": 30, "allow": ["float"]}
    plan = tgv.suggest(model, xnnpack_quantizer(model), batches, lower=lower, **options)
    assert counts[0] > counts[1] == 0
    assert "The plan SPLITS the model" in words(plan) and "addmm" in words(plan)
    unlowered = tgv.suggest(model, xnnpack_quantizer(model), batches, **options)
    assert "may leave its delegate" in words(unlowered)


def test_profile_ranks_the_ops_inside_a_delegate():
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 2048), nn.Linear(2048, 4))
    program = export(model, inputs := (torch.randn(256, 8),))
    Path("model.pte").write_bytes(models.lower_to_xnnpack(program).to_executorch().buffer)
    timed = tgv.profile("model.pte", inputs, names=program)
    layers = [step for step in timed.steps if step.name.startswith("Fully Connected")]
    assert sorted(step.module for step in layers) == ["0", "2", "3"]
    # XNNPACK numbers the steps of one name in the order in which it runs them.
    assert {step.name[-2:]: step.module for step in layers} == {"#1": "0", "#2": "2", "#3": "3"}
    assert [step.amount for step in timed.steps] == sorted(s.amount for s in timed.steps)[::-1]
    assert sum(step.share for step in timed.steps) == pytest.approx(1)
    assert layers[0].name in str(timed)
