"""A weight's encoding gives back the value that its layer reads, or it is unreadable."""

import random

import pytest
import torch
from tiny import QD, ROW, Net, alarms, decoded, named, program, quantized, shown
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao import quantization as ao

import torchgraphviz as tgv

IDENTITY = torch.eye(64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def parts():
    return {
        "q": torch.randint(-8, 8, (4, 64), dtype=torch.int8),
        "u": torch.randint(0, 16, (4, 64), dtype=torch.uint8),
        "wide": torch.randint(-999, 999, (4, 64), dtype=torch.int16),
        "s": torch.rand(4, 1) / 10 + 0.01,
        "z": torch.randint(-3, 4, (4, 1), dtype=torch.int8),
        "low": -torch.rand(4, 1),
        "groups": torch.rand(4, 2) / 10 + 0.01,
        "columns": torch.rand(64) + 0.5,
        "book": torch.randn(16),
    }


# Each layer is linear in x, so running it on the identity gives the weight that it really reads.
READABLE = {
    "float zero point": ("u", lambda m, x: F.linear(x, m.u.float() * m.s + m.low)),
    "scale first": ("q", lambda m, x: F.linear(x, m.s * (m.q - m.z))),
    "divided": ("q", lambda m, x: F.linear(x, m.q.float() / m.s)),
    "two factors": ("q", lambda m, x: F.linear(x, m.q.float() * m.s * 2)),
    "offset after": ("q", lambda m, x: F.linear(x, m.q * m.s - m.z * m.s)),
    "offset added": ("q", lambda m, x: F.linear(x, (m.q.float() + 3) * m.s)),
    "reversed": ("u", lambda m, x: F.linear(x, (8 - m.u.float()) * m.s)),
    "addcmul": ("q", lambda m, x: F.linear(x, torch.addcmul(m.low, m.q.float(), m.s))),
    "sixteen bits": ("wide", lambda m, x: F.linear(x, m.wide.float() * m.s)),
    "transposed": ("q", lambda m, x: x @ (m.q.T.float() * m.s.T)),
    "by column": ("q", lambda m, x: F.linear(x, m.q * m.columns)),
    "repeated": ("q", lambda m, x: F.linear(x, m.q * m.groups.repeat_interleave(32, 1))),
    "flat groups": (
        "q",
        lambda m, x: F.linear(x, (m.q.view(-1, 32) * m.groups.view(-1, 1)).view(4, 64)),
    ),
    "after the product": ("q", lambda m, x: F.linear(x, m.q.float()) * m.s.flatten()),
    "shift, then after": ("u", lambda m, x: m.s.T * F.linear(x, m.u.float() - 8)),
    "after a convolution": (
        "q",
        lambda m, x: (F.conv1d(x[..., None], m.q[..., None].float()) * m.s)[..., 0],
    ),
    "int8 kernel": ("q", lambda m, x: torch.ops.aten._weight_int8pack_mm(x, m.q, m.s.flatten())),
    "group scales in one column": (
        "q",
        lambda m, x: F.linear(
            x,
            QD.dequantize_per_channel_group(
                m.q, m.groups.view(8, 1), None, -8, 7, torch.int8, 32, torch.float32
            ),
        ),
    ),
}
UNREADABLE = {
    "codebook": ("u", lambda m, x: F.linear(x, m.book[m.u.long()])),
    "nibbles": ("u", lambda m, x: F.linear(x, ((m.u & 3).float() - 2) * m.s)),
    "wraps round": ("u", lambda m, x: F.linear(x, (m.u - 8).float() * m.s)),
    "rows and columns": ("q", lambda m, x: F.linear(x, m.q * m.s * m.columns)),
    "no scale": ("q", lambda m, x: F.linear(x, m.q.float())),
    "half of it": ("q", lambda m, x: F.linear(x, m.q[:2].float() * m.s[:2])),
    "bias scaled too": ("q", lambda m, x: F.linear(x, m.q.float(), m.low[:, 0]) * m.s[:, 0]),
    "computed scale": ("q", lambda m, x: F.linear(x, m.q * m.s.exp())),
    "unknown op": ("q", lambda m, x: torch.kron(x[:, :2], m.q)),
}


def assert_gives_back(weight, stored, real):
    (encoding,) = weight.encodings
    torch.testing.assert_close(decoded(encoding, stored), real, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("form", READABLE)
def test_the_encoding_gives_what_the_layer_reads(form):
    name, run = READABLE[form]
    model = Net(run, **parts())
    graph = tgv.read(export(model, ROW))
    assert_gives_back(named(graph, name), getattr(model, name), model(IDENTITY).T)
    assert not [alarm for alarm in alarms(graph) if alarm[0] == "error"]


@pytest.mark.parametrize("form", UNREADABLE)
def test_what_is_not_proved_is_unreadable(form):
    name, run = UNREADABLE[form]
    (encoding,) = named(tgv.read(program(run, **parts())), name).encodings
    assert encoding.scheme == "unreadable" and encoding.note


STEPS = (
    lambda m, w: w * m.s,
    lambda m, w: w / m.s,
    lambda m, w: 0.5 * w,
    lambda m, w: w - m.z,
    lambda m, w: m.low - w,
    lambda m, w: torch.add(w, m.low, alpha=3),
    lambda m, w: -w,
    lambda m, w: (w.T * m.s.T).T,
    lambda m, w: (w.reshape(4, 2, 32) * m.groups[..., None]).flatten(1),
    lambda m, w: w.double().float(),
    lambda m, w: w + m.columns,
    lambda m, w: w.abs(),
)


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_steps_is_exact_or_unreadable(seed):
    steps = random.Random(seed).choices(STEPS, k=1 + seed % 4)

    def run(m, x):
        weight = m.q.float()
        for step in steps:
            weight = step(m, weight)
        return F.linear(x, weight)

    model = Net(run, **parts())
    weight = named(tgv.read(export(model, ROW)), "q")
    if weight.encodings[0].scheme != "unreadable":
        real = model(IDENTITY).T
        found = decoded(weight.encodings[0], model.q)
        torch.testing.assert_close(found, real, rtol=1e-4, atol=1e-5 * float(real.abs().max()))


def test_the_int4_kernel():
    stored = torch.randint(0, 16, (16, 64), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(stored, 1)
    model = Net(
        lambda m, x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, m.q, 32, m.pairs),
        q=packed,
        pairs=torch.rand(2, 16, 2) + 0.1,
    )
    weight = named(tgv.read(export(model, ROW)), "q")
    assert (weight.shape, weight.encodings[0].bits) == ((16, 64), 4)
    assert_gives_back(weight, stored, model(IDENTITY).T)


def with_weight(weight):
    model = nn.Sequential(nn.Linear(*reversed(weight.shape), bias=False))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return named(tgv.read(export(model, (torch.randn(2, weight.shape[1]),))), "0.weight")


def test_a_reduced_range():
    weight = ao.Int8Tensor.from_hp(torch.randn(32, 64), ao.PerRow(), reduce_range=True)
    (encoding,) = with_weight(weight).encodings
    assert (encoding.qmin, encoding.qmax, encoding.bits) == (-64, 63, 7)
    assert int(weight.qdata.min()) >= -64 and int(weight.qdata.max()) == 63


def test_float8_blocks():
    weight = ao.Float8Tensor.from_hp(torch.randn(256, 256), granularity=ao.PerBlock([128, 128]))
    assert_gives_back(with_weight(weight), weight.qdata, weight.dequantize())


def test_float8_by_default():
    def run(m, x):
        stored = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, m.s)
        return torch.ops.torchao.dequantize_affine_float8_non_decomposed(stored, m.s)

    graph = tgv.read(program(run, s=torch.tensor([0.01])))
    assert [e.dtype for e in named(graph, "inputs_0").encodings] == ["float8_e4m3fn"]
    assert not tgv.check(graph)


def test_a_static_activation_of_torchao():
    model = nn.Sequential(nn.Linear(64, 32))
    scale, granularity = torch.tensor([[0.05]]), ao.PerTensor()
    config = ao.Int8StaticActivationInt8WeightConfig(act_quant_scale=scale, granularity=granularity)
    ao.quantize_(model, config)
    graph = tgv.read(export(model, ROW))
    assert named(graph, "input").encodings[0].scales.tolist() == scale[0].tolist()
    assert_gives_back(named(graph, "0.weight"), model[0].weight.qdata, model[0].weight.dequantize())
    assert not alarms(graph)


def test_an_mx_weight_is_unreadable():
    from executorch.extension.llm.export.mx import ExportableMXConfig

    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    ao.quantize_(model, ExportableMXConfig())
    assert named(tgv.read(export(model, ROW)), "0.weight").encodings[0].scheme == "unreadable"


def test_the_int8_linear_and_the_static_cache_of_executorchs_llama():
    from executorch.examples.models.llama.source_transformation import custom_kv_cache, quantize

    layer = nn.Sequential(nn.Linear(64, 4, bias=False))
    model = quantize.WeightOnlyInt8QuantHandler(layer).quantized_model()
    graph = tgv.read(export(model, ROW))
    assert_gives_back(named(graph, "0.weight"), model[0].weight, model(IDENTITY).T)
    assert shown(graph) == ["linear"]

    cache = custom_kv_cache.StaticQuantizedKVCache(1, 8, 2, 4, use_custom_update_cache_op=False)
    cache.k_cache_scales.uniform_(0.01, 0.1)
    inputs = torch.tensor([0]), torch.randn(1, 2, 1, 4), torch.randn(1, 2, 1, 4)
    graph = tgv.read(program(lambda m, *given: m.cache.update(*given), inputs, cache=cache))
    for name in ("k_cache", "v_cache"):
        (encoding,) = named(graph, f"cache.{name}").encodings
        assert (encoding.scheme, encoding.axis) == ("per-channel", 3)
        assert encoding.scales.tolist() == getattr(cache, f"{name}_scales").flatten().tolist()
    assert shown(graph).count("transpose") == 4


def test_blocks_that_do_not_divide_the_width_are_checked():
    q, scales = torch.randint(-8, 8, (4, 80), dtype=torch.int8), torch.full((4, 3), 0.1)
    q[1, 64:], scales[1, 2] = 0, 0

    def run(m, x):
        return x @ torch.ops.torchao.dequantize_affine(m.q, (1, 16), m.s, None, torch.int8).T

    module = program(run, (torch.ones(1, 80),), q=q, s=torch.ones(4, 5)).module()
    node = next(node for node in module.graph.nodes if "dequantize" in str(node.target))
    node.update_arg(1, (1, 32))
    module.s = scales
    (finding,) = tgv.check(module)
    assert "(5), where every value is 0" in finding.message


def test_a_transformer_keeps_the_names_of_its_weights():
    transformer = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True)
    inputs = torch.randn(1, 4, 8), torch.randn(1, 3, 8)
    model = Net(lambda m, x, y: m.t(x, y), t=transformer)
    graph = tgv.read(quantized(model, inputs, is_per_channel=True))
    expected = {name: each for name, each in model.named_parameters() if each.ndim == 2}
    joined = expected.pop(name := "t.decoder.layers.0.multihead_attn.in_proj_weight")
    expected |= {f"{name}[0:8]": joined[:8], f"{name}[8:24]": joined[8:]}
    weights = {t.name: t for t in graph.tensors if t.is_weight and t.encodings}
    assert sorted(weights) == sorted(expected)
    for name, weight in weights.items():
        found = decoded(weight.encodings[0], weight.values.load().copy())
        torch.testing.assert_close(found, expected[name], rtol=0, atol=0.01)


