"""Three pretrained models, and their decisions ranked with one run for each, without torchgraphviz.

Each `rank_…` function gives a row for each decision: the names of its tensors, and the output's
SQNR and KL divergence when it is the only one applied.
"""

import copy
import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import models

# Model-written, like `models.SENTENCES`.
REVIEWS = [
    "A warm, funny and wise little film.",
    "Dull from start to finish.",
    "The cast is superb and the ending earns its tears.",
    "I wanted my two hours back.",
    "Not as bad as I feared.",
    "A loud, lazy sequel with nothing to say.",
    "Every frame is a delight.",
    "The jokes fall flat, and so does the plot.",
    "Quietly devastating.",
    "It never finds its feet.",
    "Clever, brisk and oddly moving.",
    "A waste of a fine actor.",
    "You will leave the cinema smiling.",
    "Too long by half.",
    "The best thriller of the year.",
    "Pretty to look at, but hollow.",
]
WHISPER_FRAMES = 200
MOVES = ("view", "reshape", "transpose", "permute", "dropout", "contiguous", "clone", "expand")
MOVES += (
    "slice",
    "select",
    "unsqueeze",
    "squeeze",
    "flatten",
    "to",
    "relu",
    "alias",
    "_unsafe_view",
)


class Sentiment(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask).logits


def converted(model, batches, quantizer):
    """The float program, the quantized one, and a twin of that whose weights are still float."""
    original = export(model, batches[0])
    prepared = prepare_pt2e(export(copy.deepcopy(model), batches[0]).module(False), quantizer)
    with torch.no_grad():
        for batch in batches:
            prepared(*batch)
    twin = convert_pt2e(copy.deepcopy(prepared), fold_quantize=False)
    return original, export(convert_pt2e(prepared), batches[0]), export(twin, batches[0])


def distilbert():
    """For SST-2, with XNNPACK's static int8 throughout, on 16 padded sentences."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    given = AutoTokenizer.from_pretrained(name)(REVIEWS, padding=True, return_tensors="pt")
    batches = [(given.input_ids, given.attention_mask)]
    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    # Its own transform would turn the integers that build the mask into floats.
    quantizer.transform_for_annotation = lambda module: module
    return *converted(Sentiment(model).eval(), batches, quantizer), batches


def whisper():
    """The tiny encoder with QNN's 16a8w and its default observer, on clips of two seconds."""
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from transformers import WhisperFeatureExtractor, WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    positions = encoder.embed_positions.weight[: WHISPER_FRAMES // 2].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(positions)
    encoder.config.max_source_positions = len(positions)
    features = WhisperFeatureExtractor()(clips(), sampling_rate=16000, return_tensors="pt")
    batches = [(each[None, :, :WHISPER_FRAMES].clone(),) for each in features.input_features]
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(
        QuantDtype.use_16a8w, is_conv_per_channel=True, is_linear_per_channel=True
    )
    model = models.Selecting(encoder, "last_hidden_state").eval()
    return *converted(model, batches, quantizer), batches


def clips():
    """Noise, then a hum that rises and falls like a voice, then that with a pause."""
    time = torch.arange(WHISPER_FRAMES * 160) / 16000
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    phase = 2 * math.pi * (140 * time + 6 * torch.sin(2 * math.pi * time))
    voice = sum(torch.sin(k * phase) / k for k in range(1, 20)) * torch.sin(9 * time).abs()
    return [each.numpy() / 10 for each in (noise, voice + noise / 50, voice * (time < 1))]


def smollm2():
    """torchao's 8da4w, on 128 tokens: the float module, the quantized one, and the batches."""
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = " ".join(models.SENTENCES + REVIEWS)
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
    model = models.smollm2(name)[0]
    quantized = copy.deepcopy(model)
    return model, quantized, models.quantize_8da4w(quantized, (tokens,)), [(tokens,)]


def row(names, outputs, expected):
    outputs, expected = torch.cat(outputs), torch.cat(expected)
    noise = (outputs - expected).square().sum().item()
    sqnr = 10 * math.log10(expected.square().sum().item() / noise) if noise else math.inf
    logs = outputs.log_softmax(-1), expected.log_softmax(-1)
    kl = nn.functional.kl_div(*logs, reduction="none", log_target=True).sum(-1).mean().item()
    return {"names": sorted(names), "sqnr": sqnr, "kl": kl}


def is_op(node, name):
    return str(node.target).startswith(f"quantized_decomposed.{name}_per_")


@torch.no_grad()
def rank_pt2e(twin, batches):
    """Quantize nodes are one decision if their scales match and only moves lie between them."""
    module = twin.module(check_guards=False)
    group = {}
    for node in module.graph.nodes:
        if not is_op(node, "quantize"):
            continue
        group[node] = node
        source = node.args[0]
        siblings = [each for each in source.users if each in group and each is not node]
        while str(source.target).startswith("aten.") and str(source.target).split(".")[1] in MOVES:
            source = source.args[0]
        for other in [*siblings, *([source.args[0]] if is_op(source, "dequantize") else [])]:
            if other.args[1:] == node.args[1:]:
                group[node] = group[other]

    class Only(torch.fx.Interpreter):
        def run_node(self, node):
            quantize = node.args[0] if is_op(node, "dequantize") else node
            if quantize in group and group[quantize] is not self.chosen:
                return (
                    self.env[node.args[0]].clone()
                    if node is not quantize
                    else self.env[node.args[0]]
                )
            return None if "_assert" in str(node.target) else super().run_node(node)

    def run(chosen):
        interpreter = Only(module)
        interpreter.chosen = chosen
        return [interpreter.run(*batch) for batch in batches]

    def name(node):
        return node.target if node.op == "get_attr" else node.name

    expected = run(None)
    return [
        row({name(node.args[0]) for node in group if group[node] is first}, run(first), expected)
        for first in dict.fromkeys(group.values())
    ]


@torch.no_grad()
def rank_8da4w(model, quantized, batches):
    """In the eager float model, one weight is replaced or one input rounded at a time."""
    from torchao.quantization.quant_primitives import (
        MappingType,
        choose_qparams_affine,
        dequantize_affine,
        quantize_affine,
    )

    def rounded(_, inputs):
        (x,) = inputs
        token = (*[1] * (x.ndim - 1), x.shape[-1])
        eps = torch.finfo(torch.float32).eps
        found = choose_qparams_affine(x, MappingType.ASYMMETRIC, token, torch.int8, eps=eps)
        return dequantize_affine(
            quantize_affine(x, token, *found, torch.int8), token, *found, torch.int8
        )

    def run():
        return [model(*batch) for batch in batches]

    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    expected, rows, readers = run(), [], {}
    for name, layer in layers.items():
        original = layer.weight
        layer.weight = nn.Parameter(quantized.get_submodule(name).weight.dequantize())
        rows.append(row([f"{name}.weight"], run(), expected))
        layer.weight = original
        first = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        readers.setdefault(first.replace("up_proj", "gate_proj"), []).append(layer)
    for name, group in readers.items():
        hooks = [layer.register_forward_pre_hook(rounded) for layer in group]
        rows.append(row([f"input of {name}"], run(), expected))
        for hook in hooks:
            hook.remove()
    return rows
