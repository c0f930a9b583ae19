"""The cost of `record`: `python benchmarks/record.py [WORD ...]`.

Each case runs a lowering as plain Python and under `torchgraphviz record`, in turns, and compares
the time, the memory and the .pte. It takes about ten minutes.
"""

import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

from clock import CLI, FOLDER, measured

REPEATS = int(os.environ.get("REPEATS", "3"))
TINY_LLAMA = {"dim": 64, "multiple_of": 32, "n_heads": 4, "n_layers": 2, "vocab_size": 256}
EXAMPLES = "executorch.examples"
CASES = {
    "resnet18": [__file__, "--lower", "resnet18"],
    "distilbert": [__file__, "--lower", "distilbert"],
    "xnnpack example": f"-m {EXAMPLES}.xnnpack.aot_compiler -m add_mul -d -q -o recorded".split(),
    "llama example": [
        *f"-m {EXAMPLES}.models.llama.export_llama -p recorded/llama.json -kv -X".split(),
        *["-c", "recorded/llama.pth", "-qmode", "8da4w", "-G", "32", "-d", "fp32"],
        *["-o", "recorded", "-n", "llama"],
    ],
}
"""Each writes one .pte into the folder `recorded`."""


def lower(name):
    """Static int8 and XNNPACK. It prints the CPU seconds that it took to import and to load."""
    sys.path.insert(1, str(Path(__file__).parent.parent / "examples"))
    import executorch.backends.xnnpack.partition.xnnpack_partitioner
    import executorch.backends.xnnpack.quantizer.xnnpack_quantizer  # noqa: F401
    import models

    model, inputs = getattr(models, name)()
    print("ready", time.process_time())
    program = models.quantize_pt2e(model, inputs, linears_only=name == "distilbert")
    models.lower_to_xnnpack(program).to_executorch().save("recorded/model.pte")


def save_tiny_llama():
    """Without a checkpoint the example draws new weights in each run, so no two files are equal."""
    import torch
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    model = construct_transformer(ModelArgs(**TINY_LLAMA))
    torch.save(model.state_dict(), FOLDER / "recorded" / "llama.pth")
    (FOLDER / "recorded" / "llama.json").write_text(json.dumps(TINY_LLAMA))


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command):
    """The figures of all its processes together, and the .pte."""
    before = cpu_seconds()
    wall, megabytes, printed = measured(command)
    cpu = cpu_seconds() - before
    figures = {"wall s": wall, "CPU s": cpu, "peak MB": megabytes}
    if printed.startswith("ready"):
        figures["CPU s after importing and loading"] = cpu - float(printed.split()[1])
    (path,) = (FOLDER / "recorded").glob("*.pte")
    content = path.read_bytes()
    path.unlink()
    return figures, content


def compare(name, arguments):
    stages = FOLDER / f"stages of {name}"
    plain, recorded, files = [], [], set()
    for _ in range(REPEATS):
        for runs, start in ((plain, [sys.executable]), (recorded, [*CLI, "record", "-o", stages])):
            figures, content = run([*start, *arguments])
            runs.append(figures)
            files.add(content)
    count = len(list(stages.glob("*.json")))
    print(f"{name}: {count} stages; the .pte is {'identical' if len(files) == 1 else 'DIFFERENT'}")
    for key in plain[0]:
        without, with_us = (statistics.median(each[key] for each in r) for r in (plain, recorded))
        print(f"  {key}: {without:.1f} → {with_us:.1f} ({with_us / without - 1:+.1%})", flush=True)


def main(words):
    os.environ["QNN_SDK_ROOT"] = ""
    (FOLDER / "recorded").mkdir(parents=True, exist_ok=True)
    for name, arguments in CASES.items():
        if not words or any(word in name for word in words):
            if name == "llama example":
                save_tiny_llama()
            compare(name, arguments)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--lower"]:
        lower(sys.argv[2])
    else:
        main(sys.argv[1:])
