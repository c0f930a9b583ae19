"""Small models with one fault each, from real quantizers wherever one can be made to produce it."""

from dataclasses import replace

import recipes
import torch
import torch.ao.quantization.fx._decomposed
from recipes import Fn
from torch import nn
from torch.export import export

QD = torch.ops.quantized_decomposed


def data(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def dense(inputs=8, outputs=8, weight=1.0, rows=slice(None), bias=None, seed=0):
    """A Linear whose `rows` are multiplied by `weight`, and have `bias` if that is given."""
    torch.manual_seed(seed)
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight[rows] *= weight
        if bias is not None:
            layer.bias[rows] = bias
    return layer


def one(layer):
    return Fn(lambda m, x: m.fc(x), fc=layer)


def xnnpack(
    model,
    x=None,
    *,
    only=(),
    linears_only=False,
    calibrate=True,
    activation=None,
    weight=None,
    **options,
):
    """A converted GraphModule. `activation` and `weight` override fields of the default specs."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    config = xq.get_symmetric_quantization_config(**{"is_per_channel": True, **options})
    if not options.get("is_dynamic"):
        fields = {"observer_or_fake_quant_ctr": MinMaxObserver.with_args(eps=2**-12)}
        spec = replace(config.input_activation, **fields | (activation or {}))
        config = replace(config, input_activation=spec, output_activation=spec)
    config = replace(config, weight=replace(config.weight, **weight or {}))
    quantizer = xq.XNNPACKQuantizer()
    # Looking for convolutions takes seconds, and these models have none.
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "conv" not in p.name]
    for name in only:
        quantizer.set_module_name(name, config)
    if linears_only:
        quantizer.set_operator_type(torch.ops.aten.linear.default, config)
        quantizer.transform_for_annotation = lambda module: module
    elif not only:
        quantizer.set_global(config)
    x = data(16, 8) if x is None else x
    return convert_pt2e(
        recipes.prepare(quantizer, lambda: (model.eval(), (x,)), calibrate=calibrate)
    )


def qnn(model, x=None, **options):
    x = data(16, 8) if x is None else x
    return export(recipes.qnn_converted(lambda: (model.eval(), (x,)), **options), (x,))


def exported(module, x=None):
    return export(module, (data(16, 8) if x is None else x,))


def nodes(module, word):
    return [node for node in module.graph.nodes if f".{word}" in str(node.target)]


def with_unequal_pair(scale=1.0, zero_point=0):
    """As a faulty pass would leave it: the last DQ no longer agrees with its Q."""
    module = xnnpack(one(dense()))
    last = nodes(module, "dequantize_per_tensor")[-1]
    last.update_arg(1, last.args[1] * scale)
    last.update_arg(2, last.args[2] + zero_point)
    module.recompile()
    return module


def pair(scale=0.1, zero_point=0, qmin=-128, qmax=127):
    """Written out, since observers refuse these parameters."""
    module = exported(Fn(lambda m, x: round_trip(x, 0.1).neg())).module()
    for node in nodes(module, "quantize_per_tensor") + nodes(module, "dequantize_per_tensor"):
        node.args = (node.args[0], scale, zero_point, qmin, qmax, torch.int8)
    return module


def round_trip(x, scale, zero_point=0):
    parameters = scale, zero_point, -128, 127, torch.int8
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, *parameters), *parameters)


def stored(scales, zero_points=None, group=None):
    """A linear whose weight has these scales, as a checkpoint converter would write it."""
    values = (data(len(scales), 8) * 3).clamp(-7, 7).to(torch.int8)

    def run(m, x):
        zeros = None if zero_points is None else m.z
        if group:
            w = QD.dequantize_per_channel_group(
                m.w, m.s, zeros, -8, 7, torch.int8, group, torch.float32
            )
        else:
            w = QD.dequantize_per_channel(m.w, m.s, zeros, 0, -127, 127, torch.int8)
        return nn.functional.linear(x, w)

    return exported(Fn(run, w=values, s=scales, z=zero_points))


def scales_with(value, index=3, shape=(8,), dtype=torch.float32):
    scales = torch.full(shape, 0.01, dtype=dtype)
    scales.view(-1)[index] = value
    return scales


def with_too_few_scales():
    module = xnnpack(one(dense()))
    module._scale_0, module._zero_point_0 = module._scale_0[:5], module._zero_point_0[:5]
    return module


def quantizing_integers():
    module = exported(Fn(lambda m, x: round_trip(x.long().float(), 0.5))).module()
    quantize = nodes(module, "quantize_per_tensor")[0]
    quantize.update_arg(0, quantize.args[0].args[0])
    return module


def without_eps(layer):
    from torchao.quantization.pt2e import PerChannelMinMaxObserver

    observer = PerChannelMinMaxObserver.with_args(eps=0.0)
    return xnnpack(one(layer), weight={"observer_or_fake_quant_ctr": observer})


def pixels():
    x = torch.arange(256.0).reshape(32, 8)
    return xnnpack(
        one(dense()), x, activation={"dtype": torch.uint8, "quant_min": 0, "quant_max": 255}
    )


def three_layers(between=lambda x: x):
    layers = {name: dense(seed=seed) for seed, name in enumerate("abc")}
    return Fn(lambda m, x: m.c(m.b(between(m.a(x)))), **layers)


def partly_calibrated():
    module = xnnpack(three_layers())
    for word in ("quantize_per_tensor", "dequantize_per_tensor"):
        node = nodes(module, word)[-1]
        node.args = (node.args[0], 1.0, 0, *node.args[3:])
    return module


def attention():
    return Fn(lambda m, x: m.fc(x).exp() @ x.cos().T, fc=dense())


def one_product_skipped():
    def run(m, x):
        return round_trip(round_trip(x, 0.1) @ round_trip(x.T, 0.1), 0.2), x.exp() @ x.cos().T

    return exported(Fn(run))


def masked_softmax(fill):
    mask = torch.zeros(16, 8)
    mask[:, 5:] = fill
    return xnnpack(Fn(lambda m, x: (m.fc(x) + m.mask).softmax(-1), fc=dense(), mask=mask))


def detection_head(box_size, scores=torch.sigmoid):
    """Boxes in pixels joined to probabilities, as in YOLO."""
    parts = {"box": dense(weight=box_size), "score": dense(seed=1)}
    return Fn(lambda m, x: torch.cat([m.box(x), scores(m.score(x))], 1), **parts)


def joined(first_scale, shared_scale):
    def run(m, x):
        parts = [round_trip(x.sin(), first_scale), round_trip(x.exp(), shared_scale / 2)]
        return round_trip(torch.cat(parts), shared_scale)

    return exported(Fn(run))


def dead_channel(bias, relu=False):
    layer = dense(weight=1e-9, rows=[2], bias=bias)
    return Fn(lambda m, x: m.fc(x).relu(), fc=layer) if relu else one(layer)


def shared_bias(gain):
    """One bias, whose scale can suit only one of the two inputs."""
    return qnn(Fn(lambda m, x: m.fc(x) + m.fc(x * gain), fc=dense()))


def sliced():
    return Fn(lambda m, x: m.b(m.a(x)[:, :2]), a=dense(weight=0.1, rows=[0, 1]), b=dense(2))


def transposed_conv(axis, groups=1):
    def run(m, x):
        w = QD.dequantize_per_channel(m.w, m.s, None, axis, -127, 127, torch.int8)
        return nn.functional.conv_transpose1d(x, w, groups=groups)

    parts = {"w": torch.ones(4, 4, 3, dtype=torch.int8), "s": torch.full((4,), 0.01)}
    return exported(Fn(run, **parts), data(1, 4, 5))


def silent_layer(gain):
    """The ReLU gave only zeros in calibration, so the output scale is the floor, 2^-12."""
    layer = dense(weight=gain, bias=-1e4 * gain)
    return xnnpack(Fn(lambda m, x: m.fc(x).relu(), fc=layer), data(16, 8) * 400)


def tied(is_tied=True):
    model, (ids,) = recipes.tied()
    if not is_tied:
        model[1].weight = nn.Parameter(data(10, 4))
    return xnnpack(model, ids)
