"""Draws pretrained models and transformers' architectures, as programs and as files without names.

The first run lowers them all into out/benchmark/pictures, which takes about twenty minutes. Look at
the PNGs there. It stops at a picture that is too large. Give words to draw only some models.
"""

import os
import sys
import time
from functools import partial

import clock
import torch
from torch import nn

sys.path.insert(0, str(clock.HERE.parent / "examples"))
sys.path.insert(0, str(clock.HERE.parent / "tests" / "support"))

import architectures
import models
from drawings import assert_every_form_is_sound, assert_fits

import torchgraphviz as tgv

GROWTH = 32


def norm_relu_conv(inputs, outputs, size):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(), convolution]


class DenseLayer(nn.Sequential):
    def __init__(self, inputs):
        narrow = 4 * GROWTH
        super().__init__(*norm_relu_conv(inputs, narrow, 1), *norm_relu_conv(narrow, GROWTH, 3))

    def forward(self, features):
        return super().forward(torch.cat(features, 1))


class DenseBlock(nn.Module):
    def __init__(self, inputs, count):
        super().__init__()
        self.layers = nn.ModuleList(DenseLayer(inputs + n * GROWTH) for n in range(count))

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(features))
        return torch.cat(features, 1)


def densenet121():
    """Its layers and sizes, with random weights."""
    width = 2 * GROWTH
    parts = [nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for number, count in enumerate((6, 12, 24, 16)):
        if number:
            parts.append(nn.Sequential(*norm_relu_conv(width, width // 2, 1), nn.AvgPool2d(2)))
            width //= 2
        parts.append(DenseBlock(width, count))
        width += count * GROWTH
    parts += [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*parts, nn.Linear(width, 1000)).eval()
    return torch.export.export(model, (torch.zeros(1, 3, 224, 224),))


def linears_of(build):
    return lambda: models.quantize_pt2e(*build(), linears_only=True)


def architecture(name):
    return architectures.quantized(*architectures.built(name))


PRETRAINED = {
    "SmolLM2": models.smollm2_in_int8,
    "ResNet-50": lambda: models.quantize_pt2e(*models.resnet50()),
    "MiniLM": linears_of(models.minilm),
    "ViT-B": linears_of(models.vit),
    "DINOv2": linears_of(models.dinov2),
}
OTHERS = {name: partial(architecture, name) for name in architectures.ARCHITECTURES}
OTHERS |= {"whisper_methods": architectures.whisper_methods, "densenet121": densenet121}


def saved(name, build):
    """The paths of the program, unless it has several methods, and of its file."""
    if not os.path.exists(f"{name}.pte"):
        program = build()
        if not isinstance(program, dict):
            torch.export.save(program, f"{name}.pt2")
        models.lower_to_xnnpack(program).to_executorch().save(f"{name}.pte")
    return [path for path in (f"{name}.pt2", f"{name}.pte") if os.path.exists(path)]


def main(words):
    (clock.FOLDER / "pictures").mkdir(parents=True, exist_ok=True)
    os.chdir(clock.FOLDER / "pictures")
    print("| Model | Picture, points | Seconds from file to SVG |\n|---|--:|--:|")
    for name, build in (PRETRAINED | OTHERS).items():
        if words and not any(word in name for word in words):
            continue
        for path in saved(name, build):
            started = time.perf_counter()
            graph = tgv.draw_graph(path, f"{path}.svg").graph
            seconds = time.perf_counter() - started
            tgv.draw_graph(graph, f"{path}.png")
            tallest = 1600 if name in PRETRAINED else 2600
            picture = assert_fits(graph, tallest, has_scales=name != "densenet121")
            assert_every_form_is_sound(graph)
            print(
                f"| {path} | {picture.width:,.0f} × {picture.height:,.0f} | {seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
