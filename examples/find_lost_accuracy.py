"""Finds why a quantized classifier lost its accuracy, fixes the quantizer and shows the recovery.

    python examples/find_lost_accuracy.py

Needs no download. Writes out/broken.svg, out/broken.xlsx and out/broken.html.
"""

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

TOKENS, LENGTH, WIDTH, BATCH = 16, 8, 32, 128


class LargestToken(nn.Module):
    """Names the largest token of a padded sequence, by attending to it."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens, padding):
        x = self.embedding(tokens)
        scores = self.score(x).squeeze(-1) + torch.where(padding, -1e4, 0.0)
        return self.head((scores.softmax(-1).unsqueeze(1) @ x).squeeze(1))


def batch():
    tokens = torch.randint(TOKENS, (BATCH, LENGTH))
    padding = torch.arange(LENGTH) >= torch.randint(3, LENGTH + 1, (BATCH, 1))
    return (tokens, padding), tokens.masked_fill(padding, 0).amax(1)


def trained():
    model = LargestToken()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(400):
        inputs, labels = batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*inputs), labels).backward()
        optimizer.step()
    return model.eval()


def quantized(program, batches, keep_float=()):
    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    quantizer.set_filter_function(lambda node: node.name not in keep_float)
    prepared = prepare_pt2e(program.module(), quantizer)
    for inputs in batches:
        prepared(*inputs)
    return torch.export.export(convert_pt2e(prepared), batches[0])


def accuracy(program, labelled):
    module = program.module()
    hits = [module(*inputs).argmax(1) == labels for inputs, labels in labelled]
    return torch.cat(hits).float().mean().item()


def main():
    torch.manual_seed(0)
    model = trained()
    calibration, held_out = [batch()[0] for _ in range(4)], [batch() for _ in range(8)]
    inputs = [inputs for inputs, _ in held_out]
    reference = torch.export.export(model, inputs[0])
    broken = quantized(reference, calibration)
    print(f"float:  {accuracy(reference, held_out):.1%} right")
    print(f"int8:   {accuracy(broken, held_out):.1%} right")

    found = tgv.blame(broken, inputs, reference=reference, top=3)
    print(f"\n{found}\n")
    report = tgv.draw_graph(broken, "out/broken", formats="svg,xlsx,html", measurement=found)
    worst = found.tensors[0]
    print(f"worst:  {worst.name}, from {report.graph.producer(worst.id).source}")

    # The mask stretches that tensor's range to -1e4, so one step is wider than all the scores.
    fixed = quantized(reference, calibration, keep_float=[worst.name])
    before = found.against_reference.value
    after = tgv.measure(fixed, inputs, reference=reference).score.value
    print(f"fixed:  {accuracy(fixed, held_out):.1%} right; output {before:.1f} -> {after:.1f} dB")


if __name__ == "__main__":
    main()
