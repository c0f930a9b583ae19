"""The models that the examples, tests and benchmarks share, and ways to quantize them.

Each model function returns an eval-mode module and a tuple of example inputs.
"""

import os

os.environ.setdefault("QNN_SDK_ROOT", "")  # keeps ExecuTorch from downloading Qualcomm's SDK

import torch
from torch import nn

SENTENCES = [
    "The ferry leaves at dawn, and the harbour is quiet until the gulls find the fishing boats.",
    "Quantization stores each weight as a small integer, together with a scale that restores it.",
    "She counted 1,204 apples on Tuesday; by Friday, fewer than half were left in the cellar!",
    "Why does the train to the coast stop so often, when nobody ever seems to get on or off it?",
]


class Residual(nn.Module):
    """A basic ResNet block, named as in timm and torchvision."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + (x if self.downsample is None else self.downsample(x))).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Residual(64, 64), Residual(64, 64))
        self.layer2 = nn.Sequential(Residual(64, 128, 2), Residual(128, 128))
        self.layer3 = nn.Sequential(Residual(128, 256, 2), Residual(256, 256))
        self.layer4 = nn.Sequential(Residual(256, 512, 2), Residual(512, 512))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, image):
        x = self.maxpool(self.bn1(self.conv1(image)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, 2, 1)
        self.block = Residual(16, 16)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(16, 10)

    def forward(self, image):
        x = self.block(self.stem(image).relu())
        return self.head(self.pool(x).flatten(1)).softmax(-1)


class Selecting(nn.Module):
    """Gives a Hugging Face model one tensor in and one out."""

    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x):
        return getattr(self.model(x), self.field)


def images(count, size=224, seed=0):
    """Seeded stand-ins for normalised photographs: smooth shapes with finer detail on top."""
    generator = torch.Generator().manual_seed(seed)
    layers = (torch.randn(count, 3, n, n, generator=generator) for n in (4, 16, 64))
    resized = (nn.functional.interpolate(x, size, mode="bicubic") for x in layers)
    return sum(x / 2**i for i, x in enumerate(resized)).clamp(-2.1, 2.6)


def token_ids(name, length=16):
    """One batch of `length` tokens for each of SENTENCES."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    return [(tokenizer(text, return_tensors="pt").input_ids[:, :length],) for text in SENTENCES]


def small_cnn():
    torch.manual_seed(0)
    return Classifier().eval(), (images(1, 32),)


def resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval(), (images(1),)


def mobilenet_v2():
    """Random weights, with batch norm statistics settled on `images`."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = MobileNetV2ForImageClassification(config).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model(images(4))
    return Selecting(model, "logits").eval(), (images(1),)


def vit():
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Selecting(model, "logits").eval(), (images(1),)


def resnet50():
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return Selecting(model, "logits").eval(), (images(1),)


def dinov2():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    return Selecting(model, "last_hidden_state").eval(), (images(1),)


def distilbert(name="distilbert/distilbert-base-uncased"):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name)
    return Selecting(model, "last_hidden_state").eval(), token_ids(name)[0]


def minilm():
    return distilbert("sentence-transformers/all-MiniLM-L6-v2")


def whisper_encoder():
    from transformers import WhisperModel

    torch.manual_seed(0)
    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Selecting(encoder, "last_hidden_state").eval(), (torch.randn(1, 80, 3000) / 2,)


def wav2vec2():
    """One second of a seeded hum stands in for speech."""
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    time = torch.arange(16000) / 16000
    noise = torch.randn(16000, generator=torch.Generator().manual_seed(0))
    hum = (time * (900 + 700 * time)).sin() * (time * 20).sin() + noise / 10
    return Selecting(model, "logits").eval(), ((hum / hum.std())[None],)


def smollm2(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    return Selecting(model, "logits").eval(), token_ids(name)[0]


def smollm2_in_int8(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """Its linears in static int8, calibrated on SENTENCES."""
    return quantize_pt2e(*smollm2(name), batches=token_ids(name), linears_only=True)


def llama(layers, seed=0):
    """Random weights, hidden size 64."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
    return Selecting(LlamaForCausalLM(config), "logits").eval(), (torch.randint(256, (1, 8)),)


def xnnpack_quantizer(linears_only=False, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(**{"is_per_channel": True, **config})
    quantizer = xnnpack.XNNPACKQuantizer()
    if linears_only:
        quantizer.set_operator_type(torch.ops.aten.linear.default, config)
        # It would turn the integer scalars of a transformer into float tensors.
        quantizer.transform_for_annotation = lambda module: module
    else:
        quantizer.set_global(config)
    return quantizer


def quantize_pt2e(model, inputs, batches=None, linears_only=False, dynamic_shapes=None, **config):
    """Static int8 with XNNPACK's quantizer, calibrated on `batches`, and exported again."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack_quantizer(linears_only, **config)
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    prepared = prepare_pt2e(exported.module(), quantizer)
    with torch.no_grad():
        for batch in batches or [inputs]:
            prepared(*batch)
    return torch.export.export(convert_pt2e(prepared), inputs, dynamic_shapes=dynamic_shapes)


def quantize_8da4w(model, inputs):
    """8-bit dynamic activations and int4 weights in groups of 32. Changes `model`."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    options = {"weight_dtype": torch.int4, "weight_granularity": PerGroup(32)}
    quantize_(model, Int8DynamicActivationIntxWeightConfig(**options))
    return torch.export.export(model, inputs)


def lower_to_xnnpack(program, **options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], **options)


def quantize_for_qnn(model, inputs, scheme="use_8a8w", batches=None):
    """With Qualcomm's quantizer, which needs none of its SDK."""
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = QnnQuantizer()
    per_channel = {"is_conv_per_channel": True, "is_linear_per_channel": True}
    quantizer.set_default_quant_config(QuantDtype[scheme], **per_channel)
    prepared = prepare_pt2e(
        torch.export.export(model, inputs).module(check_guards=False), quantizer
    )
    with torch.no_grad():
        for batch in batches or [inputs]:
            prepared(*batch)
    return torch.export.export(convert_pt2e(prepared), inputs)


def lower_to_qnn(program, **options):
    """For a Snapdragon 8 Gen 3. It needs Qualcomm's compiler: see docs/qualcomm.md."""
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    htp = utils.generate_htp_compiler_spec(use_fp16=False)
    spec = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, htp)
    module, inputs = program.module(check_guards=False), program.example_inputs[0]
    return utils.to_edge_transform_and_lower_to_qnn(module, inputs, spec, **options)
