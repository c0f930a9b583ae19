"""Seeded random models, quantized by the real XNNPACK and QNN quantizers."""

import copy
import random

import torch
from tiny import xnnpack_quantizer
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

W = 8  # every value is [batch, W, W], so that any step can follow any other

LAYERS = {
    "linear": lambda r: nn.Linear(W, W, bias=r.random() < 0.7),
    "conv1d": lambda r: nn.Conv1d(W, W, 3, padding=1, groups=r.choice([1, 2, W])),
    "conv2d": lambda r: nn.Conv2d(W, W, (3, 1), padding=(1, 0), bias=r.random() < 0.7),
    "deconv": lambda r: nn.ConvTranspose2d(W, W, 1),
    "convbn": lambda r: nn.Sequential(nn.Conv2d(W, W, 1, bias=r.random() < 0.5), nn.BatchNorm2d(W)),
    "norm": lambda r: nn.LayerNorm(W),
    "prelu": lambda r: nn.PReLU(W),
    "embed": lambda r: nn.Embedding(W, W),
    "functional": lambda r: Functional(),
    "two_weights": lambda r: TwoWeights(),
}
PLAIN = {
    "relu": lambda a, b: a.relu(),
    "relu_": lambda a, b: (a + b).relu_(),
    "add": lambda a, b: a + b,
    "add_": lambda a, b: (a * b).add_(b),
    "self_add": lambda a, b: a + a,
    "mul": lambda a, b: a * b,
    "sub": lambda a, b: a - b,
    "add_number": lambda a, b: a + 1.5,
    "mul_number": lambda a, b: a * 0.25,
    "sigmoid": lambda a, b: a.sigmoid(),
    "gelu": lambda a, b: F.gelu(a),
    "hardtanh": lambda a, b: F.hardtanh(a),
    "softmax": lambda a, b: a.softmax(-1),
    "transpose": lambda a, b: a.transpose(1, 2),
    "permute": lambda a, b: a.permute(0, 2, 1).contiguous(),
    "view": lambda a, b: a.reshape(-1, W * W).view(-1, W, W),
    "cat": lambda a, b: torch.cat([a[:, : W // 2], b[:, W // 2 :]], 1),
    "cat_empty": lambda a, b: torch.cat([a, b[:, :0]], 1),
    "chunk": lambda a, b: torch.cat(a.chunk(2, -1)[::-1], -1),
    "unbind": lambda a, b: torch.stack(a.unbind(1), 2),
    "bmm": lambda a, b: a @ b,
    "mean": lambda a, b: a - b.mean(-1, keepdim=True),
    "scalar": lambda a, b: a * b.mean(),
    "pool": lambda a, b: F.max_pool2d(a.unsqueeze(1), 3, 1, 1).squeeze(1),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "cast": lambda a, b: a.double().to(b.dtype),
    "cast_int": lambda a, b: (a * 4).to(torch.int16).to(b.dtype),
    "slice_write": lambda a, b: write_slice(a, b),
    "sort": lambda a, b: a.sort(-1)[0],
    "dropout": lambda a, b: F.dropout(a, 0.1, False),
    "pad": lambda a, b: F.pad(a, (1, 0))[..., :W],
}
OTHER = ["again", "tied", "parameter", "scalar_buffer", "state"]
OUTPUTS = ["one", "one", "tuple", "dict", "repeat", "input", "argmax", "scalar", "empty", "none"]
QUANTIZERS = ["x", "x_channel", "x_channel", "x_dynamic", "q8", "q8_tensor", "q16", "q16a4"]


def write_slice(a, b):
    out = a.clone()
    out[:, :2] = b[:, :2]
    return out


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(W, W) / 3)

    def forward(self, x):
        return F.linear(x, self.kernel)


class TwoWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(W, W) / 3) for _ in "12")

    def forward(self, x):
        return F.linear(F.linear(x, self.up).relu(), self.down)


