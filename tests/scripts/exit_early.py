"""Gets in the recorder's way, leaves its work half done, and calls sys.exit."""

import gc
import os
import sys
import weakref

import executorch.exir.program._program  # noqa: F401
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

os.mkdir("stages/.torchgraphviz-recording/01-exported.json")
model = torch.nn.Sequential(torch.nn.Linear(4, 4))
program = torch.export.export(model, (torch.ones(1, 4),))
quantizer = x86.X86InductorQuantizer().set_global(
    x86.get_default_x86_inductor_quantization_config()
)
prepared = prepare_pt2e(program.module(), quantizer)

# torch itself holds on to the graphs.
alive = weakref.ref(program)
del program, prepared
gc.collect()
print("kept" if alive() else "freed")

quantize_(model, Int8WeightOnlyConfig())
sys.exit(3)
