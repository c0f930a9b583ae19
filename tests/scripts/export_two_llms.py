"""ExecuTorch's own export of a tiny Llama, with a float cache and then with a quantized one."""

import json
import os
from pathlib import Path

os.environ["QNN_SDK_ROOT"] = ""

import torch
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.extension.llm.export.config.llm_config import LlmConfig

sizes = {
    "dim": 64,
    "hidden_dim": 64,
    "n_heads": 2,
    "n_kv_heads": 1,
    "n_layers": 1,
    "vocab_size": 96,
}
Path("params.json").write_text(json.dumps(sizes))
torch.manual_seed(0)
torch.save(construct_transformer(ModelArgs(**sizes)).state_dict(), "weights.pth")
for name in ("float_cache", "int8_cache"):
    config = LlmConfig()
    config.base.checkpoint, config.base.params = "weights.pth", "params.json"
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", 32
    config.quantization.embedding_quantize = "8,0"
    config.model.quantize_kv_cache = name == "int8_cache"
    config.debug.generate_etrecord = name == "float_cache"
    config.backend.xnnpack.enabled = True
    config.export.output_name = f"{name}.pte"
    export_llama(config)
