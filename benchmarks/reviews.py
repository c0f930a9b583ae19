"""How much three real pull requests give a reviewer to read: `python benchmarks/reviews.py`.

It writes each one's Markdown, picture and workbook to out/benchmark, in about fifteen minutes.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import models
import torch
from clock import FOLDER

import torchgraphviz as tgv

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# From the names of transformers to those of ExecuTorch's Llama.
LLAMA_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
}


def saved(name, build):
    if not (path := FOLDER / f"{name}.pt2").exists():
        torch.export.save(build(), path)
    return path


def wav2vec2():
    model, inputs = models.wav2vec2()
    old = saved("wav2vec2_static", lambda: models.quantize_pt2e(model, inputs))
    dynamic = {"linears_only": True, "is_dynamic": True}
    new = saved("wav2vec2_dynamic", lambda: models.quantize_pt2e(model, inputs, **dynamic))
    return tgv.diff(old, new, inputs=inputs, reference=model)


def whisper():
    model, inputs = models.whisper_encoder()
    old, new = (
        saved(f"whisper_{bits}", lambda b=bits: models.quantize_for_qnn(model, inputs, f"use_{b}"))
        for bits in ("16a8w", "8a8w")
    )
    return tgv.diff(old, new, inputs=inputs, reference=model)


def exported_llm(group):
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    if (path := FOLDER / f"smollm2_groups_of_{group}.pte").exists():
        return path
    model, weights = models.smollm2(SMOLLM2)[0].model, {}
    for name, weight in model.state_dict().items():
        for theirs, ours in LLAMA_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = weight
    sizes = {"dim": 576, "hidden_dim": 1536, "n_heads": 9, "n_kv_heads": 3, "n_layers": 30}
    sizes |= {"vocab_size": 49152, "rope_theta": 100000, "use_hf_rope": True}
    config = LlmConfig()
    config.base.checkpoint, config.base.params = (
        str(path.with_suffix(s)) for s in (".pth", ".json")
    )
    torch.save(weights, config.base.checkpoint)
    Path(config.base.params).write_text(json.dumps(sizes))
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", group
    config.backend.xnnpack.enabled, config.export.output_name = True, str(path)
    export_llama(config)
    Path(config.base.checkpoint).unlink()
    return path


def smollm2():
    steps = [(tokens[:, :8], torch.tensor([0])) for (tokens,) in models.token_ids(SMOLLM2)]
    return tgv.diff(exported_llm(32), exported_llm(64), inputs=steps)


def row(name, difference):
    files = tgv.write_diff(difference, FOLDER / f"review_{name}", formats="md,svg,png,xlsx")
    print(difference.headline, file=sys.stderr)
    shown = re.sub(r"(?s)<details>.*?</details>", "a fold", files["md"].read_text("utf-8"))
    sentences = Counter(re.findall(r"[A-Z][^.|\n]{30,}\.", shown))
    height = re.search(r'height="(\d+)pt"', files["svg"].read_text("utf-8"))[1]
    repeated = sum(count > 1 for count in sentences.values())
    return f"| {name} | {len(shown.splitlines())} | {repeated} | {int(height):,} |"


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("| PR | Lines outside folds | Sentences twice | Picture's height |\n|---|--:|--:|--:|")
    for case in (wav2vec2, whisper, smollm2):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(row(case.__name__, case()), flush=True)
