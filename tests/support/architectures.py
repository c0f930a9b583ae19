"""transformers' architectures from tiny configs, with random weights.

Each keeps its usual number of blocks or several of them, since what repeats is what a picture
must fold. `built(name)` gives an eval-mode module and its example inputs.
"""

import torch
from torch import nn

_BERT = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}
_ENCODER = {**_BERT, "num_hidden_layers": 4}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "use_cache": False, "pad_token_id": 0}
_PATCHES = {"image_size": 32, "patch_size": 8}
_BOTH = {
    "d_model": 32,
    "encoder_layers": 3,
    "decoder_layers": 3,
    "use_cache": False,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 3, "num_heads": 2, "vocab_size": 99}
_STATE_SPACE = {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": 99, "use_cache": False}
_WAVES = {
    **_ENCODER,
    "conv_dim": (16,) * 4,
    "conv_stride": (4, 2, 2, 2),
    "conv_kernel": (8, 3, 3, 2),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
_WHISPER = {
    **_BOTH,
    "vocab_size": 99,
    "num_mel_bins": 8,
    "max_source_positions": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32, 48, 64], "depths": [2, 2, 3, 2]}
_DETR = {
    **_BOTH,
    "num_queries": 5,
    "backbone_config": {**_RESNET, "model_type": "resnet", "out_features": ["stage4"]},
}


def _text():
    return {"input_ids": torch.randint(3, 99, (1, 8))}


def _two_texts():
    return {**_text(), "decoder_input_ids": torch.randint(3, 99, (1, 6))}


def _image(size=32):
    return {"pixel_values": torch.randn(1, 3, size, size)}


def _large_image():
    return _image(64)


def _wave():
    return {"input_values": torch.randn(1, 800)}


def _speech():
    return {"input_features": torch.randn(1, 8, 32), "decoder_input_ids": _text()["input_ids"]}


ARCHITECTURES = {
    # Encoders.
    "bert": ("BertForSequenceClassification", _ENCODER, _text),
    "roberta": ("RobertaForMaskedLM", _ENCODER, _text),
    "albert": ("AlbertForSequenceClassification", {**_ENCODER, "embedding_size": 16}, _text),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"dim": 32, "hidden_dim": 64, "n_heads": 2, "n_layers": 4, "vocab_size": 99},
        _text,
    ),
    "mobilebert": (
        "MobileBertForSequenceClassification",
        {**_ENCODER, "embedding_size": 16, "intra_bottleneck_size": 16},
        _text,
    ),
    "vit": ("ViTForImageClassification", {**_ENCODER, **_PATCHES}, _image),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 2}
        | {"depths": [2, 2, 2], "num_heads": [1, 2, 2]},
        _image,
    ),
    # Decoders.
    "gpt_neox": ("GPTNeoXForCausalLM", {**_ENCODER, "use_cache": False}, _text),
    "llama": ("LlamaForCausalLM", _DECODER, _text),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 16}, _text),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "head_dim": 16, "sliding_window": 4}, _text),
    "phi": ("PhiForCausalLM", _DECODER, _text),
    "bloom": (
        "BloomForCausalLM",
        {"hidden_size": 32, "n_layer": 4, "n_head": 2, "vocab_size": 99, "use_cache": False},
        _text,
    ),
    "opt": ("OPTForCausalLM", {**_DECODER, "ffn_dim": 64, "word_embed_proj_dim": 32}, _text),
    # Encoder-decoders.
    "t5": ("T5ForConditionalGeneration", {**_T5, "use_cache": False}, _two_texts),
    "bart": ("BartForConditionalGeneration", {**_BOTH, "vocab_size": 99}, _two_texts),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER, _speech),
    # Mixtures of experts.
    "mixtral": (
        "MixtralForCausalLM",
        {**_DECODER, "num_local_experts": 4, "experts_implementation": "batched_mm"},
        _text,
    ),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"shared_expert_intermediate_size": 32, "experts_implementation": "batched_mm"},
        _text,
    ),
    # State-space models, and a hybrid of convolutions and attention.
    "mamba": ("MambaForCausalLM", {**_STATE_SPACE, "state_size": 4}, _text),
    "falcon_mamba": ("FalconMambaForCausalLM", {**_STATE_SPACE, "state_size": 4}, _text),
    "lfm2": (
        "Lfm2ForCausalLM",
        {**_DECODER, "num_hidden_layers": 6, "full_attn_idxs": [2, 5]},
        _text,
    ),
    # CNNs.
    "resnet": ("ResNetForImageClassification", _RESNET, _large_image),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [8, 16, 24, 32], "depths": [2, 2, 3, 2]},
        _large_image,
    ),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.35}, _large_image),
    "regnet": (
        "RegNetForImageClassification",
        {**_RESNET, "groups_width": 8, "depths": [1, 2, 3, 2]},
        _large_image,
    ),
    "mobilevit": (
        "MobileViTForImageClassification",
        {"hidden_sizes": [16, 24, 32], "neck_hidden_sizes": [8, 8, 16, 16, 24, 24, 32]},
        _large_image,
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8, 16, 24, 32], "num_attention_heads": [1, 1, 2, 2]}
        | {"decoder_hidden_size": 16},
        _large_image,
    ),
    # Detectors.
    "detr": ("DetrForObjectDetection", _DETR, _large_image),
    "yolos": (
        "YolosForObjectDetection",
        {**_ENCODER, "image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 4},
        _image,
    ),
    # Audio.
    "wav2vec2": ("Wav2Vec2ForCTC", _WAVES, _wave),
    "ast": (
        "ASTForAudioClassification",
        {**_ENCODER, "max_length": 36, "num_mel_bins": 26},
        lambda: {"input_values": torch.randn(1, 36, 26)},
    ),
}


class Predicting(nn.Module):
    """Takes a model's inputs by position, and gives its logits and any boxes."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(result[key] for key in ("logits", "pred_boxes") if key in result)


def built(name, **changes):
    import transformers

    torch.manual_seed(0)
    class_name, options, make_inputs = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**options | changes))
    # With their own initial weights and statistics, a deep CNN's activations would all be zero.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    inputs = make_inputs()
    if "pixel_values" in inputs:
        with torch.no_grad():
            model.train()(**inputs)
    return Predicting(model, list(inputs)).eval(), tuple(inputs.values())


def quantized(model, inputs):
    """Static int8 for XNNPACK: all of a CNN or hybrid, and any other model's linears."""
    import models

    is_cnn = sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 1
    # The quantizer's pass for a whole model turns the indices of DETR's mask into floats.
    is_detr = any("Detr" in type(module).__name__ for module in model.modules())
    return models.quantize_pt2e(model, inputs, linears_only=is_detr or not is_cnn)


class _Decoding(nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.proj_out = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens, encoded):
        result = self.decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False)
        return self.proj_out(result.last_hidden_state)


def whisper_methods():
    """The encoder and the decoder as two programs, by the names of their methods."""
    import models

    wrapper, (features, tokens) = built("whisper")
    encoder = models.Selecting(wrapper.model.model.encoder, "last_hidden_state").eval()
    encoded = encoder(features).detach()
    return {
        "encode": quantized(encoder, (features,)),
        "decode": quantized(_Decoding(wrapper.model).eval(), (tokens, encoded)),
    }