class RandomModel(nn.Module):
    def __init__(self, r, kinds):
        super().__init__()
        self.steps, self.layers, self.inputs = [], nn.ModuleDict(), r.choice([1, 1, 2])
        for i in range(r.randint(2, 8)):
            count = self.inputs + i
            a = count - 1 if r.random() < 0.75 else r.randrange(count)
            kind, key = r.choice(kinds), f"m{i}"
            earlier = [s for s in self.steps if s[0] in LAYERS]
            linears = [s for s in earlier if s[0] == "linear"]
            if kind == "again" and earlier:
                kind, key = r.choice(earlier)[:2]
            elif kind in ("again", "tied"):
                self.layers[key] = nn.Linear(W, W)
                if kind == "tied" and linears:
                    self.layers[key].weight = self.layers[r.choice(linears)[1]].weight
                kind = "linear"
            elif kind in LAYERS:
                self.layers[key] = LAYERS[kind](r)
            elif kind == "parameter":
                setattr(self, key, nn.Parameter(torch.randn(W, W)))
            elif kind in ("scalar_buffer", "state"):
                self.register_buffer(key, torch.rand(() if kind == "scalar_buffer" else (W,)) + 0.5)
            self.steps.append((kind, key, a, r.randrange(count)))
        self.output, self.other = r.choice(OUTPUTS), r.randrange(len(self.steps))
        for layer in self.modules():
            if isinstance(layer, nn.LayerNorm | nn.PReLU):
                for p in layer.parameters():
                    nn.init.uniform_(p, 0.2, 1.5)

    def forward(self, x, y=None):
        values = [x] if y is None else [x, y]
        for kind, key, a, b in self.steps:
            a, b = values[a], values[b]
            if kind in PLAIN:
                out = PLAIN[kind](a, b)
            elif kind in ("conv2d", "deconv", "convbn"):
                out = self.layers[key](a.unsqueeze(-1)).squeeze(-1)
            elif kind == "embed":
                out = self.layers[key](a.argmax(-1))
            elif kind in LAYERS:
                out = self.layers[key](a)
            elif kind == "state":
                getattr(self, key).add_(a.detach().mean((0, 1)))
                out = a + getattr(self, key)
            else:
                out = a * getattr(self, key)
            values.append(out)
        last, other = values[-1], values[self.inputs + self.other]
        if self.output == "dict":
            return {"last": last, "other": other}
        second = {
            "tuple": lambda: other,
            "repeat": lambda: last,
            "input": lambda: x,
            "none": lambda: None,
            "argmax": lambda: other.argmax(-1),
            "scalar": lambda: other.sum(),
            "empty": lambda: other[:, :0],
        }.get(self.output)
        return (last, second()) if second else last


def make_quantizer(name, model):
    if name.startswith("x"):
        return xnnpack_quantizer(model, is_per_channel=name != "x", is_dynamic=name == "x_dynamic")
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    dtype = {"q16": QuantDtype.use_16a8w, "q16a4": QuantDtype.use_16a4w}.get(
        name, QuantDtype.use_8a8w
    )
    quantizer, by_channel = QnnQuantizer(), name != "q8_tensor"
    quantizer.set_default_quant_config(
        dtype, is_conv_per_channel=by_channel, is_linear_per_channel=by_channel
    )
    return quantizer


def build(seed):
    """Returns a description, the float model, its inputs and the quantized ExportedProgram."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(
        r, [*LAYERS, *LAYERS, "linear", "linear", *PLAIN, *OTHER, "again", "tied"]
    ).eval()
    dtype = r.choice([torch.float32] * 6 + [torch.bfloat16, torch.float16])
    quantizer, is_dynamic, fold = r.choice(QUANTIZERS), r.random() < 0.3, r.random() < 0.85
    model.to(dtype)
    inputs = tuple(torch.randn(3, W, W, dtype=dtype) for _ in range(model.inputs))
    shapes = tuple({0: torch.export.Dim.AUTO} for _ in inputs) if is_dynamic else None
    steps = [step[0] for step in model.steps]
    about = f"{quantizer} {dtype} dynamic={is_dynamic} fold={fold} {model.output} {steps}"
    exported = torch.export.export(copy.deepcopy(model), inputs, dynamic_shapes=shapes)
    prepared = prepare_pt2e(exported.module(check_guards=False), make_quantizer(quantizer, model))
    with torch.no_grad():
        prepared(*inputs)
    program = torch.export.export(
        convert_pt2e(prepared, fold_quantize=fold), inputs, dynamic_shapes=shapes
    )
    return about, model, inputs, program
