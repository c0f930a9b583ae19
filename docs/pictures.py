"""Regenerates the pictures in this folder: `make pictures`."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

import models  # noqa: E402
import torch  # noqa: E402
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup, quantize_  # noqa: E402

import torchgraphviz as tgv  # noqa: E402

WIDE = ("layers.0.", "layers.29.", "layers.11.mlp.down_proj", "lm_head")


def mixed_smollm2():
    """int4 weights, and int8 in the layers that WIDE names."""
    model, inputs = models.smollm2()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_wide = any(part in name for part in WIDE)
            config = Int8DynamicActivationIntxWeightConfig(
                weight_dtype=torch.int8 if is_wide else torch.int4,
                weight_granularity=PerAxis(0) if is_wide else PerGroup(32),
            )
            quantize_(module, config)
    return torch.export.export(model, inputs)


tgv.draw_graph(models.quantize_pt2e(*models.small_cnn()), HERE / "demo.png")
tgv.draw_graph(mixed_smollm2(), HERE / "smollm2.png", title="SmolLM2-135M")
