"""Times the default picture of DenseNet-121, which has few ops and many edges, beside a Llama's.

It uses the models' folder and the timer of run.py, and exits with 1 if a target is missed.
"""

import subprocess
import sys

import run
import torch
from torch import nn

MOST_WIDTH, MOST_TIME_RATIO = 1400, 2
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


def main():
    run.FOLDER.mkdir(parents=True, exist_ok=True)
    if not (run.FOLDER / "llama22.pt2").exists():
        subprocess.run([sys.executable, run.HERE / "jobs.py", "build"], cwd=run.FOLDER, check=True)
    if not (run.FOLDER / "densenet121.pt2").exists():
        torch.export.save(densenet121(), run.FOLDER / "densenet121.pt2")
    print("| Case | Seconds | Picture, points |\n|---|--:|--:|")
    seconds, sizes = {}, {}
    for name in ("densenet121", "llama22"):
        seconds[name], sizes[name] = run.draw(name, "-f", "svg")["seconds"], run.picture_size()
        print(f"| {name} file svg | {seconds[name]:.2f} | {sizes[name]} |")
    ratio = seconds["densenet121"] / seconds["llama22"]
    print(f"\nDenseNet-121 takes {ratio:.2f} times as long as the Llama.")
    sys.exit(ratio > MOST_TIME_RATIO or int(sizes["densenet121"].split()[0]) > MOST_WIDTH)


if __name__ == "__main__":
    main()
