"""Runs a .pte on ExecuTorch's runtime, and compares its outputs with those of its program."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.text import counted, shape_text
from torchgraphviz.results.measurement import decibels_text
from torchgraphviz.results.verification import OutputDistance, Tally
from torchgraphviz.run import measure
from torchgraphviz.run.model import Model
from torchgraphviz.run.signature import Inputs
from torchgraphviz.run.tallies import Ratio

CLOSE_DB = 30.0
"""Healthy layers are 38 dB or more from their graph, and the known faults leave 17 or less."""
NOISE_MARGIN_DB = 6.0
"""Two right ways of rounding differ by 3 dB more than each differs from float."""
_TELLS_NOTHING_DB = 3.0
_RUNS_ON_ANY_COMPUTER = {"XnnpackBackend"}
_ALWAYS_BUILT_IN = ("aten", "dim_order_ops")
_OUR_OWN = ("memory", "higher_order", "loop", "executorch_prim")
_LOG_LINE = re.compile(r"\[\w+\.(?:cpp|h):\d+\] (.+)")
_HARMLESS = ("cpuinfo", "verification requested but not available")
_LONGEST_LOG = 1 << 16


@dataclass
class _Child:
    """How far it got, and what it said."""

    stage: str = "start"
    backends: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    refuses_ptd: bool = False
    failure: str = ""
    timed_out: bool = False


def compare_on_runtime(
    path: str,
    data_paths: Sequence[str],
    shipped: Graph,
    model: Model,
    batches: object,
    timeout: float,
    tally: Tally,
) -> None:
    """State carries over from batch to batch, on both sides."""
    methods = [scope.name for scope in shipped.scopes if scope.kind == "method"]
    method = methods[0] if len(methods) == 1 else model.method
    tally.not_checked += [f"Method {name} was not run." for name in methods if name != method]
    if method not in methods:
        return
    if len(data_paths) > 1:
        tally.not_checked.append("It was not run: ExecuTorch's Python runtime takes only one .ptd.")
        return
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), 0
        for count, inputs in enumerate(model.signature.batches(batches), 1):
            torch.save(_as_planned(inputs, shipped, method), folder / f"inputs{count - 1}.pt")
        job = {
            "path": os.path.abspath(path),
            "data_path": os.path.abspath(data_paths[0]) if data_paths else None,
            "method": method,
            "batches": count,
            "namespaces": sorted({op.target.partition(".")[0] for op in shipped.ops}),
        }
        torch.save(job, folder / "job.pt")
        child = _run_child(folder, timeout)
        if child.stage == "done":
            _compare_outputs(folder, count, model, tally)
        elif reason := _why_not_here(child, shipped, method):
            tally.not_checked.append(f"It was not run: {reason}.")
        else:
            tally.findings.append(_failure(child, timeout))


def _as_planned(inputs: Inputs, shipped: Graph, method: str) -> list[Any]:
    """The runtime takes each tensor's memory as it is, so that must have the planned order."""
    planned = [t for t in shipped.tensors if t.role == "input" and t.scope == method]
    values = list(inputs.values())
    for index, (value, tensor) in enumerate(zip(values, planned, strict=False)):
        if isinstance(value, torch.Tensor) and value.dim() == len(order := tensor.dim_order or ()):
            laid_out = torch.empty_permuted(value.shape, order, dtype=value.dtype)
            values[index] = laid_out.copy_(value.detach())
    return values


