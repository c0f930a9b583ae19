"""Draw a model during an XNNPACK lowering, and after it."""

import models

import torchgraphviz as tgv

program = models.quantize_pt2e(*models.small_cnn())
lowered = models.lower_to_xnnpack(program, transform_passes=[tgv.DrawGraphPass("out/edge")])
print(tgv.draw_graph(lowered.to_executorch(), "out/xnnpack"))
