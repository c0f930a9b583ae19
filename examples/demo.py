"""Quantize a small built-in CNN and draw it. Downloads nothing."""

import models

import torchgraphviz as tgv

program = models.quantize_pt2e(*models.small_cnn())
print(tgv.draw_graph(program, "out/demo", formats=["svg", "png", "xlsx"]))
