"""Block weights for Qualcomm, and the scales that ExecuTorch's own builder compiles them with."""

import contextlib
from unittest import mock

import numpy as np
import torch
from tiny import qnn_quantizer, quantized
from torch import nn


class One(nn.Sequential):
    def forward(self, x):
        """Qualcomm's `capture_program` fails on an argument that is called `input`."""
        return self[0](x)


def with_blocks(layer, example, block, spread):
    """The first block of each channel is `spread` times the others, and its inputs are less."""
    model, (x,) = One(layer), example
    if isinstance(layer, nn.ConvTranspose2d):
        layer.weight.data[:32] *= spread
    else:
        layer.weight.data[:, :32] *= spread
    x[:, :32] /= spread
    quantizer = qnn_quantizer("use_16a4w_block")
    quantizer.set_block_size_map(dict.fromkeys(["conv2d", "conv_transpose2d", "linear"], block))
    return model, quantized(model, example, quantizer)


def convolution(spread, kernel=1):
    torch.manual_seed(0)
    layer, block = nn.Conv2d(128, 8, kernel, bias=False), (1, 32, kernel, kernel)
    return with_blocks(layer, (torch.randn(1, 128, 4, 4),), block, spread)


def linear(spread):
    torch.manual_seed(0)
    return with_blocks(nn.Linear(128, 8, bias=False), (torch.randn(4, 128),), (1, 32), spread)


def transposed_convolution(spread):
    torch.manual_seed(0)
    layer = nn.ConvTranspose2d(128, 8, 1, bias=False)
    return with_blocks(layer, (torch.randn(1, 128, 4, 4),), (32, 1, 1, 1), spread)


@contextlib.contextmanager
def compiled_scales():
    """Afterwards the list has the scales of each weight that was built, a row for each channel."""
    from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
    from executorch.backends.qualcomm.utils import constants

    found, make = [], NodeVisitor.make_qnn_per_block_config

    def watched(*arguments):
        encoding, config = make(*arguments)
        pairs = config[constants.QCOM_BLOCK_SCALE_OFFSET]
        # ExecuTorch 1.0 has a list of objects, where later versions have a structured array.
        steps = np.array([p.scale for p in pairs]) if isinstance(pairs, list) else pairs["scale"]
        counts = np.asarray(config[constants.QCOM_BLOCK_SCALES]).reshape(len(steps), -1)
        found.append(counts * steps[:, None])
        return encoding, config

    with mock.patch.object(NodeVisitor, "make_qnn_per_block_config", watched):
        yield found
