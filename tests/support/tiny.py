"""Short ways to build the small programs of a test, and to ask torch what they really do."""

import copy

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export import export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

QD = torch.ops.quantized_decomposed
ROW = (torch.randn(2, 64, generator=torch.Generator().manual_seed(7)),)


class Net(nn.Module):
    """`run(self, *inputs)` as a module. Tensors among the parts become buffers."""

    def __init__(self, run, /, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def program(run, inputs=ROW, /, **parts):
    return export(Net(run, **parts), inputs)


def qnn_quantizer(scheme="use_8a8w"):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(
        QuantDtype[scheme], is_conv_per_channel=True, is_linear_per_channel=True
    )
    return quantizer


def xnnpack_quantizer(model=None, **options):
    """Given a model without convolutions, it skips the seconds that looking for them takes."""
    from recipes import xnn_quantizer

    quantizer = xnn_quantizer(**options)
    if model and not any("Conv" in type(module).__name__ for module in model.modules()):
        patterns = quantizer.SUPPORTED_PATTERNS
        quantizer.SUPPORTED_PATTERNS = [each for each in patterns if "conv" not in each.name]
    return quantizer


def quantized(model, inputs=ROW, quantizer=None, **options):
    """By XNNPACK's quantizer with these options, unless another is given."""
    module = export(copy.deepcopy(model).eval(), inputs).module(check_guards=False)
    prepared = prepare_pt2e(module, quantizer or xnnpack_quantizer(model, **options))
    with torch.no_grad():
        prepared(*inputs)
    return export(convert_pt2e(prepared), inputs)


def edge(exported, **config):
    from executorch.exir import EdgeCompileConfig, to_edge

    return to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False, **config))


def rounded(x, scale, zero_point=0):
    given = scale, zero_point, -128, 127, torch.int8
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, *given), *given)


def named(graph, name):
    (tensor,) = [tensor for tensor in graph.tensors if tensor.name == name]
    return tensor


def shown(graph):
    return [op.kind for op in graph.ops if op.is_shown]


def precisions(graph):
    return [(op.kind, op.precision) for op in graph.ops if op.role == "compute"]


def alarms(source):
    return [(f.severity, f.rule) for f in tgv.check(source) if f.severity != "info"]


def decoded(encoding, stored):
    """The real values that an encoding claims for stored ones, by the documented meaning."""
    stored = np.asarray(torch.as_tensor(stored).double())
    steps = encoding.block or [1 if a == encoding.axis else n for a, n in enumerate(stored.shape)]
    counts = [-(-size // step) for size, step in zip(stored.shape, steps, strict=True)]
    whole = tuple(map(slice, stored.shape))
    scales, zero_points = (
        np.kron(np.reshape(numbers, counts), np.ones(steps))[whole]
        for numbers in (encoding.scales, encoding.zero_points)
    )
    return torch.from_numpy((stored - zero_points) * scales).float()
