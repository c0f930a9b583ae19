"""The models that are timed, and their files: `python benchmarks/subjects.py NAME ...`.

Each gets a folder in out/benchmark, which is kept between runs. It holds the float and the
quantized program, one that was calibrated otherwise, the .pte, an input and an ETDump.
"""

import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent.parent / "examples"))

import models
import numpy as np
import torch
from clock import FOLDER


def bert(layers):
    """Random weights, hidden size 64."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    model = BertModel(BertConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes))
    return models.Selecting(model, "last_hidden_state").eval(), (torch.randint(256, (1, 8)),)


def float_model(name):
    """A function of `models` by its name, or one such as `bert40`, which has so many layers."""
    deep = {"bert": bert, "llama": models.llama}
    if (family := name.rstrip("0123456789")) in deep:
        return deep[family](int(name.removeprefix(family)))
    return getattr(models, name)()


def has_linears_only(name):
    return not name.startswith(("resnet", "mobilenet"))


def quantizer(name):
    return models.xnnpack_quantizer(has_linears_only(name))


def quantized(name, model, inputs, batches=None):
    return models.quantize_pt2e(model, inputs, batches, has_linears_only(name))


def write_etdump(pte, inputs, path):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=0)
    method = program.load_method("forward")
    for _ in range(5):
        method.execute(inputs)
    program.write_etdump_result_to_file(str(path), None)


def build(name):
    draft = FOLDER / f"{name}.draft"
    draft.mkdir(parents=True, exist_ok=True)
    model, inputs = float_model(name)
    (x,) = inputs
    quantize = partial(quantized, name, model, inputs)
    np.save(draft / "x.npy", x.numpy())
    torch.export.save(torch.export.export(model, inputs), draft / "float.pt2")
    other = x * 1.5 if x.is_floating_point() else x // 2
    torch.export.save(quantize([(other,)]), draft / "other.pt2")
    torch.export.save(program := quantize(), draft / "model.pt2")
    models.lower_to_xnnpack(program).to_executorch().save(str(draft / "model.pte"))
    write_etdump(draft / "model.pte", inputs, draft / "model.etdump")
    os.replace(draft, FOLDER / name)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if not (FOLDER / name).exists():
            build(name)
