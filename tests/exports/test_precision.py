"""An op counts as quantized only on evidence, and a healthy model gets no error."""

import faults
import pte_recipes
import pytest
import recipes
import torch
from tiny import QD, ROW, Net, alarms, precisions, program, qnn_quantizer, quantized, rounded
from tiny import xnnpack_quantizer as xnnpack
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao import quantization as ao
from torchao.quantization.pt2e import MinMaxObserver, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torchgraphviz as tgv

QUANTIZED, FLOAT = "quantized", "float"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)

BETWEEN_TWO_SCALES = {
    "group norm": (lambda m, x: m.norm(x), "group_norm", FLOAT),
    "prelu": (lambda m, x: m.prelu(x), "prelu", FLOAT),
    "float gain": (lambda m, x: x * m.gain, "mul", FLOAT),
    "buffer as a weight": (lambda m, x: x @ m.matrix, "matmul", FLOAT),
    "custom op": (lambda m, x: mystery(x), "tests.mystery", "unknown"),
    "rare op": (lambda m, x: torch.special.i0(x), "special_i0", "unknown"),
    "sigmoid": (lambda m, x: x.sigmoid(), "sigmoid", QUANTIZED),
}


@pytest.mark.parametrize("case", BETWEEN_TWO_SCALES)
def test_an_op_between_a_dequantize_and_a_quantize(case):
    step, kind, expected = BETWEEN_TWO_SCALES[case]
    parts = {"norm": nn.GroupNorm(2, 64), "prelu": nn.PReLU(64), "matrix": torch.randn(64, 4)}
    exported = program(
        lambda m, x: rounded(step(m, rounded(x, 0.03)), 1 / 128), gain=torch.rand(64), **parts
    )
    report = tgv.draw_graph(exported, formats=[])
    assert precisions(report.graph) == [(kind, expected)]
    assert ("1 op of unknown precision" in report.headline) == (expected == "unknown")
    assert (("warning", "unknown-op") in alarms(exported)) == (expected == "unknown")


@pytest.mark.parametrize("clamp", [torch.clamp, torch.clip])
def test_a_clamp_is_fused_whatever_it_is_called(clamp):
    graph = tgv.read(program(lambda m, x: rounded(clamp(rounded(x, 0.1) + 1, 0, 2), 0.01)))
    assert [precision for _, precision in precisions(graph)] == [QUANTIZED, QUANTIZED]


def test_what_a_backend_leaves_between_two_scales_is_float():
    layers = nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)
    lowered = recipes.lower_xnnpack(quantized(nn.Sequential(*layers), is_per_channel=True))
    found = [precision for _, precision in precisions(tgv.read(lowered))]
    assert found == [QUANTIZED, FLOAT, QUANTIZED, FLOAT, QUANTIZED]


AROUND_A_VIEW = {
    "pool": lambda x: rounded(x.mean((-1, -2), keepdim=True), 0.01).flatten(1),
    "pool, view": lambda x: rounded(x.mean((-1, -2), keepdim=True).flatten(1), 0.01),
    "add, relu": lambda x: rounded((x + x).relu(), 0.05),
    "add, view, relu": lambda x: rounded((x + x).flatten(1).relu(), 0.05),
    "add, relu, view": lambda x: rounded((x + x).relu().flatten(1), 0.05),
    "view, mul": lambda x: rounded((y := x.flatten(1)) * y, 0.05),
    "transpose, sub": lambda x: rounded(x.transpose(2, 3) - x, 0.05),
}


@pytest.mark.parametrize("case", AROUND_A_VIEW)
def test_xnnpack_fuses_no_view_between_an_op_and_its_scale(case):
    inputs = (torch.randn(1, 4, 6, 6),)
    exported = program(lambda m, x: AROUND_A_VIEW[case](rounded(x, 0.03)), inputs)
    shipped = pte_recipes.shipped(exported, inputs)
    (in_file, *_), ours = (
        [(op, graph.tensor[op.results[0]].dtype) for op in graph.ops if op.role == "compute"]
        for graph in (tgv.read(shipped.save()), tgv.read(shipped.manager))
    )
    truth = QUANTIZED if in_file[1] == "int8" else FLOAT
    assert truth == (QUANTIZED if case in ("pool", "add, relu") else FLOAT)
    assert {op.precision for op, _ in ours} == {truth}


