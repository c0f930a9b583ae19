"""`measure` gives the error of the op that the program runs, not that of an ideal one."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from interpreted import sqnr
from recipes import Fn
from torch import nn
from torch.export import export
from torchao.quantization import pt2e, quant_primitives

import torchgraphviz as tgv

qd = torch.ops.quantized_decomposed
SIXTEEN_BITS = (8 / 65535, 32768, 0, 65535, torch.int32)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def sixteen_bits(m, x):
    stored = qd.quantize_per_tensor(x, *SIXTEEN_BITS)
    return qd.dequantize_per_tensor(stored, *SIXTEEN_BITS, out_dtype=x.dtype)


def float16_overflow():
    return Fn(sixteen_bits), torch.linspace(-4, 4, 1000).half()


def switched_off():
    fake = pt2e.FusedMovingAvgObsFakeQuantize()
    fake(noise(2, 64)), fake.disable_observer(), fake.disable_fake_quant()
    return Fn(lambda m, x: m.fake(x), fake=fake), noise(2, 64)


def fractional_zero_point():
    def run(m, x):
        return torch.fake_quantize_per_channel_affine(x, m.s, m.z, 0, 0, 3)

    x = (noise(8, 64).round().clamp(-1, 2) - 0.5) / 2 + noise(64, 8).T / 100
    return Fn(run, s=torch.full((8,), 0.5), z=torch.full((8,), 1.5)), x


def bfloat16_output():
    return Fn(sixteen_bits), noise(1000).clamp(-3, 3).bfloat16()


def bfloat16_affine():
    def run(m, x):
        given = ((1, 32), m.s, m.z, torch.int8)
        stored = quant_primitives.quantize_affine(x, *given)
        return quant_primitives.dequantize_affine(stored, *given, output_dtype=x.dtype)

    scales, zeros = torch.full((8, 2), 0.027).bfloat16(), torch.zeros(8, 2, dtype=torch.int8)
    return Fn(run, s=scales, z=zeros), noise(8, 64).bfloat16()


def learnable_zero_point():
    def run(m, x):
        return torch._fake_quantize_learnable_per_tensor_affine(x, m.s, m.z, 0, 15)

    return Fn(run, s=torch.tensor([0.25]), z=torch.tensor([21.4])), noise(500) - 2


def switched_off_by_an_argument():
    def run(m, x):
        op = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return op(x, m.s, m.z, m.on, -8, 7)[0]

    zero = torch.zeros(1, dtype=torch.int32)
    return Fn(run, s=torch.tensor([0.25]), z=zero, on=zero.long()), noise(500)


def fused_symmetric_scale():
    """The fused op works out its scale afresh, and not quite as its observer does."""
    given = {"quant_min": -8, "quant_max": 7, "dtype": torch.int8}
    fake = pt2e.FusedMovingAvgObsFakeQuantize(qscheme=torch.per_tensor_symmetric, **given)
    fake(noise(500)), fake.disable_observer()
    fake.activation_post_process.max_val.mul_(3)
    return Fn(lambda m, x: m.fake(x), fake=fake), noise(500)


CASES = [
    *(float16_overflow, switched_off, fractional_zero_point, bfloat16_output, bfloat16_affine),
    *(learnable_zero_point, switched_off_by_an_argument, fused_symmetric_scale),
]


@pytest.mark.parametrize("case", CASES)
def test_local_error_is_that_of_calling_the_model(case):
    model, x = case()
    (found,) = tgv.measure(export(model, (x,)), (x,)).tensors
    result = model(x)
    expected = sqnr(x, result) if result.isfinite().all() else -math.inf
    assert found.local_sqnr_db == pytest.approx(expected, abs=1e-3)


def test_a_weight_has_the_error_of_its_dequantize():
    weight = noise(8, 64).clamp(-3, 3)
    stored = qd.quantize_per_tensor(weight, *SIXTEEN_BITS)

    def restored(m):
        return qd.dequantize_per_tensor(m.weight, *SIXTEEN_BITS, out_dtype=torch.bfloat16)

    model, x = (
        Fn(lambda m, x: nn.functional.linear(x, restored(m)), weight=stored),
        noise(2, 64).bfloat16(),
    )
    original = Fn(lambda m, x: nn.functional.linear(x.float(), m.weight), weight=weight)
    (found,) = tgv.measure(export(model, (x,)), (x,), reference=export(original, (x,))).tensors
    assert found.local_sqnr_db == pytest.approx(sqnr(weight, restored(model)), abs=1e-3)


def test_a_dequantize_that_overflows_float16_is_an_error():
    for case, expected in ((float16_overflow, ["error"]), (bfloat16_output, [])):
        model, x = case()
        findings = tgv.check(export(model, (x,)))
        assert [f.severity for f in findings if f.rule == "dequantize-overflow"] == expected


def test_a_fake_quantize_that_is_off_says_so():
    model, x = switched_off()
    program = export(model, (x,))
    assert (
        "off" in str(tgv.read(program))
        and tgv.measure(program, (x,)).tensors[0].clipped_share is None
    )


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_fake_quantize_that_still_learns_keeps_the_scale_that_was_read(is_exported):
    fake, x = pt2e.FusedMovingAvgObsFakeQuantize(averaging_constant=0.5), noise(500)
    fake(x)
    graph = torch.fx.Graph()
    graph.output(graph.call_module("fake", (graph.placeholder("x"),)))
    program = torch.fx.GraphModule({"fake": fake}, graph)
    program = export(program, (x,)) if is_exported else program
    (found,) = tgv.measure(program, [(3 * x,)] * 2).tensors
    fake.disable_observer()
    assert found.local_sqnr_db == pytest.approx(sqnr(3 * x, fake(3 * x)), abs=1e-3)


def test_blocks_that_do_not_divide_the_width_are_measured():
    from torchgraphviz.ir import Encoding
    from torchgraphviz.run.engine.grids import grid_of

    x, scales = noise(4, 80), torch.rand(4, 3) / 4 + 0.1
    numbers = scales.flatten().numpy(), torch.zeros(12).numpy()
    grid = grid_of(Encoding("per-block", "int8", -8, 7, *numbers, block=(1, 32)), x)
    each = scales.repeat_interleave(32, 1)[:, :80]
    torch.testing.assert_close(grid.nearest(x), (x / each).round().clamp(-8, 7) * each)
