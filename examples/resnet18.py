"""Quantize timm's pretrained ResNet-18 with PT2E and draw it.

The calibration images are synthetic, so the scales are fit to look at and not to ship.
"""

import models

import torchgraphviz as tgv

batches = [(models.images(1, seed=seed),) for seed in range(4)]
program = models.quantize_pt2e(*models.resnet18(), batches)
print(tgv.draw_graph(program, "out/resnet18"))
