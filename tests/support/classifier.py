"""A small classifier of seeded clusters, in the versions that a project might go through."""

import functools

import torch
from tiny import quantized, xnnpack_quantizer
from torch import nn

import torchgraphviz as tgv


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.hidden, self.head = nn.Linear(48, 64), nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.hidden(self.stem(x).relu()).relu())


def _refactored(self, x):
    features = torch.relu(self.stem(x))
    features = torch.relu(self.hidden(features))
    return self.head(features)


@functools.cache
def _samples():
    generator = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(10, 48, generator=generator), torch.arange(1300) % 10
    return centres[labels] + 1.5 * torch.randn(1300, 48, generator=generator), labels


def inputs():
    """Those that it was not trained on."""
    x, labels = _samples()
    return {"x": x[1000:].numpy(), "labels": labels[1000:].numpy()}


def trained(steps, kind=Classifier):
    torch.manual_seed(0)
    model, (x, labels) = kind(), _samples()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:1000]), labels[:1000]).backward()
        optimizer.step()
    return model.eval()


def save_versions(folder):
    """Each as NAME.pt2 and NAME.float.pt2. Returns the accuracy of each, as torch gives it."""
    rewritten = type("Classifier", (Classifier,), {"forward": _refactored})
    float_head = [{"module": "head", "op": "linear", "action": "float"}]
    versions = {
        "first": (trained(20), []),
        "refactored": (trained(20, rewritten), []),
        "better": (trained(100), []),
        "float_head": (trained(100), float_head),
        "worse": (trained(12), float_head),
    }
    x, labels = map(torch.from_numpy, inputs().values())
    folder.mkdir()
    accuracies = {}
    for name, (model, changes) in versions.items():
        quantizer = tgv.Plan(changes).apply(xnnpack_quantizer(model, is_per_channel=True))
        program = quantized(model, (x,), quantizer)
        torch.export.save(program, folder / f"{name}.pt2")
        torch.export.save(torch.export.export(model, (x,)), folder / f"{name}.float.pt2")
        accuracies[name] = (program.module()(x).argmax(1) == labels).double().mean().item()
    return accuracies