def test_a_rounding_whose_clamp_is_spelled_with_where_is_unreadable_and_not_float():
    """Brevitas computes its scales in the graph, and clamps in this way."""

    def rounded(x, scale, zero):
        steps, top = (x / scale + zero).round(), scale.new_tensor(127)
        steps = torch.where(steps > top, top, steps)
        return (torch.where(steps < -top, -top, steps) - zero) * scale

    def run(m, x):
        weight = rounded(m.weight, m.weight.abs().max() / 127, m.zero)
        return F.linear(rounded(x, m.scale, m.zero), weight)

    parts = {"scale": torch.tensor(0.1), "zero": torch.tensor(0.0)}
    exported = export(Net(run, weight=nn.Parameter(torch.randn(4, 64)), **parts), (IDENTITY,))
    (linear,) = (op for op in tgv.read(exported).ops if op.kind == "linear")
    assert [each.encoding.scheme for each in linear.operands] == ["unreadable"] * 2
    assert [f.rule for f in tgv.check(exported) if f.severity != "info"] == ["unreadable"] * 2


def test_model_optimizers_op_is_unreadable_and_not_float():
    @torch.library.custom_op("tensorrt::quantize_op", mutates_args=())
    def quantize(input: torch.Tensor, amax: torch.Tensor, num_bits: int) -> torch.Tensor:
        return input.clone()

    quantize.register_fake(lambda input, *_: torch.empty_like(input))
    model = Net(lambda m, x: quantize(x, m.amax, 8).relu(), amax=torch.tensor(3.0))
    findings = tgv.check(export(model, (IDENTITY,)))
    assert [(f.rule, f.name) for f in findings if f.rule != "not-checked"] == [
        ("unreadable", "quantize_op")
    ]


def test_unpacking_four_bits_is_not_counted_as_compute():
    """NNCF stores two values in a byte."""

    def run(m, x):
        values = torch.stack([m.packed & 15, m.packed >> 4], -1).reshape(4, 2, 32)
        return F.linear(x, ((values.float() - 8) * m.scales).reshape(4, 64))

    packed = torch.randint(256, (128, 1), dtype=torch.uint8)
    exported = export(Net(run, packed=packed, scales=torch.rand(4, 2, 1)), (IDENTITY,))
    report = tgv.draw_graph(exported, "packed.dot")
    assert "(0 of 1 compute op) · 1 op of unknown precision · 1 warning" in report.headline
    assert "multiply-adds" not in report.headline
