"""Regenerates the pictures in this folder: `make pictures`."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

import models  # noqa: E402

import torchgraphviz as tgv  # noqa: E402

tgv.draw_graph(models.quantize_pt2e(*models.small_cnn()), HERE / "demo.png")
tgv.draw_graph(models.quantize_8da4w(*models.smollm2()), HERE / "smollm2.png")