def _run_child(folder: Path, timeout: float) -> _Child:
    # Run by its path, the script would have its own folder first among the places to import from.
    start = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    script = Path(__file__).with_name("runtime_child.py")
    # Without this, importing ExecuTorch may download Qualcomm's SDK.
    environment = {"QNN_SDK_ROOT": "", **os.environ}
    child, status = _Child(), 0
    with open(folder / "log", "w+b") as log:
        try:
            status = subprocess.run(
                [sys.executable, "-c", start, script, folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environment,
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            child.timed_out = True
        log.seek(max(log.seek(0, os.SEEK_END) - _LONGEST_LOG, 0))
        lines = log.read().decode(errors="replace").strip().splitlines()
    progress = folder / "progress"
    for line in progress.read_text().splitlines() if progress.exists() else ():
        vars(child).update(json.loads(line))
    # The exception gives only a number. The runtime's first complaint gives the cause.
    complaints = (line for line in lines if not any(word in line for word in _HARMLESS))
    logged = [found[1] for line in complaints if (found := _LOG_LINE.search(line))]
    child.failure = next(iter(logged or lines[-1:]), "").strip().rstrip(".")[:300]
    if status < 0:
        child.failure = "; ".join([f"it crashed ({signal.strsignal(-status)})", *logged[:1]])
    return child


def _why_not_here(child: _Child, shipped: Graph, method: str) -> str:
    """The reason, if the failure is this computer's and not the file's."""
    if child.stage == "start":
        cause = "it took too long" if child.timed_out else child.failure
        return f"ExecuTorch's runtime did not start ({cause}). Install executorch to run it"
    if child.refuses_ptd:
        return "the Python runtime of this ExecuTorch takes no .ptd"
    backends = {
        scope.backend for scope in shipped.scopes if scope.backend and scope.method == method
    }
    if others := sorted(backends - _RUNS_ON_ANY_COMPUTER.intersection(child.backends)):
        return f"{', '.join(others)} cannot run on this computer"
    known = {name.replace("::", ".").removesuffix(".default") for name in child.kernels}
    missing = {
        op.target
        for op in shipped.ops
        if shipped.method_of(op) == method and not shipped.scope[op.scope].backend
        if not op.target.startswith(_ALWAYS_BUILT_IN + _OUR_OWN)
        if op.target.removesuffix(".default") not in known
    }
    return f"this computer has no kernel for {', '.join(sorted(missing)[:3])}" if missing else ""


def _failure(child: _Child, timeout: float) -> Finding:
    if child.timed_out:
        message = f"The runtime did not finish in {timeout:g} s. If it is only slow, raise timeout."
    else:
        verb = "load" if child.stage == "load" else "run"
        message = f"ExecuTorch's runtime cannot {verb} the file: {child.failure}."
    return Finding("runtime-failed", "error", "", "", "", message)


def _batches_in(folder: Path, count: int, model: Model) -> Iterator[Inputs]:
    for index in range(count):
        values = torch.load(folder / f"inputs{index}.pt")
        yield dict(zip(model.signature.inputs, values, strict=True))


def _compare_outputs(folder: Path, count: int, model: Model, tally: Tally) -> None:
    state, ratios = model.fresh_state(), {out.name: Ratio() for out in model.outputs}
    largest = dict.fromkeys(ratios, 0.0)
    for index, inputs in enumerate(_batches_in(folder, count, model)):
        expected, found = model.run(inputs, state=state), torch.load(folder / f"outputs{index}.pt")
        # Older files return their state too, before the outputs.
        found = found[max(len(found) - len(expected), 0) :]
        if len(found) < len(expected):
            return _wrong(tally, "", f"The file returns only {counted(len(found), 'output')}.")
        for name, wanted, got in zip(ratios, expected, found, strict=True):
            if wanted is None or isinstance(wanted, str):
                continue
            wanted, got = _real(wanted), _real(got)
            if wanted.shape != got.shape:
                shapes = shape_text(got.shape), shape_text(wanted.shape)
                return _wrong(
                    tally, name, "The runtime gives {}, and the program {}.".format(*shapes)
                )
            # Where the program itself gives NaN, the file is right to do so.
            kept = ~(wanted.isnan() & got.isnan())
            wanted, got = wanted[kept].double(), got[kept].double()
            ratios[name].compare(wanted, got)
            errors = (wanted - got)[wanted != got].abs().nan_to_num(torch.inf, torch.inf)
            largest[name] = max(largest[name], float(errors.max()) if len(errors) else 0.0)
    distances = {name: db for name, ratio in ratios.items() if (db := ratio.decibels) is not None}
    if empty := [name for name in ratios if name not in distances]:
        tally.not_checked.append(f"There is no finite number to compare in {', '.join(empty)}.")
    is_far = min(distances.values(), default=CLOSE_DB) < CLOSE_DB
    noise = _own_noise(model, _batches_in(folder, count, model)) if is_far else {}
    for name, sqnr in distances.items():
        needed = min(CLOSE_DB, noise.get(name, torch.inf) - NOISE_MARGIN_DB)
        tally.outputs.append(OutputDistance(name, sqnr, largest[name], needed))
        _judge(name, sqnr, needed, tally)
    return None


def _real(output: Any) -> torch.Tensor:
    values = torch.as_tensor(torch.nan if output is None else output)
    return torch.view_as_real(values) if values.is_complex() else values


def _own_noise(model: Model, batches: Iterator[Inputs]) -> dict[str, float]:
    """Each output's SQNR against the same program with its quantization switched off.

    A value that rounds the other way moves all that follow, so in a deep model a healthy runtime
    drifts about as far from the graph as the graph is from float.
    """
    metrics = measure(model, batches, progress=False).metrics
    return {metric.output: metric.value for metric in metrics if metric.name == "sqnr"}


def _judge(name: str, sqnr: float, needed: float, tally: Tally) -> None:
    if sqnr < needed:
        _wrong(
            tally,
            name,
            f"The runtime's output is {decibels_text(sqnr)} from the program's; rounding explains "
            f"no less than {decibels_text(needed)}.",
        )
    elif sqnr < CLOSE_DB and needed < _TELLS_NOTHING_DB:
        tally.not_checked.append(
            f"The runtime's {name} is {decibels_text(sqnr)} from the program's, but on these "
            "inputs the program's own rounding is as large. Use inputs like those of calibration."
        )


def _wrong(tally: Tally, output: str, message: str) -> None:
    tally.findings.append(Finding("runtime-differs", "error", "", output, "", message))
