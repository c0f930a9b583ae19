"""The process in which a .pte runs on ExecuTorch's runtime, since a broken file can crash that.

It is started as a script with a folder. It reads `job.pt` there, and adds a line to `progress` at
each stage, so that its parent can tell what a crash means.
"""

import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path

_OPTIONAL_KERNELS = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}


def main(folder: Path) -> None:
    def report(stage: str, **facts: object) -> None:
        with open(folder / "progress", "a") as file:
            print(json.dumps({"stage": stage, **facts}), file=file)

    import torch
    from executorch.runtime import Runtime

    job = torch.load(folder / "job.pt")
    for namespace in job["namespaces"]:
        if namespace in _OPTIONAL_KERNELS:
            with contextlib.suppress(Exception):  # its kernels are then reported as missing
                importlib.import_module(_OPTIONAL_KERNELS[namespace])
    runtime = Runtime.get()
    backends = runtime.backend_registry.registered_backend_names
    kernels = sorted(runtime.operator_registry.operator_names)
    takes_ptd = "data_path" in inspect.signature(runtime.load_program).parameters
    options = {"data_path": job["data_path"]} if job["data_path"] else {}
    report("load", backends=backends, kernels=kernels, refuses_ptd=bool(options) and not takes_ptd)
    # The method does not keep the program alive, and gives wrong results once that is freed.
    program = runtime.load_program(Path(job["path"]), **options)
    method = program.load_method(job["method"])
    for index in range(job["batches"]):
        report("run")
        outputs = method.execute(torch.load(folder / f"inputs{index}.pt"))
        torch.save(list(outputs), folder / f"outputs{index}.pt")
    report("done")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