def test_portable_kernels_compute_in_float():
    assert {each for _, each in precisions(tgv.read(recipes.built("executorch_manager")))} == {
        FLOAT
    }


def trained(*layers):
    model = nn.Sequential(*layers)
    prepared = prepare_qat_pt2e(export(model, ROW).module(), xnnpack(model, is_qat=True))
    prepared(*ROW)
    return prepared


def test_a_batch_norm_that_survives_conversion():
    prepared = trained(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    graph = tgv.read(export(move_exported_model_to_eval(convert_pt2e(prepared)), ROW))
    assert ("batch_norm", FLOAT) in precisions(graph)
    assert [(f.rule, f.name) for f in tgv.check(graph)] == [("left-in-float", "batch_norm")]


def test_dropout_that_was_left_on():
    prepared = trained(nn.Linear(64, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 4))
    assert not alarms(prepared)
    converted = convert_pt2e(prepared)
    assert alarms(export(converted, ROW)) == [("error", "training-mode")]
    assert not alarms(export(move_exported_model_to_eval(converted), ROW))


def test_coverage_by_bytes_and_macs_and_a_large_float_weight():
    model = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 64), nn.Linear(64, 192, bias=False))
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, config, lambda _, name: name == "1")
    report = tgv.draw_graph(export(model, (torch.tensor([[1, 2, 3]]),)), formats=[])
    assert report.headline.startswith("25% of multiply-adds and 1% of weight bytes quantized (")
    found = {f.name: f.message for f in report.findings if f.severity == "warning"}
    packed, floats = 64 * 64 // 2 + 64 * 2 * 4, 4 * (4096 * 64 + 64 + 64 * 192)
    assert f"{4 * 4096 * 64 / (packed + floats):.0%} of the weight bytes" in found["0.weight"]
    assert "float weight" in found["linear_1"]


def test_float_experts():
    def run(m, x):
        return torch._grouped_mm(rounded(x, 0.1).bfloat16(), m.experts, m.offsets)

    experts = nn.Parameter(torch.randn(2, 64, 16, dtype=torch.bfloat16))
    exported = program(run, experts=experts, offsets=torch.tensor([1, 2], dtype=torch.int32))
    assert alarms(exported) == [("warning", "left-in-float")]


def test_a_region_that_the_quantizer_did_not_enter_is_named():
    class Model(nn.Sequential):
        @torch.no_grad()
        def forward(self, x):
            return self[1](self[0](x).relu())

    (finding,) = tgv.check(quantized(Model(nn.Linear(64, 8), nn.Linear(8, 4))))
    assert "the no_grad region" in finding.message and "after quantization" not in finding.message


def test_a_dynamic_quantize_outside_every_delegate():
    parts = {"a": nn.Linear(64, 8), "b": nn.Linear(64, 8), "tokens": nn.Parameter(ROW[0] * 2)}
    model = Net(lambda m, x: m.a(x) + m.b(m.tokens), **parts)
    graph = tgv.read(recipes.lower_xnnpack(quantized(model, is_per_channel=True, is_dynamic=True)))
    assert ("warning", "stranded-quantize") in alarms(graph)
    assert [tensor.shape for tensor in graph.tensors if tensor.name == "b.weight"] == [(8, 64)]


def small_weights(spread, config, dtype=torch.half):
    model = nn.Sequential(nn.Linear(64, 8, bias=False))
    model[0].weight.data.normal_(0, spread)
    ao.quantize_(model.to(dtype), config)
    return export(model, (ROW[0].to(dtype),))


def by_hand(x, scale, zero_point):
    return ((x / scale).round() + zero_point).clamp(0, 255).to(torch.uint8)


