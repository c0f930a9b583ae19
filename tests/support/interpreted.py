"""Values from torch's own interpreter, and the small models that the tests of running share."""

import functools
import math

import models
import torch
from torch import nn
from torch.export import export


def values(program, *inputs):
    """Every node's value by name, as it was when computed."""
    weights, given, found = {**program.state_dict, **program.constants}, iter(inputs), {}

    class Keeping(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            found[node.name] = value.clone() if type(value) is torch.Tensor else value
            return value

    specs = program.graph_signature.input_specs
    arguments = [weights[spec.target] if spec.target else next(given) for spec in specs]
    with torch.no_grad():
        Keeping(program.graph_module).run(*arguments)
    return found


def sqnr(truth, values):
    truth, values = truth.detach().double(), values.detach().double()
    noise = (truth - values).square().sum().item()
    return 10 * math.log10(truth.square().sum().item() / noise) if noise else math.inf


def requantized(x, scale, zero_point=0):
    """Through the real Q and DQ ops."""
    import torch.ao.quantization.fx._decomposed

    ops, given = torch.ops.quantized_decomposed, (scale, zero_point, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *given), *given)


class Decoder(nn.Module):
    """One layer, with a multi-output op and in-place ops on views."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 32), nn.LayerNorm(32)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 11)

    def forward(self, tokens):
        x = self.embedding(tokens)
        x[:, 0].mul_(2)
        query, key, value = self.qkv(self.norm(x)).split(32, -1)
        scores = query @ key.transpose(1, 2)
        scores += torch.full((tokens.shape[1],) * 2, -1e9).triu(1)
        return self.head(x + scores.softmax(-1) @ value)


def decoder():
    torch.manual_seed(0)
    return Decoder().eval(), (torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]),)


def cnn():
    """Its batch norms are far from the identity, so that folding them matters."""
    model, inputs = models.small_cnn()
    for norm in (model.block.bn1, model.block.bn2):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.2, 2)
    return model, inputs


IMAGES = [(models.images(1, 32, seed),) for seed in range(3)]


@functools.cache
def float_cnn():
    return export(*cnn())


@functools.cache
def quantized_cnn():
    return models.quantize_pt2e(*cnn(), IMAGES)


@functools.cache
def quantized_decoder():
    return models.quantize_pt2e(*decoder(), linears_only=True)
