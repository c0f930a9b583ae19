"""What `check` says of healthy models under stock recipes: `python benchmarks/healthy.py [RULE]`.

It counts the warnings and errors by rule, and prints those of RULE. The programs take about fifteen
minutes to build, and stay in out/benchmark/healthy.
"""

import contextlib
import io
import logging
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "examples"), str(ROOT / "tests" / "support")]
FOLDER = ROOT / "out" / "benchmark" / "healthy"
LLAMA_RECIPES = ("LlamaStories260KQuantRecipe", "Llama3_1BQuantRecipe", "Smollm2QuantRecipe")


def builders():
    """By name, a function that gives some programs."""
    import architectures
    import models
    import qualcomm_suite

    def for_qnn(name, scheme):
        return [models.quantize_for_qnn(*architectures.built(name), scheme)]

    for name in architectures.ARCHITECTURES:
        yield f"xnnpack-{name}", lambda n=name: [architectures.quantized(*architectures.built(n))]
        yield f"8a8w-{name}", lambda n=name: for_qnn(n, "use_8a8w")
        yield f"16a8w-{name}", lambda n=name: for_qnn(n, "use_16a8w")
    for recipe in LLAMA_RECIPES:
        yield f"llama-{recipe}", lambda r=recipe: qualcomm_suite.llama(r)[2:]
    for test in qualcomm_suite.names_of_tests():
        name = test.removeprefix("test_qnn_backend_")
        yield f"qualcomm-{name}", lambda t=test: qualcomm_suite.programs_of(t)


def build():
    import torch
    from haste import hasten

    torch.set_num_threads(1)
    hasten()
    logging.disable()
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, make in builders():
        if any(FOLDER.glob(f"{name}.*")):
            continue
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                for number, program in enumerate(make()):
                    torch.export.save(program, FOLDER / f"{name}.{number}.pt2")
        except Exception as error:
            (FOLDER / f"{name}.failed").write_text(repr(error))
    (FOLDER / "complete").touch()


def main():
    import torchgraphviz as tgv

    if not (FOLDER / "complete").exists():
        build()
    programs, counts, models = Counter(), Counter(), defaultdict(set)
    for path in sorted(FOLDER.glob("*.pt2")):
        programs[path.name.partition("-")[0]] += 1
        for finding in tgv.check(path):
            if finding.rule in sys.argv[1:] and finding.severity != "info":
                print(f"{path.stem}: {str(finding).splitlines()[0]}")
            if finding.severity != "info":
                counts[finding.severity, finding.rule] += 1
                models[finding.severity, finding.rule].add(path)
    failed = len(list(FOLDER.glob("*.failed")))
    print(f"Programs: {dict(programs)}. The quantizer raised on {failed} more.")
    for (severity, rule), count in sorted(counts.items()):
        print(f"{severity}: {rule}: {count:,} in {len(models[severity, rule]):,} programs")


if __name__ == "__main__":
    main()