def integers():
    return torch.randint(-8, 8, (4, 64), dtype=torch.int8)


def with_half_scales(m, x):
    return F.linear(x, QD.dequantize_per_channel(m.q, m.s, None, 0, -128, 127, torch.int8))


HEALTHY = {
    "small float16 weights": lambda: small_weights(0.002, ao.Int8WeightOnlyConfig()),
    "float16 scales by hand": lambda: program(
        with_half_scales, q=integers(), s=torch.full((4,), 3e-5, dtype=torch.half)
    ),
    "float8 in another format": lambda: program(
        lambda m, x: torch.ops.torchao.dequantize_affine_float8_non_decomposed(
            torch.ops.torchao.quantize_affine_float8_non_decomposed(x, m.s), m.s
        ).relu(),
        s=torch.tensor([[0.01], [0.02]]),
    ),
    "zeros in a concat": lambda: quantized(
        Net(lambda m, x: torch.cat([(x - x)[:, :2], x], 1)), ROW, qnn_quantizer()
    ),
    "zeros in a stack": lambda: program(
        lambda m, x: rounded(torch.stack([rounded(x * 0, 2**-23), rounded(x, 0.03)]), 0.03)
    ),
    "offset after the scale": lambda: program(
        lambda m, x: by_hand(x, 0.03, 128).float() * 0.03 - 128 * 0.03
    ),
    "scale folded with a gain": lambda: program(lambda m, x: by_hand(x.abs(), 0.03, 0) * 0.06),
    "pruned weight": lambda: program(
        lambda m, x: F.linear(x, m.mask * m.w),
        mask=torch.randint(0, 2, (4, 64), dtype=torch.uint8),
        w=torch.randn(4, 64).relu(),
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_model_gets_no_alarm(case):
    assert not alarms(HEALTHY[case]())


def test_the_float16_floor_of_torchao_loses_small_weights():
    config = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
    exported = small_weights(2e-5, config)
    assert exported.state_dict["0.weight"].scale.max() <= 2**-14
    assert alarms(exported) == [("warning", "scale-floor")]


@pytest.mark.parametrize("floor", [2**-20, 1e-6, 2**-12])
def test_tiny_weights_get_one_finding_on_any_floor(floor):
    observer = MinMaxObserver.with_args(eps=floor)
    model = faults.one(faults.dense(weight=1e-9))
    module = faults.xnnpack(
        model, is_per_channel=False, weight={"observer_or_fake_quant_ctr": observer}
    )
    found = [f.rule for f in tgv.check(module) if f.name == "fc.weight"]
    assert found == ["scale-floor"]


def test_each_result_of_a_split_is_judged_by_itself():
    def run(m, x):
        parts = rounded(x, 0.1).chunk(3, -1)
        return [rounded(part, scale) for part, scale in zip(parts, (0.1, 0.2, 0.4), strict=True)]

    (found,) = tgv.check(program(run))
    assert (found.rule, found.name) == ("moved-encoding", "chunk.1")
    assert "as in 1 other place" in found.message


def test_a_prepared_qnn_bias_is_only_uncalibrated():
    prepared = prepare_pt2e(export(nn.Sequential(nn.Linear(64, 4)), ROW).module(), qnn_quantizer())
    assert set(alarms(prepared)) == {("error", "uncalibrated")}


def test_mixed_mm_needs_its_scales_on_axis_0():
    import executorch.exir  # noqa: F401  (registers the op)

    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    x.meta["val"] = torch.empty(2, 4)
    given = x, graph.get_attr("q"), graph.get_attr("s"), None
    graph.output(graph.call_function(QD.mixed_mm.default, given))
    module = torch.fx.GraphModule({"q": integers(), "s": torch.rand(4) + 0.1}, graph)
    (weight,) = [tensor for tensor in tgv.read(module).tensors if tensor.encodings]
    assert weight.encodings[0].axis == 0
    assert not alarms(module)
